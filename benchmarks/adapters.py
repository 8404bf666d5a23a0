"""CPU time of an update under each adapter, beside the framework's own scheduler.

Both sides follow a warm-up and a cosine, on a model of one weight, so that scheduling is as large
a share of an update as it can be. Runs alternate, and the fastest stretch of updates counts.

    python -m benchmarks.adapters [lightning transformers accelerate optax keras]
    KERAS_BACKEND=torch python -m benchmarks.adapters keras
"""

import itertools
import logging
import os
import sys
import tempfile
import time
import warnings

import numpy as np

import stepsize as ss

PEAK, WARMUP, UPDATES, STRETCH, ROUNDS = 1e-3, 100, 1000, 50, 15
SCHEDULE = ss.cosine(PEAK, warmup=WARMUP)


class Clock:
    """Ticks once an update."""

    def __init__(self):
        self.ticks = []

    def tick(self, *_, **__):
        self.ticks.append(time.process_time())

    def fastest(self):
        return np.diff(self.ticks[WARMUP::STRETCH]).min() / STRETCH


def lambda_lr(optimizer):
    from transformers import get_cosine_schedule_with_warmup

    return get_cosine_schedule_with_warmup(optimizer, WARMUP, UPDATES)


def lightning(ours, clock):
    import lightning.pytorch as pl
    import torch

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, index):
            clock.tick()
            return self.weight * batch

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), PEAK)
            return optimizer if ours else ([optimizer], [{"scheduler": lambda_lr(optimizer), "interval": "step"}])

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    callbacks = [ss.lightning.Callback(SCHEDULE)] if ours else []
    pl.Trainer(accelerator="cpu", max_epochs=1, callbacks=callbacks, barebones=True).fit(Module(), range(UPDATES))


def transformers(ours, clock):
    import torch
    from transformers import PrinterCallback, Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, labels):
            clock.tick()
            return {"loss": self.weight.sum() * labels.sum()}

    own = {} if ours else {"learning_rate": PEAK, "lr_scheduler_type": "cosine", "warmup_steps": WARMUP}
    quiet = {"use_cpu": True, "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(folder, per_device_train_batch_size=1, num_train_epochs=1, **own, **quiet)
        trainer = Trainer(Model(1, 1, bias=False), args, train_dataset=[{"labels": 1.0}] * UPDATES)
        trainer.remove_callback(PrinterCallback)
        if ours:
            ss.transformers.attach(trainer, SCHEDULE)
        trainer.train()


def accelerate(ours, clock):
    import torch
    from accelerate import Accelerator

    accelerator, weight = Accelerator(cpu=True), torch.nn.Parameter(torch.zeros(()))
    optimizer = accelerator.prepare(torch.optim.SGD([weight], PEAK))
    if ours:
        scheduler = ss.accelerate.Scheduler(accelerator, optimizer, SCHEDULE.over(UPDATES))
    else:
        scheduler = accelerator.prepare(lambda_lr(optimizer))
    for _ in range(UPDATES):
        clock.tick()
        accelerator.backward(weight * 2)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()


def optax(ours, clock):
    import jax
    import optax

    own = optax.warmup_cosine_decay_schedule(0, PEAK, WARMUP, UPDATES)
    optimizer = optax.sgd(ss.optax.schedule(SCHEDULE, UPDATES) if ours else own)
    update, gradient = jax.jit(optimizer.update), jax.numpy.ones(())
    state = optimizer.init(gradient)
    for _ in range(UPDATES):
        clock.tick()
        _, state = jax.block_until_ready(update(gradient, state))


def keras(ours, clock):
    import keras

    own = keras.optimizers.schedules.CosineDecay(0.0, UPDATES - WARMUP, warmup_target=PEAK, warmup_steps=WARMUP)
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
    model.compile(keras.optimizers.SGD(PEAK if ours else own), "mse")
    ones, ticker = np.ones((UPDATES, 1), "float32"), keras.callbacks.LambdaCallback(on_train_batch_end=clock.tick)
    arguments = {"x": ones, "y": ones, "batch_size": 1, "verbose": 0, "callbacks": [ticker]}
    ss.keras.fit(model, SCHEDULE, **arguments) if ours else model.fit(**arguments)


JOBS = {job.__name__: job for job in (lightning, transformers, accelerate, optax, keras)}


def compare(job):
    """Return the seconds of an update with the framework's own scheduler, and with the adapter."""
    best = [np.inf, np.inf]
    for _, ours in itertools.product(range(ROUNDS), (False, True)):
        job(ours, clock := Clock())
        best[ours] = min(best[ours], clock.fastest())
    return best


def main(names):
    os.environ.setdefault("KERAS_BACKEND", "jax")
    warnings.simplefilter("ignore")
    print(f"{'µs an update':<14}{'its own':>9}{'stepsize':>10}{'ratio':>7}")
    for name in names or JOBS:
        own, ours = compare(JOBS[name])
        print(f"{name:<14}{own * 1e6:>9.1f}{ours * 1e6:>10.1f}{ours / own:>7.2f}")


if __name__ == "__main__":
    main(sys.argv[1:])
