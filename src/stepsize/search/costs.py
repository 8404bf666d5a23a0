"""What trials cost in time: a fixed part for starting and scoring, and a part for each update."""

from collections.abc import Sequence
from typing import NamedTuple

from stepsize.trials.record import TrialRecord
from stepsize.trials.running import is_one_of_several

# Below either, a search plans by updates alone, so that the clock cannot change its answer.
_NEGLIGIBLE_SECONDS, _NEGLIGIBLE_SHARE = 0.04, 0.01
_QUICK_SECONDS = 5.0
_JITTER = 0.08  # Of the fixed cost.
_PLAIN = 5  # Times the jitter, at which the time of the updates is measured well enough.


class Costs(NamedTuple):
    """What the times of some trials show.

    Attributes:
        pace: The seconds of an update, or None before any trial.
        overhead: A trial's fixed cost, in updates.
        planned: The same as far as the search plans for it.
        is_timed: Whether trials of different lengths have told the two apart.
    """

    pace: float | None = None
    overhead: float = 0.0
    planned: float = 0.0
    is_timed: bool = False


class Outlook(NamedTuple):
    """The part of the budget that is spent and the whole, in updates, and the seconds that each should take."""

    spent: float
    total: float
    pace: float | None
    is_timed: bool


def spent(trials: Sequence[TrialRecord], overhead: float) -> float:
    """Return what trials cost, in updates."""
    return sum(trial.updates + overhead for trial in trials)


def measure(trials: Sequence[TrialRecord], steps: int) -> Costs:
    """Fit a line to the times of the shortest and the longest trials of a search for a run of `steps`.

    The fastest of each length counts, since imports, compilation and other programs only ever add time.
    """
    fastest: dict[int, float] = {}
    for trial in trials:
        if trial.seconds and trial.score is not None and not trial.explores:  # Other settings change the pace.
            fastest[trial.updates] = min(trial.seconds, fastest.get(trial.updates, trial.seconds))
    if not fastest:
        return Costs()
    long, long_seconds = max(fastest.items())
    lines = [
        _line(short, seconds, long, long_seconds)
        for short, seconds in fastest.items()
        if 2 * short <= long and seconds < (1 + 2 * _JITTER) * long_seconds
    ]
    fixed, pace, is_timed = min(lines, default=(0.0, 0.0, False))
    if fixed < max(_NEGLIGIBLE_SECONDS, _NEGLIGIBLE_SHARE * pace * steps):
        return Costs(long_seconds / long, is_timed=bool(lines))
    # No search of a job that is a quarter start-up could keep to a budget in time: if that takes seconds, they are
    # better than no answer. And processes that search in step must agree on each trial, which their clocks would not.
    is_quick = fixed < _QUICK_SECONDS and (3 * fixed > pace * steps or long_seconds < (1 + _JITTER) * fixed)
    return Costs(pace, fixed / pace, 0.0 if is_quick or is_one_of_several() else fixed / pace, is_timed)


def _line(short: int, short_seconds: float, long: int, long_seconds: float) -> tuple[float, float, bool]:
    """Return the fixed seconds, the pace, and whether it is plain.

    Where jitter may hide part of the updates' time, they are taken to be as slow as they could be. A pace that came
    out too fast would make every trial seem to cost much of a run, and end the search early.
    """
    extra, jitter = max(long_seconds - short_seconds, 0), _JITTER * short_seconds
    is_plain = extra > _PLAIN * jitter
    pace = (extra + jitter / 2 * (not is_plain)) / (long - short)
    return short_seconds - short * pace, pace, is_plain
