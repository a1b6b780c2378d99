"""The plain data types that pass between the layers and out to users."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from os import PathLike
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

lazy from aedfast.report.plot import plot_timeline

type Float32 = NDArray[np.float32]
type Float64 = NDArray[np.float64]
type Int64 = NDArray[np.int64]
type Mask = NDArray[np.bool_]

type Recording = str | PathLike[str] | tuple[NDArray[Any], int]
"""A path, or ``(samples, sample_rate)`` with samples shaped ``(n,)`` or ``(n, channels)``."""


class _EventValues(NamedTuple):
    onset: float
    offset: float
    label: str
    score: float = 1.0


class Event(_EventValues):
    """One sound in a recording. It unpacks and sorts as ``(onset, offset, label, score)``.

    Equality and ``_asdict`` include the frequency bounds too.

    Attributes
    ----------
    onset, offset : float
        In seconds from the start of the recording.
    label : str
    score : float
        From 0 to 1.
    low_hz, high_hz : float or None
        The frequency bounds, where they are known.
    """

    low_hz: float | None = None
    high_hz: float | None = None

    def __new__(
        cls,
        onset: float,
        offset: float,
        label: str,
        score: float = 1.0,
        low_hz: float | None = None,
        high_hz: float | None = None,
    ) -> Self:
        event = tuple.__new__(cls, (onset, offset, label, score))
        if low_hz is not None or high_hz is not None:
            event.low_hz, event.high_hz = low_hz, high_hz
        return event

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Event) and vars(self) != vars(other):
            return False
        return tuple.__eq__(self, other)

    __ne__, __hash__ = object.__ne__, tuple.__hash__

    def _asdict(self) -> dict[str, Any]:
        return super()._asdict() | {"low_hz": self.low_hz, "high_hz": self.high_hz}

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._asdict() | changes)

    def __repr__(self) -> str:
        bounds = "".join(f", {name}={value!r}" for name, value in vars(self).items())
        return f"{super().__repr__()[:-1]}{bounds})"


@dataclass(frozen=True, eq=False)
class Timeline:
    """Each class's score over time.

    Attributes
    ----------
    onsets, offsets : arrays of shape (steps,)
        In seconds. The steps cover the recording without gaps.
    scores : array of shape (steps, classes)
        From 0 to 1.
    classes : tuple of str
    thresholds : array of shape (classes,) or None
        The score that an event needs. A parent class has the lowest of its children's.
    """

    onsets: Float64
    offsets: Float64
    scores: Float32
    classes: tuple[str, ...]
    thresholds: Float64 | None = None

    def plot(
        self,
        recording: Recording | None = None,
        *,
        events: Iterable[Event] = (),
        reference: Iterable[Event] = (),
        classes: Sequence[str] | None = None,
        time_range: Interval | None = None,
        frequency_range: tuple[float, float] | None = None,
        ax: Any = None,
    ) -> Any:
        """Draw the scores, with each threshold as a dashed line. This needs Matplotlib.

        Parameters
        ----------
        recording : path or (samples, sample_rate), optional
            Its spectrogram is drawn above the scores.
        events : iterable of Event
            Detections, which are shaded, and drawn as boxes on the spectrogram.
        reference : iterable of Event
            True events, which are drawn as black bars, and as dashed boxes on the spectrogram.
        classes : list of str, optional
            By default, the ten classes with the highest scores.
        time_range : (start, stop), optional
            In seconds. By default, the whole recording.
        frequency_range : (low, high), optional
            The spectrogram's range in Hz. By default, up to half the sample rate.
        ax : matplotlib.axes.Axes, optional

        Returns
        -------
        matplotlib.axes.Axes
        """
        return plot_timeline(
            self, recording, [*events], [*reference], classes, time_range, frequency_range, ax
        )


@dataclass(frozen=True, eq=False)
class Analysis:
    """A detector's results for one recording.

    Attributes
    ----------
    seconds : float
        The recording's duration.
    margins, probabilities, tagged : arrays of shape (classes,)
        The log-odds, the probability and the decision that each class occurs.
    events : list of Event
    timeline : Timeline or None
        None unless it was requested.
    notes : tuple of str
        Warnings about the file, such as that it is truncated.
    """

    seconds: float
    margins: Float64
    probabilities: Float64
    tagged: Mask
    events: list[Event]
    timeline: Timeline | None
    notes: tuple[str, ...]


type Interval = tuple[float, float]
"""An onset and an offset in seconds. The offset may be infinite."""


class EndOfStream(NamedTuple):
    """A recording's duration and warnings. They come with its last block."""

    seconds: float
    notes: tuple[str, ...]
