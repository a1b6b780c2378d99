"""Switch off each heuristic of the default method in turn, and print what it gains.

A heuristic is tried on its quick protocols in order, until its gain on one metric exceeds the
standard deviation of that gain over the seeds. With no HEURISTIC, run them all.
"""

import argparse
import json
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, stdev
from typing import NamedTuple
from unittest import mock

import aedfast
from aedfast.methods import DEFAULT_METHOD, METHODS
from benchmarks.accuracy import LOWER_IS_BETTER
from benchmarks.accuracy.runner import run_protocol
from benchmarks.harness import format_table

IGNORED_METRICS = {"cpu_seconds", "cut_count_change", "max_false_alarms", "min_overlap_f1"}
LEARNING = "aedfast.features.filterbank.learning."
AUGMENTATION = "aedfast.features.filterbank.augmentation."
CLASSIFICATION = "esc25 nips4b_tags forest"


class Ablation(NamedTuple):
    """With neither ``options`` nor ``patches``, its name is a field of ``Heuristics``."""

    protocols: str
    options: dict | None = None
    patches: dict | None = None


ABLATIONS = {
    "frequency_bands": Ablation("argus"),
    "background_filtering": Ablation("forest_backgrounds"),
    "mixing": Ablation("clean_clips_backgrounds unheard_backgrounds"),
    "distance_allowance": Ablation("forest argus"),
    "open_set": Ablation("unheard"),
    "synthetic_noise": Ablation("gunshots argus unheard", {"n_synthetic": 0}),
    "synthetic_melodies": Ablation("argus unheard gunshots"),
    "augmentation": Ablation(CLASSIFICATION),
    "run_averaging": Ablation("esc25 soundscapes"),
    "competition": Ablation(CLASSIFICATION, {"competition": 0}),
    "automatic_sharpness": Ablation("nips4b_tags forest", {"sharpness": 2}),
    "scale_floor": Ablation("nips4b_tags forest", {"scale_floor": 0}),
    "whitening": Ablation(
        "esc25 soundscapes forest", patches={"aedfast.mil.solvers.whitening.MIN_VARIANCE_CAP": 1e9}
    ),
    "partial_labels": Ablation("few_marks"),
    "annotation_threshold": Ablation("few_marks"),
    "window_selection": Ablation("long_files"),
    "localizer": Ablation("piha finch"),
    "band_weights": Ablation("nips4b_tags owl"),
    "step_threshold": Ablation("soundscapes nips4b_tags"),
    "learned_gap": Ablation("piha finch"),
    "frame_network": Ablation("piha finch"),
    "event_separation": Ablation("finch"),
    "boundary_shifts": Ablation("piha finch"),
    "narrowband_spectrum": Ablation(CLASSIFICATION, {"fine_seconds": 0}),
    "texture_statistics": Ablation(
        CLASSIFICATION, patches={LEARNING + "TextureStatistics.from_band_count": lambda _: None}
    ),
    "norm_compression": Ablation(
        "unheard gunshots argus", patches={LEARNING + "fit_norm_compressor": lambda *_: None}
    ),
    "lateral_inhibition": Ablation(CLASSIFICATION, patches={LEARNING + "LATERAL_INHIBITION": 0.0}),
    "zone_normalization": Ablation("gunshots", patches={LEARNING + "ZONE_MEAN_WEIGHT": 0.0}),
    "pre_emphasis": Ablation(CLASSIFICATION, patches={LEARNING + "PRE_EMPHASIS_EXPONENT": 0.0}),
    "random_equalization": Ablation(CLASSIFICATION, patches={AUGMENTATION + "EQUALIZER_STD_DB": 0}),
}


def run_variant(name, protocol, seed, directory):
    """Return the metrics without the heuristic, or with all of them if ``name`` is None."""
    path = directory / f"{name}-{protocol}-{seed}.json"
    if not path.exists():
        _, options, patches = ABLATIONS.get(name, Ablation("", {}))
        with ExitStack() as stack:
            for target, value in (patches or {}).items():
                stack.enter_context(mock.patch(target, value))
            if options is None and patches is None:
                method = METHODS[DEFAULT_METHOD]
                method = replace(method, heuristics=replace(method.heuristics, **{name: False}))
                stack.enter_context(mock.patch.dict(METHODS, {DEFAULT_METHOD: method}))
            parameters = {"cache": directory / "frames", "n_threads": 1, "random_state": seed}
            make_detector = partial(aedfast.Detector, **parameters, **options or {})
            path.write_text(json.dumps(run_protocol(protocol, make_detector, quick=True)))
    return json.loads(path.read_text())


def measure_gain(name, seeds, directory):
    """Return a table row for the metric on which the heuristic gains most over the noise."""
    results = []
    for protocol in ABLATIONS[name].protocols.split():
        with_it, without_it = (
            [run_variant(variant, protocol, seed, directory) for seed in seeds]
            for variant in (None, name)
        )
        for metric in with_it[0].keys() - IGNORED_METRICS:
            sign = -1 if metric in LOWER_IS_BETTER else 1
            on, off = ([run[metric] for run in runs] for runs in (with_it, without_it))
            gains = [sign * (a - b) for a, b in zip(on, off, strict=True)]
            values = (f"{value:.3f}" for value in (fmean(on), fmean(off), stdev(gains)))
            results.append((fmean(gains) / (stdev(gains) + 1e-3), [protocol, metric, *values]))
        if max(results)[0] > 1:
            break
    ratio, cells = max(results)
    return [name, *cells, "yes" if ratio > 1 else "no"]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy.ablation", description=__doc__)
    parser.add_argument("names", nargs="*", choices=ABLATIONS, metavar="HEURISTIC")
    parser.add_argument("--seeds", type=int, default=4, metavar="N")
    parser.add_argument("--resume", type=Path, metavar="DIRECTORY", help="keep and reuse results")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        directory = arguments.resume or Path(temporary)
        directory.mkdir(exist_ok=True)
        seeds = range(arguments.seeds)
        rows = [measure_gain(name, seeds, directory) for name in arguments.names or ABLATIONS]
    header = ["Heuristic", "Protocol", "Metric", "With", "Without", "Noise", "Beats the noise"]
    print(format_table(header, rows))


if __name__ == "__main__":
    main()
