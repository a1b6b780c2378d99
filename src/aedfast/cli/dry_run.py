"""``aedfast train --dry-run``."""

from collections import Counter
from collections.abc import Sequence

from aedfast._parallel.mapping import cluster, map_recordings, skip_failures
from aedfast._utils.threads import limit_threads
from aedfast.audio.reader import verify_recording
from aedfast.cli import terminal
from aedfast.cli.options import ExecutionFlags
from aedfast.exceptions import AudioError
from aedfast.labels.annotations import ANY_CLASS, Labels, invert_intervals
from aedfast.types import Recording

_MAX_LISTED = 20


def show_training_set(
    labels: Labels, recordings: Sequence[Recording], missing: list[str], work: ExecutionFlags
) -> bool:
    """Read every recording, print what was found, and return whether all of it is usable."""
    rates: Counter[int] = Counter()
    n_positives, n_unchecked, n_events, n_absent_intervals = (Counter[str]() for _ in range(4))
    seconds, n_untagged = 0.0, 0
    unreadable, audio_warnings = dict[int, AudioError](), []
    with limit_threads(work.jobs), cluster(work.scheduler), terminal.show_progress() as advance:
        results = map_recordings(verify_recording, recordings, "Reading", advance)
        for index, (rate, (length, notes)) in skip_failures(results, unreadable.__setitem__):
            rates[rate] += 1
            seconds += length
            audio_warnings += [f"{recordings[index]}: {note}" for note in notes]
            n_untagged += not labels.tags[index]
            n_positives.update(labels.tags[index])
            n_events.update(event.label for event in labels.events[index] or ())
            for name, intervals in labels.unchecked[index].items():
                if intervals and name != ANY_CLASS:
                    n_unchecked[name] += name not in labels.tags[index]
                    n_absent_intervals[name] += len(invert_intervals(intervals))

    terminal.print_line(f"Recordings:   {rates.total():,}, of which {n_untagged:,} have no tags")
    terminal.print_line(f"Length:       {seconds / 3600:,.2f} hours ({seconds:,.1f} s)")
    rate_counts = (f"{rate} Hz ({count:,})" for rate, count in sorted(rates.items()))
    terminal.print_line(f"Sample rates: {', '.join(rate_counts)}")
    for title, names in (("Folds: ", labels.folds), ("Groups:", labels.groups)):
        if names:
            terminal.print_line(f"{title}       {len(set(names)):,}")
    terminal.print_line()
    rows = []
    for name in sorted({tag for tags in labels.tags for tag in tags}):
        n_negatives = rates.total() - n_positives[name] - n_unchecked[name]
        counts = (
            n_positives[name],
            n_negatives,
            n_unchecked[name],
            n_events[name],
            n_absent_intervals[name],
        )
        rows.append([name, *(f"{count:,}" for count in counts)])
    headings = [
        "class",
        "positives",
        "negatives",
        "not checked",
        "timed events",
        "absent intervals",
    ]
    width = len(headings) - (not n_absent_intervals.total())
    terminal.print_table(headings[:width], [row[:width] for row in rows])
    terminal.print_line()
    _print_list("Unreadable, and left out", [*unreadable.values()])
    _print_list("Unlabelled, and left out", labels.unlabelled)
    _print_list("Missing, which stops training", missing)
    _print_list("Read with a warning", audio_warnings)
    return not (unreadable or missing)


def _print_list(title: str, items: Sequence[object]) -> None:
    terminal.print_line(f"{title}: {len(items):,}")
    for item in items[:_MAX_LISTED]:
        terminal.print_line(f"  {item}")
    if len(items) > _MAX_LISTED:
        terminal.print_line(f"  and {len(items) - _MAX_LISTED:,} more")
