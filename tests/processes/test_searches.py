"""`ss.tune` in several real processes, whose group starts only inside the first trial."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from stepsize.search.journal.file import read
from tests.launcher import private_store, run_processes

JOB = """
import json, math, os, sys, time
import torch
from torch import distributed
import stepsize as ss
from stepsize.trials import processes

rank, mode = int(os.environ["RANK"]), sys.argv[1]
processes._GRACE, processes._ROLL_CALL = 2, 1 if mode == "absent" else 60

def train(trial):
    if not distributed.is_initialized():
        distributed.init_process_group("gloo")
    for t in range(trial.steps):
        if mode == "error" and rank == 1 and trial.number == 3 and t == 2:
            raise KeyError("a bug")
        distributed.all_reduce(torch.ones(1))
        trial.report(math.nan if rank == 1 and trial.peak > 0.1 else 1 + 1 / (1 + t * trial.peak))
    if mode == "assert" and trial.peak > 0.03:
        raise IndexError("out of range")
    distance = math.log2(trial.peak / 0.01)
    return rank + 3 - (2 - trial.steps**-0.3) / (1 + 0.03 * (2**distance + 2**-distance - 2))

if mode == "absent" and rank:
    sys.exit()
try:
    options = dict(start=0.1, journal="j.jsonl", time_limit=200, progress=True)
    results = [ss.tune(train, 600, budget, **options) for budget in (1, 2)]
except Exception:
    if mode == "error":  # A script that goes on, so that no launcher would end the others.
        time.sleep(5)
    raise
json.dump([result.to_dict() for result in results], open(f"rank-{rank}.json", "w"))
"""


def launch(folder, mode, **options):
    (folder / "job.py").write_text(JOB)
    return run_processes("job.py", mode, cwd=folder, seconds=60, **options)


@pytest.mark.parametrize("mode", ["plain", "assert"])
def test_all_agree_on_each_trial_score_and_stop_and_the_first_alone_writes(tmp_path, mode):
    (_, printed), (_, silent) = launch(tmp_path, mode)
    (first, refined), second = (json.loads((tmp_path / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert [first, refined] == second
    assert refined["trials"][: len(first["trials"])] == first["trials"]
    assert 0.004 < refined["peak"] < 0.02
    assert max(trial["score"] or 0 for trial in refined["trials"]) == pytest.approx(3.5, abs=1e-3)  # The mean of both.
    stopped = [trial for trial in refined["trials"] if trial["peak"] > 0.2]
    assert all(trial["diverged"] and trial["updates"] <= 8 for trial in stopped or [{"diverged": False}])
    assert len(read(tmp_path / "j.jsonl").trials) == len(refined["trials"])
    assert (printed.count("Trial 0:"), silent.count("Trial")) == (1, 0)


def test_an_error_in_one_process_ends_another_that_waits_in_a_collective(tmp_path):
    ended = launch(tmp_path, "error", check=False)
    assert [(code, "KeyError in process 1: 'a bug'" in output) for code, output in ended] == [(1, True)] * 2


def test_a_call_in_the_first_process_alone_says_what_to_do(tmp_path):
    (code, output), _ = launch(tmp_path, "absent", check=False)
    assert (code, "inside `with ss.alone():`" in output) == (1, True)


def test_the_command_line_with_lightning_starting_its_own_processes(tmp_path):
    (tmp_path / "train.py").write_text("""
import lightning as pl, torch, stepsize as ss

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
    def training_step(self, batch, _):
        return 0.1 + (self.weight - batch.mean()) ** 2
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

def train(trial):
    quiet = dict(logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False)
    trainer = pl.Trainer(accelerator="cpu", devices=2, callbacks=[ss.lightning.Callback(trial)], **quiet)
    trainer.fit(module := Module(), torch.utils.data.DataLoader(torch.linspace(0, 4, 64), batch_size=4))
    assert trainer.world_size == 2
    return 0.1 + (module.weight.item() - 2) ** 2
""")
    line = [Path(sys.executable).with_name("stepsize"), "tune", "train.py:train", "--steps", "100", "--json", "--run"]
    line += ["--budget", "5"]  # On a busy machine, starting the trials of so short a run can use up the usual one.
    with private_store() as environment:
        done = subprocess.run(line, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=250)
    assert done.returncode == 0, done.stderr[-4000:]
    assert json.loads(done.stdout)["conclusive"]
    assert done.stderr.count("The full run scored") == 1
