"""``aedfast demo``, and its synthetic recordings."""

import shlex
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import count
from pathlib import Path
from typing import Annotated
lazy import io

lazy import numpy as np
lazy import soundfile

import aedfast
from aedfast.cli import terminal
from aedfast.cli.declarations import declare_argument
from aedfast.cli.detect import detect, tag
from aedfast.cli.estimate import print_summary
from aedfast.cli.options import EventFlags, ExecutionFlags, IndexFlags, ScanFlags, SourceFlags
from aedfast.cli.train import fit_detector
from aedfast.exceptions import InputError
lazy from aedfast._serialization.atomic import open_output
lazy from aedfast.labels.reader import read_labels
lazy from aedfast.labels.tables import encode_rows
lazy from aedfast.output.reader import read_results
lazy from aedfast.output.sample_table import SampleTable
lazy from aedfast.output.sampling import draw_sample
lazy from aedfast.output.writers import save_clips
lazy from aedfast.search.ranking import Match
lazy from aedfast.types import Event, Float64

SAMPLE_RATE = 16_000
SECONDS = 10
_N_SLOTS = 2  # each holds at most one sound, so sounds never overlap

_N_TRAINING, _N_UNSEEN, _N_MATCHES = 80, 6, 5
_SITES, _N_PER_SITE, _N_VERDICTS = ("ridge", "valley"), 20, 30


def _synthesize_whistle(time: Float64, rng: np.random.Generator) -> Float64:
    pitch = rng.uniform(2400, 3000) + 400 * np.sin(2 * np.pi * rng.uniform(3, 6) * time)
    wave: Float64 = np.sin(2 * np.pi * np.cumsum(pitch) / SAMPLE_RATE)
    return wave


def _synthesize_horn(time: Float64, rng: np.random.Generator) -> Float64:
    harmonics = np.arange(1, 7)
    wave: Float64 = np.sin(2 * np.pi * rng.uniform(280, 360) * np.outer(time, harmonics)) @ (
        1 / harmonics
    )
    return wave


def _synthesize_rattle(time: Float64, rng: np.random.Generator) -> Float64:
    noise = np.diff(rng.standard_normal(len(time) + 2), 2)
    wave: Float64 = noise * np.exp(-4 * (time * rng.uniform(12, 18) % 1))
    return wave


SOUNDS: dict[str, Callable[[Float64, np.random.Generator], Float64]] = {
    "horn": _synthesize_horn,
    "rattle": _synthesize_rattle,
    "whistle": _synthesize_whistle,
}


def synthesize_recording(rng: np.random.Generator) -> tuple[Float64, list[Event]]:
    """Return one recording and the events in it."""
    sample_count = SECONDS * SAMPLE_RATE
    frequencies = np.fft.rfftfreq(sample_count, 1 / SAMPLE_RATE)
    tilt = (frequencies + 50) ** -rng.uniform(0.4, 0.6)
    samples = np.fft.irfft(np.fft.rfft(rng.standard_normal(sample_count)) * tilt)
    samples /= samples.std()
    events = []
    slot = sample_count // _N_SLOTS
    for slot_start in range(0, sample_count, slot):
        if rng.random() < 0.3:
            continue
        label = str(rng.choice(list(SOUNDS)))
        # Whole tenths of a second make the printed truth exact.
        tenth = SAMPLE_RATE // 10
        size = int(rng.integers(12, 25)) * tenth
        start = slot_start + int(rng.integers(8, (slot - size) // tenth - 7)) * tenth
        time = np.arange(size) / SAMPLE_RATE
        sound = SOUNDS[label](time, rng) * np.minimum(1, 50 * np.minimum(time, time[::-1]))
        samples[start : start + size] += sound / sound.std() * rng.uniform(1.5, 3)
        events.append(Event(start / SAMPLE_RATE, (start + size) / SAMPLE_RATE, label))
    return samples * rng.uniform(0.015, 0.03), events


def demo(
    directory: Annotated[
        Path | None,
        declare_argument("DIRECTORY", "A new or empty directory.  [default: aedfast-demo]"),
    ] = None,
) -> None:
    """Train, detect, search and count in synthetic recordings, kept as a template."""
    directory = _create_directory(directory)
    terminal.print_line(
        f"Making synthetic recordings in {directory}. They are far easier than real ones."
    )
    truth, survey_truth = _write_recordings(directory)

    terminal.print_line(f"Training on {_N_TRAINING} of them, from tags alone: no times are given.")
    detector = aedfast.Detector()
    fit_detector(
        detector, read_labels(directory / "labels.csv", directory / "train"), SourceFlags()
    )
    detector.save(directory / "model.aed")

    terminal.print_line(f"Detecting in {_N_UNSEEN} that the model has not seen.")
    model, audio = directory / "model.aed", [directory / "unseen"]
    defaults = SourceFlags(), ExecutionFlags(), IndexFlags()
    tag(model, audio, ScanFlags(str(directory / "tags.csv")), *defaults)
    detect(model, audio, ScanFlags(str(directory / "events.tsv")), EventFlags(), *defaults)
    results = read_results(directory / "events.tsv")
    terminal.print_line()
    _print_comparison(truth, dict(zip(results.names, results.events or [], strict=True)))

    terminal.print_line()
    _show_search(directory, truth)

    terminal.print_line()
    _show_estimate(directory, survey_truth)

    terminal.print_line()
    terminal.print_line("To use your own recordings, lay them out like these files and run:")
    terminal.print_line(f"  cd {shlex.quote(str(directory.absolute()))}")
    terminal.print_line("  aedfast train train --labels labels.csv -o model.aed")
    terminal.print_line("  aedfast tag model.aed unseen -o tags.csv")
    terminal.print_line("  aedfast detect model.aed unseen -o events.tsv")
    terminal.print_line("  aedfast index train -o archive.idx")
    terminal.print_line("  aedfast search archive.idx example.wav")
    terminal.print_line("  aedfast sample model.aed survey -o survey.csv")
    terminal.print_line("  aedfast review survey.csv")
    terminal.print_line("  aedfast estimate survey.csv")


def _show_estimate(directory: Path, truth: dict[str, list[Event]]) -> None:
    """Draw a sample, take its verdicts from the truth, and print the estimate."""
    path = directory / "survey.csv"
    terminal.print_line(
        f"Counting the sounds in {len(truth)} more, from {_N_VERDICTS} windows a class. "
        "The known truth stands in for a listener."
    )
    detector = aedfast.load(model_path := directory / "model.aed")
    draw_sample(detector, [directory / "survey"], path, _N_VERDICTS, model_path=model_path)
    table = SampleTable(path)
    for row in table.rows:
        overlaps = _find_overlaps(Event(row.onset, row.offset, row.label), truth[row.filename])
        table.set_cell(row.cells, "present", "1" if overlaps else "0")
    table.write()
    terminal.print_line()
    print_summary(aedfast.estimate_prevalence(path, by_site=False))
    counts = Counter(event.label for events in truth.values() for event in events)
    true_counts = ", ".join(f"{label} {count}" for label, count in sorted(counts.items()))
    terminal.print_line(f"The true counts are {true_counts}.")


def _show_search(directory: Path, truth: dict[str, list[Event]]) -> None:
    """Save one sound that is not in the archive as a clip, and search for it."""
    name, event = next((name, events[0]) for name, events in truth.items() if events)
    save_clips(directory / "unseen" / name, [event], [directory / "example.wav"])
    terminal.print_line(
        f"Searching the {_N_TRAINING} for one clip of a {event.label}, with no labels."
    )
    index = aedfast.Index.build(directory / "train", directory / "archive.idx")
    labels = read_labels(directory / "labels.csv", directory / "train")
    tags = dict(zip((path.name for path in labels.paths), labels.tags, strict=True))
    rows = []
    for match in index.search([directory / "example.wav"], n=_N_MATCHES):
        filename = Path(match.path).name
        match_tags = ", ".join(tags[filename]) or "-"
        rows.append([filename, match_tags, _format_intervals([match]), f"{match.score:.2f}"])
    terminal.print_line()
    terminal.print_table(["recording", "its tags", "match (s)", "score"], rows, text_columns=3)


def _create_directory(directory: Path | None) -> Path:
    """Return an empty directory. An earlier demo's may contain the user's files by now."""
    if directory is not None:
        if directory.exists() and (not directory.is_dir() or any(directory.iterdir())):
            raise InputError(f"{directory} is in use; name a new or empty directory for the demo")
        directory.mkdir(parents=True, exist_ok=True)
        return directory
    candidates = (Path("aedfast-demo" if n == 1 else f"aedfast-demo-{n}") for n in count(1))
    directory = next(path for path in candidates if not (path.exists() or path.is_symlink()))
    directory.mkdir()
    return directory


def _write_bytes(path: Path, data: bytes) -> None:
    with open_output(path) as file:
        file.write(data)


def _write_recordings(directory: Path) -> tuple[dict[str, list[Event]], dict[str, list[Event]]]:
    """Write the audio and its labels. Return the events by recording, in unseen and in survey."""
    rng = np.random.default_rng(0)
    events: dict[str, dict[str, list[Event]]] = {"train": {}, "unseen": {}, "survey": {}}
    groups = [("train", "train", _N_TRAINING), ("unseen", "unseen", _N_UNSEEN)]
    groups += [("survey", f"{site}/{site}", _N_PER_SITE) for site in _SITES]
    for split, prefix, size in groups:
        (directory / split / prefix).parent.mkdir(parents=True)
        for number in range(1, size + 1):
            name = f"{prefix}{number:02}.wav"
            samples, events[split][name] = synthesize_recording(rng)
            wav = io.BytesIO()  # so that a full disk is an OSError, as for every other file
            soundfile.write(wav, samples, SAMPLE_RATE, "PCM_16", format="WAV")
            _write_bytes(directory / split / name, wav.getvalue())
    tags = [
        [name, ";".join(sorted({event.label for event in recording_events}))]
        for name, recording_events in events["train"].items()
    ]
    _write_bytes(directory / "labels.csv", encode_rows([["filename", "labels"], *tags], ","))
    times = [
        [name, f"{event.onset:.3f}", f"{event.offset:.3f}", event.label]
        for name, recording_events in events["unseen"].items()
        for event in recording_events
    ]
    times += [[name, "", "", ""] for name, truth in events["unseen"].items() if not truth]
    header = ["filename", "onset", "offset", "event_label"]
    _write_bytes(directory / "truth.tsv", encode_rows([header, *times], "\t"))
    return events["unseen"], events["survey"]


def _print_comparison(truth: dict[str, list[Event]], detections: dict[str, list[Event]]) -> None:
    rows = []
    n_true = n_detected = n_false = 0
    for name, events in truth.items():
        matched = [(event, _find_overlaps(event, detections[name])) for event in events]
        false_alarms = [event for event in detections[name] if not _find_overlaps(event, events)]
        rows += [
            [name, event.label, _format_intervals([event]), _format_intervals(overlaps) or "missed"]
            for event, overlaps in matched
        ]
        rows += [
            [name, event.label, "not there", _format_intervals([event])] for event in false_alarms
        ]
        if not events and not false_alarms:
            rows.append([name, "-", "nothing", "nothing"])
        n_true += len(events)
        n_detected += sum(bool(overlaps) for _, overlaps in matched)
        n_false += len(false_alarms)
    terminal.print_table(["recording", "sound", "truth (s)", "detected (s)"], rows, text_columns=4)
    terminal.print_line()
    terminal.print_line(
        f"Found {n_detected} of {n_true} synthetic events, "
        f"with {terminal.format_count(n_false, 'false alarm')}."
    )


def _find_overlaps(event: Event, others: Sequence[Event]) -> list[Event]:
    return [
        other
        for other in others
        if other.label == event.label and other.onset < event.offset and event.onset < other.offset
    ]


def _format_intervals(events: Sequence[Event | Match]) -> str:
    return ", ".join(f"{event.onset:.2f}-{event.offset:.2f}" for event in events)
