"""Which trials to run for the other settings, once the peak's own search has found the valley.

Short trials find the way, and trials as long as the search's longest show whether it holds.
"""

from typing import NamedTuple

from stepsize.search.model.planner import Planner, Step
from stepsize.search.model.surface.decisions import most_telling
from stepsize.search.model.surface.process import Surface

_SHORTER = 2.5
_LONG_SHARE = 0.65  # Of the settings' budget.
_NEAR = 1.5
_FOR_THE_PEAK = 1.5  # Full runs, as when it is tuned alone.
_MOST_FOR_THE_PEAK = 4.5  # With these its trials reach the full length.


def for_the_peak(total: float, run: float) -> float:
    """Return the part of a budget that goes to the peak alone, given the cost of a full run."""
    return max(min(_FOR_THE_PEAK * run, total / 2), min(total / 4, _MOST_FOR_THE_PEAK * run))


class _Rung(NamedTuple):
    steps: int
    trials: int


def rungs(planner: Planner, settings: int, longest: int, total: float) -> list[_Rung]:
    """Divide the settings' part of a budget, given the longest length that the peak has had."""
    for_the_longest = _LONG_SHARE * total
    fewest, most = 2 + settings, max(2 + settings, planner.width)  # Spare workers buy more trials before longer ones.
    lengths = [for_the_longest / count - planner.overhead for count in (most, fewest)]
    # The trials of the peak's search serve as the baseline at their own length, so that is kept if it is near.
    if not lengths[0] / _NEAR <= longest <= lengths[1] * _NEAR:
        longest = planner.whole(min(max(longest, lengths[0]), lengths[1]))
    short = planner.whole(longest / _SHORTER)
    if short == longest or planner.overhead > short:  # Shorter trials would save little.
        return [_Rung(longest, int(total // (longest + planner.overhead)))]
    count = int(for_the_longest / (longest + planner.overhead) + 0.5)
    rest = total - count * (longest + planner.overhead)
    return [_Rung(short, int(rest // (short + planner.overhead))), _Rung(longest, count)]


def next_round(planner: Planner, surface: Surface, longest: int, spent: float, left: float) -> list[Step]:
    """Return the next trials, all of one length, given what the settings have cost so far; none at the end."""
    plan = rungs(planner, len(surface.axes), longest, spent + left)
    steps, cost = plan[0].steps, plan[0].steps + planner.overhead
    if (room := int((plan[0].trials * cost - spent) / cost + 0.5)) < 1:
        steps, cost = plan[-1].steps, plan[-1].steps + planner.overhead
        room = int(left // cost)
    if (count := min(planner.width, room, int(left // cost))) < 1:
        return []
    points = most_telling(surface, float(surface.ground.length_of(steps / planner.steps)), count, planner.bounds)
    return [Step(steps, octave, tuple(positions)) for octave, *positions in points.tolist()]
