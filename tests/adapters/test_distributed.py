"""Two real processes, over gloo on the loopback interface. One launch serves all these tests."""

import json
from pathlib import Path

import pytest

from tests.adapters.support import close_to, cosine, cycle_momenta, cycle_rates, linear
from tests.launcher import run_processes

each_framework = pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers"])


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    run_processes(Path(__file__).with_name("two_processes.py"), folder, cwd=folder)
    first, second = (json.loads((folder / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    return first


def test_ddp_counts_updates(seen):
    assert seen["ddp"]["rates"] == close_to(linear(0.1, 10))


def test_zero_redundancy_passes_rate_and_momentum_to_its_shard_and_resumes(seen):
    for optimizer in (slice(0, None, 2), slice(1, None, 2)):  # The shard's step ends, and then the wrapper's.
        assert seen["zero_redundancy"]["rates"][optimizer] == close_to(cycle_rates(0.1, 10))
        assert seen["zero_redundancy"]["momenta"][optimizer] == close_to(cycle_momenta(10))


def test_a_distributed_checkpoint_resumes(seen):
    rates = seen["distributed_checkpoint"]["rates"]
    assert rates.pop(10) == 0  # The dummy step that makes a template to load into.
    assert rates == close_to(cosine(0.1, 20, 5))


@each_framework
def test_processes_are_not_the_clock(seen, framework):
    # 18 samples are 9 batches in each process: 4 updates of 4 samples, and a ragged one.
    assert seen[f"{framework} linear"]["rates"] == close_to(linear(0.1, 10))
    assert seen[framework]["rates"] == close_to(cosine(0.1, 10, 4))


@each_framework
def test_a_trial_gets_the_mean_loss_of_all_processes(seen, framework):
    assert seen[f"{framework} trial"]["rates"] == close_to(linear(0.1, 7))
    assert seen[f"{framework} trial"]["losses"] == [1.5, 5.5, 9.5, 13.5, 16.5, 1.5, 5.5]


@each_framework
def test_all_processes_stop_a_hopeless_trial_together(seen, framework):
    assert seen[f"{framework} hopeless"]["error"].startswith("TrialStopped")
    assert len(seen[f"{framework} hopeless"]["rates"]) == 3


@each_framework
def test_processes_with_different_trials_are_refused(seen, framework):
    assert "different trials" in seen[f"{framework} unequal"]["error"]
    assert seen[f"{framework} unequal"]["rates"] == []


def test_a_search_in_several_processes_gives_every_process_the_same_peak(seen):
    assert 1e-3 < seen["search"] < 0.3  # Adam's usual range on a small network.


def test_a_guarded_run_can_be_saved_by_one_process_and_not_with_nan(seen):
    assert seen["saved by one process"] == [1, True, True, True, True]
