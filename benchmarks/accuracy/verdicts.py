"""Protocols for ``partial_fit``. Windows come from ``draw_sample``, and the labels answer them."""

import copy
import csv
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np

import aedfast
from benchmarks.accuracy import curated, datasets, field, scoring
from benchmarks.accuracy.datasets import Example

ROUND_COUNT, ROUND_SIZE = 6, 8  # ROUND_SIZE is per class


def is_present(example, label, onset, offset):
    if example.events is None:
        return label in example.tags
    return any(e.label == label and e.onset < offset and onset < e.offset for e in example.events)


def fill_table(path, archive):
    """Answer every row of the sample table at ``path`` from the examples of ``archive``."""
    examples = {example.audio.name: example for example in archive}
    with path.open(newline="", encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    for row in rows:
        interval = float(row["onset"]), float(row["offset"])
        row["present"] = int(is_present(examples[row["filename"]], row["label"], *interval))
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def adapt_detector(detector, archive, seed, round_count=ROUND_COUNT, round_size=ROUND_SIZE):
    """Return a copy of ``detector`` after rounds of sampling ``archive`` and adapting."""
    detector, recordings = copy.copy(detector), datasets.get_recordings(archive)
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "sample.csv")
        for _ in range(round_count):
            detector.draw_sample(recordings, path, n=round_size, random_state=seed)
            fill_table(path, archive)
            detector.partial_fit(aedfast.read_labels(path, recordings))
    return detector


def measure_adaptation(detector, archive, compute_metrics, draw_count):
    """Return the metrics before adapting, and their means after six rounds and after one round.

    Both designs have the same number of verdicts.
    """
    results = defaultdict(list)
    detectors = [("_before", detector)]
    for draw in range(draw_count):
        seed = detector.random_state * draw_count + draw
        one_round = adapt_detector(detector, archive, seed, 1, ROUND_COUNT * ROUND_SIZE)
        detectors += [("", adapt_detector(detector, archive, seed)), ("_one_round", one_round)]
    for suffix, candidate in detectors:
        for metric, value in compute_metrics(candidate).items():
            results[metric + suffix].append(value)
    return {metric: np.mean(values) for metric, values in sorted(results.items())}


def compute_tag_metrics(predictions):
    return {
        "mean_ap": scoring.compute_mean_ap(predictions),
        "tag_f1": scoring.compute_tag_f1(predictions),
    }


def evaluate_forest(make_detector, quick):
    """Train on the library, draw from fold 1 and tag fold 2. Quick: one draw in place of five."""
    library, forest = (
        datasets.load_class_directories("forest/library"),
        datasets.load_tables("forest"),
    )
    archive, test = datasets.select_folds(forest, [1]), datasets.select_folds(forest, [2])
    return measure_adaptation(
        scoring.fit_detector(make_detector(), library),
        archive,
        lambda detector: compute_tag_metrics(scoring.predict_examples(detector, test)),
        1 if quick else 5,
    )


def evaluate_gunshots(make_detector, quick):
    """Draw from the hour, and detect in it. Quick: one draw in place of five."""
    clips = datasets.load_class_directories("gunshots/train")
    (hour,), (label,) = datasets.list_recordings("gunshots/archive"), datasets.get_classes(clips)
    shots = [
        aedfast.Event(onset, onset + field.GUNSHOT_SECONDS, label) for onset in field.GUNSHOT_ONSETS
    ]

    def count_detections(detector):
        events = detector.detect(hour)
        matches = [
            {event for event in events if event.onset < shot.offset and shot.onset < event.offset}
            for shot in shots
        ]
        false_alarms = len(events) - len(set.union(*matches))
        return {"shots_found": sum(map(bool, matches)), "false_alarms": false_alarms}

    detector = scoring.fit_detector(make_detector(), clips)
    archive = [Example(hour, [label], events=shots)]
    return measure_adaptation(detector, archive, count_detections, 1 if quick else 5)


def evaluate_folds(make_detector, quick, examples):
    """Train on the tags of two folds, draw from a third and test on the other two.

    The folds rotate with the seed. Quick: one draw in place of two.
    """
    folds = datasets.rotate_folds(scoring.get_seed(make_detector))
    train, archive, test = (
        datasets.select_folds(examples, part) for part in (folds[:2], folds[2:3], folds[3:])
    )

    def compute_metrics(detector):
        predictions = scoring.predict_examples(detector, test)
        return compute_tag_metrics(predictions) | scoring.compute_event_metrics(predictions)

    detector = scoring.fit_detector(make_detector(), train)
    return measure_adaptation(detector, archive, compute_metrics, 1 if quick else 2)


def evaluate_soundscapes(make_detector, quick):
    return evaluate_folds(
        make_detector, quick, datasets.load_soundscapes(datasets.select_mix(quick))
    )


def evaluate_nips4b(make_detector, quick):
    make_detector = partial(make_detector, **curated.SYLLABLE_OPTIONS)
    return evaluate_folds(make_detector, quick, datasets.load_nips4b())
