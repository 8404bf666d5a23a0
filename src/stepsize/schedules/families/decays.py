"""Families that only fall after their warm-up.

In the formulas `s` counts updates since warm-up, and `u` is the share of the rest that is done.
"""

import math
from dataclasses import dataclass

from stepsize.schedules.arguments import REQUIRED, Count, Factor, Level, Number, Positive, rate_of
from stepsize.schedules.arrays import Array, Backend
from stepsize.schedules.base import Schedule, Tail
from stepsize.schedules.curves import Curve, Cycles, clipped, flat, join, ramp, value_at
from stepsize.schedules.families.family import Family
from stepsize.schedules.lengths import Lengths, Period
from stepsize.schedules.shapes import ShapeName


@dataclass(frozen=True, repr=False)
class constant(Family):
    """Stay at the peak.

    Examples:
        >>> constant(0.1, warmup=4)([0, 2, 4, 1000]).tolist()
        [0.0, 0.05, 0.1, 0.1]
    """

    _length_names = ("warmup",)
    _decays = False

    def _after_warmup(self, peak: float, floor: float) -> Curve:
        return flat(peak)

    def _tail_without_floor(self) -> Tail:
        return Tail(0)


@dataclass(frozen=True, repr=False)
class step(Family):
    """Cut the rate at regular intervals: peak · gamma^⌊s / every⌋.

    Examples:
        >>> step(1, every=10, gamma=0.5)([9, 10, 20]).tolist()
        [1.0, 0.5, 0.25]
    """

    every: Period = REQUIRED
    gamma: Factor = 0.1

    def _after_warmup(self, peak: float, floor: float) -> Curve:
        stairs = Cycles(self.span.exact("warmup", self.warmup), self.span.exact("every", self.every), self.total)

        def curve(s: Array, backend: Backend) -> Array:
            return peak * self.gamma ** backend.real(stairs.locate(s, backend)[0])

        return clipped(curve, floor, peak)

    def _final_value(self, curve: Curve, total: int) -> float:
        return value_at(curve, total - 1)

    def _tail_without_floor(self) -> Tail:
        return Tail(0 if self.gamma == 1 else math.inf)


@dataclass(frozen=True, repr=False)
class multistep(Family):
    """Cut the rate at given updates: peak · gamma^(number of milestones ≤ t).

    Examples:
        >>> multistep(1, ["50%", "75%"], gamma=0.5).over(100)([49, 50, 75]).tolist()
        [1.0, 0.5, 0.25]
    """

    milestones: Lengths = REQUIRED
    gamma: Factor = 0.1

    def _after_warmup(self, peak: float, floor: float) -> Curve:
        cuts = sorted(self.span.updates("milestones", milestone) - self.warmup_steps for milestone in self.milestones)
        if cuts and cuts[0] < 0:
            raise ValueError(
                f"milestones has update {cuts[0] + self.warmup_steps:,}, inside warmup={self.warmup}: "
                "milestones count from the start of the run, so move it later or shorten the warm-up."
            )
        return join([(start, flat(max(floor, peak * self.gamma**n))) for n, start in enumerate([0, *cuts])])

    def _final_value(self, curve: Curve, total: int) -> float:
        return value_at(curve, total - 1)

    def _tail_without_floor(self) -> Tail:
        return Tail(0)


@dataclass(frozen=True, repr=False)
class exponential(Family):
    """Fall by the same factor at each update: peak · e^(−ks).

    Give one of `k`, `gamma` = e^(−k), or `final`, the rate at the end of the run.

    Examples:
        >>> round(exponential(1, final="1%").over(100)(50), 12)
        0.1
    """

    k: Number | None = None
    gamma: Factor | None = None
    final: Level | None = None

    _level_names = (*Family._level_names, "final")

    def _check(self) -> None:
        super()._check()
        if [self.k, self.gamma, self.final].count(None) != 2:
            raise ValueError("exponential() needs exactly one of k=, gamma= and final=.")
        if self.final == 0:
            raise ValueError("final=0 is never reached by an exponential: give a rate above zero, or use linear().")

    def _after_warmup(self, peak: float, floor: float) -> Curve:
        if self.final is not None:
            return clipped(ramp(peak, rate_of(self.final, peak), self._decay_steps, "exponential"), floor, peak)
        k = self._k
        return clipped(lambda s, backend: peak * backend.xp.exp(-k * backend.real(s)), floor, peak)

    @property
    def _k(self) -> float:
        return self.k or -math.log(self.gamma or 1)

    def _tail_without_floor(self) -> Tail:
        return Tail(math.inf if self._k else 0)


@dataclass(frozen=True, repr=False)
class inverse_time(Family):
    """Fall like a power of time: peak / (1 + ks)^power.

    Examples:
        >>> inverse_time(1, k=0.1)([0, 10, 30]).tolist()
        [1.0, 0.5, 0.25]
    """

    k: Number = REQUIRED
    power: Positive = 1.0

    def _after_warmup(self, peak: float, floor: float) -> Curve:
        return clipped(lambda s, backend: peak * (1 + self.k * backend.real(s)) ** -self.power, floor, peak)

    def _tail_without_floor(self) -> Tail:
        return Tail(self.power if self.k else 0)


@dataclass(frozen=True, repr=False)
class linear(Family):
    """Fall in a straight line: floor + (peak − floor)(1 − u).

    Examples:
        >>> linear(1).over(4)(range(5)).tolist()
        [1.0, 0.75, 0.5, 0.25, 0.0]
    """

    _length_names = ("warmup",)

    def _after_warmup(self, peak: float, floor: float) -> Curve:
        return ramp(peak, floor, self._decay_steps)


@dataclass(frozen=True, repr=False)
class polynomial(Family):
    """Fall like a power of what is left: floor + (peak − floor)(1 − u)^power.

    Examples:
        >>> polynomial(1, power=2).over(4)([0, 2, 4]).tolist()
        [1.0, 0.25, 0.0]
    """

    power: Positive = 1.0

    _length_names = ("warmup",)

    def _after_warmup(self, peak: float, floor: float) -> Curve:
        return ramp(peak, floor, self._decay_steps, lambda done, left, xp: left**self.power)


@dataclass(frozen=True, repr=False)
class cosine(Family):
    """Fall along half a cosine: floor + (peak − floor)(1 + cos πu) / 2.

    Examples:
        >>> cosine(1, warmup=10).over(100)([10, 55, 100, 145]).tolist()
        [1.0, 0.5, 0.0, 0.0]
    """

    _length_names = ("warmup",)

    def _after_warmup(self, peak: float, floor: float) -> Curve:
        return ramp(peak, floor, self._decay_steps, "cosine")


@dataclass(frozen=True, repr=False)
class decay(Family):
    """Fall along any shape, such as one added with `shape`: floor + (peak − floor) · shape(u).

    Examples:
        >>> decay(1, shape="sqrt").over(4)([0, 1, 4]).tolist()
        [1.0, 0.5, 0.0]
    """

    shape: ShapeName = REQUIRED

    _length_names = ("warmup",)

    def _after_warmup(self, peak: float, floor: float) -> Curve:
        return ramp(peak, floor, self._decay_steps, self.shape)

    def _tail_without_floor(self) -> Tail:
        return Tail(0 if value_at(ramp(1, 0, 1, self.shape), 1) > 1e-12 else math.inf)


@dataclass(frozen=True, repr=False)
class inverse_sqrt(Family):
    """Fall like the inverse square root of time: peak · √(warmup / t).

    Examples:
        >>> inverse_sqrt(1, warmup=100)([50, 100, 400]).tolist()
        [0.5, 1.0, 0.5]
    """

    warmup: Period = REQUIRED

    def _after_warmup(self, peak: float, floor: float) -> Curve:
        scale = float(max(self.warmup_steps, 1))
        return clipped(lambda s, backend: peak * backend.xp.sqrt(scale / (backend.real(s) + scale)), floor, peak)

    def _tail_without_floor(self) -> Tail:
        return Tail(0.5)


@dataclass(frozen=True, repr=False)
class noam(Schedule):
    """The Transformer schedule: factor · d_model^−½ · min(t^−½, t · warmup^−3/2).

    Examples:
        >>> noam(d_model=64, warmup=4)([0, 4, 16]).tolist()
        [0.0, 0.0625, 0.03125]
    """

    d_model: Count
    warmup: Period
    factor: Number = 1.0

    @property
    def warmup_steps(self) -> int:
        """The length of the warm-up in updates."""
        return inverse_sqrt(warmup=self.warmup)._with_span(self.span).warmup_steps

    @property
    def peak(self) -> float:
        """The rate at the end of the warm-up."""
        return self.factor / math.sqrt(self.d_model * max(self.warmup_steps, 1))

    def _build(self) -> Curve:
        return inverse_sqrt(self.peak, self.warmup)._with_span(self.span)._curve

    def _tail(self) -> Tail:
        return Tail(0.5 if self.factor else math.inf)

    def _rescaled(self, peak: float, factor: float) -> Schedule:
        return inverse_sqrt(peak, self.warmup, span=self.span)
