"""Run in two processes: the adapters of Trainer and Accelerate, under DeepSpeed's ZeRO or under FSDP."""

import json
import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DeepSpeedPlugin, DistributedType, FullyShardedDataParallelPlugin
from accelerate.state import AcceleratorState, PartialState
from torch import nn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments

import stepsize as ss
from tests.adapters.support import watching_updates

ROWS = [
    {"x": (x := torch.randn(4, generator=torch.Generator().manual_seed(n))), "labels": x.sum().tanh()}
    for n in range(40)
]
SCHEDULE = "cosine(0.1, warmup=3).over(10)"


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, x, labels):
        return {"loss": nn.functional.mse_loss(self.layers(x)[:, 0], labels)}


def config(stage, **more):
    sizes = dict.fromkeys(("reduce_bucket_size", "allgather_bucket_size"), 1000)
    batches = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
    return {"zero_optimization": {"stage": stage, **sizes}, **batches, **more}


def with_trainer(schedule, resume=None, **sharding):
    AcceleratorState._reset_state()
    arguments = TrainingArguments(
        "out", per_device_train_batch_size=2, gradient_accumulation_steps=2, max_steps=10, save_steps=6,
        disable_tqdm=True, report_to="none", use_cpu=not torch.cuda.is_available(), optim="adamw_torch", **sharding,
    )  # fmt: skip
    trainer = Trainer(Model(), arguments, train_dataset=ROWS)
    ss.transformers.attach(trainer, schedule)
    trainer.train(resume)
    return sum(schedule.losses[-3:]) if isinstance(schedule, ss.Trial) else None


def with_accelerate(schedule, **plugin):
    AcceleratorState._reset_state()
    accelerator, model = Accelerator(gradient_accumulation_steps=2, **plugin), Model()
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(ROWS, 2))
    scheduler = ss.accelerate.Scheduler(accelerator, optimizer, schedule, loader)
    for batch in scheduler.batches():
        with accelerator.accumulate(model):
            accelerator.backward(loss := model(**batch)["loss"])
            optimizer.step()
            scheduler.step(loss)
            optimizer.zero_grad()
    return sum(schedule.losses[-3:]) if isinstance(schedule, ss.Trial) else None


def rates(job, *arguments, **options):
    """ZeRO steps its optimizer once for each group."""
    with watching_updates() as updates:
        job(*arguments, **options)
    return list(dict.fromkeys(updates.rates))


def under_deepspeed():
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # It takes minutes to compile, and gloo will do.
    block = {"optimizer": {"type": "AdamW", "params": {"lr": "auto", "torch_adam": True}}}
    for stage in (1, 2, 3):
        yield f"Trainer, ZeRO {stage}", rates(with_trainer, SCHEDULE, deepspeed=config(stage))
        yield (
            f"Trainer, ZeRO {stage}, resumed",
            rates(with_trainer, SCHEDULE, "out/checkpoint-6", deepspeed=config(stage)),
        )
        yield (
            f"Accelerate, ZeRO {stage}",
            rates(with_accelerate, SCHEDULE, deepspeed_plugin=DeepSpeedPlugin(config(stage))),
        )
    yield "Trainer, an optimizer block", rates(with_trainer, SCHEDULE, deepspeed=config(2, **block))
    yield (
        "Trainer, an optimizer block, resumed",
        rates(with_trainer, SCHEDULE, "out/checkpoint-6", deepspeed=config(2, **block)),
    )
    yield "search", ss.tune(lambda trial: with_trainer(trial, deepspeed=config(3)), 60, maximize=False).peak


def allow_fsdp_on_cpus():
    """FSDP itself runs on CPUs, but Accelerate ignores its plugin there."""
    start = AcceleratorState.__init__
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # FSDP1 takes its usual "cpu:0" for another device.

    def start_sharded(self, *arguments, fsdp_plugin=None, **options):
        start(self, *arguments, fsdp_plugin=fsdp_plugin, **options)
        if fsdp_plugin:
            self.fsdp_plugin = fsdp_plugin
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = start_sharded


def under_fsdp():
    if not torch.cuda.is_available():
        allow_fsdp_on_cpus()
    for version in (1, 2):
        sharding = {"fsdp": True, "fsdp_config": {"version": version, "sync_module_states": False}}
        sharding["save_strategy"] = "no"  # On CPUs, FSDP1 crashes as it gathers a checkpoint.
        yield f"Trainer, FSDP{version}", rates(with_trainer, SCHEDULE, **sharding)
        plugin = FullyShardedDataParallelPlugin(fsdp_version=version)
        yield f"Accelerate, FSDP{version}", rates(with_accelerate, SCHEDULE, fsdp_plugin=plugin)
    yield "search", ss.tune(lambda trial: with_trainer(trial, **sharding), 60, maximize=False).peak


seen = dict(under_deepspeed() if sys.argv[1] == "deepspeed" else under_fsdp())
Path(f"rank-{os.environ['RANK']}.json").write_text(json.dumps(seen))
