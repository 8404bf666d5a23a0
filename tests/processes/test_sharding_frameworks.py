import json
from pathlib import Path

import pytest

from tests.adapters.support import close_to, cosine
from tests.launcher import run_processes

ON_CPUS = {"ACCELERATE_USE_CPU": "true", "DS_ACCELERATOR": "cpu", "CUDA_VISIBLE_DEVICES": ""}


def check_adapters(script, sharding, folder, count=2, **variables):
    """Return the names of the runs that were checked."""
    run_processes(Path(__file__).with_name(script), sharding, cwd=folder, count=count, **variables)
    seen, *others = (json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(count))
    assert all(other == seen for other in others)
    assert 3e-3 < seen.pop("search") < 1  # Adam's usual range on a small network.
    for name, found in seen.items():
        if name.endswith("guarded"):
            assert found == {"rescues": ["not finite"], "has learnt": True}, name
        else:
            assert found == close_to(cosine(0.1, 10, 3)[6 * name.endswith("resumed") :]), name
    return list(seen)


@pytest.mark.parametrize(
    ("script", "sharding", "runs"),
    [
        ("sharding_frameworks.py", "deepspeed", 11),
        pytest.param("sharding_frameworks.py", "fsdp", 4, marks=pytest.mark.slow),
        pytest.param("sharded_lightning.py", "deepspeed", 3, marks=pytest.mark.slow),
        pytest.param("sharded_lightning.py", "fsdp", 4, marks=pytest.mark.slow),
    ],
)
def test_exact_rates_and_a_search(script, sharding, runs, tmp_path):
    assert len(check_adapters(script, sharding, tmp_path, **ON_CPUS)) == runs
