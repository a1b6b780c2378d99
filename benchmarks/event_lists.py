"""Synthetic reference and detected events, in any quantity."""

import numpy as np

from aedfast import Event

N_CLASSES = 10


def generate_event_lists(n_events, events_per_recording):
    """Return detections and a reference with ``n_events`` in total, at one event per 3 s.

    Detections are the reference events with jittered onsets, and 20% of the labels resampled.
    """
    rng = np.random.default_rng(0)
    shape = (max(1, n_events // (2 * events_per_recording)), events_per_recording)
    onsets = 3 * events_per_recording * rng.random(shape)
    durations = 0.2 + rng.exponential(1.5, shape)
    labels = rng.integers(N_CLASSES, size=shape)
    noisy_labels = np.where(rng.random(shape) < 0.8, labels, rng.integers(N_CLASSES, size=shape))
    noisy_onsets = np.abs(onsets + rng.normal(0, 0.15, shape))
    return (
        _build_events(noisy_onsets, durations, noisy_labels, rng.random(shape).round(4)),
        _build_events(onsets, durations, labels, np.ones(shape)),
    )


def _build_events(onsets, durations, labels, scores):
    """Convert arrays shaped (recordings, events) to a list of events for each recording."""
    names = np.array([f"class {index}" for index in range(N_CLASSES)], object)
    fields = onsets.round(3), (onsets + durations).round(3), names[labels], scores
    recordings = zip(*(field.tolist() for field in fields), strict=True)
    return [list(map(Event, *columns, strict=True)) for columns in recordings]


def write_events(path, recordings):
    rows = (
        f"{index}.wav\t{onset}\t{offset}\t{label}\t{score}\n"
        for index, events in enumerate(recordings)
        for onset, offset, label, score in events
    )
    path.write_text("filename\tonset\toffset\tevent_label\tscore\n" + "".join(rows))
    return path
