"""A schedule, or a trial of a search, for a training loop written with Accelerate."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, SupportsFloat

from stepsize.adapting import common, outputs
from stepsize.extras import needs
from stepsize.schedules import Schedule, arguments
from stepsize.trials.trial import ScheduleLike, Trial, schedule_of

with needs("accelerate"):
    import torch
    from accelerate import Accelerator
    from accelerate.data_loader import DataLoaderStateMixin
    from accelerate.optimizer import AcceleratedOptimizer
    from accelerate.scheduler import AcceleratedScheduler

    from stepsize.adapting.pytorch import Guarding, Reporter, SoleScheduler, Window, apply_values
    from stepsize.torch.scheduling.hooks import innermost

__all__ = ["Scheduler"]


class Scheduler(AcceleratedScheduler):  # type: ignore[misc]
    """Apply a schedule under Accelerate. Build it after `accelerator.prepare`; it needs no preparing itself.

    Call `step()` after each `optimizer.step()`. The schedule advances once an update, whatever the
    number of processes and micro-batches. `accelerator.save_state` and `load_state` include it.

    Args:
        accelerator: The accelerator.
        optimizer: A prepared optimizer, or several that share the clock.
        schedule: A schedule, its text form, a config or a `Trial`, whose weight decay and betas are applied too.
        loader: The prepared training loader, which gives the epoch length and the samples in an update.
        epochs: The length of the run, for a schedule that has no total of its own.
        guard: Whether to run under a `stepsize.torch.Guard`, or a dict of its options. It needs `step(loss)`.
        **options: `momentum`, `weight_decay` or `plateau`, as for `stepsize.torch.Scheduler`.

    Attributes:
        schedule: The schedule, resolved over the run.
        rescues: Those of the guard.
    """

    _is_accelerate_prepared = True  # Keeps Accelerate from wrapping it, and stepping it once for each process.

    def __init__(
        self,
        accelerator: Accelerator,
        optimizer: torch.optim.Optimizer | list[torch.optim.Optimizer],
        schedule: ScheduleLike,
        loader: Any = None,
        *,
        epochs: float | None = None,
        guard: bool | Mapping[str, Any] = False,
        **options: Any,
    ) -> None:
        super().__init__(None, optimizer)
        if not all(isinstance(item, AcceleratedOptimizer) for item in self.optimizers):
            raise TypeError("This optimizer is not prepared: pass the one that accelerator.prepare() returned.")
        if loader is not None and not isinstance(loader, DataLoaderStateMixin):
            raise TypeError("This loader is not prepared: pass the one that accelerator.prepare() returned.")
        self._accelerator = accelerator
        self._loader: Any = loader
        common.check_internals("accelerate", {"Accelerator._schedulers": hasattr(accelerator, "_schedulers")})
        self._check_unscheduled()
        self.schedule = self._fitted(schedule_of(schedule), epochs)
        apply_values(schedule, self.optimizers)
        # The scaler is needed because Accelerate misses the updates that a fused optimizer skips.
        self.scheduler = SoleScheduler(self.optimizers, self.schedule, accelerator.scaler, **options)
        self._reporter = Reporter(schedule) if isinstance(schedule, Trial) else None
        self._guarding, self._window = Guarding(guard), Window()
        self._guarding.start(torch.nn.ModuleList(accelerator._models), self.scheduler)
        self.rescues = self._guarding.rescues
        if self._guarding.is_wanted:
            accelerator.register_save_state_pre_hook(lambda *_: self._guarding.before_a_save())
        prepared = accelerator.prepare_scheduler(self)
        common.check_internals("accelerate", {"_is_accelerate_prepared": prepared is self})
        if isinstance(schedule, Trial) and schedule.scratch:
            outputs.divert_accelerator(schedule, accelerator, outputs.shared_folder(schedule))
        if self._reporter:
            batches = self._batches_per_epoch()
            self._reporter.describe(self.scheduler, batches and math.ceil(batches / self.gradient_state.num_steps))
        common.free_earlier_trials(schedule)

    def step(self, loss: torch.Tensor | float | None = None) -> None:
        """Count a micro-batch, and advance the schedule if it finished an update.

        Args:
            loss: The micro-batch's loss. A trial is told its mean over each update and all processes.
        """
        if loss is not None and (self._reporter or self._guarding.is_wanted):
            self._window.add(loss)
        elif self._guarding.is_wanted:
            raise ValueError("The guard needs the loss: call scheduler.step(loss).")
        if not self.gradient_state.sync_gradients:
            return
        if not any(optimizer.step_was_skipped for optimizer in self.optimizers):
            self.scheduler.step()
        self._guarding.check(mean := self._window.close())
        if self._reporter:
            self._reporter.finish_update(mean)

    def batches(self) -> Iterator[Any]:
        """Yield the loader's batches, epoch after epoch, until the run has all its updates.

        After `accelerator.load_state`, it goes on from the saved update.
        """
        if self._loader is None or self.schedule.total is None:
            raise ValueError(
                "batches() needs the data and the run's length: pass loader=, and epochs= or .over(steps)."
            )
        done = self.scheduler.last_epoch
        epoch, seen = self._epoch_and_batch_of(done)
        while done < self.schedule.total:
            self._loader.set_epoch(epoch)
            loader, batch = self._accelerator.skip_first_batches(self._loader, seen) if seen else self._loader, None
            try:
                for batch in loader:
                    yield batch
                    done += self.gradient_state.sync_gradients
                    if done >= self.schedule.total:
                        return
            finally:
                if self.gradient_state.active_dataloader is loader:  # Left early, it would still count as in use.
                    loader.end()
            if batch is None and not seen:
                raise ValueError(f"The loader gave no batches in epoch {epoch}: pass one that can be read again.")
            epoch, seen = epoch + 1, 0

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go to a saved position. `accelerator.load_state` calls this."""
        self.scheduler.load_state_dict(state_dict)
        if self._reporter:
            common.check_fresh_start(
                self._reporter.trial, self.scheduler.last_epoch, "do not call load_state() in a search"
            )

    def check_now(self) -> None:
        """Let the guard judge the losses that it has not yet read back. Call it in each process."""
        self._guarding.check_now()

    def observe(self, metric: SupportsFloat) -> None:
        """Take a validation metric, the same in every process, for the `plateau` option."""
        self.scheduler.observe(metric)

    def _check_unscheduled(self) -> None:
        ours = list(map(innermost, self.optimizers))
        for other in self._accelerator._schedulers:
            driven = getattr(other.scheduler, "optimizer", None)
            if not isinstance(other, Scheduler) and driven is not None and innermost(driven) in ours:
                raise common.second_scheduler(type(other.scheduler).__name__, "do not build or prepare it")

    def _batches_per_epoch(self) -> int | None:
        try:
            return len(self._loader) or None
        except TypeError:
            return None

    def _epoch_and_batch_of(self, update: int) -> tuple[int, int]:
        """Return the epoch of an update, and the batches of that epoch which come before it."""
        batches, accumulation = self._batches_per_epoch(), int(self.gradient_state.num_steps)
        return divmod(update * accumulation, self._padded(batches)) if batches else (0, 0)

    def _padded(self, batches: int) -> int:
        """Count a ragged last update as a full one, unless accumulation runs on into the next epoch."""
        accumulation: int = self.gradient_state.num_steps
        return math.ceil(batches / accumulation) * accumulation if self.gradient_state.sync_with_dataloader else batches

    def _fitted(self, schedule: Schedule, epochs: float | None) -> Schedule:
        accumulation, batches = self.gradient_state.num_steps, self._batches_per_epoch()
        padded, steps = batches and self._padded(batches), None
        if padded and epochs is not None:
            steps = max(math.floor(round(arguments.positive("epochs", epochs) * padded / accumulation, 6)), 1)
        try:
            samples = self._loader.total_batch_size * accumulation
        except AttributeError, TypeError:  # There is no loader, or its batches have no fixed size.
            samples = None
        return common.fitted(
            schedule,
            "Accelerate does not know the run: the scheduler works it out from epochs= and a loader that has a length.",
            steps=steps,
            steps_per_epoch=common.whole_epoch(padded, accumulation),
            samples_per_step=samples,
        )
