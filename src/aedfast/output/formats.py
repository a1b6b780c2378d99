"""Result file formats. Each encodes a sequence of analyses as bytes."""

import html
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import ClassVar

import numpy as np

from aedfast.audio.discovery import AudioFile, make_path_absolute
from aedfast.audio.metadata import read_start_time
from aedfast.labels.tables import encode_rows, quote_cell
from aedfast.types import Analysis, Event

CLOCK_HEADINGS = ["clock_onset", "clock_offset"]


@dataclass(frozen=True)
class Format:
    """The encoder of one result file. ``clock`` adds columns of clock times.

    ``band`` is in Hz, and is written for events that have no frequency bounds.
    """

    classes: Sequence[str]
    band: tuple[float, float] = (0.0, 0.0)
    channel: int = 1
    clock: bool = False
    clock_offset_hours: float = 0

    suffix: ClassVar[str]
    delimiter: ClassVar[str] = "\t"
    has_filenames: ClassVar[bool] = True
    """False if a file can hold only one recording."""
    has_clock: ClassVar[bool] = False
    needs_timeline: ClassVar[bool] = False
    opens_in_editor: ClassVar[bool] = False
    """True if another program shows the file over the recording, on that program's time axis."""

    def encode_header(self) -> bytes:
        """Return the bytes before the first recording."""
        return b""

    def encode_recording(self, file: AudioFile, analysis: Analysis) -> bytes:
        """Return one recording's results."""
        raise NotImplementedError

    def _encode_rows(self, rows: Iterable[Iterable[str]]) -> bytes:
        return encode_rows(rows, self.delimiter)

    def _escape_cell(self, text: str) -> str:
        return quote_cell(text, self.delimiter)

    def _get_clock_headings(self) -> list[str]:
        return CLOCK_HEADINGS * self.clock

    def _make_clock_formatter(self, file: AudioFile) -> Callable[[float, float], list[str]]:
        """Return a function from an onset and an offset in ``file`` to their clock cells."""
        start = read_start_time(file.path, self.clock_offset_hours) if self.clock else None
        if start is None:
            return lambda *_: [""] * 2 * self.clock
        return lambda *times: [
            (start + timedelta(seconds=time)).isoformat(timespec="milliseconds") for time in times
        ]


def _encode_json_lines(values: Iterable[object]) -> bytes:
    # A byte of a file name that is not UTF-8 becomes JSON's own escape.
    lines = "".join(json.dumps(value, ensure_ascii=False) + "\n" for value in values)
    return lines.encode(errors="backslashreplace")


class TagTsv(Format):
    """A row per recording: its name, then each class's probability."""

    suffix, has_clock = ".tsv", True

    def encode_header(self) -> bytes:
        return self._encode_rows(
            [["filename", *map(self._escape_cell, self.classes), *self._get_clock_headings()]]
        )

    def encode_recording(self, file: AudioFile, analysis: Analysis) -> bytes:
        scores = self.delimiter.join(["%.6f"] * len(self.classes))
        row = [self._escape_cell(file.name), scores % (*analysis.probabilities.tolist(),)]
        return self._encode_rows([row + self._make_clock_formatter(file)(0, analysis.seconds)])


class TagCsv(TagTsv):
    suffix, delimiter = ".csv", ","


class TagJsonLines(Format):
    suffix, has_clock = ".jsonl", True

    def encode_recording(self, file: AudioFile, analysis: Analysis) -> bytes:
        scores = zip(self.classes, analysis.probabilities.tolist(), strict=True)
        line = {
            "filename": file.name,
            "scores": {label: round(score, 6) for label, score in scores},
        }
        times = (cell or None for cell in self._make_clock_formatter(file)(0, analysis.seconds))
        return _encode_json_lines(
            [line | dict(zip(self._get_clock_headings(), times, strict=True))]
        )


class ScoreTable(Format):
    """One recording's timeline, as sed_scores_eval reads it."""

    suffix, has_filenames, needs_timeline = ".tsv", False, True

    def encode_header(self) -> bytes:
        return self._encode_rows([["onset", "offset", *map(self._escape_cell, self.classes)]])

    def encode_recording(self, file: AudioFile, analysis: Analysis) -> bytes:
        timeline = analysis.timeline
        assert timeline is not None
        scores = timeline.scores[:, [*map(timeline.classes.index, self.classes)]]
        line = b"\t".join([b"%.6f"] * (2 + len(self.classes))) + b"\n"
        table = np.column_stack([timeline.onsets, timeline.offsets, scores])
        blocks = (table[start_row : start_row + 4096] for start_row in range(0, len(table), 4096))
        return b"".join(line * len(block) % (*block.ravel().tolist(),) for block in blocks)


class EventFormat(Format):
    """A format that can also encode a recording's events incrementally, for live audio."""

    def encode_recording(self, file: AudioFile, analysis: Analysis) -> bytes:
        return (
            self.encode_events(file, analysis.events, analysis.seconds) if analysis.events else b""
        )

    def encode_events(self, file: AudioFile, events: Iterable[Event], seconds: float) -> bytes:
        """Return events of a recording that is at least ``seconds`` long."""
        # The last event may end with the recording, and must not be rounded past it.
        end = int(seconds * 1000 + 1e-6) / 1000
        rounded = []
        for event in events:
            onset, offset = min(round(float(event[0]), 3), end), min(round(float(event[1]), 3), end)
            rounded.append(Event(onset, offset, *event[2:], event.low_hz, event.high_hz))
        return self._encode_rounded_events(file, rounded)

    def _encode_rounded_events(self, file: AudioFile, events: list[Event]) -> bytes:
        raise NotImplementedError

    def _pair_with_clock_cells(
        self, file: AudioFile, events: list[Event]
    ) -> Iterator[tuple[Event, list[str]]]:
        """Yield each event with its cells under ``_get_clock_headings``."""
        format_clock = self._make_clock_formatter(file)
        return ((event, format_clock(*event[:2])) for event in events)


_EVENT_HEADINGS = ["filename", "onset", "offset", "event_label", "score"]


class EventTsv(EventFormat):
    """A row per event, in DCASE's columns."""

    suffix, has_clock = ".tsv", True

    def encode_header(self) -> bytes:
        return self._encode_rows([_EVENT_HEADINGS + self._get_clock_headings()])

    def _encode_rounded_events(self, file: AudioFile, events: list[Event]) -> bytes:
        name = self._escape_cell(file.name)
        return self._encode_rows(
            [
                name,
                f"{onset:.3f}",
                f"{offset:.3f}",
                self._escape_cell(label),
                f"{score:.6f}",
                *clock,
            ]
            for (onset, offset, label, score), clock in self._pair_with_clock_cells(file, events)
        )


class EventCsv(EventTsv):
    suffix, delimiter = ".csv", ","


class EventJsonLines(EventFormat):
    suffix, has_clock = ".jsonl", True

    def _encode_rounded_events(self, file: AudioFile, events: list[Event]) -> bytes:
        lines, headings = [], self._get_clock_headings()
        for event, clock in self._pair_with_clock_cells(file, events):
            values = file.name, *event[:3], round(float(event.score), 6)
            line = dict(zip(_EVENT_HEADINGS, values, strict=True))
            if event.high_hz is not None:
                line.update(low_hz=event.low_hz, high_hz=event.high_hz)
            line.update(zip(headings, (time or None for time in clock), strict=True))
            lines.append(line)
        return _encode_json_lines(lines)


class Raven(EventFormat):
    """A Raven selection table. Its times are cumulative over the recordings, in file order."""

    suffix, has_clock, opens_in_editor = ".selections.txt", True, True
    _elapsed_seconds, _selection_count = 0.0, 0

    def encode_header(self) -> bytes:
        headings = [
            *("Selection", "View", "Channel", "Begin Time (s)", "End Time (s)"),
            *("Low Freq (Hz)", "High Freq (Hz)", "Begin Path", "File Offset (s)"),
            *("Annotation", "Score", *self._get_clock_headings()),
        ]
        return self._encode_rows([headings])

    def encode_recording(self, file: AudioFile, analysis: Analysis) -> bytes:
        rows = super().encode_recording(file, analysis)
        self._elapsed_seconds += analysis.seconds
        return rows

    def _encode_rounded_events(self, file: AudioFile, events: list[Event]) -> bytes:
        path, rows = _replace_delimiters(str(make_path_absolute(file.path))), []
        for event, clock in self._pair_with_clock_cells(file, events):
            onset, offset, label, score = event
            band = self.band if event.high_hz is None else (event.low_hz, event.high_hz)
            self._selection_count += 1
            rows.append(
                [
                    *(str(self._selection_count), "Spectrogram 1", str(self.channel)),
                    *(f"{self._elapsed_seconds + seconds:.3f}" for seconds in (onset, offset)),
                    *(f"{frequency:.1f}" for frequency in band),
                    *(path, f"{onset:.3f}", _replace_delimiters(label), f"{score:.6f}", *clock),
                ]
            )
        return self._encode_rows(rows)


def _replace_delimiters(text: str) -> str:
    """Replace tabs and line breaks with spaces, for a format that has no quoting."""
    return re.sub(r"[\t\r\n]", " ", text)


def _collapse_whitespace(label: str) -> str:
    return " ".join(label.split())


class Audacity(EventFormat):
    """An Audacity label track. A backslash row has the previous row's frequency bounds."""

    suffix, has_filenames, opens_in_editor = ".txt", False, True

    def _encode_rounded_events(self, file: AudioFile, events: list[Event]) -> bytes:
        rows = []
        for event in events:
            rows.append(
                [f"{event.onset:.3f}", f"{event.offset:.3f}", _collapse_whitespace(event.label)]
            )
            if event.high_hz is not None:
                rows.append(["\\", f"{event.low_hz:.1f}", f"{event.high_hz:.1f}"])
        return self._encode_rows(rows)


class WebVtt(EventFormat):
    """Captions for a video player."""

    suffix, has_filenames, opens_in_editor = ".vtt", False, True

    def encode_header(self) -> bytes:
        return b"WEBVTT\n"

    def _encode_rounded_events(self, file: AudioFile, events: list[Event]) -> bytes:
        return "".join(
            f"\n{_format_cue_time(onset)} --> {_format_cue_time(offset)}\n"
            f"{html.escape(_collapse_whitespace(label), quote=False)}\n"
            for onset, offset, label, _ in sorted(events)
        ).encode(errors="replace")


def _format_cue_time(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"


type Formats = Mapping[str, type[Format]]

# Standard output uses the first format, and a file the first format that has its suffix.
TAG_FORMATS: Formats = {"csv": TagCsv, "tsv": TagTsv, "jsonl": TagJsonLines}
EVENT_FORMATS: Formats = {
    "tsv": EventTsv,
    "csv": EventCsv,
    "jsonl": EventJsonLines,
    "raven": Raven,
    "audacity": Audacity,
    "vtt": WebVtt,
    "scores": ScoreTable,
}
