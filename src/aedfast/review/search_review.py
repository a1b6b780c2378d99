"""A review of an index's matches: its examples, and the selection of the next clips to label."""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain, islice, pairwise, takewhile
from pathlib import Path
from typing import Any

import numpy as np

from aedfast._parallel.mapping import OnError, Progress, skip_failures, track_progress
from aedfast.audio.discovery import make_path_absolute
from aedfast.detector import Detector
from aedfast.exceptions import AedfastError, InputError
from aedfast.labels.annotations import Annotation
from aedfast.labels.class_names import get_name_key
from aedfast.labels.tables import format_list
from aedfast.report.cards import Player, center_interval, get_clip_seconds
from aedfast.review.history import ClassExamples, ClipKey, History, open_history
from aedfast.review.session import (
    BATCH_SIZE,
    Annotations,
    AudioSource,
    Batch,
    Cell,
    Clip,
    Review,
    probe_seconds,
)
from aedfast.review.verdict_table import VerdictTable
from aedfast.search.archive import Archive
from aedfast.search.index import Index
from aedfast.search.queries import QueryInterval
from aedfast.search.ranking import Match, Ranking
from aedfast.search.store import IndexEntry

# After the first batch, one clip is taken at each of these fractions of the best matches' score.
SCORE_FRACTIONS = (0.8, 0.6, 0.4)
# The stopping rule: this many right and wrong clips, or this many batches without a right one.
TARGET_VERDICT_COUNT, MAX_BATCHES_WITHOUT_HIT = 20, 2
EXCLUSION_SECONDS = 10.0  # on each side of a labelled clip, where matches tend to be redundant
MIN_POSITIVES = 10  # a class with fewer is topped up with a model's detections
MAX_EXAMPLES = 100  # positives, and negatives, that the ranking takes from a label file
DETECTION_SAMPLE_SECONDS = 10 * 3600  # of the archive, on which an initial model is run
MAX_DETECTIONS, MAX_DETECTIONS_PER_RECORDING = 60, 3


@contextmanager
def open_review(
    index: Index, path: Path, examples: Mapping[str, ClassExamples], model_path: Path | None = None
) -> Iterator[SearchReview]:
    """Lock the verdict table at ``path``.

    ``examples`` replace the stored ones of their classes, and ``model_path`` the stored model.
    """
    table, is_new = VerdictTable(path), not path.exists()
    table.get_annotations()  # an invalid table fails before a database is created beside it
    if is_new and not examples:
        raise InputError(
            f"{path} does not exist; move it back to continue its review, or give a clip of the "
            "sound, a label file or a model to start from"
        )
    with open_history(path) as history:
        with history.open_transaction():  # a review that cannot start changes nothing
            if is_new:
                history.clear_tables()
            if model_path:
                history.write_model_path(make_path_absolute(model_path))
            review = SearchReview(index, table, history, examples)
            if is_new:
                table.create_file()
        yield review


class SearchReview(Review):
    """Ranks the archive with all the verdicts so far, before each batch."""

    kind = "search"
    index: Index

    def __init__(
        self,
        index: Index,
        table: VerdictTable,
        history: History,
        examples: Mapping[str, ClassExamples],
    ) -> None:
        super().__init__(table, history)
        self.index = index
        self.player = Player.from_frame_extractor(index.features.frame_extractor)
        self.card_seconds = get_clip_seconds(self.player.slowdown)
        self._example_errors: dict[QueryInterval, str] = {}
        with self._open_transaction():
            for label, class_examples in examples.items():
                self._store_examples(self.normalize_label(label), class_examples)
            self.model_path = history.read_model_path()
        self.first_class = self.select_class(next(iter(examples), ""))
        self._inspect_model()

    def list_classes(self) -> list[str]:
        """Return the classes that have examples or a positive verdict."""
        with self._open_transaction():
            annotations = chain.from_iterable(self.table.get_annotations().values())
            positive = (annotation.label for annotation in annotations if annotation.present)
            names = [*self._history.read_labels(), *dict.fromkeys(positive)]
        return sorted(
            {get_name_key(name): name for name in reversed(names)}.values(), key=get_name_key
        )

    def summarize_class(self, label: str) -> dict[str, Any]:
        """Return the verdict counts of each batch, and the state of the stopping rule."""
        with self._open_transaction():
            verdicts, numbers = self.read_verdicts(label), self._history.read_batches(label)
        by_number = defaultdict[int, Counter[bool | None]](Counter)
        for key in verdicts.keys() & numbers.keys():
            by_number[numbers[key]][verdicts[key]] += 1
        batches = [by_number[number] for number in sorted(by_number)]
        miss_count = sum(b[False] for b in takewhile(lambda b: not b[True], reversed(batches)))
        counts = Counter(verdicts.values())
        return {
            "batches": batches,
            "miss_count": miss_count,
            "is_exhausted": miss_count >= MAX_BATCHES_WITHOUT_HIT * BATCH_SIZE,
            "is_complete": min(counts[True], counts[False]) >= TARGET_VERDICT_COUNT,
            "target_count": TARGET_VERDICT_COUNT,
            "max_batches_without_hit": MAX_BATCHES_WITHOUT_HIT,
        }

    def list_examples(self, label: str) -> list[ClipKey]:
        with self._open_transaction():
            like = self._history.read_examples(label).like
        return [(str(name), onset, offset) for name, onset, offset in like] + super().list_examples(
            label
        )

    def locate_recording(self, name: str) -> tuple[AudioSource, float] | None:
        archive = self.index.archive
        if entry := archive.find_by_name(name):
            return archive.select_channel(Path(archive.get_path(entry))), entry.seconds
        with self._open_transaction():
            is_example = Path(name).is_absolute() and name in self._history.read_names()
        return (Path(name), probe_seconds(Path(name))) if is_example else None

    def record_verdict(
        self, label: str, key: ClipKey, cells: Mapping[str, Cell | None], batch: int | None = None
    ) -> None:
        with self._open_transaction():
            key = self._get_current_key(key)
            if entry := self.index.archive.find_by_name(key[0]):
                self._history.write_signatures([entry])
            super().record_verdict(label, key, cells, batch)

    def read_cell(self, key: ClipKey, label: str) -> Cell | None:
        return super().read_cell(self._get_current_key(key), label)

    def _get_current_key(self, key: ClipKey) -> ClipKey:
        """A recording may have been renamed since its card was shown."""
        entry = self.index.archive.find_by_name(key[0])
        return (entry.name, *key[1:]) if entry else key

    def collect_annotations(self) -> Annotations:
        by_name = defaultdict[str, list[Annotation]](list)
        with self._open_transaction():
            for label in self._history.read_labels():
                positives, negatives, _ = self._history.read_examples(label)
                for present, examples in ((True, positives), (False, negatives)):
                    for name, onset, offset in examples:
                        times = () if (onset, offset) == (0, math.inf) else (onset, offset)
                        by_name[str(name)].append(Annotation(label, present, *times))
            for name, verdicts in self.table.get_annotations().items():
                if self.index.archive.find_by_name(name):
                    by_name[name] += verdicts
        annotations: Annotations = {}
        for name, rows in by_name.items():
            audio, _ = self.locate_recording(name) or (self.index.root / name, 0)
            annotations.setdefault(audio, []).extend(rows)
        return annotations

    def collect_warnings(self) -> list[str]:
        """Return the warnings that have not been shown yet, and one about unusable verdicts."""
        with self._open_transaction():
            warnings = super().collect_warnings()
            indexed_names = self.index.archive.snapshot.positions
            missing = [name for name in self.table.get_annotations() if name not in indexed_names]
        if missing:
            names = format_list(sorted(missing), 100)
            warnings.append(f"Left out: the verdicts on {names}, which the index lacks.")
        return warnings

    def select_batch(self, label: str, skipped: Sequence[ClipKey] = ()) -> Batch:
        """Rank with all the verdicts, and select clips that are neither labelled nor skipped."""
        with self._open_transaction():
            verdicts = self.read_verdicts(label)
            indexed_names = self.index.archive.snapshot.positions
            like, unlike, detections = map(self._resolve_paths, self._history.read_examples(label))
        keys: dict[bool | None, list[ClipKey]] = {True: [], False: [], None: []}
        for key, present in verdicts.items():
            if key[0] in indexed_names:
                keys[present].append(key)
        positives, negatives, unsure = map(self._resolve_paths, keys.values())

        seen = [*positives, *negatives, *unsure, *like, *unlike]
        like, unlike = (
            _subsample_examples(like) + positives,
            _subsample_examples(unlike) + negatives,
        )
        unseen = (
            event for event in detections if not any(_has_overlap(event, clip) for clip in seen)
        )
        like += islice(unseen, max(MIN_POSITIVES - len(like), 0))
        ranking = self._rank_archive(label, like, unlike)

        seen += self._resolve_paths(skipped)
        fractions = SCORE_FRACTIONS if verdicts else ()
        matches = _select_diverse(ranking.find_best, BATCH_SIZE - len(fractions), seen)
        scores = [fraction * matches[-1].score for fraction in fractions if matches]
        for score in scores:
            matches += _select_diverse(partial(ranking.find_nearest, score), 1, seen + matches)

        clips = [self._make_clip(ranking, match) for match in matches]
        errors = filter(None, map(self._example_errors.get, like + unlike))
        warnings = [f"Left out: {error}" for error in errors] + self.collect_warnings()
        return Batch(clips, len(verdicts), warnings)

    def _synchronize_state(self) -> None:
        self._follow_recordings(self.index.archive)
        super()._synchronize_state()

    def _follow_recordings(self, archive: Archive) -> None:
        """Give every verdict and example the name that its recording now has in the index."""
        content_keys = self._history.read_signatures()
        entries, changed = dict[str, IndexEntry](), list[str]()
        for name in sorted(self._history.read_names() | self.table.get_annotations().keys()):
            if entry := _identify_recording(archive, name, content_keys.get(name)):
                entries[name] = entry
                if content_keys.get(name) not in (None, entry.content_key):
                    changed.append(entry.name)
        new_names = {name: entry.name for name, entry in entries.items() if name != entry.name}
        self._history.rename_recordings(new_names)
        self._history.write_signatures(entries.values())
        self.table.rename_recordings(new_names)
        if changed:
            self._pending_warnings.append(
                f"Check the verdicts and examples in {format_list(changed, 3)}: the audio has "
                "changed."
            )

    def _store_examples(self, label: str, examples: ClassExamples) -> None:
        """Store an indexed example under its recording's name, and any other by absolute path."""
        archive, names = self.index.archive, {}
        for path in {example.path for example in chain(*examples)}:
            entry = archive.find_entry(path)
            names[path] = entry.name if entry else str(make_path_absolute(Path(path)))
            if entry:
                self._history.write_signatures([entry])
        named = ([(names[path], *times) for path, *times in group] for group in examples)
        self._history.write_examples(label, named)

    def _resolve_paths(self, intervals: Iterable[tuple[Any, float, float]]) -> list[QueryInterval]:
        root = self.index.root
        return [QueryInterval(os.path.join(root, name), *times) for name, *times in intervals]  # noqa: PTH118

    def _filter_usable(self, examples: list[QueryInterval]) -> list[QueryInterval]:
        """Return the examples that can be searched with, and record the errors of the others."""
        for example in examples:
            try:
                self.index.archive.read_positive_vectors(example)
                self._example_errors.pop(example, None)
            except AedfastError as error:
                self._example_errors[example] = str(error)
        return [example for example in examples if example not in self._example_errors]

    def _rank_archive(
        self, label: str, like: list[QueryInterval], unlike: list[QueryInterval]
    ) -> Ranking:
        with suppress(AedfastError):  # errors are rare, so examples are not first tried one by one
            return self.index.rank(like, unlike)
        if usable := self._filter_usable(like):
            return self.index.rank(usable, self._filter_usable(unlike))
        cause = self._example_errors[like[0]] if like else "no clip is marked right"
        raise InputError(f"there is no example of {label!r} to search with: {cause}")

    def _make_clip(self, ranking: Ranking, match: Match) -> Clip:
        """Of a match that is longer than a card, take the highest-scoring part."""
        recording = self.index.find(match.path)
        assert recording is not None
        part_count = max(1, math.ceil((match.offset - match.onset) / self.card_seconds))
        edges = np.linspace(match.onset, match.offset, part_count + 1).tolist()
        parts = [(match.path, *interval) for interval in pairwise(edges)]
        best = int(ranking.score_examples(parts).argmax()) if part_count > 1 else 0
        middle = (edges[best] + edges[best + 1]) / 2
        start, stop = center_interval(middle, self.card_seconds, recording.seconds)
        onset, offset = round(max(match.onset, start), 3), round(min(match.offset, stop), 3)
        return Clip(recording.name, onset, offset, match.score)


def _identify_recording(
    archive: Archive, name: str, content_key: tuple[int, int] | None
) -> IndexEntry | None:
    """Return the recording that was called ``name`` when it had ``content_key``, if that is known.

    Content takes precedence over names, since another recording may have taken the name.
    """
    entry = archive.find_by_name(name) or archive.find_entry(name)
    if entry and content_key in (None, entry.content_key):
        return entry
    if content_key is None:  # the index may have been rebuilt from a parent directory
        candidates = [other for other in archive.entries if other.name.endswith(f"/{name}")]
    else:
        candidates = [other for other in archive.entries if other.content_key == content_key]
    if len(candidates) > 1:
        candidates = [other for other in candidates if name in other.former_names]
    return candidates[0] if len(candidates) == 1 else entry


def _subsample_examples(examples: list[QueryInterval]) -> list[QueryInterval]:
    return examples[:: math.ceil(len(examples) / MAX_EXAMPLES) or 1]


def _has_overlap(first: QueryInterval, second: QueryInterval) -> bool:
    return first.path == second.path and first.onset < second.offset and second.onset < first.offset


def _select_diverse(
    find_matches: Callable[[int, int | None, list[Any]], list[Match]], count: int, seen: list[Any]
) -> list[Match]:
    """Select matches outside ``seen``. Prefer distinct recordings, and a distance from ``seen``."""
    padded = [
        QueryInterval(path, max(onset - EXCLUSION_SECONDS, 0), offset + EXCLUSION_SECONDS)
        for path, onset, offset, *_ in seen
    ]
    selected: list[Match] = []
    for per_recording, skip in ((1, padded), (None, padded), (None, seen)):
        if len(selected) < count:
            selected += find_matches(count - len(selected), per_recording, skip + selected)
    return selected


def detect_initial_examples(
    detector: Detector, index: Index, progress: Progress | None, on_error: OnError
) -> dict[str, list[QueryInterval]]:
    """Return each class's highest-scoring events in a random sample of the archive, best first."""
    archive, paths, total_seconds = index.archive, [], 0.0
    for position in np.random.default_rng(0).permutation(len(archive.entries)):
        if total_seconds < DETECTION_SAMPLE_SECONDS:
            total_seconds += archive.entries[position].seconds
            paths.append(archive.get_path(archive.entries[position]))
    results = detector.scan(map(archive.select_channel, paths))
    candidates = {str(label): list[tuple[float, QueryInterval]]() for label in detector.classes_}
    for position, analysis in skip_failures(
        track_progress(results, len(paths), "Analysing", progress), on_error
    ):
        by_score = sorted(analysis.events, key=lambda event: -event.score)
        for label, scored in candidates.items():
            events = [event for event in by_score if event.label == label]
            for event in events[:MAX_DETECTIONS_PER_RECORDING]:
                scored.append((-event.score, QueryInterval(paths[position], *event[:2])))
    return {
        label: [example for _, example in sorted(scored)[:MAX_DETECTIONS]]
        for label, scored in candidates.items()
    }
