"""A folder of a run's weights, one safetensors file for each update at which they were saved."""

import re
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from stepsize.extras import needs
from stepsize.torch.training import sharding, tensor_files
from stepsize.torch.training.loop import device_of
from stepsize.trials import processes

with needs("torch"):
    from safetensors import SafetensorError, safe_open
    from safetensors.torch import load_file

FORMAT = 1
_NAME = re.compile(r"snapshot-(\d+)\.safetensors")


def path_of(folder: Path, updates: int) -> Path:
    """Return the file of the weights after this many updates."""
    return folder / f"snapshot-{updates:09d}.safetensors"


def saved_in(folder: Path) -> dict[int, Path]:
    """Return a folder's snapshots by their update, oldest first."""
    matches = ((_NAME.fullmatch(path.name), path) for path in folder.glob("snapshot-*"))
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def tensors_of(model: nn.Module) -> dict[str, Any]:
    """Return a model's state, if it is of a kind that can be saved. That of a sharded model stays sharded."""
    if sharding.is_sharded(model):
        from torch.distributed.checkpoint.state_dict import get_model_state_dict

        return get_model_state_dict(model)
    for name, value in (state := model.state_dict()).items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} in the model's state is no tensor, and snapshots hold only those: make it one.")
    return state


def save(model: nn.Module, path: Path) -> None:
    """Write a model's weights. Every process of a sharded one takes part, and the first gathers a tensor at a time."""
    state, tensors = tensors_of(model), {}
    if not sharding.is_sharded(model):  # Copies, because safetensors refuses tied weights and views.
        tensors = {
            name: each.to("cpu", copy=True, memory_format=torch.contiguous_format) for name, each in state.items()
        }
    else:
        if processes.rank() == 0:
            tensors = tensor_files.mapped(
                {name: (each.size(), each.dtype) for name, each in state.items()}, path.parent
            )
        for name, each in state.items():
            whole = sharding.gathered(each, device_of(model))
            if tensors:
                tensors[name].copy_(whole)
    if tensors:
        tensor_files.save(tensors, path, {"format": "pt", "stepsize_format": str(FORMAT)})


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
