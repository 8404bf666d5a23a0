"""The other settings of a live model's search: read from its optimizer and loader, and put back into them."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.optim import Optimizer
from torch.utils.data import BatchSampler, DataLoader

from stepsize.schedules.arguments import unknown
from stepsize.search import Setting, TuneResult
from stepsize.search.also.setting import Also, as_mapping
from stepsize.torch.scheduling import values
from stepsize.torch.scheduling.groups import write
from stepsize.torch.scheduling.hooks import Attachment
from stepsize.torch.scheduling.layout import Layout
from stepsize.torch.scheduling.ratios import base_of, scale_of, top_of
from stepsize.torch.training.loop import Loop, Optimizers

_OF_THE_RUN = ("warmup", "batch_size")


@dataclass(frozen=True, repr=False)
class TorchResult(TuneResult):
    """The outcome of a search on a live model, which can also put its answer into an optimizer."""

    layout: Layout | None = field(default=None, hash=False)

    def apply(self, optimizer: Optimizers, model: nn.Module | None = None) -> None:
        """Give an optimizer, or a list of them, the peak and the values that were found.

        It may be the one that was tuned, or a new one built alike. If `"groups"` split a lone group, it is split here
        too, so do this before loading a checkpoint of the full run. The warm-up is in `schedule`, and a batch size is
        for you to give the loader. Pass the model too if the search was on other sizes of it, and split a group.
        """
        peak = self.trial().peak
        optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
        layout = self.layout
        if layout and model:
            layout = layout.for_model(model, [group for each in optimizers for group in each.param_groups])
        configure(optimizers, layout, self.values)
        owned = [(group, each) for each in optimizers for group in each.param_groups]
        for group, _ in owned:
            group["initial_lr"] = base_of(group)
        top = top_of([group for group, _ in owned], [scale_of(*pair)[0] for pair in owned])
        for group, _ in owned:
            group["initial_lr"] = (group["initial_lr"] / top if top else 1) * peak
            write(group, "lr", group["initial_lr"])
        for each in optimizers:
            Attachment.notify_of_changes(each)


def todays_values(loop: Loop, also: Also | None) -> tuple[dict[str, float | Setting | None], Layout | None]:
    """Fill in the value of each setting that is only named. Return the groups' layout too, if that is to be tuned."""
    given, layout = as_mapping(also), None
    groups = loop.groups
    seen: dict[str, Any] = {name: values.value_in(groups, name) for name in values.names_in(groups)} | {"warmup": None}
    if "groups" in given:
        layout = Layout.of(loop.model, groups)
        seen |= (ratios := {name: Setting(ratio, role="group") for name, ratio in layout.ratios.items()})
        given = {name: value for name, value in (dict.fromkeys(ratios) | given).items() if name != "groups"}
    if "batch_size" in given:
        seen["batch_size"] = own = _batch_size_of(loop.train_batches)
        if getattr(given["batch_size"], "value", given["batch_size"]) not in (None, own):
            raise ValueError(f"The loader's batch size is {own}, and also= gives another: name it without a value.")
    if strange := [name for name in given if name not in seen]:
        error = unknown("setting of this optimizer", strange[0], [*seen, *{"batch_size", "groups"} - seen.keys()])
        raise ValueError(f"{error} To tune a setting of the model, build it in a function and use ss.tune.")
    return {name: seen[name] if value is None else value for name, value in given.items()}, layout


def configure(optimizers: Sequence[Optimizer], layout: Layout | None, given: Mapping[str, float]) -> None:
    """Put into the optimizers those of some values that belong there."""
    if layout:
        layout.arrange(optimizers, given)
    others = {name: given[name] for name in given if name not in (*_OF_THE_RUN, *(layout.ratios if layout else ()))}
    values.set_values([group for optimizer in optimizers for group in optimizer.param_groups], others)


def rebatched(batches: Iterable[Any], size: float | None) -> Iterable[Any]:
    """Return a loader like this one at another batch size."""
    if size is None or not isinstance(batches, DataLoader) or size == batches.batch_size:
        return batches
    other = copy.copy(batches)  # A loader refuses these changes by assignment.
    vars(other).update(
        batch_size=size, batch_sampler=BatchSampler(other.sampler, int(size), other.drop_last), _iterator=None
    )
    return other


def _batch_size_of(batches: Iterable[Any]) -> int:
    if type(batches) is not DataLoader or batches.batch_size is None:
        raise ValueError(
            "To tune batch_size, the training batches must be a plain DataLoader that was given a batch_size. "
            "Otherwise build the loader in a function, from trial.values['batch_size'], and use ss.tune."
        )
    return batches.batch_size
