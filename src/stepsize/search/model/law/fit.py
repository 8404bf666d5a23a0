"""The posterior of the law, by Laplace's method around the mode that Fisher scoring finds.

A run that does not break down scores floor + log(1 + h), with an error from Student's t that grows with its height.
Here h is a bowl around the best peak, of the form that `valley` describes, plus one around each setting's best value.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, special

from stepsize.search.model.law.prior import priors
from stepsize.search.model.law.terms import OCTAVE, SETTINGS, Design
from stepsize.search.model.likelihood import student
from stepsize.search.model.observations import Floats, Ints
from stepsize.search.model.valley import exponential

type Predictors = dict[str, Floats]
_MOST_FITTED = 2000  # Runs. More would only be weighed down again.
_MOST_STEPS, _ENOUGH = 60, 0.01
_NUDGE = 1e-6
_SETTINGS_WALLS = 0.3
_PLAIN = 4.0  # Standard deviations.
_WRECK = 0.3  # The usual height of a wrecked run that still has a score.


class Outcomes(NamedTuple):
    """What the law expects of runs: the height above the floor, log₂ of its error, and the log-odds of a breakdown."""

    height: Floats
    log_error: Floats
    breaking: Floats

    @property
    def broken(self) -> Floats:
        """The chance of a breakdown."""
        chance: Floats = priors().stray + (1 - 2 * priors().stray) * special.expit(self.breaking)
        return chance


def outcomes(law: Predictors, offsets: Floats) -> Outcomes:
    """Return the outcomes of runs, given a row for each of their variables as its distance from the centre."""
    distance = offsets[OCTAVE] - law["place"]
    total = _bowl(distance, law["bowl"], law["left"], law["right"])
    for column in range(SETTINGS, len(offsets)):
        walls, lean = math.log2(_SETTINGS_WALLS), 2 * law[f"lean {column}"]
        total += _bowl(
            offsets[column] - law[f"bottom {column}"], law[f"curvature {column}"], walls - lean, walls + lean
        )
    height = np.log1p(total)
    error = np.hypot(np.exp2(law["noise"]), np.exp2(law["misfit"]) * height)
    return Outcomes(height, np.log2(error), (distance - law["margin"]) / priors().edge)


def _bowl(distance: Floats, curvature: Floats, left: Floats, right: Floats) -> Floats:
    """About 2^curvature · distance² near the bottom."""
    left, right = np.exp2(left.clip(-5, 2)), np.exp2(right.clip(-5, 2))
    rise = exponential(-distance, left) + exponential(distance, right)
    height: Floats = np.exp2(np.minimum(curvature, 4)) * np.abs(rise) / ((left + right) * math.log(2) ** 2 / 2)
    return height


class Law:
    """What some finished runs show.

    Args:
        roles: The kind of each setting.
        points: A row for each run.
        scores: On a log scale, with lower ones better; NaN for a run that diverged. At least one is finite.

    Attributes:
        groups: Each run's group, among those of one size and length.
        leaders: The best run of each group.
        mode: The likeliest weights.
        root: Times its transpose, their covariance.
    """

    def __init__(self, roles: Sequence[str], points: Floats, scores: Floats) -> None:
        self.points = points
        self.groups: Ints = np.unique(points[:, :OCTAVE].round(1), axis=0, return_inverse=True)[1].ravel()
        order = np.lexsort((np.nan_to_num(scores, nan=np.inf), self.groups))
        leaders = order[np.searchsorted(self.groups[order], np.arange(self.groups.max() + 1))]
        self.leaders: Ints = leaders[np.isfinite(scores[leaders])]
        self.design = Design(roles, points, points[self.leaders].mean(0))

        kept = np.random.default_rng(0).permutation(np.lexsort((scores, *points.T)))[:_MOST_FITTED]
        counts = np.minimum(priors().most_a_group / np.bincount(self.groups[kept])[self.groups[kept]], 1)
        self._counts = counts * min(priors().most_runs / counts.sum(), 1)
        self._scores, self._offsets = scores[kept] - scores[self.leaders].mean(), (points[kept] - self.design.centre).T
        self._means, self._changes = self.design.at(points[kept])
        self.mode, information, log_posterior = self._climb(self._start(np.isin(kept, self.leaders)))
        self.root: Floats = linalg.solve_triangular(linalg.cholesky(information), np.eye(len(self.mode)))
        self.log_evidence = log_posterior + float(np.log(self.root.diagonal()).sum())

    def predictors(self, points: Floats, weights: Floats) -> Predictors:
        """Return the predictors at some points (rows), for draws of the weights (columns)."""
        means, changes = self.design.at(points)
        return dict(zip(self.design.predictors, means[..., None] + self.design.add_up(changes, weights), strict=True))

    def places(self, points: Floats) -> Floats:
        """Return the likeliest best peak at some points, as its distance from the centre."""
        return self.predictors(points, self.mode[:, None])["place"][:, 0]

    @property
    def shows_an_effect(self) -> bool:
        """Whether some runs diverged, or the peak moves the scores of the rest by several times their noise."""
        law = {name: own[:, 0] for name, own in self.predictors(self.points, self.mode[:, None]).items()}
        distances = self.points[:, OCTAVE] - self.design.centre[OCTAVE] - law["place"]
        rise = np.ptp(np.log1p(_bowl(distances, law["bowl"], law["left"], law["right"])))
        return not np.minimum(rise, np.ptp(self._scores)) < _PLAIN * np.exp2(law["noise"].mean())

    def _start(self, leading: NDArray[np.bool_]) -> Floats:
        """Lay the floor through the best runs, and begin with so much noise that no run is an outlier."""
        weights, owned = np.zeros(len(self.design.owners)), self.design.owners == self.design.predictors.index("floor")
        counts = np.isfinite(self._scores) * (leading + 1e-3) / 0.02**2
        changes, misses = self._changes[:, owned], np.nan_to_num(self._scores - self._means[0])
        weights[owned] = np.linalg.solve(
            changes.T * counts @ changes + np.eye(owned.sum()), changes.T * counts @ misses
        )
        weights[self.design.owners == self.design.predictors.index("noise")] = 2
        return weights

    def _climb(self, weights: Floats) -> tuple[Floats, Floats, float]:
        """Return the mode, the information there, and the log posterior."""
        height = self._log_posterior(weights)
        for _ in range(_MOST_STEPS):
            gradient, information = self._slope(weights)
            step = linalg.solve(information, gradient, assume_a="pos")
            tries = (weights + step / max(np.abs(step).max() / 2, 1) / 2**halvings for halvings in range(10))
            better = next((each for each in tries if self._log_posterior(each) > height), weights)
            before, weights, height = height, better, self._log_posterior(better)
            if height - before < _ENOUGH:
                break
        return weights, information, height

    def _log_posterior(self, weights: Floats) -> float:
        predictors = self._means + self.design.add_up(self._changes, weights)
        return float(self._counts @ self._weigh(predictors)[0][0] - weights @ weights / 2)

    def _weigh(self, predictors: Floats) -> tuple[Floats, Floats]:
        """Return rows of each run's log-likelihood, mean, log error and odds; and the information in the last three."""
        law = dict(zip(self.design.predictors, predictors, strict=True))
        expected, diverged = outcomes(law, self._offsets), np.isnan(self._scores)
        above, broken = np.nan_to_num(self._scores - law["floor"]), expected.broken
        squares, variances = (above - expected.height) ** 2, np.exp2(2 * expected.log_error)
        sound = np.where(diverged, 0, (1 - broken) * student(squares, variances))
        wreck = np.maximum(above, 0)
        wrecked = broken * np.where(diverged, 1, 2 * _WRECK * wreck / (_WRECK + wreck) ** 3 + 1e-9) / 2
        trust = sound / (sound + wrecked) * np.minimum(4 / (3 + squares / variances), 1)
        odds = special.expit(expected.breaking)
        values = [np.log(sound + wrecked), law["floor"] + expected.height, expected.log_error, expected.breaking]
        return np.array(values), np.array([trust / variances * 2 / 3, trust * math.log(2) ** 2, odds * (1 - odds)])

    def _slope(self, weights: Floats) -> tuple[Floats, Floats]:
        """Return the gradient of the log posterior, and Fisher's information."""
        predictors = self._means + self.design.add_up(self._changes, weights)
        values, information = self._weigh(predictors)
        nudges = _NUDGE * np.eye(len(predictors))[..., None]
        slopes = np.array([self._weigh(predictors + nudge)[0] - values for nudge in nudges]) / _NUDGE
        by_weight = slopes.transpose(1, 2, 0)[..., self.design.owners] * self._changes
        rows = (by_weight[1:] * np.sqrt(self._counts * information)[..., None]).reshape(-1, len(weights))
        return self._counts @ by_weight[0] - weights, rows.T @ rows + np.eye(len(weights))
