"""What differs for a model that DDP or FSDP spreads over processes. FSDP is not imported until it is in use."""

import math
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.nn.parallel import DistributedDataParallel

from stepsize.trials import processes

_FSDP = "torch.distributed.fsdp"


def _wrappers(model: nn.Module, kind: str) -> list[Any]:
    fsdp = sys.modules.get(_FSDP)
    return [module for module in model.modules() if isinstance(module, getattr(fsdp, kind))] if fsdp else []


def flat_wrapper(model: nn.Module) -> Any:
    """Return the outermost wrapper of FSDP1, or None."""
    return next(iter(_wrappers(model, "FullyShardedDataParallel")), None)


def is_sharded(model: nn.Module) -> bool:
    """Whether each process holds only a part of the weights."""
    return bool(flat_wrapper(model)) or any(hasattr(weight, "device_mesh") for weight in model.parameters())


def is_wrappers_own(item: object) -> bool:
    """Whether an object is FSDP's record of what it has gathered, which only FSDP may change."""
    return str(type(item).__module__).startswith(_FSDP) and not isinstance(item, nn.Module | Tensor | GradScaler)


def local(tensor: Tensor) -> Tensor:
    """Return this process's part of a tensor."""
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def gathered(tensor: Any, device: torch.device) -> Any:
    """Return the whole of one entry of a sharded state dict, in the first process at least."""
    if hasattr(tensor, "full_tensor"):
        return tensor.full_tensor()
    if not hasattr(tensor, "local_shards"):
        return tensor
    whole = None if processes.rank() else torch.empty(tensor.size(), dtype=tensor.dtype, device=device)
    tensor.gather(0, whole, dtype=tensor.dtype)
    return whole


def copies_of(weight: Tensor, model: nn.Module) -> int:
    """Return how many processes hold the same part of a weight."""
    if mesh := getattr(weight, "device_mesh", None):
        shards = math.prod(mesh.size(i) for i, way in enumerate(weight.placements) if not way.is_replicate())  # type: ignore[attr-defined]
    else:
        wrapper = flat_wrapper(model)
        shards = wrapper.world_size if wrapper and wrapper.sharding_strategy.name != "NO_SHARD" else 1
    return processes.count() // shards


def reshard(model: nn.Module) -> None:
    """Drop the whole weights that FSDP keeps after a forward pass without a backward one, and would use again."""
    for module in _wrappers(model, "FSDPModule"):
        module.reshard()
    for module in _wrappers(model, "FullyShardedDataParallel"):  # It has no public call for this.
        handle = module._handle
        if module._is_root is not None and handle and handle.uses_sharded_strategy and not handle.needs_unshard():
            sys.modules[f"{_FSDP}._runtime_utils"]._reshard(module, handle, True)


def without_sync(model: nn.Module) -> AbstractContextManager[Any]:
    """Accumulate gradients in each process alone. FSDP would have to hold them whole for that, so it does not."""
    ddp = next((module for module in model.modules() if isinstance(module, DistributedDataParallel)), None)
    return ddp.no_sync() if ddp else nullcontext()


def clip(wrapper: Any, parameters: Iterable[Tensor], largest: float) -> None:
    """Clip by the norm of the whole gradient, given the model's `flat_wrapper`."""
    wrapper.clip_grad_norm_(largest) if wrapper else nn.utils.clip_grad_norm_(parameters, largest)


def scaler_for(model: nn.Module, device: str) -> GradScaler:
    """Return a gradient scaler for which an overflow in one process is one in all."""
    if not flat_wrapper(model):
        return GradScaler(device)
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    return ShardedGradScaler(device)
