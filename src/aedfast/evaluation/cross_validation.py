"""Cross-validation of several methods and settings at once.

Each file is decoded once, into a cache of frames. Within a fold, candidates that have the same
features share them, and only the classifiers are fitted apart.
"""

import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import batched, product
from os import PathLike
from time import process_time, thread_time
from typing import Any, NamedTuple

import numpy as np

from aedfast._parallel.mapping import OnError, Progress, skip_failures
from aedfast._utils.numerics import assign_stratified_folds, encode_groups
from aedfast._utils.threads import get_thread_count, map_jobs
from aedfast._utils.validation import check_integer, resolve_seed
from aedfast.audio.discovery import check_recordings
from aedfast.detection.pooling import WindowStream
from aedfast.detector import Detector
from aedfast.evaluation.annotation_sets import AnnotationSet, read_reference
from aedfast.evaluation.comparison import Comparison, align_annotations
from aedfast.evaluation.scoring import compute_metrics
from aedfast.exceptions import AedfastWarning, InputError
from aedfast.features.base import FrameExtractor
from aedfast.features.fitting import FeatureTrainer, open_feature_trainer
from aedfast.features.reading import populate_cache
from aedfast.labels.annotations import Labels
from aedfast.labels.tables import format_list
from aedfast.methods import DEFAULT_METHOD
from aedfast.training.bags import get_tagged_classes, make_bags, make_problem
from aedfast.training.config import TrainingConfig, create_config
from aedfast.training.dataset import Example, make_examples
from aedfast.training.pipeline import train_model
from aedfast.training.preparation import extract_features, open_examples, prepare_dataset
from aedfast.types import Event, Int64, Recording

MAX_CANDIDATES = 10_000
DEFAULT_FOLD_COUNT = 5
MIN_TRIALS_PER_THREAD = 4  # With fewer, one slow trial would leave the other threads idle.
RANKING_BATCH_SIZE = 256  # Recordings, each padded to the longest of them.
MAX_GROUPS = 200  # With more, a group is rarely a site, and a sweep's metrics would be slow.
THRESHOLD_METRICS = ("right", "predicted", "precision", "recall", "f")


def crossval(
    recordings: Labels | Iterable[Recording],
    tags: Iterable[str | Iterable[str]] | None = None,
    *,
    events: Iterable[Iterable[Event] | None] | None = None,
    unchecked: Iterable[str | Iterable[str]] | None = None,
    groups: Iterable[Any] | None = None,
    backgrounds: Iterable[Recording] | None = None,
    folds: int | Iterable[Any] | None = None,
    method: str | Sequence[str] = DEFAULT_METHOD,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    calibrate: bool = True,
    reference: Any = None,
    cache: str | PathLike[str] | None = None,
    n_threads: int | None = None,
    random_state: Any = 0,
    progress: Progress | None = None,
    on_error: OnError | None = None,
    **options: Any,
) -> list[dict[str, Any]]:
    """Score every recording with a model that learned nothing from its fold, and evaluate that.

    Give ``Labels``, or the arguments of ``Detector.fit``. Other options are ``Detector``'s, and
    each goes to the methods that have it.

    Parameters
    ----------
    folds
        Each recording's fold, or how many to make: stratified, and keeping groups whole. By default
        they are the labels' own, or else five.
    method
        One name or several.
    sweep
        Values to try in every combination, as in ``{"n_components": [1, 4, 8]}``.
    calibrate
        True tests just the detector that ``fit`` would give. False ranks recordings by the raw
        scores of a single fit, which is faster and gives no tags or events.
    reference
        Labels to score against in place of those that are learned from, such as timed ones.

    Returns
    -------
    A dict for each method and combination. It holds what ``evaluate`` returns for the pooled folds,
    and ``method``, ``settings`` (those swept), ``feature_seconds`` and ``training_seconds`` (CPU
    time a fold), ``classes``, ``scores`` shaped (recordings, classes) and ``folds``. ``groups``
    has the metrics of each group's recordings, or is None without groups or with more than 200.
    """
    examples = make_examples(recordings, tags, events, unchecked, groups)
    if isinstance(recordings, Labels) and folds is None:
        folds = recordings.folds
    seed, methods = (
        resolve_seed(random_state),
        [method] if isinstance(method, str) else list(method),
    )
    if not calibrate and "n_synthetic" not in (sweep or {}):
        options.setdefault("n_synthetic", 0)  # they guard thresholds, and there are none
    backgrounds = [] if backgrounds is None else list(check_recordings(backgrounds))
    candidates = make_candidates(methods, sweep or {}, options, seed, bool(backgrounds))
    fold_numbers = assign_folds(examples, folds, seed)
    classes = sorted({name for example in examples for name in example.tags})
    has_paths = all(isinstance(example.audio, str | PathLike) for example in examples)
    names = [example.name for example in examples] if has_paths else None
    truth = _list_labels(examples) if reference is None else read_reference(reference)
    trials = [_Trial(candidate, len(examples), classes, names) for candidate in candidates]
    with warnings.catch_warnings(action="ignore"):  # A wrong reference fails before any training.
        align_annotations(replace(trials[0].get_predictions(), failed=()), truth)

    with open_feature_trainer(cache, n_threads, None, progress, on_error) as fitter:
        # The method that needs the shortest clips may have a warning to give.
        configs = (candidate.config for candidate in candidates)
        config = min(configs, key=lambda config: config.method.max_clip_seconds or np.inf)
        opened, negatives = open_examples(config, examples, backgrounds, fitter)
        groups_by_features = _group_by_features(trials, opened + negatives)
        if frame_cache := fitter.sample_cache:
            decode = partial(
                populate_cache, [front for front, _ in groups_by_features], frame_cache
            )
            opened = [example for example, _ in fitter.map_readable("Decoding", decode, opened)]
        test_folds = np.unique(fold_numbers[[example.index for example in opened]])
        if len(test_folds) < 2:
            raise InputError("the recordings that can be read are all in one fold")
        report = progress or (lambda *_: None)
        report("Learning", finished_count := 0, total := len(test_folds) * len(trials))
        for number in test_folds:
            train = [example for example in opened if fold_numbers[example.index] != number]
            test = [example for example in opened if fold_numbers[example.index] == number]
            _warn_of_missing_classes(train, test)
            for front, group in groups_by_features:
                config = group[0].candidate.config
                config = replace(
                    config, analysis=config.analysis._replace(sample_rate=front.sample_rate)
                )
                fold = _Fold(
                    config, FeatureTrainer(frame_cache, frame_cache), train, negatives, test
                )
                for _ in fold.run_trials(group, calibrate):
                    report("Learning", finished_count := finished_count + 1, total)
    members: dict[str, list[int]] = {}
    for example in examples:
        if example.group[0] == "group":
            members.setdefault(str(example.group[1]), []).append(example.index)
    with warnings.catch_warnings():
        results = []
        for trial in trials:
            results.append(
                trial.compute_metrics(truth, members, calibrate) | {"folds": fold_numbers}
            )
            warnings.simplefilter("ignore", AedfastWarning)  # They would only repeat.
    return results


class _Trial:
    """One candidate's predictions, which the folds fill in."""

    def __init__(
        self, candidate: Candidate, count: int, classes: list[str], names: list[str] | None
    ) -> None:
        self.candidate, self.classes, self._names = candidate, classes, names
        self.scores = np.full((count, len(classes)), np.nan)
        self.tagged = np.zeros(self.scores.shape, bool)
        self.events: list[list[Event] | None] = [None] * count
        self.seconds: dict[int, float] = {}
        self.timings: list[tuple[float, float]] = []

    def get_columns(self, classes: Iterable[str]) -> list[int]:
        return [self.classes.index(name) for name in classes]

    def get_predictions(self) -> AnnotationSet:
        return AnnotationSet(
            [()] * len(self.events),
            self.events,
            names=self._names,
            columns=self.classes,
            scores=np.where(np.isnan(self.scores), 0, self.scores),
            tagged=self.tagged,
            seconds=self.seconds,
            failed=[i for i in range(len(self.events)) if i not in self.seconds],
            complete=True,
        )

    def compute_metrics(
        self, truth: AnnotationSet, members: Mapping[str, list[int]], calibrated: bool
    ) -> dict[str, Any]:
        """``members`` has the indices of each group's recordings."""
        comparison, groups = align_annotations(self.get_predictions(), truth), {}
        for name in sorted(members) if len(members) <= MAX_GROUPS else ():
            is_member = np.isin(range(len(comparison.present)), comparison.rows[members[name]])
            if is_member.any():
                groups[name] = _compute_figures(comparison.select_rows(is_member), calibrated)
                del groups[name]["left_out"]
        feature_seconds, training_seconds = np.mean(self.timings, 0).tolist()
        return {
            "method": self.candidate.config.method_name,
            "settings": self.candidate.swept,
            **_compute_figures(comparison, calibrated),
            "groups": groups or None,
            "feature_seconds": feature_seconds,
            "training_seconds": training_seconds,
            "classes": self.classes,
            "scores": self.scores,
        }


def _compute_figures(comparison: Comparison, calibrated: bool) -> dict[str, Any]:
    figures = compute_metrics(comparison)
    if not calibrated:
        level = figures["recordings"]
        for part in (level["micro"], level["macro"], *level["classes"].values()):
            part.update({name: None for name in THRESHOLD_METRICS if name in part})
    return figures


class _Fold:
    """One fold's features, which are learned from its training part alone."""

    def __init__(
        self,
        config: TrainingConfig,
        fitter: FeatureTrainer,
        train: list[Example],
        backgrounds: list[Example],
        test: list[Example],
    ) -> None:
        self._fitter, self._test, start_time = fitter, test, process_time()
        self._features, self._items = prepare_dataset(config, train, backgrounds, fitter)
        self._feature_seconds = process_time() - start_time

    def run_trials(self, trials: Sequence[_Trial], calibrate: bool) -> Iterator[None]:
        """Yield as each trial gets this fold's predictions. Many trials take a thread each."""
        if not calibrate:
            self._test_items = extract_features(self._test, self._features, self._fitter)
            self._classes = get_tagged_classes(self._items)
            bags, self._window = make_bags(self._items, self._classes, self._features)
            self._problem = make_problem(bags, self._items, self._classes)
        run_trial = self._detect_events if calibrate else self._rank_recordings
        if len(trials) >= MIN_TRIALS_PER_THREAD * get_thread_count():
            return map_jobs(partial(run_trial, thread_time), trials)
        return map(partial(run_trial, process_time), trials)

    def _detect_events(self, clock: Callable[[], float], trial: _Trial) -> None:
        config, cache, start_time = trial.candidate.config, self._fitter.cache, clock()
        detector = Detector(config.method_name, cache=cache.directory if cache else None)
        detector.model_ = train_model(config, self._features, self._items)
        trial.timings.append((self._feature_seconds, clock() - start_time))
        columns = trial.get_columns(detector.classes_)
        audio: list[Any] = [example.audio for example in self._test]
        for index, analysis in skip_failures(detector.scan(audio)):
            row = self._test[index].index
            trial.scores[row] = 0
            trial.scores[row, columns] = analysis.probabilities
            trial.tagged[row, columns] = analysis.tagged
            trial.events[row], trial.seconds[row] = analysis.events, analysis.seconds

    def _rank_recordings(self, clock: Callable[[], float], trial: _Trial) -> None:
        # A sweep's classifiers share work on one problem. Compared methods are timed separately.
        problem = self._problem if trial.candidate.swept else replace(self._problem)
        start_time, class_count = clock(), len(self._classes)
        (scorer,) = trial.candidate.config.classifier.fit_scorers(problem)
        trial.timings.append((self._feature_seconds, clock() - start_time))
        trial.seconds |= {example.index: example.seconds for example in self._test}
        trial.scores[[example.index for example in self._test]] = -np.inf
        windows = WindowStream(scorer.score_bags, self._window, class_count)
        for batch in batched(self._test_items, RANKING_BATCH_SIZE, strict=False):
            cells = np.ix_([item.example.index for item in batch], trial.get_columns(self._classes))
            trial.scores[cells] = windows.push([item.rows for item in batch]).max(0)


def _list_labels(examples: Sequence[Example]) -> AnnotationSet:
    return AnnotationSet(
        [example.tags for example in examples],
        [example.events for example in examples],
        [example.unchecked for example in examples],
    )


def _group_by_features(
    trials: Sequence[_Trial], opened: Sequence[Example]
) -> list[tuple[FrameExtractor, list[_Trial]]]:
    groups: dict[Any, tuple[FrameExtractor, list[_Trial]]] = {}
    for trial in trials:
        config = trial.candidate.config
        front = config.analysis.create_frame_extractor(config.feature_config, opened)
        key = repr(front), repr(config.feature_config), config.n_synthetic, config.method.heuristics
        groups.setdefault(key, (front, []))[1].append(trial)
    return list(groups.values())


def _warn_of_missing_classes(train: Sequence[Example], test: Sequence[Example]) -> None:
    trained, tested = ({name for item in part for name in item.tags} for part in (train, test))
    if missing := sorted(tested - trained):
        message = (
            f"these classes occur in one fold only, so they count as missed: {format_list(missing)}"
        )
        warnings.warn(message, AedfastWarning, stacklevel=3)


class Candidate(NamedTuple):
    """``swept`` holds the options that distinguish it from the method's other candidates."""

    config: TrainingConfig
    swept: dict[str, Any]


def make_candidates(
    methods: Sequence[str],
    sweep: Mapping[str, Iterable[Any]],
    options: Mapping[str, Any],
    seed: int,
    has_backgrounds: bool,
) -> list[Candidate]:
    """Give each method the options that apply to it. One that applies to none is an error."""
    if not methods:
        raise InputError("method is empty; name at least one")
    grid = {}
    for name, values in sweep.items():
        is_list = isinstance(values, Iterable) and not isinstance(values, str)
        grid[name] = list(values) if is_list else []
        if not grid[name]:
            raise InputError(f"a sweep needs a list of values for {name}, got {values!r}")
        if name in options:
            raise InputError(f"{name} is both set and swept")
    known = {method: {*create_config(method, {}, seed).settings, "features"} for method in methods}
    if unknown := sorted({*grid, *options}.difference(*known.values())):
        raise InputError(
            f"{unknown[0]} does not apply to {' or '.join(known)}; the options are "
            + ", ".join(sorted(set().union(*known.values())))
        )
    candidates = []
    for method, names in known.items():
        axes = {name: values for name, values in grid.items() if name in names}
        fixed = {name: value for name, value in options.items() if name in names}
        for values in product(*axes.values()):
            swept = dict(zip(axes, values, strict=True))
            config = create_config(method, fixed | swept, seed, has_backgrounds)
            candidates.append(Candidate(config, swept))
            if len(candidates) > MAX_CANDIDATES:
                raise InputError(f"a sweep may have at most {MAX_CANDIDATES:,} combinations")
    return candidates


def assign_folds(
    examples: Sequence[Example], folds: int | Iterable[Any] | None, seed: int
) -> Int64:
    """Number the given folds, or make that many. A group is never split."""
    groups = encode_groups(example.group for example in examples)
    if isinstance(folds, Iterable) and not isinstance(folds, str):
        return _number_folds(examples, list(folds), groups)
    group_count = int(groups.max()) + 1
    default_count = min(DEFAULT_FOLD_COUNT, max(group_count, 2))
    fold_count = default_count if folds is None else check_integer(folds, "folds", 2)
    if group_count < fold_count:
        raise InputError(
            f"{fold_count} folds need at least as many groups of recordings, but there are "
            f"{group_count}"
        )
    classes = sorted({name for example in examples for name in example.tags})
    is_tagged = np.array([example.get_recording_labels(classes) > 0 for example in examples])
    assigned = assign_stratified_folds(is_tagged, groups, fold_count, np.random.default_rng(seed))
    return np.unique(assigned, return_inverse=True)[1]


def _number_folds(examples: Sequence[Example], folds: list[Any], groups: Int64) -> Int64:
    if len(folds) != len(examples):
        raise InputError(f"folds has {len(folds)} entries for {len(examples)} recordings")
    group_folds: dict[int, Any] = {}
    for example, fold, group in zip(examples, folds, groups.tolist(), strict=True):
        if fold is None or fold != fold or fold == "":
            raise InputError(f"{example.name} has no fold; give it one, or ask for new folds")
        if group_folds.setdefault(group, fold) != fold:
            raise InputError(
                f"the group {example.group[1]!r} lies in folds {group_folds[group]} and {fold}, so "
                "it would be both trained and tested on; ask for new folds, as with --folds 5"
            )
    if len(set(folds)) < 2:
        raise InputError("all the recordings are in one fold; ask for new ones, as with --folds 5")
    return encode_groups(folds)
