"""What is believed of a job after its trials, and what follows for longer runs."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np

from stepsize.search.model import effect
from stepsize.search.model.likelihood import Fit, Likelihood, student
from stepsize.search.model.observations import Floats, Job, Observations
from stepsize.search.model.prior import TREND_STEPS, Parameters, Prior, priors
from stepsize.search.model.sampler import sample
from stepsize.search.model.surface.process import Ground
from stepsize.search.model.valley import Valleys, valleys

LOWEST, HIGHEST = -33.0, 10.0
"""The octaves between which peaks are tried."""
_CHOICES = 64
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
        sized: Whether the evidence is from smaller models than the full run's.
    """

    def __init__(
        self,
        job: Job,
        log_likelihood: Callable[[Parameters], Floats],
        count: int,
        anchor: tuple[float, float],
        asleep: tuple[float, float] = (0, 0),
        sized: bool = False,
    ) -> None:
        self.job, self.anchor, self.asleep, self._sized = job, anchor, asleep[0], sized
        self.prior = prior = Prior(job, anchor[0], asleep, sized)
        self.normal, self.log_evidence = sample(lambda z: log_likelihood(prior.parameters(z)), len(prior.names), count)
        self.draws = prior.parameters(self.normal)
        self._luck = np.random.default_rng(1).standard_normal((2, count), np.float32)

    def valleys(self, length: float = 0.0) -> Valleys:
        """Return draws of the valley at the full size, and at a length no shorter than the anchor's."""
        ahead, draws, longer = priors().forecast, self.draws, max(length - self.anchor[0], 0)
        midway = math.log2(self.job.steps) + self.anchor[0] + longer / 2
        trend = float(np.interp(midway, np.log2(TREND_STEPS), ahead.trend))
        drift = (ahead.carry + ahead.persistence * self.prior.facts["length"]) * draws["drift"] + trend
        waking = self.asleep * (1 - 2 ** (-priors().waking.rate * longer))
        rows = np.array([longer, waking, -self.anchor[1]], np.float32)[:, None, None]
        going_on = draws | {"drift": drift, "bend": 0 * drift}
        valley = valleys(going_on, rows[0], rows[1], rows[2] if self._sized else None)
        place = valley.place + ahead.shift + math.hypot(ahead.doubt, ahead.wander * longer**0.5) * self._luck[0]
        return valley._replace(place=place, edge=valley.edge + ahead.edge_wander * longer**0.5 * self._luck[1])

    def regrets(self, lowest: float = LOWEST, highest: float = HIGHEST) -> tuple[Floats, Floats]:
        """Return some octaves, and the full run's regret at each (row) by draw (column)."""
        valley = self.valleys()
        low, high = np.quantile(np.minimum(valley.place, valley.edge), [0.005, 0.995])
        low, high = np.clip([low - 1.5, high + 0.5], lowest, highest)
        octaves = np.linspace(low, high, _CHOICES, dtype=np.float32)
        broken = valley.breakdown(octaves[:, None])
        losses = (1 - broken) * (1 - valley.gain(octaves[:, None])) + broken * priors().forecast.breakdown
        return octaves, losses - losses.min(0)

    def advice(self, lowest: float = LOWEST, highest: float = HIGHEST) -> Advice:
        """Return what to use for the full run, between two octaves."""
        octaves, regrets = self.regrets(lowest, highest)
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
        asleep, sized = (self.likelihood.asleep[-1].item(), float(before)), bool(np.any(trials.sizes))
        super().__init__(job, lambda draws: self.likelihood.fit(draws).log_likelihood, count, anchor, asleep, sized)

    @cached_property
    def fit(self) -> Fit:
        """The depth of each rung, by draw."""
        return self.likelihood.fit(self.draws)

    def ground(self, bounds: tuple[float, float]) -> Ground:
        """Return the peak to use at each length from the rungs to the full run, and the valley's depth."""
        rungs, advised = self.likelihood.valleys(self.draws), self.advice(*bounds).octave
        octaves = np.median(np.minimum(rungs.place + priors().forecast.shift, rungs.edge - _SAFETY), axis=1)
        shorter = self.trials.rung_lengths < 0
        lengths, octaves = np.array([[*self.trials.rung_lengths[shorter], 0], [*octaves[shorter], advised]])
        overfitting = np.maximum(lengths[:, None] - self.anchor[0] - self.draws["onset"], 0).mean(1)
        return Ground(self.job.steps, lengths, octaves.clip(*bounds), overfitting, self.trials.unit)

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
