import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import stepsize as ss


def gaussian(count, scale, seed=0, width=20):
    """Samples whose own noise scale is `scale`."""
    return 1 + math.sqrt(scale) * torch.randn(count, width, generator=torch.Generator().manual_seed(seed))


def of_samples(batches, width=20, **options):
    """Measure a model for which each sample is its own gradient."""
    return ss.torch.noise_scale(nn.Linear(width, 1, bias=False), lambda model, x: model(x).mean(), batches, **options)


def test_linear_regression_has_its_known_scale():
    """With standard normal inputs, tr Σ = (d + 1)|e|² + dσ² and G = e, the error of the weights."""
    torch.manual_seed(0)
    model, sigma = nn.Linear(10, 1, bias=False), 2
    nn.init.constant_(model.weight, 0.5)
    stream = iter(lambda: {"x": torch.randn(64, 10), "y": sigma * torch.randn(64, 1)}, None)
    found = ss.torch.noise_scale(model, lambda m, b: (m(b["x"]) - b["y"]).square().mean() / 2, stream, count=300)
    exact = 11 + 10 * sigma**2 / 2.5
    assert 0.85 * exact < found.interval[0] < exact < found.interval[1] < 1.15 * exact
    assert found.samples == 300 * 64


@pytest.mark.parametrize(("scale", "width"), [(5, 1), (100, 20)])
def test_the_interval_covers_as_often_as_it_says(scale, width):
    sizes = [4, 40, 16, 16, 8, 30] * 2
    found = [of_samples(gaussian(228, scale, seed, width).split(sizes), width, confidence=0.8) for seed in range(100)]
    assert 68 <= sum(each.interval[0] <= scale <= each.interval[1] for each in found) <= 92
    assert np.median([each.value for each in found]) == pytest.approx(scale, rel=0.2)


def test_a_whole_dataset_gives_its_own_scale_exactly():
    samples = gaussian(50, 200)
    exact = (samples.var(0, correction=0).sum() / samples.mean(0).square().sum()).item()
    assert of_samples(DataLoader(samples, shuffle=True)).value == pytest.approx(exact, rel=1e-5)
    assert of_samples(samples.split(1), dataset_size=50).value == pytest.approx(exact, rel=1e-5)


def test_the_jackknife_agrees_with_leaving_batches_out():
    batches = gaussian(60, 3).double().split([5, 20, 10, 10, 15])

    def noise_and_signal(kept):
        sizes, means = torch.tensor([len(x) for x in kept]), torch.stack([x.mean(0) for x in kept])
        mean = torch.cat(kept).mean(0)
        noise = (sizes * (means - mean).square().sum(1)).sum() / (len(kept) - 1)
        return np.array([noise, mean.square().sum() - noise / sizes.sum()])

    whole, partial = noise_and_signal(batches), [noise_and_signal(batches[:i] + batches[i + 1 :]) for i in range(5)]
    for end in of_samples([x.float() for x in batches]).interval:
        error = math.sqrt(4 * np.var(np.array(partial) @ [1, -end]))
        assert abs(whole @ [1, -end]) / error == pytest.approx(2.7764, rel=1e-3)  # Student's t with 4 degrees.


def test_without_a_mean_gradient_there_is_only_a_lower_end():
    samples = gaussian(400, 1)
    found = of_samples((samples - samples.mean(0)).split(10))
    assert found.value == found.interval[1] == math.inf
    assert 400 < found.interval[0] < math.inf
    with pytest.raises(ValueError, match="measure more batches"):
        ss.rescale(ss.constant(1), 32, to=64, optimizer="sgd", noise_scale=found)


def test_it_limits_the_linear_rule():
    found = of_samples(gaussian(4000, 32).split(40))
    assert ss.rescale(ss.constant(1), 32, to=10**6, optimizer="sgd", noise_scale=found).peak == pytest.approx(2, 0.1)


def test_batches_that_hide_their_size():
    batches = [(x.T, torch.ones(3)) for x in gaussian(2000, 10).split(40)]
    model = nn.Linear(20, 1, bias=False)

    def loss(model, batch):
        return model(batch[0].T).mean()

    with pytest.raises(ValueError, match="give batch_size="):
        ss.torch.noise_scale(model, loss, batches)
    for size in (40, lambda batch: batch[0].shape[1]):
        assert ss.torch.noise_scale(model, loss, batches, batch_size=size).value == pytest.approx(10, rel=0.15)


def test_a_loader_of_several_tensors():
    samples = gaussian(3000, 10)
    loader = DataLoader(TensorDataset(samples, torch.ones(3000)), batch_size=32, shuffle=True)
    found = ss.torch.noise_scale(nn.Linear(20, 1, bias=False), lambda model, batch: model(batch[0]).mean(), loader)
    assert (found.samples, found.value) == (64 * 32, pytest.approx(10, rel=0.15))


@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (torch.ones(3, 20).split(1), {}, "needs 4 or more"),
        (torch.zeros(8, 20).split(1), {}, "Every gradient is zero"),
        (torch.ones(8, 20).split(1), {"confidence": 95}, "confidence=95"),
        (torch.ones(8, 20).split(1), {"dataset_size": 7}, "dataset_size=7"),
    ],
)
def test_mistakes_are_named(batches, options, message):
    with pytest.raises(ValueError, match=message):
        of_samples(batches, **options)
