"""A folder of a run's weights, one safetensors file for each update at which they were saved."""

import os
import re
from pathlib import Path

import torch
from torch import Tensor, nn

from stepsize.extras import needs

with needs("torch"):
    from safetensors import SafetensorError, safe_open
    from safetensors.torch import load_file, save_file

FORMAT = 1
_NAME = re.compile(r"snapshot-(\d+)\.safetensors")


def path_of(folder: Path, updates: int) -> Path:
    """Return the file of the weights after this many updates."""
    return folder / f"snapshot-{updates:09d}.safetensors"


def saved_in(folder: Path) -> dict[int, Path]:
    """Return a folder's snapshots by their update, oldest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.glob("snapshot-*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def tensors_of(model: nn.Module) -> dict[str, Tensor]:
    """Return a model's state, if it is of a kind that can be saved."""
    state = model.state_dict()
    for name, value in state.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} in the model's state is no tensor, and snapshots hold only those: make it one.")
        if hasattr(value, "device_mesh"):
            raise ValueError("The model is sharded: save it with torch.distributed.checkpoint at schedule.cycle_ends.")
    return state


def save(model: nn.Module, path: Path) -> None:
    """Write the whole file or none of it, even if the process or the machine dies."""
    # Copies, because safetensors refuses tied weights and views.
    tensors = {
        name: tensor.to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors_of(model).items()
    }
    unfinished = path.with_name(f".{path.name}.partial")
    try:
        save_file(tensors, unfinished, metadata={"format": "pt", "stepsize_format": str(FORMAT)})
        with unfinished.open("r+b") as file:
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def check(path: Path) -> None:
    """Raise unless the file is a whole snapshot in a known format. Only its header is read."""
    try:
        with safe_open(path, "pt") as file:
            version = (file.metadata() or {}).get("stepsize_format")
    except SafetensorError as error:
        raise ValueError(f"{path} is damaged ({error}): restore it, or remove it from the folder.") from None
    if version != str(FORMAT):
        fix = "remove it from the folder" if version is None else "upgrade stepsize"
        raise ValueError(f"{path} has snapshot format {version}, and this release reads {FORMAT}: {fix}.")


def load(model: nn.Module, path: Path) -> nn.Module:
    """Put a snapshot's weights into the model, and return it."""
    try:
        model.load_state_dict(load_file(path))
    except RuntimeError as error:
        raise ValueError(f"{path} does not fit this model: build it as in the saved run. {error}") from None
    return model
