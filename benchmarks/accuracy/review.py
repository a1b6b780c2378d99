"""The review page's own loop, driven through its HTTP interface with correct verdicts."""

import tempfile
from pathlib import Path

import numpy as np
from sklearn.metrics import f1_score

import aedfast
from benchmarks.accuracy import datasets, scoring
lazy from aedfast.review.history import ClassExamples
lazy from aedfast.search.queries import QueryInterval
lazy from tests.review.serving import serve_review

N_BATCHES = 5
COUNT_TOLERANCE = 0.3


def _review_class(index, label, example, tags_by_path, table):
    """Judge the batches that follow from one example, and return the model that Save writes."""
    with serve_review(index, table, {label: ClassExamples([QueryInterval(example)])}) as client:
        for _ in range(N_BATCHES):
            for clip in client.post("batch", label=label, passed=[])["clips"]:
                is_present = label in tags_by_path[index.find(clip["file"]).path]
                client.post_verdict(clip, str(int(is_present)))
        client.post("model")
    return aedfast.load(table.with_suffix(".aed"))


def evaluate_review(make_detector, quick):
    """Index ESC-10's folds 1 and 2, start from a clip of fold 3, and tag folds 4 and 5.

    The seed selects the clip. Quick: the folds rotate, and never have those roles.
    """
    seed = scoring.get_seed(make_detector)
    examples, folds = datasets.load_esc("esc10"), datasets.rotate_folds(quick * (1 + seed % 4))
    indexed, queries, test = (
        datasets.select_folds(examples, part) for part in (folds[:2], folds[2:3], folds[3:])
    )
    tags_by_path = {str(example.audio): example.tags for example in indexed}
    f1_scores, count_errors = [], []
    with tempfile.TemporaryDirectory() as directory:
        index = aedfast.Index.build([*tags_by_path], Path(directory, "a.idx"), random_state=seed)
        for label in datasets.get_classes(test):
            clips = [example.audio for example in queries if label in example.tags]
            table = Path(directory, f"{label}.csv")
            detector = _review_class(index, label, clips[seed % len(clips)], tags_by_path, table)
            detector.set_params(cache=Path(directory, "cache"))
            is_tagged = detector.predict(datasets.get_recordings(test))[:, 0]
            is_present = [label in example.tags for example in test]
            f1_scores.append(f1_score(is_present, is_tagged))
            count_errors.append(abs(is_tagged.sum() / sum(is_present) - 1))
    return {
        "tag_f1": np.mean(f1_scores),
        "count_error": np.mean(count_errors),
        "classes_counted_within_30_percent": np.sum(np.array(count_errors) <= COUNT_TOLERANCE),
    }
