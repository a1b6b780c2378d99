"""Coverage and width of ``estimate_prevalence``'s intervals, beside Perch Hoplite's design.

    python -m benchmarks.accuracy.intervals [--draws N] [ARCHIVE ...]

Each archive is scored once. Every draw then goes through the library's own design, table and
estimator, with verdicts from the reference labels. This needs more than the public API.
"""

import argparse
import tempfile
import warnings
import zlib
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np

import aedfast
from aedfast.audio.metadata import extract_groups
from aedfast.detection.windows import MAX_CODE, ScoredArchive, encode_margins, score_archive
from aedfast.evaluation.prevalence import estimate_table
from aedfast.output.sample_table import SampleTable
from aedfast.output.sampling import append_round
from benchmarks.accuracy import datasets, scoring, verdicts
from benchmarks.harness import format_table

CONFIDENCE, VERDICT_COUNT = 0.9, 100
ADAPTATION_SEEDS = 3
HOPLITE_QUANTILES, HOPLITE_PRIOR = (0.5, 0.75, 0.875), 0.1
# The forest's sites are blocks of consecutive source recordings. The other sets have no sites, so
# a digit of the file's number stands for one.
FOREST_SITES, DIGIT_SITES = r"ZOOM0(\d\d)", r"(\d)\d\d\.wav"


def estimate_like_hoplite(codes, is_positive, rng):
    """Return the interval of four score strata with equal samples, each with a beta posterior."""
    order = np.lexsort([rng.random(len(codes)), codes])
    bounds = np.multiply(HOPLITE_QUANTILES, len(codes)).astype(int)
    totals, size = 0, VERDICT_COUNT // 4
    for stratum in np.split(is_positive[order], bounds):
        positives = rng.choice(stratum, size, replace=False).sum()
        rates = rng.beta(positives + HOPLITE_PRIOR, size - positives + HOPLITE_PRIOR, 4000)
        totals += positives + rng.binomial(len(stratum) - size, rates)
    return None, *np.quantile(totals / len(codes), [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])


def simulate_draws(archive, truth, seeds, outcomes, site_pattern, path=Path("unused.csv")):
    """Append (is covered, width) to ``outcomes[quantity][class]``, for each draw.

    The width of the overall prevalence is relative to its true value.
    """
    sites = np.array(extract_groups(archive.names, site_pattern))
    sites = np.repeat(sites, np.diff(archive.starts, append=len(truth)))
    for seed in seeds:
        table = SampleTable(path, missing_ok=True)
        for row in append_round(table, archive, VERDICT_COUNT, seed, {}, {}):
            index = archive.find_window(row.filename, row.onset, row.offset)
            row.present = str(int(truth[index, archive.classes.index(row.label)]))
        results = estimate_table(table, CONFIDENCE, group_pattern=site_pattern)["classes"]
        for name, codes, is_positive in zip(archive.classes, archive.codes.T, truth.T, strict=True):
            if not is_positive.any():
                continue
            figures, prevalence = results[name], is_positive.mean()
            hoplite = estimate_like_hoplite(codes, is_positive, np.random.default_rng(seed))
            cases = [
                ("prevalence", figures["prevalence"], prevalence),
                ("prevalence, Hoplite", hoplite, prevalence),
                ("recall", figures["recall"], np.mean(codes[is_positive] >= 0)),
            ]
            if figures["detections"]:
                cases.append(("precision", figures["precision"], is_positive[codes >= 0].mean()))
            for site, site_figures in figures["sites"].items():
                cases.append(
                    ("sites", site_figures["prevalence"], is_positive[sites == site].mean())
                )
            for quantity, (_, low, high), value in cases:
                scale = prevalence if quantity.startswith("prevalence") else 1
                is_covered = low - 1e-12 <= value <= high + 1e-12
                outcomes[quantity][name].append((is_covered, (high - low) / scale))


def score_examples(detector, examples):
    """Return the scored archive, and the truth shaped (windows, classes)."""
    by_name = dict(sorted((example.audio.name, example) for example in examples))
    with score_archive(detector, {name: by_name[name].audio for name in by_name}) as archive:
        archive = replace(archive, codes=archive.codes.copy())
    truth = [
        [verdicts.is_present(by_name[name], label, *times) for label in archive.classes]
        for name, *times in map(archive.get_window, range(len(archive.codes)))
    ]
    return archive, np.array(truth)


def adapt_into_table(detector, examples, path, seed):
    """Run the adaptation protocol, and keep its table at ``path``."""
    recordings = datasets.get_recordings(examples)
    for _ in range(verdicts.ROUND_COUNT):
        detector.draw_sample(recordings, path, verdicts.ROUND_SIZE, random_state=seed)
        verdicts.fill_table(path, examples)
        detector.partial_fit(aedfast.read_labels(path, recordings))
    return detector


def train_forest_detector():
    library = datasets.load_class_directories("forest/library")
    return scoring.fit_detector(aedfast.Detector(), library)


def simulate_forest(draw_count, outcomes):
    archive, truth = score_examples(train_forest_detector(), datasets.load_tables("forest"))
    simulate_draws(archive, truth, range(draw_count), outcomes, FOREST_SITES)


def simulate_adapted_forest(draw_count, outcomes):
    """The verdicts for adaptation come from fold 1, and stay in the table as known values."""
    forest = datasets.load_tables("forest")
    with tempfile.TemporaryDirectory() as directory:
        train_forest_detector().save(model_path := Path(directory, "forest.aed"))
        for seed in range(ADAPTATION_SEEDS):
            path, fold = Path(directory, f"{seed}.csv"), datasets.select_folds(forest, [1])
            detector = adapt_into_table(aedfast.load(model_path), fold, path, seed)
            seeds = range(seed, draw_count, ADAPTATION_SEEDS)
            simulate_draws(*score_examples(detector, forest), seeds, outcomes, FOREST_SITES, path)


def simulate_held_out_folds(examples, draw_count, outcomes):
    """Train on two folds, and sample the other three."""
    detector = scoring.fit_detector(aedfast.Detector(), datasets.select_folds(examples, [1, 2]))
    scored = score_examples(detector, datasets.select_folds(examples, [3, 4, 5]))
    simulate_draws(*scored, range(draw_count), outcomes, DIGIT_SITES)


def simulate_synthetic(prevalence, draw_count, outcomes):
    """Simulate 500 hours with normal scores. A class is named for its model's separation, d'."""
    rng = np.random.default_rng(zlib.crc32(str(prevalence).encode()))
    names, separations = [f"{index:03}.wav" for index in range(500)], np.array([0, 2, 4])
    truth = rng.random((len(names) * 720, len(separations))) < prevalence
    codes = encode_margins(rng.normal(size=truth.shape) + truth * separations - 3)
    archive = ScoredArchive(
        names,
        [3600.0] * len(names),
        [f"d'={separation}" for separation in separations],
        np.zeros(len(separations)),
        codes,
        np.full(len(separations), -MAX_CODE),
    )
    simulate_draws(archive, truth, range(draw_count), outcomes, DIGIT_SITES)


ARCHIVES = {
    "forest": simulate_forest,
    "forest_adapted": simulate_adapted_forest,
    "soundscapes": lambda *arguments: simulate_held_out_folds(
        datasets.load_soundscapes(), *arguments
    ),
    "nips4b": lambda *arguments: simulate_held_out_folds(
        [replace(example, events=None) for example in datasets.load_nips4b()], *arguments
    ),
    "synthetic_0.1%": lambda *arguments: simulate_synthetic(0.001, *arguments),
    "synthetic_2%": lambda *arguments: simulate_synthetic(0.02, *arguments),
}


def summarize_outcomes(outcomes):
    """Yield each quantity with its mean coverage, its worst class's, and its mean width."""
    for quantity, by_class in outcomes.items():
        coverages, widths = np.transpose([np.mean(draws, 0) for draws in by_class.values()])
        worst = f"{coverages.min():.2f} ({[*by_class][coverages.argmin()]})"
        yield quantity, f"{coverages.mean():.2f}", worst, f"{widths.mean():.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("archives", nargs="*", choices=ARCHIVES)
    parser.add_argument("--draws", type=int, default=150)
    arguments, rows = parser.parse_args(), []
    for name in arguments.archives or ARCHIVES:
        outcomes = defaultdict(lambda: defaultdict(list))
        with warnings.catch_warnings(action="ignore", category=aedfast.AedfastWarning):
            ARCHIVES[name](arguments.draws, outcomes)
        rows += [[name, *row] for row in summarize_outcomes(outcomes)]
    print(format_table(["Archive", "Quantity", "Coverage", "Worst class", "Width"], rows))


if __name__ == "__main__":
    main()
