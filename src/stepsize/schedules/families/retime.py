"""A schedule fitted to a run of another length; see `Schedule.extend` and `Schedule.shrink`."""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property

from stepsize.schedules.arrays import Array, Backend
from stepsize.schedules.base import Schedule
from stepsize.schedules.curves import Curve, held, join, ramp, value_at
from stepsize.schedules.families.compose import Wrapper
from stepsize.schedules.lengths import Length

_LEAST_HEIGHT_TO_STRETCH = 0.1  # A decay with a smaller share of its height left warms up again.
_REWARM_SHARE = 0.1  # The share of the remaining run in which the rate comes back.


@dataclass(frozen=True, repr=False)
class extended(Wrapper):
    """`schedule` before update `at`, and from there the same form over the longer run."""

    at: Length

    def _check(self) -> None:
        if self.schedule.total is None:
            raise ValueError(f"{self.schedule} has no total to extend: call .over(steps) on it.")

    @cached_property
    def _inner(self) -> Schedule:
        return self.schedule._with_span(self.span.phase(self.total, planned=self.schedule.total))

    @property
    def peak(self) -> float | None:
        """The rate at the top."""
        return self.schedule.peak

    def _build(self) -> Curve:
        total, before = self.span.total("extend()"), self.schedule.total or 0
        at = self.span.phase(before).updates("at", self.at)
        if total < before:
            raise ValueError(f"total={total:,} is below the present {before:,}: use .over({total}) to shorten a run.")
        if at > before:
            raise ValueError(f"at={self.at} lies after the run's end, {before:,}: give the update it has reached.")
        old, longer = self.schedule._curve, self._inner._curve
        now, target, end = value_at(old, at), value_at(longer, at), value_at(longer, total)
        # A run holds its last value from its end on, so a cut or restart that falls due there is no jump.
        unchanged = now == target or (at == before and value_at(old, at - 1) == value_at(longer, at - 1))
        height = 1 if unchanged else (now - end) / (target - end) if target != end else math.inf
        fade = ramp(1, 0, max(round(_REWARM_SHARE * (total - at)), 1))

        def onward(since: Array, backend: Backend) -> Array:
            rate = longer(since + backend.cap(at), backend)
            if height == 1:
                return rate
            if _LEAST_HEIGHT_TO_STRETCH <= height < 1:
                return end + (rate - end) * height
            weight = fade(since, backend)
            return now * weight + rate * (1 - weight)

        return join([(0, old), (at, onward)])


@dataclass(frozen=True, repr=False)
class shrunk(Wrapper):
    """`schedule`, played from start to end over another number of updates."""

    def _check(self) -> None:
        if self.schedule.total is None:
            raise ValueError(f"{self.schedule} has no total to shrink from: call .over(steps) on it.")

    @property
    def _pace(self) -> float:
        return (self.schedule.total or 0) / self.span.total("shrink()")

    @property
    def warmup_steps(self) -> int:
        """The length of the warm-up in updates."""
        return math.ceil(self.schedule.warmup_steps / self._pace)

    @property
    def cooldown_start(self) -> int | None:
        """The first update of the cooldown, if there is one."""
        return None if (start := self.schedule.cooldown_start) is None else math.ceil(start / self._pace)

    @property
    def cycle_ends(self) -> list[int]:
        """The number of updates finished at the end of each whole cycle."""
        return sorted({math.ceil(end / self._pace) for end in self.schedule.cycle_ends})

    def _build(self) -> Curve:
        full, pace = self.schedule._curve, self._pace
        return held(
            lambda t, backend: full(backend.real(t) * pace, backend),
            self.total,
            lambda _: value_at(full, self.schedule.total or 0),
        )


def warn_of_jump(saved: float, now: float, update: int) -> None:
    """Tell the user that a resumed run does not go on at the rate where it stopped."""
    warnings.warn(
        f"The learning rate jumps from {saved:.6g} to {now:.6g} on resuming at update {update:,}, "
        "because the schedule differs from the saved run's. To lengthen a run without a jump, "
        f"use schedule.extend(total, at={update}).",
        stacklevel=3,
    )
