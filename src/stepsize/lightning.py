"""A schedule, or a trial of a search, as a Lightning callback."""

import importlib
import math
import os
import sys
from collections.abc import Mapping
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from stepsize.adapting import common
from stepsize.adapting.outputs import divert_lightning, shared_folder
from stepsize.extras import needs
from stepsize.schedules import Schedule
from stepsize.trials.trial import ScheduleLike, Trial, TrialNotObeyedError, schedule_of

with needs("lightning"):
    from stepsize.adapting.pytorch import Guarding, Reporter, SoleScheduler, Window, apply_values

    if TYPE_CHECKING:
        import lightning.pytorch as pl
        from lightning.pytorch import Callback as _Callback
    else:  # Lightning comes under two names, whose classes do not mix: serve those in use.
        _names = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
        if not _names:
            _only_old_name = find_spec("pytorch_lightning") and not find_spec("lightning")
            _names = ["pytorch_lightning" if _only_old_name else "lightning.pytorch"]
        pl = importlib.import_module(_names[0])
        _Callback = type("_Callback", tuple(sys.modules[name].Callback for name in _names), {})

__all__ = ["Callback"]

_SMOKE_TEST_TOTAL = 10**6  # fast_dev_run hides the run's length, and a warm-up must still fit.
_CANNOT_SPAWN = (
    "A trial cannot report from processes that Lightning spawns or forks: use strategy='ddp', or start with torchrun."
)


class _Scheduler(SoleScheduler):
    """Steps once for a batch that made an update, however often it is asked to."""

    def follow(self, trainer: pl.Trainer) -> None:
        self._trainer, self.global_step = trainer, trainer.global_step

    def step(self) -> None:  # type: ignore[override]
        if (global_step := self._trainer.global_step) != self.global_step:
            self.global_step = global_step
            if not getattr(self.optimizer, "overflow", False):  # DeepSpeed has skipped the update.
                super().step()


class Callback(_Callback):
    """Apply a schedule to a module's optimizers: `Trainer(callbacks=[ss.lightning.Callback(schedule)])`.

    The total and the epoch length come from the trainer, unless the schedule has its own.
    `configure_optimizers` returns optimizers only. Works with `lightning` and `pytorch_lightning`.

    Given a `Trial`, the run lasts `trial.steps` updates, reports each one's loss and ends with a
    validation. Its weight decay, momentum and betas go into the optimizers.
    In a search, checkpoints go to `trial.dir`, and loggers and early stopping are off.

    Args:
        schedule: A schedule, its text form, a config or a `Trial`.
        guard: Whether to run under a `stepsize.torch.Guard`, or a dict of its options.
        **options: `momentum`, `weight_decay` or `plateau`, as for `stepsize.torch.Scheduler`.

    Attributes:
        scheduler: The `stepsize.torch.Scheduler` at work, once training has started.
        rescues: Those of the guard.
    """

    if not TYPE_CHECKING:  # Lightning skips a hook that is None; calling empty ones would cost more than the scheduler.
        on_train_batch_start = on_before_zero_grad = on_before_optimizer_step = None
        on_before_backward = on_after_backward = None

    def __init__(self, schedule: ScheduleLike, *, guard: bool | Mapping[str, Any] = False, **options: Any) -> None:
        self._guarding, self._window = Guarding(guard), Window()
        self.rescues = self._guarding.rescues
        self.scheduler: _Scheduler | None = None
        self._schedule, self._options = schedule_of(schedule), options
        self._saved: dict[str, Any] = {}
        self._reporter = Reporter(schedule) if isinstance(schedule, Trial) else None
        self._scratch = isinstance(schedule, Trial) and schedule.scratch
        self._process, self._had_batch = os.getpid(), True
        self._log: Any = None
        common.free_earlier_trials(schedule)

    @property
    def log(self) -> Any:
        """The module's `log`. Lightning sets it before loggers make their folders, and calls every hook after."""
        return self._log

    @log.setter
    def log(self, log: Any) -> None:
        self._log = log
        if self._scratch and hasattr(log, "__self__"):
            self._keep_apart(log.__self__.trainer)

    def __getstate__(self) -> dict[str, Any]:
        if self._scratch:
            raise RuntimeError(_CANNOT_SPAWN)
        return vars(self)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        """Give a trial its length."""
        _check_internals(trainer, self)
        if self._reporter and stage == "fit":
            if self._scratch:
                self._keep_apart(trainer)
            # Under manual optimization max_steps counts every optimizer's steps, so only should_stop ends the run.
            steps = self._reporter.trial.steps if pl_module.automatic_optimization else -1
            loop = trainer.fit_loop
            loop.max_epochs, loop.min_epochs, loop.epoch_loop.max_steps, loop.epoch_loop.min_steps = -1, 0, steps, None

    def on_train_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Build the scheduler. Any earlier, asking for the loader's length would lose its saved state."""
        if configs := trainer.lr_scheduler_configs:
            other = type(configs[0].scheduler).__name__
            raise common.second_scheduler(other, "return only optimizers from configure_optimizers()")
        scaler = getattr(trainer.precision_plugin, "scaler", None)
        self._is_manual = not pl_module.automatic_optimization
        # Under manual optimization a batch may hold any number of steps.
        options: dict[str, Any] = {"check_pace": not self._is_manual, **self._options}
        if self._reporter:
            apply_values(self._reporter.trial, trainer.optimizers)
        scheduler = _Scheduler(trainer.optimizers, _fitted_to(trainer, self._schedule), scaler, **options)
        scheduler.follow(trainer)
        # A checkpoint made without this callback still tells how many updates it holds.
        done = trainer.global_step // len(trainer.optimizers)
        if done:
            is_second_fit = self.scheduler and self.scheduler.global_step == trainer.global_step
            scheduler.load_state_dict(
                self._saved
                or (self.scheduler.state_dict() if self.scheduler and is_second_fit else {"last_epoch": done})
            )
        if self._reporter:
            common.check_fresh_start(
                self._reporter.trial, done, "build a new Trainer in train(), and pass no ckpt_path"
            )
            self._reporter.restart(done)
            per_epoch = [] if self._is_manual else _updates_per_epoch(trainer)
            self._reporter.describe(scheduler, per_epoch[-1] if per_epoch else None)
        self._guarding.start(pl_module, scheduler, self._saved.get("guard"))
        self.scheduler, self._saved, self._global_step = scheduler, {}, trainer.global_step
        configs.append(pl.utilities.types.LRSchedulerConfig(scheduler, interval="step"))

    def on_train_batch_end(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        """Step where Lightning does not, and hand the loss to the guard and the trial."""
        if self._is_manual and self.scheduler:
            self.scheduler.step()
        if not ((reporter := self._reporter) or self._guarding.is_wanted):
            return
        self._had_batch = True
        if isinstance(outputs, Mapping) and outputs.get("loss") is not None:
            self._window.add(outputs["loss"] * trainer.accumulate_grad_batches)  # Lightning has divided by it.
        elif self._is_manual and self._guarding.is_wanted:
            raise ValueError("The guard needs the loss: return it from training_step().")
        if trainer.global_step != self._global_step:
            self._global_step = trainer.global_step
            self._guarding.check(loss := self._window.close())
            intervals = (getattr(each, "_every_n_train_steps", 0) for each in trainer.checkpoint_callbacks)
            if any(interval and not trainer.global_step % interval for interval in intervals):
                self._guarding.check_now()
            if reporter:
                reporter.finish_update(loss)
            if reporter and reporter.updates >= reporter.trial.steps:
                # Unlike max_steps, this validates the final weights, even in the middle of an epoch.
                trainer.should_stop, trainer.check_val_every_n_epoch = True, 1

    def on_validation_start(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """Let no weights be scored that the guard has yet to undo."""
        if trainer.state.fn == "fit":
            self._guarding.check_now()

    def on_train_epoch_end(self, trainer: pl.Trainer, pl_module: pl.LightningModule) -> None:
        """End a trial whose data has run dry: with no limit on epochs, it would never end."""
        if self._reporter and not self._had_batch:
            raise TrialNotObeyedError(
                f"The loader gave no batches in epoch {trainer.current_epoch}: pass one that can be read again."
            )
        self._had_batch = False
        self._guarding.check_now()

    @property
    def state_key(self) -> str:
        """The name of this callback's state in a checkpoint."""
        return "stepsize"

    def state_dict(self) -> dict[str, Any]:
        """Return the scheduler's position and the guard's state, for Lightning's checkpoint."""
        guard = self._guarding.guard
        self._guarding.check_now()
        return (self.scheduler.state_dict() if self.scheduler else {}) | (
            {"guard": guard.state_dict()} if guard else {}
        )

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Keep a checkpoint's position until the scheduler is built."""
        self._saved = state_dict

    def _keep_apart(self, trainer: pl.Trainer) -> None:
        """Keep a trial away from the user's files and accounts, and from stopping early."""
        assert self._reporter
        if os.getpid() != self._process:
            raise RuntimeError(_CANNOT_SPAWN)
        trial, stoppers = self._reporter.trial, trainer.early_stopping_callbacks
        divert_lightning(trial, pl, trainer, shared_folder(trial))
        trainer.callbacks = [item for item in trainer.callbacks if item not in stoppers]  # type: ignore[attr-defined]


def _check_internals(trainer: Any, callback: Callback) -> None:
    fit_loop = vars(trainer.fit_loop)
    holds = {
        "Callback.log being set before setup()": callback.log is not None,
        "Trainer.lr_scheduler_configs being a live list": trainer.lr_scheduler_configs is trainer.lr_scheduler_configs,
        "Trainer._default_root_dir": hasattr(trainer, "_default_root_dir"),
        "ModelCheckpoint's record of its last file": all(
            {"_last_checkpoint_saved", "_last_global_step_saved"} <= vars(saver).keys()
            for saver in trainer.checkpoint_callbacks
            if isinstance(saver, pl.callbacks.ModelCheckpoint)
        ),
        "the limits in Trainer.fit_loop": {"max_epochs", "min_epochs", "epoch_loop"} <= fit_loop.keys()
        and {"max_steps", "min_steps"} <= vars(fit_loop["epoch_loop"]).keys(),
    }
    common.check_internals("lightning", holds)


def _fitted_to(trainer: pl.Trainer, schedule: Schedule) -> Schedule:
    if trainer.fast_dev_run:  # type: ignore[attr-defined]
        return common.fitted(schedule, "", steps=_SMOKE_TEST_TOTAL, steps_per_epoch=1, samples_per_step=1)
    if not trainer.lightning_module.automatic_optimization:
        return common.fitted(schedule, "Under manual optimization, Lightning cannot tell which batches make an update.")
    per_epoch, epochs = _updates_per_epoch(trainer), trainer.max_epochs or -1
    accumulations = _accumulations(trainer)
    steady = accumulations[0] if len(set(accumulations)) == 1 else None
    limits = [trainer.max_steps] if trainer.max_steps > 0 else []
    if per_epoch and epochs > 0:
        limits.append(sum(per_epoch[:epochs]) + per_epoch[-1] * max(epochs - len(per_epoch), 0))
    batch_size = getattr(trainer.train_dataloader, "batch_size", None)
    return common.fitted(
        schedule,
        "Lightning knows the total from Trainer(max_steps=), or from max_epochs= and a loader that has a length.",
        steps=min(limits, default=None),
        steps_per_epoch=per_epoch[0] if per_epoch and steady else None,
        samples_per_step=batch_size * steady * trainer.world_size if batch_size and steady else None,
    )


def _updates_per_epoch(trainer: pl.Trainer) -> list[int]:
    batches = trainer.num_training_batches
    return [math.ceil(batches / n) for n in _accumulations(trainer)] if math.isfinite(batches) else []


def _accumulations(trainer: pl.Trainer) -> list[int]:
    """Return the batches in an update for the first epochs; the last value holds from then on."""
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if hasattr(callback, "get_accumulate_grad_batches"):  # GradientAccumulationScheduler, under either name.
            return [callback.get_accumulate_grad_batches(epoch) for epoch in range(max(callback.epochs) + 1)]
    return [trainer.accumulate_grad_batches]
