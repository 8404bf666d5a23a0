"""Which trials to run next: those that teach most about the best peak of the full run, for what they cost.

Lengths climb a ladder whose last rung takes most of the budget, because a long trial says far more about the full run
than several short ones. The search stays on a rung while a trial there removes enough of the doubt to be worth the
share of the budget that it takes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from stepsize.search.model.information import farther, most_telling
from stepsize.search.model.posterior import HIGHEST, LOWEST, TrialPosterior

_SCOUT_SHARE = 1 / 80  # Of the budget.
_USEFUL_STEPS = 8
_SCOUTED, _AROUND_A_GUESS = (-13, -3), (-1, 3)  # Octaves.
_GROWTH = 4.0
_PRICE = 8.0  # The share of the doubt that a trial must remove, over the share of the budget that it takes.
_MOST_A_RUNG = 12
_LIKELY_EFFECT = {True: 5.0, False: 2.5}  # In natural logs of the odds, by whether scouts are cheap.
_WRECKING = 3.0  # The octave of a peak that few jobs bear.
# How likely the best peak must be to lie beyond all trials of a rung, for the next one to go there.
_BEYOND = {"first": 0.0, "middle": 0.4, "last": 0.15}


class Step(NamedTuple):
    """A trial to run. Without positions, it has the user's own settings."""

    steps: int
    octave: float
    positions: tuple[float, ...] = ()


@dataclass(frozen=True)
class Planner:
    """Plans the trials of one recipe and size. Lengths and costs are in its updates, like `left` of the budget.

    Attributes:
        steps: The length of the full run.
        width: How many trials can run at once.
        bounds: The lowest and the highest octave to try.
        unit: Lengths are multiples of this.
        shortest: The fewest updates of a trial.
        overhead: What a trial costs beyond its updates.
        is_timed: Whether that is known well.
        size: That of the model, as log₂ of a share of the full run's.
        share: What one of its updates costs, in those of the full run.
    """

    steps: int
    width: int = 1
    bounds: tuple[float, float] = (LOWEST, HIGHEST)
    unit: int = 1
    shortest: int = 4
    overhead: float = 0.0
    is_timed: bool = True
    size: float = 0.0
    share: float = 1.0

    def opening(self, left: float, guess: float | None, done: Sequence[Step] = ()) -> list[Step]:
        """Return the first trials that are not `done`: scouts, and one at a peak so low that it learns nothing.

        That one is shorter, so that the first two tell the time of an update from the fixed cost of a trial.
        """
        count = min(max(self.width - 1, 3 if guess is None else 2), 5)
        low, high = _SCOUTED if guess is None else (guess + offset for offset in _AROUND_A_GUESS)
        spare = 2 * max(count - 3, 0)
        octaves = self._spread(low - spare, high + spare, count)
        if done:
            steps, tried = done[0].steps, [step.octave for step in done]
            # Where starting costs so much that no longer trials could follow, the scouts take all that is left.
            after = left - 2 * (steps + self.overhead)
            if self.overhead and after < 2 * (3 * steps + self.overhead) and left > 3 * (2 * steps + self.overhead):
                return [Step(self.whole(left / 3 - self.overhead), octave) for octave in self._spread(low, high, 3)]
            wanted = [Step(steps, octave) for octave in octaves if all(abs(octave - other) > 1.5 for other in tried)]
            return wanted[: int(left // (steps + self.overhead))]
        steps = self.whole(max(min(left * _SCOUT_SHARE, self.steps / 16), min(_USEFUL_STEPS, left / 16)))
        # The untrained one comes second, since the first pays for imports.
        trials = [Step(steps, octaves.pop(count // 2)), Step(self.whole(steps / 4), self.bounds[0])]
        others = [Step(steps, octave) for octave in octaves if self.width > 2]
        return trials + others[: max(int(left / 2 // steps) - 2, 0)]

    def next_round(self, posterior: TrialPosterior, left: float) -> list[Step]:
        """Return the next trials, all of one length; none at the end."""
        trials = posterior.trials
        steps, tried = self._steps_at(posterior.anchor[0]), int(np.sum(trials.rung == trials.rung.max()))
        longer = self.ladder(steps, left)
        room = min(int(left // (steps + self.overhead)), self._most_a_rung - tried)
        if control := self._control(posterior, left if longer else left - room * (steps + self.overhead)):
            return control
        if room > 0:
            stage = "first" if tried >= len(trials.rung) - 2 else "middle" if longer else "last"
            beyond = farther(posterior, _BEYOND[stage], self.bounds)
            count = min(max(self.width, 2 if beyond is None and (longer or room > 4) else 1), room)
            price = _PRICE * (steps + self.overhead) / left if longer else 0
            options = most_telling(posterior, posterior.anchor[0], count, self.bounds, beyond, self.size)
            if worthwhile := [Step(steps, octave) for octave, worth in options if worth >= price or octave == beyond]:
                return worthwhile
        if not longer:
            return []
        count = min(max(self.width, 2), self._count(is_last=len(longer) == 1), int(left // (longer[0] + self.overhead)))
        if not self.is_timed and self.width == 1:
            count = 1  # A longer trial shows the fixed cost better, and so what else can be paid for.
        elif posterior.odds_of_an_effect < 0:  # Nothing is learnt yet, so the scores say nothing of where to look.
            guess, most = posterior.job.guess, max(int(left // (longer[0] + self.overhead)), 1)
            low, high = _SCOUTED if guess is None else (min(guess, _SCOUTED[0]), max(guess + 3, _SCOUTED[1] - 2))
            count = min(max(self.width, round((high - low) / 5) + 1), most)
            return [Step(longer[0], octave) for octave in self._spread(low, high, count)]
        options = most_telling(posterior, math.log2(longer[0] / self.steps), count, self.bounds, size=self.size)
        return [Step(longer[0], octave) for octave, _ in options]

    def outline(self, left: float, guess: float | None) -> list[tuple[int, int]]:
        """Return the number of trials at each length, and the length, if nothing surprises the search."""
        first = self.opening(left, guess)
        lengths = [step.steps for step in first + self.opening(left, guess, first)]
        lengths += [max(lengths)] * (left >= sum(lengths) + 6 * max(lengths))  # The scouts seldom suffice as they are.
        while longer := self.ladder(max(lengths), left - sum(lengths)):
            lengths += [longer[0]] * min(self._count(is_last=len(longer) == 1), int(left - sum(lengths)) // longer[0])
        longest = max(lengths)
        lengths += [longest] * min(int(left - sum(lengths)) // longest, self._most_a_rung - lengths.count(longest))
        return [(lengths.count(steps), steps) for steps in sorted(set(lengths))]

    def ladder(self, steps: int, left: float) -> list[int]:
        """Return the lengths after `steps` that can be paid for."""
        middle, last = self._count(is_last=False), self._count(is_last=True)
        least = min(max(1.4 * steps, steps + self.unit), self.steps)
        # Until a longer trial has been timed, the fixed cost may be up to twice what it seems.
        overhead = self.overhead + (0 if self.is_timed else min(self.overhead, left / 12))
        if left < last * (least + overhead):  # Two longer trials still beat more of the same.
            last = 2
        for rungs in range(1, 64):
            for_updates = left - overhead * (last + middle * (rungs - 1))
            longest = min(for_updates / (last + middle * sum(_GROWTH**-i for i in range(1, rungs))), self.steps)
            # A rung whose trials would mostly cost their overhead is not worth having.
            if longest / _GROWTH**rungs <= max(1.6 * steps, self.overhead):
                break
        if steps >= self.steps or longest < least:
            return []
        return sorted({self.whole(longest * (steps / longest) ** (i / rungs)) for i in range(rungs)} - {steps})

    def _spread(self, low: float, high: float, count: int) -> list[float]:
        """Return evenly spaced octaves, moved within the bounds."""
        high = min(max(high, self.bounds[0] + 4), self.bounds[1])
        octaves: list[float] = np.linspace(max(min(low, high - 4), self.bounds[0]), high, count).tolist()
        return octaves

    def _control(self, posterior: TrialPosterior, spare: float) -> list[Step]:
        """While the peak may have no effect, ask for the scouts that test it best: no peak, too much, and a repeat."""
        trials, (lowest, highest) = posterior.trials, self.bounds
        is_cheap = self.overhead < _SCOUT_SHARE * self.steps
        if len(trials.rung) < 6 or posterior.odds_of_an_effect > _LIKELY_EFFECT[is_cheap]:
            return []
        rung = np.bincount(trials.rung[:5]).argmax()
        tried, best = trials.octaves[trials.rung == rung], trials.octaves[trials.leaders[rung]]
        wanted = [lowest] * bool(tried.min() > lowest + 1) + [min(_WRECKING, highest)] * bool(
            tried.max() < min(_WRECKING, highest) - 1
        )
        wanted += [max(best - 0.1, lowest)] * bool(np.diff(np.sort(tried)).min(initial=1) > 0.2)
        steps = self._steps_at(trials.rung_lengths[rung])
        return [
            Step(steps, float(octave))
            for octave in wanted[: min(int(spare // (steps + self.overhead)), 3 if is_cheap else 1)]
        ]

    @property
    def _most_a_rung(self) -> int:
        return max(_MOST_A_RUNG, 4 * self.width)

    def _count(self, *, is_last: bool) -> int:
        """Three trials bracket the best peak, but would idle one of two workers."""
        return (4 if self.width == 2 else 3) if is_last else min(max(self.width, 2), 4)

    def _steps_at(self, length: float) -> int:
        return round(self.steps * 2 ** float(length))

    def whole(self, steps: float) -> int:
        """Return the longest length that a trial may have within so many updates."""
        return self.steps if steps >= self.steps else max(int(steps + 1e-6) // self.unit * self.unit, self.shortest)
