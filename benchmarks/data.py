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
def text(context=20):
    """Next-character prediction on four fortune files."""
    files = ("wisdom", "work", "politics", "definitions")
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
