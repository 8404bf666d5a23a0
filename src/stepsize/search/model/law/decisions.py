"""What the law advises for a run of any size and length, and which run would teach it most."""

from collections.abc import Mapping

import numpy as np

from stepsize.search.model.law.fit import Law, Predictors, outcomes
from stepsize.search.model.law.prior import priors
from stepsize.search.model.law.terms import LENGTH, OCTAVE, SETTINGS, SIZE
from stepsize.search.model.observations import Floats

_DRAWS = 512
_CHOICES = np.linspace(-2, 2, 41)  # Octaves around the present choice.
_SWEEPS = 3
_SAFETY = 0.5  # Octaves below the edge.
_STRAYING = (-2.0, -1.25, 1.0, 1.75)
_COSTLIER = 1.0  # Doublings beyond the costliest run so far.
_MOST_GROUPS = 12


class Adviser:
    """Draws from a law, and the choices that follow.

    Args:
        law: The law.
        held: The position of each setting that is not to be chosen, by its column.
        bounds: The lowest and the highest position that may be advised for the others.
    """

    def __init__(self, law: Law, held: Mapping[int, float], bounds: Mapping[int, tuple[float, float]]) -> None:
        self._law, self._held, self._bounds = law, held, bounds
        self._centre = law.design.centre
        self._free = [column for column in range(SETTINGS, len(self._centre)) if column not in held]
        half = np.random.default_rng(0).standard_normal((len(law.mode) + len(self._centre), _DRAWS // 2))
        normal, self._luck = np.split(np.hstack([half, -half]), [len(law.mode)])
        self._weights = law.mode[:, None] + law.root @ normal

    def best(self, size: float, length: float) -> Floats:
        """Return draws (columns) of the best point: each has the best peak for its own best settings."""
        point = self.likeliest(size, length)
        best, law = np.repeat(point[:, None], _DRAWS, axis=1), self._predictors(point[None])
        best[OCTAVE] = self.best_octaves(point)
        for column in self._free:
            best[column] = (self._centre[column] + law[f"bottom {column}"][0]).clip(*self._bounds[column])
            moved = point + np.eye(len(point))[column]
            best[OCTAVE] += (self._predictors(moved[None])["place"] - law["place"])[0] * (best[column] - point[column])
        return best

    def best_octaves(self, point: Floats) -> Floats:
        """Return draws of the best peak at a point's size, length and settings."""
        law = self._predictors(point[None])
        octaves: Floats = self._centre[OCTAVE] + (law["place"] + np.minimum(law["margin"] - _SAFETY, 0))[0]
        return octaves

    def choose(self, size: float, length: float) -> Floats:
        """Return the point with the least expected height."""
        point = self.likeliest(size, length)
        for column in [OCTAVE, *self._free] * _SWEEPS + [OCTAVE]:
            points = point + np.outer(_CHOICES, np.eye(len(point))[column])
            if column != OCTAVE:  # The peak follows the setting.
                points[:, column] = points[:, column].clip(*self._bounds[column])
                places = self._predictors(np.vstack([points, point]))["place"].mean(1)
                points[:, OCTAVE] += places[:-1] - places[-1]
            expected = outcomes(self._predictors(points), (points - self._centre).T[..., None])
            # A far tail of the draws must not decide alone.
            heights = np.minimum(expected.height, priors().breakdown)
            point = points[(heights + expected.broken * (priors().breakdown - heights)).mean(1).argmin()]
        return point

    def most_telling(self, size: float, length: float) -> Floats:
        """Return the run that would remove most of the doubt about a best peak.

        It costs at most twice what the costliest run did, and is judged as if the floor under it were known.
        """
        points = []
        for place in self._places_to_try(size, length):
            likeliest = self.likeliest(*place)
            axes = np.eye(len(likeliest))[[OCTAVE, *self._free]]
            points += [likeliest + offset * axis for axis in axes for offset in _STRAYING]
        rows, best = np.array(points), self.best(size, length)[OCTAVE]
        expected = outcomes(self._law.predictors(rows, self._weights), (rows - self._centre).T[..., None])
        heights = expected.height.clip(*np.quantile(expected.height, [0.02, 0.98], axis=1, keepdims=True))
        with_best = (heights - heights.mean(1, keepdims=True)) @ (best - best.mean()) / _DRAWS
        variances = heights.var(1) + 2 * np.exp2(2 * np.median(expected.log_error, axis=1))
        point: Floats = rows[np.argmax((1 - expected.broken.mean(1)) * with_best**2 / variances)]
        return point

    def _places_to_try(self, size: float, length: float) -> Floats:
        """The costliest sizes and lengths that have runs, and steps from there toward the one asked for."""
        tried = self._law.points[self._law.leaders, :OCTAVE]
        tried = tried[np.argsort(-tried.sum(1))[:_MOST_GROUPS]]
        way = np.clip((size, length) - tried[0], -_COSTLIER, _COSTLIER)
        longer, larger = way * np.eye(2)[LENGTH], way * np.eye(2)[SIZE]
        return np.unique([*tried, *(tried[0] + step for step in (longer, larger, -2 * longer, -2 * larger))], axis=0)

    def likeliest(self, size: float, length: float) -> Floats:
        """Return the point that is best at the law's mode."""
        point = np.array([size, length, *self._centre[OCTAVE:]])
        law = self._law.predictors(point[None], self._law.mode[:, None])
        for column in range(SETTINGS, len(point)):
            bottom = point[column] + law[f"bottom {column}"].item()
            point[column] = self._held[column] if column in self._held else np.clip(bottom, *self._bounds[column])
        point[OCTAVE] += self._law.places(point[None]).item()
        return point

    def _predictors(self, points: Floats) -> Predictors:
        """Return draws at points of one size and length, with all that the runs cannot show there."""
        law = self._law.predictors(points, self._weights)
        for column, name in [(OCTAVE, "place"), *((column, f"bottom {column}") for column in self._free)]:
            law[name] = law[name] + self._law.design.unseen(name, points[0]) ** 0.5 * self._luck[column]
        return law
