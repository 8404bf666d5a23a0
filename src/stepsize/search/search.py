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
from stepsize.search.also.setting import Also, read_also
from stepsize.search.also.sizes import Sizes, read_sizes
from stepsize.search.journal import file, identity
from stepsize.search.journal.file import Contents, Journal, JournalError
from stepsize.search.judging import budgets, costs
from stepsize.search.judging.direction import best_of
from stepsize.search.result import Kept, TuneResult, conclude
from stepsize.search.rounds import Rounds
from stepsize.search.settings import Settings, read_recipes
from stepsize.trials import processes
from stepsize.trials.record import Outcome, Request, TrialRecord, outcome_of
from stepsize.trials.trial import LOG, Trial

_TIME_MARGIN = 0.9
_UNTIMED_UPDATES = 1000  # Planning for so few keeps the first trials, which set the pace, short.


@dataclass(frozen=True, repr=False)
class Plan:
    """What a search expects to run. Trials that surprise it change the plan.

    Attributes:
        rows: Pairs of a number of trials and the length of each.
        cost: Their updates, in full runs. Those of a smaller size count by its share of the parameters.
        sizes: The size of each row's trials, if the search has sizes.
    """

    steps: int
    rows: tuple[tuple[int, int], ...]
    cost: float
    sizes: tuple[str | None, ...]
    step_name: str = "updates"

    def __repr__(self) -> str:
        rows = (
            f"{count:>3} trial{'s' * (count != 1)} of {steps:,} {self.step_name}{f' at size {size}' * bool(size)}"
            for (count, steps), size in zip(self.rows, self.sizes, strict=True)
        )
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
        sizes: Sizes | None = None,
        max_size: Any = None,
        past: Any = None,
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
            read_sizes(sizes), None if max_size is None else str(max_size),
        )  # fmt: skip
        if past is not None:
            from stepsize.search.past.suggesting import head_start  # It needs pandas.

            self.settings = replace(self.settings, past=head_start(past, self.settings))
        self._budget = budgets.usual(self.settings) if budget is None else arguments.positive("budget", budget)
        self._is_budget_usual = budget is None
        self._width = arguments.count("workers", workers)
        budgets.check(self.settings, self._budget)
        self._job, self._journal = job, None
        self._scratch: Path | None = None
        self._state = Contents(self.settings, {})
        digests = identity.of_job(job) if job and journal is not None else {}
        self._identity = {} if same_job else digests
        if journal is not None:
            self._journal = Journal(Path(journal), self.settings, digests, same_job=same_job)
            self._state = self._journal.contents
            for request in self.waiting:
                if request.peak > (self.settings.max_peak or math.inf) or request.size not in self.settings.allowed:
                    self._state.requests.remove(request)
        self.needs_check = bool(self._identity and self._journal and self._journal.is_unverified)
        """Whether the journal's trials may be another job's. `tune` finds out, by running one of them again."""

    @property
    def updates(self) -> int:
        """The most updates that all the trials together may take, at the full size."""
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
        settings = self.settings
        rows = Rounds(settings, (), self._width).outline(self._budget * settings.steps)
        cost = sum(count * steps * settings.share_of(size) for count, steps, size in rows) / settings.steps
        return Plan(
            settings.steps, tuple(row[:2] for row in rows), cost, tuple(row[2] for row in rows), settings.step_name
        )

    def outlook(self) -> costs.Outlook:
        """Return how much of the budget is spent, and how long the rest should take."""
        tariff = costs.tariff(self.settings, trials := self.trials)
        full, shares = tariff.full, {name: own.share for name, own in tariff.by_size.items()}
        pace = full.pace and full.pace / min(self._width, 3)
        # The first trial pays for imports. Where start-up hides the time of the updates, it is most of the time left.
        is_known = len(trials) > 2 and (full.is_timed or full.overhead > 0)
        if unplanned := full.overhead - full.planned:
            unplanned *= max(sum(count for count, _ in self.plan().rows) - len(trials), 1)
        return costs.Outlook(tariff.spent(trials), self._budget * tariff.run, pace, is_known, shares, unplanned)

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
        if self._is_budget_usual:
            self._budget = max(self._budget, budgets.usual(self.settings, self.trials))
        spent, total, pace, *_ = self.outlook()
        left = min(total - spent + 1e-6, math.inf if most_updates is None else most_updates)
        if seconds < math.inf:
            left = min(left, _TIME_MARGIN * seconds / pace if pace else _UNTIMED_UPDATES)
        waiting = self.waiting
        lengths = [*((each.steps, each.size) for each in waiting), *((each.updates, each.size) for each in self.trials)]
        if waiting and sum(updates * self.settings.share_of(size) for updates, size in lengths) > total + 1e-6:
            raise ValueError("The journal has trials under way that this budget cannot pay for: raise the budget.")
        if not waiting:
            first = max([*self._state.trials, *(request.number for request in self._state.requests)], default=-1) + 1
            wanted = Rounds(self.settings, tuple(self.trials), self._width).next(left)
            waiting = [each.request(number, self.settings) for number, each in enumerate(wanted, first)]
            if self._journal and waiting:
                self._journal.add_round(waiting)
            elif self._journal and not self._state.finished:
                self._journal.finish()
            self._state.requests += waiting
            self._state.finished = not waiting
        if self._journal:
            self._journal.make_room(len(waiting))
        return [self.trial_for(request) for request in waiting]

    def _follow(self, requests: Sequence[Request]) -> None:
        """Take as the next round what the job's first process has asked for."""
        self._state.requests = [each for each in self._state.requests if each.number in self._state.trials] + [
            *requests
        ]
        self._state.finished = not requests

    def _take_the_firsts_state(self, journal: str | os.PathLike[str] | None) -> None:
        """In the job's other processes, go by the first one's settings and trials: their loaders may differ."""
        text = processes.share(file.encode(self._state).decode() if processes.can_talk() else "")
        if processes.rank() == 0:
            return
        # One that cannot talk yet reads the file, to which the first adds nothing until they have run a trial together.
        path = Path(journal or "")
        stored, _ = file.decode(path.read_bytes() if path.is_file() and not text else text.encode(), path)
        if stored:
            self.settings = replace(stored.settings, sizes=self.settings.sizes) if text else self.settings
            self._state = replace(stored, settings=self.settings)

    def trial(self, number: int) -> Trial:
        """Return a fresh copy of an awaited trial."""
        return self.trial_for(self._awaited(number))

    def trial_for(self, request: Request) -> Trial:
        """Return the trial that a request describes."""
        return self.settings.trial(
            request.recipe, request.peak, request.values, request.steps,
            size=request.size, number=request.number, dir=self._folder(request.number),
        )  # fmt: skip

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
        rival = self._best_full_run()
        self._state.trials[record.number] = record
        for each in {record, rival or record} - {self._best_full_run()}:
            self.clear_folder(each.number)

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
        result = conclude(self.settings, self.trials, interrupted=not self._state.finished)
        return replace(result, kept=self._kept())

    def close(self) -> None:
        """Release the journal, and remove temporary trial folders, except that of a full run."""
        if self._journal:
            self._journal.close()
        kept = self._kept()
        for folder in self._scratch.iterdir() if self._scratch and self._scratch.exists() else ():
            if not (kept and folder == kept.folder):
                shutil.rmtree(folder, ignore_errors=True)
        if self._scratch and not kept:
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

    def _best_full_run(self) -> TrialRecord | None:
        settings = self.settings
        full = [
            t for t in self.trials if (t.steps, t.size) == (settings.steps, settings.target) and t.score is not None
        ]
        full = [trial for trial in full if trial.purpose != "timing"]
        return best_of(full, settings, self.trials) if full else None

    def _kept(self) -> Kept | None:
        if (self._journal or self._scratch) and (trial := self._best_full_run()) and processes.rank() == 0:
            folder = self._folder(trial.number)
            return Kept(trial, folder) if set(folder.glob("*")) - {folder / LOG} else None
        return None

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
