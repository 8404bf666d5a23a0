"""A small real job, and a record of all that a measurement must leave alone."""

import copy
import random
from functools import cache

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


@cache
def data():
    x, y = load_digits(return_X_y=True)
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))
    x, y = torch.tensor(x / 16).float()[order], torch.tensor(y)[order]
    return TensorDataset(x[:1280], y[:1280]), [(x[1280:], y[1280:])]


def build(seed=0, *middle):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(64, 32), *middle, nn.ReLU(), nn.Linear(32, 10))
    return model, torch.optim.Adam(model.parameters())


def loader(**options):
    return DataLoader(data()[0], 64, shuffle=True, **options)


def loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


def train(model, optimizer, batches, rate, steps):
    """A plain loop, written without stepsize. It returns the validation loss."""
    stream = (batch for _ in range(steps) for batch in batches)
    for t in range(steps):
        optimizer.param_groups[0]["lr"] = rate(t)
        optimizer.zero_grad()
        loss(model, next(stream)).backward()
        optimizer.step()
    with torch.no_grad():
        return loss(copy.deepcopy(model).eval(), data()[1][0]).item()


def state(model, optimizer):
    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        return (id(value), value.tolist()) if isinstance(value, torch.Tensor) else copy.deepcopy(value)

    return (
        plain(dict(model.named_parameters()) | dict(model.named_buffers())),
        [plain(parameter.grad) for parameter in model.parameters()],
        plain(optimizer.state_dict()),
        [module.training for module in model.modules()],
        sorted(vars(optimizer)),
        (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
    )
