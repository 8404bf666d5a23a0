"""Tensors in files: written whole or not at all, and mapped into memory in place of being held there."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from stepsize.extras import needs

with needs("torch"):
    from safetensors.torch import save_file

_ALIGNMENT = 64  # Bytes.


def save(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """Write the whole of a safetensors file or none of it, even if the process or the machine dies."""
    unfinished = path.with_name(f".{path.name}.partial")
    try:
        save_file(tensors, unfinished, metadata=metadata)
        with unfinished.open("r+b") as file:
            os.fsync(file.fileno())
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def mapped(forms: Mapping[str, tuple[torch.Size, torch.dtype]], folder: Path) -> dict[str, Tensor]:
    """Return empty tensors that live in a file without a name, so that even a killed run leaves nothing behind."""
    sizes = [shape.numel() * dtype.itemsize for shape, dtype in forms.values()]
    padded = [size + _ALIGNMENT - size % _ALIGNMENT for size in sizes]
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=folder, prefix=".stepsize-") as file:
        if hasattr(os, "posix_fallocate"):  # Found now, a lack of space is an error. Later it would kill the process.
            os.posix_fallocate(file.fileno(), 0, sum(padded))
        pieces = torch.from_file(file.name, shared=True, size=sum(padded), dtype=torch.uint8).split(padded)
    parts = zip(forms.items(), pieces, sizes, strict=True)
    return {name: piece[:size].view(dtype).view(shape) for (name, (shape, dtype)), piece, size in parts}
