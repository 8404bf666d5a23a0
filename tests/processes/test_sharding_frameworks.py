import json
from pathlib import Path

from tests.adapters.support import close_to, cosine
from tests.launcher import run_processes


def check_adapters_under(sharding, folder, count=2, **variables):
    run_processes(Path(__file__).with_name("sharding_frameworks.py"), sharding, cwd=folder, count=count, **variables)
    seen, *others = (json.loads((folder / f"rank-{rank}.json").read_text()) for rank in range(count))
    assert all(other == seen for other in others)
    assert 3e-3 < seen.pop("search") < 1  # Adam's usual range on a small network.
    for name, rates in seen.items():
        assert rates == close_to(cosine(0.1, 10, 3)[6 * name.endswith("resumed") :]), name
    return list(seen)


def test_exact_rates_and_a_search_under_deepspeed(tmp_path):
    assert len(check_adapters_under("deepspeed", tmp_path, DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")) == 11
