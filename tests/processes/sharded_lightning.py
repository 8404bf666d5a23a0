"""Run in each process of a job: Lightning's callback under FSDP, its `ModelParallelStrategy` or DeepSpeed's ZeRO."""

import json
import math
import os
import sys
from pathlib import Path

import lightning as pl
import torch
from lightning.fabric.plugins.environments import TorchElasticEnvironment
from lightning.pytorch import strategies
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader

import stepsize as ss
from tests.adapters.support import watching_updates

ROWS = torch.randn(64, 4, generator=torch.Generator().manual_seed(0))
SCHEDULE = "cosine(0.1, warmup=3)"


class Module(pl.LightningModule):
    def __init__(self, spoilt):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
        self.spoilt, self.losses = spoilt, []

    def configure_model(self):
        if isinstance(self.trainer.strategy, strategies.ModelParallelStrategy):
            fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

    def training_step(self, x):
        loss = nn.functional.mse_loss(self.layers(x)[:, 0], x.sum(1).tanh())
        self.losses.append(loss.item())
        return loss * (math.nan if self.global_step == self.spoilt and self.global_rank == 0 else 1)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


# FSDP and DeepSpeed run on CPUs, but Lightning's own strategies for them insist on a GPU.
class FSDPOnCPUs(strategies.FSDPStrategy):
    def _setup_model(self, model):
        return FullyShardedDataParallel(model, device_id=self.root_device, use_orig_params=True)


class DeepSpeedOnCPUs(strategies.DeepSpeedStrategy):
    root_device = torch.device("cpu", 0)
    setup_environment = strategies.DDPStrategy.setup_environment

    def setup_distributed(self):
        import deepspeed

        self.set_world_ranks()
        deepspeed.init_distributed("gloo")


def train(schedule, strategy, *, steps=10, spoilt=None, guard=False):
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    callback, module = ss.lightning.Callback(schedule, guard=guard), Module(spoilt)
    processes = {"devices": int(os.environ["WORLD_SIZE"]), "plugins": [TorchElasticEnvironment()]}
    trainer = pl.Trainer(strategy=strategy(), max_steps=steps, callbacks=[callback], logger=False, **processes, **quiet)
    trainer.fit(module, DataLoader(ROWS, 4))
    if isinstance(schedule, ss.Trial):
        return sum(schedule.losses[-3:])
    has_learnt = sum(module.losses[-8:]) < sum(module.losses[:8]) / 2
    return {"rescues": [rescue.cause for rescue in callback.rescues], "has learnt": has_learnt}


def sharding_strategies(kind):
    has_gpu = torch.cuda.is_available()
    if kind == "fsdp":
        return {"FSDP1": strategies.FSDPStrategy if has_gpu else FSDPOnCPUs, "FSDP2": _model_parallel}
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile, and gloo will do.
    zero = strategies.DeepSpeedStrategy if has_gpu else DeepSpeedOnCPUs
    options = {"allgather_bucket_size": 1000, "reduce_bucket_size": 1000, "logging_batch_size_per_gpu": 4}
    return {f"ZeRO {stage}": lambda stage=stage: zero(stage=stage, **options) for stage in (1, 2, 3)}


def _model_parallel():
    return strategies.ModelParallelStrategy(data_parallel_size=int(os.environ["WORLD_SIZE"]), tensor_parallel_size=1)


seen = {}
for name, strategy in sharding_strategies(sys.argv[1]).items():
    with watching_updates() as updates:
        train(SCHEDULE, strategy)
    seen[f"Lightning, {name}"] = list(dict.fromkeys(updates.rates))
    if name.startswith("FSDP"):
        seen[f"Lightning, {name}, guarded"] = train(SCHEDULE, strategy, steps=60, spoilt=30, guard=True)
seen["search"] = ss.tune(lambda trial: train(trial, strategy), 100, budget=4, maximize=False).peak
Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(seen))
