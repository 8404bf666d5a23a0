"""The peak, floor and one warm-up mechanism that the families share."""

import math
from abc import abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from stepsize.schedules.arguments import Level, Number, rate_of
from stepsize.schedules.base import Schedule, Tail
from stepsize.schedules.curves import Curve, held, join, ramp, value_at
from stepsize.schedules.lengths import Length, is_share
from stepsize.schedules.shapes import ShapeName


@dataclass(frozen=True, repr=False)
class Family(Schedule):
    """A warm-up to the peak, and then a family's own formula.

    Args:
        peak: The rate reached at `t = warmup`. Left out, it is the optimizer's own rate.
        warmup: The length of the warm-up, which lies inside the total.
        warmup_from: The rate at `t = 0`, or a share of the peak such as `"1%"`.
        floor: The lowest rate after warm-up, or a share of the peak such as `"10%"`.
        warmup_shape: `"linear"`, `"cosine"`, `"exponential"` or a shape of your own.
    """

    peak: Number | None = None
    _: KW_ONLY
    warmup: Length = 0
    warmup_from: Level = 0.0
    floor: Level = 0.0
    warmup_shape: ShapeName = "linear"

    _level_names: ClassVar[tuple[str, ...]] = ("warmup_from", "floor")
    _length_names: ClassVar[tuple[str, ...] | None] = None
    """All that sets the pace, in a family that stretches with the run when these are shares."""
    _decays: ClassVar[bool] = True

    @abstractmethod
    def _after_warmup(self, peak: float, floor: float) -> Curve:
        """Return the curve over the updates since warm-up."""

    def _final_value(self, curve: Curve, total: int) -> float:
        """Return the value that the run was heading for when it ended."""
        return value_at(curve, total)

    def _tail_without_floor(self) -> Tail:
        return Tail(math.inf)

    def _tail(self) -> Tail:
        if self.peak == 0:
            return Tail(math.inf)
        return Tail(0) if self.floor else self._tail_without_floor()

    def _fixed_levels(self) -> dict[str, float]:
        return {name: level for name in self._level_names if isinstance(level := getattr(self, name), float)}

    def _check(self) -> None:
        for name, level in self._fixed_levels().items():
            if self.peak is not None and level > self.peak:
                raise ValueError(
                    f"{name}={level:g} is above peak={self.peak:g}: lower it, or write a share such as '10%'."
                )

    @property
    def warmup_steps(self) -> int:
        """The length of the warm-up in updates."""
        steps = self.span.updates("warmup", self.warmup)
        # Rounding alone must not let a share swallow the decay of a very short run.
        if self._decays and self.total and is_share(self.warmup) and self.warmup != "100%":
            return min(steps, self.total - 1)
        return steps

    @property
    def _rise(self) -> str:
        return self.warmup_shape

    @property
    def _decay_steps(self) -> int:
        return self.span.total(f"{type(self).__name__}()") - self.warmup_steps

    @property
    def _levels(self) -> tuple[float, float]:
        """The peak and the floor. With no peak yet, any that is high enough serves for the checks."""
        peak = max([1.0, *self._fixed_levels().values()]) if self.peak is None else self.peak
        return peak, rate_of(self.floor or 0.0, peak)

    def _build(self) -> Curve:
        (peak, floor), warmup = self._levels, self.warmup_steps
        if self.total is not None and warmup > self.total - self._decays:
            raise ValueError(
                f"warmup={self.warmup} takes {warmup:,} updates of a run of {self.total:,}: "
                "shorten it, or write a share such as '5%'."
            )
        rise = ramp(rate_of(self.warmup_from, peak), peak, warmup, self._rise)
        curve = join([(0, rise), (warmup, self._after_warmup(peak, floor))])
        return held(curve, self.total, lambda total: self._final_value(curve, total))

    def with_default_peak(self, peak: float) -> Schedule:
        """Fill in `peak` if it was left out."""
        return self.replace(peak=peak) if self.peak is None else self

    def _rescaled(self, peak: float, factor: float) -> Schedule:
        levels = {name: min(level * factor, peak) for name, level in self._fixed_levels().items()}
        return self.replace(peak=peak, **levels)

    def shrink(self, steps: int) -> Schedule:
        """Play the whole schedule in `steps` updates."""
        names = self._length_names
        if names and all(is_share(length) or not length for length in (getattr(self, name) for name in names)):
            return self.over(steps)
        return super().shrink(steps)
