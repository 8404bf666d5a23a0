"""Growing the batch in place of decaying the rate."""

from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Annotated, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from stepsize.schedules.arguments import REQUIRED, Count, one_of
from stepsize.schedules.arrays import Array, Backend
from stepsize.schedules.base import Schedule
from stepsize.schedules.curves import Curve, clipped, held, join, value_at
from stepsize.schedules.families.batch import EXPONENTS, original_batch_size
from stepsize.schedules.families.compose import Part

_LONGEST_RUN = 20_000_000  # Planning looks at every update.


class _Stages(NamedTuple):
    """Stretches of one batch size. The last row marks the end of the run."""

    starts: NDArray[np.int64]
    samples_before: NDArray[np.int64]
    sizes: NDArray[np.int64]

    def locate(self, t: Array, backend: Backend) -> Array:
        return backend.xp.searchsorted(backend.counts(self.starts[1:]), backend.whole(t), side="right")

    def updates_to_reach(self, samples: int) -> int:
        row = np.searchsorted(self.samples_before[1:], samples, side="right")
        return int(self.starts[row] - (self.samples_before[row] - samples) // self.sizes[row])


def _stages(wanted: NDArray[np.int64], batch_size: int) -> _Stages:
    """Walk through the samples, given the batch size `wanted` at each update of the original run."""
    ends = np.append(np.flatnonzero(np.diff(wanted)) + 1, len(wanted))
    rows, update, samples = [], 0, 0
    for end, size in zip((ends * batch_size).tolist(), wanted[ends - 1].tolist(), strict=True):
        if samples < end:
            rows.append((update, samples, size))
            count = -((samples - end) // size)
            update, samples = update + count, samples + count * size
    return _Stages(*np.array([*rows, (update, samples, rows[-1][2])]).T.copy())


@dataclass(frozen=True, repr=False)
class Growth(Schedule):
    """Something that follows a run whose batch grows: its rate, its batch size or its momentum."""

    schedule: Part
    batch_size: Count | None = None
    _: KW_ONLY
    largest: Count = REQUIRED
    optimizer: Annotated[str, one_of(*EXPONENTS)] = REQUIRED
    multiple_of: Count = 1

    def _check(self) -> None:
        vars(self)["batch_size"] = first = original_batch_size(self.schedule, self.batch_size)
        if not 0 < (self.schedule.total or 0) <= _LONGEST_RUN:
            raise ValueError(
                f"grow_batch() needs a run of at most {_LONGEST_RUN:,} updates: call .over(steps) on {self.schedule}."
            )
        if not self.schedule.peak:
            raise ValueError(f"{self.schedule} has no peak: give it the rate that works at batch size {first}.")
        if self.largest < first:
            raise ValueError(f"largest={self.largest} is below batch_size={first}: raise it.")
        if first % self.multiple_of or self.largest % self.multiple_of:
            raise ValueError(
                f"multiple_of={self.multiple_of} must divide batch_size={first} and largest={self.largest}."
            )
        total = int(self._stages.starts[-1])
        if self.span.steps not in (None, total):
            raise ValueError(
                f"With batch growth this run lasts {total:,} updates, not {self.span.steps:,}: train for "
                "schedule.total updates, or change the length of the schedule given to grow_batch()."
            )
        vars(self)["span"] = self.span.phase(total)

    @property
    def _first_size(self) -> int:
        return self.batch_size or 1

    @cached_property
    def _original(self) -> Schedule:
        return self.schedule.over(samples_per_step=self._first_size)

    @cached_property
    def _stages(self) -> _Stages:
        original, first = self._original, self._first_size
        peak = original.peak or 0
        with np.errstate(divide="ignore", over="ignore"):
            wanted = first * (peak / original(np.arange(original.total or 0))) ** (1 / EXPONENTS[self.optimizer])
        sizes = np.floor(wanted.clip(first, self.largest) / self.multiple_of + 0.5).astype(np.int64) * self.multiple_of
        sizes[: original.warmup_steps] = first
        return _stages(sizes, first)

    def _by_samples(self, curve: Curve) -> Curve:
        """Read a curve of the original run at the update that had seen as many samples."""
        stages, first = self._stages, self._first_size
        # Whole updates and remainders are counted apart, since a count of samples overflows 32 bits.
        tables = (stages.starts, *divmod(stages.samples_before, first), *divmod(stages.sizes, first))

        def retimed(t: Array, backend: Backend) -> Array:
            row = stages.locate(t, backend)
            start, passed, spare, pace, extra = (backend.xp.take(backend.counts(table), row) for table in tables)
            since = backend.whole(t) - start
            return curve(
                passed + since * pace + since // first * extra + (spare + since % first * extra) // first, backend
            )

        return held(retimed, self.total, lambda _: value_at(curve, self._original.total or 0))

    def _as(self, kind: type[Growth]) -> Any:
        return kind(**self.arguments())

    @property
    def _depth(self) -> int:
        return self.schedule._depth + 1

    def _tail(self) -> None:
        return None


@dataclass(frozen=True, repr=False)
class grow_batch(Growth):
    """Hold the rate at its peak and grow the batch, where `schedule` would have lowered the rate.

    A rate cut to 1/k becomes a batch k times as large for SGD, and k² times for Adam. Once the batch
    is at its largest, the rate does the rest of the decay. The run sees the same samples (the last
    batch may add a few) in fewer updates: `total` of them.

    The result is the schedule of the rate. Give it to the scheduler and to `stepsize.torch.GrowingBatchSampler`.

    Args:
        schedule: A schedule with a peak and a total. Its warm-up is kept as it is.
        batch_size: The samples in an update for which it was made, over all processes. Left out, it
            is the schedule's `samples_per_step`.
        largest: The batch size at which growth stops.
        optimizer: `"sgd"`, `"adam"`, `"adamw"` or `"rmsprop"`.
        multiple_of: Every batch size is a multiple of this, such as the number of processes.

    Examples:
        >>> import stepsize as ss
        >>> growth = grow_batch(ss.step(1, every=8, gamma=0.5).over(32), 10, largest=40, optimizer="sgd")
        >>> growth.total, growth.batch_sizes([0, 8, 12, 14]).tolist(), growth([0, 8, 12, 14]).tolist()
        (16, [10.0, 20.0, 40.0, 40.0], [1.0, 1.0, 1.0, 0.5])
    """

    @property
    def batch_sizes(self) -> Schedule:
        """The batch size of each update, over all processes."""
        sizes: Schedule = self._as(grown_batch_size)
        return sizes

    @property
    def peak(self) -> float | None:
        """The rate that is held while the batch grows."""
        return self._original.peak

    @property
    def warmup_steps(self) -> int:
        """The length of the warm-up in updates."""
        return self._original.warmup_steps

    @property
    def cycle_ends(self) -> list[int]:
        """The number of updates finished at the end of each whole cycle."""
        return sorted({self._stages.updates_to_reach(end * self._first_size) for end in self._original.cycle_ends})

    @property
    def momentum(self) -> Schedule | None:
        """The original's momentum, at the same samples."""
        return self._original.momentum and self._as(grown_momentum)

    def _rescaled(self, peak: float, factor: float) -> Schedule:
        return replace(self, schedule=self._original.with_peak(peak), span=self.span.phase(None))

    def _build(self) -> Curve:
        headroom = (self.largest / self._first_size) ** EXPONENTS[self.optimizer]
        original, warmup = self._original._curve, self.warmup_steps
        retimed = self._by_samples(original)
        after = clipped(lambda s, backend: retimed(s + warmup, backend) * headroom, 0, self.peak or 0)
        return join([(0, original), (warmup, after)])


@dataclass(frozen=True, repr=False)
class grown_batch_size(Growth):
    """The batch size that goes with `grow_batch`."""

    @property
    def peak(self) -> float:
        """The largest batch of the run."""
        return float(self._stages.sizes.max())

    def _build(self) -> Curve:
        stages = self._stages
        return lambda t, backend: backend.real(backend.xp.take(backend.counts(stages.sizes), stages.locate(t, backend)))


@dataclass(frozen=True, repr=False)
class grown_momentum(Growth):
    """The momentum that goes with `grow_batch`."""

    @property
    def _momentum(self) -> Schedule:
        if (momentum := self._original.momentum) is None:
            raise ValueError(f"{self.schedule} has no momentum: use grow_batch() for its rate.")
        return momentum

    @property
    def peak(self) -> float | None:
        """The highest momentum."""
        return self._momentum.peak

    def _build(self) -> Curve:
        return self._by_samples(self._momentum._curve)
