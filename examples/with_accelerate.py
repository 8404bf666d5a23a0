"""Tune a loop written with Accelerate, then train in full with the result."""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import stepsize as ss

pixels, labels = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)


def train(trial: ss.Trial) -> float:
    set_seed(trial.seed)
    accelerator = Accelerator(gradient_accumulation_steps=2)
    model = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))
    loader = DataLoader(TensorDataset(x[:1400], y[:1400]), batch_size=16, shuffle=True)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.AdamW(model.parameters()), loader)
    scheduler = ss.accelerate.Scheduler(accelerator, optimizer, trial, loader)
    for inputs, targets in scheduler.batches():
        with accelerator.accumulate(model):
            loss = cross_entropy(model(inputs), targets)
            accelerator.backward(loss)
            optimizer.step()
            scheduler.step(loss)
            optimizer.zero_grad()
    with torch.no_grad():
        return cross_entropy(model(x[1400:].to(accelerator.device)).cpu(), y[1400:]).item()


if __name__ == "__main__":
    result = ss.tune(train, steps=int(sys.argv[1]) if sys.argv[1:] else 300)
    print(result)
    print(f"Validation loss: {train(ss.Trial(result.schedule)):.3f}")
