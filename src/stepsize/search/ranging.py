"""The range test: one short run whose rate rises until the loss gives way."""

import math
import os
import tempfile
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stepsize.schedules import Schedule, arguments, cyclical, one_cycle, piecewise
from stepsize.schedules.lengths import Length
from stepsize.search.model.observations import Floats, Job
from stepsize.search.model.posterior import after_sweep
from stepsize.search.settings import DEFAULT_RECIPE, rounded
from stepsize.trials import breakdown
from stepsize.trials.running import HARMLESS_PEAK, Train, call, may_be_divergence
from stepsize.trials.trial import Trial, TrialNotObeyedError

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_KNEE = 0.9  # The share of the loss's whole fall that marks where a higher rate stops paying.
_USUAL_RUN = 20  # Sweeps.
_DRAWS = 1024
_SMOOTHING = ((0.011, 8.0), (0.04, 7.0))  # A width as a share of the sweep, and the fall it needs in its own noise.
_BOUND_RATIO = 4.0


@dataclass(frozen=True, repr=False)
class RangeTestResult:
    """The outcome of a range test. Print it for a summary.

    Attributes:
        rates: The rates at which the loss was measured.
        losses: The loss at each.
        suggestion: A good peak for a decaying schedule. None if the curve shows nothing, like `bounds`.
        divergence: The rate at which the loss climbed back; None if it never did.
        bounds: The lower and upper rate for cyclical and one-cycle schedules.
        reason: Why there is no suggestion, or None.
        updates: The updates spent.
        run_steps: The length of the run that the suggestion is for, if it was given.
    """

    rates: tuple[float, ...]
    losses: tuple[float, ...]
    updates: int
    suggestion: float | None = None
    divergence: float | None = None
    bounds: tuple[float, float] | None = None
    reason: str | None = None
    run_steps: int | None = None

    @property
    def conclusive(self) -> bool:
        """Whether there is a suggestion."""
        return self.reason is None

    @property
    def schedule(self) -> Schedule | None:
        """A warm-up and linear decay at the suggested peak, over `run_steps` if that is known."""
        return None if self.suggestion is None else DEFAULT_RECIPE.with_peak(self.suggestion).over(self.run_steps)

    def cyclical(self, half_cycle: Length, **options: Any) -> Schedule:
        """Build a cyclical schedule between the bounds. `options` go to `ss.cyclical`."""
        lower, upper = self._bounds()
        return cyclical(upper, lower, half_cycle, **options)

    def one_cycle(self, **options: Any) -> Schedule:
        """Build a one-cycle schedule that rises from the lower bound to the upper. `options` go to `ss.one_cycle`."""
        lower, upper = self._bounds()
        return one_cycle(upper, **{"warmup_from": lower, **options})

    def _bounds(self) -> tuple[float, float]:
        if self.bounds is None:
            raise ValueError(f"The range test found no bounds, because {self.reason}")
        return self.bounds

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain data."""
        code = self.schedule and f"schedule = {self.schedule!r}{'' if self.run_steps else '.over(steps)'}"
        return {"conclusive": self.conclusive, "code": code, **vars(self)}

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the loss against the rate, with the suggestion and the bounds."""
        from stepsize.report.tuning import draw_range_test

        return draw_range_test(self.to_dict(), ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained `.html` report, or the plot as `.png` or `.svg`."""
        from stepsize.report.pages import save_range_test

        save_range_test(self.to_dict(), Path(path))

    def __repr__(self) -> str:
        if self.bounds is None:
            return f"No suggestion: {self.reason}"
        edge = f"diverges at {self.divergence:g}" if self.divergence else f"does not diverge up to {self.rates[-1]:g}"
        return (
            f"Suggested peak {self.suggestion:g}; the loss {edge}. "
            f"Bounds for cycles: {self.bounds[0]:g} to {self.bounds[1]:g}.\n{self.to_dict()['code']}"
        )


def sweep_schedule(steps: int, start: float, end: float, mode: str) -> Schedule:
    """Return the rising schedule, whose first update is at `start` and whose last is at `end`."""
    steps = arguments.count("steps", steps)
    if steps < 3:
        raise ValueError(f"steps={steps} is too few for a range test: take about 100.")
    if not arguments.positive("start", start) < arguments.positive("end", end):
        raise ValueError(f"start={start:g} must be below end={end:g}: the rate rises.")
    shape = arguments.one_of("exponential", "linear")("mode", mode)
    return piecewise([(0, start), (steps - 1, end)], shape).over(steps)


def planned_run(steps: int, run_steps: int | None, steps_per_epoch: int | None) -> Job:
    """Describe the run that a range test of `steps` updates is to suggest a peak for."""
    if run_steps is None:
        return Job(_USUAL_RUN * steps)
    run_steps = arguments.count("run_steps", run_steps)
    return Job(run_steps, steps_per_epoch and run_steps / arguments.count("steps_per_epoch", steps_per_epoch))


def _smoothed(losses: Floats, width: float) -> tuple[Floats, float]:
    """Return the smoothed curve, and the factor by which its noise has shrunk."""
    reach = math.ceil(3 * width)
    kernel = np.exp(-0.5 * (np.arange(-reach, reach + 1) / width) ** 2)
    kernel /= kernel.sum()
    return np.convolve(np.pad(losses, reach, mode="symmetric"), kernel, mode="valid"), float(np.linalg.norm(kernel))


class Landmarks(NamedTuple):
    """In octaves: where most of the loss's fall is done, its last good rate, and where it relapses, if it does."""

    knee: float
    last_good: float
    relapse: float | None


def landmarks(
    rates: Sequence[float], losses: Sequence[float], planned: int, least_fall: float = 0.0
) -> Landmarks | str:
    """Read a curve that was to have `planned` points, or say why it shows nothing.

    Only differences between losses are used, so an offset or a scale changes nothing.
    """
    y, x = np.array(losses, float), np.log2(rates)
    finite = np.isfinite(y)
    if finite[:3].sum() < 2:
        return "the loss is not finite even at the lowest rates. Lower start, or look for NaN in the data."
    first = float(np.median(y[finite][: max(planned // 12, 1)]))
    extent = first - y[finite].min()
    y = np.where(finite, y - first, np.inf).clip(max=2 * extent)  # How far a loss blew up says nothing.
    calm = np.array(losses)[: max(int(y.argmin()) + 1, 10)]
    bends = np.abs(np.diff(calm[np.isfinite(calm)], 2))
    noise = 0.6 * float(np.median(bends)) if len(bends) > 6 else 0.0
    for share, needed in _SMOOTHING:
        smooth, quieter = _smoothed(y, share * planned)
        if (fall := -smooth.min()) > max(needed * quieter * noise, least_fall, 0):
            break
    else:
        return (
            "the loss never fell by more than its noise. Check that the model can learn, widen start and end, "
            "or use tune(), which needs no early fall."
        )

    lowest = int(smooth.argmin())
    cut_short = len(y) < planned or not finite[-1]
    # What follows a run that was lost is lost too, which the judge needs to see.
    edge = breakdown.relapse(np.pad(y, (0, 3 * cut_short), constant_values=2 * extent))
    edge = min(max(edge, lowest + 1), len(y) - 1) if edge is not None else len(y) - 1 if cut_short else None
    if edge is None and lowest == len(y) - 1 and np.interp(x[-1] - 1, x, smooth) - smooth[-1] > 0.35 * fall:
        return f"the loss is still falling fast at the highest rate, {rates[-1]:g}. Raise end."
    level = -_KNEE * fall
    after = int(np.argmax(smooth <= level))
    pair = [after, max(after - 1, 0)]
    knee = float(np.interp(level, smooth[pair], x[pair]))
    last_good = float(x[np.flatnonzero(smooth[: edge and max(edge, after + 1)] <= level)[-1]])
    return Landmarks(knee, last_good, None if edge is None else float(x[edge]))


def read_curve(
    rates: Sequence[float], losses: Sequence[float], job: Job, *, run_steps: int | None, planned: int, updates: int,
    least_fall: float = 0.0,
) -> RangeTestResult:  # fmt: skip
    """Suggest a peak for a job from a curve, by the model that `tune` uses."""
    result = RangeTestResult(tuple(rates), tuple(losses), updates, run_steps=run_steps)
    if isinstance(found := landmarks(rates, losses, planned, least_fall), str):
        warnings.warn(f"The range test has no suggestion: {found}", stacklevel=3)
        return replace(result, reason=found)
    # On a long flat stretch the sweep survives rates that a real run would not, so the upper bound stays near.
    upper = min(found.last_good, found.knee + 2)
    steps = round(updates * planned / len(rates))
    advice = after_sweep(job, steps, found.knee, found.relapse, _DRAWS).advice(highest=upper)
    return replace(
        result,
        suggestion=rounded(advice.octave),
        divergence=None if found.relapse is None else rounded(found.relapse, 3),
        bounds=(rounded(upper) / _BOUND_RATIO, rounded(upper)),
    )


def range_test(
    train: Train,
    steps: int = 100,
    *,
    start: float = 1e-7,
    end: float = 10.0,
    mode: str = "exponential",
    seed: int = 0,
    run_steps: int | None = None,
    steps_per_epoch: int | None = None,
) -> RangeTestResult:
    """Run `train` once at a rising rate, and suggest a peak from the losses that it reports.

    This is a quick look: how the best peak depends on the run's length is foretold, where `tune` measures it.

    Args:
        train: The function that `tune` takes. It must call `trial.report(loss)` at every update.
        steps: The most updates to take.
        start: The first rate.
        end: The last rate.
        mode: `"exponential"` or `"linear"`.
        seed: The trial's seed.
        run_steps: The length of the run that the peak is for. Left out, it is taken to be 20 times `steps`.
        steps_per_epoch: The updates in one pass over the data, which with `run_steps` foretells overfitting.
    """
    schedule = sweep_schedule(steps, start, end, mode)
    job = planned_run(steps, run_steps, steps_per_epoch)
    trial = _run(train, schedule, seed)
    if not trial.losses:
        raise TrialNotObeyedError("train() reported no loss: a range test needs trial.report(loss) at every update.")
    trial._check_obeyed(diverged=trial.stopped or not math.isfinite(trial.losses[-1]))
    count = len(trial.losses)
    job = job if steps_per_epoch else planned_run(steps, run_steps, trial.steps_per_epoch)
    rates = schedule(range(count)).tolist()
    return read_curve(rates, trial.losses, job, run_steps=run_steps, planned=trial.steps, updates=count)


def _run(train: Train, schedule: Schedule, seed: int) -> Trial:
    """Run a sweep. An error in it counts as divergence if as many updates go through at a peak that does nothing."""
    with tempfile.TemporaryDirectory(prefix="stepsize-") as folder:
        trial = Trial(schedule, seed, Path(folder, "sweep"), scratch=True)
        try:
            call(train, trial)
        except Exception as error:
            if not (trial.losses and may_be_divergence(error)):
                raise
            call(train, Trial(schedule.with_peak(HARMLESS_PEAK / 2), seed, Path(folder, "control"), scratch=True))
            trial.stopped = True
    return trial
