"""Ladders: one job at several sizes, of which the largest is 8 to 20 times the next."""

from dataclasses import replace
from functools import partial

import torch
from torch import nn, optim

from benchmarks import data, models
from benchmarks.search.jobs import Job, adam, adamw, momentum, nesterov


def wide(width):
    return models.dense(196, width, width, 10)


class Slowed(nn.Linear):
    """A layer that Adam moves `share` times as fast, since its weights are stored that much larger."""

    def __init__(self, inputs, outputs, share):
        super().__init__(inputs, outputs)
        self.share, self.weight.data = share, self.weight.data / share

    def forward(self, x):
        return nn.functional.linear(x, self.share * self.weight, self.bias)


def maximal_update(width):
    """muP for Adam: the rate of all layers but the first falls as 1 / width, and the output starts at zero."""
    hidden, out = Slowed(width, width, 32 / width), Slowed(width, 10, 32 / width)
    nn.init.zeros_(out.weight)
    return nn.Sequential(nn.Flatten(), nn.Linear(196, width), nn.ReLU(), hidden, nn.ReLU(), out)


def deep(depth):
    blocks = (models.Residual(nn.Linear(32, 96), nn.ReLU(), nn.Linear(96, 32)) for _ in range(depth))
    return nn.Sequential(nn.Flatten(), nn.Linear(49, 32), *blocks, nn.Linear(32, 10))


def convolutions(width):
    layers = nn.Conv2d(1, width, 4, stride=2), nn.ReLU(), nn.Conv2d(width, 2 * width, 3), nn.ReLU()
    return nn.Sequential(*layers, models.dense(2 * width * 16, 4 * width, 10))


def transformer(width, depth=1, norm_first=True):
    return models.text_transformer(norm_first, depth, width)


def gpt(width, depth):
    model = transformer(width, depth)
    model.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, models.ALPHABET, bias=False))
    model.out[1].weight = model.embed.weight
    return models.shrunk(model, 0.02)


class Recurrent(models.RowRNN):
    def __init__(self, width):
        super().__init__()
        self.recur, self.out = nn.GRU(14, width, batch_first=True), nn.Linear(width, 10)


def _ladder(job, *sizes):
    """The job at each size, by its count of parameters."""
    jobs = [replace(job, model=partial(job.model, *size if isinstance(size, tuple) else [size])) for size in sizes]
    with torch.random.fork_rng():
        return {sum(weight.numel() for weight in each.model().parameters()): each for each in jobs}


_tiny, _gpt_adamw = partial(data.clothes, 7), partial(adamw, betas=(0.9, 0.95), weight_decay=0.1)
LADDERS = {
    "dense-width-adam": _ladder(Job(data.clothes, wide, adam, 1200, 64), 16, 40, 96, 512),
    "dense-width-sgd": _ladder(Job(data.clothes, wide, momentum, 1500, 32), 12, 32, 64, 400),
    "dense-width-mup": _ladder(Job(data.clothes, maximal_update, adam, 1200, 64), 16, 40, 96, 448),
    "dense-overfit-adamw": _ladder(Job(partial(data.clothes, count=3_000), wide, adamw, 1200, 64), 16, 40, 80, 384),
    "dense-depth-sgd": _ladder(Job(_tiny, deep, momentum, 1000, 32), 1, 2, 20),
    "dense-depth-adam": _ladder(Job(_tiny, deep, adam, 1000, 32), 1, 2, 20),
    "conv-width-adam": _ladder(Job(data.clothes, convolutions, adam, 800, 32), 3, 6, 11, 40),
    "resnet-width-sgd": _ladder(Job(data.clothes, models.residual_convolutions, nesterov, 600, 32), 2, 4, 8, 40),
    "transformer-width-adam": _ladder(Job(data.text, transformer, adam, 600, 12), 8, 16, 32, 160),
    "transformer-width-sgd": _ladder(Job(data.text, transformer, momentum, 600, 12), 8, 14, 24, 128),
    "gpt-both-adamw": _ladder(Job(data.text, gpt, _gpt_adamw, 500, 12, clip=1.0), (12, 1), (20, 1), (32, 1), (72, 4)),
    "gru-width-rmsprop": _ladder(Job(data.clothes, Recurrent, optim.RMSprop, 600, 32), 6, 14, 28, 128),
}
