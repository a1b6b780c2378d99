"""Protocols on the curated sets: the soundscapes, NIPS4B, ESC, the finch and the Piha."""

from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks import data
from benchmarks.accuracy import datasets, scoring

SYLLABLE_OPTIONS = {"gap_seconds": 0.03, "min_event_seconds": 0.03}  # tags cannot imply these
PIHA_TRIPLE_STARTS = (0, 3, 6, 8)  # four triples that cover the 11 recordings
KNOWN_BACKGROUND_STRIDE = 8  # one in this many known clips of a fold joins the backgrounds
UNCUT_SECONDS, CUT_SECONDS = 1200, 10


def _count_uncut_and_cut_events(detector, examples):
    """Count the events in 20 minutes of audio, as one recording and as 10 s recordings."""
    samples, sample_rate = datasets.concatenate_examples(examples).audio
    samples = samples[: UNCUT_SECONDS * sample_rate]
    chunks = np.split(samples, UNCUT_SECONDS // CUT_SECONDS)
    analyses = detector.scan([(chunk, sample_rate) for chunk in chunks])
    cut_count = sum(len(analysis.events) for analysis in analyses)
    return len(detector.detect((samples, sample_rate))), cut_count


def evaluate_soundscapes(make_detector, quick, *, mix=None):
    """Train on tags. Quick: one fold of the tuning mix trains, and the next two are scored.

    ``cut_count_change`` is the absolute relative change in the event count when 20 minutes of
    each test set are cut into 10 s recordings.
    """
    examples = datasets.load_soundscapes(mix or datasets.select_mix(quick))
    seed = scoring.get_seed(make_detector)
    if quick:
        examples = datasets.select_folds(examples, datasets.rotate_folds(seed)[:3])
    predictions, event_counts = [], []
    for train, test in datasets.split_folds(examples, quick, seed, n_quick_folds=1):
        detector = scoring.fit_detector(make_detector(), train)
        predictions += scoring.predict_examples(detector, test, timeline=True)
        event_counts.append(_count_uncut_and_cut_events(detector, test))
    uncut_count, cut_count = np.sum(event_counts, axis=0)
    return {
        "mean_ap": scoring.compute_mean_ap(predictions),
        **scoring.compute_segment_metrics(predictions),
        **scoring.compute_event_metrics(predictions),
        "cut_count_change": abs(cut_count / uncut_count - 1),
    }


def evaluate_nips4b(make_detector, quick, *, use_events=False):
    """Train on tags, or on timed events. Quick: a quarter of the classes, three training folds."""
    seed = scoring.get_seed(make_detector)
    splits = datasets.split_folds(datasets.load_nips4b(quick, seed), quick, seed, n_quick_folds=3)
    if not use_events:
        make_detector = partial(make_detector, **SYLLABLE_OPTIONS)
    predictions = scoring.cross_validate(make_detector, splits, use_events=use_events)
    return {
        "mean_ap": scoring.compute_mean_ap(predictions),
        **scoring.compute_event_metrics(predictions),
    }


def evaluate_long_files(make_detector, quick):
    """Add two NIPS4B folds as four long files. Quick: one rotation, a quarter of the classes."""
    seed = scoring.get_seed(make_detector)
    examples, results = datasets.load_nips4b(quick, seed), []
    for offset in [seed] if quick else range(datasets.N_FOLDS):
        folds = datasets.rotate_folds(offset)
        clips = datasets.select_folds(examples, folds[:2])
        parts = np.array_split(datasets.select_folds(examples, folds[2:4]), 4)
        long_files = [datasets.concatenate_examples(part) for part in parts]
        test = datasets.select_folds(examples, folds[4:])
        without, with_long_files = (
            scoring.compute_mean_ap(scoring.cross_validate(make_detector, [(train, test)]))
            for train in (clips, clips + long_files)
        )
        results.append((with_long_files, with_long_files - without))
    return dict(zip(("mean_ap", "mean_ap_gain"), np.mean(results, axis=0), strict=True))


def evaluate_esc(make_detector, quick, *, name):
    """Classify five-second clips. Quick: train on one fold."""
    seed = scoring.get_seed(make_detector)
    splits = datasets.split_folds(datasets.load_esc(name), quick, seed, n_quick_folds=1)
    predictions = scoring.cross_validate(make_detector, splits, events=False)
    return {
        "accuracy": scoring.compute_accuracy(predictions),
        "mean_ap": scoring.compute_mean_ap(predictions),
    }


def evaluate_unheard(make_detector, quick, *, use_backgrounds=False):
    """Train on ten classes of ESC-25 and tag all 25. Quick: two folds train and two are scored."""
    examples = datasets.load_esc("esc25")
    known = {path.name for path in data.get_dataset_directory("esc10").iterdir() if path.is_dir()}
    known_clips = [example for example in examples if example.tags[0] in known]
    unheard_clips = [example for example in examples if example.tags[0] not in known]
    known_tagged, unheard_tagged = [], []
    for offset in [scoring.get_seed(make_detector)] if quick else range(datasets.N_FOLDS):
        test_fold, background_fold, *train_folds = datasets.rotate_folds(offset)
        test_folds, backgrounds = [test_fold], None
        if quick:
            test_folds.append(train_folds.pop())
        if use_backgrounds:
            backgrounds = datasets.get_recordings(
                datasets.select_folds(unheard_clips, [background_fold])
                + datasets.select_folds(known_clips, [background_fold])[::KNOWN_BACKGROUND_STRIDE]
            )
        elif not quick:
            train_folds.append(background_fold)
        train = datasets.select_folds(known_clips, train_folds)
        detector = scoring.fit_detector(make_detector(), train, backgrounds=backgrounds)
        test = datasets.select_folds(examples, test_folds)
        for example, classes, analysis in scoring.predict_examples(detector, test):
            if example.tags[0] in known:
                known_tagged.append(analysis.tagged[classes.index(example.tags[0])])
            else:
                unheard_tagged.append(analysis.tagged.any())
    return {"recall": np.mean(known_tagged), "false_tag_rate": np.mean(unheard_tagged)}


def evaluate_finch(make_detector, quick):
    """Train on timed syllables. Quick: train on half of one fold."""
    examples, seed = datasets.load_tables("finch"), scoring.get_seed(make_detector)
    if quick:
        examples = datasets.take_every(examples, 2, seed)
    splits = datasets.split_folds(examples, quick, seed, n_quick_folds=1)
    predictions = scoring.cross_validate(make_detector, splits, use_events=True)
    return scoring.compute_event_metrics(predictions)


def evaluate_piha(make_detector, quick):
    """Train on timed calls. Quick: train on two folds."""
    examples = datasets.load_tables("piha")
    splits = datasets.split_folds(examples, quick, scoring.get_seed(make_detector))
    predictions = scoring.cross_validate(make_detector, splits, use_events=True)
    return scoring.compute_event_metrics(predictions)


def evaluate_few_marks(make_detector, quick):
    """Train on two annotated calls in each of three Piha files. Quick: two of the eight splits."""
    examples = datasets.load_tables("piha")
    splits = []
    for start in PIHA_TRIPLE_STARTS:
        for annotated in (slice(2), slice(-2, None)):
            train = [
                replace(example, events=sorted(example.events)[annotated])
                for example in examples[start : start + 3]
            ]
            splits.append((train, examples[:start] + examples[start + 3 :]))
    if quick:
        # A step of 5 changes both the triple and the calls. Four seeds cover all the splits.
        first = 2 * scoring.get_seed(make_detector)
        splits = [splits[index % len(splits)] for index in (first, first + 5)]
    scores = [
        scoring.compute_overlap_f1(scoring.cross_validate(make_detector, [split], use_events=True))
        for split in splits
    ]
    return {"overlap_f1": np.mean(scores), "min_overlap_f1": min(scores)}
