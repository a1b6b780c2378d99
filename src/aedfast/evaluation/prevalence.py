"""``estimate_prevalence``: from the verdicts in a sample table to estimates with intervals."""

import os
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from aedfast._utils.validation import check_fraction
from aedfast.audio.metadata import extract_groups
from aedfast.evaluation.stratified import (
    Estimate,
    Simulation,
    Tally,
    Total,
    combine_totals,
    estimate_recall,
)
from aedfast.exceptions import AedfastWarning, InputError, LabelError
from aedfast.labels.cells import PRESENCE_BY_FLAG, normalize_flag
from aedfast.labels.class_names import get_name_key
from aedfast.labels.parser import add_path_to_label_errors
from aedfast.labels.tables import format_list
from aedfast.output.sample_table import Census, Design, SampleRow, SampleTable
from aedfast.types import Int64

MAX_NAMED_ROWS = 8


@dataclass(frozen=True)
class _Round:
    """One class's rows of one round, in the order in which they were drawn."""

    design: Design
    rows: list[SampleRow]

    @property
    def visited_rows(self) -> list[SampleRow]:
        """The rows up to the last with a verdict. The order is random, so they are a sample."""
        filled = [index for index, row in enumerate(self.rows) if row.present]
        return self.rows[: max(filled, default=-1) + 1]


@dataclass(frozen=True)
class _Sample:
    """Consecutive ``rounds`` with the same scores, and all the rows of their class."""

    rounds: list[_Round]
    class_rows: list[SampleRow]

    @property
    def design(self) -> Design:
        return self.rounds[-1].design

    def count_verdicts(self, sizes: Int64, sites: dict[str, int] | None = None) -> Tally:
        """Return the tally. With each file name's site index, ``sizes`` is (sites, strata)."""
        field = f"stratum{self.design.round_number}"
        drawn = {row.number for draw in self.rounds for row in draw.rows}
        visited = {row.number for draw in self.rounds for row in draw.visited_rows}
        positives, negatives, undecided, *known = np.zeros((5, *sizes.shape), np.int64)
        for row in self.class_rows:
            verdict = _parse_verdict(row)
            if row.number in visited:
                counts = {True: positives, False: negatives, None: undecided}[verdict]
            elif field in row.design and row.number not in drawn and verdict is not None:
                counts = known[0] if verdict else known[1]
            else:
                continue
            (counts[sites[row.filename]] if sites else counts)[int(row.design[field])] += 1
        return Tally(sizes, positives, negatives, undecided, *known)


def estimate_prevalence(
    path: str | os.PathLike[str],
    confidence: float = 0.9,
    *,
    classes: Sequence[str] | None = None,
    group_pattern: str | None = None,
    by_site: bool = True,
) -> dict[str, Any]:
    """Estimate how common each sound is, and how well the model finds it, from a checked sample.

    Parameters
    ----------
    path : path
        A table that ``Detector.draw_sample`` wrote, with 1 or 0 in its ``present`` column. Rows
        that are blank or ``?`` are named in a warning, and are never taken as absent.
    confidence : float
        The level of the intervals.
    classes : list of str, optional
        By default, all in the table.
    group_pattern : str, optional
        A regular expression whose first group is the site in a recording's relative path. By
        default, each directory is a site.
    by_site : bool
        Whether to estimate each site's prevalence.

    Returns
    -------
    dict
        ``result["classes"][name]`` has ``prevalence``, ``count``, ``precision``, ``recall``,
        ``true_detections`` and ``false_alarms_per_hour``, each as ``(estimate, low, high)``. The
        unit is a window of about 5 s. An estimate is None if the sample cannot give one, as for
        the recall of a sound that it does not hold. ``thresholds`` lists the last four at other
        thresholds, and ``sites`` has the first two by site.
    """
    return estimate_table(SampleTable(path), confidence, classes, group_pattern, by_site=by_site)


def estimate_table(
    table: SampleTable,
    confidence: float,
    classes: Sequence[str] | None = None,
    group_pattern: str | None = None,
    *,
    by_site: bool = True,
) -> dict[str, Any]:
    """Do what ``estimate_prevalence`` does, for a table in memory."""
    if check_fraction(confidence, "confidence") == 1:
        raise InputError(f"confidence must be below 1, got {confidence}")
    rows_by_class: dict[str, list[SampleRow]] = {}
    for row in table.rows:
        if row.design:
            rows_by_class.setdefault(get_name_key(row.label), []).append(row)
    results = {}
    with add_path_to_label_errors(table.path):
        if not rows_by_class:
            raise LabelError(
                "no row has a `design` cell, so the probability of drawing it is unknown; "
                "estimates need a table from `aedfast sample`, with all its columns"
            )
        for key in _select_keys(rows_by_class, classes):
            samples = _group_samples(rows_by_class[key])
            figures = _estimate_class(samples, confidence)
            figures["model"] = table.get_cell(samples[-1].rounds[-1].rows[0].cells, "model")
            sites = (
                _estimate_sites(table, samples[-1], confidence, group_pattern) if by_site else {}
            )
            results[samples[-1].rounds[-1].rows[0].label] = figures | {"sites": sites}
    _warn_of_unused_rows(table, results)
    return {"confidence": float(confidence), "classes": results}


def _select_keys(
    rows_by_class: dict[str, list[SampleRow]], classes: Sequence[str] | None
) -> list[str]:
    if classes is None:
        return sorted(rows_by_class)
    for name in (names := [classes] if isinstance(classes, str) else classes):
        if get_name_key(name) not in rows_by_class:
            raise LabelError(f"it has no class {name!r}, only {format_list(sorted(rows_by_class))}")
    return [*map(get_name_key, names)]


def _parse_verdict(row: SampleRow) -> bool | None:
    if (flag := normalize_flag(row.present)) not in PRESENCE_BY_FLAG:
        raise LabelError(
            f"row {row.number} has {row.present!r} under 'present'; expected 1 (present), "
            "0 (absent) or ? (unsure)"
        )
    return PRESENCE_BY_FLAG[flag] if flag else None


def _remove_duplicates(rows: list[SampleRow]) -> list[SampleRow]:
    """Keep one row for each window: the drawn one, or else one that has a verdict."""
    kept: dict[tuple[str, int], SampleRow] = {}
    for row in sorted(rows, key=lambda row: ("round" not in row.design, not row.present)):
        first = kept.setdefault((row.filename, round(row.onset)), row)
        if {_parse_verdict(first), _parse_verdict(row)} == {True, False}:
            raise LabelError(f"rows {first.number} and {row.number} disagree about one window")
    return [*kept.values()]


def _group_samples(rows: list[SampleRow]) -> list[_Sample]:
    """Return a class's samples that have verdicts, oldest first, or else its latest sample.

    Samples of an archive that has since gained or lost recordings are left out.
    """
    rows, rounds = _remove_duplicates(rows), []
    drawn = [row for row in rows if "round" in row.design]
    drawn.sort(key=lambda row: (int(row.design["round"]), int(row.design["draw"])))
    for _, group in groupby(drawn, lambda row: row.design["round"]):
        rounds.append(_check_round([*group]))
    if not rounds:
        raise LabelError(f"the rows that were drawn for {rows[0].label!r} were deleted")
    groups = groupby(
        rounds, lambda draw: (draw.design.archive_key, draw.design.scores_key, draw.design.sizes)
    )
    samples = [_Sample([*group], rows) for _, group in groups]
    judged = [s for s in samples if s.count_verdicts(np.array(s.design.sizes)).verdict_count]
    samples = judged or samples[-1:]
    return [s for s in samples if s.design.archive_key == samples[-1].design.archive_key]


def _check_round(rows: list[SampleRow]) -> _Round:
    """Only the last rows of a round may be missing. Others may have been chosen by verdict."""
    design, draws = Design.from_fields(rows[0].design), {int(row.design["draw"]) for row in rows}
    description = f"round {design.round_number} of {rows[0].label!r}"
    if len(draws) < len(rows) or any(Design.from_fields(row.design) != design for row in rows):
        raise LabelError(
            f"{description} has rows of separate tables; estimate each table by itself, or draw "
            "again into one of them"
        )
    if max(draws) >= len(draws):
        raise LabelError(
            f"{description} lacks {design.row_count - len(rows)} of its {design.row_count} rows, "
            "so the rest are not a random sample; restore them, with ? where there is no verdict"
        )
    return _Round(design, rows)


def _estimate_class(samples: list[_Sample], confidence: float) -> dict[str, Any]:
    """The count uses all the samples. The model's figures are those of the latest one's model."""
    simulations = [Simulation(s.count_verdicts(np.array(s.design.sizes))) for s in samples]
    design, rows, total = samples[-1].design, samples[-1].class_rows, combine_totals(simulations)
    thresholds = {
        stratum: _evaluate_threshold(simulations[-1], design, stratum, confidence)
        for stratum, size in enumerate(design.sizes)
        if stratum == design.first_detected or (size and design.thresholds[stratum])
    }
    unjudged = [row for row in rows if _parse_verdict(row) is None]
    return {
        "windows": sum(design.sizes),
        "hours": design.seconds / 3600,
        "prevalence": total.compute_interval(confidence, sum(design.sizes)),
        "count": total.compute_interval(confidence),
        **thresholds[design.first_detected],
        "thresholds": [*thresholds.values()],
        "verdicts": len(rows) - len(unjudged),
        "blank_rows": sorted(row.number for row in unjudged if not row.present),
        "unsure_rows": sorted(row.number for row in unjudged if row.present),
    }


def _evaluate_threshold(
    simulation: Simulation, design: Design, stratum: int, confidence: float
) -> dict[str, float | Estimate]:
    """Return the figures of the threshold at which ``stratum`` starts."""
    detections = sum(design.sizes[stratum:])
    found = simulation.count_positives(slice(stratum, None))
    missed = simulation.count_positives(slice(stratum))
    false_alarms = Total(detections - found.value, detections - found.simulations)
    return {
        "threshold": design.thresholds[stratum],
        "detections": detections,
        "true_detections": found.compute_interval(confidence),
        "precision": found.compute_interval(confidence, detections),
        "recall": estimate_recall(found, missed, confidence),
        "false_alarms_per_hour": false_alarms.compute_interval(confidence, design.seconds / 3600),
    }


def _count_by_site(table: SampleTable, sample: _Sample, pattern: str | None) -> dict[str, Tally]:
    """Return each site's tally, or raise ``LabelError`` if the table does not determine it."""
    try:
        census = Census.decode_cells(
            table.get_cell(r.cells, "census") for r in sample.rounds[-1].rows
        )
    except ValueError, zlib.error:
        raise LabelError("rows or `census` cells were deleted or edited") from None
    first_sites, last_sites = (
        extract_groups([*names], pattern) for names in zip(*census.names, strict=True)
    )
    if first_sites != last_sites:
        raise LabelError("it has too few rows to describe so many sites; use a wider group_pattern")
    names, unit_sites = np.unique(first_sites, return_inverse=True)
    sizes = np.zeros((len(names), len(sample.design.sizes)), np.int64)
    np.add.at(sizes, unit_sites, census.counts)
    field = f"stratum{sample.design.round_number}"
    filenames = [row.filename for row in sample.class_rows if field in row.design]
    row_sites = extract_groups([name.replace("\\", "/") for name in filenames], pattern)
    if unknown := sorted({*row_sites} - {*first_sites}):
        raise LabelError(f"the sites {format_list(unknown)} are not in its `census` cells")
    indices = dict(zip(filenames, names.searchsorted(row_sites).tolist(), strict=True))
    tally = sample.count_verdicts(sizes, indices)
    if (tally.unjudged < tally.undecided).any():
        raise LabelError("its file names do not match its `census` cells")
    return {name: tally.select_site(index) for index, name in enumerate(names.tolist())}


def _estimate_sites(
    table: SampleTable, sample: _Sample, confidence: float, pattern: str | None
) -> dict[str, dict[str, Any]]:
    """Without a ``pattern``, an archive of one directory has no sites."""
    try:
        tallies = _count_by_site(table, sample, pattern)
    except LabelError as error:
        message = f"sites cannot be estimated, since {error}"
        if pattern is not None:
            raise LabelError(message) from None
        warnings.warn(f"{table.path}: {message}", AedfastWarning, stacklevel=4)
        return {}
    if pattern is None and len(tallies) == 1:
        return {}
    archive, sites = Simulation(sample.count_verdicts(np.array(sample.design.sizes))), {}
    for name, tally in tallies.items():
        confirmed, windows = int(tally.confirmed.sum()), int(tally.sizes.sum())
        if tally.verdict_count:
            total = Simulation(tally, archive).count_positives()
            value, (_, low, high) = total.value, total.compute_interval(confidence)
            # Other sites' verdicts cannot show that the sound occurs at this one.
            low = low if confirmed else 0.0
        else:
            value = confirmed + float(tally.unjudged @ archive.point_rates)
            low, high = float(confirmed), float(confirmed + tally.unjudged.sum())
        count = None if np.isnan(value) else float(value), low, high
        sites[name] = {
            "windows": windows,
            "verdicts": windows - int(tally.unjudged.sum()),
            "prevalence": tuple(bound and bound / windows for bound in count),
            "count": count,
        }
    return sites


def _warn_of_unused_rows(table: SampleTable, results: dict[str, dict[str, Any]]) -> None:
    numbers = {
        description: sorted(number for figures in results.values() for number in figures[key])
        for description, key in (("blank", "blank_rows"), ("marked ?", "unsure_rows"))
    }
    numbers["not drawn by `sample`"] = [row.number for row in table.rows if not row.design]
    for description, rows in numbers.items():
        if rows:
            named = format_list(rows, MAX_NAMED_ROWS).replace("'", "")
            count = "1 row is" if len(rows) == 1 else f"{len(rows):,} rows are"
            message = f"{table.path}: {count} {description}, and taken as unknown: {named}"
            warnings.warn(message, AedfastWarning, stacklevel=4)
