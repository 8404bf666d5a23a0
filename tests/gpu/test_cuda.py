"""What only a CUDA device shows."""

import math
import warnings
from contextlib import contextmanager

import pytest
import torch
from torch import nn

import stepsize as ss
from tests.processes.test_sharding_frameworks import check_adapters
from tests.torch.digits import build, data, loss, state


def on_device(*middle, **options):
    model = build(0, *middle)[0].cuda()
    x, y = (tensor.cuda() for tensor in data()[0].tensors)
    batches = list(zip(x.split(64), y.split(64), strict=True))
    return model, torch.optim.AdamW(model.parameters(), **options), loss, batches[:16], batches[16:]


@contextmanager
def counting_syncs():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield lambda: sum("synchroniz" in str(each.message) for each in caught)
        finally:
            torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("autocast", [False, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}])
def test_a_search_leaves_no_trace_and_fit_trains(autocast, options):
    job = model, optimizer, *_ = on_device(nn.Dropout(0.1), nn.BatchNorm1d(32), **options)
    before, random_state = state(model, optimizer), torch.cuda.get_rng_state()
    result = ss.torch.tune(*job, steps=300, autocast=autocast, clip=1.0)
    assert state(model, optimizer) == before
    assert torch.cuda.get_rng_state().equal(random_state)
    assert 3e-3 < result.peak < 0.3
    assert ss.torch.fit(*job, steps=300, autocast=autocast).score < 0.3


def test_the_same_trial_has_the_same_dropout():
    first, second = (ss.torch.tune(*on_device(nn.Dropout(0.5)), steps=100, seed=seed).trials[0] for seed in (0, 0))
    assert first.score == second.score != ss.torch.tune(*on_device(nn.Dropout(0.5)), steps=100, seed=1).trials[0].score


def test_a_rate_that_is_a_tensor_follows_the_schedule_inside_a_cuda_graph():
    weight = nn.Parameter(torch.zeros(1, device="cuda"))
    optimizer = torch.optim.Adam([weight], torch.tensor(0.0, device="cuda"), capturable=True)
    weight.grad = torch.ones_like(weight)
    optimizer.step()
    scheduler = ss.torch.Scheduler(optimizer, "linear(0.1).over(10)")
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    for _ in range(10):
        graph.replay()
        scheduler.step()
    assert weight.item() == pytest.approx(-0.55, rel=1e-4)  # Adam moves by the rate down a constant slope.


def test_a_search_and_the_guard_wait_for_the_device_once_in_many_updates():
    model, optimizer, _, batches, valid = on_device(fused=True)
    pinned = [[tensor.cpu().pin_memory() for tensor in batch] for batch in batches]
    with counting_syncs() as syncs:
        result = ss.torch.tune(model, optimizer, loss, pinned, valid, steps=2000, accumulate=2)
        assert 0 < syncs() < result.updates / 8
    scheduler = ss.torch.Scheduler(optimizer, "linear(0.01).over(20000)")
    guard = ss.torch.Guard(model, optimizer, scheduler)
    with counting_syncs() as syncs:
        for t in range(1000):
            (value := loss(model, batches[t % 16])).backward()
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            guard.check(value)
        assert 0 < syncs() < 1000 / 8


@pytest.mark.parametrize("options", [{}, {"fused": True}, {"capturable": True}])
def test_the_guard_undoes_a_nan_batch_and_keeps_nothing_on_the_device(options):
    model, optimizer, _, batches, valid = on_device(nn.BatchNorm1d(32), **options)
    scheduler, before = ss.torch.Scheduler(optimizer, "linear(0.02).over(300)"), torch.cuda.memory_allocated()
    guard = ss.torch.Guard(model, optimizer, scheduler)
    assert torch.cuda.memory_allocated() == before
    for t in range(300):
        (value := loss(model, batches[t % 16]) * (math.nan if t in (150, 297) else 1)).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        guard.check(value)
    assert [rescue.factor for rescue in guard.rescues] == [1, 1]
    assert loss(model.eval(), valid[0]).item() < 0.3


def test_memory_does_not_grow_with_the_trials():
    job, during = on_device(nn.Linear(32, 2048), nn.Linear(2048, 32)), []
    ss.torch.range_test(*job[:4])  # Libraries take their workspaces.
    before = torch.cuda.memory_allocated()

    def score(model):
        during.append(torch.cuda.memory_allocated())
        return loss(model, job[4][0])

    ss.torch.tune(*job[:4], steps=100, budget=12, score=score, also=["weight_decay", "momentum"])
    assert len(during) > 15
    assert max(during) - min(during) < 100_000
    assert torch.cuda.memory_allocated() - before < 100_000


def test_nan_weights_never_reach_an_assert_on_the_device():
    def bernoulli_loss(model, batch):
        return nn.functional.binary_cross_entropy(
            model(batch[0]).sigmoid(), nn.functional.one_hot(batch[1], 10).float()
        )

    model, _, _, batches, valid = on_device(nn.Linear(32, 32), nn.Linear(32, 32))
    result = ss.torch.tune(
        model, torch.optim.SGD(model.parameters()), bernoulli_loss, batches, valid, steps=400, start=500
    )
    assert any(trial.diverged for trial in result.trials)
    assert math.isfinite(bernoulli_loss(model, valid[0]).item())


def test_measurements_of_a_cudnn_lstm_match_the_cpus(monkeypatch):
    def recurrent_loss(model, batch):
        return model(batch)[0].square().mean()

    monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee")
    torch.manual_seed(0)
    model, batches = nn.LSTM(4, 8, batch_first=True).eval(), list(torch.randn(6, 16, 5, 4))
    measures = ss.torch.sharpness, ss.torch.noise_scale
    expected = [measure(model, recurrent_loss, batches).value for measure in measures]
    found = [measure(model.cuda(), recurrent_loss, batches).value for measure in measures]
    assert found == pytest.approx(expected, rel=0.02)


def test_a_live_model_reaches_workers():
    assert 3e-3 < ss.torch.tune(*on_device(), steps=200, workers=2).peak < 0.3


@pytest.mark.parametrize("script", ["sharding_frameworks.py", "sharded_lightning.py"])
@pytest.mark.parametrize("sharding", ["fsdp", "deepspeed"])
def test_adapters_on_sharded_models(script, sharding, tmp_path):
    assert check_adapters(script, sharding, tmp_path, count=min(torch.cuda.device_count(), 2))
