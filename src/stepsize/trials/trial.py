"""One run that a search asks for, and the checks that it was carried out as asked."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from importlib import import_module
from pathlib import Path
from typing import Any, Literal, SupportsFloat

from stepsize.schedules import Schedule, parse
from stepsize.trials import breakdown
from stepsize.trials.processes import Stopping
from stepsize.trials.values import Values

LOG = "log.txt"
"""The one file in a trial's folder that outlasts the trial, when there is a journal."""
_SKIPPED_UPDATES = 32  # It also skips some updates while its loss scale settles.
# It knows the frameworks, which this layer does not. Every process that runs a trial needs it, adapter or no adapter.
_SHIELD = "stepsize.adapting.shield"
_running: ContextVar[Trial | None] = ContextVar("trial", default=None)


class TrialStopped(Exception):
    """Raised by `Trial.report` to end a hopeless trial. Let it pass: the search catches it."""


class TrialNotObeyedError(RuntimeError):
    """The training function did not run the trial that it was given, so its score means nothing."""


class Trial:
    """What a training function is asked to do: `steps` updates that follow `schedule`.

    A search makes these. Make one yourself to run the same function in full:
    `train(ss.Trial(result.schedule))`.

    Attributes:
        steps: The number of optimizer updates to take.
        seed: The seed for initial weights and data order.
        number: The trial's place in its search, from 0.
        scratch: True for a search's experiment, which must leave nothing outside `dir`, and False for the real run.
        steps_per_epoch: The updates in one pass over the data. Set it if the search was not told; adapters do.
        present_peak: The rate that the job has of its own, which the search takes as a guess. Adapters set it.
        losses: The losses reported so far.
        stopped: Whether `report` has ended the trial.
        cleanups: An `ExitStack` that the search closes when the trial ends, however it ends.
    """

    def __init__(
        self,
        schedule: Schedule | str,
        seed: int = 0,
        dir: str | Path | None = None,
        *,
        number: int = 0,
        scratch: bool = False,
        values: Mapping[str, float] | None = None,
        size: Any = None,
    ) -> None:
        self._schedule = parse(schedule)
        if self._schedule.total is None:
            raise ValueError(f"A trial needs a length: call .over(steps) on {self._schedule}.")
        self.steps: int = self._schedule.total
        self.seed = seed
        self.number = number
        self.scratch = scratch
        self.steps_per_epoch: int | None = None
        self.present_peak: float | None = None
        self.losses: list[float] = []
        self.stopped = False
        self.cleanups = ExitStack()
        self._dir = None if dir is None else Path(dir)
        self._warmup = self._schedule.warmup_steps
        self._was_read = False
        self._values = dict(values or {})
        self._today = self._values  # The user's own values, which a search fills in.
        self._values_read: set[str] = set()
        self._size, self._owes_size = size, False  # A search with several sizes has the job read it.
        self._stopping: Stopping | None = None
        self._clocks: list[Callable[[], int]] = []
        self._output: Literal["log", "screen"] | None = None  # None leaves it where the job sends it.

    @property
    def schedule(self) -> Schedule:
        """The schedule to follow, resolved over `steps`."""
        self._was_read = True
        self._values_read.add("warmup")
        return self._schedule

    @property
    def values(self) -> dict[str, Any]:
        """The other settings that are being tuned, by name. The job must apply each, unless an adapter does."""
        return Values(self._values, self._values_read)

    @property
    def size(self) -> Any:
        """The label of the model to build, where the search has `sizes`."""
        self._owes_size = False
        return self._size

    @property
    def peak(self) -> float:
        """The schedule's peak, for code that builds a schedule of its own."""
        self._was_read = True
        if (peak := self._schedule.peak) is None:
            raise ValueError(f"{self._schedule} has no peak: give it one with peak=.")
        return peak

    @property
    def epochs(self) -> int:
        """The length in whole epochs. Where their length is not known, the schedule itself counts epochs."""
        return -(-self.steps // (self.steps_per_epoch or 1))

    @property
    def dir(self) -> Path:
        """A scratch folder of this trial's own. A search empties it when the trial is over."""
        if self._dir is None:
            self._dir = Path(tempfile.mkdtemp(prefix="stepsize-"))
        self._dir.mkdir(parents=True, exist_ok=True)
        return self._dir

    def report(self, loss: SupportsFloat) -> None:
        """Record the training loss of one update, unsmoothed.

        With several processes, each may report its own loss: they stop together.

        Raises:
            TrialStopped: A scratch run has diverged, and the rest of it would be wasted.
        """
        losses = self.losses
        losses.append(float(loss.item() if hasattr(loss, "item") else loss))
        if len(losses) > self.steps:
            raise TrialNotObeyedError(
                f"More than {self.steps:,} losses were reported in a trial of {self.steps:,} updates: stop after "
                "trial.steps updates, and report once an update, not once a micro-batch."
            )
        is_lost = self.scratch and breakdown.is_lost(losses, self._warmup)
        if self.stopped or (self._stopping.is_due(len(losses), is_lost) if self._stopping else is_lost):
            self.stopped = True
            raise TrialStopped(f"The loss diverged by update {len(losses):,}.")

    @contextmanager
    def _watching(self) -> Iterator[None]:
        token = _running.set(self)
        with self.cleanups:
            self.cleanups.callback(_running.reset, token)
            import_module(_SHIELD).raise_shields(self)
            yield

    def _check_obeyed(self, *, diverged: bool) -> None:
        """Raise unless the run followed the trial. One that diverged may have ended early."""
        if not self._was_read:
            raise TrialNotObeyedError(
                "train() never read trial.schedule, so every trial ran at the same rate: "
                "pass it to ss.torch.Scheduler or an adapter, or set the rate to trial.schedule(t) yourself."
            )
        if diverged:
            return
        if self._owes_size:
            raise TrialNotObeyedError(
                "train() never read trial.size, so every trial would train the same model: build the one that it names."
            )
        if unread := [name for name in self._values if name not in self._values_read]:
            where = "trial.schedule" if unread[0] == "warmup" else f"trial.values[{unread[0]!r}]"
            raise TrialNotObeyedError(
                f"train() never read {where}, so every trial would run with the same {unread[0]}: "
                "apply it, or leave it out of also=."
            )
        if self._clocks:
            counted = min((clock() for clock in self._clocks), key=lambda n: abs(n - self.steps))
            if abs(counted - self.steps) > min(self.steps // 2, _SKIPPED_UPDATES + self.steps // 1000):
                raise TrialNotObeyedError(
                    f"The scheduler was {f'stepped {counted:,} times' if counted else 'never stepped'} in a trial of "
                    f"{self.steps:,} updates: take trial.steps updates, and call scheduler.step() after each."
                )
        if 0 < len(self.losses) < self.steps:
            raise TrialNotObeyedError(
                f"{len(self.losses):,} losses were reported in a trial of {self.steps:,} updates: run for trial.steps "
                "updates (no early stopping, and start the data again when it runs out), and report every one."
            )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"cleanups": ExitStack(), "_clocks": []}  # These belong to the process that runs it.

    def __repr__(self) -> str:
        others = f", values={self._values}" * bool(self._values) + f", size={self._size!r}" * (self._size is not None)
        return f"Trial({self._schedule!r}, seed={self.seed}{others})"


type ScheduleLike = Schedule | str | Mapping[str, Any] | Trial
"""What schedulers and adapters accept."""


def schedule_of(source: ScheduleLike) -> Schedule:
    """Return the schedule that `source` is, describes or holds."""
    return source.schedule if isinstance(source, Trial) else parse(source)


def running_trial() -> Trial | None:
    """Return the trial of a search that this code is running in, if any."""
    return _running.get()


def describe_job(trial: Trial | None, *, steps_per_epoch: int | None = None, peak: float | None = None) -> None:
    """Tell a trial what is known of its job. What it knows already, it keeps."""
    if trial:
        trial.steps_per_epoch = trial.steps_per_epoch or steps_per_epoch or None
        trial.present_peak = trial.present_peak or peak or None


def watch_clock(updates_seen: Callable[[], int]) -> None:
    """Let the running trial, if there is one, check afterwards that a scheduler kept pace."""
    if trial := _running.get():
        trial._clocks.append(updates_seen)
