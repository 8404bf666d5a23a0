"""A schedule, or a trial of a search, for Keras 3."""

import math
from contextlib import ExitStack
from typing import Any

from stepsize.adapting import common, outputs
from stepsize.extras import needs
from stepsize.schedules.data import to_data
from stepsize.schedules.families.retime import warn_of_jump
from stepsize.trials.trial import ScheduleLike, Trial, describe_job, schedule_of

with needs("keras"):
    try:
        import keras
    except ModuleNotFoundError as error:
        if error.name == "keras":
            raise
        raise ImportError(f"Keras cannot load its back end ({error}): install it, or set KERAS_BACKEND.") from None
    from keras import callbacks, ops

    from stepsize.adapting import keras_optimizers as internals

__all__ = ["Schedule", "fit"]

_RIVALS = (callbacks.LearningRateScheduler, callbacks.ReduceLROnPlateau)


@keras.saving.register_keras_serializable(package="stepsize")
class Schedule(keras.optimizers.schedules.LearningRateSchedule):  # type: ignore[misc]
    """A schedule as an optimizer's learning rate: `keras.optimizers.AdamW(ss.keras.Schedule(schedule))`.

    It counts updates under `gradient_accumulation_steps`, applies one-cycle's momentum and is saved
    with the model. Import `stepsize.keras` before loading such a model.

    Args:
        schedule: A schedule, its text form, a config or a `Trial`.
        steps: The length of the run, for a schedule that has no total of its own.

    Examples:
        >>> float(Schedule("linear(peak=1)", steps=10)(5))
        0.5
    """

    def __init__(self, schedule: ScheduleLike, steps: int | None = None) -> None:
        self.schedule = common.fitted(
            schedule_of(schedule), "ss.keras.fit(model, schedule, ...) works it out.", steps=steps
        )
        if self.schedule.peak is None:
            raise ValueError(f"{self.schedule} has no peak: give it peak=, or let ss.keras.fit take the optimizer's.")
        internals.check()
        self.momentum = self.schedule.momentum
        self._usage = common.Usage(schedule, "compile the model with it inside train()")
        self._counter: Any = None
        self._accumulation = 1

    def __call__(self, step: Any) -> Any:
        """Return the rate at a count of updates, or at an optimizer's own counter."""
        if isinstance(step, keras.Variable) and step is not self._counter and (optimizer := internals.owner_of(step)):
            self._adopt(optimizer, ExitStack())
        if step is self._counter:
            self._usage.seen = True
            step = step.value if self._accumulation == 1 else step.value // self._accumulation
        return internals.evaluate(self.schedule, step)

    def get_config(self) -> dict[str, Any]:
        """Return the schedule as plain data."""
        return {"schedule": to_data(self.schedule)}

    def _adopt(self, optimizer: Any, undo: ExitStack) -> None:
        """Learn an optimizer's clock, and drive its momentum until `undo` closes."""
        self._counter, self._accumulation = internals.counter_of(optimizer), optimizer.gradient_accumulation_steps or 1
        if self.momentum:
            internals.drive_momentum(optimizer, undo)


def fit(model: Any, schedule: ScheduleLike, x: Any = None, y: Any = None, **arguments: Any) -> Any:
    """Run `model.fit` under a schedule, and return its `History`, with each epoch's last `learning_rate`.

    The total and the epoch length come from the data and `epochs`, unless the schedule has its own.
    Checkpoints keep the optimizer as it was compiled: to resume, load one and pass `initial_epoch`.

    Given a `Trial`, the run lasts `trial.steps` updates whatever `epochs` is, and reports each one's
    loss. In a search, checkpoints and CSV logs go to `trial.dir`; trackers, backups and early stopping are off.

    Args:
        model: A compiled model.
        schedule: A schedule, its text form, a config or a `Trial`. With no peak, the optimizer's rate is the peak.
        x: The inputs, as for `model.fit`.
        y: The targets.
        **arguments: The other arguments of `model.fit`.
    """
    optimizer: Any = getattr(model, "optimizer", None)
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)  # Mixed precision wraps it.
    others = keras.tree.flatten(arguments.pop("callbacks", None) or [])
    _check_unscheduled(optimizer, others)
    done, ours = int(ops.convert_to_numpy(optimizer.iterations)), []
    if done and not arguments.get("initial_epoch") and schedule_of(schedule).total is None:
        raise ValueError(
            f"The optimizer has made {done:,} updates, and the schedule would go on from there: "
            "pass initial_epoch= to resume, or compile the model with a new optimizer to start again."
        )
    with ExitStack() as undo:
        if isinstance(schedule, Trial):
            common.check_fresh_start(schedule, done, "build and compile the model inside train()")
            common.free_earlier_trials(schedule)
            ours.append(reporter := _Reporter(schedule, optimizer))
            others = _allowed_in(schedule, others)
            arguments.update(epochs=arguments.get("initial_epoch", 0) + reporter.batches, validation_freq=1)
            common.override(undo, model, steps_per_execution=1)
        ours.append(_Driver(schedule, optimizer, undo))
        return model.fit(x, y, callbacks=ours + others, **arguments)


def _check_unscheduled(optimizer: Any, others: list[Any]) -> None:
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise TypeError("fit() takes a compiled model and then a schedule: call model.compile(optimizer, ...) first.")
    if hasattr(optimizer, "optimizers"):
        raise TypeError("fit() drives one optimizer: give each of a MultiOptimizer's its own ss.keras.Schedule.")
    internals.check()
    if not isinstance(rate := internals.rate_of(optimizer), keras.Variable | Schedule):
        raise common.second_scheduler(type(rate).__name__, "compile with a number as the learning rate")
    if rival := next((callback for callback in others if isinstance(callback, _RIVALS)), None):
        raise common.second_scheduler(type(rival).__name__, "take it out of callbacks=")


def _allowed_in(trial: Trial, others: list[Any]) -> list[Any]:
    if not trial.scratch:
        return others
    allowed = outputs.divert_keras(trial, others, trial.dir)
    for callback in allowed:
        if isinstance(callback, callbacks.ModelCheckpoint):  # What it saved before is not the trial's to beat.
            common.override(trial.cleanups, callback, best=None)
    return [callback for callback in allowed if not isinstance(callback, callbacks.EarlyStopping)]


class _Driver(callbacks.Callback):  # type: ignore[misc]
    """Puts the schedule in the optimizer once Keras has measured the data, and logs the rate."""

    def __init__(self, source: ScheduleLike, optimizer: Any, undo: ExitStack) -> None:
        super().__init__()
        self._schedule, self._optimizer, self._undo = schedule_of(source), optimizer, undo
        self._trial = source if isinstance(source, Trial) else None

    def on_train_begin(self, logs: Any = None) -> None:
        optimizer, batches = self._optimizer, self.params["steps"]
        accumulation, before = optimizer.gradient_accumulation_steps or 1, internals.rate_of(optimizer)
        schedule = common.fitted(
            self._schedule,
            "Keras knows the total from epochs=, with data that has a length or with steps_per_epoch=.",
            steps=batches and max(self.params["epochs"] * batches // accumulation, 1),
            steps_per_epoch=common.whole_epoch(batches, accumulation),
        )
        # float() alone would turn a float32 0.1 into 0.10000000149.
        base = before.schedule.peak if isinstance(before, Schedule) else float(str(before.numpy()))
        own_peak = None if isinstance(before, Schedule) and before.schedule == self._schedule else base
        describe_job(self._trial, steps_per_epoch=batches and math.ceil(batches / accumulation), peak=own_peak)
        self._rate = Schedule(schedule.with_default_peak(base or 0.0))
        if isinstance(before, Schedule):
            optimizer.learning_rate, self._rate._usage, t = self._rate, before._usage, self._updates()
            if t and not math.isclose(saved := before.schedule(t), now := self._rate.schedule(t), rel_tol=1e-6):
                warn_of_jump(saved, now, t)
        else:
            internals.lend_rate(optimizer, self._rate, self._undo)
        self._rate._adopt(optimizer, self._undo)
        # A compiled step has the rate built in, so compile it anew for this run, and again after it.
        self.model.make_train_function(force=True)
        self._undo.callback(setattr, self.model, "train_function", None)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        logs["learning_rate"] = self._rate.schedule(max(self._updates() - 1, 0))

    def _updates(self) -> int:
        return int(ops.convert_to_numpy(self._optimizer.iterations))


class _Reporter(callbacks.Callback):  # type: ignore[misc]
    """Reports each update's loss to a trial, and ends the run after the last."""

    def __init__(self, trial: Trial, optimizer: Any) -> None:
        super().__init__()
        self._trial, self._optimizer = trial, optimizer
        self._accumulation = optimizer.gradient_accumulation_steps or 1
        self.batches = trial.steps * self._accumulation
        self._seen: int | None = None
        self._losses: list[float] = []

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if self._seen is None:  # By now, every callback has restored what it had to.
            self._seen = int(internals.counter_of(self._optimizer).numpy())
        self._epoch_start = len(self._losses)

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        for metric in self.model.metrics:
            if metric.name == "loss":  # Keras logs the mean since the last reset.
                metric.reset_state()

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._seen = (self._seen or 0) + 1
        if "loss" in logs:
            self._losses.append(logs["loss"])
            if self._seen % self._accumulation == 0:
                self._trial.report(_mean(self._losses[-self._accumulation :]))
        if self._seen >= self.batches:
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if losses := self._losses[self._epoch_start :]:
            logs["loss"] = _mean(losses)


def _mean(losses: list[float]) -> float:
    return sum(losses) / len(losses)
