"""Small bags in which the instances that make a bag positive are known."""

import numpy as np


def make_toy_bags(n_bags=60, n_features=7, n_classes=1, sizes=(3, 9), seed=0, shift=6, clean=False):
    """Return bags, labels (bags, classes) and the index of each class's instance, or -1.

    Labels cycle through the classes and then no class. In a ``clean`` bag, every instance belongs
    to the bag's class.
    """
    rng = np.random.default_rng(seed)
    scales = np.linspace(1, 0.5, n_features)
    bags = [
        (rng.standard_normal((rng.integers(*sizes), n_features)) * scales).astype(np.float32)
        for _ in range(n_bags)
    ]
    witnesses = np.full((n_bags, n_classes), -1)
    for i, bag in enumerate(bags):
        if (column := i % (n_classes + 1)) < n_classes:
            witnesses[i, column] = rng.integers(len(bag))
            bag[slice(None) if clean else witnesses[i, column], column] += shift
    return bags, (witnesses >= 0).astype(int), witnesses
