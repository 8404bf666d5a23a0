"""Run in two processes. Each process writes down what its optimizers did, for test_distributed.py to judge."""

import json
import math
import os
import runpy
import sys
from pathlib import Path

import safetensors.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from accelerate import Accelerator
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import stepsize as ss
from stepsize.trials.trial import TrialNotObeyedError, TrialStopped
from tests.adapters import test_accelerate, test_lightning, test_transformers
from tests.adapters.support import ROOT, experiment, watching_updates


def take_updates(model, optimizer, scheduler, count):
    for _ in range(count):
        with model.no_sync():
            model(torch.rand(2)).sum().backward()
        model(torch.rand(2)).sum().backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def ddp():
    model = DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer = torch.optim.SGD(model.parameters())
    take_updates(model, optimizer, ss.torch.Scheduler(optimizer, "linear(0.1).over(10)"), 10)


def zero_redundancy():
    def build():
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.1)
        return model, optimizer, ss.torch.Scheduler(optimizer, "one_cycle().over(10)")

    model, optimizer, scheduler = build()
    take_updates(model, optimizer, scheduler, 4)
    optimizer.consolidate_state_dict()
    saved = [optimizer.state_dict() if dist.get_rank() == 0 else None, scheduler.state_dict()]
    dist.broadcast_object_list(saved)
    model, optimizer, scheduler = build()
    scheduler.load_state_dict(saved[1])
    optimizer.load_state_dict(saved[0])
    take_updates(model, optimizer, scheduler, 6)


def distributed_checkpoint():
    def build():
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.1)
        return model, optimizer, ss.torch.Scheduler(optimizer, "cosine(warmup=5).over(20)")

    def state_of(model, optimizer, scheduler):
        weights, moments = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": moments, "scheduler": scheduler}

    take_updates(*(first := build()), 10)
    dcp.save(state_of(*first), checkpoint_id="sharded")
    model, optimizer, scheduler = build()
    dcp.load(state := state_of(model, optimizer, scheduler), checkpoint_id="sharded")
    set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    take_updates(model, optimizer, scheduler, 10)


def with_lightning(schedule):
    arguments = {"strategy": "ddp", "devices": 2, "max_epochs": 2, "accumulate_grad_batches": 2}
    trainer = test_lightning.trainer_for(
        schedule, enable_checkpointing=True, use_distributed_sampler=False, **arguments
    )
    shard = DataLoader(range(dist.get_rank(), 18, 2))
    trainer.fit(test_lightning.Module(), shard)


def with_accelerate(schedule):
    test_accelerate.Job(range(18), gradient_accumulation_steps=2).schedule(schedule, epochs=2).train()


def saved_by_one_process():
    """The first process alone saves, just after a gradient of NaN, and before the guard can know of it."""
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(2, 1)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    scheduler = ss.accelerate.Scheduler(accelerator, optimizer, "linear(0.1).over(10)", guard=True)
    for t in range(10):
        loss = model(torch.ones(2)).square().sum()
        accelerator.backward(loss * (math.nan if t == 5 else 1))
        optimizer.step()
        scheduler.step(loss)
        optimizer.zero_grad()
        if t == 5 and accelerator.is_main_process:
            accelerator.save_state("alone")
    saved = safetensors.torch.load_file("alone/model.safetensors")
    return [len(scheduler.rescues), *(bool(each.isfinite().all()) for each in (*saved.values(), *model.parameters()))]


def with_transformers(schedule):
    best = {"load_best_model_at_end": True, "eval_strategy": "epoch", "save_strategy": "epoch"}
    args = test_transformers.arguments(num_train_epochs=2, gradient_accumulation_steps=2, **best)
    data = {"train_dataset": test_transformers.rows(18), "eval_dataset": test_transformers.rows(2)}
    trainer = test_transformers.InOrder(test_transformers.Model(), args, **data)
    ss.transformers.attach(trainer, schedule)
    trainer.train()


def observe(job, *arguments):
    with watching_updates() as updates:
        try:
            error = job(*arguments)
        except (TrialStopped, TrialNotObeyedError) as raised:
            error = repr(raised)
    momenta = [first.get("betas", [None])[0] for first, *_ in updates.groups]
    return {"rates": updates.rates, "momenta": momenta, "error": error}


def main(folder):
    os.chdir(folder)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    seen = {job.__name__: observe(job) for job in (ddp, zero_redundancy, distributed_checkpoint)}
    for job in (with_lightning, with_accelerate, with_transformers):
        name = job.__name__.removeprefix("with_")
        seen[name] = observe(job, "cosine(0.1, warmup=16 samples)")
        seen[f"{name} linear"] = observe(job, "linear(0.1)")
        trials = {
            "trial": experiment("linear(0.1).over(7)", f"{name}-{rank}"),
            "hopeless": experiment("linear(0.1).over(7)", f"{name}-hopeless-{rank}", stop_after=3),
            "unequal": experiment(ss.linear(0.1 + rank).over(7), f"{name}-unequal-{rank}"),
        }
        for kind, trial in trials.items():
            seen[f"{name} {kind}"] = observe(job, trial) | {"losses": trial.losses}
    seen["saved by one process"] = saved_by_one_process()
    seen["search"] = ss.tune(runpy.run_path(str(ROOT / "examples/with_accelerate.py"))["train"], steps=50).peak
    Path(f"rank-{rank}.json").write_text(json.dumps(seen))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1])
