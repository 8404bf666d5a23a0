"""From runs to the terms of each predictor."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stepsize.search.model.law.prior import Terms, priors
from stepsize.search.model.observations import Floats
from stepsize.search.model.surface.process import matern

_LANDMARKS = 24
SIZE, LENGTH, OCTAVE, SETTINGS = 0, 1, 2, 3
"""The columns of a *point*, each log₂ of something. The length is in samples, and the settings follow the octave."""


class Term(NamedTuple):
    """Some columns of the design, the predictor that they add to, and the prior of their weights."""

    predictor: str
    variables: tuple[int, ...] | None
    """The columns of a point whose product it is; None for the wiggle."""
    mean: float
    spread: float


class Design:
    """A linear map from standard normal weights to the predictors of any points.

    Args:
        roles: The kind of each setting.
        points: The runs.
        centre: The point from which variables are measured, and near which the best run is expected.
    """

    def __init__(self, roles: Sequence[str], points: Floats, centre: Floats) -> None:
        self.centre, self._landmarks = centre, _spread_out(np.unique(points[:, :OCTAVE], axis=0))
        values, vectors = np.linalg.eigh(self._alike(self._landmarks))
        self._whitening = vectors[:, values > 1e-6] / np.sqrt(values[values > 1e-6])
        self._terms = [term for name, terms in priors().valley.items() for term in _terms(name, terms)]
        for column, role in enumerate(roles, SETTINGS):
            own = priors().roles.get(role, priors().roles["other"])
            for name in dict.fromkeys([*priors().setting, *own]):
                terms = priors().setting.get(name, {}) | own.get(name, {})
                self._terms += _terms(f"{name} {column}" if name in priors().setting else name, terms, column)
        widths = [self._whitening.shape[1] if term.variables is None else 1 for term in self._terms]
        self.predictors = list(dict.fromkeys(term.predictor for term in self._terms))
        self.owners = np.repeat([self.predictors.index(term.predictor) for term in self._terms], widths)
        """The predictor that each weight belongs to."""
        self._means, self._spreads = np.repeat([term[2:] for term in self._terms], widths, axis=0).T

    def at(self, points: Floats) -> tuple[Floats, Floats]:
        """Return each predictor's prior mean at each point, and its change with each weight of its own."""
        variables, wiggles = points - self.centre, self._alike(points) @ self._whitening
        columns = [wiggles if t.variables is None else variables[:, t.variables].prod(1)[:, None] for t in self._terms]
        features = np.hstack(columns)
        return self.add_up(features * self._means, np.ones(len(self.owners))), features * self._spreads

    def add_up(self, changes: Floats, weights: Floats) -> Floats:
        """Return what weights add to each predictor at each point. Draws of them, as columns, give a last axis."""
        owned = (self.owners == index for index in range(len(self.predictors)))
        return np.array([changes[:, own] @ weights[own] for own in owned])

    def unseen(self, predictor: str, point: Floats) -> float:
        """Return the variance of a predictor that no weight accounts for. It grows with the distance from the runs."""
        wiggle = sum(term.spread**2 for term in self._terms if term.predictor == predictor and term.variables is None)
        unknown = 1 - np.sum((self._alike(point[None]) @ self._whitening) ** 2)
        distance = np.linalg.norm(self._landmarks - point[:OCTAVE], axis=1).min()
        return float(wiggle * max(unknown, 0) + priors().doubt ** 2 + (priors().turning * distance) ** 2)

    def _alike(self, points: Floats) -> Floats:
        return matern(((points[:, None, :OCTAVE] - self._landmarks) ** 2).sum(2) / priors().reach ** 2)


def _terms(predictor: str, terms: Terms, own: int = 0) -> list[Term]:
    columns = {"size": SIZE, "length": LENGTH, "own": own}
    return [
        Term(predictor, None if name == "wiggle" else tuple(columns[x] for x in name.split() if x != "1"), *belief)
        for name, belief in terms.items()
    ]


def _spread_out(places: Floats) -> Floats:
    """Choose landmarks, from the largest on, each as far as can be from those before it."""
    chosen, distances = [len(places) - 1], np.full(len(places), np.inf)
    while len(chosen) < min(_LANDMARKS, len(places)):
        distances = np.minimum(distances, np.linalg.norm(places - places[chosen[-1]], axis=1))
        chosen.append(int(distances.argmax()))
    return places[chosen]
