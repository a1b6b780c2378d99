"""Running one protocol, and tabulating the results."""

import time
import warnings
from collections import defaultdict
from statistics import fmean, stdev

import aedfast
from benchmarks.accuracy import ALL_PROTOCOLS
from benchmarks.harness import format_table


def run_protocol(name, make_detector, quick):
    """Return the protocol's metrics as floats, with its CPU time as ``cpu_seconds``."""
    start = time.process_time()
    with warnings.catch_warnings(action="ignore", category=aedfast.AedfastWarning):
        metrics = ALL_PROTOCOLS[name](make_detector, quick)
    metrics["cpu_seconds"] = time.process_time() - start
    return {metric: float(value) for metric, value in metrics.items()}


def format_results(results):
    """Return a Markdown table of each metric's mean and standard deviation over the seeds."""
    samples = defaultdict(list)
    for result in results:
        for metric, value in result["metrics"].items():
            samples[result["protocol"], metric].append(value)
    rows = [
        [*key, f"{fmean(values):.3f}", f"{stdev(values):.3f}" if len(values) > 1 else ""]
        for key, values in samples.items()
    ]
    return format_table(["Protocol", "Metric", "Mean", "Standard deviation"], rows)
