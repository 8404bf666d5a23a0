"""The judge of a breakdown, for a run that is under way and could still be saved.

Losses are taken in blocks, each about a hundredth of the run. A run is in trouble when it is lost, when the medians of
some blocks in a row lie well above the best so far, or when it has spiked and is no better than untrained since. A loss
that is not meant to fall, as a policy's or a GAN's, may go below zero, and is then never judged by its level.
One that rises from the very start may be such a loss too, so it has to rise tenfold, or go flat.
"""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from stepsize.trials import breakdown

type Cause = Literal["not finite", "explosion", "lasting rise", "dead network"]
_BLOCKS, _SHORTEST, _LONGEST, _UNKNOWN_LENGTH = 100, 8, 256, 32
_SMOOTHING, _PATIENCE = 3, 3  # Blocks.
# A rise counts once it exceeds all these: shares of the fall so far and of the best level, and deviations of a block.
_OF_THE_FALL, _OF_THE_LEVEL, _DEVIATIONS = 0.08, 0.3, 3.0
_CALM = 0.5  # Of that margin.
_CLEAR_FALL, _AS_UNTRAINED = 0.15, 0.1  # Shares of the first level.
_EARLY, _WILD = 20, 10.0  # Blocks; times the first level.
_FLAT = 0.1  # Of the usual deviation.
_HEALING = 0.7  # What remains of a rise that is going away.
_SPIKE = 2.0  # Times the level.
_BANDS, _ANY_RATE = 4, 999  # In an octave of the rate; the band of the warm-up.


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
        may_rise: Whether the loss may rise by right, so that only a lost run is trouble; None if that is not known.
        start: The level of the first losses.
        losses: Those of the block under way, and `earlier` the last few before it.
        levels: The medians of the latest blocks.
        best: The best level in each band of the rate, and `band` the latest. A restart is judged at its own rate.
        scatter: The usual deviation of a block's median.
        calm_until: The end of the latest block that was near the best level.
        above: For how many blocks the level has been too high.
        has_spiked: Whether a loss has been far above the untrained one since the last calm block.
        rose_at_once: Whether the loss rose before it had clearly fallen.
        troubled: In the first block after the run has gone back, the level from which the trouble is still there.
        accepted: The highest level that healthy weights have shown, on harder data. No rise to it is trouble.
        ceiling: The highest level that is no rise.
    """

    block: int
    warmup: int = 0
    may_rise: bool | None = None
    start: float | None = None
    losses: list[float] = field(default_factory=list)
    earlier: list[float] = field(default_factory=list)
    levels: list[float] = field(default_factory=list)
    best: dict[int, float] = field(default_factory=dict)
    band: int = _ANY_RATE
    scatter: float = 0.0
    calm_until: int = 0
    above: int = 0
    has_spiked: bool = False
    rose_at_once: bool = False
    troubled: float | None = None
    accepted: float = 0.0
    ceiling: float | None = None

    @classmethod
    def for_a_run(cls, total: int | None, warmup: int, *, may_rise: bool | None = None) -> Monitor:
        """Return a monitor whose patience suits a run's length."""
        return cls(min(max(total // _BLOCKS, _SHORTEST), _LONGEST) if total else _UNKNOWN_LENGTH, warmup, may_rise)

    @property
    def level(self) -> float | None:
        """That of the latest block."""
        return self.levels[-1] if self.levels else None

    @property
    def is_calm(self) -> bool:
        """Whether even the very latest losses are no higher than they should be."""
        latest = (self.earlier + self.losses)[-3:]
        if self.may_rise or self.rose_at_once or self.ceiling is None:
            return True
        return bool(latest) and not self.above and _first_level(latest) <= self.ceiling + _DEVIATIONS * self.scatter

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
            self.start = _first_level(finite)
        if min(finite) < 0:
            self.may_rise = True
        if self.may_rise:
            self.calm_until = update
            return None
        return self._judge_level(finite, update, rate)

    def go_on(self, update: int, level: float | None = None) -> None:
        """Forget the trouble, as the run has gone back to sound weights, which had this level or else the first."""
        level = (self.start or 0.0) if level is None else level
        # Only weights that were as good as any can show that the data has changed.
        can_tell = self.above and level <= (self.ceiling or 0.0)
        self.troubled = (level + self.levels[-1]) / 2 if can_tell else None
        if self.rose_at_once:  # It turned out to be trouble.
            self.may_rise, self.rose_at_once = False, False
        self.losses, self.earlier, self.levels = [], [], []
        self.calm_until, self.above, self.has_spiked = update, 0, False

    def _loss_of_the_run(self, recent: list[float], update: int) -> Trouble:
        finite = [abs(loss) for loss in recent if math.isfinite(loss)]
        if len(finite) == len(recent):
            return Trouble("explosion", min(update - len(recent), self.calm_until))
        sound = update - len(recent) + [*map(math.isfinite, recent)].index(False) - 1
        usual = abs(self.levels[-1] if self.levels else min(finite, default=0))
        if self.above or max(finite, default=0) > self._spike_above(usual):
            return Trouble("not finite", min(sound, self.calm_until))
        return Trouble("not finite", sound, is_sudden=True)

    def _spike_above(self, level: float) -> float:
        return _SPIKE * (level + _DEVIATIONS * self.scatter * math.sqrt(self.block))

    def _judge_level(self, losses: list[float], update: int, rate: float) -> Trouble | None:
        ordered, first = sorted(losses), _first_level(losses)
        start, level = self.start or 0.0, ordered[len(ordered) // 2]
        # What was reached in the warm-up should hold at any rate.
        band = _ANY_RATE if update <= self.warmup else math.floor(_BANDS * math.log2(max(rate, 1e-30)))
        if band > self.band + 1:  # A restart.
            self.levels = []
        self.band = band
        best = min((own for at, own in self.best.items() if at >= band - 1), default=level)
        best = max(best, self.accepted)
        margin = max(_OF_THE_FALL * (start - best), _OF_THE_LEVEL * best, _DEVIATIONS * self.scatter)
        # The very first loss counts too, since one update at too high a rate can spoil the weights again.
        if self.troubled is not None and min(level, first, losses[0]) > max(self.troubled, best + margin):
            self.accepted = best = level  # Sound weights do no better, so the data has changed.
        has_fallen = start - best > max(_CLEAR_FALL * start, _DEVIATIONS * self.scatter)
        is_untrained = abs(level - start) < _AS_UNTRAINED * start
        self.has_spiked |= ordered[-1] > self._spike_above(start)
        is_too_high = level - best > margin or (
            self.has_spiked and is_untrained and not has_fallen and update <= _EARLY * self.block
        )
        self.ceiling = best + margin
        self.troubled, self.above = None, self.above + 1 if is_too_high else 0
        if not is_too_high and level - best <= _CALM * margin:
            self._take_as_calm(ordered, update)
        self.levels = [*self.levels[1 - _SMOOTHING :], level]
        if len(self.levels) == _SMOOTHING or not self.best:
            self.best[band] = min(self.best.get(band, math.inf), sum(self.levels) / len(self.levels))

        if min(self.above, len(self.levels)) < _PATIENCE or level - best < _HEALING * (self.levels[0] - best):
            return None
        if _deviation(ordered) < _FLAT * self.scatter or (is_untrained and (has_fallen or self.has_spiked)):
            return Trouble("dead network", self.calm_until)
        self.rose_at_once |= self.may_rise is None and not has_fallen and self.calm_until <= _EARLY * self.block
        return None if self.rose_at_once and level < _WILD * start else Trouble("lasting rise", self.calm_until)

    def _take_as_calm(self, ordered: list[float], update: int) -> None:
        deviation = max(
            _deviation(ordered), abs(ordered[len(ordered) // 2] - self.levels[-1]) / 2 if self.levels else 0
        )
        self.scatter += (deviation - self.scatter) * (0.2 if self.scatter else 1)
        self.calm_until, self.has_spiked = update, False


def _first_level(losses: list[float]) -> float:
    """The level before the weights have moved far."""
    return sorted(losses[:3])[len(losses[:3]) // 2]


def _deviation(ordered: list[float]) -> float:
    """That of the median of some losses, from their quartiles."""
    count = len(ordered)
    return (ordered[3 * count // 4] - ordered[count // 4]) / math.sqrt(count)
