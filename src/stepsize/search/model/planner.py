"""Which trials to run next: a pure function of the trials so far and the updates left.

A first, very short length scouts the whole range of peaks. Each later length is about five times
longer and brackets the expected best peak with a few trials. The last takes most of the budget,
because a long trial says far more about the full run than several short ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from stepsize.search.model.drift import Belief, blurred, infer
from stepsize.search.model.points import Point, by_length
from stepsize.search.model.valley import OCTAVES

LEAST_UPDATES = 60
"""The fewest that can scout the range and still try a longer run."""
LOWEST, HIGHEST = -35.0, 10.0
_STRIDE = 3
_SCOUTED = np.arange(-23.0, 5, _STRIDE)  # 1e-7 to 16.
_SCOUT_SHARE = 1 / 96  # Of the budget, for each scouting trial.
_SHORTEST = 4
_GROWTH = 5.0
_MOST_A_LENGTH = 10
_UNSURE = 3.0  # Octaves. A wider belief gets more trials before the length grows.


@dataclass(frozen=True)
class Planner:
    """Plans the search for one shape. Peaks are in octaves: log₂(peak).

    Attributes:
        steps: The length of the full run.
        width: How many trials can run at once.
        start: The user's guess of the best peak.
        lowest: The lowest peak at which the shape is valid.
    """

    steps: int
    width: int = 1
    start: float | None = None
    lowest: float = LOWEST

    @property
    def _counts(self) -> tuple[int, int]:
        """Trials at a middle length and at the last. Three bracket the best, but would idle one of two workers."""
        return (2, 4) if self.width == 2 else (min(max(self.width, 3), 4), 3)

    def next_round(self, points: Sequence[Point], left: int) -> tuple[int, list[float]]:
        """Return a length and the peaks to try at it; no peaks when the search is over."""
        if not points:
            steps = min(max(min(int(left * _SCOUT_SHARE), self.steps // 16), _SHORTEST), self.steps)
            return steps, self._first_peaks()[: left // steps]
        lengths = by_length(points)
        steps, trials = max(lengths.items())
        scouting = len(lengths) == 1
        if scouting and (farther := self._scout_farther(trials)[: left // steps]):
            return steps, farther
        if all(math.isinf(point.score) for point in points):
            return steps, []
        if left >= steps and all(math.isinf(trial.score) for trial in trials):  # The edge has moved down with length.
            return steps, [octave for octave in [trials[0].octave - _STRIDE] if octave >= self.lowest]
        belief, longer = infer(points, self.start), self._longer_lengths(steps, left)
        if not longer:
            wanted = _MOST_A_LENGTH + scouting * len(_SCOUTED)
        elif scouting:
            wanted = 0
        else:
            unsure = belief.quantile(0.9) - belief.quantile(0.1) > _UNSURE and left >= 10 * steps
            too_short = len(trials) >= 5 and min(t.score for t in trials) >= lengths[min(lengths)][0].score
            wanted = min(len(trials) + 2, _MOST_A_LENGTH) if unsure and not too_short else self._counts[0]
        if longer and len(trials) >= wanted:
            steps, trials, wanted = longer[0], [], self._counts[len(longer) == 1]
        count = min(wanted - len(trials), max(self.width, 1 if trials else 2), left // steps)
        return steps, self._place(belief.at(steps), [trial.octave for trial in trials], count)

    def outline(self, left: int) -> list[tuple[int, int]]:
        """Return the lengths, and the number of trials at each, if nothing surprises the search."""
        steps, first = self.next_round([], left)
        rows = [(steps, len(first) if self.start is not None else len(_SCOUTED))]
        left -= steps * rows[0][1]
        while longer := self._longer_lengths(steps, left):
            steps = longer[0]
            rows.append((steps, self._counts[0] if longer[1:] else min(left // steps, _MOST_A_LENGTH)))
            left -= steps * rows[-1][1]
        return rows

    def _longer_lengths(self, steps: int, left: int) -> list[int]:
        """Return the lengths after `steps` that `left` updates pay for."""
        middle, last = self._counts
        if left < 1.4 * steps * last:  # A budget that was raised: two longer trials beat more of the same.
            last = 2
        for count in range(1, 64):
            longest = min(left // (last + middle * sum(_GROWTH**-i for i in range(1, count))), self.steps)
            if longest <= 1.6 * steps * _GROWTH**count:
                break
        if steps >= self.steps or longest < min(1.4 * steps, self.steps):
            return []
        return [int(longest * (steps / longest) ** (i / count)) for i in reversed(range(count))]

    def _first_peaks(self) -> list[float]:
        if self.start is not None:
            octaves = self.start + _STRIDE * np.arange(-2.5, 3)
        else:  # The highest rates wait for a second round, unless workers would sit idle.
            octaves = _SCOUTED if self.width >= len(_SCOUTED) else _SCOUTED[:-2]
        return sorted({max(octave, self.lowest) for octave in octaves.tolist()})

    def _scout_farther(self, trials: Sequence[Point]) -> list[float]:
        """Go on past an end of the range while the best lies there, or while no clear valley has shown."""
        scores = [trial.score for trial in trials]
        best, first, last = scores.index(min(scores)), trials[0].octave, trials[-1].octave
        falls, rises = scores[: best + 1], scores[best:]
        clear = best > 1 and falls == sorted(falls, reverse=True) and rises == sorted(rises)
        unique = scores.count(scores[best]) == 1
        past_the_top = math.isinf(scores[-1]) or (clear and scores[-1] > scores[0])
        if (unique and best == len(scores) - 1) or (not past_the_top and last < _SCOUTED[-1] - 1):
            octaves = [last + _STRIDE, last + 2 * _STRIDE]
        elif (unique and best == 0) or math.isinf(scores[best]) or (not clear and first > _SCOUTED[0]):
            octaves = [first - 2 * _STRIDE, first - _STRIDE]
        else:
            octaves = []
        return [octave for octave in octaves if self.lowest <= octave <= HIGHEST]

    def _place(self, belief: Belief, tried: Sequence[float], count: int) -> list[float]:
        """Choose peaks near the likely best that keep their distance from each other and from `tried`."""
        apart = max(1.0, (belief.quantile(0.84) - belief.quantile(0.16)) / 2)
        wanted = blurred(belief.peaks, 0.9) * ((self.lowest <= OCTAVES) & (OCTAVES <= HIGHEST))
        chosen: list[float] = []
        if not tried and count > 0:  # Straddle the expected best, so that the first two show which way to go.
            centre = float(np.clip(belief.quantile(0.5), self.lowest + 1.2 * apart, HIGHEST - 1.2 * apart))
            offsets = (-1.1, 0, 1.1) if count == 3 else (-0.6, 0.6)
            chosen = [round(4 * (centre + offset * apart)) / 4 for offset in offsets][:count]
        while len(chosen) < count:
            distance = np.abs(OCTAVES[:, None] - [*tried, *chosen]).min(axis=1)
            chosen.append(float(OCTAVES[np.argmax(wanted * -np.expm1(-((distance / apart) ** 4)))]))
        return sorted(chosen)
