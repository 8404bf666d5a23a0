"""The folder of a `fit`: its journal, the state that the search starts from, and the latest state of the run."""

import json
import logging
from pathlib import Path
from typing import Any, Self

import torch

from stepsize.search.journal.file import JournalMismatchError
from stepsize.torch.guarding.checkpoints import Checkpoints
from stepsize.torch.guarding.state import State
from stepsize.torch.scheduling.hooks import innermost
from stepsize.torch.scheduling.ratios import base_of
from stepsize.torch.training.loop import Loop
from stepsize.torch.training.restoring import SavedState
from stepsize.torch.training.session import starting_state
from stepsize.torch.training.sharding import local
from stepsize.trials import processes


class FitFolder:
    """Inside its block, the model is as the first call found it. After an error there, it is the caller's again.

    Attributes:
        done: The updates of the run that are saved.
    """

    def __init__(self, path: Path, loop: Loop) -> None:
        if path.is_file():
            raise ValueError(f"{path} is a file: give fit a folder of its own.")
        self.journal, self.done = path / "search.jsonl", 0
        self._path, self._loop, self._checkpoints = path, loop, Checkpoints(path)
        self._callers: SavedState | None = None
        self._about: dict[str, Any] = {}

    def __enter__(self) -> Self:
        state, own = State(self._loop.model, self._loop.optimizers, None), self._optimizers()
        with processes.together():
            if (latest := self._checkpoints.latest()) is None:
                self._checkpoints.save(state, 0, {}, {"optimizers": own})
                return self
            first, self._about = self._checkpoints.plain(0), self._checkpoints.plain(latest)
            # After Ctrl-C, the same call comes with the optimizer that the run has set.
            if own not in (first["optimizers"], self._about["optimizers"]):
                raise self._refusal(f"other optimizer settings ({_difference(first['optimizers'], own)})")
            self.done, self._callers, given = latest, starting_state(self._loop), _sums(state)
            self._checkpoints.load(state, 0)
        if given != _sums(state) and processes.rank() == 0:
            logging.getLogger("stepsize").warning(
                "stepsize: Going on from the weights in %s, not the model's.", self._path
            )
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        callers, self._callers = self._callers, None
        if error and callers:
            callers.restore()
        if isinstance(error, JournalMismatchError):
            cause = str(error).partition(" To start afresh")[0]
            raise JournalMismatchError(
                f"{cause} To start afresh, delete {self._path} or choose another folder."
            ) from None
        if error and self.done and not self.journal.exists():
            raise self._refusal("a journal that is gone") from error

    def settle(self, choices: dict[str, Any]) -> None:
        """Note what the run is to be. One that is under way must have been the same."""
        choices = json.loads(json.dumps(choices))
        if self.done and choices != self._about["choices"]:
            raise self._refusal(f"other settings ({_difference(self._about['choices'], choices)})")
        self._about = {"choices": choices}

    def begin_run(self, state: State) -> tuple[list[float], dict[str, Any]] | None:
        """Load the latest state of the run if there is one, and return its losses and its other parts."""
        self._about["optimizers"] = self._optimizers()
        if not self.done:
            return None
        return self._checkpoints.load(state, self.done)["losses"].tolist(), self._checkpoints.plain(self.done)

    def save(self, state: State, losses: list[float], parts: dict[str, Any]) -> None:
        """Save the run."""
        tensors = {"losses": torch.tensor(losses, dtype=torch.float64)}
        self._checkpoints.save(state, len(losses), tensors, self._about | parts)

    def _optimizers(self) -> dict[str, Any]:
        """The settings that the search does not replace, and that its one short check might not feel."""
        top = max(map(base_of, self._loop.groups)) or 1
        found: dict[str, Any] = {}
        groups = [(each, group) for each in self._loop.optimizers for group in each.param_groups]
        for number, (optimizer, group) in enumerate(groups):
            own = {key: repr(group.get(key)) for key in optimizer.defaults if key != "lr"}
            own |= {"class": type(innermost(optimizer)).__name__, "share of the rate": f"{base_of(group) / top:.6g}"}
            found |= {f"{key} of group {number}": value for key, value in own.items()}
        return found

    def _refusal(self, what: str) -> ValueError:
        return ValueError(
            f"{self._path} is from a fit with {what}. To start afresh, delete it or choose another folder."
        )


def _difference(then: dict[str, Any], now: dict[str, Any]) -> str:
    name = next(name for name in then | now if then.get(name) != now.get(name))
    return f"{name} was {then.get(name)}, and is {now.get(name)}"


@torch.no_grad()
def _sums(state: State) -> list[float]:
    return [local(weight).to_dense().sum().abs().item() for weight in state.weights().values()]
