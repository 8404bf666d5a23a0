"""The ask/tell interface that lies under every way of running a search."""

import math
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from stepsize.schedules import Schedule, arguments
from stepsize.schedules.lengths import UnresolvedError
from stepsize.search import costs, evidence, verdict
from stepsize.search.also.setting import Also, read_also
from stepsize.search.direction import direction
from stepsize.search.journal import identity
from stepsize.search.journal.file import Contents, Journal, JournalError
from stepsize.search.model.planner import Planner, Step
from stepsize.search.model.surface import planner as exploring
from stepsize.search.result import FINAL_DRAWS, TuneResult, conclude, conclude_peak
from stepsize.search.settings import Settings, read_recipes
from stepsize.trials.record import Outcome, Request, TrialRecord, outcome_of
from stepsize.trials.trial import LOG, Trial

_BUDGET, _BUDGET_A_SETTING = 1.5, 1.0
_FEWEST = {"updates": (20, 60), "epochs": (5, 10)}  # In the full run, and to spend on each recipe.
_SHORTEST = 4  # Updates.
_DRAWS = 384
_MOST_IN_DOUBT = 14  # Trials.
_TIME_MARGIN = 0.9
_UNTIMED_UPDATES = 1000  # Planning for so few keeps the first trials, which set the pace, short.


@dataclass(frozen=True, repr=False)
class Plan:
    """What a search expects to run: `rows` of (trials, length of each). Trials that surprise it change the plan."""

    steps: int
    rows: tuple[tuple[int, int], ...]
    step_name: str = "updates"

    @property
    def cost(self) -> float:
        """The updates planned, in full runs."""
        return sum(count * steps for count, steps in self.rows) / self.steps

    def __repr__(self) -> str:
        rows = (f"{count:>3} trial{'s' * (count != 1)} of {steps:,} {self.step_name}" for count, steps in self.rows)
        return "\n".join([*rows, f"In all {self.cost:.2f} full runs of {self.steps:,} {self.step_name}."])


class Search:
    """A search whose trials you run yourself, on Slurm say. The arguments are those of `tune`.

    Trials come in rounds, and a round is planned only when the last is over, so the answer does not depend on
    the order of the scores. With a journal, the process may end between any two calls.

    Args:
        job: The training function, if there is one here, so that the journal can tell when it is edited.

    Examples:
        >>> with Search(steps=1000) as search:
        ...     while trials := search.ask():
        ...         for trial in trials:
        ...             search.tell(trial, math.log(trial.peak / 0.01) ** 2)
        >>> 0.005 < search.result().peak < 0.02
        True
    """

    def __init__(
        self,
        steps: int,
        budget: float | None = None,
        seed: int = 0,
        *,
        schedule: Schedule | str | Sequence[Schedule | str] | None = None,
        also: Also | None = None,
        maximize: bool | None = None,
        metric: str | None = None,
        start: float | None = None,
        steps_per_epoch: int | None = None,
        whole_epochs: bool = False,
        max_peak: float | None = None,
        workers: int = 1,
        journal: str | os.PathLike[str] | None = None,
        job: Callable[..., Any] | None = None,
        same_job: bool = False,
    ) -> None:
        steps = arguments.count("steps", steps)
        if steps_per_epoch is not None:
            steps_per_epoch = arguments.count("steps_per_epoch", steps_per_epoch)
        recipes = tuple(_over(recipe, steps, steps_per_epoch) for recipe in read_recipes(schedule))
        self.settings = Settings(
            steps, recipes, int(seed), maximize if maximize is None else bool(maximize), metric, start and float(start),
            steps_per_epoch, bool(whole_epochs), max_peak and float(max_peak), read_also(also, recipes),
        )  # fmt: skip
        usual = _BUDGET + _BUDGET_A_SETTING * len(self.settings.also)
        self._budget = usual if budget is None else arguments.positive("budget", budget)
        self._width = arguments.count("workers", workers)
        self._check_budget()
        self._job, self._journal = job, None
        self._scratch: Path | None = None
        self._state = Contents(self.settings, {})
        digests = identity.of_job(job) if job and journal is not None else {}
        self._identity = {} if same_job else digests
        if journal is not None:
            self._journal = Journal(Path(journal), self.settings, digests, same_job=same_job)
            self._state = self._journal.contents
            for request in self.waiting:
                if request.peak > (self.settings.max_peak or math.inf):
                    self._state.requests.remove(request)
        self.needs_check = bool(self._identity and self._journal and self._journal.is_unverified)
        """Whether the journal's trials may be another job's. `tune` finds out, by running one of them again."""

    @property
    def updates(self) -> int:
        """The most updates that all the trials together may take."""
        return math.floor(round(self._budget * self.settings.steps, 6))

    @property
    def trials(self) -> list[TrialRecord]:
        """The finished trials."""
        return [trial for _, trial in sorted(self._state.trials.items())]

    @property
    def waiting(self) -> list[Request]:
        """The trials that have been asked for and not told of."""
        return [request for request in self._state.requests if request.number not in self._state.trials]

    @property
    def journal_path(self) -> Path | None:
        """Where the trials are recorded."""
        return self._journal.path if self._journal else None

    def plan(self) -> Plan:
        """Return the trials that a fresh search expects to run, and their cost."""
        recipes, settings = len(self.settings.recipes), self.settings
        planner, total = self._planner(0, costs.Costs()), self._budget * settings.steps
        own = exploring.for_the_peak(total, settings.steps) if settings.also else total
        rows = [(n * recipes, steps) for n, steps in planner.outline(own / recipes, evidence.guess(settings, ()))]
        if settings.also:
            left = total - sum(count * steps for count, steps in rows)
            rows += [(n, steps) for steps, n in exploring.rungs(planner, len(settings.also), rows[-1][1], left) if n]
        return Plan(settings.steps, tuple(rows), settings.step_name)

    def outlook(self) -> costs.Outlook:
        """Return how much of the budget is spent, and how long the rest should take."""
        measured = costs.measure(trials := self.trials, self.settings.steps)
        spent, total = costs.spent(trials, measured.planned), self._budget * (self.settings.steps + measured.planned)
        pace = measured.pace and measured.pace / min(self._width, 3)
        # Where start-up hides the time of the updates, the budget is mostly start-ups, whose time is known.
        is_known = measured.planned == measured.overhead and (measured.is_timed or measured.planned > 0)
        return costs.Outlook(spent, total, pace, is_known)

    def ask(self, most_updates: int | None = None, *, seconds: float = math.inf) -> list[Trial]:
        """Return the trials whose scores are awaited; they can all run at once. None are left at the end.

        Args:
            most_updates: Plan as if only this many updates were left.
            seconds: Plan to end within this time.
        """
        if self.needs_check:
            raise JournalError(
                f"{self.journal_path} is too old to show whose it is. If this job's, pass same_job=True."
            )
        spent, total, pace, _ = self.outlook()
        left = min(total - spent + 1e-6, math.inf if most_updates is None else most_updates)
        if seconds < math.inf:
            left = min(left, _TIME_MARGIN * seconds / pace if pace else _UNTIMED_UPDATES)
        waiting = self.waiting
        if sum(request.steps for request in waiting) > total - sum(trial.updates for trial in self.trials) + 1e-6:
            raise ValueError("The journal has trials under way that this budget cannot pay for: raise the budget.")
        if not waiting:
            waiting = self._next_round(left)
            if self._journal and waiting:
                self._journal.add_round(waiting)
            elif self._journal and not self._state.finished:
                self._journal.finish()
            self._state.requests += waiting
            self._state.finished = not waiting
        if self._journal:
            self._journal.make_room(len(waiting))
        return [self.trial_for(request) for request in waiting]

    def trial(self, number: int) -> Trial:
        """Return a fresh copy of an awaited trial."""
        return self.trial_for(self._awaited(number))

    def trial_for(self, request: Request) -> Trial:
        """Return the trial that a request describes."""
        number, recipe, peak, steps = request.number, request.recipe, request.peak, request.steps
        return self.settings.trial(recipe, peak, request.values, steps, number=number, dir=self._folder(number))

    def tell(self, trial: Trial | int, score: Any, seconds: float = 0.0) -> None:
        """Record the score of a trial, given itself or its number, and the time that it took if that is to count.

        Give NaN for a run that diverged. Do not tell of one that crashed: ask again, and run it again.
        """
        request = self._awaited(trial.number if isinstance(trial, Trial) else trial)
        if not isinstance(score, Outcome):
            run = trial if isinstance(trial, Trial) else self.trial_for(request)
            score = outcome_of(run, score, self.settings.metric, seconds)
        record = _in_todays_updates(TrialRecord(**vars(request), **vars(score)), self.settings)
        if self._identity and self._job and (changed := identity.changes(self._identity, identity.of_job(self._job))):
            raise JournalError(
                f"{changed[0]} was edited while the search ran, so trial {record.number} is not recorded. Undo the "
                "edit to go on, or start afresh. If it cannot affect the scores, pass same_job=True."
            )
        if self._journal:
            self._journal.add_trial(record)
        self._state.trials[record.number] = record
        self.clear_folder(record.number)

    def clear_folder(self, number: int) -> None:
        """Remove a trial's checkpoints, which would fill a disk, and keep only its log."""
        folder = self._folder(number)
        for path in set(folder.glob("*")) - {folder / LOG}:
            if path.is_dir() and not path.is_symlink():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)
        with suppress(OSError):
            folder.rmdir()

    def result(self) -> TuneResult:
        """Return the best answer so far."""
        return conclude(self.settings, self.trials, interrupted=not self._state.finished)

    def close(self) -> None:
        """Release the journal, and remove temporary trial folders."""
        if self._journal:
            self._journal.close()
        if self._scratch:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _awaited(self, number: int) -> Request:
        for request in (waiting := self.waiting):
            if request.number == number:
                return request
        raise ValueError(f"Trial {number} is not awaited; these are: {[request.number for request in waiting]}.")

    def _check_budget(self) -> None:
        settings, name = self.settings, "epochs" if self.settings.whole_epochs else "updates"
        length, (shortest, least) = settings.steps // settings.unit, _FEWEST[name]
        if length < shortest:
            raise ValueError(f"A run of {length} {name} is too short to tune: it takes {shortest}. Raise steps.")
        if round(self._budget * length, 6) < (least := least * len(settings.recipes)):
            raise ValueError(
                f"A search needs {least} {name} to spend, and budget={self._budget:g} for a run of {length:,} "
                f"allows {math.floor(self._budget * length):,}: pass budget={math.ceil(10 * least / length) / 10:g}."
            )

    def _planner(self, recipe: int, measured: costs.Costs) -> Planner:
        settings = self.settings
        shortest = settings.unit if settings.whole_epochs else _SHORTEST
        is_timed = measured.is_timed or not (measured.planned or settings.whole_epochs)
        bounds = settings.bounds[recipe]
        return Planner(settings.steps, self._width, bounds, settings.unit, shortest, measured.planned, is_timed)

    def _next_round(self, left: float) -> list[Request]:
        settings, trials = self.settings, self.trials
        measured, varied = costs.measure(trials, settings.steps), [trial for trial in trials if trial.explores]
        kept, wanted = 0.0, []
        if settings.also:
            total = costs.spent(trials, measured.planned) + left
            kept = total - exploring.for_the_peak(total, settings.steps + measured.planned)
        if not varied:
            wanted = self._round_for_the_peak(measured, round(left - kept, 6))
        if settings.also and not wanted:
            wanted = self._round_for_the_settings(measured, costs.spent(varied, measured.planned), left)
        first = max([*self._state.trials, *(request.number for request in self._state.requests)], default=-1) + 1
        return [self._request(number, recipe, step) for number, (recipe, step) in enumerate(wanted, first)]

    def _round_for_the_settings(self, measured: costs.Costs, spent: float, left: float) -> list[tuple[int, Step]]:
        """Only the best recipe's settings are tuned, and none if the peak's search was inconclusive."""
        found = conclude_peak(self.settings, tuple(trial for trial in self.trials if not trial.explores))
        if not found.conclusive:
            return []
        surface = evidence.surface(self.settings, self.trials, found.recipe, found.maximize, FINAL_DRAWS)
        planner, longest = self._planner(found.recipe, measured), max(trial.steps for trial in found.trials)
        return [(found.recipe, step) for step in exploring.next_round(planner, surface, longest, spent, left)]

    def _round_for_the_peak(self, measured: costs.Costs, left: float) -> list[tuple[int, Step]]:
        settings, trials = self.settings, self.trials
        own = evidence.by_recipe(settings, trials)
        if own[1:]:  # Plan as if none had stopped early, so that the recipes' lengths stay alike.
            left -= sum(trial.steps - trial.updates for trial in trials)
        maximize, doubt, is_settled = direction(settings, own[0])
        if doubt and is_settled:
            return []
        share = left / len(own)
        rounds = [self._round_of(self._planner(i, measured), some, maximize, share) for i, some in enumerate(own)]
        if doubt and 2 < len(own[0]) < _MOST_IN_DOUBT and rounds[0]:
            # Try both ways up, as long as trials are short.
            planner = self._planner(0, measured)
            both = dict.fromkeys(rounds[0][:1] + self._round_of(planner, own[0], not maximize, share)[:1])
            if planner.ladder(steps := min(step.steps for step in both), share - 2 * (steps + planner.overhead)):
                rounds[0] = [step for step in both if step.steps == steps]
        # Recipes move to a longer length together: those that are ready wait for the others.
        shortest = min((steps[0].steps for steps in rounds if steps), default=0)
        return [(i, step) for i, steps in enumerate(rounds) for step in steps if steps[0].steps == shortest]

    def _request(self, number: int, recipe: int, step: Step) -> Request:
        settings, moved = self.settings, zip(self.settings.also, step.positions, strict=False)
        values = settings.today | {each.name: each.value_at(position) for each, position in moved}
        peak = settings.peak_at(step.octave, 3)
        return Request(number, recipe, peak, step.steps, values=values, explores=bool(step.positions))

    def _round_of(self, planner: Planner, trials: tuple[TrialRecord, ...], maximize: bool, left: float) -> list[Step]:
        if trials and (
            left < min(trial.steps for trial in trials) + planner.overhead or verdict.dead_end(self.settings, trials)
        ):
            return []
        if trials and all(trial.diverged for trial in trials):
            return [Step(min(trial.steps for trial in trials), planner.bounds[0])]
        done = [Step(trial.steps, math.log2(trial.peak)) for trial in trials]
        if len(trials) <= 2 and (opening := planner.opening(left, evidence.guess(self.settings, trials), done)):
            return opening
        return planner.next_round(evidence.posterior(self.settings, trials, maximize, _DRAWS), left)

    def _folder(self, number: int) -> Path:
        if not (self._journal or self._scratch):
            self._scratch = Path(tempfile.mkdtemp(prefix="stepsize-"))
        return (self._journal.trial_folders if self._journal else self._scratch or Path()) / f"{number:03}"


def _in_todays_updates(record: TrialRecord, settings: Settings) -> TrialRecord:
    """Count a trial with another batch size by its samples."""
    if (ratio := settings.batch_ratio(record.values)) == 1:
        return record
    updates = record.steps if record.score is not None else min(math.ceil(record.updates * ratio), record.steps)
    return replace(record, updates=updates, steps_per_epoch=None)


def _over(recipe: Schedule, steps: int, steps_per_epoch: int | None) -> Schedule:
    """Resolve a recipe over the run. It is given the length of an epoch only if it needs one."""
    with suppress(UnresolvedError):
        return recipe.over(steps)
    return recipe.over(steps, steps_per_epoch=steps_per_epoch)
