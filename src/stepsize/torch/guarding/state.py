"""What training changes, as named tensors and a plain description. Of a sharded model, only this process's part."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer

from stepsize.torch.scheduling.hooks import innermost
from stepsize.torch.training.sharding import local, reshard

_OF_THE_SCHEDULER = ("params", "param_names", "lr", "initial_lr")


class Contents(NamedTuple):
    """Tensors by name, and how the optimizers and the scaler hold theirs."""

    tensors: dict[str, Tensor]
    layout: dict[str, Any]


class State:
    """The trained weights, the buffers, and the state of the optimizers and the scaler. Frozen weights are left out."""

    def __init__(self, model: nn.Module, optimizers: Sequence[Optimizer], scaler: GradScaler | None) -> None:
        # ZeroRedundancyOptimizer keeps its share of the state in another optimizer.
        self._optimizers = [getattr(each, "optim", each) for each in map(innermost, optimizers)]
        self._model, self._scaler = model, scaler
        reshard(model)
        self._trained: dict[Tensor, str] = {}
        self._frozen: list[Tensor] = []
        self._groups = 0
        self.newly_trained()
        self._marked = {f"model.{name}" for name, buffer in model.named_buffers() if _holds_nan(buffer)}

    def newly_trained(self) -> dict[str, Tensor]:
        """Return the weights that were frozen until now. They count for good, since a GAN's loop toggles them."""
        groups = sum(len(optimizer.param_groups) for optimizer in self._optimizers)
        if groups == self._groups and not any(weight.requires_grad for weight in self._frozen):
            return {}
        names = {weight: f"model.{name}" for name, weight in self._model.named_parameters()}
        held = [
            (weight, each) for each in self._optimizers for group in each.param_groups for weight in group["params"]
        ]
        names = {weight: f"held.{number}" for number, (weight, _) in enumerate(held)} | names
        trained = {weight for weight, each in held if weight in each.state} | {w for w in names if w.requires_grad}
        new = {weight: name for weight, name in names.items() if weight in trained and weight not in self._trained}
        self._trained.update(new.items())
        self._groups, self._frozen = groups, [weight for weight, _ in held if weight not in self._trained]
        return {name: local(weight) for weight, name in new.items()}

    def weights(self) -> dict[str, Tensor]:
        """Return the tensors that are trained, and the buffers."""
        buffers = {f"model.{name}": tensor for name, tensor in self._model.named_buffers()}
        return {name: tensor for tensor, name in self._trained.items()} | buffers

    def has_nan(self, tensors: Mapping[str, Tensor]) -> bool:
        """Whether any of some tensors holds NaN, apart from buffers that did from the start, as a mark.

        In an optimizer, infinity counts too: a second moment that has overflowed stops its weight for good.
        """
        return any(
            _holds_nan(tensor, or_infinity=name.startswith("optimizer.") and tensor.dim() > 0)
            for name, tensor in tensors.items()
            if name not in self._marked
        )

    def read(self) -> Contents:
        """Return the live tensors, which are not copies."""
        weights = self.weights()
        tensors = {name: local(tensor) for name, tensor in weights.items()}
        names = {id(tensor): name for name, tensor in weights.items()}
        layout: dict[str, Any] = {"scaler": self._scaler.state_dict() if self._scaler else None, "optimizers": []}
        for number, optimizer in enumerate(self._optimizers):
            groups = [
                {key: group[key] for key in group if key not in _OF_THE_SCHEDULER} for group in optimizer.param_groups
            ]
            state = {
                names.get(id(key), key): entry
                for key, entry in optimizer.state.items()
                if id(key) in names or isinstance(key, str)
            }
            layout["optimizers"].append(_described((groups, state), f"optimizer.{number}", tensors))
        return Contents(tensors, layout)

    @torch.no_grad()
    def write(self, contents: Contents) -> None:
        """Put contents back, in place wherever a tensor of the right shape is there."""
        weights = self.weights()
        for name, tensor in weights.items():
            if name in contents.tensors and local(tensor).shape == contents.tensors[name].shape:
                local(tensor).copy_(contents.tensors[name])
            tensor.grad = None
        for optimizer, (_, (groups, state)) in zip(self._optimizers, contents.layout["optimizers"], strict=True):
            for group, saved in zip(optimizer.param_groups, groups[1], strict=False):
                group.update(_rebuilt(saved, group, group["params"][0] if group["params"] else None, contents.tensors))
            present = dict(optimizer.state)
            optimizer.state.clear()
            for name, entry in state[1]:
                key = weights.get(name, name)
                optimizer.state[key] = _rebuilt(entry, present.get(key), weights.get(name), contents.tensors)
        if self._scaler and contents.layout["scaler"]:
            self._scaler.load_state_dict(contents.layout["scaler"])


def _holds_nan(tensor: Tensor, *, or_infinity: bool = False) -> bool:
    values = tensor.coalesce().values() if tensor.is_sparse else local(tensor)
    return not values.isfinite().all() if or_infinity else bool(values.isnan().any())


def _described(value: Any, name: str, tensors: dict[str, Tensor]) -> tuple[str, Any]:
    """Return a value's kind and its plain content, moving its tensors to `tensors`."""
    if isinstance(value, Tensor):
        tensors[name] = local(value)
        return "tensor" if value.is_cpu else "device tensor", name
    if isinstance(value, dict):
        return "dict", [(key, _described(item, f"{name}.{key}", tensors)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        items = [_described(item, f"{name}.{index}", tensors) for index, item in enumerate(value)]
        return "list" if isinstance(value, list) else "tuple", items
    return "plain", value


def _rebuilt(described: Sequence[Any], present: Any, weight: Tensor | None, tensors: Mapping[str, Tensor]) -> Any:
    """Undo `_described`, given what is there now and the weight that the value belongs to."""
    kind, content = described
    if kind == "dict":
        now = present if isinstance(present, dict) else {}
        return {key: _rebuilt(item, now.get(key), weight, tensors) for key, item in content}
    if kind in ("list", "tuple"):
        olds = dict(enumerate(present)) if isinstance(present, list | tuple) else {}
        items = [_rebuilt(item, olds.get(index), weight, tensors) for index, item in enumerate(content)]
        return items if kind == "list" else tuple(items)
    if kind == "plain":
        return content
    saved = tensors[content]
    if not (isinstance(present, Tensor) and local(present).shape == saved.shape and present.layout == saved.layout):
        if weight is None or local(weight).shape != saved.shape or saved.is_sparse:
            return saved.to("cpu" if kind == "tensor" or weight is None else weight.device, copy=True)
        present = torch.empty_like(weight, dtype=saved.dtype)  # It is sharded as its weight is.
    local(present).copy_(saved)
    return present
