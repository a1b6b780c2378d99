"""The clip cards that the report and the review page share: their media and their templates."""

import io
import math
from base64 import b64encode
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from hashlib import sha256
from importlib.resources import files
from typing import Any, NamedTuple

import numpy as np
lazy import soundfile

from aedfast.audio.reader import read_intervals
from aedfast.exceptions import require_extra
from aedfast.features.base import FrameExtractor
from aedfast.features.spectrum import compute_mel_edges
from aedfast.report.plot import FrequencyAxis, compute_spectrogram
from aedfast.types import Event, Float32, Interval, Recording

with require_extra("report"):
    import jinja2

CLIP_SECONDS = 5.0
MAX_TICKS, MAX_TICK_POSITION = 5, 0.86  # the position leaves room for its label
_TICK_SECONDS = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 15, 30, 60)


class Lane(NamedTuple):
    """A class's score curve, and its events as (left, width) in fractions of the excerpt."""

    column: int
    points: str
    predicted: list[tuple[float, float]]
    reference: list[tuple[float, float]]


class Media(NamedTuple):
    """The URLs of an excerpt's audio and spectrogram."""

    audio: str
    picture: str


@dataclass(eq=False)
class Excerpt:
    """An interval of a recording that lasts ``seconds``.

    A clip shows one ``event``, and an overview shows ``other_events``. ``labelled`` indexes the
    classes that the reference has there, and ``omitted`` those that have events but no lane.
    """

    start: float
    stop: float
    event: Event | None = None
    recording: int = 0
    seconds: float = math.inf
    lanes: Sequence[Lane] = ()
    labelled: Sequence[int] = ()
    omitted: Sequence[int] = ()
    other_events: Sequence[Event] = ()

    def get_position(self, time: float) -> float:
        return min(max((time - self.start) / (self.stop - self.start), 0), 1)

    @property
    def boxes(self) -> list[tuple[Event, bool]]:
        """The events to draw, and whether each is the clip's ``event``. A tag has no box."""
        main_events = [self.event] if self.event and self.event.onset < self.event.offset else []
        return [(event, bool(main_events)) for event in main_events or self.other_events]

    @property
    def stretch(self) -> Interval:
        """A verdict's interval: the part of the box within the clip, or else the whole clip."""
        onset, offset = self.boxes[0][0][:2] if self.boxes else (self.start, self.stop)
        return round(max(onset, self.start), 3), round(min(offset, self.stop), 3)

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The time axis ticks, as fractions of the excerpt and as text."""
        step = next(s for s in _TICK_SECONDS if s * MAX_TICKS >= self.stop - self.start - 1e-6)
        first, digits = math.ceil(self.start / step - 1e-6), max(0, math.ceil(-math.log10(step)))
        times = (step * (first + n) for n in range(MAX_TICKS))
        return [
            (self.get_position(t), format_time(t, digits))
            for t in times
            if self.get_position(t) < MAX_TICK_POSITION
        ]


def get_clip_seconds(slowdown: float) -> float:
    """Return the duration that a card shows if it plays ``slowdown`` times slower."""
    return CLIP_SECONDS / max(1, slowdown / 2)


def center_interval(middle: float, length: float, seconds: float) -> Interval:
    """Return an interval of ``length`` centred on ``middle``, shifted into [0, ``seconds``]."""
    start = max(0.0, min(middle - length / 2, seconds - length))
    return start, min(start + length, seconds)


def format_time(seconds: float, digits: int = 2) -> str:
    """Format ``seconds`` as [h:]m:ss with ``digits`` decimals.

    >>> format_time(59.999), format_time(3725, 0)
    ('1:00.00', '1:02:05')
    """
    minutes, parts = divmod(round(seconds * 10**digits), 60 * 10**digits)
    start = f"{minutes // 60}:{minutes % 60:02}" if minutes >= 60 else str(minutes)
    return f"{start}:{parts / 10**digits:0{digits + 3 if digits else 2}.{digits}f}"


def _read_resource(name: str) -> str:
    return files("aedfast").joinpath(name).read_text("utf-8")


@cache
def _get_environment() -> jinja2.Environment:
    loader = jinja2.FunctionLoader(_read_resource)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["format_time"] = format_time
    return environment


def render_template(template: str, **values: Any) -> bytes:
    """Render ``template``, which is a path within the package."""
    return _get_environment().get_template(template).render(values).encode(errors="replace")


def load_page_assets(style: str, *scripts: str) -> dict[str, str]:
    """Return a page's CSS and JavaScript, including the cards', and the script's CSP hash."""
    script = "\n".join(map(_read_resource, ("report/cards.js", *scripts)))
    return {
        "style": _read_resource("report/cards.css") + _read_resource(style),
        "script": script,
        "script_source": f"'sha256-{b64encode(sha256(script.encode()).digest()).decode()}'",
    }


with require_extra("report"):
    from PIL import Image

_MP3_RATES = (16_000, 22_050, 32_000, 44_100, 48_000)
_ULTRASONIC_RATE, _SLOWED_RATE = 96_000, 24_000
_MAX_GAIN = 300
_BAND_CONTRAST_FRACTION = 0.6  # of the greatest contrast, which a frequency in the band reaches
_ZOOM_MARGIN = 1.5  # the factor by which a zoomed axis extends past the band on each side
_MIN_ZOOM_BINS = 16  # of the Fourier transform, so that a low and narrow band is not blurred
_COLOURS = [(13, 11, 33), (62, 22, 104), (158, 48, 118), (240, 110, 84), (254, 242, 184)]
_PALETTE = np.column_stack(
    [np.interp(np.linspace(0, 4, 256), range(5), channel) for channel in np.transpose(_COLOURS)]
).astype(np.uint8)


@dataclass(frozen=True)
class Player:
    """Audio is read at ``rate`` and played at ``play_rate``, which is lower for ultrasound."""

    rate: int
    play_rate: int
    fmax: float
    fmin: float | None = None

    @classmethod
    def from_frame_extractor(cls, front: FrameExtractor) -> Player:
        if front.sample_rate > _ULTRASONIC_RATE and front.fmax > _SLOWED_RATE:
            return cls(front.sample_rate, _SLOWED_RATE, front.fmax)
        rate = next((rate for rate in _MP3_RATES if rate >= front.sample_rate), _MP3_RATES[-1])
        return cls(rate, rate, min(front.fmax, rate / 2))

    @property
    def slowdown(self) -> float:
        return self.rate / self.play_rate

    @cached_property
    def axis(self) -> FrequencyAxis:
        return FrequencyAxis.from_sample_rate(self.rate, self.fmax, self.fmin)

    def zoom_to_band(self, low_hz: float, high_hz: float) -> Player:
        """Return a player whose spectrograms show this band and a margin. The audio stays whole."""
        min_width = _MIN_ZOOM_BINS * self.rate / self.axis.window
        fmin = max(min(low_hz / _ZOOM_MARGIN, self.fmax - min_width), self.axis.fmin)
        fmax = min(max(high_hz * _ZOOM_MARGIN, fmin + min_width), self.fmax)
        return replace(self, fmin=fmin, fmax=fmax)

    def measure_band(self, recording: Recording, seconds: float, interval: Interval) -> Interval:
        """Return the frequencies in Hz at which ``interval`` stands out from its surroundings."""
        onset, offset = interval
        length = max(offset - onset, get_clip_seconds(self.slowdown))
        excerpt = Excerpt(*center_interval((onset + offset) / 2, length, seconds))
        intensities = self._compute_intensities(
            self.read_intervals(recording, [(excerpt.start, excerpt.stop)])[0]
        )
        first, last = (int(excerpt.get_position(t) * (intensities.shape[1] - 1)) for t in interval)
        peaks = np.quantile(intensities[:, first : last + 1], 0.98, axis=1)
        contrasts = peaks - np.quantile(intensities, 0.25, axis=1)
        bands = np.flatnonzero(contrasts >= _BAND_CONTRAST_FRACTION * contrasts.max())
        edges = compute_mel_edges(self.axis.n_bands, self.axis.fmin, self.axis.fmax)
        return (edges[bands[0]], edges[bands[-1] + 2]) if len(bands) else (0, self.fmax)

    def read_intervals(self, recording: Recording, intervals: Sequence[Interval]) -> list[Float32]:
        parts, _ = read_intervals(recording, intervals, self.rate)
        return [part if len(part) else np.zeros(1, np.float32) for part in parts]

    def _compute_intensities(self, samples: Float32) -> Float32:
        n_columns = int(np.clip(64 * len(samples) / self.play_rate, 320, 1400))
        seconds = len(samples) / self.rate
        return compute_spectrogram(
            (samples, self.rate), seconds, self.rate, n_columns, self.fmax, self.fmin
        ).intensities

    def encode_webp(self, samples: Float32) -> bytes:
        picture = io.BytesIO()
        pixels = _PALETTE[(255 * self._compute_intensities(samples)[::-1]).astype(np.uint8)]
        Image.fromarray(pixels).save(picture, "WEBP", quality=55, method=2)
        return picture.getvalue()

    def encode_mp3(self, samples: Float32) -> bytes:
        # Normalize the peak, since field recordings are often very quiet.
        samples, audio = samples * (0.8 / max(np.abs(samples).max(), 1 / _MAX_GAIN)), io.BytesIO()
        soundfile.write(audio, samples, self.play_rate, format="MP3", compression_level=0.6)
        return audio.getvalue()

    def encode_data_urls(self, recording: Recording, intervals: Sequence[Interval]) -> list[Media]:
        """Return the audio and the spectrogram of each interval as data URLs."""
        return [
            Media(
                f"data:audio/mpeg;base64,{b64encode(self.encode_mp3(samples)).decode()}",
                f"data:image/webp;base64,{b64encode(self.encode_webp(samples)).decode()}",
            )
            for samples in self.read_intervals(recording, intervals)
        ]
