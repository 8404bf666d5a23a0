"""What to do about the losses of a run: when to copy its state, when to go back, and how far to lower its rate."""

import logging
import math
import time
import weakref
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch.compiler import is_dynamo_compiling

from stepsize.torch.guarding.copies import Copy
from stepsize.torch.guarding.state import State
from stepsize.torch.scheduling.hooks import innermost
from stepsize.torch.scheduling.scheduler import Scheduler
from stepsize.torch.training.processes import BLOCK, anywhere, largest
from stepsize.trials import processes
from stepsize.trials.monitor import Cause, Monitor, Trouble

FORMAT = 1
_SHARE_OF_TIME = 0.01  # For copying.
_FEWEST_BLOCKS = 2  # Between copies.
_MEMORY, _SUDDEN_MEMORY = 20, 3  # Blocks after a rescue, within which more trouble is the same trouble.
_CUT, _DEEPEST_CUT = 0.5, 1 / 32
_BELOW_THE_TROUBLE = 1 / 3  # A rate does harm well before the loss shows it.
_OVERFLOWING = 1e12  # From this loss on, the square of a gradient may not fit single precision.
_IN_WORDS = {"not finite": "a loss that is not finite", "explosion": "an explosion"}
_log = logging.getLogger("stepsize")


class RunLostError(RuntimeError):
    """A run kept breaking down. The model holds its last healthy weights."""


class Rescue(NamedTuple):
    """One time that a run went back.

    Attributes:
        update: When.
        cause: `"not finite"`, `"explosion"`, `"lasting rise"` or `"dead network"`.
        back_to: The update whose weights it took. The schedule does not go back.
        factor: What the rate was multiplied by; 1 unless the trouble had come back.
        rate: The highest group's rate when the trouble began.
    """

    update: int
    cause: Cause
    back_to: int
    factor: float
    rate: float

    def __str__(self) -> str:
        cause, cut = _IN_WORDS.get(self.cause, f"a {self.cause}"), f", at {self.factor:.2g} times the rate"
        onwards = f"Going on from the weights of update {self.back_to:,}{cut * (self.factor != 1)}."
        return f"Update {self.update:,}: {cause}. {onwards}"


class Rescuer:
    """Judges losses that are read back already, and the same in every process.

    Attributes:
        rescues: Each one so far.
        has_stepped: Whether the optimizer has.
    """

    def __init__(
        self, state: State, scheduler: Scheduler, folder: Path | None, most: int, may_rise: bool | None
    ) -> None:
        self.rescues: list[Rescue] = []
        self._state, self._scheduler, self._most = state, scheduler, most
        self.total, self._warmup = scheduler._length()
        self._monitor = Monitor.for_a_run(self.total, self._warmup, may_rise=may_rise)
        self._copies, self._next_copy, self.has_stepped = [Copy(folder), Copy(folder)], 0, False
        self._was_healed = False
        self._start()
        before_a_step = weakref.WeakMethod(self._before_a_step)  # A guard that is dropped frees its copies.
        for optimizer in scheduler.optimizers:
            innermost(optimizer).register_step_pre_hook(
                lambda *_: None if is_dynamo_compiling() or not (call := before_a_step()) else call()
            )

    @property
    def is_calm(self) -> bool:
        """Whether the latest losses give no hint of trouble, so that the present state is worth saving."""
        return self._monitor.is_calm

    def take(self, losses: list[float], *, with_weights: bool = False) -> Rescue | None:
        """Judge the losses up to the present update and, if asked, the weights that it left."""
        monitor, now, has_ended_a_block = self._monitor, self._scheduler.last_epoch, False
        for update, loss in enumerate(losses, now - len(losses) + 1):
            if monitor.add(loss):
                is_corrupt, accepted = not abs(loss) < _OVERFLOWING and self._is_corrupt(), monitor.accepted
                rate = self._scheduler._planned_rates(max(update - 1, 0))
                if trouble := monitor.judge(update, float(rate), is_corrupt=is_corrupt):
                    return self._rescue(trouble)
                if monitor.accepted > accepted:
                    self._take_back_cuts()
                has_ended_a_block |= not monitor.losses
        if with_weights and self._is_corrupt():
            return self._rescue(Trouble("not finite", now - 1, is_sudden=True))
        if has_ended_a_block and monitor.calm_until + len(monitor.losses) >= now >= self._next_copy:
            self._copy(now)
        return None

    def heal_alone(self) -> None:
        """Replace corrupt weights without a word to other processes. The rescue follows when all see the loss."""
        if self._state.has_nan(self._state.read().tensors):
            sound = [
                copy for copy in self._copies if copy.update >= 0 and not self._state.has_nan(copy.contents.tensors)
            ]
            for copy in sorted(sound, key=lambda copy: copy.update)[-1:]:
                self._state.write(copy.contents)
                self._was_healed = True
                _tell(f"The weights held NaN, so those of update {copy.update:,} are saved and trained on.")

    def after_an_error(self) -> Rescue:
        """Go back after an update that raised because the run had blown up, perhaps since the last losses were read."""
        return self._rescue(Trouble("not finite", self._scheduler.last_epoch - BLOCK, is_sudden=True))

    def state_dict(self) -> dict[str, Any]:
        """Return the rescues and what is known of the loss, as plain values."""
        return {"format": FORMAT, "monitor": asdict(self._monitor), "rescues": [list(each) for each in self.rescues]}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Go on from a saved state."""
        if state_dict["format"] != FORMAT:
            raise ValueError(f"This guard's state has format {state_dict['format']}: upgrade stepsize to read it.")
        self._monitor = Monitor(**state_dict["monitor"])
        self._monitor.best = {int(band): level for band, level in self._monitor.best.items()}
        self.rescues[:] = [Rescue(*each) for each in state_dict["rescues"]]

    def _is_corrupt(self) -> bool:
        return anywhere(self._was_healed or self._state.has_nan(self._state.read().tensors))

    def _start(self) -> None:
        self._copies[1].update = -1
        self._copies[0].take(self._state.read(), update := self._scheduler.last_epoch, self._monitor.level)
        self._monitor.calm_until, self._timed_from = update, (update, time.perf_counter())

    def _before_a_step(self) -> None:
        if not self.has_stepped:  # A checkpoint may have been loaded since the guard was built.
            self.has_stepped = True
            if not self._is_corrupt():  # A first batch of NaN has spoilt the buffers by now.
                self._start()
        for name, weight in self._state.newly_trained().items():  # It is still as it was when the copies were taken.
            for copy in self._copies:
                copy.add(name, weight)

    def _copy(self, now: int) -> None:
        started, (since, then) = time.perf_counter(), self._timed_from
        min(self._copies, key=lambda copy: copy.update).take(self._state.read(), now, self._monitor.level)
        self._timed_from, self._was_healed = (now, time.perf_counter()), False
        pace = (started - then) / max(now - since, 1)
        wait = largest((self._timed_from[1] - started) / pace / _SHARE_OF_TIME)
        self._next_copy = now + max(_FEWEST_BLOCKS * self._monitor.block, math.ceil(wait))

    def _rescue(self, trouble: Trouble) -> Rescue:
        scheduler, copy = self._scheduler, self._healthy_copy(trouble)
        self._state.write(copy.contents)
        self._was_healed = False
        now, began = scheduler.last_epoch, float(scheduler._rates_at(max(trouble.sound_until, 0)))
        rescue = Rescue(now, trouble.cause, copy.update, self._factor(trouble, now, began), began)
        is_lost = len(self.rescues) >= self._most
        scheduler._cut(1 if is_lost else rescue.factor)
        if is_lost:
            raise RunLostError(self._why_lost(rescue))
        self._monitor.go_on(now, copy.level)
        self._next_copy = now + _FEWEST_BLOCKS * self._monitor.block
        self.rescues.append(rescue)
        _tell(rescue)
        return rescue

    def _healthy_copy(self, trouble: Trouble) -> Copy:
        """Return the latest copy from before the trouble, and drop any later one."""
        taken = sorted((copy for copy in self._copies if copy.update >= 0), key=lambda copy: copy.update)
        if not (sound := [copy for copy in taken if not anywhere(self._state.has_nan(copy.contents.tensors))]):
            raise RunLostError(
                "The weights held NaN before the guard's first update: start from an earlier checkpoint."
            )
        margin = 0 if trouble.is_sudden else self._monitor.block
        chosen = ([copy for copy in sound if copy.update <= trouble.sound_until - margin] or sound[:1])[-1]
        for copy in taken[taken.index(chosen) + 1 :]:
            copy.update = -1
        return chosen

    def _factor(self, trouble: Trouble, now: int, began: float) -> float:
        """Trouble that comes back keeps every rate to come well below that at which it began."""
        if not self.rescues:
            return 1.0
        last, block = self.rescues[-1], self._monitor.block
        replay = min(last.update - last.back_to, _SUDDEN_MEMORY * block) + block
        if now - last.update > (replay if trouble.is_sudden else _MEMORY * block):
            return 1.0
        at_the_peak = max(self._warmup, now)
        to_come = np.append(np.linspace(now, max(self.total or 0, at_the_peak), 256).astype(int), at_the_peak)
        highest, began = self._scheduler._rates_at(to_come).max(), min(began, last.rate) if last.factor == 1 else began
        return float(f"{np.clip(_BELOW_THE_TROUBLE * began / (highest or 1), _DEEPEST_CUT, _CUT):.2g}")

    def _take_back_cuts(self) -> None:
        """The latest rescues were for a rise that turned out to be the data's doing."""
        for index, rescue in reversed([*enumerate(self.rescues)]):
            if rescue.factor == 1 or rescue.cause in _IN_WORDS:
                break
            self._scheduler._cut(1 / rescue.factor)
            self.rescues[index] = rescue._replace(factor=1.0)
        _tell(
            "Healthy weights do no better on the latest batches, so their level of loss is accepted, at the full rate."
        )

    def _why_lost(self, rescue: Rescue) -> str:
        cut = math.prod(each.factor for each in self.rescues)
        fix = "Lower the peak, or clip the gradients"
        if cut == 1 or cut < _DEEPEST_CUT**2:
            fix = "The rate is not the cause: look for NaN in the data or the loss"
        return (
            f"The run broke down again at update {rescue.update:,} ({rescue.cause}), after {self._most} rescues. The "
            f"model holds its weights of update {rescue.back_to:,}. {fix}, or raise max_rescues."
        )


def _tell(news: object) -> None:
    if processes.rank() == 0:
        _log.warning("stepsize: %s", news)
