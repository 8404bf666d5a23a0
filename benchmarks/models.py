"""Small networks of the kinds that people train."""

import copy
from itertools import pairwise

import torch
from torch import nn

from benchmarks import data

ALPHABET = 128


def dense(*widths, activation=nn.ReLU, norm=None, bias=True):
    network = nn.Sequential(nn.Flatten())
    for inputs, outputs in pairwise(widths[:-1]):
        network.append(nn.Linear(inputs, outputs, bias=bias))
        if norm:
            network.append(norm(outputs))
        network.append(activation())
    return network.append(nn.Linear(*widths[-2:], bias=bias))


def plain_convolutions():
    return nn.Sequential(
        nn.Conv2d(1, 12, 4, stride=2),
        nn.ReLU(),
        nn.Conv2d(12, 24, 3),
        nn.ReLU(),
        dense(24 * 4 * 4, 48, 10),
    )


class Residual(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


def residual_convolutions(width=12):
    def unit():
        return nn.BatchNorm2d(width), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1, bias=False)

    stem = nn.Conv2d(1, width, 4, stride=2)
    return nn.Sequential(stem, Residual(*unit(), *unit()), nn.BatchNorm2d(width), dense(width * 36, 10))


class Attention(nn.Module):
    """A transformer over `length` positions of `embed`'s output."""

    def __init__(self, embed, length, outputs, *, width, causal, norm_first=True, depth=2):
        super().__init__()
        self.embed, self.causal = embed, causal
        self.positions = nn.Parameter(0.02 * torch.randn(length, width))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 2, 2 * width, 0.0, batch_first=True, norm_first=norm_first)
            for _ in range(depth)
        )
        self.out = nn.Linear(width, outputs)

    def forward(self, x):
        hidden = self.embed(x) + self.positions
        length = hidden.shape[1]
        mask = torch.ones(length, length, dtype=torch.bool).triu(1) if self.causal else None
        for layer in self.layers:
            hidden = layer(hidden, mask, is_causal=self.causal)
        return self.out(hidden).mT if self.causal else self.out(hidden.mean(1))


def text_transformer(norm_first=True, depth=2, width=32):
    embed = nn.Embedding(ALPHABET, width)
    return Attention(embed, 20, ALPHABET, width=width, causal=True, norm_first=norm_first, depth=depth)


def small_gpt():
    """As GPT-2 is built: small initial weights, a last layer norm, and one matrix for input and output."""
    model = text_transformer(depth=1)
    model.out = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, ALPHABET, bias=False))
    model.out[1].weight = model.embed.weight
    return shrunk(model, 0.02)


def shrunk(model, spread):
    """Draw all matrices anew, with this spread."""
    for parameter in model.parameters():
        if parameter.dim() > 1:
            nn.init.normal_(parameter, std=spread)
    return model


def row_transformer():
    embed = nn.Sequential(nn.Flatten(1), nn.Unflatten(1, (7, 28)), nn.Linear(28, 32))
    return Attention(embed, 7, 10, width=32, causal=False)


class TextGRU(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(ALPHABET, 16)
        self.recur = nn.GRU(16, 48, batch_first=True)
        self.out = nn.Linear(48, ALPHABET)

    def forward(self, x):
        hidden, _ = self.recur(self.embed(x))
        return self.out(hidden).mT


class RowRNN(nn.Module):
    def __init__(self, cell=nn.RNN):
        super().__init__()
        self.recur = cell(14, 64, batch_first=True)
        self.out = nn.Linear(64, 10)

    def forward(self, x):
        hidden, _ = self.recur(x[:, 0])
        return self.out(hidden[:, -1])


class EncoderTop(nn.Module):
    """The pretrained encoder's last layer under a new classifier."""

    def __init__(self):
        super().__init__()
        self.layer = copy.deepcopy(data.encoder().encoder.layer[-1]).train()
        self.out = nn.Linear(384, 6)

    def forward(self, x):
        return self.out(self.layer(x).mean(1))
