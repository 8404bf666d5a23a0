"""The judge of a breakdown, for a run that is under way and could still be saved.

Losses are taken in blocks, each about a hundredth of the run. A run is in trouble when it is lost, when the medians of
some blocks in a row lie well above the best so far, or when it has spiked and is no better than untrained since. A loss
that is not meant to fall, as a policy's or a GAN's, is never judged by its level.
"""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stepsize.trials import breakdown

type Cause = Literal["not finite", "explosion", "lasting rise", "dead network"]
_BLOCKS, _SHORTEST, _LONGEST, _UNKNOWN_LENGTH = 100, 8, 256, 32
_SMOOTHING, _PATIENCE = 3, 3  # Blocks.
# A rise counts once it exceeds all these: shares of the fall so far and of the best level, and deviations of a block.
_OF_THE_FALL, _OF_THE_LEVEL, _DEVIATIONS = 0.08, 0.08, 3.0
_CALM = 0.5  # Of that margin.
_CLEAR_FALL = 0.15
_SPIKE = 3.0  # Times the level.


class Trouble(NamedTuple):
    """What went wrong, the last update that was surely sound, and whether the losses gave no warning of it."""

    cause: Cause
    sound_until: int
    is_sudden: bool = False


@dataclass
class Monitor:
    """Follows the losses of a run in constant time and memory. Its fields are plain data, to be saved with the run.

    Attributes:
        block: The updates in a block.
        warmup: Those of the warm-up.
        may_rise: Whether the loss may rise by right, so that only a lost run is trouble.
        start: The level of the first losses.
        losses: Those of the block under way, and `earlier` the last few before it.
        levels: The medians of the latest blocks.
        best: The best level at each octave of the rate, so that a restart is judged by runs at its own rate.
        scatter: The usual deviation of a block's median.
        calm_until: The end of the latest block that was near the best level.
        above: For how many blocks the level has been too high.
        has_spiked: Whether a loss has been far above the untrained one since the last calm block.
        is_restored: Whether the block under way is the first since the run went back.
    """

    block: int
    warmup: int = 0
    may_rise: bool = False
    start: float | None = None
    losses: list[float] = field(default_factory=list)
    earlier: list[float] = field(default_factory=list)
    levels: list[float] = field(default_factory=list)
    best: dict[int, float] = field(default_factory=dict)
    scatter: float = 0.0
    calm_until: int = 0
    above: int = 0
    has_spiked: bool = False
    is_restored: bool = False

    @classmethod
    def for_a_run(cls, total: int | None, warmup: int, *, may_rise: bool = False) -> Monitor:
        """Return a monitor whose patience suits a run's length."""
        return cls(min(max(total // _BLOCKS, _SHORTEST), _LONGEST) if total else _UNKNOWN_LENGTH, warmup, may_rise)

    def add(self, loss: float) -> bool:
        """Take the loss of an update, and return whether there is now something to `judge`."""
        self.losses.append(loss)
        return len(self.losses) >= self.block or not breakdown.is_tame(loss)

    def judge(self, update: int, rate: float, *, is_corrupt: bool = False) -> Trouble | None:
        """Return the trouble that the run is in, if any.

        Args:
            update: The one that had the latest loss.
            rate: The schedule's rate there.
            is_corrupt: Whether the weights or buffers hold NaN, so that there is no need to wait.
        """
        recent = (self.earlier + self.losses)[-_SHORTEST:]
        if is_corrupt or breakdown.is_lost([recent[0] if self.start is None else self.start, *recent]):
            return self._loss_of_the_run(recent, update)
        if len(self.losses) < self.block:
            return None
        finite = [loss for loss in self.losses if math.isfinite(loss)] or [math.inf]
        self.earlier, self.losses = recent, []
        if self.start is None:
            self.start = sorted(finite[:3])[len(finite[:3]) // 2]
        self.may_rise |= min(finite) < 0
        if self.may_rise:
            self.calm_until = update
            return None
        return self._judge_level(sorted(finite), update, rate)

    def go_on(self, update: int) -> None:
        """Forget the trouble, as the run has gone back to sound weights."""
        self.losses, self.earlier, self.levels = [], [], []
        self.calm_until, self.above, self.has_spiked, self.is_restored = update, 0, False, True

    def _loss_of_the_run(self, recent: list[float], update: int) -> Trouble:
        usual = _SPIKE * abs(min(self.best.values(), default=recent[0]))
        finite = [abs(loss) for loss in recent if math.isfinite(loss)]
        is_sudden = len(finite) < len(recent) and not (
            self.above or (finite and max(finite) > usual + self._ten_deviations)
        )
        sound = update - len(recent) + next((i for i, loss in enumerate(recent) if not math.isfinite(loss)), 0) - 1
        return Trouble(
            "not finite" if len(finite) < len(recent) else "explosion",
            sound if is_sudden else min(sound, self.calm_until),
            is_sudden,
        )

    @property
    def _ten_deviations(self) -> float:
        return 10 * self.scatter * math.sqrt(self.block)

    def _judge_level(self, ordered: list[float], update: int, rate: float) -> Trouble | None:
        count, start = len(ordered), self.start or 0.0
        level, quartiles = ordered[count // 2], ordered[3 * count // 4] - ordered[count // 4]
        octave = math.floor(math.log2(rate)) if rate > 0 else -999
        # Whatever was reached in the warm-up should hold at the peak.
        octave = 999 if update <= self.warmup else octave
        best = min((own for at, own in self.best.items() if at >= octave - 1), default=level)
        margin = max(_OF_THE_FALL * (start - best), _OF_THE_LEVEL * best, _DEVIATIONS * self.scatter)
        if self.is_restored and level - best > 2 * margin:  # Sound weights do no better, so the data has changed.
            self.best, best = {}, level
        self.is_restored = False
        self.has_spiked |= ordered[-1] > _SPIKE * start + self._ten_deviations
        is_dead = self.has_spiked and level > (1 - _CLEAR_FALL / 3) * start and best > (1 - _CLEAR_FALL) * start
        self.above = self.above + 1 if level - best > margin or is_dead else 0
        if level - best <= _CALM * margin and not is_dead:
            self.calm_until, self.has_spiked = update, False
            own = max(quartiles / math.sqrt(count), abs(level - self.levels[-1]) / 2 if self.levels else 0)
            self.scatter += (own - self.scatter) * (0.2 if self.scatter else 1)
        self.levels = [*self.levels[1 - _SMOOTHING :], level]
        if len(self.levels) == _SMOOTHING or not self.best:
            self.best[octave] = min(self.best.get(octave, math.inf), sum(self.levels) / len(self.levels))
        if self.above < _PATIENCE or level < min(
            self.levels[0], best + (self.levels[0] - best) * 0.7
        ):  # It is healing.
            return None
        return Trouble(
            "dead network" if level > (1 - _CLEAR_FALL / 3) * start > best or is_dead else "lasting rise",
            self.calm_until,
        )
