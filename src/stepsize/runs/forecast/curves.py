"""The runs that a forecast rests on, and the checks that they can carry one."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from stepsize.runs.reading import read
from stepsize.runs.recovery import recover
from stepsize.runs.recovery.trace import Trace
from stepsize.runs.run import Floats, Ints, Run, Series
from stepsize.schedules import Schedule, constant, parse

type Source = Run | str | os.PathLike[str] | tuple[Schedule | str, Run] | tuple[Schedule | str, ArrayLike, ArrayLike]

LONGEST_RUN = 20_000_000
PEAK_TOLERANCE = 0.05
_FEWEST_LOSSES = 8
_MOST_POINTS = 200
_EARLY_SHARE = 0.1  # Of the shortest run. The loss follows no power law yet.


class UnsupportedForecastError(ValueError):
    """The runs given cannot support the forecast that was asked for. The message says which run would."""


@dataclass(frozen=True, eq=False)
class Curve:
    """One run: the rate of every update, and the loss after some numbers of updates."""

    name: str
    rates: Floats
    steps: Ints
    losses: Floats

    @property
    def peak(self) -> float:
        """The highest rate."""
        return float(self.rates.max())

    @property
    def warmup(self) -> int:
        """The first update at the peak."""
        return int(np.argmax(self.rates))


def as_steps(steps: ArrayLike) -> Ints:
    """Check counts of finished updates."""
    counts = np.asarray(steps, float)
    if not np.all((counts >= 0) & (counts % 1 == 0)):
        raise ValueError("steps must be whole numbers of finished updates, from 0 on.")
    if counts.max(initial=0) > LONGEST_RUN:
        raise ValueError(f"steps go up to {counts.max():,.0f}, and the limit is {LONGEST_RUN:,} updates.")
    return counts.astype(np.int64)


def gather(sources: Iterable[Source], warmup: int | str | None) -> tuple[list[Curve], str]:
    """Return the part of each run that the law can describe, and the name of the loss."""
    given = [sources] if isinstance(sources, Run | str | os.PathLike) else list(sources)
    parts = [_schedule_and_run(source) for source in given]
    if not parts:
        raise ValueError("No runs were given: pass a list of runs, or of (schedule, steps, losses).")
    use_validation = all(_has_validation(run) for _, run in parts)
    losses = [_loss_of(run, use_validation) for _, run in parts]
    curves = [
        _curve(run.name or f"run {number}", _rates(schedule, run, int(loss.steps[-1]), warmup), loss)
        for number, ((schedule, run), loss) in enumerate(zip(parts, losses, strict=True), start=1)
    ]
    low, high = (pick(curves, key=lambda curve: curve.peak) for pick in (min, max))
    if low.peak < (1 - PEAK_TOLERANCE) * high.peak:
        raise UnsupportedForecastError(
            f"The runs have different peaks, {low.peak:.3g} ({low.name}) and {high.peak:.3g} ({high.name}). "
            "The law holds at one peak: fit only runs that share it."
        )
    early = _EARLY_SHARE * min(curve.steps[-1] for curve in curves)
    fitted = [_part_to_fit(curve, early) for curve in curves]
    for curve, (_, run) in zip(fitted, parts, strict=True):
        _refuse_if_rising(curve)
        for series in () if use_validation else run.validation.values():
            _refuse_if_rising(_curve(f"{curve.name} ({series.name})", curve.rates, series))
    return fitted, losses[0].name


def _schedule_and_run(source: Any) -> tuple[Schedule | None, Run]:
    match source:
        case Run():
            return None, source
        case str() | os.PathLike():
            return None, read(source)
        case (schedule, Run() as run):
            return parse(schedule), run
        case (schedule, steps, losses):
            steps, losses = as_steps(steps), np.asarray(losses, float)
            if steps.ndim != 1 or steps.shape != losses.shape:
                raise ValueError(f"steps and losses must be lists of one length, not {steps.shape} and {losses.shape}.")
            order = np.argsort(steps, kind="stable")
            return parse(schedule), Run("", loss=Series("loss", steps[order], losses[order]))
    raise TypeError(f"Expected a list of runs, paths or (schedule, steps, losses), but it holds {source!r:.80}.")


def _has_validation(run: Run) -> bool:
    return any(len(series) >= 1.5 * _FEWEST_LOSSES or not run.loss for series in run.validation.values())


def _loss_of(run: Run, use_validation: bool) -> Series:
    if run.unit == "epoch":
        raise ValueError(f"{run.name} counts epochs: read it with steps_per_epoch= (--steps-per-epoch).")
    if use_validation and len(run.validation) > 1:
        names = ", ".join(map(repr, run.validation))
        raise ValueError(f"{run.name} has several validation losses: {names}. Name one with loss= (--loss).")
    if not (loss := next(iter(run.validation.values())) if use_validation else run.loss):
        raise ValueError(f"{run.name or 'A run'} lacks the loss to be fitted: give runs that all log the same one.")
    as_steps(loss.steps)
    return loss


def _rates(schedule: Schedule | None, run: Run, total: int, warmup: int | str | None) -> Floats:
    updates = range(max(total, 1))
    if schedule is not None:
        return schedule(updates)
    if not run.rate:
        raise ValueError(
            f"{run.name} has no learning rate: name its column with rate= (--rate), "
            "or give the schedule that it followed, as (schedule, run) (--followed)."
        )
    trace = Trace(run.steps, run.rates)
    found = recover(trace, run.planned).schedule
    rates = found(updates) if found else np.interp(updates, run.steps, run.rates)
    if trace.warmup_end or (found and found.warmup_steps > 1):
        return rates
    if warmup is not None:
        steps = constant(warmup=warmup).over(run.planned or total).warmup_steps
        rates[:steps] = constant(rates[min(steps, len(rates) - 1)], warmup=steps)(updates[:steps])
        return rates
    if len(trace) > 1 and run.steps[0] > max(3 * np.median(np.diff(run.steps)), 0.02 * total):
        raise ValueError(
            f"{run.name} logs no rate before step {run.steps[0]:,}, so its warm-up is unknown: "
            "give its length, or 0, with warmup= (--warmup)."
        )
    return rates


def _curve(name: str, rates: Floats, loss: Series) -> Curve:
    finite = np.isfinite(loss.values)
    if not finite[-1]:
        raise UnsupportedForecastError(f"{name} diverged: its last loss is {loss.values[-1]}. Leave it out.")
    if not rates.any():
        raise UnsupportedForecastError(f"{name} has a rate of zero throughout. Leave it out.")
    return Curve(name, rates, loss.steps[finite], loss.values[finite])


def _part_to_fit(curve: Curve, early: float) -> Curve:
    """Drop the start of a run, and average a loss that was logged more often than the fit needs."""
    kept = curve.steps >= max(curve.warmup, early, 1)
    steps, losses = curve.steps[kept], curve.losses[kept]
    if len(steps) < _FEWEST_LOSSES:
        raise UnsupportedForecastError(
            f"{curve.name} has only {len(steps)} of the {_FEWEST_LOSSES} losses that a fit needs after the warm-up "
            "and the first tenth: log the loss more often, or train for longer."
        )
    if len(steps) > _MOST_POINTS:
        firsts = np.linspace(0, len(steps), _MOST_POINTS, endpoint=False).astype(np.int64)
        counts = np.diff(firsts, append=len(steps))
        steps, losses = np.add.reduceat(steps, firsts) // counts, np.add.reduceat(losses, firsts) / counts
    if losses.min() <= 0:
        raise UnsupportedForecastError(
            f"{curve.name} has a loss of {losses.min():g}, and the law is for losses above zero: add a constant."
        )
    return Curve(curve.name, curve.rates, steps, losses)


def _refuse_if_rising(curve: Curve) -> None:
    """Refuse a loss that ends clearly above where it once was at the same rate or a higher one."""
    if len(curve.steps) < 4:
        return
    rows = max(len(curve.steps) // 10, 3 if len(curve.steps) > 8 else 1) | 1
    smooth = ndimage.median_filter(curve.losses, size=rows, mode="mirror")
    final = np.quantile(curve.losses[-rows:], 0.25, method="lower")  # A spike at the very end is not a trend.
    rates = curve.rates[np.clip(curve.steps - 1, 0, len(curve.rates) - 1)]
    best = int(np.argmin(np.where(rates >= 0.99 * rates[-rows:].max(), smooth, np.inf)))
    # The standard deviation of the second half, from its second differences, which a trend does not affect.
    noise = np.median(np.abs(np.diff(curve.losses[(len(smooth) - 2) // 2 :], 2))) / 1.65
    if final - smooth[best] > max(6 * noise / np.sqrt(rows), 0.005 * abs(smooth[best])):
        raise UnsupportedForecastError(
            f"The loss of {curve.name} rises, from {smooth[best]:.4g} at step {curve.steps[best]:,} to "
            f"{final:.4g}: the run overfits or diverges, which the law does not describe. "
            "Compare schedules by training, with stepsize tune."
        )
