"""The parameter groups whose shares of the rate are tuned, and how a lone group is split into them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor, nn
from torch.optim import Optimizer

from stepsize.torch.scheduling.groups import Group
from stepsize.torch.scheduling.ratios import LEADS, base_of

_PARTS = ("body", "embeddings", "head", "vectors")
_LAYERS = (nn.Linear, nn.modules.conv._ConvNd)


@dataclass(frozen=True)
class Layout:
    """Names the groups of an optimizer, or of several.

    Attributes:
        names: Of each group, once any split is made.
        lead: The group whose rate is the peak. Each other one that trains has its ratio to it as a setting.
        ratios: Those ratios as they are today.
        parts: For a lone group, the name that each of its parameters goes to.
    """

    names: tuple[str, ...]
    lead: str
    ratios: Mapping[str, float]
    parts: tuple[str, ...] = ()

    @classmethod
    def of(cls, model: nn.Module, groups: Sequence[Group]) -> Self:
        """Keep several groups as they are, and split a lone one."""
        if any(group.get("lr_scale", 1) != 1 for group in groups):
            raise ValueError("The groups' lr_scale sets their ratios already: leave 'groups' out of also=.")
        if len(groups) == 1:
            parts = _parts_of(model, groups[0]["params"])
            if len(names := tuple(name for name in _PARTS if name in parts)) < 2:
                raise ValueError("The optimizer's parameters are all of one kind: leave 'groups' out of also=.")
            return cls(names, names[0], dict.fromkeys(names[1:], 1.0), parts)
        names, bases = _names_of(groups), [base_of(group) for group in groups]
        lead = next((i for i, group in enumerate(groups) if group.get(LEADS)), bases.index(max(bases)))
        moving = [i for i, group in enumerate(groups) if i != lead and bases[i] and group["params"]]
        return cls(names, names[lead], {names[i]: float(f"{bases[i] / bases[lead]:.12g}") for i in moving})

    def for_model(self, model: nn.Module, groups: Sequence[Group]) -> Self:
        """Return the same layout for another size of the model."""
        return replace(self, parts=_parts_of(model, groups[0]["params"])) if self.parts and len(groups) == 1 else self

    def arrange(self, optimizers: Sequence[Optimizer], ratios: Mapping[str, float]) -> None:
        """Give the optimizers these groups, at these ratios to the leading one."""
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        if len(groups) == 1 and len(groups[0]["params"]) == len(self.parts):
            groups = optimizers[0].param_groups[:] = [_part(groups[0], self.parts, name) for name in self.names]
        if _names_of(groups) != self.names:
            raise ValueError(
                f"This optimizer's groups are not those that were tuned ({', '.join(self.names)}): build it as it "
                "was built for the search. For another size of the model, call result.apply(optimizer, model)."
            )
        (lead := groups[self.names.index(self.lead)])[LEADS] = True
        for name, group in zip(self.names, groups, strict=True):
            group["initial_lr"] = ratios[name] * base_of(lead) if name in self.ratios else base_of(group)


def _names_of(groups: Sequence[Group]) -> tuple[str, ...]:
    own = [str(group.get("name")) if group.get("name") else "" for group in groups]
    return tuple(name if name.isidentifier() and own.count(name) == 1 else f"group_{i}" for i, name in enumerate(own))


def _parts_of(model: nn.Module, parameters: Sequence[Tensor]) -> tuple[str, ...]:
    """The head is the last layer that trains. One that is tied to the embeddings goes with them."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    own, embeddings = {id(each) for each in parameters if each.requires_grad}, {id(table.weight) for table in tables}
    layers = [module for module in model.modules() if isinstance(module, _LAYERS)]
    head = {id(each) for layer in layers[1:][-1:] for each in layer.parameters() if id(layer.weight) not in embeddings}

    def part(each: Tensor) -> str:
        if id(each) not in own:
            return ""
        if id(each) in embeddings or id(each) in head:
            return "embeddings" if id(each) in embeddings else "head"
        return "vectors" if each.dim() <= 1 else "body"

    parts = [part(each) for each in parameters]
    first = next((name for name in _PARTS if name in parts), _PARTS[0])
    return tuple(name or first for name in parts)  # Frozen ones have no rate to tune.


def _part(group: Group, parts: Sequence[str], name: str) -> Group:
    own = {key: value.clone() if isinstance(value, Tensor) else value for key, value in group.items()}
    for key in {"params", "param_names"} & own.keys():
        own[key] = [item for item, part in zip(group[key], parts, strict=True) if part == name]
    return own | {"name": name}
