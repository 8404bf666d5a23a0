"""Choosing the simplest expression that follows the logged rates."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from stepsize import schedules as ss
from stepsize.runs.recovery.fits import Fit, error_of
from stepsize.runs.recovery.templates import templates
from stepsize.runs.recovery.trace import Trace

TOLERANCE = 0.02
"""The largest miss of a recovered schedule, as a share of the peak."""

_EXACT = 2e-6  # What float32 leaves of a rate.
_PRICE_OF_ARGUMENT = 3.0  # One more argument must cut the error by this factor.
_ROWS_FITTED = 400
_MOST_PARTS = 4
_MOST_CORNERS = 32
_MOST_TREADS = 200
_FEWEST_TREADS = 4


@dataclass(frozen=True)
class Recovery:
    """What the rates of a log amount to."""

    schedule: ss.Schedule | None
    error: float | None
    shape: Fit | None = None
    """The one family that explains the rates. Where they are held for an epoch at a time, it joins the stairs."""


def recover(trace: Trace, planned: int | None = None) -> Recovery:
    """Try one family, then stairs, then a family between each two jumps, then straight lines."""
    if shape := _best_family(trace, planned):
        typed = _as_typed(shape.schedule, trace)
        return Recovery(typed, error_of(typed, trace), shape)
    if trace.is_stairs and len(trace.treads) >= _FEWEST_TREADS:
        shape = _best_family(_evenly_spaced(trace[trace.treads]), planned)
    for express in (_stairs, _parts, _lines):
        if (schedule := express(trace)) and (error := error_of(schedule, trace)) <= TOLERANCE:
            return Recovery(schedule, error, shape)
    return Recovery(None, None, shape)


def _best_family(trace: Trace, planned: int | None = None) -> Fit | None:
    if not trace.peak:
        return Fit(templates(trace)[0], trace)
    sample = trace.thinned(_ROWS_FITTED)
    best, best_score = None, np.inf
    for template in templates(trace):
        price = _PRICE_OF_ARGUMENT ** len(template.free)
        if _EXACT * price >= best_score or len(template.free) > len(trace):
            break
        fit = Fit(template, sample).improved()
        if (score := max(fit.error, _EXACT) * price) < best_score and Fit(fit.template, trace).error <= TOLERANCE:
            best, best_score = fit, score
    if best is None:
        return None
    rounded = Fit(best.rounded(planned).template, trace)
    return rounded if rounded.error <= TOLERANCE else Fit(best.template, trace)


def _as_typed(schedule: ss.Schedule, trace: Trace) -> ss.Schedule:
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
        if (peak := _short(np.floor(top / unit + 1e-3) * unit)) >= trace.rates[0] * (1 - TOLERANCE / 20):
            warmup = round(total * (top - peak) / (top - bottom))
            return line.replace(peak=peak, warmup=warmup) if 1 < warmup < total and peak > bottom else line
    return line


def _evenly_spaced(treads: Trace) -> Trace:
    """Undo the jitter of stairs that are one epoch long, in a log that is written every few steps."""
    slope = (treads.end - treads.steps[1]) / (len(treads) - 2)
    even = np.arange(len(treads)) * slope
    return Trace(even.round().astype(np.int64), treads.rates) if np.ptp(treads.steps - even) <= slope else treads


def _short(rate: float) -> float:
    return float(f"{rate:.4g}")


def _stairs(trace: Trace) -> ss.Schedule | None:
    if not trace.is_stairs:
        return None
    smooth_warmup = trace.crest > 2 and bool(np.all(trace.moves[: trace.crest]))
    treads = trace.treads[trace.treads >= trace.crest] if smooth_warmup else trace.treads
    if len(treads) > _MOST_TREADS:
        return None
    points = [(trace.change_at(row) if row else 0, _short(trace.rates[row])) for row in treads]
    if smooth_warmup:
        points = [
            (int(trace.steps[0]), _short(trace.rates[0])),
            (int(trace.steps[treads[0]]), points[0][1]),
            *points[1:],
        ]
    return ss.piecewise(points, ["linear"] + ["step"] * (len(points) - 2) if smooth_warmup else "step")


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
        if misses.max() <= TOLERANCE / 4 * trace.peak or len(corners) >= min(_MOST_CORNERS, len(trace) // 2):
            return ss.piecewise([(int(trace.steps[row]), _short(trace.rates[row])) for row in corners])
        corners = sorted([*corners, int(np.argmax(misses))])
