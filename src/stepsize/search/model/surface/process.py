"""The height of a run above the floor, as a Gaussian process over its peak, its settings and its length.

A height is asinh(score above the floor / unit): differences near the floor count, and a wreck does not drown them.
The prior is a bowl around the expected values. Each setting adds an effect of its own and all add a joint one, which
change slowly with the length. The process runs along what transfers between runs:

- the peak as its distance from the valley's best, which moves with the settings, for SGD as 1 − momentum does;
- weight decay as its product with the peak and the updates, each to a fitted power.

Jobs differ in which settings matter or are badly set, in how long that lasts, in their noise and in their optimizer. So
there are many processes, one for each *case* drawn from a prior over these, and they are weighed by their evidence.
"""

import math
from collections.abc import Sequence
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from stepsize.search.model.observations import Floats
from stepsize.search.model.surface.prior import Axis, Role, priors

NEARLY_FULL = -1e-4
"""The length that stands for a smaller model's full one, since 0 is the full run itself."""
_CASES = 48  # For each kind of optimizer.
_NEGLIGIBLE = 0.02  # Beside the likeliest case.
MISFIT = 0.15  # Of the height.
_LEVEL = 25.0  # The variance of a rung's floor, which is as good as unknown.
_SGD_OCTAVE = -4.5  # An optimizer whose best peak lies above it is likely SGD.


class Ground(NamedTuple):
    """What the valley at the user's own settings gives the process to stand on.

    Attributes:
        steps: The length of the full run in updates.
        lengths: Some rising lengths, as log₂ of a share of that. The last is 0.
        octaves: The best peak at each.
        overfitting: The doublings by which each is expected to lie past the onset of overfitting.
        depth: The valley's depth, in scores.
        size: That of the trials' model, as log₂ of a share of the full run's.
    """

    steps: float
    lengths: Floats
    octaves: Floats
    overfitting: Floats
    depth: float
    size: float = 0.0

    def length_of(self, shares: Floats | float) -> Floats:
        """Return the lengths of trials, given their updates as shares of the full run's."""
        return np.minimum(np.log2(shares), NEARLY_FULL * bool(self.size))

    def octave_at(self, lengths: Floats | float) -> Floats:
        """Return the best peak at the user's own settings."""
        return np.asarray(np.interp(lengths, self.lengths, self.octaves))


class _Cases(NamedTuple):
    """A row for each case. The first four have a column for the peak and each setting."""

    variances: Floats
    slopes: Floats
    tilts: Floats
    bowls: Floats
    joint: Floats
    noise: Floats
    lasting: Floats


class _Features(NamedTuple):
    """Runs as the process sees them. `means` has a row for each case."""

    lengths: Floats
    ages: Floats
    places: Floats
    scales: Floats
    means: Floats


class _Fit(NamedTuple):
    """The processes for one kind of optimizer, given the trials. The arrays have a layer for each case."""

    is_sgd: bool
    seen: _Features
    whitening: Floats
    white_heights: Floats
    log_evidence: Floats


class Surface:
    """The process, given some trials.

    Args:
        axes: The settings.
        ground: The valley.
        lengths: Of each trial.
        points: A row for each: its octave, and then the positions of its settings.
        scores: Lower is better, and NaN is a run that diverged.

    Attributes:
        unit: A height of 1, in scores. It grows with the differences that the trials show.
    """

    def __init__(self, axes: Sequence[Axis], ground: Ground, lengths: Floats, points: Floats, scores: Floats) -> None:
        self.axes, self.ground, self.lengths, self.points = tuple(axes), ground, lengths, points
        above = _above_the_floor(lengths, scores, ground.depth)
        usual = float(np.median(np.abs(above)))
        self.unit = math.hypot(priors().unit * ground.depth, min(usual, ground.depth / 4) / 2)
        self.heights = np.arcsinh(above / self.unit)
        self._roles = [priors().peak, *(priors().roles[axis.role] for axis in axes)]
        self._cases = _cases(self._roles)
        self._fits = [self._fit(is_sgd) for is_sgd in (False, True)]
        logs = np.array([each.log_evidence for each in self._fits])
        self.log_evidence = float(np.logaddexp.reduce(logs, axis=None))
        weights = np.exp(logs - logs.max())
        weights[weights < _NEGLIGIBLE] = 0
        self._weights = weights / weights.sum()

    @property
    def couplings(self) -> Floats:
        """The octaves by which the best peak is expected to rise with the position of each setting."""
        couplings: Floats = self._weights.sum(1) @ [self._couplings(is_sgd) for is_sgd in (False, True)]
        return couplings

    @property
    def noise(self) -> float:
        """The variance of a trial's height near the floor."""
        return float(self._weights.sum(0) @ self._cases.noise)

    def predict(self, lengths: Floats | float, points: Floats) -> tuple[Floats, Floats]:
        """Return the mean and the covariance of the heights of some runs, without their noise."""
        lengths = np.broadcast_to(lengths, len(points))
        means, covariance = [], _LEVEL * (lengths[:, None] == lengths)
        for fit, weights in zip(self._fits, self._weights, strict=True):
            if not (likely := weights > 0).any():
                continue
            cases, new = _Cases(*(part[likely] for part in self._cases)), self._features(lengths, points, fit.is_sgd)
            with_seen = _kernel(fit.seen, new, cases) + _LEVEL * (fit.seen.lengths[:, None] == lengths)
            white = fit.whitening[likely] @ with_seen
            means.append(new.means[likely] + np.einsum("cnp,cn->cp", white, fit.white_heights[likely]))
            explained = (np.sqrt(weights[likely])[:, None, None] * white).reshape(-1, len(points))
            covariance += np.tensordot(weights[likely], _kernel(new, new, cases), 1) - explained.T @ explained
        weights, layers = self._weights[self._weights > 0], np.concatenate(means)
        apart = layers - weights @ layers
        return weights @ layers, covariance + apart.T * weights @ apart

    def _fit(self, is_sgd: bool) -> _Fit:
        from scipy import linalg  # It takes as long to import as all the rest that a search of the peak alone needs.

        seen = self._features(self.lengths, self.points, is_sgd)
        scatter = self._cases.noise[:, None] + (MISFIT * np.maximum(self.heights, 0)) ** 2
        covariance = _kernel(seen, seen, self._cases) + _LEVEL * (self.lengths[:, None] == self.lengths)
        root = np.linalg.cholesky(covariance + scatter[:, None] * np.eye(len(self.lengths)))
        whitening = np.array([linalg.lapack.dtrtri(each, lower=True)[0] for each in root])  # Twice as fast as inv().
        white = np.einsum("cmn,cn->cm", whitening, self.heights - seen.means)
        logs = -(white**2).sum(1) / 2 - np.log(root.diagonal(axis1=1, axis2=2)).sum(1)
        odds = float(np.clip(1.5 * (self.ground.octaves.max() - _SGD_OCTAVE), -2.5, 2.5))
        return _Fit(is_sgd, seen, whitening, white, logs - np.logaddexp(0, -odds if is_sgd else odds))

    def _couplings(self, is_sgd: bool) -> Floats:
        return np.array([role.sgd_coupling if is_sgd else role.coupling for role in self._roles[1:]])

    def _features(self, lengths: Floats, points: Floats, is_sgd: bool) -> _Features:
        known, ground, places = priors(), self.ground, points.astype(float)
        places[:, 0] -= ground.octave_at(lengths) + points[:, 1:] @ self._couplings(is_sgd)
        for column, axis in enumerate(self.axes, start=1):
            if axis.role == "decay":
                places[:, column] = self._decay(lengths, points, column, is_sgd)
        moving, reaches = np.transpose([(role.moving, role.reach) for role in self._roles])
        scales = np.exp2(-known.fading * lengths)
        bottoms = moving * lengths[:, None] + [0, *(axis.expected for axis in self.axes)]
        bowls = self._cases.bowls @ ((places - bottoms) ** 2).T
        overfitting = np.interp(lengths, ground.lengths, ground.overfitting)
        ages = lengths / known.length_reach + overfitting / known.overfitting_reach
        ages += (lengths < 0) * ground.size / known.size_reach
        return _Features(lengths, ages, places / reaches, scales, np.arcsinh(scales * bowls))

    def _decay(self, lengths: Floats, points: Floats, column: int, is_sgd: bool) -> Floats:
        """Return how much more a weight decay acts than the user's does in the full run."""
        known, best = priors(), self.ground.octaves[-1]
        today = self.axes[column - 1].today + best + math.log2(self.ground.steps / known.dose)
        faster = points[:, 0] - best
        if is_sgd:  # Momentum multiplies each step, and the decay with it. One that is not tuned is likely 0.9.
            own = [(axis.today, points[:, i]) for i, axis in enumerate(self.axes, start=1) if axis.role == "momentum"]
            friction, moved = own[0] if own else (math.log2(0.1), 0)
            today, faster = today - friction, faster - moved
        dose = today + points[:, column] + known.decay_by_peak * faster + known.decay_by_length * lengths
        acting: Floats = np.logaddexp2(dose, 0) - np.logaddexp2(today, 0) + known.plain * points[:, column]
        return acting


def even_normals(count: int) -> Floats:
    """Return equally likely values of a standard normal."""
    return np.array([NormalDist().inv_cdf((n + 0.5) / count) for n in range(count)])


def _cases(roles: Sequence[Role]) -> _Cases:
    """Draw the same cases each time, with each number spread evenly over its log-normal prior."""
    known, levels = priors(), even_normals(_CASES)
    drawn = np.random.default_rng(0).permuted([levels] * (4 + 2 * len(roles)), axis=1)
    (overall, noise, lasting, joint), (own, mistaken) = drawn[:4], np.split(drawn[4:], 2)
    spreads = known.spreads
    sizes = np.exp(spreads.overall * overall + spreads.own * np.array([own[0] / 2, *own[1:]])).T
    size, bowl, reach = (np.array([getattr(role, name) for role in roles]) for name in ("size", "bowl", "reach"))
    is_off = (NormalDist().inv_cdf(known.mistakes.chance) > mistaken.T) & (np.arange(len(roles)) > 0)
    return _Cases(
        variances=(sizes * size) ** 2,
        slopes=(known.slope * sizes * size) ** 2,
        # A bowl whose bottom is not at the user's value is one that is, plus a slope that lasts as the bowl does.
        tilts=is_off * (2 * sizes * bowl * reach * known.mistakes.octaves) ** 2,
        bowls=sizes * bowl,
        joint=(known.joint * np.exp(spreads.overall * overall + spreads.own * joint)) ** 2,
        noise=(known.noise * np.exp(spreads.noise * noise)) ** 2,
        lasting=np.exp(spreads.lasting * lasting),
    )


def _kernel(left: _Features, right: _Features, cases: _Cases) -> Floats:
    """Return the covariances of two sets of runs, with a layer for each case."""
    squares = (left.places.T[:, :, None] - right.places.T[:, None]) ** 2
    effects = np.tensordot(cases.variances, matern(squares), 1)
    effects += cases.slopes[:, None] * left.places @ right.places.T
    effects += cases.joint[:, None, None] * matern(squares.sum(0))
    ages, columns = np.unique(right.ages, return_inverse=True)
    in_time = matern(((left.ages[:, None] - ages) / cases.lasting[:, None, None]) ** 2)[..., columns]
    lasting = cases.tilts[:, None] * left.places @ right.places.T
    kernel: Floats = np.outer(left.scales, right.scales) * (in_time * effects + lasting)
    return kernel


def matern(squares: Floats) -> Floats:
    """The correlation at some squared distances, of Matérn's family at 3/2: smooth, but it allows a wall."""
    distances = np.sqrt(3 * squares)
    correlation: Floats = (1 + distances) * np.exp(-distances)
    return correlation


def _above_the_floor(lengths: Floats, scores: Floats, depth: float) -> Floats:
    """Measure each rung from its better trials. No run is higher than one that learnt nothing."""
    above = np.full(len(scores), depth)
    for length in np.unique(lengths[np.isfinite(scores)]):
        own = (lengths == length) & np.isfinite(scores)
        above[own] = np.minimum(scores[own] - np.quantile(scores[own], 0.25, method="lower"), depth)
    return above
