"""The landmarks that can be read straight off logged rates."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from stepsize.runs.run import Floats, Ints

_SAME = 1e-9  # Relative. A held rate is logged alike to the last digit.
_FLOAT32 = 2e-6  # What a rate may have lost in single precision.
_SMALLEST_JUMP = 0.02  # Of the peak.


@dataclass(frozen=True, eq=False)
class Trace:
    """Rates at rising steps. Properties that give positions give rows, not steps."""

    steps: Ints
    rates: Floats

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, rows: slice | Ints) -> Self:
        return type(self)(self.steps[rows], self.rates[rows])

    @cached_property
    def peak(self) -> float:
        """The highest rate logged."""
        return float(self.rates.max())

    @cached_property
    def precision(self) -> float:
        """The miss, as a share of the peak, that counts as none. It is less for a rate that hardly moved."""
        return min(_FLOAT32, 0.01 * float(np.ptp(self.rates)) / (self.peak or 1)) or _FLOAT32

    @property
    def end(self) -> int:
        """The last step."""
        return int(self.steps[-1])

    @cached_property
    def moves(self) -> Floats:
        """The change from each row to the next, with rounding error set to zero."""
        moves = np.diff(self.rates)
        return np.where(np.abs(moves) > _SAME * self.rates[1:], moves, 0.0)

    @cached_property
    def warmup_end(self) -> int:
        """Where the first rise ends: 0 if the log shows none."""
        falls = np.flatnonzero(self.moves < 0)
        return int(np.argmax(self.rates[: falls[0] + 1 if len(falls) else None]))

    @cached_property
    def changes(self) -> Ints:
        """Where each new value first appears."""
        return np.append(0, np.flatnonzero(self.moves) + 1)

    @cached_property
    def is_stairs(self) -> bool:
        """Whether, after any warm-up, the rate is held for a while between its changes."""
        changes = self.changes if self.warmup_end == self.changes[-1] else self.changes[self.changes >= self.warmup_end]
        held = np.diff(changes, append=len(self)) > 1
        return len(changes) > 1 and bool(held.mean() > (0.25 if held.sum() > 3 else 0.6))

    @cached_property
    def jumps(self) -> Ints:
        """The rows whose rate neither the slope before them nor the slope after them explains."""
        if len(self) < 4:
            return np.empty(0, np.int64)
        gaps = np.diff(self.steps)
        slopes = self.moves / gaps
        # The first gap may hold the end of a warm-up. The last has only the slope before it to go by.
        before, after = np.append(slopes[0], slopes[:-1]), np.append(slopes[1:], slopes[-2])
        explained = np.clip(slopes, np.minimum(before, after), np.maximum(before, after)) * gaps
        surprise = np.abs(self.moves - explained)
        is_jump = (surprise > _SMALLEST_JUMP * self.peak) & (surprise > 1.3 * np.abs(explained))
        is_jump &= np.abs(self.moves) > np.abs(explained)
        is_jump[-1] &= surprise[-1] > 10 * _SMALLEST_JUMP * self.peak
        is_jump[1:] &= ~is_jump[:-1] | self.is_stairs  # A warm-up between two rows is part of the jump before it.
        return np.flatnonzero(is_jump) + 1

    @cached_property
    def turns(self) -> Ints:
        """Where the rate changes direction."""
        moving = np.flatnonzero(self.moves)
        return moving[np.flatnonzero(np.diff(np.sign(self.moves[moving]))) + 1]

    def thinned(self, rows: int) -> Self:
        """Keep about this many rows, with more where a short warm-up would be."""
        if len(self) <= rows:
            return self
        evenly = np.random.default_rng(0).integers(len(self), size=rows)  # A regular grid could beat with a cycle.
        early = np.geomspace(1, len(self), rows // 4).astype(np.int64) - 1
        return self[np.unique([*evenly, *early, self.warmup_end, len(self) - 1])]

    def change_at(self, row: int) -> int:
        """Return the roundest step at which the rate of `row` can have come in."""
        low, high = int(self.steps[row - 1]), int(self.steps[row])
        unit: int = max(10**k for k in range(len(str(high))) if high // 10**k * 10**k > low)
        return high // unit * unit
