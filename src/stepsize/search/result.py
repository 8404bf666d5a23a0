"""What `tune` returns."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from stepsize.schedules import Schedule
from stepsize.schedules.files import SYNTAXES, save
from stepsize.search.also.effects import Effect, effects
from stepsize.search.judging import costs, evidence, trends, verdict
from stepsize.search.judging.direction import direction
from stepsize.search.model.posterior import Advice
from stepsize.search.model.surface.decisions import choose
from stepsize.search.model.surface.process import Surface
from stepsize.search.progress import duration
from stepsize.search.settings import Settings
from stepsize.trials.record import TrialRecord
from stepsize.trials.trial import Trial

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FINAL_DRAWS = 1024
_USUAL_TRIALS = 10
_NOTABLE_SHARE = 0.05
_WIDE = 30  # The ratio of an interval's ends.
_NO_DRIFT = 0.12  # Octaves for each doubling of the size.


class Candidate(NamedTuple):
    """A schedule at its own best peak, and the best score of its longest trials."""

    schedule: Schedule
    score: float


class Kept(NamedTuple):
    """The best trial that was as long and as large as the full run, and the folder with its files."""

    trial: TrialRecord
    folder: Path


@dataclass(frozen=True, repr=False)
class TuneResult:
    """The outcome of a search. Print it for a summary.

    Attributes:
        schedule: The schedule for the full run. None if the search was inconclusive, like the next three.
        peak: Its peak.
        interval: Where the best peak lies, nine times in ten.
        drift: The factor by which the best peak was changing with each doubling of the length.
        size_drift: The same for each doubling of the size, with its interval, if the search had several.
        effects: For each other setting, the value to use, what it gains and how sure that is.
        reason: Why the search was inconclusive, or None.
        maximize: Whether higher scores were taken to be better.
        candidates: Each schedule that was compared, the best first.
        trials: The finished trials, in the order in which they were asked for.
        interrupted: Whether the search ended before its plan did.
        cancelled: Whether Ctrl-C ended it.
        kept: If trials ran at full length and saved files, the best of them, which may spare you the full run.
    """

    settings: Settings
    trials: tuple[TrialRecord, ...]
    schedule: Schedule | None = None
    peak: float | None = None
    interval: tuple[float, float] | None = None
    drift: float | None = None
    reason: str | None = None
    maximize: bool = False
    candidates: tuple[Candidate, ...] = ()
    interrupted: bool = False
    cancelled: bool = False
    recipe: int = 0
    kept: Kept | None = field(default=None, compare=False)
    size_drift: trends.Estimate | None = None
    effects: dict[str, Effect] = field(default_factory=dict, hash=False)

    @property
    def values(self) -> dict[str, float]:
        """The value to use for each other setting. If the search was inconclusive, they are today's."""
        return self.settings.today | {name: effect.value for name, effect in self.effects.items()}

    @property
    def conclusive(self) -> bool:
        """Whether there is a recommendation."""
        return self.reason is None

    @property
    def cost(self) -> float:
        """What the trials cost, in full runs: their updates, and the time to start and score each where it matters."""
        return costs.tariff(self.settings, self.trials).runs(self.trials)

    @property
    def updates(self) -> int:
        """The updates that the trials took."""
        return sum(trial.updates for trial in self.trials)

    @property
    def seconds(self) -> float:
        """The time that they took, added up."""
        return sum(trial.seconds for trial in self.trials)

    @property
    def metric(self) -> str | None:
        """The score's name, if it has one."""
        return self.settings.metric or next(filter(None, (trial.metric for trial in self.trials)), None)

    @property
    def code(self) -> str | None:
        """The line of Python that builds the schedule."""
        return f"schedule = {self.schedule!r}" if self.schedule else None

    def trial(self, dir: str | os.PathLike[str] | None = None) -> Trial:
        """Return the full run, as a trial for the training function, with a folder of yours for `trial.dir`."""
        return self.settings.trial(
            self.recipe, self._recommended().peak or 0, self.values, dir=None if dir is None else Path(dir)
        )

    def to_dict(self) -> dict[str, Any]:
        """Return the result as plain data."""
        fields = ("conclusive", "reason", "peak", "interval", "drift", "cost", "updates", "seconds", "interrupted")
        return {
            "schedule": self.schedule and str(self.schedule),
            **{name: getattr(self, name) for name in (*fields, "code", "metric", "maximize", "recipe", "values")},
            "effects": {
                name: effect._asdict() | {"summary": self._summary(effect), "scale": each.scale}
                for (name, effect), each in zip(self.effects.items(), self.settings.also, strict=False)
            },
            **{name: getattr(self.settings, name) for name in ("steps", "step_name", "seed")},
            "kept": self.kept and {"trial": self.kept.trial.number, "folder": str(self.kept.folder)},
            "sizes": {size.name: size.parameters for size in self.settings.sizes},
            "size_drift": self.size_drift and self.size_drift._asdict() | {"summary": " ".join(self._on_sizes())},
            "recipes": [str(recipe) for recipe in self.settings.recipes],
            "candidates": [{"schedule": str(schedule), "score": score} for schedule, score in self.candidates],
            "trials": [{**asdict(trial), "diverged": trial.diverged} for trial in self.trials],
        }

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the score against the peak at each length, with the recommendation."""
        from stepsize.report.tuning import draw_valleys

        return draw_valleys(self.to_dict(), ax)

    def save(self, path: str | os.PathLike[str], *, command: str | None = None) -> None:
        """Write a self-contained `.html` report, the plot as `.png` or `.svg`, or the schedule as a schedule file.

        Args:
            path: The file.
            command: A command line for the report to show, in place of the line of Python.
        """
        if Path(path).suffix.lower() in SYNTAXES:
            save(self._recommended(), path)
        else:
            from stepsize.report.pages import save_tuning

            save_tuning(self.to_dict() | {"code": command or self.code, **self._inferred()}, Path(path))

    def _inferred(self) -> dict[str, Any]:
        """Return what the report draws from the model."""
        if not self.conclusive:
            return {"trend": None, "fitted": None}
        own, sizes = evidence.by_recipe(self.settings, self.trials)[self.recipe], self.settings.sizes
        posterior = evidence.posterior(self.settings, own, self.maximize, FINAL_DRAWS)
        trend = self.size_drift and trends.trend(posterior, trends.SIZE, "size", sizes[-1].parameters)._asdict()
        return {"trend": trend, "fitted": trends.fitted(posterior)._asdict()}

    def _on_start_up(self) -> str:
        """Say where the budget went, if much of it went on starting trials."""
        measured = costs.tariff(self.settings, self.trials).full
        if (share := measured.overhead / (self.settings.steps + measured.overhead)) < _NOTABLE_SHARE:
            return ""
        told = f" Starting and scoring take about {share:.0%} of a run, in each trial."
        if not measured.planned:
            return f"{told} The budget counted updates alone, or it would have bought too few trials."
        if len(self.trials) < _USUAL_TRIALS - 2 and not self.interrupted:
            return f"{told} That left room for few trials: budget={math.ceil(share * _USUAL_TRIALS + 1)} buys more."
        return told

    def _on_sizes(self) -> list[str]:
        """Say how the peak was carried to the full size."""
        if not self.size_drift:
            return []
        settings, (factor, low, high) = self.settings, self.size_drift
        tried = sorted({trial.size for trial in evidence.at_todays_values(self.trials)}, key=settings.share_of)
        drift = f"With each doubling of the size, the best peak changes by a factor of {factor:.2f}"
        if not tried[1:]:
            drift = f"Only size {tried[0]} was tried, so the drift with size is the prior's: a factor of {factor:.2f}"
        elif abs(math.log2(factor)) < _NO_DRIFT and math.log2(high / low) < 4 * _NO_DRIFT:
            drift = f"The best peak does not drift with the size, as under muP: a factor of {factor:.2f} a doubling"
        lines = [f"{drift} ({low:.2f} to {high:.2f})."]
        if tried[-1] != settings.target:
            lines.append(
                f"It was carried to size {settings.target}, {1 / settings.share_of(tried[-1]):.3g} times {tried[-1]}."
            )
        failed = (trial for trial in self.trials if trial.failure and trial.purpose != "settings")
        return lines + [f"Size {trial.size} did not run here: {trial.failure}" for trial in islice(failed, 1)]

    def _summary(self, effect: Effect) -> str:
        return effect.summary(self.candidates[0].score)

    def _recommended(self) -> Schedule:
        if self.schedule is None:
            raise ValueError(f"There is no schedule, because {self.reason}")
        return self.schedule

    def __repr__(self) -> str:
        spent = f"{len(self.trials)} trial{'s' * (len(self.trials) != 1)} cost {self.cost:.2f} full runs: "
        spent += f"{self.updates:,} {self.settings.step_name}" + f" in {duration(self.seconds)}" * bool(self.seconds)
        spent += "; the search ended early." if self.interrupted else "."
        spent += self._on_start_up()
        if self.interval is None:
            return f"Inconclusive: {self.reason}\n{spent}"
        low, high = self.interval
        aim = f"{'highest' if self.maximize else 'lowest'} {self.metric or 'score'}"
        sure = f"the best lies between {low:g} and {high:g}, nine times in ten"
        if high == self.settings.max_peak:
            sure = f"max_peak={high:g} may be holding it down"
        elif high > _WIDE * low:
            sure += ". That is wide: a larger budget would narrow it"
        lines = [f"  {name}: {self._summary(effect)}" for name, effect in self.effects.items()] + self._on_sizes()
        if (steps := self._recommended().total) != self.settings.steps:
            lines.append(f"At that batch size, the same samples take {steps:,} updates.")
        if self.kept:
            trial, folder = self.kept
            lines.append(
                f"Trial {trial.number} ran in full at {trial.peak:g}, and scored {trial.score:.6g}. Its files: {folder}"
            )
        return "\n".join([f"Use peak {self.peak:g} for the {aim}; {sure}.", *lines, spent, self.code or ""])


def conclude(settings: Settings, trials: Sequence[TrialRecord], *, interrupted: bool = False) -> TuneResult:
    """Turn finished trials into a result."""
    trials = tuple(sorted(trials, key=lambda trial: trial.number))
    own = evidence.at_todays_values(trials)
    result = replace(conclude_peak(settings, own), trials=trials, interrupted=interrupted)
    if not (settings.also and (interval := result.interval)):
        return result
    recipe, maximize = result.recipe, result.maximize
    surface = surface_of(result)
    choice = choose(surface, bounds := settings.bounds[recipe])
    unit = surface.unit / evidence.stretch(evidence.by_recipe(settings, own)[recipe], maximize)
    result = replace(result, effects=effects(settings.also, surface, choice, unit))
    peak, shift = settings.peak_at(choice.point[0]), choice.point[0] - surface.ground.octaves[-1]
    low, high = (settings.peak_at(min(max(math.log2(end) + shift, bounds[0]), bounds[1])) for end in interval)
    schedule = settings.trial(recipe, peak, result.values).schedule
    return replace(result, peak=peak, schedule=schedule, interval=(min(low, peak), max(high, peak)))


@lru_cache(maxsize=4)
def surface_of(result: TuneResult) -> Surface:
    """Return what a search's trials show of its other settings."""
    size = next((trial.size for trial in result.trials if trial.purpose == "settings"), result.settings.smallest)
    return evidence.surface(result.settings, result.trials, result.recipe, size, result.maximize, FINAL_DRAWS)


def conclude_peak(settings: Settings, trials: tuple[TrialRecord, ...]) -> TuneResult:
    """Turn trials at the user's own settings into a result."""
    own = evidence.by_recipe(settings, trials)
    reasons = [verdict.lack_of_scores(settings, some) for some in own]
    result = TuneResult(settings, trials, reason=reasons[0], maximize=bool(settings.maximize))
    if not (scored := [recipe for recipe, reason in enumerate(reasons) if not reason]):
        return result

    maximize, which_way, is_settled = direction(settings, own[scored[0]], final=True)
    advice: dict[int, Advice] = {}
    for recipe in scored:
        posterior = evidence.posterior(settings, own[recipe], maximize, FINAL_DRAWS)
        advice[recipe] = posterior.advice(*settings.bounds[recipe])
        scouts = tuple(trial for trial in own[recipe] if trial.purpose == "peak")
        doubt = verdict.doubt(evidence.posterior(settings, scouts, maximize, FINAL_DRAWS), advice[recipe])
        # Noise has no direction either, and is the more useful thing to say.
        reasons[recipe] = doubt if doubt is verdict.NO_EFFECT and not (which_way and is_settled) else which_way or doubt
    if not (sound := [recipe for recipe in scored if not reasons[recipe]]):
        return replace(result, reason=reasons[scored[0]], maximize=maximize)

    scores = _best_scores({recipe: own[recipe] for recipe in sound}, maximize)
    ranking = sorted(sound, key=scores.__getitem__, reverse=maximize)
    candidates = tuple(
        Candidate(settings.recipes[recipe].with_peak(settings.peak_at(advice[recipe].octave)), scores[recipe])
        for recipe in ranking
    )
    octave, (low, high), drift = advice[ranking[0]]
    if settings.sizes[1:]:
        powers = trends.exponents(evidence.posterior(settings, own[ranking[0]], maximize, FINAL_DRAWS), trends.SIZE)
        result = replace(result, size_drift=trends.Estimate.of(np.exp2(powers)))
    return replace(
        result,
        schedule=candidates[0].schedule,
        peak=settings.peak_at(octave),
        interval=(settings.peak_at(low), settings.peak_at(high)),
        drift=2**drift,
        reason=None,
        maximize=maximize,
        candidates=candidates,
        recipe=ranking[0],
    )


def _best_scores(trials: dict[int, tuple[TrialRecord, ...]], maximize: bool) -> dict[int, float]:
    """Scores compare only at one size and length: the longest at which every recipe has one."""
    trials = {recipe: tuple(trial for trial in own if trial.purpose == "peak") for recipe, own in trials.items()}
    shared = set.intersection(*({trial.steps for trial in own if not trial.diverged} for own in trials.values()))
    return {
        recipe: (max if maximize else min)(
            trial.score for trial in own if trial.score is not None and trial.steps == max(shared, default=trial.steps)
        )
        for recipe, own in trials.items()
    }
