"""Search by example and review in a report, with verdicts simulated from the timed labels."""

import csv
import html
import json
import re
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soundfile
from sklearn.metrics import average_precision_score

import aedfast
from benchmarks.accuracy import datasets, scoring
lazy from aedfast.review.history import ClassExamples
lazy from aedfast.review.search_review import open_review
lazy from aedfast.search.queries import QueryInterval

QUERIES_PER_CLASS = 3
N_ROUNDS, VERDICTS_PER_ROUND = 5, 10
N_REPORT_FILES = 6


class Query(NamedTuple):
    interval: tuple[str, float, float]  # path, onset and offset of the example
    events: dict[str, list[aedfast.Event]]  # the class's events in each reviewable recording
    is_positive: dict[str, bool]  # whether each test recording has the class


def _load_examples(name, quick, seed):
    if name == "nips4b":
        return datasets.load_nips4b(quick, seed)
    return datasets.load_soundscapes(datasets.select_mix(quick))


def _overlaps_event(events, onset, offset):
    return any(event.onset < offset and onset < event.offset for event in events)


def _generate_queries(reviewable, test, queries_per_class):
    """Yield each class's longest event in each of its first reviewable recordings."""
    for label in datasets.get_classes(test):
        events = {
            str(example.audio): [event for event in example.events or [] if event.label == label]
            for example in reviewable
        }
        is_positive = {str(example.audio): label in example.tags for example in test}
        for path in [path for path in events if events[path]][:queries_per_class]:
            longest = max(events[path], key=lambda event: event.offset - event.onset)
            yield Query((path, longest.onset, longest.offset), events, is_positive)


def _compute_ranking_ap(query, matches):
    """Return AP over the test recordings. ``matches`` has one per recording, best first."""
    ranks = {match.path: rank for rank, match in enumerate(matches)}
    scores = [-ranks.get(path, len(matches)) for path in query.is_positive]
    return average_precision_score(list(query.is_positive.values()), scores)


def _simulate_feedback(index, query, n_recordings):
    """Return AP from the one example, and after all the rounds of verdicts."""
    like, unlike = [query.interval], []
    unreviewed = set(query.events) - {query.interval[0]}
    matches = index.search(like, n=n_recordings, per_recording=1)
    initial_ap = _compute_ranking_ap(query, matches)
    for _ in range(N_ROUNDS):
        for match in [match for match in matches if match.path in unreviewed][:VERDICTS_PER_ROUND]:
            unreviewed.remove(match.path)
            is_correct = _overlaps_event(query.events[match.path], match.onset, match.offset)
            (like if is_correct else unlike).append(match)
        matches = index.search(like, unlike, n=n_recordings, per_recording=1)
    return initial_ap, _compute_ranking_ap(query, matches)


def _simulate_review_page(index, query, n_recordings):
    """The same, but the review page selects the clips. It skips the test recordings."""
    examples = {"a": ClassExamples([QueryInterval(*query.interval)])}
    skipped = [(entry.name, 0, entry.seconds) for entry in map(index.find, query.is_positive)]
    like, unlike, verdict_count = [query.interval], [], N_ROUNDS * VERDICTS_PER_ROUND
    initial_ap = _compute_ranking_ap(query, index.search(like, n=n_recordings, per_recording=1))
    with (
        tempfile.TemporaryDirectory() as directory,
        open_review(index, Path(directory, "verdicts.csv"), examples) as review,
    ):
        while remaining_count := verdict_count + 1 - len(like) - len(unlike):
            for name, onset, offset, _ in review.select_batch("a", skipped).clips[:remaining_count]:
                path = index.find(name).path
                is_correct = _overlaps_event(query.events[path], onset, offset)
                cells = {"a": {"present": str(int(is_correct))}}
                review.record_verdict("a", (name, onset, offset), cells)
                (like if is_correct else unlike).append((path, onset, offset))
    matches = index.search(like, unlike, n=n_recordings, per_recording=1)
    return initial_ap, _compute_ranking_ap(query, matches)


def evaluate_search(make_detector, quick, *, name, use_review_page=False):
    """Query from folds 1 to 3 and rank folds 4 and 5. Quick: one query per class."""
    detector = make_detector()
    seed = detector.random_state
    examples, folds = _load_examples(name, quick, seed), datasets.rotate_folds(seed if quick else 0)
    queries = _generate_queries(
        datasets.select_folds(examples, folds[:3]),
        datasets.select_folds(examples, folds[3:]),
        1 if quick else QUERIES_PER_CLASS,
    )
    with tempfile.TemporaryDirectory() as directory:
        index = aedfast.Index.build(
            datasets.get_recordings(examples),
            Path(directory, "archive.idx"),
            n_threads=detector.n_threads,
            random_state=seed,
        )
        simulate = _simulate_review_page if use_review_page else _simulate_feedback
        results = [simulate(index, query, len(examples)) for query in queries]
    names = "one_example_mean_ap", "fifty_verdicts_mean_ap"
    return dict(zip(names, np.mean(results, axis=0), strict=True))


def _write_concatenated(examples, path):
    """Write the examples as one file, and return its events. An untimed tag spans its clip."""
    soundfile.write(path, *datasets.concatenate_examples(examples).audio)
    events, start = [], 0
    for example in examples:
        seconds = soundfile.info(example.audio).duration
        timed = example.events or []
        untimed_labels = set(example.tags) - {event.label for event in timed}
        events += [
            aedfast.Event(start + event.onset, start + event.offset, event.label) for event in timed
        ]
        events += [aedfast.Event(start, start + seconds, label) for label in untimed_labels]
        start += seconds
    return events


def _simulate_verdicts(page, events_by_name):
    """Yield the row that the report saves for each card, if every verdict is correct."""
    for attribute in re.findall(r'data-clip="(.*?)"', page.read_text("utf-8")):
        clip = json.loads(html.unescape(attribute))
        events = [event for event in events_by_name[clip["file"]] if event.label == clip["label"]]
        is_present = _overlaps_event(events, clip["onset"], clip["offset"])
        yield clip["file"], clip["onset"], clip["offset"], clip["label"], int(is_present)


def _write_csv(path, rows):
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows(rows)
    return path


def _retrain_with_report(make_detector, examples, folds, directory):
    """Return the verdict count, the mean AP with the verdicts, and the gain from them."""
    train = datasets.select_folds(examples, folds[:1])
    tag_rows = [(example.audio.name, ";".join(example.tags)) for example in train]
    tag_table = _write_csv(directory / "tags.csv", [("filename", "labels"), *tag_rows])
    train_paths = datasets.get_recordings(train)
    initial = make_detector().fit(aedfast.read_labels(tag_table, train_paths))

    parts = np.array_split(datasets.select_folds(examples, folds[1:3]), N_REPORT_FILES)
    long_paths = [directory / f"long{index}.wav" for index in range(N_REPORT_FILES)]
    events_by_name = {
        path.name: _write_concatenated(part, path)
        for part, path in zip(parts, long_paths, strict=True)
    }
    page = directory / "report.html"
    aedfast.write_report(initial, long_paths, page)
    verdicts = list(_simulate_verdicts(page, events_by_name))
    header = "filename", "onset", "offset", "label", "present"
    verdict_table = _write_csv(directory / "verdicts.csv", [header, *verdicts])
    labels = aedfast.read_labels([tag_table, verdict_table], train_paths + long_paths)
    retrained = make_detector().fit(labels)

    test = datasets.select_folds(examples, folds[3:])
    before, after = (
        scoring.compute_mean_ap(scoring.predict_examples(detector, test, events=False))
        for detector in (initial, retrained)
    )
    return len(verdicts), after, after - before


def evaluate_report_verdicts(make_detector, quick, *, name):
    """Train on one fold, review a report of two, retrain, and score two. Quick: one rotation."""
    seed = scoring.get_seed(make_detector)
    examples, results = _load_examples(name, quick, seed), []
    for offset in [seed] if quick else range(datasets.N_FOLDS):
        with tempfile.TemporaryDirectory() as directory:
            folds = datasets.rotate_folds(offset)
            results.append(_retrain_with_report(make_detector, examples, folds, Path(directory)))
    names = "n_verdicts", "mean_ap", "mean_ap_gain"
    return dict(zip(names, np.mean(results, axis=0), strict=True))
