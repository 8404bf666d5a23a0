"""What a run really did, and what went wrong in it."""

import os
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from stepsize.runs.added_terms import stages
from stepsize.runs.findings import Finding
from stepsize.runs.loss_checks import is_meant_to_fall, loss_findings
from stepsize.runs.rate_checks import RateChecks
from stepsize.runs.reading import read
from stepsize.runs.recovery import TOLERANCE, recover
from stepsize.runs.recovery.search import Stairs, behind_epoch_rows, behind_rounding, stairs_of
from stepsize.runs.recovery.trace import Trace
from stepsize.runs.run import Floats, Ints, Run, Series
from stepsize.schedules import Schedule, piecewise

if TYPE_CHECKING:
    from matplotlib.axes import Axes


@dataclass(frozen=True)
class Audit:
    """The result of `audit`. Printing it gives a report.

    Attributes:
        run: The run that was audited.
        schedule: The schedule that the run really followed, within 2% of the peak at every logged step,
            on the clock of `run.unit`. None if no rate was logged, or no expression fits.
        error: Its largest miss, as a share of the peak.
        findings: What went wrong, in the order of the steps. Empty for a healthy run.
        stairs: The family behind `schedule`, where that only lists the stairs of a rate held for each epoch.
    """

    run: Run
    schedule: Schedule | None
    error: float | None
    findings: tuple[Finding, ...]
    stairs: Stairs | None = None

    @property
    def verdict(self) -> str:
        """One line on the schedule."""
        run = self.run
        if not run.rate:
            return "unknown, as the log has no learning rate"
        if self.schedule is None:
            return f"none fits the logged rates within {TOLERANCE:.0%} of the peak"
        if self.stairs is None:
            return str(self.schedule) + (" (in epochs)" if run.unit == "epoch" else "")
        if self.stairs.every is None:
            return f"{self.stairs.schedule} (followed in stairs)"
        return f"{self.stairs.schedule} (stepped once every {self.stairs.every:,} {run.unit}s)"

    @property
    def checked(self) -> str:
        """What was looked at, given what the log holds."""
        run, parts = self.run, []
        if run.rate:
            parts.append("the rate (jumps, its clock and its end)")
        if run.loss and is_meant_to_fall(run):
            parts.append("the loss (spikes and divergence)")
        elif run.loss:
            parts.append("the loss (only NaN, since this one may rise by right)")
        elif run.validation:
            parts.append("the validation loss (divergence)")
        return " or ".join(parts)

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the rate and the recovered schedule, with the loss below them and the findings marked."""
        from stepsize.report.runs import draw_run

        run = self.run
        return draw_run(
            title=run.name,
            unit=run.unit,
            rates=_lines([run.rate, *run.groups.values()]),
            schedule=self.schedule,
            losses=_lines([run.loss, *run.validation.values()]),
            marks=[(finding.step, finding.kind) for finding in self.findings],
            ax=ax,
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain data."""
        run = self.run
        return {
            "run": run.name,
            "unit": run.unit,
            "last_step": run.last_step,
            "planned": run.planned,
            "columns": {"rate": run.rate.name or None, "loss": run.loss.name or None, "validation": [*run.validation]},
            "resumes": [resume.step for resume in run.resumes],
            "schedule": self.schedule and str(self.schedule),
            "error": self.error,
            "stairs": self.stairs and {**vars(self.stairs), "schedule": str(self.stairs.schedule)},
            "findings": [vars(finding).copy() for finding in self.findings],
            "checked": self.checked,
            "notes": list(run.notes),
        }

    def __str__(self) -> str:
        run = self.run
        planned = f" of {run.planned:,}" if run.planned else ""
        lines = [f"{run.name}: up to {run.at(run.last_step)}{planned}", f"Schedule: {self.verdict}"]
        if self.error is not None:
            group = f", the highest of {len(run.groups)} groups" if len(run.groups) > 1 else ""
            error, where = (self.stairs.error, "stairs") if self.stairs else (self.error, f"{len(run.rate):,} rows")
            lines.append(f"  within {error:.2%} of the peak at all {where} of {run.rate.name}{group}")
            if run.steps[0] > 0.01 * run.last_step:
                lines.append(f"  no rate was logged before {run.at(run.steps[0])}, so that part is inferred")
        lines += [
            f"Loss: {series.name} went from {series.values[0]:.4g} to {series.values[-1]:.4g}"
            for series in (run.loss, *run.validation.values())
            if series
        ]
        if run.resumes:
            lines.append(f"Resumed at {', '.join(run.at(resume.step) for resume in run.resumes[:10])}")
        lines += [f"Note: {note}" for note in run.notes]
        lines += [f"\n[{finding.kind}] {finding.message}\n  Fix: {finding.fix}" for finding in self.findings]
        return "\n".join(lines if self.findings else [*lines, f"No faults found in {self.checked}."])


def audit(run: Run | str | os.PathLike[str]) -> Audit:
    """Recover the schedule that a run followed, and look for faults in its rate and loss.

    Args:
        run: A run from `read`, or the path of its log.
    """
    run = run if isinstance(run, Run) else read(run)
    if not run.rate:
        return _with_loss_checked(Audit(run, None, None, ()), rises=np.empty(0, np.int64))
    trace = Trace(run.steps, run.rates)
    if found := behind_rounding(trace, run.planned):
        run, trace = _reread(run, *found)
    recovery = recover(trace, run.planned)
    if recovery.fit is None and run.unit == "epoch" and (found := behind_epoch_rows(trace, run.planned)):
        run, trace = _reread(run, *found)
        recovery = recover(trace, run.planned)
    is_listed = isinstance(recovery.schedule, piecewise)
    stairs = stairs_of(trace, run.planned, run.steps_per_epoch) if is_listed else None
    findings = tuple(RateChecks(run, trace, recovery.fit).findings())
    rises = trace.steps[trace.jumps[trace.moves[trace.jumps - 1] > 0]]
    return _with_loss_checked(Audit(run, recovery.schedule, recovery.error, findings, stairs), rises)


def _with_loss_checked(found: Audit, rises: Ints) -> Audit:
    """Add the faults of the loss to those of the rate, which jumped up at the steps `rises`."""
    run = found.run
    planned_rises = np.setdiff1d(rises, [finding.step for finding in found.findings])
    parts, notes = stages(run, rises) if is_meant_to_fall(run) else ([run], [])
    findings = [*found.findings, *(finding for part in parts for finding in loss_findings(part, planned_rises))]
    in_order = tuple(sorted(findings, key=lambda finding: finding.step))
    return replace(found, run=replace(run, notes=(*run.notes, *notes)), findings=in_order)


def _reread(run: Run, schedule: Schedule, reading: str) -> tuple[Run, Trace]:
    """Replace the logged rates by those of the schedule that was found behind them."""
    rate = replace(run.rate, values=np.asarray(schedule(run.steps), float))
    run = replace(run, rate=rate, groups={rate.name: rate}, notes=(*run.notes, reading))
    return run, Trace(run.steps, run.rates)


def _lines(logged: list[Series]) -> dict[str, tuple[Ints, Floats]]:
    return {series.name: (series.steps, series.values) for series in logged if series}
