"""The primitives from which every schedule is built, once its lengths are whole updates.

A curve maps an array of update counts to rates. It is valid for every count from 0 on, because
traced code evaluates all branches.
"""

import itertools
import math
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

import numpy as np

from stepsize.schedules.arguments import MOST_ITEMS
from stepsize.schedules.arrays import LARGEST_INT64, NUMPY, Array, Backend
from stepsize.schedules.lengths import nearest
from stepsize.schedules.shapes import Fall, as_shape

type Curve = Callable[[Array, Backend], Array]


def value_at(curve: Curve, t: int) -> float:
    """Evaluate a curve at one update."""
    return float(curve(np.array([t]), NUMPY)[0])


def flat(value: float) -> Curve:
    """Stay at one value."""
    return lambda t, backend: backend.xp.full_like(backend.real(t), value)


def blend(low: float, high: float, height: Array, backend: Backend) -> Array:
    """Go from `low` at height 0 to `high` at height 1, exact at both ends and never outside them."""
    return backend.xp.clip(high * height + low * (1 - height) if low else high * height, low, high)


def ramp(start: float, end: float, steps: int, shape: str | Fall = "linear") -> Curve:
    """Go from `start` to `end` in `steps` updates, then hold `end`."""
    if steps == 0 or start == end:
        return flat(end)
    if shape == "step":
        return join([(0, flat(start)), (steps, flat(end))])
    low, high = sorted((start, end))
    if shape == "exponential" and low == 0:
        raise ValueError(
            "An exponential shape cannot start or end at 0: set warmup_from (for a warm-up) "
            "or floor (for a decay) above zero, to '1%' say."
        )
    fall = as_shape("shape", shape).fall if isinstance(shape, str) else shape

    def curve(t: Array, backend: Backend) -> Array:
        xp, last = backend.xp, backend.cap(steps)
        t = xp.clip(t, 0, last)
        # What is left is counted in integers too: 1 - done loses its digits near the end.
        done = backend.real(t) / float(steps)
        left = (backend.real(last - t) + float(steps - last)) / float(steps)
        height = fall(done, left, xp) if start > end else fall(left, done, xp)
        if shape == "exponential":
            between = xp.clip(high * xp.exp((math.log(high) - math.log(low)) * (height - 1)), low, high)
            return xp.where(height > 0, between, low)
        return blend(low, high, height, backend)

    return curve


def join(phases: Sequence[tuple[int, Curve]]) -> Curve:
    """Follow each curve from its starting update on. The first starts at 0; empty phases are skipped."""
    by_start = dict(phases)
    starts, curves = list(by_start), list(by_start.values())

    def curve(t: Array, backend: Backend) -> Array:
        first, last = 0, bisect_right(starts, backend.largest)
        if backend is NUMPY:  # Values are at hand, so phases that they do not touch cost nothing.
            first, last = bisect_right(starts, t.min()) - 1, bisect_right(starts, t.max())
        result = curves[first](t - starts[first], backend)
        for start, later in zip(starts[first + 1 : last], curves[first + 1 : last], strict=True):
            since = backend.xp.clip(t - start, 0, backend.largest)
            result = backend.xp.where(t >= start, later(since, backend), result)
        return result

    return curve if len(curves) > 1 else curves[0]


def held(curve: Curve, total: int | None, final: Callable[[int], float]) -> Curve:
    """Hold `final(total)` from the end of the run on, if it has an end."""
    return curve if total is None else join([(0, curve), (total, flat(final(total)))])


def clipped(curve: Curve, low: float, high: float) -> Curve:
    """Keep a curve between two values."""
    return lambda t, backend: backend.xp.clip(curve(t, backend), low, high)


class Cycles:
    """Consecutive cycles whose ends are summed exactly and rounded once, so that they never drift.

    A period of n/d updates repeats its pattern every d cycles, so a short table serves any run.
    """

    def __init__(self, start: Fraction, period: Fraction, total: int | None, growth: float = 1) -> None:
        self.start, horizon = nearest(start), total or LARGEST_INT64
        if growth == 1:
            period = max(period, Fraction(1))
            if horizon > period * MOST_ITEMS:
                period = period.limit_denominator(MOST_ITEMS)
        ends, edge, factor = [0], start, Fraction(repr(growth))
        while self.start + ends[-1] < horizon and (growth > 1 or len(ends) <= period.denominator):
            edge += max(period, Fraction(1))
            ends.append(min(nearest(edge) - self.start, LARGEST_INT64))
            if growth > 1:
                period = (period * factor).limit_denominator(10**24)
        self._edges = np.array(ends)

    def locate(self, t: Array, backend: Backend) -> tuple[Array, Array, Array]:
        """Return each update's cycle, counted from 0, and the shares of that cycle done and left."""
        xp, edges = backend.xp, backend.counts(self._edges)
        lap = backend.cap(int(self._edges[-1]))
        within = t % lap
        row = xp.searchsorted(edges[1:], backend.whole(within), side="right")
        steps = xp.take(backend.constant(np.diff(self._edges).astype(float)), row)
        into = backend.real(within - xp.take(edges, row))
        return t // lap * (len(self._edges) - 1) + row, into / steps, (steps - into) / steps

    def ends(self, total: int) -> Iterator[int]:
        """Yield the update at which each cycle is over, up to `total`."""
        edges = self._edges[1:].tolist()
        every = (lap + edge for lap in itertools.count(self.start, edges[-1]) for edge in edges)
        return itertools.takewhile(lambda end: end <= total, every)
