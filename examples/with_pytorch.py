"""Tune a PyTorch loop of your own, then train in full with the result."""

import itertools
import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import stepsize as ss

pixels, labels = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
loader = DataLoader(TensorDataset(x[:1400], y[:1400]), batch_size=32, shuffle=True)


def train(trial: ss.Trial) -> float:
    torch.manual_seed(trial.seed)
    model = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = ss.torch.Scheduler(optimizer, trial)
    batches = itertools.chain.from_iterable(itertools.repeat(loader))
    for inputs, targets in itertools.islice(batches, trial.steps):
        loss = cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        trial.report(loss)
    return cross_entropy(model(x[1400:]), y[1400:]).item()


if __name__ == "__main__":
    result = ss.tune(train, steps=int(sys.argv[1]) if sys.argv[1:] else 300)
    print(result)
    print(f"Validation loss: {train(ss.Trial(result.schedule)):.3f}")
