"""Fitting one template to logged rates, and finding the round numbers that a person typed."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from stepsize.runs.recovery.templates import LENGTHS, LEVELS, Template
from stepsize.runs.recovery.trace import Trace
from stepsize.runs.run import Floats
from stepsize.schedules import Schedule

_TICKS_IN_RUN = 10**10
_MOST_ROUNDS = 30
_FAR_OFF = 10.0
# Updates that a gradient scaler skipped, or a log that is one step late, put the true settings this far off.
_LAG_ERROR = 0.01


def error_of(schedule: Schedule, trace: Trace) -> float:
    """Return the largest miss, as a share of the peak."""
    return float(np.max(np.abs(schedule(trace.steps) - trace.rates)) / (trace.peak or 1))


@dataclass(frozen=True)
class Fit:
    """A template at the values that suit a trace best."""

    template: Template
    trace: Trace

    @property
    def values(self) -> dict[str, Any]:
        """Every argument, fitted or known."""
        return self.template.known | self.template.free

    @cached_property
    def schedule(self) -> Schedule:
        """The schedule, with its lengths in whole updates."""
        return self.template.build(self.template.free)

    @cached_property
    def error(self) -> float:
        """The largest miss, as a share of the peak; infinite if the values make no schedule."""
        try:
            return error_of(self.schedule, self.trace)
        except ValueError:
            return np.inf

    def improved(self) -> Fit:
        """Move the free values to their least squares."""
        template, trace = self.template, self.trace
        if not template.free:
            return self
        names = list(template.free)
        scales = np.array([trace.peak if name in LEVELS else template.free[name] or 1 for name in names], float)
        ticks = max(_TICKS_IN_RUN // (trace.end + 1), 1)
        # Rows next to a restart would make the misses jump as the period passes them.
        rows = np.delete(np.arange(len(trace)), np.concatenate([trace.jumps - 1, trace.jumps]))
        smooth = trace[rows] if "period" in names and len(rows) else trace
        swing = float(np.ptp(trace.rates)) or trace.peak

        def values(x: Floats) -> dict[str, float]:
            return dict(zip(names, (x * scales).tolist(), strict=True))

        def misses(x: Floats) -> Floats:
            with suppress(ValueError):
                return (template.build(values(x), ticks)(smooth.steps * ticks) - smooth.rates) / swing
            return np.full(len(smooth), _FAR_OFF)

        guess = np.maximum(np.array(list(template.free.values())) / scales, 1e-6)
        with np.errstate(all="ignore"):
            best = least_squares(misses, guess, bounds=(0, np.inf), diff_step=1e-5, max_nfev=_MOST_ROUNDS, gtol=1e-12)
        return Fit(replace(template, free=values(best.x)), trace)

    def rounded(self, planned: int | None) -> Fit:
        """Fix each value in turn at the plainest number that fits about as well."""
        allowed = max(min(3 * self.error, _LAG_ERROR), 1.1 * self.error, self.trace.precision)
        fit = self
        for name in sorted(self.template.free, key=lambda name: (name != "total", name != "peak")):
            for value in _plain_numbers(name, fit.template.free[name], planned):
                trial = fit._with(name, value)
                is_planned = name == "total" and value == planned
                if trial.error > allowed and trial.error < 10 * _LAG_ERROR:
                    trial = trial.improved()
                if trial.error <= (max(allowed, _LAG_ERROR) if is_planned else allowed):
                    fit, allowed = trial, max(allowed, 1.5 * trial.error) if is_planned else allowed
                    break
        return fit

    def _with(self, name: str, value: float) -> Fit:
        family, free, known = self.template.family, dict(self.template.free), self.template.known
        del free[name]
        return Fit(Template(family, free, known | {name: value}), self.trace)


def _plain_numbers(name: str, value: float, planned: int | None) -> Iterator[float]:
    if name == "total" and planned and abs(value / planned - 1) < 0.05:
        yield planned
    if name in ("floor", "warmup_from"):
        yield 0.0
    near = (float(f"{value:.{digits}g}") for digits in range(1, 9))
    yield from dict.fromkeys(round(number) if name in LENGTHS else number for number in near)
