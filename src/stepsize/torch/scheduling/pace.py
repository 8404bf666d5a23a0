"""Noticing a scheduler that is stepped once an epoch, or never."""

import weakref
from typing import Any

_STEPS_IN_AN_UPDATE = 8  # The most that is taken as meant: a GAN's critic often takes 5.
_SHORTEST_STRETCH, _LONGEST_STRETCH = 24, 200


class Pace:
    """Compares one optimizer's steps with its scheduler's, a stretch at a time.

    Where several scheduled optimizers take turns, the slowest counts the updates.

    Attributes:
        steps: The optimizer's steps so far.
        due: The step at which this stretch ends.
    """

    def __init__(self, scheduler: Any, total: int | None) -> None:
        self.steps = self._lag = 0
        self._scheduler = weakref.ref(scheduler)
        self._stretch = min(max(total // 2, _SHORTEST_STRETCH), _LONGEST_STRETCH) if total else _LONGEST_STRETCH
        _paces.add(self)
        self.restart()

    def restart(self) -> None:
        """Begin a stretch."""
        self.due = self.steps + self._stretch
        self._steps_before = weakref.WeakKeyDictionary({pace: pace.steps for pace in _paces})
        self._calls_before = scheduler._calls() if (scheduler := self._scheduler()) else 0

    def end_stretch(self) -> None:
        """Raise if the optimizer was clearly ahead in this stretch, and ran at a wrong rate for it."""
        steps_before, calls_before = self._steps_before, self._calls_before
        self.restart()
        if (scheduler := self._scheduler()) is None:
            return
        taken = {pace: pace.steps - steps_before.get(pace, 0) for pace in _paces}
        updates = min(steps for pace, steps in taken.items() if steps or pace in scheduler._paces())
        calls = scheduler._calls() - calls_before
        self._lag = self._lag + updates - calls if updates > _STEPS_IN_AN_UPDATE * (calls + 1) else 0
        if self._lag and scheduler._holds_rate_back(self._lag):
            raise RuntimeError(
                f"The optimizer took {self._stretch} steps while scheduler.step() was "
                f"{f'called {calls} times' if calls > 1 else 'called once' if calls else 'never called'}, so the rate "
                "is behind its schedule. A schedule counts updates, not epochs: call scheduler.step() after each "
                "optimizer.step(), and give a length in epochs as .over(epochs=, steps_per_epoch=). "
                "If one update is meant to take this many steps, pass check_pace=False."
            )


_paces: weakref.WeakSet[Pace] = weakref.WeakSet()
