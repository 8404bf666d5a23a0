"""Run in two processes, on a model under DDP, FSDP1 and FSDP2. Each writes down what it found."""

import copy
import json
import math
import warnings
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import distributed, nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

import stepsize as ss
from stepsize.search.judging import costs
from stepsize.torch.training.sharding import local

warnings.simplefilter("ignore")
costs._NEGLIGIBLE_SECONDS = math.inf  # On a busy machine, a search would plan other trials for a slower wrapper.
distributed.init_process_group("gloo")
RANK = distributed.get_rank()
random = torch.Generator().manual_seed(0)
HALVES = [[(x := torch.randn(16, 4, generator=random), x.sum(1, keepdim=True).tanh()) for _ in range(10)] for _ in "01"]
BATCHES, WHOLE = HALVES[RANK], [tuple(map(torch.cat, zip(*pair, strict=True))) for pair in zip(*HALVES, strict=True)]


def plain():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 15), nn.Tanh(), nn.Sequential(nn.Linear(15, 8), nn.Tanh()), nn.Linear(8, 1))


def under_fsdp2(model):
    mesh = distributed.init_device_mesh("cpu", (2,))
    fully_shard(model[2], mesh=mesh)
    return fully_shard(model, mesh=mesh)


WRAPPERS = {
    "ddp": nn.parallel.DistributedDataParallel,
    "fsdp1": partial(
        FullyShardedDataParallel, device_id=torch.device("cpu"), auto_wrap_policy=ModuleWrapPolicy([nn.Sequential])
    ),
    "fsdp2": under_fsdp2,
}


def loss(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def build(wrap):
    model = wrap(plain())
    return model, torch.optim.SGD(model.parameters(), 0.01, momentum=0.5)


def weights(model):
    return [local(weight).detach().tolist() for weight in model.parameters()]


def train(model, optimizer, batches, schedule="linear(0.1).over(20)", after=lambda scheduler: lambda value: None):
    scheduler, losses = ss.torch.Scheduler(optimizer, schedule), []
    check = after(scheduler)
    for t in range(scheduler.schedule.total):
        (value := loss(model, batches[t % len(batches)])).backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        check(value)
        losses.append(value.item())
    return losses


def measure(model, optimizer, batches):
    """What must come out the same however the model is spread."""
    data = model, optimizer, loss, batches
    tuned = ss.torch.tune(*data, batches[:3], steps=120, clip=0.5, accumulate=2)
    return {
        "trials": [[trial.peak, trial.score] for trial in tuned.trials[:3]],
        "peak": tuned.peak,
        "range": ss.torch.range_test(*data, steps=40).suggestion,
        "horizons": list(
            ss.torch.horizon_sweep(*data, batches[:3], lengths=[10, 20], schedule="wsd(0.1)").scores.values()
        ),
    }


def guarded(model, optimizer):
    """One batch is NaN, in the second process alone."""
    batches, guards = [BATCHES[t % 10] for t in range(100)], []
    batches[50] = (batches[50][0] * (math.nan if RANK else 1), batches[50][1])

    def check(scheduler):
        guards.append(ss.torch.Guard(model, optimizer, scheduler))
        return guards[0].check

    return train(model, optimizer, batches, "linear(0.1).over(100)", check)[-1], guards[0].rescues


def snapshot(model, optimizer, batches, folder):
    def save(scheduler):
        snapshots = ss.torch.Snapshots(model, scheduler, folder)
        return lambda _: snapshots.step()

    train(model, optimizer, batches, "restarts(0.1, period=10).over(20)", save)
    return Path(folder, "snapshot-000000020.safetensors")


def one_sided(model, optimizer):
    """At high rates the loss raises in the second process alone, which has fewer batches too."""

    def raising(model, batch):
        value = loss(model, batch)
        if RANK and optimizer.param_groups[0]["lr"] > 0.1:
            raise RuntimeError("The input holds NaN.")
        return value

    return ss.torch.tune(
        model, optimizer, raising, BATCHES[: 10 - 3 * RANK], BATCHES[:2], steps=120, start=0.1
    ).to_dict()


seen = {}
with ss.alone():
    seen["whole"] = measure(*build(copy.copy), WHOLE) | {"noise": ss.torch.noise_scale(plain(), loss, WHOLE).value}
    expected = load_file(snapshot(*build(copy.copy), WHOLE, f"whole-{RANK}"))
for name, wrap in WRAPPERS.items():
    model, optimizer = build(wrap)
    before = weights(model)
    own = seen[name] = measure(model, optimizer, BATCHES) | {"one sided": one_sided(model, optimizer)}
    if name != "ddp":
        own["noise"] = ss.torch.noise_scale(model, loss, BATCHES).value
        try:
            ss.torch.sharpness(model, loss, BATCHES)
        except ValueError as error:
            own["sharpness"] = str(error)
    own["untouched"] = before == weights(model) and train(model, optimizer, BATCHES) == train(*build(wrap), BATCHES)
    last_loss, own["rescues"] = guarded(*build(wrap))
    own["is rescued"] = last_loss < 0.1

    path = snapshot(*build(wrap), BATCHES, name)
    distributed.barrier()
    saved = load_file(path)
    own["snapshot"] = saved.keys() == expected.keys() and all(saved[k].allclose(expected[k], atol=1e-5) for k in saved)

    runs = [
        ss.torch.fit(*(pair := build(wrap)), loss, BATCHES, BATCHES[:3], steps=100, folder=f"fit-{name}") for _ in "12"
    ]
    own["fit"] = [run.score for run in runs]
    own["fit is loaded"] = loss(pair[0], BATCHES[0]).item() < 0.1
Path(f"rank-{RANK}.json").write_text(json.dumps(seen).replace("NaN", "null"))
distributed.destroy_process_group()
