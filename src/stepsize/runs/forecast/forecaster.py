"""Forecasts from a fitted law."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, overload

import numpy as np
from numpy.typing import ArrayLike

from stepsize.runs.forecast.curves import PEAK_TOLERANCE, Curve, Source, UnsupportedForecastError, as_steps, gather
from stepsize.runs.forecast.estimate import estimate
from stepsize.runs.forecast.law import PARAMETERS, History
from stepsize.runs.run import Floats, Ints
from stepsize.schedules import Schedule, parse, picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_NINETY_PERCENT = 1.645
# What the law itself gets wrong, as shares of the gain from decay and of the gain beyond the fitted runs.
_DECAY_ERROR, _EXTRAPOLATION_ERROR = 0.07, 0.15
_NEW_RUN_SCATTER = 1.5  # A fit absorbs some of its own runs' noise, and none of a new run's.
_LONE_RUN_ERROR = 3.0  # With nothing to compare it to, the gain from a decay is hard to tell from that of time.
_FURTHEST = 20
_DEEP_DECAY = 0.6  # Runs that fell to this share of the peak show what any decay does.
_WORST_MISFIT = 0.25  # Of the fall in loss.
_STEPS_AT_ONCE = 20_000


@dataclass(frozen=True)
class Candidate:
    """A schedule's place in a ranking.

    Attributes:
        schedule: The schedule, with its peak and total filled in.
        loss: Its forecast final loss.
        low: The lower end of that loss's 90% band.
        high: The upper end.
        close_to_best: Whether its gap to the best is within the error of that gap. True for the best itself.
    """

    schedule: Schedule
    loss: float
    low: float
    high: float
    close_to_best: bool


@dataclass(frozen=True)
class _Forecast:
    """Losses, and for each a row of independent errors in standard deviations; the last is the run's own noise."""

    losses: Floats
    errors: Floats

    @property
    def band(self) -> tuple[Floats, Floats]:
        margin = _NINETY_PERCENT * np.linalg.norm(self.errors, axis=1)
        return np.maximum(self.losses - margin, 0), self.losses + margin


class Forecaster:
    """The multi-power law, fitted to some runs. `fit` makes one.

    A schedule without a peak takes that of the runs. Every method raises `UnsupportedForecastError`
    for a schedule with another peak, one that decays if no run did, or one over 20 times as long.

    Attributes:
        peak: The peak rate that the runs share.
        warmup: The updates in their warm-up.
        longest: The updates in the longest run.
        loss_name: Which loss was fitted.
        error: The mean absolute miss on the fitted runs.
        parameters: L0, A, alpha, B, C, beta and gamma, for rates written as (rate / peak)^0.75.
    """

    def __init__(self, curves: Sequence[Curve], loss_name: str) -> None:
        self._curves = curves
        self.loss_name = loss_name
        self.peak = statistics.median_high(curve.peak for curve in curves)
        self.warmup = statistics.median_high(curve.warmup for curve in curves)
        self.longest = max(len(curve.rates) for curve in curves)
        history = History.joined([History.of(curve.rates / self.peak, curve.steps) for curve in curves])
        losses = np.concatenate([curve.losses for curve in curves])
        self._estimate = estimate(history, losses)
        self._log_areas = history.log_area.min(), history.log_area.max()
        self._lowest_share = min(_lowest_share_seen(curve) for curve in curves)
        self.parameters = dict(zip(PARAMETERS, self._estimate.parameters.tolist(), strict=True))
        fitted = history.losses(self._estimate.parameters)[0]
        self.error = float(np.mean(np.abs(fitted - losses)))
        if self.error > _WORST_MISFIT * np.ptp(fitted) or not np.ptp(losses):
            raise UnsupportedForecastError(
                f"The law does not describe these runs: it misses them by {self.error:.3g}, and explains a fall of "
                f"only {np.ptp(fitted):.3g}. Give runs that differ in nothing but the schedule, with a loss that "
                "still falls and is measured on enough data to be smooth."
            )

    @overload
    def predict(self, schedule: Schedule | str, steps: int | None = None) -> float: ...
    @overload
    def predict(self, schedule: Schedule | str, steps: Sequence[int] | Ints) -> Floats: ...
    def predict(self, schedule: Schedule | str, steps: ArrayLike | None = None) -> Any:
        """Forecast the loss of a run that follows `schedule`, after each number of updates in `steps`.

        One number gives a float, and is also the total of a schedule that has none. Without
        `steps`, this is the final loss.
        """
        return _like_steps(self._forecast(*self._resolve(schedule, steps)).losses, steps)

    @overload
    def band(self, schedule: Schedule | str, steps: int | None = None) -> tuple[float, float]: ...
    @overload
    def band(self, schedule: Schedule | str, steps: Sequence[int] | Ints) -> tuple[Floats, Floats]: ...
    def band(self, schedule: Schedule | str, steps: ArrayLike | None = None) -> tuple[Any, Any]:
        """Return the losses between which such a run should lie, nine times in ten. Arguments as for `predict`."""
        low, high = self._forecast(*self._resolve(schedule, steps)).band
        return _like_steps(low, steps), _like_steps(high, steps)

    def rank(self, schedules: Iterable[Schedule | str], steps: int | None = None) -> list[Candidate]:
        """Order schedules by their final loss, the best first.

        Args:
            schedules: The candidates.
            steps: The total of those that have none. Left out, it is that of the longest run fitted.
        """
        resolved = [self._complete(schedule, steps) for schedule in schedules]
        ends = [(schedule, self._forecast(*self._resolve(schedule, None))) for schedule in resolved]
        ends.sort(key=lambda end: float(end[1].losses[0]))
        ranking = []
        for schedule, end in ends:
            best = ends[0][1]
            # What the two forecasts get wrong alike cancels in their gap, but each run has noise of its own.
            gap_error = np.hypot(np.linalg.norm(end.errors - best.errors), end.errors[0, -1])
            loss, low, high = (float(values[0]) for values in (end.losses, *end.band))
            ranking.append(
                Candidate(schedule, loss, low, high, bool(loss - best.losses[0] <= _NINETY_PERCENT * gap_error))
            )
        return ranking

    def curve(self, schedule: Schedule | str, points: int = 200) -> dict[str, list[float]]:
        """Return a whole forecast as columns: `step`, `loss`, `low` and `high`, from where the fitted runs start."""
        schedule = self._complete(schedule, None)
        total = schedule.total or 0
        first = max(min(int(curve.steps[0]) for curve in self._curves), schedule.warmup_steps)
        steps = np.unique(np.linspace(min(first, total), total, points).round().astype(np.int64))
        forecast = self._forecast(schedule, as_steps(steps))
        columns = zip(("step", "loss", "low", "high"), (steps, forecast.losses, *forecast.band), strict=True)
        return {name: values.tolist() for name, values in columns}

    def plot(self, schedules: Iterable[Schedule | str] = (), ax: Axes | None = None) -> Axes:
        """Draw the fitted runs, and the forecast of each schedule with its band."""
        from stepsize.report.runs import draw_forecast

        seen = [(curve.steps, curve.losses) for curve in self._curves]
        forecasts = {picture.label(parse(schedule)): self.curve(schedule) for schedule in schedules}
        return draw_forecast(seen, forecasts, self.loss_name, ax)

    def __repr__(self) -> str:
        return f"<Forecaster of {len(self._curves)} runs at peak {self.peak:.3g}, mean miss {self.error:.3g}>"

    def _complete(self, schedule: Schedule | str, total: int | None) -> Schedule:
        schedule = parse(schedule).with_default_peak(self.peak)
        return schedule.over(self.longest if total is None else total) if schedule.total is None else schedule

    def _resolve(self, schedule: Schedule | str, steps: ArrayLike | None) -> tuple[Schedule, Ints]:
        if steps is None:
            schedule = self._complete(schedule, None)
            return schedule, as_steps([schedule.total or 0])
        counts = as_steps(steps)
        if counts.ndim == 0:
            return self._complete(schedule, int(counts)), counts.ravel()
        return parse(schedule).with_default_peak(self.peak), counts.ravel()

    def _forecast(self, schedule: Schedule, steps: Ints) -> _Forecast:
        shares = self._supported_shares(schedule, int(steps.max(initial=1)))
        pieces = np.array_split(steps, len(steps) // _STEPS_AT_ONCE + 1)
        losses, errors = zip(*(self._evaluate(History.of(shares, piece)) for piece in pieces), strict=True)
        forecast = _Forecast(np.concatenate(losses), np.concatenate(errors))
        if np.any(forecast.losses <= 0):
            raise UnsupportedForecastError(f"The law falls below zero for {schedule}: add a run more like it.")
        return forecast

    def _evaluate(self, history: History) -> tuple[Floats, Floats]:
        losses, slopes = history.losses(self._estimate.parameters)
        a, alpha, b = (self.parameters[name] for name in ("A", "alpha", "B"))
        unseen = a * (np.exp(-alpha * history.log_area) - np.exp(-alpha * np.clip(history.log_area, *self._log_areas)))
        from_decay = b * (1 - slopes[:, PARAMETERS.index("B")])  # What is gained over staying at the peak.
        noise = _NEW_RUN_SCATTER * self._estimate.scatter * losses
        law_errors = _DECAY_ERROR * from_decay, _EXTRAPOLATION_ERROR * unseen, noise
        spread = self._estimate.spread * (_LONE_RUN_ERROR if len(self._curves) == 1 else 1)
        return losses, np.column_stack([slopes @ spread, *law_errors])

    def _supported_shares(self, schedule: Schedule, total: int) -> Floats:
        """Return each update's rate as a share of the peak, unless the runs say nothing about such rates."""
        if total > _FURTHEST * self.longest:
            raise UnsupportedForecastError(
                f"{total:,} updates are over {_FURTHEST} times the longest run fitted, {self.longest:,}: "
                "add a longer run."
            )
        shares = schedule(range(max(total, 1))) / self.peak
        top = max(shares.max(), picture.sample(picture.drawable(schedule))[1].max() / self.peak)
        if abs(top - 1) > PEAK_TOLERANCE:
            raise UnsupportedForecastError(
                f"{schedule} peaks at {top * self.peak:.3g}, but the runs at {self.peak:.3g}, and they say nothing "
                "about another peak. Leave out peak=, or find the best one with stepsize tune."
            )
        lowest = shares[np.argmax(shares) :].min()
        if self._lowest_share > _DEEP_DECAY and lowest < min(self._lowest_share, shares.max()) - PEAK_TOLERANCE:
            raise UnsupportedForecastError(
                f"{schedule} decays to {lowest:.0%} of the peak, but no decay below {self._lowest_share:.0%} was seen "
                "in the runs: add one that decays. A short cooldown from a checkpoint is enough."
            )
        return shares


def _lowest_share_seen(curve: Curve) -> float:
    """The lowest rate after which at least two losses were measured, as a share of the peak."""
    return float(curve.rates[curve.warmup : max(curve.steps[-2], curve.warmup + 1)].min() / curve.peak)


def _like_steps(values: Floats, steps: ArrayLike | None) -> Any:
    return float(values[0]) if steps is None or np.ndim(steps) == 0 else values.reshape(np.shape(steps))


def fit(runs: Iterable[Source], *, warmup: int | str | None = None) -> Forecaster:
    """Fit the multi-power law to a few runs that differ only in their schedule, and share its peak.

    Args:
        runs: Each is `(schedule, steps, losses)`, with each loss measured after that many updates; or a
            run from `read`, or the path of a log, whose schedule is then recovered; or `(schedule, run)`.
            Of a log, the validation loss is fitted if every run has a dozen values of it, or else the
            training loss.
        warmup: The length of the linear warm-up, for logs that begin after it.

    Raises:
        UnsupportedForecastError: The runs have different peaks or too few losses, or a loss overfits,
            diverges or does not follow the law.
    """
    return Forecaster(*gather(runs, warmup))
