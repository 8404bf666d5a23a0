"""What `tune` returns."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from stepsize.schedules import Schedule
from stepsize.schedules.files import SYNTAXES, save
from stepsize.search.model.verdict import decide, doubt
from stepsize.search.settings import Settings
from stepsize.trials.record import TrialRecord

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class Candidate(NamedTuple):
    """A shape at its own best peak, and the best score of its longest trials."""

    schedule: Schedule
    score: float


@dataclass(frozen=True, repr=False)
class TuneResult:
    """The outcome of a search. Print it for a summary.

    Attributes:
        schedule: The schedule for the full run. None if the search was inconclusive, like the next three.
        peak: Its peak.
        interval: The range of peaks that are about as good as the best.
        drift: The factor by which the best peak was changing with each doubling of the length.
        reason: Why the search was inconclusive, or None.
        candidates: Each shape that was compared, the best first.
        trials: The finished trials, in the order in which they were asked for.
        interrupted: Whether the search ended before its plan did.
    """

    settings: Settings
    trials: tuple[TrialRecord, ...]
    schedule: Schedule | None = None
    peak: float | None = None
    interval: tuple[float, float] | None = None
    drift: float | None = None
    reason: str | None = None
    candidates: tuple[Candidate, ...] = ()
    interrupted: bool = False
    shape: int = 0

    @property
    def conclusive(self) -> bool:
        """Whether there is a recommendation."""
        return self.reason is None

    @property
    def cost(self) -> float:
        """The updates spent, in full runs."""
        return sum(trial.updates for trial in self.trials) / self.settings.steps

    @property
    def code(self) -> str | None:
        """The line of Python that builds the schedule."""
        return f"schedule = {self.schedule!r}" if self.schedule else None

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain data."""
        fields = ("conclusive", "reason", "peak", "interval", "drift", "cost", "interrupted", "code")
        return {
            "schedule": self.schedule and str(self.schedule),
            **{name: getattr(self, name) for name in fields},
            **{name: getattr(self.settings, name) for name in ("steps", "seed", "metric", "maximize")},
            "shapes": [str(shape) for shape in self.settings.shapes],
            "shape": self.shape,
            "candidates": [{"schedule": str(schedule), "score": score} for schedule, score in self.candidates],
            "trials": [{**asdict(trial), "diverged": trial.diverged} for trial in self.trials],
        }

    def plot(self, ax: "Axes | None" = None) -> "Axes":
        """Draw the score against the peak at each length, with the recommendation."""
        from stepsize.report.tuning import draw_valleys

        return draw_valleys(self.to_dict(), ax)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a self-contained `.html` report, the plot as `.png` or `.svg`, or the schedule as a schedule file."""
        if Path(path).suffix.lower() not in SYNTAXES:
            from stepsize.report.pages import save_tuning

            save_tuning(self.to_dict(), Path(path))
        elif self.schedule is None:
            raise ValueError(f"There is no schedule to save, because {self.reason}")
        else:
            save(self.schedule, path)

    def __repr__(self) -> str:
        spent = f"{len(self.trials)} trial{'s' * (len(self.trials) != 1)} cost {self.cost:.2f} full runs"
        spent += "; the search ended early." if self.interrupted else "."
        if self.interval is None:
            return f"Inconclusive: {self.reason}\n{spent}"
        low, high = self.interval
        aim = f"{'highest' if self.settings.maximize else 'lowest'} {self.settings.metric or 'score'}"
        return f"Best peak {self.peak:g} for the {aim}; {low:g} to {high:g} is about as good.\n{spent}\n{self.code}"


def conclude(settings: Settings, trials: Sequence[TrialRecord], *, interrupted: bool = False) -> TuneResult:
    """Turn finished trials into a result."""
    trials = tuple(sorted(trials, key=lambda trial: trial.number))
    points = [settings.points(trials, shape) for shape in range(len(settings.shapes))]
    doubts = [doubt(some, settings.planner(shape), settings.maximize) for shape, some in enumerate(points)]
    verdicts = {shape: decide(points[shape], settings.planner(shape)) for shape, why in enumerate(doubts) if not why}
    if not verdicts:
        return TuneResult(settings, trials, reason=doubts[0], interrupted=interrupted)

    # Scores compare only at one length: the longest that every shape has reached.
    shared = set.intersection(*({point.steps for point in points[shape]} for shape in verdicts))
    scores = {
        shape: min(point.score for point in points[shape] if not shared or point.steps == max(shared))
        for shape in verdicts
    }
    ranking = sorted(verdicts, key=scores.__getitem__)
    candidates = tuple(
        Candidate(settings.shapes[shape].with_peak(verdicts[shape].peak), scores[shape] * (-1) ** settings.maximize)
        for shape in ranking
    )
    best = verdicts[ranking[0]]
    return TuneResult(
        settings, trials, candidates[0].schedule, **vars(best), candidates=candidates, interrupted=interrupted,
        shape=ranking[0],
    )  # fmt: skip
