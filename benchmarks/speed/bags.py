"""miSVM and MISVM at the paper's size, against reference loops around LinearSVC.

The reference loops use one core, so they are measured in CPU time. All the classes would take over
an hour, so they train only the first, with a timeout. Either limit makes a ratio a lower bound.
"""

import time
import tracemalloc
from functools import partial

import numpy as np
import soundfile
from sklearn.svm import LinearSVC

import aedfast
from benchmarks import corpora, data
from benchmarks.harness import format_duration, format_number, format_table, measure_best_time
from benchmarks.reference_sweep import build_tag_matrix
from benchmarks.workloads import fit_gmm
from tests.mil import reference

REFERENCE_FITS = {
    aedfast.InstanceSVM: reference.fit_instance_svm,
    aedfast.WitnessSVM: reference.fit_witness_svm,
}
TIMEOUT_SECONDS = 240
N_WORDS = 128


def make_bags():
    """Return the soft counts of folds 2 to 5 of the long mix, and their tag matrix."""
    labels = corpora.read_tags(data.make_soundscapes("scapes-22h"))
    frames = [aedfast.mfcc(*soundfile.read(path, dtype="float32")) for path in labels.paths]
    stride = max(1, sum(map(len, frames)) // (2000 * N_WORDS))
    gmm = fit_gmm(np.concatenate([recording[::stride] for recording in frames]), N_WORDS)
    train = np.flatnonzero(np.array(labels.folds) != "1")
    bags = aedfast.Bags([aedfast.soft_counts(gmm, frames[index], 100, 50) for index in train])
    return bags, build_tag_matrix(labels)[train]


def time_reference_fit(reference_fit, bags, y):
    """Return the CPU seconds, and whether the timeout was reached."""
    start = time.thread_time()

    class LinearSVCWithTimeout(LinearSVC):
        def fit(self, *arguments, **options):
            if time.thread_time() - start > TIMEOUT_SECONDS:
                raise TimeoutError
            return super().fit(*arguments, **options)

    try:
        reference_fit(LinearSVCWithTimeout(dual=False, class_weight="balanced"), bags, y)
    except TimeoutError:
        return time.thread_time() - start, True
    return time.thread_time() - start, False


def measure_memory_ratio(model, bags, y):
    """Return (input size + peak allocation of ``fit``) / input size."""
    tracemalloc.start()
    model.fit(bags, y)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return 1 + peak_bytes / bags.instances.nbytes


def measure_svms():
    bags, targets = make_bags()
    first_class, columns = targets[:, 0], []
    for estimator, reference_fit in REFERENCE_FITS.items():
        reference_seconds, timed_out = time_reference_fit(reference_fit, bags, first_class)
        prefix = "over " if timed_out else ""
        column = {"One class, reference loop": prefix + format_duration(reference_seconds)}
        for solver, rounds in (("newton", 3), ("liblinear", 1)):
            fit = partial(estimator(solver=solver).fit, bags)
            seconds = measure_best_time(partial(fit, first_class), rounds=rounds)
            speedup = format_number(reference_seconds / seconds)
            column[f"One class, {solver}"] = f"{format_duration(seconds)}, {prefix}{speedup}x"
            seconds = measure_best_time(partial(fit, targets), rounds=1)
            speedup = format_number(reference_seconds / seconds)
            column[f"12 classes, {solver}"] = f"{format_duration(seconds)}, over {speedup}x"
        for title, y in (("one class", first_class), ("12 classes", targets)):
            ratio = measure_memory_ratio(estimator(solver="newton"), bags, y)
            column[f"Peak memory, newton, {title}"] = f"{ratio:.2f}x"
        columns.append(column)
    rows = [[title, *(column[title] for column in columns)] for title in columns[0]]
    return format_table(["", *(estimator.__name__ for estimator in REFERENCE_FITS)], rows)


TABLES = {"svm": measure_svms}
