"""Training states on disk, by the number of their update.

Each process writes its own part as a safetensors file, with all that is no tensor as JSON in its header.
"""

import json
import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stepsize.extras import needs
from stepsize.torch.guarding.state import Contents, State
from stepsize.torch.training import tensor_files
from stepsize.torch.training.processes import anywhere, largest
from stepsize.torch.training.sharding import local
from stepsize.trials import processes

with needs("torch"):
    from safetensors import SafetensorError, safe_open
    from safetensors.torch import load_file

FORMAT = 1
_EXTRA = "extra."


class Checkpoints:
    """Saves and loads a training state by the number of its update."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._ending = f"-{processes.rank()}-of-{processes.count()}.safetensors"
        folder.mkdir(parents=True, exist_ok=True)
        if others := [path for path in folder.glob("state-*") if not path.stem.endswith(f"-of-{processes.count()}")]:
            raise ValueError(f"{others[0]} is from another number of processes: use as many, or another folder.")

    def latest(self) -> int | None:
        """Return the latest update that every process has saved."""
        update = -int(largest(-max(self._updates(), default=-1)))
        return update if update >= 0 else None

    def save(self, state: State, update: int, tensors: dict[str, Tensor], plain: Any) -> None:
        """Save the state, with some more of the run's. Of the earlier ones, only that of update 0 is kept."""
        own, layout = state.read()
        own |= {_EXTRA + name: tensor for name, tensor in tensors.items()}
        copies = {name: each.detach().to_dense().to("cpu", copy=True).contiguous() for name, each in own.items()}
        header = {"stepsize_checkpoint": str(FORMAT), "layout": json.dumps(layout), "plain": json.dumps(plain)}
        tensor_files.save(copies, self._path(update), header)
        anywhere(False)  # Until all have saved, the earlier one is the latest.
        for earlier in set(self._updates()) - {0, update}:
            self._path(earlier).unlink()

    def plain(self, update: int) -> Any:
        """Return the plain values that were saved with a state."""
        return json.loads(self._header(self._path(update))["plain"])

    def load(self, state: State, update: int) -> dict[str, Tensor]:
        """Put a saved state in place, and return the other tensors that were saved with it."""
        header, tensors = self._header(path := self._path(update)), load_file(path)
        for name, tensor in state.weights().items():
            if name.startswith("model.") and tensors.get(name, torch.empty(0)).shape != local(tensor).shape:
                raise ValueError(f"{path} is of another model, since {name} does not fit: choose another folder.")
        state.write(Contents(tensors, json.loads(header["layout"])))
        return {name.removeprefix(_EXTRA): tensor for name, tensor in tensors.items() if name.startswith(_EXTRA)}

    def _header(self, path: Path) -> dict[str, str]:
        try:
            with safe_open(path, "pt") as file:
                header: dict[str, str] = file.metadata() or {}
        except SafetensorError as error:
            raise ValueError(f"{path} is damaged ({error}): restore it, or delete it to lose its updates.") from None
        if (version := header.get("stepsize_checkpoint")) != str(FORMAT):
            raise ValueError(f"{path} has checkpoint format {version}, and this reads {FORMAT}: upgrade stepsize.")
        return header

    def _path(self, update: int) -> Path:
        return self._folder / f"state-{update:09d}{self._ending}"

    def _updates(self) -> list[int]:
        names = (re.fullmatch(rf"state-(\d+){self._ending}", path.name) for path in self._folder.iterdir())
        return [int(name[1]) for name in names if name]
