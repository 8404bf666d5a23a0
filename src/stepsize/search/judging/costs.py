"""What trials cost in time: a fixed part for starting and scoring, and a part for each update."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from stepsize.search.settings import Settings
from stepsize.trials import processes
from stepsize.trials.record import TrialRecord

# Below either, a search plans by updates alone, so that the clock cannot change its answer.
_NEGLIGIBLE_SECONDS, _NEGLIGIBLE_SHARE = 0.04, 0.01
_NEGLIGIBLE_RUN = 0.5  # Seconds. Below it, a size costs its share of the parameters.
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
        share: What an update costs, in updates of the full run's model.
    """

    pace: float | None = None
    overhead: float = 0.0
    planned: float = 0.0
    is_timed: bool = False
    share: float = 1.0


class Outlook(NamedTuple):
    """How far a search has come.

    Attributes:
        spent: Of the budget, in updates.
        total: The whole budget.
        pace: The seconds that an update of it should take.
        is_timed: Whether the trials so far show that well enough.
        shares: The cost of an update, by size.
        unplanned: The updates' worth of start-ups to come that the budget does not count.
    """

    spent: float
    total: float
    pace: float | None
    is_timed: bool
    shares: dict[str | None, float]
    unplanned: float = 0.0


class Tariff(NamedTuple):
    """The costs of each size by its name. `counts_time` says whether they rest on more than counts of parameters."""

    steps: int
    by_size: dict[str | None, Costs]
    counts_time: bool = True

    @property
    def full(self) -> Costs:
        """Those of the full run's model."""
        return [*self.by_size.values()][-1]

    @property
    def run(self) -> float:
        """What the search plans for a full run to cost, in updates."""
        return self.steps + self.full.planned

    def spent(self, trials: Sequence[TrialRecord]) -> float:
        """Return what the search plans for some trials to have cost, in updates of the full run."""
        return sum((trial.updates + (own := self.by_size[trial.size]).planned) * own.share for trial in trials)

    def runs(self, trials: Sequence[TrialRecord]) -> float:
        """Return what they did cost, in full runs."""
        paid = sum((trial.updates + (own := self.by_size[trial.size]).overhead) * own.share for trial in trials)
        return paid / (self.steps + self.full.overhead)


class _Line(NamedTuple):
    """A trial's fixed seconds, those of an update, and whether the two are plainly told apart."""

    fixed: float
    pace: float
    is_timed: bool


def tariff(settings: Settings, trials: Sequence[TrialRecord]) -> Tariff:
    """Return what trials cost. A smaller size costs its share of the parameters, or of the time if that is more."""
    if not settings.sizes[1:]:
        return Tariff(settings.steps, {settings.target: measure(trials, settings.steps)})
    shares = {size.name: settings.share_of(size.name) for size in settings.sizes}
    lines = _lines_by_size(shares, trials)
    longest = max((line.fixed + line.pace * settings.steps for line in lines.values()), default=0)
    counts_time = longest > _NEGLIGIBLE_RUN and not processes.are_unaware()
    by_size: dict[str | None, Costs] = {name: Costs(share=share) for name, share in shares.items()}
    for name, line in lines.items() if counts_time else ():
        share = min(max(shares[name], line.pace / lines[settings.sizes[-1].name].pace), 1)
        overhead = line.fixed / line.pace
        by_size[name] = Costs(line.pace, overhead, overhead * _is_planned(line, settings.steps), line.is_timed, share)
    return Tariff(settings.steps, by_size, counts_time)


def _lines_by_size(shares: dict[str, float], trials: Sequence[TrialRecord]) -> dict[str, _Line]:
    """Time is linear in the parameters between the sizes that are timed, and proportional to them beyond."""
    timed: dict[str, _Line] = {}
    for name in shares:
        if fastest := _fastest([trial for trial in trials if trial.size == name]):
            long, seconds = max(fastest.items())
            fixed = min(max((line.fixed for line in timed.values()), default=0), seconds / 2)  # If one length is all.
            timed[name] = _fit(fastest) or _Line(fixed, (seconds - fixed) / long, False)
    if not timed:
        return {}
    known, (fixed_parts, paces, _) = [shares[name] for name in timed], np.transpose([*timed.values()])
    paces = np.maximum.accumulate(paces)

    def line(name: str) -> _Line:
        pace = np.interp(shares[name], known, paces) * max(shares[name] / known[-1], 1)
        fixed = max(float(np.interp(shares[name], known, fixed_parts)), 0)
        return _Line(fixed, float(pace), name in timed and timed[name].is_timed)

    return {name: line(name) for name in shares}


def measure(trials: Sequence[TrialRecord], steps: int) -> Costs:
    """Return the costs of a search of one model for a run of `steps`."""
    if not (fastest := _fastest(trials)):
        return Costs()
    (long, long_seconds), line = max(fastest.items()), _fit(fastest)
    if not line or line.fixed < max(_NEGLIGIBLE_SECONDS, _NEGLIGIBLE_SHARE * line.pace * steps):
        return Costs(long_seconds / long, is_timed=bool(line))
    is_hidden = line.fixed < _QUICK_SECONDS and long_seconds < (1 + _JITTER) * line.fixed
    overhead = line.fixed / line.pace
    return Costs(line.pace, overhead, overhead * (_is_planned(line, steps) and not is_hidden), line.is_timed)


def _is_planned(line: _Line, steps: int) -> bool:
    """No search of a job that is a quarter start-up could keep to a budget in time.

    If that takes seconds, they are better than no answer. And processes that cannot talk must still agree on each
    trial, which their clocks would not.
    """
    return not ((line.fixed < _QUICK_SECONDS and 3 * line.fixed > line.pace * steps) or processes.are_unaware())


def _fastest(trials: Sequence[TrialRecord]) -> dict[int, float]:
    """The fastest of each length counts, since imports, compilation and other programs only ever add time."""
    fastest: dict[int, float] = {}
    for trial in trials:
        if trial.seconds and trial.score is not None and trial.purpose != "settings":  # These change the pace.
            fastest[trial.updates] = min(trial.seconds, fastest.get(trial.updates, trial.seconds))
    return fastest


def _fit(fastest: dict[int, float]) -> _Line | None:
    """Fit a line to the times of the longest length and a shorter one."""
    long, long_seconds = max(fastest.items())
    lines = [
        _line(short, seconds, long, long_seconds)
        for short, seconds in fastest.items()
        if 2 * short <= long and seconds < (1 + 2 * _JITTER) * long_seconds
    ]
    return min(lines, default=None)


def _line(short: int, short_seconds: float, long: int, long_seconds: float) -> _Line:
    """Return the line through two times.

    Where jitter may hide part of the updates' time, they are taken to be as slow as they could be. A pace that came
    out too fast would make every trial seem to cost much of a run, and end the search early.
    """
    extra, jitter = max(long_seconds - short_seconds, 0), _JITTER * short_seconds
    is_plain = extra > _PLAIN * jitter
    pace = (extra + jitter / 2 * (not is_plain)) / (long - short)
    return _Line(short_seconds - short * pace, pace, is_plain)
