"""Faults that show in the learning rate."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from stepsize import schedules as ss
from stepsize.runs.findings import Finding
from stepsize.runs.recovery import TOLERANCE
from stepsize.runs.recovery.fits import Fit
from stepsize.runs.recovery.templates import rebounding_cosine
from stepsize.runs.recovery.trace import Trace
from stepsize.runs.run import Run

_ZERO = 5e-5  # Of the peak: below four cuts by ten, which some recipes make on purpose.
_LONG_STRETCH = 0.05  # Of the run.
_LONG_REST = 0.15  # The same for a tiny floor, at which timm rests for ten epochs.
_LEFT_OF_DECAY = 0.1  # Of the peak.
_HIGHEST_LINEAR_FLOOR = 0.25  # A line that stops early looks just like one with a floor. Floors are rarely higher.
_USUAL_MULTIPLES = (2, 3, 4, 8, 16, 32, 64)  # Of processes, or of micro-batches in an update.
_MOST_JUMPS = 5

_EACH_UPDATE = 'Step the scheduler after every optimizer update (in Lightning, "interval": "step").'
_TOO_FAST = (
    "Step the scheduler once an optimizer update, not once a process or micro-batch, and give its lengths "
    "in updates, not epochs."
)


@dataclass(frozen=True)
class RateChecks:
    """The checks of one run's rates. `fit` is the family that explains them, if one does."""

    run: Run
    trace: Trace
    fit: Fit | None

    def findings(self) -> Iterator[Finding]:
        """Yield all that is wrong."""
        clock = self._too_slow() or self._too_fast()
        yield from filter(None, [clock or self._unfinished(), self._climb(), self._zero()])
        if not (clock and self._oscillates):
            yield from self._jumps()

    # Jumps

    def _jumps(self) -> Iterator[Finding]:
        run, trace = self.run, self.trace
        resumes = {resume.step: resume.replayed for resume in run.resumes}
        rows = np.searchsorted(trace.steps, [step for step, replayed in resumes.items() if not replayed]).tolist()
        at_resume = [row for row in rows if row in trace.jumps and not self._is_one_of_many(row)]
        unexplained = [row for row in self._unexplained_jumps() if not resumes.get(int(trace.steps[row]))]
        for row in sorted({*at_resume, *unexplained})[:_MOST_JUMPS]:
            step = int(trace.steps[row])
            yield Finding(
                "jump",
                step,
                f"The rate jumped from {trace.rates[row - 1]:.3g} to {trace.rates[row]:.3g} at {run.at(step)}, "
                + ("where the run was resumed." if step in resumes else "as it does when a resume goes wrong."),
                "On resume, load the scheduler's state with the optimizer's, and keep the peak and the total as they "
                "were. To train for longer, use schedule.extend(total, at=step).",
            )

    def _is_one_of_many(self, row: int) -> bool:
        """Whether a jump is one of several of its kind, so that a resume only happened to fall on it."""
        trace = self.trace
        if trace.is_stairs:
            return bool(trace.moves[row - 1] < 0 and len(trace.changes) - np.sum(trace.changes <= trace.warmup_end) > 1)
        return self.fit is not None and self.fit.template.family is ss.restarts and len(trace.jumps) > 1

    def _unexplained_jumps(self) -> list[int]:
        trace = self.trace
        if self.fit or len(trace.jumps) > max(len(trace) / 4, _MOST_JUMPS):  # Or the rate is not smooth at all.
            return []
        if trace.is_stairs:  # In step decay a fall is meant, so only a rise can be a fault.
            rises = [row for row in trace.jumps if row > trace.warmup_end and trace.moves[row - 1] > 0]
            stair_jumps = set(trace.changes[trace[trace.changes].jumps]) if len(rises) > 1 else set(rises)
            jumps = [row for row in rises if row in stair_jumps]
        else:
            # A warm-up need not meet the decay exactly: in timm, it does not.
            joints = (trace.warmup_end, trace.warmup_end + 1) if trace.warmup_end else ()
            jumps = [row for row in trace.jumps if not self._is_cut(row) and row not in joints]
        restarts = [row for row in jumps if trace.rates[row - 1] < 0.25 * trace.rates[row]]
        return [] if len(restarts) == len(jumps) > 1 else jumps

    def _is_cut(self, row: int) -> bool:
        """Whether the rate fell to a level at which it then stayed, as in step decay."""
        moves = self.trace.moves
        return bool(moves[row - 1] < 0 and not moves[row : row + 1].any() and not moves[row - 2])

    # Clocks

    @cached_property
    def _total(self) -> float | None:
        """The step at which the decay ends, or would have."""
        if self.fit is None:
            return None
        values = self.fit.values
        if self.fit.template.family is rebounding_cosine:
            return float(values.get("warmup", 0) + values["half_cycle"])
        return values.get("total")

    @cached_property
    def _length(self) -> float:
        return self.run.last_step + (self.run.planned is None)

    @cached_property
    def _never_peaked(self) -> bool:
        trace = self.trace
        if len(trace.changes) < 3 or trace.warmup_end != trace.changes[-1]:
            return False
        return bool(len(trace) - trace.warmup_end <= np.diff(trace.changes).max() + trace.is_stairs)

    @cached_property
    def _oscillates(self) -> bool:
        """Whether the rate goes up and down faster than the log can show."""
        trace = self.trace
        return len(trace.turns) > max(0.4 * len(trace), 4) and bool(np.abs(trace.moves).mean() > 0.2 * trace.peak)

    def _too_slow(self) -> Finding | None:
        run, trace = self.run, self.trace
        epoch = float(np.median(np.diff(trace.steps[trace.changes]))) if len(trace.changes) > 2 else 0.0
        once_an_epoch = trace.is_stairs or (run.unit == "update" and _near(epoch, run.steps_per_epoch, 0.1))
        if self._never_peaked and once_an_epoch:
            return Finding(
                "wrong-clock",
                int(trace.steps[trace.changes[1]]),
                f"The schedule is on the wrong clock: from {run.at(trace.steps[trace.changes[1]])} the rate moves only "
                f"every {epoch:,.0f} {run.unit}s, and the run ends in warm-up, at {trace.rates[-1]:.3g}.",
                _EACH_UPDATE,
            )
        if self._total is None or (ratio := self._total / self._length) < 1.5:
            return None
        if ratio > 4 and (_near(ratio, run.steps_per_epoch, 0.3) or (trace.is_stairs and _near(ratio, epoch, 0.3))):
            cause, fix = "it is stepped once an epoch", _EACH_UPDATE
        elif run.planned and self._length >= run.planned and _multiple(ratio):
            cause = f"it is {ratio:.0f} times as long as the run"
            fix = "Count its total in optimizer updates: divide by the accumulation steps and the number of processes."
        else:
            return None
        message = (
            f"The schedule is on the wrong clock: {cause}, so by {run.at(trace.end)} it has covered only "
            f"{1 / ratio:.1%} of its length."
        )
        return Finding("wrong-clock", trace.end, message, fix)

    def _too_fast(self) -> Finding | None:
        run, trace = self.run, self.trace
        if self._oscillates:
            step = int(trace.steps[trace.turns[0]])
            message = (
                f"From {run.at(step)} the rate swings up and down from one row of the log to the next, "
                "as it does when a schedule is on the wrong clock."
            )
            return Finding("wrong-clock", step, message, _TOO_FAST)
        stretch = self._longest_zero
        dies = stretch is not None and stretch[1] == trace.end
        end = self._total or (stretch[0] if stretch and dies else None)
        if not end or not (dies or self._climb()):  # A long stay at a floor above zero may well be meant.
            return None
        ratio = (run.planned or self._length) / end
        if ratio < 4 and not _multiple(ratio):
            return None
        message = (
            f"The schedule is on the wrong clock: its decay was over by {run.at(end)}, {ratio:.3g} times too soon."
        )
        return Finding("wrong-clock", round(end), message, _TOO_FAST)

    # The end of the decay

    def _unfinished(self) -> Finding | None:
        run, trace, total = self.run, self.trace, self._total
        if self._never_peaked:
            message = f"The run ended before its decay: at {run.at(trace.end)} the rate was still rising."
            fix = f"Shorten the warm-up, or finish the run. If it did finish, check the clock. {_EACH_UPDATE}"
            return Finding("unfinished", trace.end, message, fix)
        if self.fit is None or total is None or total <= self._length + self._row_gap:
            return None
        stopped_early = run.planned is not None and self._length < run.planned
        is_line = self.fit.template.family is ss.linear or self.fit.values.get("shape") in ("linear", "sqrt")
        peak, rate = self.fit.values["peak"], self.fit.schedule(run.last_step)
        left = (rate - self.fit.values.get("floor", 0)) / peak
        if left <= (_HIGHEST_LINEAR_FLOOR if is_line and not stopped_early else _LEFT_OF_DECAY):
            return None
        return Finding(
            "unfinished",
            run.last_step,
            f"The run ended before its decay did: at {run.at(run.last_step)} the rate was still {rate / peak:.0%} of "
            f"the peak, on a schedule that ends at {run.at(total)}.",
            "Unless it is still going, resume it to the end. Next time, make the schedule as long as the run, "
            "or use wsd(), which can cool down from any checkpoint.",
        )

    @property
    def _row_gap(self) -> float:
        """How far the run may have gone on after its last row."""
        return 0 if self.run.planned else float(np.median(np.diff(self.trace.steps)))

    def _climb(self) -> Finding | None:
        if self.fit is None or self.fit.template.family is not rebounding_cosine or self._total is None:
            return None
        after = self.trace.rates[self.trace.steps > self._total]
        if not len(after) or after.max() - self.fit.values.get("floor", 0) <= TOLERANCE / 2 * self.trace.peak:
            return None
        return Finding(
            "climb",
            round(self._total),
            f"The cosine ended at {self.run.at(self._total)} and then climbed back, to {after.max():.3g}.",
            f"Make its total the length of the run, {self._length:,.0f} {self.run.unit}s (T_max in PyTorch, "
            "num_training_steps in transformers). stepsize's cosine() holds its floor.",
        )

    @cached_property
    def _longest_zero(self) -> tuple[int, int] | None:
        """The first and last step of the longest stretch at zero, if it is long."""
        trace = self.trace
        edges = np.flatnonzero(np.diff(trace.rates <= _ZERO * trace.peak, prepend=False, append=False))
        firsts, lasts = trace.steps[edges[::2]], trace.steps[edges[1::2] - 1]
        long = _LONG_STRETCH if trace.rates[-1] == 0 or trace.rates[-1] > _ZERO * trace.peak else _LONG_REST
        if not len(firsts) or np.max(lasts - firsts) < max(long * self._length, 1):
            return None
        longest = np.argmax(lasts - firsts)
        if self.fit and "gamma" in self.fit.values and self.fit.schedule(int(lasts[longest])) > _ZERO * trace.peak:
            return None  # One more cut like the others, to less than the log has decimals for.
        is_tail_of_decay = self._total is not None and lasts[longest] - self._total < _LONG_STRETCH * self._length
        return None if is_tail_of_decay and firsts[longest] > 0 else (int(firsts[longest]), int(lasts[longest]))

    def _zero(self) -> Finding | None:
        if self._longest_zero is None:
            return None
        first, last = self._longest_zero
        if self._total is not None and first < self._total < last:
            first = round(self._total)
        return Finding(
            "zero",
            first,
            f"The rate was zero, or all but, from {self.run.at(first)} to {last:,}: "
            f"{(last - first) / self._length:.0%} of the run trained nothing.",
            f"Make the schedule as long as the run, {self._length:,.0f} {self.run.unit}s, or give it a floor. "
            "If the log rounds the rate, log more digits.",
        )


def _near(value: float, target: float | None, share: float) -> bool:
    return bool(target and abs(value / target - 1) <= share)


def _multiple(ratio: float) -> bool:
    return any(_near(ratio, multiple, 0.04) for multiple in _USUAL_MULTIPLES)
