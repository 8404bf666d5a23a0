"""Under torchrun: the second process has fewer batches, and its loss alone is NaN at high rates."""

import json
import math
from pathlib import Path

import torch
from torch import distributed, nn

import stepsize as ss

distributed.init_process_group("gloo")
rank = distributed.get_rank()
torch.manual_seed(rank)
batches = [(x := torch.randn(16, 4), x.sum(1, keepdim=True).tanh()) for _ in range(10 - 3 * rank)]
model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(4, 16), nn.BatchNorm1d(16), nn.Linear(16, 1)))
optimizer = torch.optim.SGD(model.parameters(), 0.01)
before = {name: value.clone() for name, value in model.state_dict().items()}


def loss(model, batch):
    broken = rank == 1 and optimizer.param_groups[0]["lr"] > 0.1
    return nn.functional.mse_loss(model(batch[0]), batch[1]) * (math.nan if broken else 1)


def raising_loss(model, batch):
    if (value := loss(model, batch)).isnan():
        raise RuntimeError("all elements of input should be between 0 and 1")
    return value


tuned = ss.torch.tune(
    model, optimizer, loss, batches, batches[: 3 - rank], epochs=20, accumulate=2, journal="j.jsonl", progress=True
)
results = {
    "tune": tuned.to_dict(),
    "range": ss.torch.range_test(model, optimizer, loss, batches).to_dict(),
    "raising": ss.torch.range_test(model, optimizer, raising_loss, batches).divergence,
    "untouched": all(value.equal(before[name]) for name, value in model.state_dict().items()),
}
Path(f"rank{rank}.json").write_text(json.dumps(results).replace("NaN", "null"))
distributed.destroy_process_group()
