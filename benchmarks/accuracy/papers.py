"""The methods of the weak-labels paper and of the sound-effects paper."""

from functools import partial

import numpy as np
from sklearn.metrics import f1_score

from benchmarks import data
from benchmarks.accuracy import datasets, scoring

WEAK_LABEL_METHODS = ("mifv", "misup", "misup-mean", "instance-svm", "witness-svm")


def evaluate_paper_methods(make_detector, quick):
    """Train each weak-label method on the soundscapes. Quick: one fold of the tuning mix."""
    examples = datasets.load_soundscapes(datasets.select_mix(quick))
    splits = datasets.split_folds(examples, quick, scoring.get_seed(make_detector), n_quick_folds=1)
    metrics = {}
    for method in WEAK_LABEL_METHODS:
        make_method = partial(make_detector, method=method)
        predictions = scoring.cross_validate(make_method, splits, timeline=True)
        metrics[f"{method}_mean_ap"] = scoring.compute_mean_ap(predictions)
        for name, value in scoring.compute_segment_metrics(predictions).items():
            metrics[f"{method}_{name}"] = value
    return metrics


def _compute_step_f1(predictions):
    """Return macro F1 over the non-silent timeline steps. A step is detected inside an event."""
    expected, detected = [], []
    for example, classes, analysis in predictions:
        timeline = analysis.timeline
        centres = ((timeline.onsets + timeline.offsets) / 2)[timeline.scores.any(1)]
        is_detected = np.zeros((len(centres), len(classes)), bool)
        for onset, offset, label, _ in analysis.events:
            is_detected[(onset <= centres) & (centres < offset), classes.index(label)] = True
        detected.append(is_detected)
        expected.append(np.broadcast_to(np.isin(classes, example.tags), is_detected.shape))
    return f1_score(np.vstack(expected), np.vstack(detected), average="macro")


def evaluate_frame_svm(make_detector, quick):
    """Train ``frame-svm`` on ESC-25. Quick: train on one fold."""
    seed = scoring.get_seed(make_detector)
    splits = datasets.split_folds(datasets.load_esc("esc25"), quick, seed, n_quick_folds=1)
    make_frame_svm = partial(make_detector, method="frame-svm")
    predictions = scoring.cross_validate(make_frame_svm, splits, timeline=True)
    return {
        "step_f1": _compute_step_f1(predictions),
        "accuracy": scoring.compute_accuracy(predictions),
    }


def evaluate_clean_clips(make_detector, quick, *, use_backgrounds=False):
    """Train on clean ESC-25 clips, and score the soundscapes made of another fold's clips.

    The classes are the targets and the distractors, and the backgrounds are the ambience clips.
    Seed 0 tests on fold 5. Quick: train on one fold.
    """
    *train_folds, test_fold = datasets.rotate_folds(scoring.get_seed(make_detector))
    clips = datasets.select_folds(
        datasets.load_esc("esc25"), train_folds[:1] if quick else train_folds
    )
    lines = (data.get_dataset_directory("esc25") / "roles.tsv").read_text().splitlines()
    roles = dict(line.split("\t") for line in lines)
    library = [clip for clip in clips if roles[clip.tags[0]] != "background"]
    ambience = [clip.audio for clip in clips if roles[clip.tags[0]] == "background"]
    detector = scoring.fit_detector(
        make_detector(), library, backgrounds=ambience if use_backgrounds else None
    )
    test = datasets.select_folds(datasets.load_soundscapes(datasets.select_mix(quick)), [test_fold])
    predictions = scoring.predict_examples(detector, test, timeline=True)
    return {
        "mean_ap": scoring.compute_mean_ap(predictions),
        **scoring.compute_segment_metrics(predictions),
    }
