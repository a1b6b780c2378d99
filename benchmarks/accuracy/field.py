"""Protocols on the five field sets: forest, gunshots, argus, owl and neotropical."""

import numpy as np

import aedfast
from benchmarks import data
from benchmarks.accuracy import datasets, scoring
from benchmarks.accuracy.datasets import Example

GUNSHOT_ONSETS = (598, 1147)  # seconds from the start of the archive
GUNSHOT_SECONDS = 6
ARGUS_DRAWS = [f"{n_clips}-clips-{draw}" for n_clips in (5, 10) for draw in (1, 2, 3)]


def evaluate_forest(make_detector, quick, *, use_backgrounds=False):
    """Train on library clips and tag fold 2 of the forest. Quick: a third of the training audio."""
    library = datasets.load_class_directories("forest/library")
    forest = datasets.load_tables("forest")
    backgrounds = datasets.get_recordings(datasets.select_folds(forest, [1]))
    if quick:
        seed = scoring.get_seed(make_detector)
        library = datasets.take_every(library, 3, seed)
        backgrounds = datasets.take_every(backgrounds, 3, seed)
    detector = scoring.fit_detector(
        make_detector(), library, backgrounds=backgrounds if use_backgrounds else None
    )
    predictions = scoring.predict_examples(detector, datasets.select_folds(forest, [2]))
    return {
        "mean_ap": scoring.compute_mean_ap(predictions),
        "tag_f1": scoring.compute_tag_f1(predictions),
    }


def evaluate_gunshots(make_detector, quick, *, use_backgrounds=False):
    """Train on clips and detect two shots in an hour. Quick: half of the clips."""
    clips = datasets.load_class_directories("gunshots/train")
    (archive,) = datasets.list_recordings("gunshots/archive")
    if quick:
        clips = datasets.take_every(clips, 2, scoring.get_seed(make_detector))
    detector = scoring.fit_detector(
        make_detector(), clips, backgrounds=[archive] if use_backgrounds else None
    )
    events = detector.detect(archive)
    matches = [
        {
            event
            for event in events
            if event.onset < onset + GUNSHOT_SECONDS and event.offset > onset
        }
        for onset in GUNSHOT_ONSETS
    ]
    return {
        "shots_found": sum(map(bool, matches)),
        "false_alarms": len(events) - len(set.union(*matches)),
    }


def evaluate_argus(make_detector, quick):
    """Train on each draw of clips. Quick: one draw of five clips and one of ten."""
    (archive,) = datasets.list_recordings("gunshots/archive")
    calls = datasets.list_recordings("argus/calls")
    draws = ARGUS_DRAWS
    if quick:
        draws = datasets.take_every(draws, 3, scoring.get_seed(make_detector))
    false_alarms, recalls = [], []
    for draw in draws:
        clips = datasets.load_class_directories(f"argus/{draw}")
        detector = scoring.fit_detector(make_detector(), clips)
        false_alarms.append(len(detector.detect(archive)))
        recalls.append(detector.predict(calls).mean())
    return {
        "false_alarms": np.mean(false_alarms),
        "max_false_alarms": max(false_alarms),
        "recall": np.mean(recalls),
    }


def _get_owl_site(example):
    return example.audio.name.partition("_01_")[0]


def evaluate_owl(make_detector, quick):
    """Hold out each of six sites. Quick: two folds of three sites each."""
    directory = data.get_dataset_directory("owl/positive")
    labels = aedfast.read_labels(directory, directory, class_name="boobook")
    examples = [
        Example(data.decode_to_wav(path), tags, events=events)
        for path, tags, events in zip(labels.paths, labels.tags, labels.events, strict=True)
    ]
    examples += [Example(path, [], events=[]) for path in datasets.list_recordings("owl/negative")]
    sites = sorted(set(map(_get_owl_site, examples)))
    test_groups = [[site] for site in sites]
    if quick:
        # The first two sites have most of the calls, so each fold gets one of them.
        others = np.random.default_rng(scoring.get_seed(make_detector)).permutation(sites[2:])
        test_groups = [[sites[0], *others[:2]], [sites[1], *others[2:]]]
    splits = [
        (
            [example for example in examples if _get_owl_site(example) not in group],
            [example for example in examples if _get_owl_site(example) in group],
        )
        for group in test_groups
    ]
    predictions = scoring.cross_validate(make_detector, splits, use_events=True)
    return {"overlap_f1": scoring.compute_overlap_f1(predictions)}


def evaluate_neotropical(make_detector, quick):
    """Train on tags and count the calls of five species. Quick: train on two folds."""
    examples = datasets.load_tables("neotropical")
    splits = datasets.split_folds(examples, quick, scoring.get_seed(make_detector))
    predictions = scoring.cross_validate(make_detector, splits)
    return {
        "mean_ap": scoring.compute_mean_ap(predictions),
        "overlap_f1": scoring.compute_overlap_f1(predictions),
        "count_error": scoring.compute_count_error(predictions),
    }
