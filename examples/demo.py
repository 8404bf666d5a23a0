"""Tune and train a small network on scikit-learn's digits in one call, and compare it with Adam's default rate."""

import copy

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset, random_split

import stepsize as ss

EPOCHS = 20

torch.manual_seed(0)
torch.set_num_threads(1)
pixels, labels = load_digits(return_X_y=True)
digits = TensorDataset(torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels))
train_set, valid_set = random_split(digits, [0.75, 0.25])
train_batches = DataLoader(train_set, batch_size=32, shuffle=True)
valid_batches = DataLoader(valid_set, batch_size=len(valid_set))
model = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Dropout(0.1), nn.Linear(48, 10))
untuned = copy.deepcopy(model)


def loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


run = ss.torch.fit(model, torch.optim.AdamW(model.parameters()), loss, train_batches, valid_batches, epochs=EPOCHS)
print(run, end="\n\n")

optimizer = torch.optim.AdamW(untuned.parameters())
for _ in range(EPOCHS):
    for batch in train_batches:
        loss(untuned, batch).backward()
        optimizer.step()
        optimizer.zero_grad()

[(x, y)] = valid_batches
for name, network in ((f"Tuned, peak {run.search.peak:g}:", model), ("Default, 0.001:", untuned.eval())):
    accuracy = (network(x).argmax(1) == y).float().mean()
    print(f"{name:<22} validation loss {loss(network, (x, y)):.3f}, accuracy {accuracy:.1%}")
