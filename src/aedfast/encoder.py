"""``Encoder``: unsupervised feature vectors for recordings."""

import sys
from collections.abc import Iterable, Iterator, Sized
from dataclasses import KW_ONLY, dataclass, fields, replace
from importlib import import_module
from itertools import repeat
from os import PathLike
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from aedfast._parallel.mapping import OnError, Progress, map_recordings
from aedfast._serialization.arrays import write_npy
from aedfast._serialization.atomic import atomic_write
from aedfast._serialization.model_file import read_model, write_model
from aedfast._utils.validation import EstimatorMixin, check_choice, check_integer, resolve_seed
from aedfast.audio.discovery import check_recordings, scan_with_warnings
from aedfast.exceptions import AudioError, InputError, ModelFileError
from aedfast.features.base import SegmentFeatureExtractor
from aedfast.features.custom import CustomFeatureConfig, FeatureFunction, describe_custom_function
from aedfast.features.encoding import EncoderModel, EncodingResult, Vectorizer
from aedfast.features.fitting import (
    AnalysisSettings,
    InputRecording,
    open_feature_trainer,
    sample_recordings,
)
from aedfast.features.reading import open_inference_cache
from aedfast.features.segments import LiveSegmentStream
from aedfast.features.soft_counts import SoftCountConfig
from aedfast.gmm.mixture import Encoding, fit_instance_mixture, get_max_sample_rows
from aedfast.types import Float32, Recording

ENCODINGS = ("fisher", "supervector", "segments")
MAX_COMPONENTS = 4096
_UNSAVED_PARAMETERS = ("features", "cache", "scheduler", "n_threads")


@dataclass(eq=False, repr=False)
class Encoder(EstimatorMixin[EncoderModel]):
    """Turns each recording into one float32 vector, or into its segments' soft counts.

    A recording is a path, or ``(samples, sample_rate)`` with samples shaped (n,) or (n, channels).
    It is a scikit-learn transformer that needs no labels. Once fitted, any number of threads may
    use it at once.

    Parameters
    ----------
    encoding
        "fisher" or "supervector" give ``2 * n_components * n_words`` values of unit length. They
        leave digital silence out, and are zero if there is nothing else. "segments" gives a
        matrix per recording, shaped (segments, n_words).
    n_words
        The number of components of the frame GMM. It is reduced for very little audio.
    n_components
        The number of components of the segment GMM. It is reduced to at most one per 8 segments.
    sample_rate
        The analysis rate in Hz. None takes the lowest that is common in the training audio.
    fmin, fmax
        The analyzed frequency band, in Hz.
    n_mfcc, n_mels
        The number of MFCCs per frame, and of the mel bands that they are computed from.
    segment_seconds, hop_seconds
        The duration of a segment, and the interval between segment onsets.
    relevance
        The supervector's MAP relevance factor: the segment count that adapts a component halfway.
    features
        A function to use in place of the soft counts, as for ``Detector``.
    cache
        A directory that stores each training file's frames, so that they are not decoded again.
    scheduler
        A Dask scheduler's address or a ``distributed.Client``, to spread the recordings over.
    n_threads
        None uses every core. Results do not depend on it.
    random_state
        The seed for sampling recordings and initializing the GMMs.

    Attributes
    ----------
    n_features_out_
        The number of output columns.
    sample_rate_
        The analysis rate in Hz.
    """

    encoding: Literal["fisher", "supervector", "segments"] = "fisher"
    _: KW_ONLY
    n_words: int = 64
    n_components: int = 16
    sample_rate: int | None = None
    fmin: float | None = None
    fmax: float | None = None
    n_mfcc: int = 21
    n_mels: int = 40
    segment_seconds: float = 1.0
    hop_seconds: float = 0.5
    relevance: float = 16
    features: FeatureFunction | None = None
    cache: str | PathLike[str] | None = None
    scheduler: Any = None
    n_threads: int | None = None
    random_state: Any = 0

    def fit(
        self,
        recordings: Iterable[Recording],
        y: Any = None,
        *,
        progress: Progress | None = None,
        on_error: OnError | None = None,
    ) -> Self:
        """Fit both GMMs to a seeded sample of the recordings.

        Parameters
        ----------
        recordings
            Paths, or ``(samples, sample_rate)`` pairs with samples shaped (n,) or (n, channels).
        y
            Ignored.
        progress
            Called with a stage's name, its completed count and its total count.
        on_error
            Called with the index and the error of an unreadable recording, which is then skipped.
            If None, the error is raised.

        Returns
        -------
        Encoder
            This encoder.
        """
        check_choice(self.encoding, "encoding", ENCODINGS)
        n_components = check_integer(self.n_components, "n_components", maximum=MAX_COMPONENTS)
        encoding = {
            "fisher": Encoding.create_fisher(),
            "supervector": Encoding.create_supervector(self.relevance, True, "improved"),
        }.get(self.encoding)
        seed = resolve_seed(self.random_state)
        config_class = SoftCountConfig if self.features is None else CustomFeatureConfig
        config = config_class(
            **{field.name: getattr(self, field.name) for field in fields(config_class)}
        )
        config.get_sample_size()
        inputs = [
            InputRecording(recording, index=index)
            for index, recording in enumerate(check_recordings(recordings))
        ]
        with open_feature_trainer(
            self.cache, self.n_threads, self.scheduler, progress, on_error
        ) as trainer:
            opened = trainer.probe_recordings(inputs)
            rng, mixture = np.random.default_rng(seed), None
            analysis = AnalysisSettings(self.sample_rate, self.fmin, self.fmax)
            extractor = analysis.create_frame_extractor(config, opened)
            sample = sample_recordings(opened, rng)
            if not encoding and self.cache is None:  # nothing will read the frames again
                trainer = replace(trainer, sample_cache=None)
            features = trainer.fit_features(config, extractor, sample, rng)
            if encoding:
                n_rows = get_max_sample_rows(features.width, n_components)
                rows = trainer.sample_segments(features, sample, n_rows, rng)
                mixture = fit_instance_mixture(rows, n_components, rng, shrink_to_fit=True)
        settings = self.get_params()
        for name in _UNSAVED_PARAMETERS:
            del settings[name]
        self.model_ = EncoderModel(settings | {"random_state": seed}, features, mixture, encoding)
        return self

    @property
    def n_features_out_(self) -> int:
        return self._model.width

    @property
    def sample_rate_(self) -> int:
        return self._model.features.frame_extractor.sample_rate

    def get_feature_names_out(self, input_features: Any = None) -> NDArray[np.object_]:
        """Return the ``n_features_out_`` column names. ``input_features`` is ignored."""
        name = self._model.settings["encoding"] if self._model.mixture else "word"
        return np.array([f"{name}{i}" for i in range(self.n_features_out_)], object)

    def scan(self, recordings: Iterable[Recording]) -> Iterator[EncodingResult | AudioError]:
        """Encode recordings in parallel, and yield errors as values.

        Parameters
        ----------
        recordings
            Paths, or ``(samples, sample_rate)`` pairs with samples shaped (n,) or (n, channels).
            The iterable is consumed lazily, and may be infinite.

        Returns
        -------
        iterator
            For each recording in order, its ``values``, ``seconds`` and ``notes``, or its
            ``AudioError``.
        """
        cache = open_inference_cache(self.cache, self._model.features)
        jobs = zip(check_recordings(recordings), repeat(None))
        work = Vectorizer(self._model, cache)
        return map_recordings(work, jobs, n_threads=self.n_threads, scheduler=self.scheduler)

    def iter_transform(self, recordings: Iterable[Recording]) -> Iterator[Float32]:
        """Yield the rows of ``transform`` lazily. An unreadable recording raises ``AudioError``."""
        return (result.values for result in scan_with_warnings(self.scan, recordings))

    def transform(
        self,
        recordings: Iterable[Recording],
        *,
        out: NDArray[Any] | str | PathLike[str] | None = None,
    ) -> Any:
        """Encode each recording.

        Parameters
        ----------
        recordings
            Paths, or ``(samples, sample_rate)`` pairs with samples shaped (n,) or (n, channels).
        out
            An array to fill, or the path of a .npy file to write in constant memory.

        Returns
        -------
        ndarray of float32, shape (n_recordings, n_features_out_)
            A memory map if ``out`` is a path. For "segments", a list of arrays shaped
            (n_segments, n_features_out_).
        """
        rows, width = self.iter_transform(recordings), self.n_features_out_
        count = len(recordings) if isinstance(recordings, Sized) else -1
        if self._model.mixture is None:
            if out is not None:
                raise InputError('out does not apply to "segments"; use iter_transform')
            return list(rows)
        if out is None:
            matrix: Any = np.fromiter(rows, np.dtype((np.float32, width)), count)
            return self._wrap_output(matrix, recordings)
        if isinstance(out, str | PathLike):
            return _save_array(rows, width, Path(out))
        return _fill_array(rows, width, count, out)

    def fit_transform(
        self, recordings: Iterable[Recording], y: Any = None, **fit_params: Any
    ) -> Any:
        """Call ``fit`` with ``fit_params``, and return ``transform(recordings)``."""
        reiterable = list(recordings) if isinstance(recordings, Iterator) else recordings
        return self.fit(reiterable, **fit_params).transform(reiterable)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Make ``transform`` give a "pandas" or "polars" data frame, or the "default" array."""
        if transform is not None:
            check_choice(transform, "transform", ("default", "pandas", "polars"))
            if transform != "default" and self.encoding == "segments":
                raise InputError(
                    f'transform={transform!r} needs one row per recording, got encoding="segments"'
                )
            self._sklearn_output_config = {"transform": transform}  # ``clone`` copies this name
        return self

    def _wrap_output(self, rows: Float32, recordings: object) -> Any:
        sklearn = sys.modules.get("sklearn")  # its global setting exists only if it is imported
        global_setting = sklearn.get_config()["transform_output"] if sklearn else "default"
        library = getattr(self, "_sklearn_output_config", {}).get("transform", global_setting)
        if library == "default":
            return rows
        module, names = import_module(library), self.get_feature_names_out().tolist()
        if library == "polars":
            return module.DataFrame(rows, names, orient="row")
        index = recordings.index if isinstance(recordings, module.Series) else None
        return module.DataFrame(rows, index, names, copy=False)

    def stream(self, sample_rate: int) -> FeatureStream:
        """Start computing segment features of live audio, for any ``encoding``.

        Parameters
        ----------
        sample_rate
            The rate of the samples that will be pushed, in Hz.

        Returns
        -------
        FeatureStream
        """
        return FeatureStream(self._model.features, sample_rate)

    def describe(self) -> dict[str, Any]:
        """Return the settings and the output width, as JSON-compatible values."""
        settings = {
            name: value for name, value in self._model.settings.items() if value is not None
        }
        return {
            "encoding": settings.pop("encoding"),
            "sample_rate": self.sample_rate_,
            **describe_custom_function(self._model.features),
            "n_features": self.n_features_out_,
            "settings": settings,
        }

    def save(self, path: str | PathLike[str]) -> None:
        """Write the encoder to ``path`` atomically, replacing any file there."""
        write_model(path, self._model)

    @classmethod
    def load(cls, path: str | PathLike[str], *, features: FeatureFunction | None = None) -> Self:
        """Read an encoder that ``save`` wrote. Loading runs no code from the file.

        Parameters
        ----------
        path
            The .aed file.
        features
            The feature function, if the encoder was fitted with one.

        Returns
        -------
        Encoder
        """
        model = read_model(path, EncoderModel, features)
        if set(model.settings) != set(cls._get_default_params()) - set(_UNSAVED_PARAMETERS):
            raise ModelFileError(f"{path} has damaged settings")
        encoder = cls(**model.settings, features=features)
        encoder.model_ = model
        return encoder


class FeatureStream:
    """Segment features of live audio. Any block size gives the rows of "segments".

    Row ``i`` begins at ``i * hop_seconds``, and is returned at most ``delay`` seconds of audio
    after its end.
    """

    def __init__(self, features: SegmentFeatureExtractor, sample_rate: int) -> None:
        self._live = LiveSegmentStream(features, sample_rate)
        self.hop_seconds, self.delay = features.step_seconds, self._live.delay

    def push(self, block: ArrayLike) -> Float32:
        """Take samples shaped (n,) or (n, channels), and return the finished rows, if any."""
        return self._live.push(block)[0]

    def close(self) -> Float32:
        """End the recording, and return the remaining rows."""
        return self._live.close()[0]


def _fill_array(rows: Iterator[Float32], width: int, count: int, out: Any) -> Any:
    if not (isinstance(out, np.ndarray) and out.dtype.kind == "f" and out.flags.writeable):
        raise InputError(f"out must be a path or a writable array of floats, got {out!r:.80}")
    if out.shape[1:] != (width,) or count not in (-1, len(out)):
        raise InputError(f"out must be shaped (recordings, {width}), got {out.shape}")
    array, row_count = np.asarray(out), 0  # indexing a memory map is several times slower
    for row_count, row in enumerate(rows, 1):
        if row_count > len(out):
            raise InputError(f"out has {len(out)} rows, and there are more recordings")
        array[row_count - 1] = row
    if row_count < len(out):
        raise InputError(f"out has {len(out)} rows, but there are only {row_count} recordings")
    return out


def _save_array(rows: Iterator[Float32], width: int, path: Path) -> Any:
    if path.suffix.lower() != ".npy":
        raise InputError(f"out must end in .npy, got {path}")
    with atomic_write(path) as file:
        write_npy(file, rows, width)
    return np.load(path, "r")
