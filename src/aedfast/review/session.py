"""What every review does: it stores verdicts, and turns them into a model."""

import math
import threading
import warnings
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from aedfast._parallel.mapping import Progress
from aedfast._serialization.model_file import FunctionPlaceholder
from aedfast._utils.numerics import logit
from aedfast.audio.discovery import AudioPath
from aedfast.audio.reader import probe_recording
from aedfast.detection.model import Model
from aedfast.detector import Detector, load
from aedfast.evaluation.prevalence import estimate_prevalence
from aedfast.exceptions import AedfastError, AedfastWarning, AudioError, InputError
from aedfast.features.custom import FeatureFunction
from aedfast.labels.annotations import (
    ANY_CLASS,
    Annotation,
    convert_verdicts_to_labels,
    is_class,
)
from aedfast.labels.class_names import get_name_key, normalize_name
from aedfast.output.sample_table import SampleTable
from aedfast.report.cards import Player
from aedfast.review.history import ClipKey, History, open_history
from aedfast.review.verdict_table import RowKey, VerdictTable, make_row_key
from aedfast.search.index import Index
from aedfast.training.adaptation import apply_updates

BATCH_SIZE = 8
MAX_EXCERPT_SECONDS = 30.0
BAND_EXAMPLE_COUNT = 3  # the positives from which a class's frequency band is measured
MIN_TRAINING_POSITIVES = 12  # of a new class's right clips, before any verdict is held out
# A new class's thresholds are at least this fraction of the way from this quantile of its wrong
# clips' log-odds to the median of its right ones.
MARGIN_FRACTION, NEGATIVE_QUANTILE = 0.4, 0.9
MIN_MARGIN_POSITIVES, MIN_WRONG_TO_RIGHT_RATIO = 12, 0.75  # for that bound to apply
PRESENT_CELLS = {True: "1", False: "0", None: "?"}

type AudioSource = Path | AudioPath
type Annotations = dict[AudioSource, list[Annotation]]
type Cell = dict[str, Any]
"""A ``present`` value, and the fields that cards.js keeps with it for its undo rule."""


class Clip(NamedTuple):
    """The interval that a verdict covers. ``score`` is None if it must not be shown."""

    name: str
    onset: float
    offset: float
    score: float | None = None


class Batch(NamedTuple):
    """``number`` is the class's verdict count at the time of selection."""

    clips: list[Clip]
    number: int
    warnings: list[str]


class Review(ABC):
    """The state of an open review. Its methods are thread-safe."""

    kind: str
    first_class = ""
    player: Player
    card_seconds = 0.0  # a shorter clip is shown with its surroundings
    index: Index | None = None
    model_path: Path | None = None

    def __init__(self, table: VerdictTable, history: History) -> None:
        self.table, self._history = table, history
        self._lock = threading.RLock()
        self._synchronized_state: object = None
        self._pending_warnings: list[str] = []
        self._cells: dict[RowKey, Cell] = {}
        self._model_bands: dict[str, tuple[float, float]] = {}

    @abstractmethod
    def list_classes(self) -> list[str]:
        """Return the classes that can be reviewed."""

    @abstractmethod
    def select_batch(self, label: str, skipped: Sequence[ClipKey] = ()) -> Batch:
        """Select clips that have no verdict and were not skipped."""

    @abstractmethod
    def summarize_class(self, label: str) -> dict[str, Any]:
        """Return the values of the panel's template."""

    @abstractmethod
    def locate_recording(self, name: str) -> tuple[AudioSource, float] | None:
        """Return the audio and duration of a recording, or None if the page may not use it."""

    @abstractmethod
    def collect_annotations(self) -> Annotations:
        """Return everything that a saved model learns from, by recording."""

    def normalize_label(self, label: str) -> str:
        """Return a class name in the spelling that this review already uses."""
        label = normalize_name(label)
        if not is_class(label) or label == ANY_CLASS:
            raise InputError(f"{label!r} cannot be the name of a class")
        known = {get_name_key(name): name for name in self.list_classes()}
        return known.get(get_name_key(label), label)

    def select_class(self, label: str) -> str:
        """Return ``label`` if it can be reviewed, or else the class that was reviewed last."""
        with self._open_transaction():
            known = {get_name_key(name): name for name in self.list_classes()}
            keys = map(get_name_key, [label, *self._history.read_last_reviewed_labels(), *known])
        if (key := next((key for key in keys if key in known), None)) is None:
            raise InputError("give a clip of the sound, a label file or a model to start from")
        return known[key]

    def read_verdicts(self, label: str) -> dict[ClipKey, bool | None]:
        """Return a class's verdicts in the table's order. None means unsure."""
        with self._open_transaction():
            annotations = self.table.get_annotations()
            positions = {key[:3]: i for i, key in enumerate(self.table.get_present_cells())}
        labels = {annotation.label for annotation in chain.from_iterable(annotations.values())}
        spellings = {
            name for name in labels if get_name_key(name) in (get_name_key(label), ANY_CLASS)
        }
        verdicts = {
            (name, row.onset or 0.0, math.inf if row.offset is None else row.offset): row.present
            for name, rows in annotations.items()
            for row in rows
            if row.label in spellings
        }
        keys = sorted(verdicts, key=lambda key: positions.get(make_row_key(key, label)[:3], -1))
        return {key: verdicts[key] for key in keys}

    def count_verdicts(self, label: str) -> Counter[bool | None]:
        return Counter(self.read_verdicts(label).values())

    def list_judged_clips(self, label: str) -> list[Clip]:
        """Return the clips of a class's verdicts that a card can show, newest first."""
        keys = reversed(self.read_verdicts(label))
        return [Clip(*key) for key in keys if 0 < key[2] - key[1] <= MAX_EXCERPT_SECONDS]

    def list_examples(self, label: str) -> list[ClipKey]:
        """Return intervals that hold the class, of which the page shows the first."""
        return [key for key, present in self.read_verdicts(label).items() if present]

    def find_band(self, label: str) -> tuple[float, float] | None:
        """Return the class's frequency band in Hz: the model's, or else that of its examples."""
        if band := self._model_bands.get(get_name_key(label)):
            return band
        bands = []
        for name, onset, offset in self.list_examples(label)[:BAND_EXAMPLE_COUNT]:
            with suppress(AedfastError):  # the example's card shows the error
                if located := self.locate_recording(name):
                    audio, seconds = located
                    offset = min(offset, seconds, onset + MAX_EXCERPT_SECONDS)
                    bands.append(_measure_band(self.player, audio, seconds, onset, offset))
        if not bands:
            return None
        return min(low for low, _ in bands), max(high for _, high in bands)

    def read_cell(self, key: ClipKey, label: str) -> Cell | None:
        """Return a row's cell. It has no revision if the row was edited outside the page."""
        with self._open_transaction():
            row_key = make_row_key(key, label)
            if row_key not in self.table.get_present_cells():
                return None
            rows = self.table.get_annotations().get(key[0], [])
            values = {make_row_key((key[0], r.onset or 0, r.offset or 0), r.label): r for r in rows}
            present = PRESENT_CELLS[values[row_key].present if row_key in values else None]
            cell = self._cells.get(row_key, {})
        return cell if cell.get("present") == present else {"present": present}

    def record_verdict(
        self, label: str, key: ClipKey, cells: Mapping[str, Cell | None], batch: int | None = None
    ) -> None:
        """Durably store the cells, by class, of a clip that was shown for ``label``."""
        with self._open_transaction():
            cells = {self.normalize_label(name): cell for name, cell in cells.items()}
            if batch is not None and key not in self.read_verdicts(label):
                self._history.write_batch(label, key, batch)
            values = {name: cell["present"] if cell else None for name, cell in cells.items()}
            self._history.write_edits(self.table.set_cells(key[0], key[1:], values))
            self._cells |= {make_row_key(key, name): cell or {} for name, cell in cells.items()}

    def collect_warnings(self) -> list[str]:
        """Return the warnings that have not been shown yet."""
        with self._open_transaction():
            pending, self._pending_warnings = self._pending_warnings, []
        return pending

    @contextmanager
    def _open_transaction(self) -> Iterator[None]:
        """Lock the review, after taking in any change of the index or of the table's file."""
        with self._lock:
            archive = self.index and self.index.archive
            self.table.reload_file()
            if self._synchronized_state != (archive, self.table.signature):
                with self._history.open_transaction():
                    self._synchronize_state()
                self._synchronized_state = archive, self.table.signature
            with self._history.open_transaction():
                yield
            self._synchronized_state = archive, self.table.signature

    def _synchronize_state(self) -> None:
        if restored_count := self.table.restore_edits(self._history.read_edits()):
            self._pending_warnings.append(
                f"{self.table.path.name} lacked the {restored_count:,} newest of your verdicts, as "
                "if an older copy had been saved over it. They were restored. To withdraw a "
                "verdict, set its `present` cell to ?."
            )

    def _inspect_model(self) -> Detector | None:
        """Take the initial model's frequency bands. Saving reports a model that is unreadable."""
        if self.model_path:
            with suppress(AedfastError, OSError):
                detector = load(self.model_path, features=FunctionPlaceholder())
                rows = detector.describe()["classes"]
                self._model_bands = {get_name_key(row["name"]): row["band_hz"] for row in rows}
                return detector
        return None


@lru_cache(maxsize=256)
def _measure_band(
    player: Player, audio: AudioSource, seconds: float, onset: float, offset: float
) -> tuple[float, float]:
    return player.measure_band(audio, seconds, (onset, offset))


def _select_training_annotations(review: Review, annotations: Annotations) -> Annotations:
    """Leave out each class's verdicts after the first half of its right ones.

    A model separates the clips that it was trained on too well to take a threshold from them. So
    the later verdicts are only adapted to, which also sets the thresholds.
    """
    held_out = set()
    for label in review.list_classes():
        verdicts = review.read_verdicts(label)
        remaining = max(MIN_TRAINING_POSITIVES, sum(map(bool, verdicts.values())) // 2)
        for (name, onset, offset), present in verdicts.items():
            if remaining > 0:
                remaining -= bool(present)
            elif located := review.locate_recording(name):
                held_out.add((located[0], onset, offset, get_name_key(label)))
    kept = {
        audio: [
            r for r in rows if (audio, r.onset, r.offset, get_name_key(r.label)) not in held_out
        ]
        for audio, rows in annotations.items()
    }
    return {audio: rows for audio, rows in kept.items() if rows}


def _raise_new_thresholds(model: Model, known_keys: set[str]) -> Model:
    """Keep each new class's thresholds clear of its wrong clips.

    It has met few kinds of negatives, so the threshold with the best F1 on them counts too many.
    If most clips were right, the sound is common, and a rise would lose its fainter calls.
    """
    updates = []
    for update in model.updates:
        verdicts, column = update.verdicts, model.classes.index(update.name)
        logits = update.gain * verdicts.prior_logits + update.offset
        logits += update.correction(verdicts.rows)[:, 0]
        right, wrong = logits[verdicts.is_present], logits[~verdicts.is_present]
        rise, is_new = 0.0, get_name_key(update.name) not in known_keys
        if is_new and MIN_MARGIN_POSITIVES <= len(right) <= len(wrong) / MIN_WRONG_TO_RIGHT_RATIO:
            low = np.quantile(wrong, NEGATIVE_QUANTILE)
            floor = low + MARGIN_FRACTION * (np.median(right) - low)
            rise = max(0.0, float(floor - logit(model.calibration.tag_thresholds)[column]))
        updates.append(replace(update, threshold_shift=update.threshold_shift + rise))
    return apply_updates(model.prior, updates)


def write_reviewed_model(
    review: Review,
    path: Path,
    *,
    features: FeatureFunction | None = None,
    n_threads: int | None = None,
    progress: Progress | None = None,
) -> list[str]:
    """Train the classes that the initial model lacks, adapt them all, and return messages."""
    if not (review.model_path or review.index):
        raise InputError("the sample's model was not found; run `aedfast review SAMPLE MODEL`")
    annotations = {audio: rows for audio, rows in review.collect_annotations().items() if rows}
    rows = [row for row in chain(*annotations.values()) if row.present is not None]
    positive_keys = {get_name_key(row.label) for row in rows if row.present}
    if not (positive_keys or (rows and review.model_path)):
        raise InputError("mark at least one clip as right first")
    detector, index, known_keys = Detector(), review.index, set[str]()
    if review.model_path:
        detector = load(review.model_path, features=features)
        known_keys = set(map(get_name_key, detector.model_.classes))
        index = index if index and index.archive.has_features(detector.model_.features) else None
    detector.n_threads = n_threads
    failures: dict[str, None] = {}
    options: dict[str, Any] = {"index": index, "progress": progress}
    options["on_error"] = lambda _, error: failures.setdefault(f"Left out: {error}")
    with warnings.catch_warnings(action="ignore", category=AedfastWarning):  # see the model's notes
        if positive_keys - known_keys:
            # Without an index's backgrounds, training needs all the wrong clips.
            training = _select_training_annotations(review, annotations) if index else annotations
            try:
                detector.fit(convert_verdicts_to_labels(training), add=bool(known_keys), **options)
            except InputError as error:
                if not known_keys:
                    raise
                failures.setdefault(f"Left out: the new classes, because {error}.")
        if review.model_path or review.table.get_annotations():
            detector.partial_fit(convert_verdicts_to_labels(annotations), **options)
            detector.model_ = _raise_new_thresholds(detector.model_, known_keys)
    detector.save(path)
    origin = f", adapted from {review.model_path.name}" if review.model_path else ""
    return [f"Wrote {path}{origin}.", *failures, *review.collect_warnings()]


@contextmanager
def open_sample_review(
    path: Path, audio: Path | None = None, model_path: Path | None = None
) -> Iterator[SampleReview]:
    """Lock the sample table at ``path``. The other arguments replace the paths that it records."""
    table = VerdictTable(path)
    SampleTable(path).locate_recordings(audio)  # fails before a database is created beside it
    with open_history(path) as history:
        yield SampleReview(table, history, audio, model_path)


class SampleReview(Review):
    """Shows a sample's windows in the order of their draw, and without their scores."""

    kind = "sample"

    def __init__(
        self, table: VerdictTable, history: History, audio: Path | None, model_path: Path | None
    ) -> None:
        super().__init__(table, history)
        self._audio = audio
        sample = SampleTable(table.path)
        self.model_path = model_path or sample.find_model()
        detector = self._inspect_model()
        self.player = (
            Player.from_frame_extractor(detector.model_.features.frame_extractor)
            if detector
            else Player(48_000, 48_000, 24_000)
        )
        with history.open_transaction():
            # Edits of windows that were not drawn belong to an earlier sample of this file name.
            drawn = {(row.filename, row.onset, row.offset) for row in sample.rows}
            if not drawn.issuperset(edit[:3] for edit in history.read_edits()):
                history.clear_tables()

    def _synchronize_state(self) -> None:
        sample = SampleTable(self.table.path)
        self._recordings = sample.locate_recordings(self._audio)
        self._rows = sorted(
            (row for row in sample.rows if row.design),
            key=lambda row: (int(row.design["round"]), int(row.design["draw"])),
        )
        super()._synchronize_state()

    def list_classes(self) -> list[str]:
        with self._open_transaction():
            return sorted({row.label for row in self._rows}, key=get_name_key)

    def _list_unjudged(self, label: str) -> list[ClipKey]:
        verdicts = self.read_verdicts(label)
        keys = ((row.filename, row.onset, row.offset) for row in self._rows if row.label == label)
        return [key for key in keys if key not in verdicts]

    def select_batch(self, label: str, skipped: Sequence[ClipKey] = ()) -> Batch:
        clips = [Clip(*key) for key in self._list_unjudged(label) if key not in skipped]
        return Batch(clips[:BATCH_SIZE], len(self.read_verdicts(label)), self.collect_warnings())

    def summarize_class(self, label: str) -> dict[str, Any]:
        values: dict[str, Any] = {"unjudged_count": len(self._list_unjudged(label))}
        try:
            with self._lock, warnings.catch_warnings(action="ignore", category=AedfastWarning):
                result = estimate_prevalence(self.table.path, classes=[label], by_site=False)
        except AedfastError as error:  # the verdict was stored all the same
            return values | {"error": str(error)}
        return values | {"confidence": result["confidence"], "estimate": result["classes"][label]}

    def locate_recording(self, name: str) -> tuple[AudioSource, float] | None:
        with self._open_transaction():
            audio = self._recordings.get(name)
        return None if audio is None else (audio, probe_seconds(audio))

    def collect_annotations(self) -> Annotations:
        with self._open_transaction():
            annotations = self.table.get_annotations().items()
            return {
                self._recordings[name]: rows
                for name, rows in annotations
                if name in self._recordings
            }


@lru_cache(maxsize=256)
def probe_seconds(audio: AudioSource) -> float:
    """Return a recording's duration. If it is unreadable, its card will show the error."""
    try:
        return probe_recording(audio).seconds
    except AudioError:
        return math.inf
