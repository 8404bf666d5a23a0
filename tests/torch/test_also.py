import copy

import pytest
import torch
from torch import nn

import stepsize as ss
from stepsize.torch.also import TorchResult, rebatched, todays_values
from stepsize.torch.scheduling import values
from stepsize.torch.training.loop import Loop
from tests.torch import digits


def found(model, optimizer, also, **chosen):
    """The result of a search that chose these values, and a peak of 0.01."""
    given, layout = todays_values(Loop(model, optimizer, digits.loss, digits.loader()), also)
    settings = ss.Search(100, also=given).settings
    assert chosen.keys() <= settings.today.keys()
    result = type("Chosen", (TorchResult,), {"values": settings.today | chosen})
    return result(settings, (), ss.constant(0.01).over(100), 0.01, layout=layout)


def language_model(tied=False):
    model = nn.Sequential(nn.Embedding(9, 4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 9, bias=False))
    if tied:
        model[3].weight = model[0].weight
    return model


def test_a_search_by_names_alone_mends_bad_settings_and_leaves_no_trace():
    model, _ = digits.build()
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=0.03)
    before, arguments = digits.state(model, optimizer), (digits.loss, digits.loader(), digits.data()[1])
    result = ss.torch.tune(model, optimizer, *arguments, epochs=20, also=["weight_decay", "groups", "warmup"])
    assert digits.state(model, optimizer) == before
    assert result.settings.today == {"head": 1, "vectors": 1, "weight_decay": 0.03, "warmup": 0.2}
    assert result.values["weight_decay"] < 0.015
    assert result.trials[-1].values != result.settings.today

    plain = digits.train(*copy.deepcopy((model, optimizer)), digits.loader(), result.schedule, 400)
    result.apply(optimizer)
    scheduler = ss.torch.Scheduler(optimizer, result.schedule)
    for batch in (batch for _ in range(20) for batch in digits.loader()):
        digits.loss(model, batch).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert digits.loss(model, digits.data()[1][0]) < 0.7 * plain


def test_a_trial_runs_at_its_values_and_its_batch_size():
    model, seen = digits.build()[0], set()
    optimizer, loader = torch.optim.AdamW(model.parameters()), digits.loader()

    def loss(model, batch):
        if model.training and len(batch[0]) > 1280 % len(batch[0]) * 9:
            seen.add((len(batch[0]), optimizer.param_groups[0]["betas"][0]))
        return digits.loss(model, batch)

    result = ss.torch.tune(model, optimizer, loss, loader, digits.data()[1], epochs=5, also=["batch_size", "momentum"])
    asked = {(trial.values["batch_size"], trial.values["momentum"]) for trial in result.trials}
    assert len(asked & seen) > 3
    assert {momentum for _, momentum in seen} <= {momentum for _, momentum in asked}
    assert (loader.batch_size, len(next(iter(loader))[0]), len(rebatched(loader, 128))) == (64, 64, 10)


@pytest.mark.parametrize(
    ("tied", "sizes"),
    [
        (False, {"body": [16], "embeddings": [36], "head": [36], "vectors": [4, 4, 4]}),
        (True, {"body": [16], "embeddings": [36], "vectors": [4, 4, 4]}),
    ],
)
def test_a_lone_group_is_split_by_kind_also_in_a_new_optimizer(tied, sizes):
    model = language_model(tied)
    result = found(model, torch.optim.AdamW(model.parameters()), ["groups"], embeddings=8.0, vectors=0.5)
    optimizer = torch.optim.AdamW(language_model(tied).named_parameters())
    for _ in range(2):
        result.apply(optimizer)
    assert {group["name"]: [p.numel() for p in group["params"]] for group in optimizer.param_groups} == sizes
    assert optimizer.param_groups[1]["param_names"] == ["0.weight"]
    rates = [0.01, 0.08, *[0.01] * (not tied), 0.005]
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx(rates)
    assert ss.torch.Scheduler(optimizer, "constant(1)").get_last_lr() == pytest.approx([100 * rate for rate in rates])
    with pytest.raises(ValueError, match="not those that were tuned"):
        result.apply(torch.optim.AdamW(model[1].parameters()))


def test_several_optimizers_keep_their_groups_and_the_ratios_of_their_settings():
    model = language_model()
    muon = torch.optim.Muon([model[1].weight], 0.02, momentum=0.95, weight_decay=0.1)
    groups = [{"params": [model[0].weight], "name": "table"}, {"params": model[2].parameters(), "weight_decay": 0}]
    adam = torch.optim.AdamW(groups, 0.002, weight_decay=0.05)
    scheduler = ss.torch.Scheduler([muon, adam], "constant(1)")
    result = found(model, [muon, adam], ["groups", "weight_decay", "momentum"], table=2, weight_decay=0.4, momentum=0.9)
    assert result.settings.today == {"table": 0.1, "group_2": 0.1, "weight_decay": 0.1, "momentum": 0.95}
    result.apply([muon, adam])
    scheduler.step()
    assert scheduler.get_last_lr() == pytest.approx([1, 2, 0.1])
    assert [group["weight_decay"] for group in muon.param_groups + adam.param_groups] == [0.4, 0.2, 0]
    assert (muon.param_groups[0]["momentum"], adam.param_groups[0]["betas"]) == (0.9, pytest.approx((0.8, 0.999)))


def test_a_value_held_in_a_tensor_is_filled_in_place():
    betas = torch.tensor(0.9), torch.tensor(0.99)
    groups = torch.optim.Adam(nn.Linear(1, 1).parameters(), betas=betas).param_groups
    values.set_values(groups, {"beta2": 0.5, "weight_decay": 0.1})
    assert (groups[0]["betas"][1] is betas[1], betas[1].item(), groups[0]["weight_decay"]) == (True, 0.5, 0.1)


@pytest.mark.parametrize(
    ("also", "batches", "message"),
    [
        (["weight_decai"], None, "did you mean 'weight_decay'"),
        (["dropout"], None, "use ss.tune"),
        (["batch_size"], [(torch.zeros(1, 64), torch.zeros(1))], "plain DataLoader"),
        ({"batch_size": 32}, None, "loader's batch size is 64"),
    ],
)
def test_what_the_optimizer_and_the_loader_lack_is_refused(also, batches, message):
    with pytest.raises(ValueError, match=message):
        ss.torch.tune(*digits.build(), digits.loss, batches or digits.loader(), digits.data()[1], steps=99, also=also)
