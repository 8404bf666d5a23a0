"""The one PyTorch scheduler, for every schedule."""

import math
import operator
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, SupportsFloat

from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from stepsize.schedules import Schedule
from stepsize.schedules.families.retime import warn_of_jump
from stepsize.torch.scheduling import ratios
from stepsize.torch.scheduling.groups import Group, has_momentum, record_bases, write, write_momentum
from stepsize.torch.scheduling.hooks import Attachment, innermost, is_deepspeeds, update_was_applied
from stepsize.torch.scheduling.pace import Pace
from stepsize.torch.scheduling.plateau import Plateau, PlateauState
from stepsize.torch.scheduling.ratios import GroupSchedules, read_schedules, share_out
from stepsize.trials.trial import ScheduleLike, Trial, describe_job, running_trial, schedule_of, watch_clock

FORMAT = 1


class Scheduler(LRScheduler):
    """Apply a schedule to one optimizer or several. Call `step()` after each `optimizer.step()`.

    The group with the highest base rate follows the schedule, and the others keep their ratio to it.
    A group's `lr_scale` multiplies its rate.
    The state is the position, so optimizer and scheduler may be built and loaded in any order.

    Args:
        optimizer: An optimizer, or several that share the clock.
        schedule: A schedule, its text form, a config or a `Trial`. For a schedule per group, a list
            in the groups' order, or a dict by group number or by the groups' `"name"`.
        scaler: The gradient scaler, so that the updates it skips do not advance the schedule.
        start: The number of updates already finished.
        momentum: A schedule for momentum (Adam's β₁). One-cycle brings its own.
        weight_decay: A schedule for weight decay. Groups keep their ratios here too, so none stays none.
        plateau: Cuts to make on top of the schedule; see `observe`.
        check_pace: Whether to raise an error when the optimizer is stepped far more often than the scheduler.

    Attributes:
        last_epoch: The number of finished updates, under PyTorch's name for it.

    Examples:
        >>> import torch
        >>> optimizer = torch.optim.SGD(torch.nn.Linear(2, 1).parameters())
        >>> scheduler = Scheduler(optimizer, "linear(peak=0.1).over(10)")
        >>> for _ in range(5):
        ...     optimizer.step()
        ...     scheduler.step()
        >>> scheduler.get_last_lr()
        [0.05]
    """

    _step_count = 0  # Accelerate adds to this; the clock here does not use it.

    def __init__(
        self,
        optimizer: Optimizer | Iterable[Optimizer],
        schedule: GroupSchedules,
        scaler: GradScaler | None = None,
        start: int = 0,
        *,
        momentum: ScheduleLike | None = None,
        weight_decay: GroupSchedules | None = None,
        plateau: Plateau | None = None,
        check_pace: bool = True,
    ) -> None:
        # LRScheduler.__init__ would wrap optimizer.step and compute each rate from the last.
        self.optimizers: list[Any] = list(optimizer) if isinstance(optimizer, Iterable) else [optimizer]
        if not self.optimizers or not all(isinstance(innermost(item), Optimizer) for item in self.optimizers):
            raise TypeError(f"Scheduler takes an optimizer, or a list of them, and then a schedule: got {optimizer!r}.")
        if operator.index(start) < 0:
            raise ValueError(f"start={start} counts finished updates, so it must be 0 or more.")
        self.optimizer = self.optimizers[0]
        self.last_epoch = int(start)
        self.schedule = read_schedules(schedule)
        self._momentum = None if momentum is None else self._over_run(schedule_of(momentum))
        self._weight_decay = None if weight_decay is None else read_schedules(weight_decay)
        self._scaler = scaler if scaler is not None and scaler.is_enabled() else None
        self._plateau, self._plateau_state = plateau, PlateauState()
        self._skipped, self._applied = 0, False
        self._momentum_queue: list[float] = []
        self._objection: str | None = None
        self._orphaned_rate: float | None = None
        self._resumed = False
        # A search has a stricter check of its own.
        self._checks_pace = check_pace and not (running_trial() or any(map(is_deepspeeds, self.optimizers)))
        self._bind()
        self._attach()
        watch_clock(self._calls)
        describe_job(schedule if isinstance(schedule, Trial) else running_trial(), peak=self._top)

    def step(self) -> None:  # type: ignore[override]
        """Count one finished update, and set the rates of the next."""
        if self._scaler:
            applied, self._applied = self._applied, False
            if not applied and not self._objection:
                self._skipped += 1
                return
        if not self._queue:
            self._step_in_full()
            return
        self.last_epoch += 1
        rate, top = self._queue.pop(), self._top
        if self._is_scaled:
            for group, (_, ratio) in zip(self._groups(), self._rates, strict=True):
                group["lr"] = ratio * rate
        else:
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = group["initial_lr"] / top * rate
        if self._momentum_queue:
            momentum = self._momentum_queue.pop()
            for optimizer in self.optimizers:
                for group in optimizer.param_groups:
                    write_momentum(group, momentum)

    def observe(self, metric: SupportsFloat) -> None:
        """Take a validation metric, and cut the rates if it has stopped improving. Warm-up is left alone."""
        if self._plateau is None:
            raise ValueError("observe() needs a rule: build the scheduler with plateau=ss.torch.Plateau(...).")
        if self.last_epoch >= max(schedule.warmup_steps for schedule, _ in self._rates):
            self._plateau_state = self._plateau.after(self._plateau_state, float(metric))
            self._apply()

    def get_last_lr(self) -> list[Any]:
        """Return the rate of each group for the coming update, as floats."""
        return [float(group["lr"]) for group in self._groups()]

    get_lr = get_last_lr

    @property
    def base_lrs(self) -> list[float]:  # type: ignore[override]
        """The rate that each group had before any scheduler touched it."""
        return [group["initial_lr"] for group in self._groups()]

    def state_dict(self) -> dict[str, Any]:
        """Return the position, as plain values under fixed keys."""
        plateau = {f"plateau_{name}": value for name, value in self._plateau_state._asdict().items()}
        return {"format": FORMAT, "last_epoch": self.last_epoch, "rate": self._leading_rate(), **plateau}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go to a saved position, also one saved by a scheduler of PyTorch's own.

        The schedule in the code wins. If that makes the rate jump, a warning gives both values.
        """
        if state_dict.get("format", FORMAT) != FORMAT:
            raise ValueError(f"This scheduler state has format {state_dict['format']}: upgrade stepsize to read it.")
        if "last_epoch" not in state_dict:
            raise ValueError("This is no scheduler's state (it has no 'last_epoch'): pass start= to set the position.")
        self.last_epoch = max(int(state_dict["last_epoch"]), 0)
        self._plateau_state = PlateauState(
            *(state_dict.get(f"plateau_{name}", default) for name, default in PlateauState._field_defaults.items())
        )
        self._resumed, self._orphaned_rate = True, None
        for pace in self._paces():
            pace.restart()
        self._apply()
        saved = state_dict.get("rate", max(map(float, state_dict.get("_last_lr", ())), default=None))
        if saved is not None and not math.isclose(saved, now := self._leading_rate(), rel_tol=1e-6):
            warn_of_jump(saved, now, self.last_epoch)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._attach()  # A copied optimizer has no hooks.

    def _groups(self) -> list[Group]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def _over_run(self, other: Schedule) -> Schedule:
        """Let a schedule for another setting share the run of the rate's."""
        lead = self.schedule if isinstance(self.schedule, Schedule) else next(iter(self.schedule.values()))
        return other if other.total else other.over(**lead.span.given())

    def _attach(self) -> None:
        self._is_unstepped = True
        for attachment in map(Attachment.of, self.optimizers):
            attachment.claim(self, Pace(self, self._rates[0][0].total) if self._checks_pace else None)
            if self._scaler:
                attachment.count_updates()

    def _bind(self) -> None:
        """Work out what each group follows. Groups are looked up anew at each step: loading replaces them."""
        for optimizer in self.optimizers:
            record_bases(innermost(optimizer), "lr")
            if self._weight_decay is not None:
                record_bases(innermost(optimizer), "weight_decay")
        groups = self._groups()
        bases = [
            ratios.scale_of(group, each) for each in map(innermost, self.optimizers) for group in each.param_groups
        ]
        self._rates, decays = share_out(self.schedule, groups, bases), []
        if self._weight_decay is not None:
            decays = share_out(self._weight_decay, groups, [(group["initial_weight_decay"], 1) for group in groups])
        fitted = {schedule: self._over_run(schedule) for schedule in {schedule for schedule, _ in decays}}
        self._decays = [(fitted[schedule], ratio) for schedule, ratio in decays]
        if self._momentum and not any(map(has_momentum, groups)):
            raise ValueError(f"{type(self.optimizer).__name__} has no momentum or betas to schedule: drop momentum=.")
        momenta = {schedule: self._momentum or schedule.momentum for schedule in {s for s, _ in self._rates}}
        self._momenta = [momenta[schedule] for schedule, _ in self._rates] if any(momenta.values()) else []
        self._top = ratios.top_of(groups, [base for base, _ in bases])
        self._scaled_bases = [base * scale for base, scale in bases]
        self._is_scaled = any(scale != 1 for _, scale in bases)
        self._is_plain = (
            isinstance(self.schedule, Schedule)
            and self._top > 0
            and not self._decays
            and all(isinstance(group["lr"], int | float) for group in groups)
        )
        self._apply()

    def _leading_rate(self) -> float:
        t, multiplier = self.last_epoch, self._plateau_state.multiplier
        return ratios.top_of(self._groups(), [ratio * (schedule(t) * multiplier) for schedule, ratio in self._rates])

    def _apply(self) -> None:
        t, multiplier, groups = self.last_epoch, self._plateau_state.multiplier, self._groups()
        self._queue: list[float] = []
        for group, (schedule, ratio) in zip(groups, self._rates, strict=True):
            write(group, "lr", ratio * (schedule(t) * multiplier))
        for group, (schedule, ratio) in zip(groups, self._decays, strict=False):
            write(group, "weight_decay", ratio * schedule(t))
        for group, momentum in zip(groups, self._momenta, strict=False):
            if momentum:
                write_momentum(group, momentum(t))

    def _step_in_full(self) -> None:
        if self._objection:
            raise RuntimeError(self._objection)
        if self._is_unstepped:
            self._is_unstepped = False
            for attachment in map(Attachment.of, self.optimizers):
                attachment.unstepped = None
        if self._orphaned_rate is not None:
            warnings.warn(
                f"The optimizer was resumed at rate {self._orphaned_rate:.6g}, but the scheduler was not, and gave "
                f"{self._leading_rate():.6g}: load its state too, or pass start=.",
                stacklevel=3,
            )
            self._orphaned_rate = None
        self.last_epoch += 1
        self._apply()
        if self._is_plain:  # Queue the rates to come, last first, for the short path in `step`.
            rates, multiplier = self._rates[0][0].ahead(self.last_epoch)[:0:-1], self._plateau_state.multiplier
            self._queue = rates if multiplier == 1 else [rate * multiplier for rate in rates]
            if momentum := next(iter(self._momenta), None):
                self._momentum_queue = momentum.ahead(self.last_epoch)[:0:-1]

    # Called by a guard. Its cuts share the plateau's multiplier, so the saved state has the same keys as ever.

    def _length(self) -> tuple[int | None, int]:
        """The run's updates, and those of its warm-up."""
        schedules = {schedule for schedule, _ in self._rates}
        return max(each.total or 0 for each in schedules) or None, max(each.warmup_steps for each in schedules)

    def _planned_rates(self, updates: Any) -> Any:
        """The rate, at some updates, of the group whose peak is the highest."""
        schedule, ratio = max(self._rates, key=lambda pair: pair[1] * (pair[0].peak or 0))
        return ratio * schedule(updates)

    def _rates_at(self, updates: Any) -> Any:
        return self._planned_rates(updates) * self._plateau_state.multiplier

    def _cut(self, factor: float) -> None:
        self._plateau_state = self._plateau_state._replace(multiplier=self._plateau_state.multiplier * factor)
        self._apply()

    # Called by the optimizers' attachments, and their checks of the pace

    def _calls(self) -> int:
        return self.last_epoch + self._skipped

    def _paces(self) -> list[Pace]:
        return [attachment.pace for attachment in map(Attachment.of, self.optimizers) if attachment.pace]

    def _holds_rate_back(self, updates: int) -> bool:
        """Whether the rates are still this scheduler's, and would have moved had it counted `updates` more."""
        t, multiplier = self.last_epoch, self._plateau_state.multiplier
        if all(schedule.total and t >= schedule.total - 1 for schedule, _ in self._rates):
            return False
        pairs = zip(self.get_last_lr(), self._rates, strict=False)
        is_ours = all(
            math.isclose(lr, ratio * schedule(t) * multiplier, rel_tol=1e-6) for lr, (schedule, ratio) in pairs
        )
        return is_ours and any(schedule(t + updates) != schedule(t) for schedule, _ in self._rates)

    def _optimizer_loaded(self) -> None:
        loaded, self._objection = ratios.top_of(self._groups(), self.get_last_lr()), None
        self._bind()
        if not self._resumed and self.last_epoch == 0 and not math.isclose(loaded, self._leading_rate(), rel_tol=1e-6):
            self._orphaned_rate = loaded

    def _group_added(self, group: Group, has_own_rate: bool) -> None:
        group[ratios.ADDED_LATE] = True
        present = [float(other["lr"]) for other in self._groups() if other is not group]
        if has_own_rate and group.get("initial_lr") != group["lr"]:
            if base := ratios.base_of_late(group["lr"], list(zip(present, self._scaled_bases, strict=False))):
                group["initial_lr"] = base
            elif not group["lr"] and not any(present):  # Not raised here: loading a checkpoint may yet settle it.
                self._objection = (
                    "A group was added with lr=0 while the schedule was at 0, so its share of the rate is unknown: "
                    "add it after the first update, or give it a base rate as 'initial_lr'."
                )
        self._bind()

    def _optimizer_stepped(self, optimizer: Optimizer) -> None:
        if self._scaler and update_was_applied(optimizer, self._scaler):
            self._applied = True

    def _replaced(self) -> None:
        self._queue = []
        self._objection = "A newer Scheduler drives this optimizer, and two would fight over its rate: step only one."
