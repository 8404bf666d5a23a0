import math
import multiprocessing
import os
import random
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import pytest

import stepsize as ss
from stepsize.search.executors.local import environments
from tests.jobs import tried, valley


def in_order(**options):
    with ThreadPoolExecutor(1) as executor:
        return tried(ss.tune(valley(), 2000, executor=executor, **options))


def test_local_workers_run_closures_and_survive_a_death(tmp_path):
    best = 3e-3

    @ss.shape
    def bowl(u, xp):
        return (1 - u) ** 2

    def train(trial):
        (tmp_path / f"pid {os.getpid()}").touch()
        if trial.number == 3 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), 9)
        assert trial.schedule(1) == pytest.approx(trial.peak * (1 - 1 / trial.steps) ** 2)
        return (trial.steps / 2000) ** -0.3 + 0.02 * math.log2(trial.peak / best) ** 2

    assert tried(ss.tune(train, 2000, schedule=ss.decay(shape=bowl), workers=2)) == in_order(workers=2)
    assert len(list(tmp_path.glob("pid *"))) == 3


def test_an_exception_in_a_worker_keeps_its_traceback():
    def my_training(trial):
        raise KeyError("my key")

    with pytest.raises(KeyError, match="my key") as caught:
        ss.tune(my_training, 2000, workers=2)
    assert "in my_training" in str(caught.value.__cause__)


def test_the_order_in_which_trials_finish_does_not_matter():
    def dawdling(trial):
        time.sleep(random.uniform(0, 0.02))
        return valley()(trial)

    with ThreadPoolExecutor(8) as executor:
        assert tried(ss.tune(dawdling, 2000, executor=executor)) == in_order(workers=8)


def test_the_standard_process_pool_takes_closures():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        assert tried(ss.tune(valley(), 2000, executor=executor)) == in_order()


def test_more_workers_buy_fewer_rounds():
    def rounds(workers):
        search, count = ss.Search(2000, workers=workers), 0
        while trials := search.ask():
            count += 1
            for trial in trials:
                search.tell(trial, valley(1)(trial))
        search.close()
        return count

    assert rounds(1) > rounds(8) >= rounds(64)


def test_threads_and_gpus_are_divided(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")

    def shares(workers, gpus):
        return [(env["OMP_NUM_THREADS"], env["CUDA_VISIBLE_DEVICES"]) for env in environments(workers, 8, gpus)]

    assert shares(2, ["4", "5", "6", "7"]) == [("4", "4,5"), ("4", "6,7")]
    assert shares(3, ["0", "1"]) == [("2", "0"), ("2", "1"), ("2", "0")]


def test_a_two_node_ray_cluster_survives_a_killed_worker(tmp_path, private_ray):
    script = Path(__file__).with_name("on_ray.py")
    done = subprocess.run([sys.executable, script, tmp_path], capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    assert str(in_order(workers=2)) in done.stdout
    assert (tmp_path / "died").exists()
    assert len(list(tmp_path.glob("node *"))) == 2
