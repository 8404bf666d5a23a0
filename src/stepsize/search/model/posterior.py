"""What is believed of a job after its trials, and what follows for longer runs."""

import math
from collections.abc import Callable, Collection
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stepsize.search.model import effect
from stepsize.search.model.likelihood import Fit, Likelihood, student
from stepsize.search.model.observations import EARLY, Earlier, Floats, Job, Observations
from stepsize.search.model.prior import TREND_STEPS, Parameters, Prior, priors
from stepsize.search.model.sampler import sample
from stepsize.search.model.surface.process import NEARLY_FULL, Ground
from stepsize.search.model.valley import Valleys, valleys

LOWEST, HIGHEST = -33.0, 10.0
"""The octaves between which peaks are tried."""
_CHOICES = 64
_UNRELATED = 0.003  # How likely any trials are if the earlier runs are of another job, beside the likeliest if not.
_SAFETY = 1.5  # Octaves below the edge.


class Advice(NamedTuple):
    """The octave with the least expected regret, where the best one lies nine times in ten, and its drift of late."""

    octave: float
    interval: tuple[float, float]
    drift: float


class Posterior:
    """Draws of the model's parameters, given some evidence.

    Args:
        job: The job.
        log_likelihood: Of the evidence, for draws of the parameters.
        count: The number of draws.
        anchor: The length and the size that the parameters describe.
        asleep: How little had been learnt there, and at the rungs just below.
        sizes: Those that the evidence is from.
    """

    def __init__(
        self,
        job: Job,
        log_likelihood: Callable[[Parameters], Floats],
        count: int,
        anchor: tuple[float, float],
        asleep: tuple[float, float] = (0, 0),
        sizes: Collection[float] = (0,),
    ) -> None:
        self.job, self.anchor, self.asleep, self.largest = job, anchor, asleep[0], max(sizes)
        self._is_sized = any(sizes)
        self.prior = prior = Prior(job, anchor[0], asleep, self._is_sized)

        def of_normal(normal: Floats) -> Floats:
            draws = prior.parameters(normal)
            return log_likelihood(draws) + self._agreement(job.past, draws) if job.past else log_likelihood(draws)

        self.normal, self.log_evidence = sample(of_normal, len(prior.names), count)
        self.draws = prior.parameters(self.normal)
        self._luck = np.random.default_rng(1).standard_normal((2, count), np.float32)

    def expected(self, length: float = 0.0, size: float = 0.0, draws: Parameters | None = None) -> Valleys:
        """Return draws of the valley at a length and a size, as far as the parameters tell it."""
        ahead, draws, longer = priors().forecast, draws or self.draws, length - self.anchor[0]
        if longer > 0:
            midway = math.log2(self.job.steps) + self.anchor[0] + longer / 2
            trend = float(np.interp(midway, np.log2(TREND_STEPS), ahead.trend))
            drift = (ahead.carry + ahead.persistence * self.prior.facts["length"]) * draws["drift"] + trend
            draws = draws | {"drift": drift, "bend": 0 * drift}
        rows = np.array([longer, self.asleep - self.asleep_at(length), size - self.anchor[1]], np.float32)
        longer_row, waking, larger = rows[:, None, None]
        valley = valleys(draws, longer_row, waking, larger if self._is_sized else None)
        return valley._replace(place=valley.place + ahead.shift * min(abs(self.anchor[0]), 1))

    def asleep_at(self, length: float) -> float:
        """Return how little a run of this length learns, from 0 to 1."""
        return float(self.asleep * 2 ** (-priors().waking.rate * max(length - self.anchor[0], 0)))

    def wandering(self, lengths: Floats, sizes: Floats) -> Floats:
        """Return the covariances of the best peaks about their expected places, beyond all that was tried."""
        ahead, longer, larger = priors().forecast, lengths - self.anchor[0], sizes - self.largest
        by_length, by_size = (np.minimum.outer(each, each).clip(min=0) for each in (longer, larger))
        return ahead.wander**2 * by_length + ahead.size_wander**2 * by_size

    def valleys(self, length: float = 0.0, size: float = 0.0) -> Valleys:
        """Return draws of the valley at a length and a size."""
        valley, variance = self.expected(length, size), self._variance(length, size)
        place, spread = valley.place, np.sqrt([variance])
        if (past := self.job.past) and length == size == 0:
            # Earlier runs narrow the wandering too, and the less so the farther they are from the trials.
            miss, doubt = past.octave + self._offset(past, self.draws) - place, past.doubt
            share = variance / (variance + doubt**2 * (3 + miss**2 / (variance + doubt**2)) / 4)
            place, spread = place + share * miss, np.sqrt((1 - share) * variance)
        edge_spread = priors().forecast.edge_wander * max(length - self.anchor[0], 0) ** 0.5
        return valley._replace(place=place + spread * self._luck[0], edge=valley.edge + edge_spread * self._luck[1])

    def _variance(self, length: float, size: float) -> float:
        return priors().forecast.doubt ** 2 + self.wandering(np.array([length]), np.array([size])).item()

    def _offset(self, past: Earlier, draws: Parameters) -> Floats:
        """How far this job's short runs lie from an earlier search's. Its full run should lie as far off too."""
        return 0 * draws["place"] if past.early is None else self.expected(EARLY, draws=draws).place[0] - past.early

    def _agreement(self, past: Earlier, draws: Parameters) -> Floats:
        """The log-likelihood of what earlier runs say, as a share of its largest. They may be of another job."""
        offset, variance = self._offset(past, draws), past.doubt**2 + self._variance(0, 0)
        miss = self.expected(draws=draws).place[0] - offset - past.octave
        agreement = (
            student(miss**2, variance) * student(offset**2, 1) / (student(0 * miss, variance) * student(0 * miss, 1))
        )
        return np.log(agreement + _UNRELATED)

    def regrets(
        self, lowest: float = LOWEST, highest: float = HIGHEST, size: float = 0.0, length: float = 0.0
    ) -> tuple[Floats, Floats]:
        """Return some octaves, and a run's regret at each (row) by draw (column)."""
        valley = self.valleys(length, size)
        low, high = np.quantile(np.minimum(valley.place, valley.edge), [0.005, 0.995])
        low, high = np.clip([low - 1.5, high + 0.5], lowest, highest)
        octaves = np.linspace(low, high, _CHOICES, dtype=np.float32)
        broken = valley.breakdown(octaves[:, None])
        losses = (1 - broken) * (1 - valley.gain(octaves[:, None])) + broken * priors().forecast.breakdown
        return octaves, losses - losses.min(0)

    def advice(self, lowest: float = LOWEST, highest: float = HIGHEST, size: float = 0.0) -> Advice:
        """Return what to use for the full length, between two octaves."""
        octaves, regrets = self.regrets(lowest, highest, size)
        best = float(octaves[regrets.mean(1).argmin()])
        low, high = np.quantile(octaves[regrets.argmin(0)], [0.05, 0.95]).tolist()
        before, now = valleys(self.draws, np.array([[-1], [0]], np.float32), np.zeros(1, np.float32)).place
        return Advice(best, (min(low, best), max(high, best)), float(np.mean(now - before)))


class TrialPosterior(Posterior):
    """The posterior after some trials."""

    def __init__(self, job: Job, trials: Observations, count: int) -> None:
        self.trials, self.likelihood = trials, Likelihood(job, trials)
        anchor = float(trials.rung_lengths[-1]), float(trials.rung_sizes[-1])
        before = self.likelihood.asleep[trials.rung_lengths >= anchor[0] - 2.5].max()
        asleep, sizes = (self.likelihood.asleep[-1].item(), float(before)), trials.rung_sizes.tolist()
        super().__init__(job, lambda draws: self.likelihood.fit(draws).log_likelihood, count, anchor, asleep, sizes)

    def asleep_at(self, length: float) -> float:
        """Up to the anchor, the rungs show it."""
        if length >= self.anchor[0]:
            return super().asleep_at(length)
        return float(np.interp(length, self.trials.rung_lengths, self.likelihood.asleep[:, 0]))

    @cached_property
    def fit(self) -> Fit:
        """The depth of each rung, by draw."""
        return self.likelihood.fit(self.draws)

    def ground(self, bounds: tuple[float, float], size: float = 0.0) -> Ground:
        """Return the peak to use at one size at each length, then that for the full run, and the valley's depth."""
        shorter = np.unique(self.trials.rung_lengths[self.trials.rung_lengths < NEARLY_FULL]).tolist()
        rungs = [self.expected(length, size) for length in shorter]
        octaves = [np.median(np.minimum(rung.place, rung.edge - _SAFETY)) for rung in rungs]
        ends = {NEARLY_FULL: size, 0.0: 0.0} if size else {0.0: 0.0}
        lengths, octaves = (
            np.array([*shorter, *ends]),
            [*octaves, *(self.advice(*bounds, x).octave for x in ends.values())],
        )
        overfitting = np.maximum(lengths[:, None] - self.anchor[0] - self.draws["onset"], 0).mean(1)
        return Ground(self.job.steps, lengths, np.clip(octaves, *bounds), overfitting, self.trials.unit, size)

    @cached_property
    def odds_of_an_effect(self) -> float:
        """The log of the odds, from the scores alone, that the peak has any effect on them."""
        return effect.odds_of_an_effect(self.trials, self.log_evidence)


def after_sweep(job: Job, steps: int, knee: float, relapse: float | None, count: int) -> Posterior:
    """Return the posterior after a range test of `steps` updates, from the octaves of its knee and its relapse."""

    def log_likelihood(draws: Parameters) -> Floats:
        offsets = {"knee": knee - draws["place"]}
        if relapse is not None:
            offsets |= {"relapse": relapse - draws["place"], "edge": relapse - draws["place"] - draws["margin"]}
        beliefs = priors().sweep
        densities = [
            student((seen - beliefs[name].mean) ** 2, beliefs[name].spread ** 2) for name, seen in offsets.items()
        ]
        logs: Floats = np.log(densities).sum(0)
        return logs

    return Posterior(job, log_likelihood, count, (min(math.log2(steps / job.steps), 0), 0))
