"""Estimates and intervals for the number of positive windows, from a stratified sample.

The point estimate is the stratified expansion estimator. An interval comes from simulating the
windows that were not judged. Each stratum's rate follows Beta(positives, negatives), which is the
Bayesian bootstrap. That alone has no spread where the verdicts of a stratum agree. Each simulation
therefore adds one pseudo-verdict, positive or negative with equal probability, to one stratum.
That stratum is chosen in proportion to the change that the verdict would make to the estimate. For
a single stratum of a large archive, the quantiles are those of the binomial mid-p interval.
"""

from dataclasses import dataclass, fields
from typing import NamedTuple, Self

import numpy as np

from aedfast.types import Float64, Int64

SIMULATION_COUNT = 4000
# A site's rate in a stratum borrows this many verdicts from the whole archive's rate there.
SITE_PRIOR_VERDICTS = 1.0
_MIN_SHAPE = 1e-9  # A beta distribution's parameters must be positive.

type Estimate = tuple[float | None, float, float]
"""A point estimate, or None if the sample gives none, and the bounds of its interval."""


@dataclass(frozen=True)
class Tally:
    """Numbers of windows by stratum.

    ``positives`` and ``negatives`` are the random sample's verdicts. ``undecided`` windows were
    sampled but skipped, perhaps because of what they hold. The ``known`` ones were judged before
    this sample was drawn. A model may have learned them, so they count only for themselves.
    """

    sizes: Int64
    positives: Int64
    negatives: Int64
    undecided: Int64
    known_positives: Int64
    known_negatives: Int64

    @property
    def verdict_count(self) -> int:
        return int((self.positives + self.negatives).sum())

    @property
    def confirmed(self) -> Int64:
        return self.positives + self.known_positives

    @property
    def unjudged(self) -> Int64:
        return self.sizes - self.confirmed - self.negatives - self.known_negatives

    def select_site(self, index: int) -> Self:
        """Return one site's tally, if the arrays are shaped (sites, strata)."""
        return type(self)(*(getattr(self, field.name)[index] for field in fields(self)))

    def estimate_rates(self, defaults: Float64 | None = None) -> Float64:
        """Return each stratum's rate. One without verdicts has its default, or its neighbours'."""
        counts = self.positives + self.negatives
        rates, judged = self.positives / np.maximum(counts, 1), np.flatnonzero(counts)
        if defaults is None and len(judged):
            defaults = np.interp(np.arange(len(counts)), judged, rates[judged])
        return np.where(counts > 0, rates, np.nan if defaults is None else defaults)


class Total(NamedTuple):
    """A quantity's point estimate, which may be NaN, and its simulated values."""

    value: float
    simulations: Float64

    def compute_interval(self, confidence: float, divisor: float = 1) -> Estimate:
        """Return the estimate and its central interval, each divided by ``divisor``."""
        if not divisor:
            return None, 0.0, 1.0
        tail = (1 - confidence) / 2
        low, high = np.quantile(self.simulations / divisor, [tail, 1 - tail]).tolist()
        if np.isnan(value := float(self.value / divisor)):
            return None, low, high
        return value, min(low, value), max(high, value)


class Simulation:
    """The simulated number of positive windows in each stratum.

    For a site, ``archive`` is the whole archive's simulation. The result depends only on the tally.
    """

    def __init__(self, tally: Tally, archive: Simulation | None = None) -> None:
        self.tally = tally
        self._rng = rng = np.random.default_rng(tally.sizes)
        self.point_rates: Float64 = tally.estimate_rates(archive.point_rates if archive else None)
        # The fraction of positives among undecided windows is unknown, and common to all strata.
        undecided_positives = tally.undecided * rng.beta(0.5, 0.5, (SIMULATION_COUNT, 1))
        positives = tally.positives + undecided_positives + _MIN_SHAPE
        negatives = tally.negatives + tally.undecided - undecided_positives + _MIN_SHAPE
        sample_sizes = tally.positives + tally.negatives + tally.undecided
        if archive:
            positives = positives + SITE_PRIOR_VERDICTS * archive.rates
            negatives = negatives + SITE_PRIOR_VERDICTS * (1 - archive.rates)
        else:  # A stratum without verdicts is wholly positive in half of the simulations.
            is_positive = np.arange(SIMULATION_COUNT)[:, np.newaxis] % 2
            positives = positives + (sample_sizes == 0) * is_positive
            negatives = negatives + (sample_sizes == 0) * (1 - is_positive)
        self._shapes, self._unsampled = (positives, negatives), tally.unjudged - tally.undecided
        self.rates: Float64 = rng.beta(positives, negatives)
        self._sampled_counts = tally.confirmed + undecided_positives.round()
        self._unsampled_counts = rng.binomial(self._unsampled, self.rates)
        # The expected change in the total from one more negative verdict, and from a positive one.
        mean_rates = self.rates.mean(0).round(6)
        self._influences = (
            self._unsampled / (sample_sizes + 1) * np.stack([mean_rates, 1 - mean_rates])
        )

    def count_positives(self, strata: slice = slice(None)) -> Total:
        """Return the number of positive windows in a range of strata."""
        tally, rng = self.tally, self._rng
        expected = np.where(tally.unjudged > 0, tally.unjudged * self.point_rates, 0)
        totals = (self._sampled_counts[:, strata] + self._unsampled_counts[:, strata]).sum(1)
        for verdict, weights in enumerate(self._influences[:, strata]):
            if not weights.any():
                continue
            # Half of the simulations repeat one stratum with this pseudo-verdict.
            rows = np.arange(verdict, SIMULATION_COUNT, 2)
            candidates = np.arange(len(tally.sizes))[strata]
            chosen = rng.choice(candidates, len(rows), p=weights / weights.sum())
            positives, negatives = (shape[rows, chosen] for shape in self._shapes)
            rates = rng.beta(positives + verdict, negatives + 1 - verdict)
            repeated = rng.binomial(self._unsampled[chosen], rates)
            totals[rows] += repeated - self._unsampled_counts[rows, chosen]
        # Shuffling makes the totals of separate ranges, or of separate rounds, independent.
        return Total(float((tally.confirmed + expected)[strata].sum()), rng.permutation(totals))


def combine_totals(simulations: list[Simulation]) -> Total:
    """Return the number of positive windows, from successive samples of one archive.

    Each sample is unbiased given the earlier ones, and so is their mean. The weights must not
    depend on the verdicts. They are the squares of the sample sizes, since a sample with few
    verdicts in each stratum is disproportionately noisy.
    """
    latest = simulations[-1].tally
    if len(simulations) == 1 or not latest.unjudged.any():
        return simulations[-1].count_positives()
    totals = [simulation.count_positives() for simulation in simulations]
    weights = np.array([simulation.tally.verdict_count**2 for simulation in simulations])
    value, simulated = (np.average(part, 0, weights) for part in zip(*totals, strict=True))
    bounds = latest.confirmed.sum(), (latest.confirmed + latest.unjudged).sum()
    return Total(float(np.clip(value, *bounds)), np.clip(simulated, *bounds))


def estimate_recall(found: Total, missed: Total, confidence: float) -> Estimate:
    """Return found / (found + missed), which is unknown if no positive window was sampled."""
    if not found.value + missed.value > 0:
        return None, 0.0, 1.0
    recalls = found.simulations / (found.simulations + missed.simulations)
    return Total(found.value / (found.value + missed.value), recalls).compute_interval(confidence)
