"""The ask/tell interface that lies under every way of running a search."""

import math
import os
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from stepsize.schedules import Schedule, arguments
from stepsize.search.journal import identity
from stepsize.search.journal.file import Contents, Journal
from stepsize.search.model.planner import LEAST_UPDATES
from stepsize.search.model.verdict import rounded
from stepsize.search.result import TuneResult, conclude
from stepsize.search.settings import Settings, read_shapes
from stepsize.trials.record import Outcome, Request, TrialRecord, higher_is_better, outcome_of, score_of
from stepsize.trials.trial import LOG, Trial

_FEWEST_STEPS = 20


@dataclass(frozen=True, repr=False)
class Plan:
    """What a search expects to run: `rows` of (trials, updates each). Trials that surprise it change the plan."""

    steps: int
    rows: tuple[tuple[int, int], ...]

    @property
    def cost(self) -> float:
        """The updates planned, in full runs."""
        return sum(count * steps for count, steps in self.rows) / self.steps

    def __repr__(self) -> str:
        rows = (f"{count:>3} trials of {steps:,} updates" for count, steps in self.rows)
        return "\n".join([*rows, f"In all {self.cost:.2f} full runs of {self.steps:,} updates."])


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
        budget: float = 1.5,
        seed: int = 0,
        *,
        schedule: Schedule | str | Sequence[Schedule | str] | None = None,
        maximize: bool | None = None,
        metric: str | None = None,
        start: float | None = None,
        workers: int = 1,
        journal: str | os.PathLike[str] | None = None,
        job: Callable[..., Any] | None = None,
        same_job: bool = False,
    ) -> None:
        steps, budget = arguments.count("steps", steps), arguments.positive("budget", budget)
        shapes = tuple(shape.over(steps) for shape in read_shapes(schedule))
        maximize = higher_is_better(metric) if maximize is None else bool(maximize)
        self.settings = Settings(steps, shapes, int(seed), maximize, metric, start and float(start))
        self.updates = math.floor(round(budget * steps, 6))
        """The most updates that all the trials together may take."""
        if steps < _FEWEST_STEPS or self.updates < LEAST_UPDATES * len(shapes):
            raise ValueError(
                f"Too few updates to tune: steps={steps:,} at budget={budget:g} allows {self.updates:,}. A search "
                f"needs a run of {_FEWEST_STEPS} and {LEAST_UPDATES * len(shapes)} to spend: raise steps or budget."
            )
        self._planners = [self.settings.planner(i, arguments.count("workers", workers)) for i in range(len(shapes))]
        self._job, self._journal = job, None
        self._scratch: Path | None = None
        self._state = Contents(self.settings, {})
        if journal is not None:
            digests = identity.of_job(job) if job else {}
            self._journal = Journal(Path(journal), self.settings, digests, same_job=same_job)
            self._state = self._journal.contents

    @property
    def trials(self) -> list[TrialRecord]:
        """The finished trials."""
        return [trial for _, trial in sorted(self._state.trials.items())]

    def plan(self) -> Plan:
        """Return the trials that a fresh search expects to run, and their cost."""
        shapes = len(self._planners)
        rows = self._planners[0].outline(self.updates // shapes)
        return Plan(self.settings.steps, tuple((count * shapes, steps) for steps, count in rows))

    def ask(self, most_updates: int | None = None) -> list[Trial]:
        """Return the trials whose scores are awaited; they can all run at once. None are left at the end.

        Args:
            most_updates: Plan as if only this many updates were left, when time is short.
        """
        left = self.updates - sum(trial.updates for trial in self.trials)
        waiting = self._waiting()
        if waiting and sum(request.steps for request in waiting) > left:
            raise ValueError("The journal has trials under way that this budget cannot pay for: raise the budget.")
        if not waiting:
            waiting = self._next_round(left if most_updates is None else min(left, most_updates))
            if self._journal and waiting:
                self._journal.add_round(waiting)
            elif self._journal and not self._state.finished:
                self._journal.finish()
            self._state.requests += waiting
            self._state.finished = not waiting
        if self._journal and waiting:
            self._journal.make_room(len(waiting))
        return [self.trial(request.number) for request in waiting]

    def trial(self, number: int) -> Trial:
        """Return a fresh copy of an awaited trial."""
        request = self._awaited(number)
        schedule = self.settings.shapes[request.shape].with_peak(request.peak).shrink(request.steps)
        return Trial(schedule, self.settings.seed, self._folder() / f"{number:03}", number=number, scratch=True)

    def tell(self, trial: Trial | int, score: Any) -> None:
        """Record the score of a trial, given itself or its number.

        Give NaN for a run that diverged. Do not tell of one that crashed: ask again, and run it again.
        """
        trial = trial if isinstance(trial, Trial) else self.trial(trial)
        request = self._awaited(trial.number)
        if not isinstance(score, Outcome):
            score = outcome_of(trial, math.nan if trial.stopped else score_of(score, self.settings.metric), 0.0)
        record = TrialRecord(**vars(request), **vars(score))
        if self._journal:
            self._journal.add_trial(record)
        self._state.trials[record.number] = record
        _clear(self._folder() / f"{record.number:03}")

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

    def _waiting(self) -> list[Request]:
        return [request for request in self._state.requests if request.number not in self._state.trials]

    def _awaited(self, number: int) -> Request:
        for request in (waiting := self._waiting()):
            if request.number == number:
                return request
        raise ValueError(f"Trial {number} is not awaited; these are: {[request.number for request in waiting]}.")

    def _next_round(self, left: int) -> list[Request]:
        trials, shapes = self.trials, len(self._planners)
        if len({trial.shape for trial in trials}) > 1:  # Plan as if none had stopped early, so lengths stay alike.
            left = min(left, self.updates - sum(trial.steps for trial in trials))
        number = max([*self._state.trials, *(request.number for request in self._state.requests)], default=-1) + 1
        points = [self.settings.points(trials, shape) for shape in range(shapes)]
        rounds = [
            planner.next_round(some, left // shapes) for planner, some in zip(self._planners, points, strict=True)
        ]
        # Shapes move to a longer length together: those that are ready wait for the others.
        shortest = min((steps for steps, octaves in rounds if octaves), default=0)
        wanted = [(shape, octave) for shape, (n, octaves) in enumerate(rounds) if n == shortest for octave in octaves]
        return [Request(number + i, shape, rounded(octave, 3), shortest) for i, (shape, octave) in enumerate(wanted)]

    def _folder(self) -> Path:
        if self._journal:
            return self._journal.trial_folders
        self._scratch = self._scratch or Path(tempfile.mkdtemp(prefix="stepsize-"))
        return self._scratch


def _clear(folder: Path) -> None:
    """Remove a finished trial's checkpoints, which would fill a disk, and keep only its log."""
    for path in set(folder.glob("*")) - {folder / LOG}:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)
    with suppress(OSError):
        folder.rmdir()
