"""Warm-ups for Adam that follow from β₂ and need no tuning."""

import math
from dataclasses import dataclass
from fractions import Fraction
from functools import cached_property
from itertools import count
from typing import Annotated, Any

from stepsize.schedules.arguments import number
from stepsize.schedules.arrays import Array, Backend
from stepsize.schedules.base import Schedule
from stepsize.schedules.curves import Curve, held, value_at
from stepsize.schedules.families.compose import Wrapper, within
from stepsize.schedules.families.warmup import has_warmup, with_warmup
from stepsize.schedules.lengths import Span, nearest

_RECTIFIED_ABOVE = 5  # RAdam's threshold on ρ in PyTorch and in its authors' code; the paper has 4.
_SERIES_BELOW = 0.1


def _beta2(name: str, value: Any) -> float:
    if not 0.7 <= (result := number(name, value)) <= 1 - 1e-8:
        raise ValueError(f"{name}={value!r} must be the second of Adam's betas: from 0.7 to under 1, such as 0.999.")
    return result


@dataclass(frozen=True, repr=False)
class AdamWarmup(Wrapper):
    """A warm-up that lasts while Adam's second moment rests on few gradients."""

    beta2: Annotated[float, _beta2] = 0.999

    def _check(self) -> None:
        if self.span == Span():  # Take over the run, so that `over` can change it later.
            vars(self).update(span=self.schedule.span, schedule=self.schedule._with_span(Span()))

    @property
    def _settling_steps(self) -> int:
        return nearest(2 / (1 - Fraction(repr(self.beta2))))

    @property
    def momentum(self) -> Schedule | None:
        """The inner schedule's momentum."""
        return self._inner.momentum


@dataclass(frozen=True, repr=False)
class adam_warmup(AdamWarmup):
    """Give a schedule a linear warm-up of 2 / (1 − β₂) updates, the rule of Ma and Yarats.

    Args:
        schedule: A schedule without a warm-up of its own.
        beta2: The second of the optimizer's `betas`.

    Examples:
        >>> import stepsize as ss
        >>> schedule = adam_warmup(ss.cosine(1), beta2=0.99).over(1000)
        >>> schedule.warmup_steps, schedule([100, 200, 600]).tolist()
        (200, [0.5, 1.0, 0.5])
    """

    def _check(self) -> None:
        super()._check()
        if has_warmup(self.schedule):
            raise ValueError(f"{self.schedule} has a warm-up already: give adam_warmup() a schedule with warmup=0.")
        if self.total is not None and self._settling_steps >= self.total:
            raise ValueError(
                f"beta2={self.beta2:g} asks for {self._settling_steps:,} updates of warm-up in a run of "
                f"{self.total:,}: lower the optimizer's β₂, or use a share such as warmup='10%' in its place."
            )

    @cached_property
    def _inner(self) -> Schedule:
        return within(with_warmup(self.schedule, self._settling_steps), self.span)

    def _build(self) -> Curve:
        return self._inner._curve


@dataclass(frozen=True, repr=False)
class radam_warmup(AdamWarmup):
    """Multiply a schedule by RAdam's rectification term, so that plain Adam takes RAdam's steps.

    The term is √((ρ − 4)(ρ − 2)ρ∞ / ((ρ∞ − 4)(ρ∞ − 2)ρ)), where ρ∞ = 2 / (1 − β₂) − 1,
    ρ = ρ∞ − 2nβ₂ⁿ / (1 − β₂ⁿ) and n = t + 1. While ρ ≤ 5 it is 0: there RAdam takes plain momentum
    steps, which no rate makes Adam take.

    Args:
        schedule: The schedule that RAdam would be given.
        beta2: The second of the optimizer's `betas`.

    Examples:
        >>> import stepsize as ss
        >>> radam_warmup(ss.constant(1))([4, 5, 1000, 10_000]).round(3).tolist()
        [0.0, 0.026, 0.646, 1.0]
    """

    @property
    def warmup_steps(self) -> int:
        """The term only approaches 1, so this is 2 / (1 − β₂), by when it has done most of its rise."""
        return max(self._inner.warmup_steps, min(self._settling_steps, self.total or self._settling_steps))

    def _rho(self, t: Array, backend: Backend) -> Array:
        """Return ρ, in a form whose terms do not cancel in float32: ρ is near n at first, and ρ∞ in the thousands."""
        xp, decay = backend.xp, -math.log(self.beta2)
        x = xp.clip((backend.real(t) + 1) * decay, 0, 50)
        series = x / 2 - x**2 / 12 + x**4 / 720 - x**6 / 30_240
        filled = xp.where(x < _SERIES_BELOW, series, 1 - x / xp.expm1(x))
        return (self._rho_limit - 2 / decay) + 2 / decay * filled

    @property
    def _rho_limit(self) -> float:
        return 2 / (1 - self.beta2) - 1

    def _build(self) -> Curve:
        inner, limit = self._inner._curve, self._rho_limit
        first = next(t for t in count() if value_at(self._rho, t) > _RECTIFIED_ABOVE)

        def curve(t: Array, backend: Backend) -> Array:
            rho = backend.xp.clip(self._rho(t, backend), _RECTIFIED_ABOVE, limit)
            squared = (rho - 4) * (rho - 2) / rho * (limit / ((limit - 4) * (limit - 2)))
            return backend.xp.where(t >= first, backend.xp.sqrt(backend.xp.clip(squared, 0, 1)) * inner(t, backend), 0)

        return held(curve, self.total, lambda total: value_at(curve, total))
