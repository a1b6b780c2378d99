"""Straightforward miSVM and MISVM on scikit-learn: the reference for tests and benchmarks."""

import numpy as np


def fit_instance_svm(svm, bags, y, max_iter=50, weights=None):
    """Eq. 3. Return the fitted SVM and the number of rounds."""
    sizes = [len(bag) for bag in bags]
    rows, ends = np.concatenate(list(bags), dtype=np.float64), np.cumsum(sizes)
    labels = np.repeat(y, sizes).astype(bool)
    row_weights = None if weights is None else np.repeat(weights, sizes)
    seen = set()
    while labels.tobytes() not in seen and len(seen) < max_iter:
        seen.add(labels.tobytes())
        svm.fit(rows, labels, row_weights)
        for i in np.flatnonzero(y):
            bag_rows = slice(ends[i] - sizes[i], ends[i])
            scores = svm.decision_function(rows[bag_rows])
            labels[bag_rows] = scores > 0
            labels[bag_rows][scores.argmax()] = True
    return svm, len(seen)


def fit_witness_svm(svm, bags, y, max_iter=50, weights=None):
    """Eq. 4. Return the fitted SVM and the number of rounds."""
    positives, negatives = (
        [bags[i] for i in np.flatnonzero(np.equal(y, label))] for label in (1, 0)
    )
    means = np.array([bag.mean(0, np.float64) for bag in positives])
    rows = np.concatenate([means, *negatives], dtype=np.float64)
    labels, row_weights = np.arange(len(rows)) < len(positives), None
    if weights is not None:
        row_weights = np.append(
            weights[y == 1], np.repeat(weights[y == 0], [len(b) for b in negatives])
        )
    seen, witnesses = set(), ()
    while witnesses not in seen and len(seen) < max_iter:
        seen.add(witnesses)
        svm.fit(rows, labels, row_weights)
        witnesses = tuple(svm.decision_function(bag).argmax() for bag in positives)
        rows[: len(positives)] = [bag[i] for bag, i in zip(positives, witnesses, strict=True)]
    return svm, len(seen)
