"""The one judge of whether a run has broken down.

A run is *lost* when its loss is no longer finite or has exploded. That holds for any job, so a search ends such a
trial. A run has *relapsed* when its loss has given back much of its fall. That is a fault only where the loss is
meant to fall, which a GAN's or a policy's is not, so it is reported and never ends a trial.
"""

import math
import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

type Floats = NDArray[np.float64]

FEWEST_LOSSES = 6
"""A shorter curve has no shape to judge."""
_IN_A_ROW = 3  # Mixed precision survives a stray overflow.
_EXPLOSION = 1000
_LONGEST_WINDOW = 201
_NOT_FINITE = re.compile(r"\b(nans?|infs?|infinity|non-?finite|not finite|found invalid values)\b", re.IGNORECASE)


def is_tame(loss: float) -> bool:
    """Whether a loss is too small to be part of an explosion."""
    return -_EXPLOSION <= loss <= _EXPLOSION


def is_lost(losses: Sequence[float], warmup: int = 0) -> bool:
    """Whether the latest losses are beyond repair. It takes constant time, so it can be asked at every update.

    A loss that starts near zero may grow by any factor as the job learns, so an explosion is measured against 1 at
    least. One during warm-up may still heal, and a policy's loss may sink far by right: these have to be far larger.
    """
    if len(losses) < _IN_A_ROW or is_tame(losses[-1]):
        return False
    farthest = max(1, abs(losses[0])) * _EXPLOSION**2
    ceiling = farthest / _EXPLOSION if len(losses) > warmup else farthest
    return not any(math.isfinite(loss) and -farthest <= loss <= ceiling for loss in losses[-_IN_A_ROW:])


def names_non_finite(error: BaseException) -> bool:
    """Whether an error says that it met NaN or infinity, as those of metrics and samplers do."""
    complains = isinstance(error, ValueError | RuntimeError) and _NOT_FINITE.search(str(error))
    return isinstance(error, OverflowError | FloatingPointError) or bool(complains)


def window(count: int, share: float) -> int:
    """Return an odd number of losses that is about this share of a curve."""
    return int(np.clip(share * count, 3, _LONGEST_WINDOW)) | 1


def running_median(values: Floats, width: int) -> Floats:
    """Return the median around each value."""
    from scipy import ndimage

    return np.asarray(ndimage.median_filter(values, size=width, mode="mirror"))


def noise(losses: Floats, width: int) -> Floats:
    """Return the noise around each loss, about one standard deviation, whatever the trend and a few outliers do."""
    return running_median(np.pad(np.abs(np.diff(losses, 2)), 1, "edge"), max(width, 21)) / 1.65


def relapse(
    losses: Floats, *, of_the_fall: float = 0.5, least_share: float = 0.0, least_rise: float = 0.0
) -> int | None:
    """Return the index from which finite losses stay well above their best, if they do.

    Args:
        losses: The curve.
        of_the_fall: The share of their fall that a rise must exceed.
        least_share: And this share of the best loss.
        least_rise: And this amount.
    """
    if len(losses) < FEWEST_LOSSES:
        return None
    width = window(len(losses), 0.05)
    smooth = running_median(losses, width)
    best = int(np.argmin(smooth))
    start, low, final = losses[0], smooth[best], min(smooth[-1], np.median(losses[-width:]))
    scatter = noise(losses[: max(best + 2, FEWEST_LOSSES)], 5 * width)[best] if best else 0
    margin = max(of_the_fall * (start - low), 5 * scatter, least_share * abs(low), least_rise)
    if final - low <= margin or (best <= width and final < 2 * np.median(losses[:width])):
        return None
    return best + int(np.flatnonzero(smooth[best:] - low <= margin / 2)[-1]) + 1
