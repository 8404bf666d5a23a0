"""What a search asks of the device and of main memory, counted."""

import pickle

import pytest
import torch
from torch import nn

import stepsize as ss
from stepsize.torch.jobs import LiveJob
from stepsize.torch.training import writes
from stepsize.torch.training.asserts import Asserts
from stepsize.torch.training.loop import Loop
from tests.torch.digits import build, data, loader, loss

VALID = data()[1]


def test_the_state_is_copied_once_a_search_and_frozen_weights_never(monkeypatch):
    copied, original = [], writes.Writes._copy

    def counted(self, memory):
        copied.extend([writes._size(memory)] * (memory not in self._copies))
        original(self, memory)

    monkeypatch.setattr(writes.Writes, "_copy", counted)
    frozen = [
        nn.Linear(*widths).requires_grad_(False) for widths in ((32, 1100), (1100, 1100), (1100, 1100), (1100, 32))
    ]
    model, optimizer = build(0, *frozen)
    assert len(ss.torch.tune(model, optimizer, loss, loader(), VALID, steps=40).trials) > 3
    trained, whole = (
        sum(w.nbytes for w in model.parameters() if w.requires_grad or not only) for only in (True, False)
    )
    assert trained <= sum(copied) < 0.05 * whole


def test_a_compiled_model_compiles_once_to_train_and_once_to_score():
    graphs = []
    model, optimizer = build()
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph.forward)
    assert len(ss.torch.tune(compiled, optimizer, loss, loader(), VALID, steps=100).trials) > 5
    assert len(graphs) == 2


class Blockwise(torch.optim.SGD):
    """Like bitsandbytes' optimizers, it steps by an attribute that an optimizer's own pickling drops."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.block_size = 256

    def step(self):
        return self.block_size and super().step()


def test_an_optimizer_reaches_a_worker_with_its_own_attributes():
    model, _ = build()
    job = LiveJob(Loop(model, Blockwise(model.parameters()), loss, loader(), VALID), None, None)
    expected = job(ss.Trial("linear(0.1).over(5)"))
    assert pickle.loads(pickle.dumps(job))(ss.Trial("linear(0.1).over(5)")) == expected


def test_input_that_a_kernel_would_assert_on_raises_an_error_that_reads_as_divergence():
    with Asserts() as asserts:
        torch.ones(2).sum()
        assert not asserts.is_needed
        with pytest.raises(ValueError, match="found invalid values"):
            nn.functional.binary_cross_entropy(torch.tensor([torch.nan]), torch.ones(1))
    assert asserts.is_needed
