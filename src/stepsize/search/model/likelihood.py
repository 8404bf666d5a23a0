"""How likely the scores are, given the valleys.

A trial that does not break down scores its valley's value plus an error from Student's t, which forgives a run that
went astray. The error is the job's noise, and a misfit that grows with the height above the floor: so trials near the
best peak count most. Each rung's depth is linear in its scores, and is integrated out by Laplace's method.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepsize.search.model.observations import Floats, Job, Observations
from stepsize.search.model.prior import Parameters, priors
from stepsize.search.model.valley import Valleys, valleys

_LEAST_GAIN = 1e-4
_LUCKIEST = 3  # Standard deviations that the best trial may owe to noise.
_CLEARANCE = 8  # Octaves.
_LEAST_REACH = 0.004  # No valley is taken to be over 250 times as deep as the gain that was seen.


class Fit(NamedTuple):
    """For each draw: the log-likelihood, and the anchor's depth with its variance, in the observations' unit."""

    log_likelihood: Floats
    depths: Floats
    depth_variances: Floats


def student(error_squared: Floats, variance: Floats | float) -> Floats:
    """Return the density of Student's t with three degrees of freedom."""
    density: Floats = 0.3676 / (np.sqrt(variance) * (1 + np.minimum(error_squared / variance, 1e12) / 3) ** 2)
    return density


def misfit(draws: Parameters, gain: Floats, is_above: NDArray[np.bool_], asleep: Floats | float) -> Floats:
    """Return how far a score may lie from its valley, as a share of the depth."""
    errors = priors().errors
    side = np.where(is_above, np.float32(errors.right_wall), np.sqrt(gain + errors.plateau**2))
    share: Floats = np.exp2(draws["misfit"]) * (1 - gain) * side + (errors.at_floor + errors.asleep * asleep)
    return share


def noise(draws: Parameters) -> Floats:
    """Return the noise of a score, in the observations' unit. Where nothing is learnt yet, that unit is noise too."""
    spread: Floats = np.exp2(np.where(draws["luck"] > 0, 0.3 * draws["noise"] + 1.5, draws["noise"]).clip(-20, 8))
    return spread


class Likelihood:
    """The likelihood of some trials.

    Attributes:
        asleep: From 0 to 1 for each rung, how little had been learnt by its length.
    """

    def __init__(self, job: Job, trials: Observations) -> None:
        self._job, self._trials = job, trials
        self._octaves = trials.octaves.astype(np.float32)[:, None]
        self._diverged = np.isnan(trials.gains)[:, None]
        self._gains = np.nan_to_num(trials.gains)[:, None]
        self._longer = (trials.rung_lengths - trials.rung_lengths[-1])[:, None]
        self._larger = (trials.rung_sizes - trials.rung_sizes[-1])[:, None] if np.any(trials.sizes) else None
        self._seen = np.maximum(self._gains[trials.leaders], _LEAST_GAIN if self._gains.max() else 1)
        # The gentlest trial defines the gains, so its own is no news.
        self._counted = (np.arange(len(trials.rung)) != trials.gentlest).astype(np.float32)
        self._members = (np.arange(len(self._longer))[:, None] == trials.rung) * self._counted * ~self._diverged.T
        self._lesser = _next_below(trials)
        self._distrust = 1 - priors().errors.growth * self._longer[trials.rung]

        waking = priors().waking
        room, seen = min(job.room / trials.unit, 1e6), np.maximum.accumulate(self._seen)
        half_awake = (waking.contrary if job.contrary else waking.progress) * np.maximum(room - seen, 0)
        slow = half_awake**2 / (half_awake**2 + seen**2)
        # A gain that has since grown faster than the length was not the real thing either.
        behind = np.minimum(self._seen / self._seen.max() * np.exp2(-0.9 * self._longer), 10)
        sudden = 1 / (1 + behind**4) * np.minimum(self._longer**2, 1) * (job.room > 0)
        slow = np.maximum(slow, np.maximum.accumulate(sudden[::-1])[::-1])
        early = waking.steps / (waking.steps + job.steps * np.exp2(trials.rung_lengths[:, None]))
        self.asleep: Floats = (slow * early).astype(np.float32)
        # While a run sleeps, a harm as small as its gains is no sign of the edge.
        self._harmless = (half_awake * self.asleep)[trials.rung] * (self._gains < 0)

    def valleys(self, draws: Parameters) -> Valleys:
        """Return the valley of each rung."""
        return valleys(draws, self._longer, self.asleep[-1] - self.asleep, self._larger)

    def fit(self, draws: Parameters) -> Fit:
        """Weigh each draw of the parameters against the scores."""
        errors, trials, scatter = priors().errors, self._trials, noise(draws)
        valley, octaves = self.valleys(draws).rows(trials.rung), self._octaves
        shares, broken = valley.gain(octaves), valley.breakdown(octaves)

        # A rung is about as deep as its best trial implies, and no shallower than a shorter or smaller one.
        head_start = shares[trials.gentlest] * (not self._job.untrained)
        reach = np.maximum(shares[trials.leaders] - head_start, _LEAST_REACH + errors.asleep * self.asleep)
        implied = np.maximum((self._seen - _LUCKIEST * scatter) / reach, self._seen)
        for rung, lesser in self._lesser:
            np.maximum(implied[rung], implied[lesser], out=implied[rung])
        scale = implied[trials.rung]
        gains = self._gains + (scale[trials.gentlest] * head_start + scatter * draws["untrained"])
        error = scale * self._distrust * misfit(draws, shares, octaves > valley.place, self.asleep[trials.rung])
        variance = error * error + scatter * scatter + self._harmless**2

        weights, prior_precision = (1 - broken) * shares / variance, (errors.depth * implied) ** -2
        precision = self._members @ (weights * shares) + prior_precision
        depths = (self._members @ (weights * np.maximum(gains, -0.2 * scale)) + prior_precision * implied) / precision
        surprise = gains - depths[trials.rung] * shares
        sound = student(surprise**2, variance)
        sound /= 1 + errors.fluke * np.minimum(np.maximum(surprise, 0) ** 2 / variance, 1e4) ** 2
        wrecked = _wreck_density(gains, errors.wreck * scale + scatter + 2 * self._harmless)
        wrecked /= 1 + 50 * np.square(np.square(np.minimum(np.maximum(gains, 0) / (scale + scatter), 10)))
        scored = (1 - broken) * sound + (1 - errors.diverging) * broken * wrecked
        of_trials = self._counted @ np.log(np.where(self._diverged, errors.diverging * broken, scored) + 1e-30)
        of_depths = np.log(student((depths - implied) ** 2, 1 / prior_precision) * np.sqrt(2 * np.pi / precision))
        # A valley lies well above the peaks that learn nothing.
        too_near = np.maximum(self._octaves[trials.gentlest] + _CLEARANCE - draws["place"], 0) * self._job.untrained
        of_trials -= too_near**2 / 2
        unseen = np.log(implied.max(0) / self._seen.max()) * errors.unseen  # Trials seldom miss most of a valley.
        return Fit(of_trials + of_depths.sum(0) - unseen, depths, 1 / precision)


def _next_below(trials: Observations) -> list[tuple[int, int]]:
    """Pair each rung with the longest earlier rung of each size that is no larger than its own."""
    pairs, latest = [], dict[float, int]()
    for rung, size in enumerate(trials.rung_sizes.tolist()):
        pairs += [(rung, lesser) for other, lesser in latest.items() if other <= size]
        latest[size] = rung
    return pairs


def _wreck_density(gains: Floats, spread: Floats) -> Floats:
    """A wrecked model scores about as an untrained one does, or worse by any number of times."""
    inverse = 1 / (spread + np.abs(gains))
    density: Floats = inverse * (0.35 * spread * inverse + np.float32(0.03) * (gains < 0))
    return density
