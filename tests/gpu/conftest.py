import pytest
import torch


@pytest.fixture(autouse=True)
def needs_cuda():
    if not torch.cuda.is_available():
        pytest.skip("There is no CUDA device: these run under `make test-gpu`.")
