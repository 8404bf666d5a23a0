"""Choosing the simplest expression that follows the logged rates."""

from dataclasses import dataclass
from itertools import chain, pairwise

import numpy as np

from stepsize import schedules as ss
from stepsize.runs.recovery.fits import Fit, error_of
from stepsize.runs.recovery.templates import LENGTHS, Template, templates
from stepsize.runs.recovery.trace import Trace
from stepsize.runs.run import Ints

TOLERANCE = 0.02
"""The largest miss of a recovered schedule, as a share of the peak."""

_PRICE_OF_ARGUMENT = 3.0  # One more argument must cut the error by this factor.
_ROWS_FITTED = 400
_MOST_PARTS = 4
_MOST_CORNERS = 32
_MOST_STAIRS = 1_000
_ROUNDING = 0.75  # Of the last digit: half, and some for the fit.
_FEWEST_UNEVEN_STAIRS = 12  # A few cuts by hand would fit some family by chance.


@dataclass(frozen=True)
class Recovery:
    """What the rates of a log amount to."""

    schedule: ss.Schedule | None
    error: float | None
    fit: Fit | None = None
    """The one family that explains the rates. If they are held for an epoch, it passes through the corners."""


@dataclass(frozen=True)
class Stairs:
    """A family that the rate follows in stairs.

    Attributes:
        schedule: The family. It counts stairs if `every` is known, and else steps.
        every: The length of each stair, if they are even.
        error: The largest miss of a stair, as a share of the peak.
    """

    schedule: ss.Schedule
    every: int | None
    error: float


def recover(trace: Trace, planned: int | None = None) -> Recovery:
    """Try one family, then stairs, then a family between each two jumps, then straight lines."""
    fit = _best_family(trace, planned)
    schedules = [fit and _plainest_form(fit.schedule, trace)]
    if (smooth := _family_behind_stairs(trace, planned)) and (fit is None or smooth.error < fit.error / 2):
        fit, schedules = smooth, [smooth.schedule, *schedules]
    for schedule in chain(schedules, (express(trace) for express in (_stairs, _parts, _lines))):
        if schedule and (error := error_of(schedule, trace)) <= TOLERANCE:
            return Recovery(schedule, error, fit)
    return Recovery(None, None, fit)


def behind_epoch_rows(trace: Trace, planned: int | None) -> tuple[ss.Schedule, str] | None:
    """Find the family behind rows that do not give the rate at their epoch's start. Return how they were read too."""
    late = Trace(trace.steps[1:] - 1, trace.rates[1:]) if len(trace) > 3 and not trace.moves[0] else None
    if late and (fit := _best_family(late, planned)):
        return (
            fit.schedule,
            f"The logged rates lag an epoch, and were moved back. They then fit within {fit.error:.2%}.",
        )
    fit = _best_family(Trace(2 * trace.steps + 1, trace.rates), planned and 2 * planned)  # In half epochs.
    if fit is None or {"k", "milestones"} & fit.values.keys():
        return None
    halved = {name: value / 2 if name in LENGTHS else value for name, value in fit.values.items()}
    reading = f"Each row was read as its epoch's mean rate, and moved to its start. They fit within {fit.error:.2%}."
    return Template(fit.template.family, {}, halved).build({}), reading


def behind_rounding(trace: Trace, planned: int | None) -> tuple[ss.Schedule, str] | None:
    """Find the family behind stairs that come only from printing too few decimals. Return how they were read too."""
    if not trace.is_stairs:
        return None
    rows = trace.changes[1:]
    sizes = np.abs(trace.moves[rows - 1])
    digit = 10 ** np.round(np.log10(sizes.min()))
    by_one = np.isclose(sizes, digit, rtol=1e-6, atol=0)
    falls = rows[rows > trace.warmup_end]
    if len(falls) < _FEWEST_UNEVEN_STAIRS or not by_one[-len(falls) :].all():
        return None
    # Real stairs are even. Rounding a line makes even ones too, but the first is then half as long.
    if np.ptp(np.diff(trace.steps[[trace.warmup_end, *falls]])) <= 1.5 * np.diff(trace.steps).max():
        return None
    # Where the last digit changes, the rate is halfway between the two.
    steps, rates = ((own[rows - 1] + own[rows]) / 2 for own in (trace.steps, trace.rates))
    fit = _best_family(Trace(np.floor(steps).astype(np.int64), rates), planned)
    if fit is None or np.abs(fit.schedule(trace.steps) - trace.rates).max() > _ROUNDING * digit:
        return None
    return fit.schedule, f"The log rounds its rates to {digit:g}. They were replaced by the curve that rounds to them."


def _best_family(trace: Trace, planned: int | None = None) -> Fit | None:
    if not trace.peak:
        return Fit(templates(trace)[0], trace)
    sample = trace.thinned(_ROWS_FITTED)
    best, best_score = None, np.inf
    for template in templates(trace):
        price = _PRICE_OF_ARGUMENT**template.size
        if trace.precision * price >= best_score or len(template.free) >= max(len(trace), 2):
            break
        fit = Fit(template, sample).improved()
        if (score := max(fit.error, trace.precision) * price) < best_score and Fit(
            fit.template, trace
        ).error <= TOLERANCE:
            best, best_score = fit, score
    if best is None:
        return None
    rounded = Fit(best.rounded(planned).template, trace)
    return rounded if rounded.error <= TOLERANCE else Fit(best.template, trace)


def _plainest_form(schedule: ss.Schedule, trace: Trace) -> ss.Schedule:
    """Among schedules that agree on the logged steps, prefer the one that a person would have written."""
    plainer = schedule
    if isinstance(schedule, ss.linear) and not schedule.warmup:
        plainer = _with_round_peak(schedule, trace)
    if isinstance(schedule, ss.multistep) and len(schedule.milestones) > 1:
        common = {name: value for name, value in schedule.arguments().items() if name != "milestones"}
        plainer = ss.step(every=max(int(schedule.milestones[0]) - schedule.warmup_steps, 1), **common)
    allowed = min(error_of(schedule, trace) + TOLERANCE / 20, TOLERANCE)
    return plainer if error_of(plainer, trace) <= allowed else schedule


def _with_round_peak(line: ss.linear, trace: Trace) -> ss.linear:
    """A line that passes a round rate before the first row was most likely warmed up to that rate."""
    top, bottom, total = line(0), line(line.total or 0), line.total or 0
    for digits in (0, 1):
        unit = 10.0 ** (np.floor(np.log10(top)) - digits)
        if (peak := _four_digits(np.floor(top / unit + 1e-3) * unit)) >= trace.rates[0] * (1 - TOLERANCE / 20):
            warmup = round(total * (top - peak) / (top - bottom))
            return line.replace(peak=peak, warmup=warmup) if 1 < warmup < total and peak > bottom else line
    return line


def stairs_of(trace: Trace, planned: int | None, epoch: float | None) -> Stairs | None:
    """Find the family behind stairs as it was typed: in epochs, if it was stepped once in each."""
    if (corners := _corners(trace)) is None:
        return None
    if even := _even_stairs(corners, trace):
        numbers, length = even
        every = round(epoch if epoch and abs(length / epoch - 1) < 0.02 else length)
        fit = _best_family(Trace(numbers, corners.rates), planned and round(planned / every))
        return Stairs(fit.schedule, every, fit.error) if fit else None
    fit = _family_behind_stairs(trace, planned)
    return Stairs(fit.schedule, None, fit.error) if fit else None


def _family_behind_stairs(trace: Trace, planned: int | None) -> Fit | None:
    """Fit the corners of stairs, which a smooth schedule makes when it is stepped once an epoch."""
    if (corners := _corners(trace)) is None:
        return None
    if even := _even_stairs(corners, trace):
        numbers, length = even
        return _best_family(Trace((numbers * length).round().astype(np.int64), corners.rates), planned)
    return _best_family(corners, planned) if len(corners) - corners.warmup_end >= _FEWEST_UNEVEN_STAIRS else None


def _corners(trace: Trace) -> Trace | None:
    """Return where each stair starts, if there are enough to show a family."""
    corners = trace[trace.changes]
    rises_again = np.any(corners.turns > corners.warmup_end)
    return corners if trace.is_stairs and len(corners) >= (6 if rises_again else 3) else None


def _even_stairs(corners: Trace, trace: Trace) -> tuple[Ints, float] | None:
    """Return each stair's number and their common length. Near a cosine's ends, a few may be printed alike."""
    gaps = np.diff(corners.steps)
    spans = (
        np.maximum(np.round(gaps / np.median(gaps)), 1) if len(gaps) >= _FEWEST_UNEVEN_STAIRS else np.ones(len(gaps))
    )
    for numbers in (np.arange(len(corners)), np.append(0, np.cumsum(spans, dtype=np.int64))):
        length = float(np.polyfit(numbers, corners.steps, 1)[0])
        is_even = np.ptp(corners.steps - numbers * length) <= 1.5 * np.diff(trace.steps).max()  # Up to a row late.
        if is_even and numbers[-1] <= 1.2 * len(gaps):
            return numbers, length
    return None


def _four_digits(rate: float) -> float:
    return float(f"{rate:.4g}")


def _stairs(trace: Trace) -> ss.Schedule | None:
    if not trace.is_stairs:
        return None
    # A warm-up that moves at every row takes two lines, not a stair for each.
    ramp = (
        [0, trace.warmup_end - 1, trace.warmup_end]
        if trace.warmup_end > 2 and np.all(trace.moves[: trace.warmup_end])
        else [0]
    )
    changes = trace.changes[trace.changes > ramp[-1]]
    if len(changes) > _MOST_STAIRS:
        return None
    steps = [*trace.steps[ramp].tolist(), *map(trace.change_at, changes)]
    points = list(zip(steps, map(_four_digits, trace.rates[[*ramp, *changes]]), strict=True))
    return ss.piecewise(points, ["linear"] * 2 + ["step"] * len(changes) if ramp[1:] else "step")


def _parts(trace: Trace) -> ss.Schedule | None:
    if trace.is_stairs or not 0 < len(trace.jumps) < _MOST_PARTS:
        return None
    starts = [0, *map(trace.change_at, trace.jumps)]
    parts = []
    for start, (first, last) in zip(starts, pairwise([0, *trace.jumps, len(trace)]), strict=True):
        fit = _best_family(Trace(trace.steps[first:last] - start, trace.rates[first:last]))
        if fit is None or fit.error > TOLERANCE / 10:  # A loose fit would suggest settings that nobody typed.
            return None
        parts.append(fit.schedule)
    return ss.chain(parts, np.diff(starts).tolist())


def _lines(trace: Trace) -> ss.Schedule | None:
    """Add a corner where the miss is largest, until it is small. Few corners, or any noise would fit."""
    corners = sorted({0, len(trace) - 1})
    while True:
        misses = np.abs(np.interp(trace.steps, trace.steps[corners], trace.rates[corners]) - trace.rates)
        if misses.max() <= TOLERANCE / 4 * trace.peak or len(corners) >= min(_MOST_CORNERS, len(trace) * 3 // 4):
            return ss.piecewise([(int(trace.steps[row]), _four_digits(trace.rates[row])) for row in corners])
        corners = sorted([*corners, int(np.argmax(misses))])
