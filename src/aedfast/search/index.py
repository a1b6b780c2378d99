"""The public ``Index`` class: an archive that is analysed once, and then searched by example."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Self

from aedfast._parallel.mapping import OnError, Progress, cluster, map_recordings, skip_failures
from aedfast._serialization.atomic import hold_lock
from aedfast._serialization.model_file import FunctionPlaceholder, read_model, write_model
from aedfast._serialization.signature import is_index, read_signature
from aedfast._utils.threads import limit_threads
from aedfast._utils.validation import resolve_seed
from aedfast.audio.discovery import AudioFile, AudioPath, InputPaths, find_audio, make_path_absolute
from aedfast.audio.reader import probe_recording
from aedfast.exceptions import AedfastWarning, AudioError, InputError
from aedfast.features.custom import FeatureFunction, describe_custom_function
from aedfast.features.fitting import AnalysisSettings
from aedfast.features.projection import ProjectedFeatures
from aedfast.features.reading import open_inference_cache
from aedfast.search import store
from aedfast.search.archive import Archive
from aedfast.search.feature_training import (
    MAX_TRAINING_SECONDS,
    make_feature_config,
    train_index_features,
)
from aedfast.search.inference import StoredRecording
from aedfast.search.queries import (
    SearchExample,
    check_examples,
    fit_logistic_query,
    make_cosine_query,
)
from aedfast.search.ranking import Match, Ranking
from aedfast.search.updating import IndexChanges, get_input_root, update_index
from aedfast.types import Float32
lazy from aedfast.labels.tables import format_list

MAX_GROWTH_RATIO = 10  # of a small index's audio to its training audio, without a warning
MAX_RATE_RATIO = 2  # a recording at this multiple of the index's sample rate gets a warning
ROOT_SAMPLE_SIZE = 16  # recordings whose signatures are compared to locate the archive


class IndexedRecording(NamedTuple):
    """``name`` is the path relative to the archive's directory, with ``/`` as its separator."""

    name: str
    path: str
    seconds: float


class _IndexInputs(NamedTuple):
    """The files to index, the directories among the arguments, and any channel and track."""

    files: list[AudioFile]
    directories: list[Path] | None
    source_options: dict[str, int]


class Index:
    """A directory with one small vector for every half second of an archive.

    Parameters
    ----------
    path
        The directory that ``Index.build`` made.
    audio
        The archive's directory, if it has moved.
    features
        The function that the index was built with, if any. Only new audio needs it.
    cache, scheduler, n_threads
        As for ``Detector``.

    Attributes
    ----------
    changes
        What the last ``build`` or ``add`` did, as counts of recordings.
    """

    def __init__(
        self,
        path: str | PathLike[str],
        *,
        audio: str | PathLike[str] | None = None,
        features: FeatureFunction | None = None,
        cache: str | PathLike[str] | None = None,
        scheduler: Any = None,
        n_threads: int | None = None,
    ) -> None:
        if audio is not None and not Path(audio).is_dir():
            raise InputError(f"audio must be an existing directory, got {audio}")
        self.path = make_path_absolute(Path(path))
        self._root_override = make_path_absolute(Path(audio)) if audio else None
        self.cache, self.scheduler, self.n_threads = cache, scheduler, n_threads
        self.changes = IndexChanges()
        snapshot = store.read_snapshot(Path(path))
        function = FunctionPlaceholder() if features is None else features
        self.features = read_model(self.path / store.FEATURES_FILE, ProjectedFeatures, function)
        self._archive = Archive(snapshot, self._find_root(snapshot), self.features)

    @classmethod
    def build(
        cls,
        recordings: InputPaths,
        path: str | PathLike[str],
        *,
        audio: str | PathLike[str] | None = None,
        features: FeatureFunction | None = None,
        cache: str | PathLike[str] | None = None,
        scheduler: Any = None,
        n_threads: int | None = None,
        progress: Progress | None = None,
        on_error: OnError | None = None,
        **options: Any,
    ) -> Self:
        """Create an index, or update the one at ``path``.

        New files are added, changed files are analysed again, and moved files keep their vectors.
        Files that were deleted from below a given directory are dropped.

        Parameters
        ----------
        recordings
            One or more audio files or directories.
        path
            The index's directory. It must be new, empty or an index.
        audio, features, cache, scheduler, n_threads
            As for ``Index``.
        progress
            Called with a stage's name, its completed count and its total count.
        on_error
            Called with an unreadable file's position and error. The default is a warning.
        **options
            ``sample_rate``, ``fmin`` and ``fmax`` in Hz, ``random_state``, and the features'
            options, such as ``segment_seconds``. They are fixed when the index is created.

        Returns
        -------
        Index
        """
        directory, inputs = Path(path), _collect_inputs(recordings)
        options = {name: value for name, value in options.items() if value is not None}
        with _lock_directory(directory), limit_threads(n_threads), cluster(scheduler):
            if not is_index(directory):
                _create_index(directory, inputs, features, options, progress)
            index = cls(directory, audio=audio, features=features, cache=cache, n_threads=n_threads)
            index._update_recordings(inputs, options, progress, on_error)
        index.scheduler = scheduler
        return index

    def add(
        self,
        recordings: InputPaths,
        *,
        progress: Progress | None = None,
        on_error: OnError | None = None,
    ) -> Self:
        """Index more recordings, and analyse changed ones again. Nothing is dropped.

        Parameters
        ----------
        recordings, progress, on_error
            As for ``build``.

        Returns
        -------
        self
        """
        inputs = _collect_inputs(recordings)._replace(directories=None)
        with _lock_directory(self.path), limit_threads(self.n_threads), cluster(self.scheduler):
            self._update_recordings(inputs, {}, progress, on_error)
        return self

    def _update_recordings(
        self,
        inputs: _IndexInputs,
        options: Mapping[str, Any],
        progress: Progress | None,
        on_error: OnError | None,
    ) -> None:
        def warn_unreadable(_: int, error: AudioError) -> None:
            warnings.warn(f"left out of the index: {error}", AedfastWarning, stacklevel=2)

        archive = replace(self.archive, snapshot=store.read_snapshot(self.path, verify_all=True))
        settings = archive.snapshot.settings
        for name, value in {**options, **inputs.source_options}.items():
            if value != (stored_value := settings["options"].get(name)):
                raise InputError(
                    f"{self.path} was made with {name}={stored_value}, which cannot change; "
                    f"make another index for {name}={value}"
                )
        cache = open_inference_cache(self.cache, self.features)
        on_error = on_error or warn_unreadable
        self.changes, analysed_paths = update_index(
            self.path, archive, inputs.files, inputs.directories, cache, progress, on_error
        )
        self._root_override = None  # the index now stores this root
        if not options.keys() & {"sample_rate", "fmax"}:
            _warn_about_higher_rates(archive, analysed_paths)
        training_seconds = settings["learned_seconds"]
        is_undertrained = training_seconds < MAX_TRAINING_SECONDS / 2
        if (
            is_undertrained
            and self.describe()["hours"] * 3600 > MAX_GROWTH_RATIO * training_seconds
        ):
            warnings.warn(
                f"{self.path} learned its features from only {training_seconds:,.0f} s of audio; "
                "a new index of all the audio would search better",
                AedfastWarning,
                stacklevel=3,
            )

    def _find_root(self, snapshot: store.Snapshot) -> Path:
        """Return the archive's directory. One that was moved along with the index comes first."""
        if self._root_override:
            return self._root_override
        stored_root = Path(snapshot.settings["root"])
        relative_root = make_path_absolute(self.path / snapshot.settings["relative_root"])
        if relative_root == stored_root:
            return stored_root
        is_identical = []
        for position in range(0, len(snapshot), 1 + len(snapshot) // ROOT_SAMPLE_SIZE):
            entry = snapshot[position]
            if signature := read_signature(relative_root / entry.name):
                is_identical.append((signature.size, signature.checksum) == entry.content_key)
        is_same_archive = any(is_identical) and 2 * sum(is_identical) >= len(is_identical)
        return relative_root if is_same_archive else stored_root

    @property
    def archive(self) -> Archive:
        """The latest snapshot of the index, which another process may be updating."""
        previous = self._archive.snapshot
        snapshot = store.read_snapshot(self.path, previous)
        if snapshot is not previous:
            if snapshot.settings["identity"] != previous.settings["identity"]:
                raise InputError(f"{self.path} has been rebuilt; open it again")
            self._archive = Archive(snapshot, self._find_root(snapshot), self.features)
        return self._archive

    @property
    def root(self) -> Path:
        """The archive's directory."""
        return self.archive.root

    def recordings(self) -> list[IndexedRecording]:
        """List the indexed recordings.

        Returns
        -------
        list of (name, path, seconds), sorted by name
        """
        archive = self.archive
        return [
            IndexedRecording(entry.name, archive.get_path(entry), entry.seconds)
            for entry in archive.entries
        ]

    def __iter__(self) -> Iterator[StoredRecording]:
        """Yield the recordings as paths that a detector trained on this index need not decode."""
        archive = self.archive
        return map(archive.get_stored_recording, archive.entries)

    def find(self, path: str | PathLike[str]) -> IndexedRecording | None:
        """Look up a recording.

        Parameters
        ----------
        path
            Its name in the index, or its path.

        Returns
        -------
        (name, path, seconds), or None if it is not indexed
        """
        archive = self.archive
        entry = archive.snapshot.get_entry(Path(path).as_posix()) or archive.find_entry(path)
        return entry and IndexedRecording(entry.name, archive.get_path(entry), entry.seconds)

    def vectors(self, examples: Iterable[SearchExample]) -> list[Float32]:
        """Return the vectors of examples. Digital silence has none.

        Parameters
        ----------
        examples
            As ``like`` in ``search``.

        Returns
        -------
        list of arrays of shape (steps, 256)
        """
        return [*map(self.archive.read_vectors, check_examples(examples))]

    def search(
        self,
        like: Iterable[SearchExample],
        unlike: Iterable[SearchExample] = (),
        n: int = 20,
        per_recording: int | None = None,
    ) -> list[Match]:
        """Find the sounds that are most similar to the examples.

        One example scores by cosine similarity. With more, a logistic regression is fitted.

        Parameters
        ----------
        like
            Positive examples, inside or outside the archive. Each is a path, a ``Match``, or a
            ``(path, onset, offset)`` in seconds.
        unlike
            Negative examples, in the same forms. No match overlaps them.
        n
            The maximum number of matches.
        per_recording
            The maximum number of matches in any one recording.

        Returns
        -------
        list of Match, best first
        """
        with limit_threads(self.n_threads):
            negatives = check_examples(unlike)
            return self.rank(like, negatives).find_best(n, per_recording, negatives)

    def rank(self, like: Iterable[SearchExample], unlike: Iterable[SearchExample] = ()) -> Ranking:
        """Score the whole archive once, for several selections of matches.

        Parameters
        ----------
        like, unlike
            As for ``search``.

        Returns
        -------
        Ranking
        """
        archive = self.archive
        with limit_threads(self.n_threads):
            positives = [*map(archive.read_positive_vectors, check_examples(like))]
            if not positives:
                raise InputError("like must hold at least one example, got none")
            negatives = [*filter(len, map(archive.read_vectors, check_examples(unlike)))]
            if len(positives) == 1 and not negatives:
                return Ranking(archive, make_cosine_query(positives[0]))
            return Ranking(archive, fit_logistic_query(positives, negatives, archive.background))

    def describe(self) -> dict[str, Any]:
        """Describe the index.

        Returns
        -------
        dict
            Its archive's directory, its size and its settings, as JSON-compatible values.
        """
        archive = self.archive
        return {
            "audio": str(archive.root),
            "recordings": len(archive.snapshot),
            "hours": sum(entry.seconds for entry in archive.entries) / 3600,
            "step_seconds": self.features.step_seconds,
            "sample_rate": self.features.frame_extractor.sample_rate,
            **describe_custom_function(self.features),
            "settings": archive.snapshot.settings["options"],
        }


def _warn_about_higher_rates(archive: Archive, paths: list[Path]) -> None:
    """Warn about recordings of which the index analyses only a small part of the spectrum."""
    index_rate = archive.features.frame_extractor.sample_rate
    headers = skip_failures(
        map_recordings(probe_recording, map(archive.select_channel, paths)), lambda *_: None
    )
    rates = {paths[position]: header.sample_rate for position, header in headers}
    if higher := [path for path, rate in rates.items() if rate >= MAX_RATE_RATIO * index_rate]:
        warnings.warn(
            f"the index ignores sound above {archive.band[1]:,.0f} Hz in {format_list(higher, 3)}, "
            f"recorded at up to {max(rates.values()):,} Hz; to search for higher sounds, build a "
            "separate index of those recordings",
            AedfastWarning,
            stacklevel=4,
        )


def _collect_inputs(recordings: InputPaths) -> _IndexInputs:
    paths = [recordings] if isinstance(recordings, str | PathLike) else list(recordings)
    for path in paths:
        if not isinstance(path, str | PathLike):
            raise InputError(f"recordings must be files or directories, got {type(path).__name__}")
    sources = {(getattr(path, "channel", None), getattr(path, "track", None)) for path in paths}
    if len(sources) > 1:
        raise InputError(f"recordings must all have the same (channel, track), got {sources}")
    files = find_audio(paths)
    directories = [Path(path) for path in paths if Path(path).is_dir()]
    source = zip(("channel", "track"), sources.pop(), strict=True)
    return _IndexInputs(files, directories, {name: value for name, value in source if value})


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    """Hold the write lock of a directory that is an index, or may become one."""
    is_new = not directory.exists()
    is_available = is_new or (directory.is_dir() and store.can_create_index(directory))
    if not (is_available or is_index(directory)):
        raise InputError(
            f"{directory} is in use and is not an index; name a new or empty directory"
        )
    directory.mkdir(parents=True, exist_ok=True)
    with (directory / store.LOCK_FILE).open("ab") as file:
        hold_lock(file, directory)
        try:
            yield
        finally:
            if not is_index(directory):  # feature training failed
                file.close()
                with suppress(OSError):
                    (directory / store.LOCK_FILE).unlink()
                    if is_new:
                        directory.rmdir()


def _create_index(
    directory: Path,
    inputs: _IndexInputs,
    function: FeatureFunction | None,
    options: dict[str, Any],
    progress: Progress | None,
) -> None:
    feature_options = dict(options)
    band = AnalysisSettings(*(feature_options.pop(name, None) for name in AnalysisSettings._fields))
    seed = resolve_seed(feature_options.pop("random_state", 0))
    recordings = [AudioPath(file.path, **inputs.source_options) for file in inputs.files]
    config = make_feature_config(function, feature_options)
    features, training_seconds = train_index_features(recordings, config, band, seed, progress)
    write_model(directory / store.FEATURES_FILE, features)
    resolved = {"sample_rate": features.frame_extractor.sample_rate, "random_state": seed}
    stored_options = options | resolved | inputs.source_options
    store.create_database(directory, get_input_root(inputs.files), stored_options, training_seconds)
