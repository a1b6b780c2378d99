"""Helpers for the tests of indexes."""

from pathlib import Path

import soundfile


def write_recording(path, recording):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, *recording)
    return str(path)


def read_index_contents(index):
    """Return every recording's name and stored bytes."""
    archive = index.archive
    return {entry.name: archive.snapshot.get_codes(entry).tobytes() for entry in archive.entries}


def get_change_counts(index):
    return {
        name: count for name, count in index.changes._asdict().items() if count and name != "notes"
    }


def find_overlapping_label(events, onset, offset):
    """Return the label of the first of ``events`` that overlaps an interval, or None."""
    return next((label for start, stop, label in events if start < offset and onset < stop), None)
