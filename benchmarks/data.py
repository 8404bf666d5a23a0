"""Real data for the benchmarks: `apt-get install dataset-fashion-mnist fortunes`, and scikit-learn.

Each loader returns `((train_x, train_y), (valid_x, valid_y))`.
"""

import gzip
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch.nn import functional as F

FASHION_MNIST = Path("/usr/share/datasets/fashion-mnist")
FORTUNES = Path("/usr/share/games/fortunes")
ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def _idx(name, header_bytes):
    with gzip.open(FASHION_MNIST / name) as file:
        return torch.tensor(np.frombuffer(file.read()[header_bytes:], np.uint8))


def _hold_out(x, y, count):
    order = torch.randperm(len(x), generator=torch.Generator().manual_seed(7))
    kept, held = order[count:], order[:count]
    return (x[kept], y[kept]), (x[held], y[held])


@cache
def raw_clothes(side=14):
    """Fashion-MNIST at `side` x `side` pixels, with values from 0 to 255."""
    parts = []
    for part, count in (("train", 60_000), ("t10k", 3_000)):
        pixels = _idx(f"{part}-images-idx3-ubyte.gz", 16).reshape(-1, 1, 28, 28)[:count].float()
        labels = _idx(f"{part}-labels-idx1-ubyte.gz", 8)[:count].long()
        parts.append((F.adaptive_avg_pool2d(pixels, side), labels))
    return tuple(parts)


@cache
def clothes(side=14, first=0, count=60_000):
    """Standardised Fashion-MNIST, training on `count` images from image `first` on."""
    (x, y), (valid_x, valid_y) = raw_clothes(side)
    mean, spread = x.mean(), x.std()
    rows = slice(first, first + count)
    return ((x[rows] - mean) / spread, y[rows]), ((valid_x - mean) / spread, valid_y)


@cache
def lower_halves():
    """Predict the lower half of an image from the upper half, in raw pixel values."""
    return tuple((x[:, 0, :7].flatten(1), x[:, 0, 7:].flatten(1)) for x, _ in raw_clothes())


@cache
def text(context=20, files=("wisdom", "work", "politics", "definitions")):
    """Next-character prediction on some fortune files."""
    raw = np.frombuffer(b"".join((FORTUNES / name).read_bytes() for name in files), np.uint8)
    codes = torch.tensor(np.minimum(raw, 127)).long()
    windows = codes[: len(codes) // (context + 1) * (context + 1)].view(-1, context + 1)
    return _hold_out(windows[:, :-1], windows[:, 1:], 500)


@cache
def digits(count):
    """scikit-learn's digits, with only `count` of them for training."""
    from sklearn.datasets import load_digits

    x, y = map(torch.tensor, load_digits(return_X_y=True))
    return _hold_out(x.float() / 16, y, len(x) - count)


@cache
def diabetes():
    """scikit-learn's diabetes regression in its original units."""
    from sklearn.datasets import load_diabetes

    x, y = map(torch.tensor, load_diabetes(return_X_y=True, scaled=False))
    return _hold_out(x.float(), y.float()[:, None], 140)


@cache
def ring():
    """Points in the plane, from eight Gaussians on a circle."""
    generator = torch.Generator().manual_seed(0)
    modes = torch.randint(8, (52_000,), generator=generator)
    centres = torch.stack([(modes * torch.pi / 4).cos(), (modes * torch.pi / 4).sin()], 1)
    return _hold_out(2 * centres + 0.15 * torch.randn(len(modes), 2, generator=generator), modes, 2_000)


@cache
def starts():
    """Positions and velocities in the plane, from which episodes start."""
    states = torch.randn(51_000, 4, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 1, 0.5, 0.5])
    return _hold_out(states, torch.zeros(len(states)), 1_000)


def _mislabelled(labels, classes, share, generator):
    wrong = torch.rand(len(labels), generator=generator) < share
    return torch.where(wrong, torch.randint(classes, labels.shape, generator=generator), labels)


@cache
def parity(bits, relevant):
    """The parity of the first few of many bits, with a fifth of the labels drawn at random."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(2, (103_000, bits), generator=generator)
    return _hold_out(2.0 * x - 1, _mislabelled(x[:, :relevant].sum(1) % 2, 2, 0.2, generator), 3_000)


@cache
def sums(modulus, terms):
    """The sum of one-hot terms modulo a number, with a fifth of the labels drawn at random."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randint(modulus, (103_000, terms), generator=generator)
    labels = _mislabelled(x.sum(1) % modulus, modulus, 0.2, generator)
    return _hold_out(F.one_hot(x, modulus).flatten(1).float(), labels, 3_000)


@cache
def mislabelled_clothes(count, share):
    (x, y), valid = clothes(7, 10_000, count)
    return (x, _mislabelled(y, 10, share, torch.Generator().manual_seed(0))), valid


@cache
def short_text(count):
    (x, y), valid = text()
    return (x[:count], y[:count]), valid


@cache
def encoder():
    from transformers import AutoModel

    return AutoModel.from_pretrained(ENCODER).eval()


@cache
def topics(tokens=12):
    """Which file a fortune is from, given what enters the pretrained encoder's last layer."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(ENCODER)
    rows, labels = [], []
    for label, name in enumerate(("computers", "politics", "science", "work", "men-women", "art")):
        fortunes = (FORTUNES / name).read_text("latin-1").split("\n%\n")
        encoded = tokenizer(fortunes, truncation=True, max_length=tokens)["input_ids"]
        full = [ids for ids in encoded if len(ids) == tokens][:420]
        rows += full
        labels += [label] * len(full)
    with torch.no_grad():
        hidden = encoder()(torch.tensor(rows), output_hidden_states=True).hidden_states[-2]
    return _hold_out(hidden, torch.tensor(labels), 400)
