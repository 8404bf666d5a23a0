"""The training jobs on which choices of learning rate are judged.

The search was designed on `DESIGN` and the yardstick's jobs. `HELD_OUT` only judges it.
"""

import copy
import importlib.util
import math
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

import torch
from torch import nn, optim
from torch.nn import functional as F

from benchmarks import data, models


@dataclass(frozen=True)
class Job:
    data: Callable
    model: Callable
    optimizer: Callable
    steps: int
    batch: int
    criterion: Callable = F.cross_entropy

    def batches(self, seed):
        x, y = self.data()[0]
        generator = torch.Generator().manual_seed(seed)
        whole = len(x) // self.batch * self.batch
        while True:
            order = torch.randperm(len(x), generator=generator)[:whole]
            yield from ((x[rows], y[rows]) for rows in order.view(-1, self.batch))

    @torch.no_grad()
    def validate(self, model):
        x, y = self.data()[1]
        return self.criterion(model.eval()(x), y).item()


def build(job, seed):
    job.data()  # Loading may draw random numbers, and only the first call loads.
    torch.manual_seed(seed)
    model = job.model()
    return model, job.optimizer(model.parameters(), lr=1.0)


def fit(job, rate, seed, steps, report=None):
    """Train for `steps` updates at `rate(t)`. Return the model, or None if it diverged."""
    model, optimizer = build(job, seed)
    for t, (x, y) in zip(range(steps), job.batches(seed), strict=False):
        optimizer.param_groups[0]["lr"] = rate(t)
        optimizer.zero_grad()
        loss = job.criterion(model(x), y)
        loss.backward()
        optimizer.step()
        if report:
            report(loss.item())
        if not loss.isfinite():
            return None
    return model


def validation_loss(job, rate, seed, steps, report=None):
    model = fit(job, rate, seed, steps, report)
    loss = math.inf if model is None else job.validate(model)
    return loss if math.isfinite(loss) else math.inf


@cache
def _pretrained_dense():
    source = Job(partial(data.clothes, count=8_000), partial(models.dense, 196, 128, 64, 10), optim.Adam, 600, 64)
    with torch.random.fork_rng():
        return fit(source, lambda t: 3e-3, seed=0, steps=source.steps)


def _fine_tuned_dense():
    return copy.deepcopy(_pretrained_dense())


momentum = partial(optim.SGD, momentum=0.9)
nesterov = partial(optim.SGD, momentum=0.9, nesterov=True, weight_decay=5e-4)
clothes, dense = data.clothes, models.dense

DESIGN = {
    "tanh-rmsprop": Job(clothes, partial(dense, 196, 64, 64, 10, activation=nn.Tanh), optim.RMSprop, 2000, 64),
    "dense-muon": Job(clothes, partial(dense, 196, 48, 48, 10, bias=False), optim.Muon, 800, 64),
    "unscaled-sgd": Job(data.lower_halves, partial(dense, 98, 64, 98), momentum, 2000, 32, F.mse_loss),
    "overfit-adam": Job(partial(clothes, count=1_000), partial(dense, 196, 160, 10), optim.Adam, 1600, 50),
    "overfit-sgd": Job(partial(clothes, first=5_000, count=600), partial(dense, 196, 96, 96, 10), momentum, 1200, 30),
    "late-overfit-adamw": Job(partial(clothes, count=5_000), partial(dense, 196, 96, 10), optim.AdamW, 3000, 64),
    "finetune-adam": Job(partial(clothes, first=30_000, count=1_500), _fine_tuned_dense, optim.Adam, 600, 32),
    "gru-adam": Job(data.text, models.TextGRU, optim.Adam, 600, 16),
    "postnorm-adam": Job(data.text, partial(models.text_transformer, False, 3), optim.Adam, 500, 16),
    "finetune-sgd": Job(partial(clothes, first=20_000, count=6_000), _fine_tuned_dense, optim.SGD, 1500, 32),
    "long-adamw": Job(partial(clothes, 7), partial(dense, 49, 48, 10), partial(optim.AdamW, fused=True), 16_000, 32),
    "conv-sgd": Job(clothes, models.plain_convolutions, optim.SGD, 1500, 32),
    "resnet-nesterov": Job(clothes, models.residual_convolutions, nesterov, 1000, 32),
    "rnn-rmsprop": Job(clothes, models.RowRNN, optim.RMSprop, 1200, 32),
    "vit-adamw": Job(clothes, models.row_transformer, partial(optim.AdamW, weight_decay=0.05), 600, 32),
    "digits-overfit-adamw": Job(partial(data.digits, 150), partial(dense, 64, 128, 128, 10), optim.AdamW, 1000, 30),
    "diabetes-adam": Job(data.diabetes, partial(dense, 10, 32, 32, 1), optim.Adam, 1500, 32, F.mse_loss),
}
HELD_OUT = {
    "deep-sgd": Job(clothes, partial(dense, 196, 64, 64, 64, 64, 10, activation=nn.SiLU), optim.SGD, 2000, 32),
    "batchnorm-rmsprop": Job(clothes, partial(dense, 196, 96, 48, 10, norm=nn.BatchNorm1d), optim.RMSprop, 1500, 64),
    "lstm-adamw": Job(clothes, partial(models.RowRNN, nn.LSTM), optim.AdamW, 900, 32),
    "transformer-sgd": Job(data.text, partial(models.text_transformer, depth=1), momentum, 1000, 16),
    "unscaled-muon": Job(data.lower_halves, partial(dense, 98, 64, 98, bias=False), optim.Muon, 900, 64, F.mse_loss),
    "conv-overfit-adam": Job(
        partial(clothes, first=40_000, count=800), models.plain_convolutions, optim.Adam, 1200, 32
    ),
    "minilm-adamw": Job(data.topics, models.EncoderTop, partial(optim.AdamW, fused=True), 300, 8),
    "long-layernorm-sgd": Job(partial(clothes, 7), partial(dense, 49, 48, 10, norm=nn.LayerNorm), momentum, 16_000, 16),
}


def yardstick(folder):
    """The jobs of a `tasks.py` in `folder`, whose `TASKS` have the attributes of a `Job`."""
    spec = importlib.util.spec_from_file_location("yardstick_tasks", Path(folder) / "tasks.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.TASKS
