"""``Detector``: learns sounds from labels, and finds them in new recordings."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import repeat
from os import PathLike
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aedfast._parallel.mapping import OnError, Progress, cluster, map_recordings
from aedfast._serialization.model_file import read_model, write_model
from aedfast._utils.threads import limit_threads
from aedfast._utils.validation import EstimatorMixin, check_fraction, resolve_seed
from aedfast.audio.discovery import check_recordings, scan_with_warnings
from aedfast.detection.hierarchy import ClassHierarchy
from aedfast.detection.inference import Regions, Threshold, resolve_thresholds
from aedfast.detection.model import Model
from aedfast.detection.streaming import EventStream, Scanner
from aedfast.exceptions import AudioError, InputError, ModelFileError
from aedfast.features.custom import FeatureFunction, get_custom_features
from aedfast.features.fitting import open_feature_trainer
from aedfast.features.reading import open_inference_cache
from aedfast.labels.annotations import Labels
from aedfast.labels.targets import Tags, Targets
from aedfast.methods import DEFAULT_METHOD
from aedfast.types import Analysis, Event, Float64, Mask, Recording, Timeline
lazy from aedfast.output.sampling import draw_sample
lazy from aedfast.search.index import Index
lazy from aedfast.training.adaptation import adapt_model
lazy from aedfast.training.config import COMMON_OPTIONS
lazy from aedfast.training.fitting import (
    compute_mean_average_precision,
    fit_model,
    mask_parent_tags,
    read_examples,
)


class Detector(EstimatorMixin[Model]):
    """Learns sounds from tags on whole recordings, then tags new ones and finds the events.

    A recording is a path, or ``(samples, sample_rate)`` with samples shaped (n,) or (n, channels).

    Parameters
    ----------
    method
        A name from ``aedfast.methods.METHODS``.
    sample_rate
        The analysis rate in Hz. None takes the lowest that is common in the training audio.
    fmin, fmax
        The analysed frequency range, in Hz.
    precision
        Set the thresholds so that about this fraction of detections is correct. None balances
        misses and false alarms.
    parents
        Classes that are detected when any child is, as ``{"animal": ["dog", "cat"]}``.
        It may be changed after ``fit``.
    cache
        A directory that keeps each training file's frames, so that retraining decodes nothing.
    scheduler
        A Dask scheduler's address or a ``distributed.Client``, to spread the recordings over.
    n_threads
        None uses every core. Results do not depend on it.
    random_state
        The seed of all random choices in training.
    **options
        The method's own, such as ``n_words`` or ``C``. ``features`` replaces the method's segment
        features with a function from (segments, samples) and the rate to (segments, features).

    Attributes
    ----------
    classes_
        The names, which order the columns of every result. They are sorted, unless a matrix of
        tags gave an order.
    sample_rate_
        The analysis rate.
    """

    _targets = Targets()

    def __init__(
        self,
        method: str = DEFAULT_METHOD,
        *,
        sample_rate: int | None = None,
        fmin: float | None = None,
        fmax: float | None = None,
        precision: float | None = None,
        parents: Mapping[str, Sequence[str]] | None = None,
        cache: str | PathLike[str] | None = None,
        scheduler: Any = None,
        n_threads: int | None = None,
        random_state: Any = 0,
        **options: Any,
    ) -> None:
        self.method = method
        self.sample_rate = sample_rate
        self.fmin = fmin
        self.fmax = fmax
        self.precision = precision
        self.parents = parents
        self.cache = cache
        self.scheduler = scheduler
        self.n_threads = n_threads
        self.random_state = random_state
        self.options = options

    def fit(
        self,
        recordings: Labels | Iterable[Recording],
        tags: Tags | None = None,
        *,
        events: Iterable[Iterable[Event] | None] | None = None,
        unchecked: Iterable[str | Iterable[str]] | None = None,
        groups: Iterable[Any] | None = None,
        backgrounds: Iterable[Recording] | None = None,
        index: Index | None = None,
        add: bool = False,
        progress: Progress | None = None,
        on_error: OnError | None = None,
    ) -> Self:
        """Learn from ``Labels``, or from recordings and lists with an entry for each.

        Parameters
        ----------
        recordings
            ``Labels``, which replace the next three parameters, or a list of recordings.
        tags
            The names of the sounds that occur. Any other class is taken to be absent. It may also
            be a 0/1 matrix, in which NaN means unchecked, or each recording's class number.
        events
            Timed labels, or None for a recording that has none.
        unchecked
            Classes that were not checked, or a dict of the intervals in which each was not.
        groups
            Recordings of one group, such as a site, are held out together in calibration.
        backgrounds
            Any audio like that to be searched, in which the sounds are rare. It is learned as
            negatives, and the recordings are also learned mixed into it.
        index
            Use this index's features, and its rows as backgrounds. The detector then takes it in
            place of a list of recordings, and needs to decode little of the archive.
        add
            Keep the fitted classes exactly as they are, and learn only the new ones. Settings of
            the features and of events cannot change, and the rest apply to the new classes.
        progress
            Called with a stage's name, the work done and the work in all.
        on_error
            Called with the index and error of an unreadable recording, which is then left out.
            Without it, the error is raised.

        Returns
        -------
        self
        """
        base = self._model if add else None
        backgrounds = [] if backgrounds is None else list(check_recordings(backgrounds))
        options = {name: getattr(self, name) for name in COMMON_OPTIONS} | self.options
        tags = list(tags) if isinstance(tags, Iterator) else tags
        targets, known = Targets.from_y(tags), base.classes if base else ()
        if add and not all(isinstance(value, str) for value in targets.values):
            raise InputError("added classes need names, in lists or as a data frame's columns")
        examples = read_examples(targets, known, recordings, tags, events, unchecked, groups)
        seed, archive = resolve_seed(self.random_state), index.archive if index else None
        with open_feature_trainer(
            self.cache, self.n_threads, self.scheduler, progress, on_error
        ) as fitter:
            model = fit_model(
                self.method, options, seed, examples, backgrounds, archive, base, fitter
            )
        ClassHierarchy(model.classes, self.parents)  # Validates the parents.
        targets.check_learned(model.classes)
        self.model_, self._targets = model, Targets() if add else targets
        return self

    def partial_fit(
        self,
        recordings: Labels | Iterable[Recording],
        tags: Tags | None = None,
        *,
        events: Iterable[Iterable[Event] | None] | None = None,
        unchecked: Iterable[str | Iterable[str]] | None = None,
        index: Index | None = None,
        progress: Progress | None = None,
        on_error: OnError | None = None,
    ) -> Self:
        """Adapt the fitted classes and their thresholds to verdicts, without the training audio.

        A class with no new verdict keeps its scores. A verdict that was learned before counts once,
        and a corrected one replaces it.

        Parameters
        ----------
        recordings, tags, events, unchecked, progress, on_error
            As for ``fit``. Usually the ``Labels`` of a filled sample table.
        index
            The index that the model was trained with. Its vectors are read in place of the audio.

        Returns
        -------
        self
        """
        model, names = self._model, self._get_hierarchy().names
        if self.precision is not None:
            check_fraction(self.precision, "precision")
        examples = read_examples(self._targets, names, recordings, tags, events, unchecked)
        examples = mask_parent_tags(examples, self.parents or ())
        cache = open_inference_cache(self.cache, model.features)
        archive = index.archive if index else None
        with limit_threads(self.n_threads), cluster(self.scheduler):
            self.model_ = adapt_model(
                model, examples, self.precision, archive, cache, progress, on_error
            )
        return self

    def _get_hierarchy(self, requested: Sequence[str] | None = None) -> ClassHierarchy:
        return ClassHierarchy(self._model.classes, self.parents, requested, self._targets.names)

    @property
    def classes_(self) -> NDArray[Any]:
        return self._targets.get_classes(self._get_hierarchy().names)

    @property
    def sample_rate_(self) -> int:
        return self._model.features.frame_extractor.sample_rate

    def _create_scanner(
        self, threshold: Threshold = None, classes: Sequence[str] | None = None, **outputs: bool
    ) -> Scanner:
        model = self._model
        thresholds = resolve_thresholds(model, self.parents, threshold)
        cache = open_inference_cache(self.cache, model.features)
        return Scanner(model, self._get_hierarchy(classes), thresholds, cache=cache, **outputs)

    def scan(
        self,
        recordings: Iterable[Recording],
        *,
        threshold: Threshold = None,
        classes: Sequence[str] | None = None,
        skip: Iterable[Regions | None] | None = None,
        events: bool = True,
        timeline: bool = False,
    ) -> Iterator[Analysis | AudioError]:
        """Analyse many recordings in one pass, on all cores.

        Parameters
        ----------
        recordings
            They are consumed lazily. It may be an ``Index`` that the model was trained with.
        threshold
            The score that an event must reach, for all classes or for those that a dict names.
            By default, the model's own. A higher threshold only removes events.
        classes
            The classes and parents to report. By default, all of them.
        skip
            For each recording, None or the (onset, offset) intervals to ignore, in seconds.
        events, timeline
            Whether each ``Analysis`` includes these.

        Returns
        -------
        iterator of Analysis or AudioError
            One for each recording, in order. An unreadable recording gives its error.
        """
        scanner = self._create_scanner(threshold, classes, events=events, timeline=timeline)
        regions = repeat(None) if skip is None else skip
        jobs = zip(check_recordings(recordings), regions, strict=skip is not None)
        return map_recordings(scanner, jobs, n_threads=self.n_threads, scheduler=self.scheduler)

    def _scan_or_raise(self, recordings: Iterable[Recording], **options: Any) -> Iterator[Analysis]:
        return scan_with_warnings(partial(self.scan, **options), recordings)

    def _compute_tags(self, recordings: Iterable[Recording]) -> tuple[Float64, Float64, Mask]:
        """Return log-odds, probabilities and decisions, each shaped (recordings, classes)."""
        analyses = self._scan_or_raise(recordings, events=False)
        rows = [(result.margins, result.probabilities, result.tagged) for result in analyses]
        tables = np.reshape(rows, (len(rows), 3, len(self._get_hierarchy().names)))
        return tables[:, 0].copy(), tables[:, 1].copy(), tables[:, 2] > 0

    def decision_function(self, recordings: Iterable[Recording]) -> Float64:
        """Compute the log-odds that each class occurs.

        Parameters
        ----------
        recordings : list of recordings, or Index

        Returns
        -------
        array of shape (recordings, classes), or (recordings,) after a fit to two class numbers
        """
        return self._targets.format_logits(self._compute_tags(recordings)[0])

    def predict_proba(self, recordings: Iterable[Recording]) -> Float64:
        """Compute the probability that each class occurs.

        Parameters
        ----------
        recordings : list of recordings, or Index

        Returns
        -------
        array of shape (recordings, classes)
        """
        return self._targets.format_probabilities(self._compute_tags(recordings)[1])

    def predict(self, recordings: Iterable[Recording]) -> NDArray[Any]:
        """Tag recordings.

        Parameters
        ----------
        recordings : list of recordings, or Index

        Returns
        -------
        boolean array of shape (recordings, classes)
            After a fit to class numbers, each recording's class number instead.
        """
        logits, _, tagged = self._compute_tags(recordings)
        return self._targets.format_predictions(self.classes_, logits, tagged)

    def score(self, recordings: Labels | Iterable[Recording], tags: Tags | None = None) -> float:
        """Compute the mean average precision over the classes that occur in the tags.

        Parameters
        ----------
        recordings, tags
            As for ``fit``. Unchecked recordings are left out.

        Returns
        -------
        float
            A class that the model lacks scores as chance does.
        """
        names = self._get_hierarchy().names
        examples = read_examples(self._targets, names, recordings, tags)
        audio: list[Any] = [example.audio for example in examples]
        logits = dict(zip(names, self._compute_tags(audio)[0].T, strict=True))
        return compute_mean_average_precision(examples, logits)

    def timeline(self, recording: Recording, *, skip: Regions | None = None) -> Timeline:
        """Score every class over time.

        Parameters
        ----------
        recording : path or (samples, sample_rate)
        skip : list of (onset, offset), optional
            Intervals to ignore, in seconds.

        Returns
        -------
        Timeline
        """
        (analysis,) = self._scan_or_raise([recording], skip=[skip], events=False, timeline=True)
        assert analysis.timeline is not None
        return analysis.timeline

    def detect(
        self,
        recording: Recording,
        *,
        threshold: Threshold = None,
        classes: Sequence[str] | None = None,
        skip: Regions | None = None,
    ) -> list[Event]:
        """Find the events in one recording.

        Parameters
        ----------
        recording : path or (samples, sample_rate)
        threshold, classes, skip
            As for ``scan``.

        Returns
        -------
        list of Event
            In order of onset.
        """
        results = self._scan_or_raise(
            [recording], threshold=threshold, classes=classes, skip=[skip]
        )
        (analysis,) = results
        return analysis.events

    def stream(
        self,
        sample_rate: int,
        *,
        threshold: Threshold = None,
        classes: Sequence[str] | None = None,
    ) -> EventStream:
        """Start live detection.

        Parameters
        ----------
        sample_rate : int
            The rate of the incoming audio, in Hz.
        threshold, classes
            As for ``scan``.

        Returns
        -------
        EventStream
            Its ``push(block)`` and ``close()`` return the events that have ended.
        """
        return EventStream(self._create_scanner(threshold, classes), sample_rate)

    def draw_sample(
        self,
        recordings: Iterable[Recording],
        path: str | PathLike[str],
        n: int = 100,
        classes: Sequence[str] | None = None,
        random_state: Any = 0,
    ) -> None:
        """Draw windows of about 5 s over the whole range of scores, for a person to check.

        Fill the table's ``present`` column, and pass it to ``estimate_prevalence``.

        Parameters
        ----------
        recordings : list of paths, or Index
            The archive. An unreadable recording is left out, with a warning.
        path : path
            The CSV table. If it exists, rows are appended and no window is repeated.
        n : int
            The number of windows for each class.
        classes : list of str, optional
            By default, all of them.
        random_state : int
        """
        draw_sample(self, recordings, path, n, classes, random_state)

    def describe(self) -> dict[str, Any]:
        """Summarise the model.

        Returns
        -------
        dict
            The settings, the notes, and each class's held-out AP, thresholds, frequency band and
            number of learned verdicts. A class with verdicts has no held-out AP.
        """
        return replace(self._model, settings=self._get_settings()).describe()

    def _get_settings(self) -> dict[str, Any]:
        parents = self.parents and {
            name: [children] if isinstance(children, str) else sorted(children)
            for name, children in self.parents.items()
        }
        return self._model.settings | {"parents": parents}

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model as one file.

        Parameters
        ----------
        path : path
            Any file there is replaced atomically.
        """
        ClassHierarchy(self._model.classes, self.parents)
        write_model(path, replace(self._model, settings=self._get_settings()))


def load(path: str | PathLike[str], *, features: FeatureFunction | None = None) -> Detector:
    """Read a detector that ``save`` wrote. Loading runs no code from the file.

    Parameters
    ----------
    path : path
    features : callable, optional
        The function that the model was trained with, if any. Loading checks its output.

    Returns
    -------
    Detector
    """
    model = read_model(path, Model, features)
    try:
        custom = get_custom_features(model.features)
        options: dict[str, Any] = {"features": custom.function} if custom else {}
        detector = Detector(model.method, **model.settings, **options)
        detector.model_ = model
        ClassHierarchy(model.classes, detector.parents)
        if not custom:  # Each part has validated itself. This checks that they work together.
            stream = detector.stream(detector.sample_rate_)
            stream.push(np.ones(1))
            stream.close()
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelFileError(f"{path} is damaged ({error})") from error
    return detector
