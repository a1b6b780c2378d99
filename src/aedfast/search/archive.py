"""An index's recordings as local files, and the vectors of any interval of audio."""

import math
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from os import PathLike
from pathlib import Path

import numpy as np

from aedfast._serialization.signature import FileSignature, has_changed, read_signature
from aedfast.audio.discovery import AudioPath, make_path_absolute
from aedfast.audio.reader import probe_recording, read_interval
from aedfast.exceptions import AudioError, InputError
from aedfast.features.base import SegmentFeatureExtractor
from aedfast.features.projection import ProjectedFeatures
from aedfast.features.segments import extract_segment_batch
from aedfast.search.inference import StoredRecording, check_features_key, compute_features_key
from aedfast.search.queries import QueryInterval, SearchExample, check_example, check_examples
from aedfast.search.store import IndexEntry, Snapshot, mask_non_silent, unpack_codes
from aedfast.types import Float32, Float64, Mask

BACKGROUND_ROW_COUNT = 1500
MAX_EXAMPLE_SECONDS = 600  # for an example that has to be decoded
CONTEXT_SECONDS = 12.0  # on each side of an example, for the features' gain normalisation
LOUD_LEVEL_FRACTION = 0.5  # of the range in dB from a clip's quietest step to its loudest
MAX_OUT_OF_BAND_RATIO = 30.0  # of an example's peak power above the band to its peak power in it
SPECTRUM_SAMPLES, MAX_SPECTRUM_SECONDS = 512, 30.0  # frame length and audio for that comparison
TOLERANCE_STEPS = 0.01  # tables round times to a millisecond


@dataclass(frozen=True, eq=False)
class Archive:
    """One snapshot of an index. The recordings' names are relative to the directory ``root``."""

    snapshot: Snapshot
    root: Path
    features: ProjectedFeatures

    @cached_property
    def entries(self) -> list[IndexEntry]:
        """The recordings, in the order in which ``find_audio`` lists a directory."""
        return sorted(self.snapshot, key=lambda entry: entry.name.split("/"))

    @property
    def band(self) -> tuple[float, float]:
        """The lowest and highest analysed frequency, in Hz."""
        options = self.snapshot.settings["options"]
        return options.get("fmin", 0.0), options.get(
            "fmax", self.features.frame_extractor.sample_rate / 2
        )

    @cached_property
    def background(self) -> Float32:
        """The non-silent vectors of a fixed random sample of all the steps."""
        row_counts = self.snapshot.stops - self.snapshot.starts
        total, stops = int(row_counts.sum()), np.cumsum(row_counts)
        rng = np.random.default_rng(0)
        steps = np.sort(rng.choice(total, min(BACKGROUND_ROW_COUNT, total), replace=False))
        unused_row_counts = (self.snapshot.stops - stops)[stops.searchsorted(steps, "right")]
        codes = self.snapshot.codes[steps + unused_row_counts]
        return unpack_codes(codes[mask_non_silent(codes)])

    def get_path(self, entry: IndexEntry) -> str:
        return os.path.join(self.root, entry.name.replace("/", os.sep))  # noqa: PTH118 - hot path

    def select_channel[P: str | PathLike[str]](self, path: P) -> P | AudioPath:
        """Return ``path`` with the channel and track that the index reads."""
        options = self.snapshot.settings["options"]
        channel, track = options.get("channel"), options.get("track")
        return AudioPath(path, channel=channel, track=track) if channel or track else path

    def has_changed(self, entry: IndexEntry) -> bool:
        return has_changed(self.get_path(entry), entry.signature)

    def get_stored_recording(self, entry: IndexEntry) -> StoredRecording:
        audio, codes = self.select_channel(self.get_path(entry)), self.snapshot.get_codes(entry)
        key = compute_features_key(self.features)
        return StoredRecording(audio, codes, entry.seconds, entry.signature, entry.warnings, key)

    def has_features(self, features: SegmentFeatureExtractor) -> bool:
        return compute_features_key(features) == compute_features_key(self.features)

    def check_features(self, features: SegmentFeatureExtractor) -> None:
        """Raise ``InputError`` unless ``features`` are those of this index."""
        check_features_key(compute_features_key(self.features), features)

    def find_entry(self, path: str | PathLike[str]) -> IndexEntry | None:
        """Return the recording at ``path``. If no such file exists, ``path`` may be a name."""
        name = os.fspath(path).removeprefix(f"{self.root}{os.sep}")
        if name != os.fspath(path) and (entry := self.snapshot.get_entry(name)):
            return entry  # the fast path, for a match
        path = Path(path)
        if not os.path.lexists(path) and (entry := self.snapshot.get_entry(path.as_posix())):
            return entry
        for normalize in (make_path_absolute, Path.resolve):
            with suppress(ValueError, OSError, RuntimeError):
                name = normalize(path).relative_to(normalize(self.root)).as_posix()
                if entry := self.snapshot.get_entry(name):
                    return entry
        return None

    def find_by_name(self, name: str) -> IndexEntry | None:
        """Return the recording that has this name, or else the one that formerly had it."""
        get_entry = self.snapshot.get_entry
        return get_entry(name) or get_entry(self.snapshot.current_names.get(name, name))

    def read_vectors(self, example: SearchExample) -> Float32:
        """Return the vectors of an example's non-silent steps, from the index if it has them."""
        interval = check_example(example)
        entry = self._find_unchanged(interval.path)
        if entry is None:
            return _encode_example(*self._locate_audio(interval), self.features)[0]  # type: ignore[arg-type]
        _check_onset(interval, entry.seconds)
        steps = _select_steps(interval, self.features.step_seconds, entry.row_count)
        codes = self.snapshot.get_codes(entry)[steps]
        return unpack_codes(codes[mask_non_silent(codes)])

    def read_positive_vectors(self, example: QueryInterval) -> Float32:
        """Return the vectors of a positive example. Of a whole file, only the loud steps count."""
        audio, signature = self._locate_audio(example)
        if example.offset < math.inf:
            vectors = self.read_vectors(example)
        else:
            try:
                vectors, is_loud = _encode_example(audio, signature, self.features)  # type: ignore[arg-type]
                vectors = vectors[is_loud]
            except AudioError, InputError:  # the audio or the features function is unavailable
                if self._find_unchanged(example.path) is None:
                    raise
                vectors = self.read_vectors(example)
        if not len(vectors):
            raise InputError(f"the example {example} holds only digital silence")
        with suppress(AudioError):  # an indexed example needs no audio
            _check_in_band(audio, signature, self.band[1])  # type: ignore[arg-type]
        return vectors

    def compute_row_ranges(self, examples: Iterable[SearchExample]) -> Float64:
        """Return the start and stop of each indexed example, in fractional rows of the index."""
        ranges = []
        for path, onset, offset in check_examples(examples):
            if entry := self.find_entry(path):
                start = onset / self.features.step_seconds + TOLERANCE_STEPS
                stop = offset / self.features.step_seconds - TOLERANCE_STEPS
                ranges.append(entry.first_row + np.sort([start, stop]).clip(0, entry.row_count))
        return np.reshape(ranges, (-1, 2))

    def _find_unchanged(self, path: str | PathLike[str]) -> IndexEntry | None:
        """Return the entry whose stored vectors are valid for ``path`` and its channel."""
        if isinstance(path, AudioPath) and path != self.select_channel(path.path):
            return None
        entry = self.find_entry(path)
        return None if entry is None or self.has_changed(entry) else entry

    def _locate_audio(self, example: QueryInterval) -> tuple[QueryInterval, FileSignature | None]:
        """Return ``example`` with the path and channel to decode, and that file's signature."""
        entry = None if isinstance(example.path, AudioPath) else self.find_entry(example.path)
        if entry:
            example = example._replace(path=self.select_channel(self.get_path(entry)))
        return example, read_signature(example.path, entry.signature if entry else None)


def _check_onset(example: QueryInterval, seconds: float) -> None:
    if example.onset > seconds:
        raise InputError(f"the example {example} lies past the recording's end, at {seconds:.2f} s")


@lru_cache(maxsize=4096)
def _check_in_band(example: QueryInterval, signature: FileSignature | None, fmax: float) -> None:
    """Raise InputError if the sound lies above ``fmax``. ``signature`` is part of the cache key."""
    if signature is None or probe_recording(example.path).sample_rate <= 2 * fmax:
        return
    offset = min(example.offset, example.onset + MAX_SPECTRUM_SECONDS)
    samples, sample_rate = read_interval(example.path, example.onset, offset)
    frames = samples[: len(samples) - len(samples) % SPECTRUM_SAMPLES].reshape(-1, SPECTRUM_SAMPLES)
    window = np.hanning(SPECTRUM_SAMPLES).astype(np.float32)
    peak_powers = np.abs(np.fft.rfft(frames * window)).max(0, initial=0) ** 2
    frequencies = np.fft.rfftfreq(SPECTRUM_SAMPLES, 1 / sample_rate)
    if peak_powers.max() > MAX_OUT_OF_BAND_RATIO * peak_powers[frequencies <= fmax].max():
        raise InputError(
            f"the example {example} is loudest at {frequencies[peak_powers.argmax()]:,.0f} Hz, "
            f"above the index's band, which ends at {fmax:,.0f} Hz; build a separate index with a "
            "higher sample_rate or fmax"
        )


def _select_steps(example: QueryInterval, step_seconds: float, step_count: int) -> slice:
    """Return the steps whose centres lie in ``example``, or else the step at its centre."""
    onset = min(example.onset / step_seconds, step_count)
    offset = min(example.offset / step_seconds, step_count)
    start = math.ceil(onset - 0.5 + TOLERANCE_STEPS)
    stop = math.ceil(offset - 0.5 - TOLERANCE_STEPS)
    centre = min(int((onset + offset) / 2), step_count - 1)
    return slice(start, stop) if start < stop else slice(centre, centre + 1)


@lru_cache(maxsize=256)
def _encode_example(
    example: QueryInterval, signature: FileSignature | None, features: ProjectedFeatures
) -> tuple[Float32, Mask]:
    """Return the non-silent vectors, and which are loud. ``signature`` is part of the cache key."""
    path, onset, offset = example
    seconds, step_seconds = probe_recording(path).seconds, features.step_seconds
    _check_onset(example, seconds)
    duration = min(offset, seconds) - onset
    if duration > MAX_EXAMPLE_SECONDS:
        raise InputError(
            f"the example {example} lasts {duration:,.0f} s, and the limit outside the index is "
            f"{MAX_EXAMPLE_SECONDS} s; give the sound's onset and offset"
        )
    start = step_seconds * max(0, (onset - CONTEXT_SECONDS) // step_seconds)
    stop = min(offset, onset + MAX_EXAMPLE_SECONDS) + CONTEXT_SECONDS
    samples, _ = read_interval(path, start, stop, features.frame_extractor.sample_rate)
    if not len(samples):
        raise AudioError(path, f"it holds no samples at {onset:g} s")
    (rows,), (is_non_silent,) = extract_segment_batch(
        features, features.frame_extractor.transform_batch([samples])
    )
    shifted = QueryInterval(path, onset - start, offset - start)
    steps = np.arange(len(rows))[_select_steps(shifted, step_seconds, len(rows))]
    steps = steps[is_non_silent[steps]]
    # Levels are measured after pre-emphasis, which suppresses wind and rumble.
    emphasized = np.diff(samples, prepend=samples[0])
    step_starts = np.arange(len(rows)) * features.layout.hop * features.frame_extractor.hop
    energies = np.add.reduceat(np.square(emphasized), step_starts, dtype=float)
    levels = np.log(energies / np.diff(step_starts, append=len(samples)) + 1e-20)[steps]
    low, high = (levels.min(), levels.max()) if len(levels) else (0, 0)
    return rows[steps], levels >= low + LOUD_LEVEL_FRACTION * (high - low)
