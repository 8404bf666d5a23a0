"""The gradient noise scale, an estimate of the critical batch size."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import stdtrit
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

from stepsize.schedules import arguments
from stepsize.torch.measuring.objective import Objective, measuring
from stepsize.torch.training.batches import samples_in
from stepsize.torch.training.loop import Loss

type _Floats = NDArray[np.float64]
_USUAL_BATCHES = 64
_FEWEST_BATCHES = 4


@dataclass(frozen=True)
class NoiseScale:
    """The result of `noise_scale`. It can be given to `stepsize.rescale` as it is.

    Attributes:
        value: tr Σ / |G|², in samples: the batch size at which a gradient is half noise. Infinite if
            the batches show no mean gradient at all.
        interval: A confidence interval. It has no upper end while the mean gradient may be zero;
            more batches then narrow it.
        samples: The number of samples measured.
    """

    value: float
    interval: tuple[float, float]
    samples: int

    def __float__(self) -> float:
        if math.isinf(self.value):
            raise ValueError(
                f"{self.samples:,} samples only show that the noise scale is above {self.interval[0]:.3g}: "
                "measure more batches, or use that lower end, result.interval[0]."
            )
        return self.value

    def __str__(self) -> str:
        return f"noise scale {self.value:.3g} samples ({self.interval[0]:.3g} to {self.interval[1]:.3g})"


def noise_scale(
    model: nn.Module,
    loss: Loss,
    batches: Iterable[Any],
    *,
    count: int | None = None,
    batch_size: int | Callable[[Any], int] | None = None,
    dataset_size: int | None = None,
    confidence: float = 0.95,
    seed: int = 0,
) -> NoiseScale:
    """Measure the simple gradient noise scale of McCandlish et al., tr Σ / |G|², leaving no trace.

    G is the mean gradient and Σ the covariance of one sample's. Batches far below the noise scale
    can be traded one for one against updates; batches far above it save few. It grows as training
    goes on, so measure a partly trained model. Each batch costs two gradients.

    Args:
        model: The model, on any device. It is measured in the mode that it is in.
        loss: `loss(model, batch)` returns the mean loss of a batch.
        batches: At least four shuffled batches of any type and size.
        count: How many batches to use. Left out: all of a list, or the first 64 of a loader or stream.
        batch_size: The samples in a batch, or a function that counts them. Left out, it is the first
            dimension of the batch's tensors.
        dataset_size: The size of the set from which the batches were drawn without replacement, so
            that G is that set's gradient. A shuffling `DataLoader` tells it itself.
        confidence: The level of the interval.
        seed: The seed of the dropout masks and a loader's shuffling.

    Examples:
        >>> import torch
        >>> samples = 1 + 3 * torch.randn(4000, 50, generator=torch.Generator().manual_seed(0))
        >>> model = torch.nn.Linear(50, 1, bias=False)  # A sample is its own gradient: the scale is 3² / 1².
        >>> low, high = noise_scale(model, lambda model, x: model(x).mean(), samples.split(40)).interval
        >>> 8 < low < 9 < high < 10
        True
    """
    if not 0 < confidence < 1:
        raise ValueError(f"confidence={confidence} must lie between 0 and 1, such as 0.95.")
    population = _population(batches) if dataset_size is None else arguments.count("dataset_size", dataset_size)
    with measuring(model, loss, batches, count=count, usual_count=_USUAL_BATCHES, seed=seed) as objective:
        if len(objective.batches) < _FEWEST_BATCHES:
            raise ValueError(
                f"The noise scale compares batches, and needs {_FEWEST_BATCHES} or more: "
                f"got {len(objective.batches)}. Smaller ones serve as well."
            )
        sizes = np.array(objective.samples([_size(batch, batch_size) for batch in objective.batches]), float)
        if sizes.sum() > population:
            raise ValueError(f"The batches hold {sizes.sum():,.0f} samples, over dataset_size={population:,}: drop it.")
        noise, signal = _estimates(objective, sizes, population)
    if not np.isfinite(noise).all():
        raise ValueError("A gradient is not finite: measure in a wider dtype, or before the model diverges.")
    if noise[0] == signal[0] == 0:
        raise ValueError("Every gradient is zero, so there is no noise scale: check that the loss uses the model.")
    value = float(noise[0] / signal[0]) if signal[0] > 0 else math.inf
    return NoiseScale(value, _interval(noise, signal, confidence), int(sizes.sum()))


def _population(batches: Iterable[Any]) -> float:
    if isinstance(batches, DataLoader) and type(batches.batch_sampler) is BatchSampler:
        sampler = batches.batch_sampler.sampler
        if type(sampler) is RandomSampler and not sampler.replacement and len(sampler) <= len(sampler.data_source):
            return len(sampler.data_source)
    return math.inf


def _size(batch: Any, batch_size: int | Callable[[Any], int] | None) -> int:
    size = samples_in(batch) if batch_size is None else batch_size(batch) if callable(batch_size) else batch_size
    if size is None:
        raise ValueError("The tensors of a batch do not show how many samples it has: give batch_size=.")
    return arguments.count("batch_size", size)


def _estimates(objective: Objective, sizes: _Floats, population: float) -> tuple[_Floats, _Floats]:
    """Estimate tr Σ and |G|² without bias: first from all the batches, then with each left out in turn.

    Two passes keep the memory to a few gradients, however many batches there are.
    """
    total = sizes.sum()
    mean = objective.gradient(0).mul_(sizes[0] / total)
    for index in range(1, len(sizes)):
        mean.add_(objective.gradient(index), alpha=sizes[index] / total)
    deviations = (objective.gradient(index).sub_(mean) for index in range(len(sizes)))
    squares, along_mean = np.array([(objective.dot(each, each), objective.dot(each, mean)) for each in deviations]).T

    scatter = sizes @ squares
    left_out, squares, along_mean = (np.append(0.0, column) for column in (sizes, squares, along_mean))
    kept = total - left_out
    shift = left_out / kept  # Leaving a batch out moves the mean by this share of the batch's deviation.
    noise = np.maximum(scatter - total * shift * squares, 0) / (len(sizes) - 1 - (left_out > 0))
    mean_square = objective.dot(mean, mean) - 2 * shift * along_mean + shift**2 * squares
    signal = mean_square - noise * (1 / kept - 1 / population)
    return noise * (1 - 1 / population), signal


def _interval(noise: _Floats, signal: _Floats, confidence: float) -> tuple[float, float]:
    """Return Fieller's interval: the ratios r for which noise − r · signal may be zero, by the jackknife's errors."""
    batches = len(noise) - 1
    unit = max(noise[0], abs(signal[0]))
    estimates = np.array([noise, signal]) / unit
    covariance = (batches - 1) * np.cov(estimates[:, 1:], bias=True)
    whole = estimates[:, 0].clip(min=0)  # An estimate of |G|² can be negative, but |G|² cannot.
    quantile = stdtrit(batches - 1, (1 + confidence) / 2)
    (c, b), (_, a) = np.outer(whole, whole) - quantile**2 * covariance
    # The ratios are those with a·r² − 2b·r + c ≤ 0.
    far = b + math.sqrt(max(b * b - a * c, 0))
    low = float(c / far) if c > 0 and far > 0 else 0.0
    return low, float(far / a) if a > 0 and signal[0] > 0 else math.inf
