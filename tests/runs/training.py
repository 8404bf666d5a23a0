"""A tiny job for the frameworks to train, and the checks that their tests share."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")


def kinds(audit):
    return {finding.kind: finding.step for finding in audit.findings}


def assert_follows(audit, used):
    """The recovered schedule gives the rate that the optimizer held at each update."""
    assert np.abs(audit.schedule(range(len(used))) - used).max() <= 0.02 * max(used)


def regression(rows):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, 4, generator=generator)
    return x, x.sum(1, keepdim=True) + torch.randn(rows, 1, generator=generator)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(4, 1)

    def forward(self, x, labels):
        return {"loss": torch.nn.functional.mse_loss(self.layer(x), labels)}
