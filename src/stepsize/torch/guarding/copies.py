"""Copies of the training state, off the accelerator: in main memory, or in files that are mapped into it."""

from pathlib import Path

import torch
from torch import Tensor

from stepsize.torch.guarding.state import Contents
from stepsize.torch.training import tensor_files


class Copy:
    """Room for one copy, which is used again and again.

    Attributes:
        update: The updates that were finished when it was taken; −1 while it holds nothing.
        level: The loss then, if it was known.
    """

    def __init__(self, folder: Path | None) -> None:
        self.update, self.contents, self._folder = -1, Contents({}, {}), folder
        self.level: float | None = None

    @torch.no_grad()
    def add(self, name: str, tensor: Tensor) -> None:
        """Copy a weight that has not changed since this copy was taken."""
        self.contents.tensors[name] = tensor.to("cpu", copy=True)

    @torch.no_grad()
    def take(self, live: Contents, update: int, level: float | None) -> None:
        """Copy the live state."""
        self.update, room = -1, self.contents.tensors
        if _forms(room) != _forms(live.tensors):
            room.clear()  # Or there would be three copies for a moment.
            dense = {name: tensor for name, tensor in live.tensors.items() if not tensor.is_sparse}
            room = tensor_files.mapped(_forms(dense), self._folder) if self._folder else {}
            room |= {name: torch.empty_like(live.tensors[name], device="cpu") for name in live.tensors - room.keys()}
        for name, tensor in live.tensors.items():
            room[name].copy_(tensor)
        self.contents, self.update, self.level = Contents(room, live.layout), update, level


def _forms(tensors: dict[str, Tensor]) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (tensor.shape, tensor.dtype) for name, tensor in tensors.items()}
