"""What trials cost in time: a fixed part for starting and scoring, and a part for each update."""

from collections.abc import Sequence
from typing import NamedTuple

from stepsize.trials.record import TrialRecord
from stepsize.trials.running import is_one_of_several

# Below either, a search plans by updates alone, so that the clock cannot change its answer.
_NEGLIGIBLE_SECONDS, _NEGLIGIBLE_SHARE = 0.04, 0.01
_QUICK_SECONDS = 5.0
_JITTER = 0.05  # Of a trial's time.


class Costs(NamedTuple):
    """The seconds of an update, or None before any trial, and a trial's fixed cost in updates."""

    pace: float | None
    overhead: float
    is_least: bool = False
    """Whether the updates took too little time to be seen, so that the overhead may be any larger."""

    def of(self, trials: Sequence[TrialRecord]) -> float:
        """Return what trials cost, in updates."""
        return sum(trial.updates + self.overhead for trial in trials)

    def for_planning(self, steps: int) -> "Costs":
        """Leave out the fixed cost where it must not or cannot be planned for.

        Processes that search in step must agree on each trial, and their clocks would not. And no search of a job that
        is mostly start-up could keep to a budget in time: if that takes seconds, they are better than no answer.
        """
        is_quick = (self.is_least or self.overhead > steps) and self.overhead * (self.pace or 0) < _QUICK_SECONDS
        return self._replace(overhead=0.0) if is_quick or is_one_of_several() else self


class Outlook(NamedTuple):
    """The part of the budget that is spent and the whole, in updates, and the seconds that each should take."""

    spent: float
    total: float
    pace: float | None


def measure(trials: Sequence[TrialRecord], steps: int) -> Costs:
    """Fit a line to the times of the shortest and the longest trials of a search for a run of `steps`.

    The fastest of each length counts, since imports, compilation and other programs only ever add time.
    """
    fastest: dict[int, float] = {}
    for trial in trials:
        if trial.seconds and not trial.diverged:
            fastest[trial.updates] = min(trial.seconds, fastest.get(trial.updates, trial.seconds))
    if not fastest:
        return Costs(None, 0.0)
    long, long_seconds = max(fastest.items())
    fixed = []
    for short, seconds in fastest.items():
        # Where jitter hides the time of the updates, they are taken to be as slow as they could be.
        if 2 * short <= long and seconds < (1 + 4 * _JITTER) * long_seconds:
            fixed.append(seconds - short * max(long_seconds - seconds, _JITTER * seconds) / (long - short))
    seconds = min([*fixed, (1 - _JITTER / 2) * long_seconds]) if fixed else 0.0
    pace = (long_seconds - seconds) / long
    if seconds < max(_NEGLIGIBLE_SECONDS, _NEGLIGIBLE_SHARE * pace * steps):
        return Costs(long_seconds / long, 0.0)
    return Costs(pace, seconds / pace, is_least=seconds > (1 - 2 * _JITTER) * long_seconds)
