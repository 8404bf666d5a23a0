import math
import re
import shlex

import pytest

from stepsize.search.commands.result_files import read_score

MNIST = "Train Epoch: 1 [0/60 (0%)]\tLoss: 2.3\n\nTest set: Average loss: 0.0300, Accuracy: 9912/10000 (99%)\n"
NANOGPT = "max_iters = 99\nstep 0: train loss 4.1, val loss 4.2\n" + "".join(f"iter {t}: loss 3.5\n" for t in range(20))


@pytest.fixture
def read(tmp_path):
    def read(content, metric="val_loss", name="log.txt", pattern=None):
        (tmp_path / name).write_bytes(content.encode())
        return read_score(tmp_path / name, metric, pattern)

    return read


@pytest.mark.parametrize(
    "content",
    [
        "val_loss=9\nval_loss: 0.25\ntrain/val_loss=7 best_val_loss 8 val_loss_ema=6\n",
        "10%| val_loss=1\r100%| \x1b[32mVal_Loss\x1b[0m = 2.5e-1, lr=1\r\n",
        "Epoch 1: 100%|#| 9/9 [00:01, val_loss=0.5]\rEpoch 1: 100%|#| 9/9 [00:01, val_loss=0.25]\r",
        "{'val_loss': '0.25', 'epoch': 3}\n{'train_runtime': '5', 'train_loss': '1.5', 'epoch': '3'}",
        "│   val_loss   │   0.25   │",
        "val_loss: 0.25 (best val_loss: 0.2)",
        "epoch 9 val_loss 0.25\nBest epoch: 3, val_loss: 0.2",
        "epoch 1 val_loss 0.5\nepoch 2 new best val_loss 0.25",
        "Best val_loss: 0.25",
        "train loss 3 | val loss 0.25 | lr 0.1",
        "val_loss tensor(0.2500)",
        "val_loss 0.25 (0.25)",
        "val_loss 0.25 (-0.01)",
        "epoch 1 val_loss=3\nepoch 2 val_loss=0.3\nTraining finished with val_loss=0.25",
        "[rank0] val_loss=0.25\n[rank1] val_loss=0.25",
        "step 10 loss nan\nstep 20 loss 1\nval_loss=0.25",
        "step 90 loss 1\nval_loss=0.25\nSaved at step 100, loss 1\ntest step 200 loss 1\ntest step 300 loss 1",
        NANOGPT + "step 20: train loss 0.2, val loss 0.25\niter 20: loss 0.2\n",
        '\ufeff{\n "val_loss":\t0.25,"step":5}',
    ],
)
def test_the_last_value_of_the_metric_is_read(read, content):
    assert read(content) == 0.25


@pytest.mark.parametrize(
    ("content", "metric", "score"),
    [
        ("Acc: 0.50\nBest val Acc: 0.95", "Acc", 0.5),
        (MNIST, "Average loss", 0.03),
        (MNIST, "accuracy", 0.9912),
        ("Test: [9/9] Acc@1 50.0 (76.1)\n *   Acc@1 76.1 Acc@5 92.9", "Acc@1", 76.1),
        ("Initial loss: 2\nloss: 1\nFinal loss: 0.5", "loss", 0.5),
        ("val_loss=1\n0.5\n", None, 0.5),
    ],
)
def test_other_habits(read, content, metric, score):
    assert read(content, metric) == score


@pytest.mark.parametrize(
    ("content", "metric", "candidates"),
    [
        ("Acc@1: 50.0 (76.1) Acc@5: 80.0 (92.0)", "Acc@1", [50, 76.1]),
        ("loss 0.3/0.4", "loss", [0.3, 0.4]),
        (MNIST, "loss", [2.3, 0.03]),
        ("Acc: 0.5\nval Acc: 0.6", "acc", [0.5, 0.6]),
        ("Top-1 acc 50, Top-5 acc 80", "acc", [50, 80]),
        ("val_loss 0.3\nEMA val_loss 0.2", "val_loss", [0.3, 0.2]),
        ("[rank 0] val_loss=0.3\n[rank 1] val_loss=0.4", "val_loss", [0.3, 0.4]),
        ('{"train": {"loss": 1}, "val": {"loss": 2}}', "loss", [1, 2]),
    ],
)
def test_an_ambiguous_score_shows_each_candidate_with_a_pattern_that_chooses_it(read, content, metric, candidates):
    with pytest.raises(ValueError, match="several values") as caught:
        read(content, metric)
    patterns = [shlex.split(quoted)[0] for quoted in re.findall(r"pattern: (.+)", str(caught.value))]
    assert [read(content, metric, pattern=pattern) for pattern in patterns] == candidates


@pytest.mark.parametrize(
    "content",
    ['val_loss=1\n{"val_loss": null}', "val_loss=-nan", NANOGPT + "iter 20: loss nan", "Loss is inf, stopping"],
)
def test_a_run_that_ends_in_nan_has_diverged(read, content):
    assert math.isnan(read(content))


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("valid_loss 1", {}, "did you mean 'valid_loss'"),
        ("val_loss 0,25", {}, "ambiguous"),
        ("step 5 val_loss=0.3\nstep 5 val_loss=0.4", {}, "several values"),
        (NANOGPT, {}, "from step 0, but training went on to step 19.*score at the end"),
        (NANOGPT, {"pattern": r"val loss (\S+)"}, "from step 0"),
        ("{'val_loss': 1, 'epoch': 0.5}\n{'train_loss': 1, 'epoch': 0.8}", {}, "from epoch 0.5"),
        ("done", {"metric": None}, "does not end in a number"),
        ("val_loss=1", {"pattern": "val_loss=1"}, "exactly one group"),
        ("val_loss=1", {"pattern": "("}, "not a regular expression"),
        ("val_loss=1", {"pattern": r"(\S+)"}, "not a number"),
        ("val_loss=1", {"pattern": r"acc=(\S+)"}, "no line that matches"),
        ("step,loss,val_loss\n0,3,2\n10,2,\n20,1,\n", {"name": "r.csv"}, "from step 0"),
        ("run,val_loss\na,1\nb,2\n", {"name": "r.csv"}, "Several runs"),
        ("epoch,valid_loss\n1,2\n", {"name": "r.csv"}, "did you mean 'valid_loss'"),
    ],
)
def test_unclear_output_is_explained(read, content, options, message):
    with pytest.raises(ValueError, match=message):
        read(content, **options)


@pytest.mark.parametrize(
    "content",
    [
        "My run\n\nepoch,Val_Loss\n1,0.5\n2,0.25\n,\n\n",
        'epoch;"val_loss"\r\n1;0,25\r\n',
        "val_loss\n0.5\n0.25\n",
        "epoch,val_loss\n1,0.7777777777\n2,0.6666666666\n3,0.25",
        "metric,value\naccuracy,0.9\nval_loss,0.25\n",
        "epoch,step,train_loss,val_loss\n0,9,,0.5\n0,9,1,\n1,19,,0.25\n1,19,0.5,\n",
    ],
)
def test_a_table_gives_its_last_value(read, content):
    assert read(content, name="r.csv") == 0.25


@pytest.mark.parametrize("index", [True, False])
@pytest.mark.parametrize("others", [{}, {"epoch": [1, 2, 3]}, {"loss": [2, math.nan, math.nan]}, {"lr": [1, 1, 1]}])
@pytest.mark.parametrize("losses", [[0.5, 0.25, math.nan], [0.5, math.nan, math.nan]])
def test_a_nan_as_pandas_writes_it_is_divergence(read, losses, others, index):
    import pandas as pd

    assert math.isnan(read(pd.DataFrame({**others, "val_loss": losses}).to_csv(index=index), name="r.csv"))


@pytest.mark.parametrize("content", ["epoch,val_loss\n1,\n2,\n", 'val_loss\n""\n', "loss,val_loss\n,\n"])
def test_a_table_that_is_nan_from_the_start_is_divergence(read, content):
    assert math.isnan(read(content, name="r.csv"))
