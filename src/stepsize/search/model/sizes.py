"""Which size and length to try next, once a search on the smallest model has found the valley.

A few trials on a rung show where its best peak lies, to within some error. The rungs worth paying for are those which,
seen together, leave the least doubt about the full run's. So the ladder goes to a large model briefly where the size
is in doubt, and to a smaller one for long where the length is.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stepsize.search.model.information import farther, most_telling
from stepsize.search.model.observations import Floats, Job
from stepsize.search.model.planner import Planner, Step
from stepsize.search.model.posterior import Posterior, TrialPosterior
from stepsize.search.model.prior import Parameters, priors

SCOUTING_SHARES = (0.2, 0.6)
"""Of the budget, for the smallest model: at first, and while it shows no valley."""
MOST_SCOUTING = 2.5
"""The same in its own full runs."""
_A_RUNG, _MOST_A_RUNG = 3, 5  # Trials.
_ERROR, _ERROR_A_HALVING = 0.3, 0.1  # Octaves; and more for each halving of the length.
_FEWEST_UPDATES = 8
_HALVINGS = np.arange(0, 10, 0.5).tolist()
_LEAST_SHARE = 0.1  # Of the budget, for a rung that is short of the full length.
_LEAST_WORTH = 0.02  # Of the variance.
_BEYOND = 0.2
_DRAWS = 384


class Rung(NamedTuple):
    """A size, by its planner, and a length in updates."""

    planner: Planner
    steps: int

    @property
    def length(self) -> float:
        """log₂ of its share of the full length."""
        return math.log2(self.steps / self.planner.steps)

    @property
    def cost(self) -> float:
        """That of one trial, in updates of the full run."""
        return (self.steps + self.planner.overhead) * self.planner.share

    @property
    def trials(self) -> int:
        """How many it gets, unless the best of them lies at an end."""
        return min(max(self.planner.width, _A_RUNG), _MOST_A_RUNG - 1)


def next_round(
    planners: Sequence[Planner], posterior: TrialPosterior, latest: Rung | None, spent: float, left: float
) -> tuple[Planner, list[Step]]:
    """Return the next trials, all of one size and length, given the last one's rung and what all have cost."""
    trials = posterior.trials
    if latest and (rung := trials.rung_at(latest.length, latest.planner.size)) is not None:
        tried = int(np.sum(trials.rung == rung))
        beyond = farther(posterior, _BEYOND, latest.planner.bounds, rung)
        count = max(latest.trials - tried, beyond is not None and tried < _MOST_A_RUNG)
        if count := min(count, latest.planner.width, int(left / latest.cost + 1e-6)):
            return _round(latest, posterior, count, beyond)
    plans = _pairs(planners, left, _LEAST_SHARE * (left + spent))
    plans = [plan for plan in plans if all(trials.rung_at(each.length, each.planner.size) is None for each in plan)]
    if not (plan := _best(plans, posterior)):
        return planners[0], []
    return _round(plan[0], posterior, min(max(plan[0].planner.width, 2), plan[0].trials))


def most_telling_run(
    planners: Sequence[Planner], posterior: TrialPosterior, cost: float
) -> tuple[Planner, Step] | None:
    """Return the one trial of at most this cost that would teach most."""
    plans = [[rung] for planner in planners if (rung := _longest(planner, _A_RUNG * cost))]
    if not (plan := _best(plans, posterior)):
        return None
    planner, steps = _round(plan[0], posterior, 1)
    return planner, steps[0]


def outline(planners: Sequence[Planner], scouted: Rung, left: float) -> list[Rung]:
    """Return the rungs that would follow a usual valley on the smallest model."""

    def placed(draws: Parameters) -> Floats:
        return -(((draws["place"] - priors().valley["place"].mean) / _ERROR) ** 2) / 2

    size = scouted.planner.size
    posterior = Posterior(Job(scouted.planner.steps, passes=1), placed, _DRAWS, (scouted.length, size), sizes=[size])
    return _best([plan for plan in _pairs(planners, left, _LEAST_SHARE * left) if scouted not in plan], posterior)


def _round(rung: Rung, posterior: TrialPosterior, count: int, first: float | None = None) -> tuple[Planner, list[Step]]:
    chosen = most_telling(posterior, rung.length, count, rung.planner.bounds, first, rung.planner.size)
    return rung.planner, [Step(rung.steps, octave) for octave, _ in chosen]


def _pairs(planners: Sequence[Planner], left: float, least: float) -> list[list[Rung]]:
    """Return ways to spend what is left on one rung, or on a cheaper and a costlier one. Each takes some `least`."""
    firsts = {Rung(planner, planner.whole(planner.steps / 2**n)) for planner in planners for n in _HALVINGS}
    plans = [[last] for planner in planners if (last := _longest(planner, left))]
    for first in sorted(firsts, key=lambda rung: (rung.cost, rung.planner.size)):
        lasts = (_longest(planner, left - first.trials * first.cost) for planner in planners)
        plans += [[first, last] for last in lasts if last and last != first and last.cost >= first.cost]
    return [plan for plan in plans if all(each.trials * each.cost >= least or not each.length for each in plan)]


def _best(plans: Sequence[list[Rung]], posterior: Posterior) -> list[Rung]:
    """Return the plan whose rungs would remove most of the doubt about the full run, if any would."""
    if not plans:
        return []
    rungs = list(dict.fromkeys(rung for plan in plans for rung in plan))
    covariance, rows = _covariance(rungs, posterior), {rung: row for row, rung in enumerate(rungs)}

    def worth(plan: list[Rung]) -> float:
        own = [rows[rung] for rung in plan]
        with_full = covariance[own, -1]
        return float(with_full @ np.linalg.solve(covariance[np.ix_(own, own)], with_full) / covariance[-1, -1])

    return best if worth(best := max(plans, key=worth)) > _LEAST_WORTH else []


def _longest(planner: Planner, left: float) -> Rung | None:
    """Return the longest rung of a size whose trials can all be paid for."""
    trials = Rung(planner, planner.steps).trials
    steps = left / trials / planner.share - planner.overhead
    return (
        Rung(planner, planner.whole(steps))
        if steps >= max(planner.shortest, min(_FEWEST_UPDATES, planner.steps))
        else None
    )


def _covariance(rungs: Sequence[Rung], posterior: Posterior) -> Floats:
    """Return the covariances of the best peaks that some rungs would show, and last of the full run's true one."""
    lengths, sizes = np.array([*((rung.length, rung.planner.size) for rung in rungs), (0, 0)]).T
    places = np.concatenate([posterior.expected(*each).place for each in zip(lengths, sizes, strict=True)])
    places = places.clip(*np.quantile(places, [0.02, 0.98], axis=1, keepdims=True))
    asleep = np.array([posterior.asleep_at(length) for length in lengths])
    errors = (_ERROR - _ERROR_A_HALVING * lengths) / (1 - asleep + 1e-3)
    covariance: Floats = np.cov(places) + posterior.wandering(lengths, sizes) + np.diag([*errors[:-1] ** 2, 0])
    return covariance
