"""A schedule, or a trial of a search, for the `Trainer` of Hugging Face's transformers."""

import math
import warnings
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

from stepsize.adapting import outputs, shield
from stepsize.adapting.common import check_fresh_start, check_internals, fitted, override, second_scheduler
from stepsize.extras import needs
from stepsize.schedules import Schedule
from stepsize.schedules.lengths import UnresolvedError
from stepsize.search.executors.local import gpus_for_each_of_ours
from stepsize.trials.trial import ScheduleLike, Trial, running_trial, schedule_of

with needs("transformers"):
    import torch
    from transformers import (
        EarlyStoppingCallback,
        Trainer,
        TrainerCallback,
        TrainerControl,
        TrainerState,
        TrainingArguments,
    )
    from transformers.integrations.integration_utils import get_reporting_integration_callbacks
    from transformers.trainer_utils import SaveStrategy, has_length, set_seed

    from stepsize.adapting.pytorch import Guarding, Reporter, SoleScheduler, Window, apply_values
    from stepsize.torch import Rescue

__all__ = ["attach"]


def attach(
    trainer: Trainer, schedule: ScheduleLike, *, guard: bool | Mapping[str, Any] = False, **options: Any
) -> list[Rescue]:
    """Make `trainer.train()` follow a schedule, in place of `lr_scheduler_type` and the warm-up arguments.

    The total and the epoch length come from the trainer, unless the schedule has its own. Attaching
    again replaces the schedule.

    Given a `Trial`, the run lasts `trial.steps` updates, takes `trial.seed` and reports each update's loss.
    Its weight decay, momentum, betas and batch size for each device are applied.
    Until a search's trial ends, the arguments lead to `trial.dir`; reporting, the Hub and early stopping are off.

    Args:
        trainer: A `Trainer`, or an instance of a subclass.
        schedule: A schedule, its text form, a config or a `Trial`. With no peak, `learning_rate` is the peak.
        guard: Whether to run under a `stepsize.torch.Guard`, or a dict of its options.
        **options: `momentum`, `weight_decay` or `plateau`, as for `stepsize.torch.Scheduler`.

    Returns:
        A list that holds the guard's rescues as they come.
    """
    if not isinstance(trainer, Trainer):
        raise TypeError(f"attach() takes a transformers Trainer and then a schedule, not {trainer!r:.80}.")
    check_internals("transformers", {"Trainer._created_lr_scheduler": hasattr(trainer, "_created_lr_scheduler")})
    _check_unscheduled(trainer)
    kind: Any = _TrialDriver if isinstance(schedule, Trial) else _Driver
    driver = kind(trainer, schedule, guarding := Guarding(guard), options)
    for earlier in [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, _Driver)]:
        earlier.undo.close()
        if (trial := running_trial()) and earlier.source is not trial:
            trial.cleanups.callback(earlier.attach)
    if trainer in shield.built_in_a_trial and not running_trial():
        _connect(trainer)
    driver.attach()
    return guarding.rescues


def _connect(trainer: Trainer) -> None:
    """Do for the real run what a trial kept the trainer's constructor from doing."""
    shield.built_in_a_trial.discard(trainer)
    for callback in get_reporting_integration_callbacks(trainer.args.report_to):
        trainer.add_callback(callback)
    if trainer.args.push_to_hub:
        trainer.init_hf_repo()


def _check_unscheduled(trainer: Trainer) -> None:
    args = trainer.args
    if trainer.lr_scheduler is not None and not trainer._created_lr_scheduler:
        raise second_scheduler(type(trainer.lr_scheduler).__name__, "pass optimizers=(optimizer, None) to the Trainer")
    if "layerwise" in args.optim:
        raise second_scheduler("A layer-wise optim=", "choose its variant without '_layerwise'")
    if args.lr_scheduler_type != "linear" or args.get_warmup_steps(10**6):
        warnings.warn(
            "The schedule replaces lr_scheduler_type and the warm-up in TrainingArguments, which now have no "
            "effect: remove them, and give the schedule its own warmup=.",
            stacklevel=3,
        )


class _Scheduler(SoleScheduler):
    saved: Mapping[str, Any] | None = None

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        self.saved = state_dict
        super().load_state_dict(state_dict)


class _Driver(TrainerCallback):
    """Builds the trainer's scheduler for each run."""

    def __init__(self, trainer: Trainer, schedule: ScheduleLike, guarding: Guarding, options: dict[str, Any]) -> None:
        self._guarding, self._window = guarding, Window()
        self._trainer, self._schedule, self._options = trainer, schedule_of(schedule), options
        self.source, self.undo = schedule, ExitStack()

    def attach(self) -> None:
        override(self.undo, self._trainer, create_scheduler=self._create_scheduler)
        if self._guarding.is_wanted or isinstance(self.source, Trial):
            self._training_step = self._trainer.training_step
            override(self.undo, self._trainer, training_step=self._step_and_note_loss)
        self._trainer.add_callback(self)
        self.undo.callback(self._trainer.pop_callback, self)

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **details: Any) -> None:
        # Load again: Trainer swallows the warning of a jump in rate, and under save_only_model it loads nothing.
        if state.global_step:
            self._scheduler.load_state_dict(self._scheduler.saved or {"last_epoch": state.global_step})
        self._guarding.start(details["model"], self._scheduler)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self._finish_update(self._window.close(summed=True))
        if control.should_save or control.should_evaluate or control.should_training_stop:
            self._guarding.check_now()

    def on_epoch_end(self, *_: Any, **__: Any) -> None:
        self._guarding.check_now()

    def _finish_update(self, loss: torch.Tensor | None) -> None:
        self._guarding.check(loss)

    def _step_and_note_loss(self, *args: Any, **kwargs: Any) -> Any:
        """Trainer's own logs are averages over many updates, with the NaNs left out."""
        self._window.add(loss := self._training_step(*args, **kwargs))
        return loss

    def _create_scheduler(self, num_training_steps: int, optimizer: Any = None) -> Any:
        trainer: Any = self._trainer
        present = trainer.lr_scheduler
        # Where DeepSpeed builds the optimizer, it calls here for a scheduler, and then wraps that and steps it.
        is_awaited = optimizer is not None and getattr(present, "lr_scheduler_callable", None)
        if present is None or is_awaited:
            apply_values(self.source, [optimizer := optimizer or trainer.optimizer])
            # The scaler is needed because Trainer misses the updates that a fused optimizer, its default, skips.
            schedule, scaler = self._fitted_to(num_training_steps), trainer.accelerator.scaler
            options: dict[str, Any] = ({"check_pace": False} if is_awaited else {}) | self._options
            trainer.lr_scheduler = self._scheduler = _Scheduler(optimizer, schedule, scaler, **options)
            trainer._created_lr_scheduler = True  # The next train() then asks for a new one.
        elif not isinstance(inner := getattr(present, "scheduler", present), _Scheduler):
            raise second_scheduler(type(inner).__name__, "take it out of the Trainer and its configs")
        return trainer.lr_scheduler

    def _fitted_to(self, steps: int) -> Schedule:
        trainer, args = self._trainer, self._trainer.args
        fit = partial(
            fitted,
            self._schedule,
            "Trainer knows the epoch length only for a dataset that has a length, and never the tokens in an update.",
            steps=steps,
            samples_per_step=trainer.get_total_train_batch_size(args),
        )
        if not self._options:
            with suppress(UnresolvedError):  # Building a loader can be slow, so it waits until epochs are needed.
                return fit()
        return fit(steps_per_epoch=_updates_in(trainer.get_train_dataloader(), args))


class _TrialDriver(_Driver):
    """Also makes the run a trial's."""

    def __init__(self, trainer: Trainer, trial: Trial, guarding: Guarding, options: dict[str, Any]) -> None:
        super().__init__(trainer, trial, guarding, options)
        if trainer.model_init is None:
            check_fresh_start(
                trial, trainer.state.global_step, "build a new Trainer in train(), or give it model_init="
            )
        self._reporter = Reporter(trial)

    def attach(self) -> None:
        trainer, trial = self._trainer, self._reporter.trial
        self._train = trainer.train
        override(self.undo, trainer, train=self._train_as_trial)
        trial.cleanups.callback(self.undo.close)
        if trial.scratch:
            self._keep_apart(trial)
        super().attach()

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: Any, **details: Any) -> None:
        check_fresh_start(self._reporter.trial, state.global_step, "pass no resume_from_checkpoint in a search")
        super().on_train_begin(args, state, **details)
        self._reporter.restart(state.global_step)
        self._reporter.describe(self._scheduler, _updates_in(details["train_dataloader"], args))

    def _finish_update(self, loss: torch.Tensor | None) -> None:
        super()._finish_update(loss)
        self._reporter.finish_update(loss)

    def _train_as_trial(self, *args: Any, **kwargs: Any) -> Any:
        trainer, trial = self._trainer, self._reporter.trial
        # Trainer seeds when it is built, and again only for model_init. TRL's trainers add the process's number.
        offset = torch.initial_seed() - trainer.args.seed
        set_seed(trial.seed + (offset if 0 <= offset <= trainer.args.process_index else 0))
        with ExitStack() as undo:
            override(undo, trainer.args, max_steps=trial.steps, seed=trial.seed, data_seed=trial.seed)
            override(undo, trainer.accelerator.dataloader_config, data_seed=trial.seed)
            self._apply_arguments(undo)
            return self._train(*args, **kwargs)

    def _apply_arguments(self, undo: ExitStack) -> None:
        """Set what cannot be set in the optimizer later: which weights decay, if none do today, and the batch size."""
        trainer, trial = self._trainer, self._reporter.trial
        # On its own, Trainer spreads a batch over all the GPUs that it sees, and a worker sees only some.
        if trial.scratch and trainer.args.world_size == 1 and (fewer := gpus_for_each_of_ours()) > 1:
            override(undo, trainer.args, gradient_accumulation_steps=fewer * trainer.args.gradient_accumulation_steps)
        if "weight_decay" in trial.values:
            override(undo, trainer.args, weight_decay=trial._values["weight_decay"])
        for name in {"batch_size", "per_device_train_batch_size"} & trial.values.keys():
            if trial._today[name] == trainer.args.per_device_train_batch_size:  # Else it means another, or is set.
                override(undo, trainer.args, per_device_train_batch_size=trial.values[name])
                override(undo, trainer, _train_batch_size=trainer.args.train_batch_size)

    def _keep_apart(self, trial: Trial) -> None:
        args, handler = self._trainer.args, self._trainer.callback_handler
        outputs.divert_trainer(trial, self._trainer, outputs.shared_folder(trial))
        if not args.load_best_model_at_end:
            override(trial.cleanups, args, save_strategy=SaveStrategy.NO)
        kept = [callback for callback in handler.callbacks if not isinstance(callback, EarlyStoppingCallback)]
        override(trial.cleanups, handler, callbacks=kept)


def _updates_in(loader: Any, args: TrainingArguments) -> int | None:
    return math.ceil(len(loader) / args.gradient_accumulation_steps) if has_length(loader) else None
