"""What the warm-up and the batch size do to a run's schedule."""

from contextlib import suppress

import numpy as np

from stepsize.schedules import Schedule

_LONGEST_WARMUPS = (0.6, 0.5, 0.4, 0.3, 0.2, 0.1, 0.05)


def own_warmup(recipe: Schedule) -> float:
    """Return the share of its run for which a schedule warms up."""
    return float(f"{recipe.warmup_steps / (recipe.total or 1):.3g}")


def longest_warmup(recipe: Schedule) -> float:
    """Return the largest share of warm-up worth trying that the schedule's other phases leave room for."""
    for share in _LONGEST_WARMUPS if "warmup" in recipe.arguments() else ():
        with suppress(ValueError):
            warmed_up(recipe, share)
            return share
    raise ValueError(f"{recipe} has no warmup= of its own that could be tuned: leave it out of the settings.")


def warmed_up(recipe: Schedule, warmup: float) -> Schedule:
    """Return a schedule with another warm-up, in updates or, below 1, as a share of the run."""
    return recipe.replace(warmup=int(warmup) if warmup >= 1 or not warmup else f"{100 * warmup:.6g}%")


def stretched(schedule: Schedule, steps: int, steps_per_epoch: int | None) -> Schedule:
    """Return the same shape over another number of updates, in its own plain form if that gives the shape."""
    if (scaled := schedule.shrink(steps)) is schedule:
        return schedule
    with suppress(ValueError):
        plain = schedule.over(steps, steps_per_epoch=steps_per_epoch if schedule.span.steps_per_epoch else None)
        probes = np.linspace(0, steps, 64).astype(int)
        ratio = steps / (schedule.total or steps)
        if abs(plain.warmup_steps - ratio * schedule.warmup_steps) <= max(ratio, 1) and np.allclose(
            plain(probes), scaled(probes), rtol=0, atol=0.02 * (schedule.peak or 0)
        ):
            return plain
    return scaled
