"""Tune a Lightning script, then train in full with the result."""

import sys

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import stepsize as ss

pixels, labels = load_digits(return_X_y=True)
x, y = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(labels)
train_loader = DataLoader(TensorDataset(x[:1400], y[:1400]), batch_size=32, shuffle=True)
valid_loader = DataLoader(TensorDataset(x[1400:], y[1400:]), batch_size=400)


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 10))

    def training_step(self, batch, index):
        return cross_entropy(self.layers(batch[0]), batch[1])

    def validation_step(self, batch, index):
        self.log("val_loss", cross_entropy(self.layers(batch[0]), batch[1]), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def train(trial: ss.Trial) -> float:
    L.seed_everything(trial.seed, verbose=False)
    trainer = L.Trainer(callbacks=[ss.lightning.Callback(trial)], enable_progress_bar=False, enable_model_summary=False)
    trainer.fit(Classifier(), train_loader, valid_loader)
    return trainer.callback_metrics["val_loss"].item()


if __name__ == "__main__":
    result = ss.tune(train, steps=int(sys.argv[1]) if sys.argv[1:] else 300)
    print(result)
    print(f"Validation loss: {train(ss.Trial(result.schedule)):.3f}")
