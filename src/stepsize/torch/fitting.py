"""`fit`: from a model to a trained model, in one call."""

import math
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from stepsize.search.judging import evidence
from stepsize.search.progress import RunProgress
from stepsize.search.result import FINAL_DRAWS, TuneResult
from stepsize.search.tuning import TuneOptions
from stepsize.torch.also import TorchResult, rebatched
from stepsize.torch.guarding.checkpoints import Checkpoints
from stepsize.torch.guarding.guard import Guard, Rescue
from stepsize.torch.guarding.position import PlacedStream
from stepsize.torch.guarding.state import State
from stepsize.torch.scheduling.scheduler import Scheduler
from stepsize.torch.searches import tune
from stepsize.torch.training.loop import Loop, Loss, Optimizers, device_of
from stepsize.torch.training.processes import Readback, anywhere
from stepsize.torch.training.session import Session
from stepsize.trials import TrialStopped, processes
from stepsize.trials.monitor import Trouble

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_STRETCH = 32  # Updates between two looks at the clock.
_LEAST_SECONDS, _SHARE_OF_TIME = 2.0, 0.01  # Between checkpoints, and for them.
_AT_ONCE = 1e-9  # Seconds.


@dataclass(frozen=True, repr=False, eq=False)
class FitResult:
    """A finished run. Print it for a summary.

    Attributes:
        search: The search that chose its settings.
        losses: The training loss of each update.
        score: That of the trained model.
        rescues: Each time that the guard went back.
    """

    search: TorchResult
    losses: NDArray[np.float64]
    score: float
    rescues: tuple[Rescue, ...]

    def plot(self, ax: Axes | None = None) -> Axes:
        """Draw the training loss, and the rescues."""
        from stepsize.report.tuning import draw_fit

        return draw_fit(self.losses, [(each.back_to, each.update) for each in self.rescues], ax)

    def __repr__(self) -> str:
        search = str(self.search).removesuffix(f"\n{self.search.code}")
        trained = f"Trained for {len(self.losses):,} updates, to a {self.search.metric or 'score'} of {self.score:.6g}."
        return "\n".join([search, *map(str, self.rescues), trained])


def fit(  # noqa: D417
    model: nn.Module,
    optimizer: Optimizers,
    loss: Loss,
    train_batches: Iterable[Any],
    valid_batches: Iterable[Any] | None = None,
    *,
    epochs: float | None = None,
    steps: int | None = None,
    folder: str | os.PathLike[str] | None = None,
    budget: float | None = None,
    seed: int = 0,
    score: Callable[[Any], Any] | None = None,
    accumulate: int = 1,
    clip: float | None = None,
    autocast: torch.dtype | bool = False,
    **options: Unpack[TuneOptions],
) -> FitResult:
    """Search, apply the result, and train the model in place under a `Guard`. It is left in eval mode.

    The arguments are those of `stepsize.torch.tune`. With several processes, call it in each.

    Args:
        folder: Where the journal and checkpoints go. The same call then goes on from there, after any crash.

    Raises:
        ValueError: The search was inconclusive. The model is then as it was.
        RunLostError: The run kept breaking down.
    """
    loop = Loop(model, optimizer, loss, train_batches, valid_batches, score, accumulate, clip, autocast)
    loop.check_scorable()
    with processes.together():
        done = 0 if folder is None else _prepare(Path(folder), loop, options)
    search = tune(
        model, optimizer, loss, train_batches, valid_batches, epochs=epochs, steps=steps, budget=budget, seed=seed,
        score=score, accumulate=accumulate, clip=clip, autocast=autocast, **options,
    )  # fmt: skip
    if search.cancelled:
        raise KeyboardInterrupt
    if not search.conclusive:
        raise ValueError(f"Nothing was trained, since the search is inconclusive: {search.reason}")
    search.apply(optimizer)
    with processes.together(), torch.enable_grad():
        run = FullRun(loop, search, folder, may_rise=_may_rise(search))
        if done:
            run.resume(done)
        with RunProgress(run.total, options.get("progress")) as bar:
            run.train(bar)
        final = run.session.evaluate(options.get("metric"))
    return FitResult(search, np.array(run.losses), final, tuple(run.guard.rescues))


def _prepare(folder: Path, loop: Loop, options: TuneOptions) -> int:
    """Start from the state that an earlier call did, however the model was seeded. Return the updates it made."""
    checkpoints = Checkpoints(folder, State(loop.model, loop.optimizers, None))
    options["journal"] = options.get("journal") or folder / "search.jsonl"
    if (done := checkpoints.latest()) is None:
        checkpoints.save(0, {}, None)
    else:
        checkpoints.load(0)
    if done:  # The search only checks that the job is the same: more trials would change a run that is under way.
        options["time_limit"] = _AT_ONCE
    return done or 0


def _may_rise(search: TuneResult) -> bool:
    """Whether the trials' training loss rose as their score improved."""
    own = evidence.by_recipe(search.settings, search.trials)[search.recipe]
    return evidence.posterior(search.settings, own, search.maximize, FINAL_DRAWS).job.contrary


class FullRun:
    """Trains under a guard, and saves checkpoints if it has a folder."""

    def __init__(
        self, loop: Loop, search: TuneResult, folder: str | os.PathLike[str] | None, *, may_rise: bool | None
    ) -> None:
        schedule = search.trial().schedule
        self.total, self.losses = schedule.total or 0, list[float]()
        self.session, self._readback = Session(loop), Readback()
        self.session.seed(search.settings.seed)
        self._batches = PlacedStream(
            rebatched(loop.train_batches, search.values.get("batch_size")), device_of(loop.model)
        )
        self._scheduler = Scheduler(loop.optimizer, schedule, check_pace=False)
        self.guard = Guard(loop.model, loop.optimizer, self._scheduler, self.session.scaler, may_rise=may_rise)
        state = State(loop.model, loop.optimizers, self.session.scaler)
        self._checkpoints = None if folder is None else Checkpoints(Path(folder), state)
        self._next_save = time.monotonic() + _LEAST_SECONDS

    def train(self, bar: RunProgress) -> None:
        """Take the updates that remain."""
        while (done := len(self.losses)) < self.total:
            self._train(min(_STRETCH, self.total - done))
            bar.count(len(self.losses), self.losses[-_STRETCH:])
            if len(self.losses) == self.total or (self._checkpoints and anywhere(time.monotonic() > self._next_save)):
                self.guard.check_now()
                self._save()

    def resume(self, update: int) -> None:
        """Go on from a checkpoint."""
        assert self._checkpoints
        tensors, plain = self._checkpoints.load(update)
        self._scheduler.load_state_dict(plain["scheduler"])
        self.guard.load_state_dict(plain["guard"])
        self.losses = tensors["losses"].tolist()
        if update < self.total:
            self._batches.go_to(plain["position"])

    def _train(self, count: int) -> None:
        update, add, judge = self.session.update, self._readback.add, self._judge
        for _ in range(count):
            try:
                judge(add(update(self._batches, self._scheduler)))
            except TrialStopped:  # The loss raised an error in place of returning NaN.
                self.losses += [*self._readback.flush(), math.nan]
                self._scheduler.step()
                self.guard._rescue(Trouble("not finite", len(self.losses) - _STRETCH // 2, is_sudden=True))
        judge(self._readback.flush())

    def _judge(self, losses: list[float]) -> None:
        if losses:
            self.losses += losses
            self.guard._judge(losses)

    def _save(self) -> None:
        if self._checkpoints:
            started = time.monotonic()
            parts = {"scheduler": self._scheduler.state_dict(), "guard": self.guard.state_dict()}
            losses = {"losses": torch.tensor(self.losses, dtype=torch.float64)}
            self._checkpoints.save(len(self.losses), losses, parts | {"position": self._batches.position()})
            self._next_save = (now := time.monotonic()) + max((now - started) / _SHARE_OF_TIME, _LEAST_SECONDS)
