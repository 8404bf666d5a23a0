import math
import signal
import subprocess
import sys

import pytest
import torch

import stepsize as ss
from tests.launcher import ROOT
from tests.torch.digits import build, data, loader, loss, state, train

VALID = data()[1]


def test_the_model_is_trained_in_place_as_a_plain_loop_would():
    model, optimizer = build()
    run = ss.torch.fit(model, optimizer, loss, loader(), VALID, epochs=10)
    twin = build()
    torch.manual_seed(0)
    assert run.score == pytest.approx(train(*twin, loader(), run.search.schedule, 200), rel=1e-5)
    assert run.score == pytest.approx(loss(model, VALID[0]).item())
    assert (len(run.losses), run.rescues, model.training) == (200, (), False)
    assert "Trained for 200 updates" in str(run)


@pytest.mark.parametrize("fault", ["returns NaN", "raises"])
def test_a_fault_that_only_the_full_run_meets_is_rescued(fault):
    def late_fault(model, batch):
        if optimizer.state and next(iter(optimizer.state.values()))["step"] == 150 and not met:
            met.append(True)
            if fault == "raises":
                raise ValueError("The input holds NaN.")
            return loss(model, batch) * math.nan
        return loss(model, batch)

    (model, optimizer), met = build(), []
    run = ss.torch.fit(model, optimizer, late_fault, loader(), VALID, epochs=10)
    assert ([rescue.update for rescue in run.rescues], len(run.losses), run.score < 0.3) == ([151], 200, True)
    assert len(run.plot().patches) == 1


def test_nothing_is_trained_after_an_inconclusive_search():
    model, optimizer = build()
    before = state(model, optimizer)
    with pytest.warns(UserWarning, match="inconclusive"), pytest.raises(ValueError, match="Nothing was trained"):
        ss.torch.fit(model, optimizer, lambda *given: loss(*given) * math.nan, loader(), VALID, epochs=10)
    assert state(model, optimizer) == before


KILLED = """
import os, signal, sys, torch, stepsize as ss
from stepsize.torch import fitting
from tests.torch.digits import build, data, loader, loss

fitting._LEAST_SECONDS, fitting._SHARE_OF_TIME = 0, 1e9
seed, kill_at = map(int, sys.argv[2:])

def mortal(model, batch):
    os.write(1, b".")
    if os.lseek(1, 0, os.SEEK_CUR) == kill_at:
        os.kill(os.getpid(), signal.SIGKILL)
    return loss(model, batch)

model, optimizer = build(seed, torch.nn.Dropout(0.1), torch.nn.BatchNorm1d(32))
options = dict(epochs=10, folder=sys.argv[1], also=["groups"], budget=2)
run = ss.torch.fit(model, optimizer, mortal, loader(), data()[1], **options)
print(f"\\n{run.score!r} {run.losses.sum()!r}")
"""


def test_after_kill_9_in_either_phase_it_ends_where_an_unbroken_run_does(tmp_path):
    def call(folder, seed, kill_at=0):
        with (tmp_path / "out").open("w+") as out:
            line = [sys.executable, "-c", KILLED, tmp_path / folder, str(seed), str(kill_at)]
            done = subprocess.run(line, cwd=ROOT, stdout=out, stderr=subprocess.PIPE, text=True)
        assert done.returncode == (-signal.SIGKILL if kill_at else 0), done.stderr
        passes, _, result = (tmp_path / "out").read_text().partition("\n")
        return len(passes), result

    passes, expected = call("unbroken", 0)
    call("broken", 0, kill_at=150)
    call("broken", 1, kill_at=passes - 150)  # Other seeds, as in a script that sets none.
    assert any(path.stem.split("-")[1].strip("0") for path in (tmp_path / "broken").glob("state-*"))
    last_passes, result = call("broken", 2)
    assert (result, last_passes < 200) == (expected, True)


def test_a_folder_of_another_job_is_refused_and_the_callers_model_stays_as_it_is(tmp_path):
    def fit(model, optimizer, valid=VALID, epochs=5, **options):
        return ss.torch.fit(model, optimizer, loss, loader(), valid, epochs=epochs, folder=tmp_path, **options)

    first = fit(*(trained := build()))
    before = state(*trained)
    with pytest.raises(ss.JournalError, match=r"steps=100, not 120.*choose another folder"):
        fit(*trained, epochs=6)
    assert state(*trained) == before
    with pytest.raises(ValueError, match="of another model"):
        fit(*build(0, torch.nn.Linear(32, 32)))
    with pytest.raises(ss.JournalError, match="another job"):
        fit(*build(), [(VALID[0][0], VALID[0][1].flip(0))])
    with pytest.raises(ValueError, match="weight_decay of group 0 was 0, and is 1e-05"):
        fit(model := build()[0], torch.optim.Adam(model.parameters(), weight_decay=1e-5))
    with pytest.raises(ValueError, match="other settings"):
        fit(*build(), max_peak=1e-3)
    assert fit(*trained).score == first.score
    (tmp_path / "search.jsonl").unlink()
    with pytest.warns(UserWarning, match="inconclusive"), pytest.raises(ValueError, match="journal that is gone"):
        fit(*build())


@pytest.mark.parametrize("bad", [2, 7])
def test_a_nan_batch_in_each_epoch_spoils_neither_the_search_nor_the_run(bad):
    batches = list(torch.utils.data.DataLoader(data()[0], 128))
    batches[bad] = batches[bad][0] * math.nan, batches[bad][1]
    run = ss.torch.fit(*build(0, torch.nn.BatchNorm1d(32)), loss, batches, VALID, epochs=30)
    assert not any(trial.diverged for trial in run.search.trials if trial.peak < 0.1)
    assert len(run.rescues) == 1
    assert run.score < 0.3
