import json
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stepsize as ss

STEPS, RATES, LOSSES = [0, 500, 1000, 1500], [0.0004, 0.0003, 0.00025, 5e-05], [1234.5, 2.25, 1.125, 1.0625]
ROWS = list(zip(STEPS, RATES, LOSSES, strict=True))
CSV = "step,lr,loss\n" + "".join(f"{step},{rate},{loss}\n" for step, rate, loss in ROWS)
RECORDS = [{"step": step, "lr": rate, "loss": loss} for step, rate, loss in ROWS]
JSON_LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


@pytest.fixture
def read(tmp_path):
    def read(text, reader=ss.runs.read, **options):
        (path := tmp_path / "log").write_bytes(text if isinstance(text, bytes) else text.encode())
        return reader(path, **options)

    return read


def pairs(series):
    return dict(zip(series.steps.tolist(), series.values.tolist(), strict=True))


def table(header, row, rows=ROWS):
    return header + "\n" + "".join(row.format(*cells) + "\n" for cells in rows)


SAME_LOG = {
    "plain": CSV,
    "semicolons and decimal commas": CSV.replace(",", ";").replace(".", ","),
    "thousands": table("step,lr,loss", '"{:,}",{},"{:,}"'),
    "German thousands": table("step;lr;loss", "{:,};{};{:,}").translate(str.maketrans(",.", ".,")),
    "quoted decimal commas": table("step,lr,loss", '"{}"|"{}"|"{}"').replace(".", ",").replace("|", ","),
    "tabs": CSV.replace(",", "\t"),
    "spaces": table("  step   lr   loss", "{:6} {:10} {:10}"),
    "Excel": "\ufeffsep=;\r\n" + CSV.replace(",", ";").replace("\n", ";;\r\n").replace("e-", "E-"),
    "CR CR LF": CSV.replace("\n", "\r\r\n"),
    "title": "Loss, lr and step of my run\nBatch size,32\n\n" + CSV,
    "letter case": CSV.replace("step,lr,loss", "Global Step,LearningRate,Training Loss (nats)"),
    "empty rows and a footer": CSV.replace("\n", "\n,,\n\n") + "Average,0.1,3\n",
    "a remark": table("lr,step,loss", "{1},{0},{2}") + "stopped by hand\n",
    "newest first": table("step,lr,loss", "{},{},{}", ROWS[::-1]),
    "printed tensors": table("step,lr,loss", '{},[{}],"tensor({}, grad_fn=<MeanBackward0>)"'),
    "no final newline": CSV.rstrip(),
    "zero bytes after a crash": CSV + "\0" * 50,
    "MLflow": table("key,value,step", "lr,{1},{0}\nloss,{2},{0}"),
    "JSON Lines": JSON_LINES,
    "JSON Lines with a comment": "# my run\n" + JSON_LINES,
    "JSON list": json.dumps(RECORDS, indent=2),
    "JSON columns": json.dumps({"step": STEPS, "lr": RATES, "loss": LOSSES, "tags": ["a"]}),
    "nested JSON": json.dumps([{"_step": s, "train": {"lr": [r / 2, r], "loss": str(v)}} for s, r, v in ROWS]),
    "trainer state": json.dumps({"log_history": [*RECORDS, {"step": 1500, "train_loss": 9}], "max_steps": 2000}),
}


@pytest.mark.parametrize("form", SAME_LOG)
def test_every_form_of_a_log_reads_alike(read, form):
    run = read(SAME_LOG[form])
    assert run.steps.tolist() == run.loss.steps.tolist() == STEPS
    assert run.rates == pytest.approx(RATES, rel=1e-12)
    assert run.loss.values.tolist() == LOSSES


@pytest.mark.parametrize("last", ["2000,2.25,1.25e-05", '"2000","2.25","1.25e-05"'])
def test_a_line_cut_anywhere_is_never_misread(read, last):
    whole = "step,loss,lr\n0,3.5,7.25e-05\n500,3.25,5.75e-05\n1000,2.75,4.25e-05\n1500,2.5,2.75e-05\n"
    for cut in range(1, len(last)):
        assert read(whole + last[:cut]).steps.tolist() == STEPS, cut
    assert "half-written" in read(whole + last[:-2]).notes[0]
    assert read(whole + last).rates[-1] == 1.25e-05


def test_a_last_rate_of_zero_is_not_taken_for_a_cut_one(read):
    assert read("step,lr\n0,0.375\n1,0.250\n2,0.125\n3,0").rates[-1] == 0


@pytest.mark.parametrize(
    "text", [JSON_LINES + '{"step": 2000, "lr": 0.', CSV.replace("\n500,", "\n250,0.0500,9,9\n500,")]
)
def test_a_broken_line_is_skipped_with_a_note(read, text):
    run = read(text)
    assert run.steps.tolist() == STEPS
    assert "skipped" in run.notes[0]


def test_a_logged_nan_is_kept_and_an_empty_cell_is_not(read):
    assert str(pairs(read("step,loss\n0,1\n1,\n2,NaN\n3,inf\n4,NA\n5,2\n").loss)) == "{0: 1.0, 2: nan, 3: inf, 5: 2.0}"
    assert str(pairs(read('{"step":0,"loss":NaN}\n{"step":1,"loss":null}\n').loss)) == "{0: nan}"


def test_nan_that_pads_sparse_rows_is_no_loss(read):
    run = read(table("step,lr,loss", "{0},0.1,nan\n{0},nan,{2}"))
    assert (run.loss.values.tolist(), run.steps.tolist()) == (LOSSES, STEPS)


def test_the_last_attempt_stands_after_a_restart(read):
    first, second = ([(step, rate) for step in steps] for steps, rate in ((range(30), 0.1), (range(20, 25), 0.2)))
    run = read(table("step,lr", "{},{}", first + second))
    assert pairs(run.rate) == dict(first[:20] + second)
    assert run.resumes == (ss.runs.Resume(20, replayed=False),)
    assert read(table("step,lr", "{},{}", first + first[20:])).resumes == (ss.runs.Resume(20, replayed=True),)


def test_timm_writes_its_header_again_on_resume(read):
    header, row = "epoch,train_loss,eval_loss,eval_top1,eval_top5,lr", "{0},2.5,3.5,10,20,0.5"
    run = read(table(header, row, [(0,), (1,)]) + table(header, row, [(2,), (3,)]))
    assert (run.unit, run.steps.tolist(), run.resumes) == ("epoch", [0, 1, 2, 3], (ss.runs.Resume(2),))
    assert (run.loss.name, list(run.validation)) == ("train_loss", ["eval_loss"])


@pytest.mark.parametrize(("rates", "first"), [("lr/pg0,lr/pg1,lr/pg2", 1), ("x/lr0,x/lr1,x/lr2", 0)])
def test_ultralytics(read, rates, first):
    names = f"epoch,train/box_loss,train/cls_loss,metrics/mAP50(B),val/box_loss,val/cls_loss,{rates}"
    groups = [(0.07, 0.003), (0.04, 0.006), (0.009, 0.009), (0.008, 0.008), (0.007, 0.007)]
    rows = [names, *(f"{n},1,2,0.5,3,4,{bias},{rest},{rest}" for n, (bias, rest) in enumerate(groups, first))]
    text = "".join(",".join(f"{cell:>23}" for cell in row.split(",")) + "\n" for row in rows)
    run = read(text, steps_per_epoch=100)
    assert pairs(run.rate) == {100 * n: rest for n, (_, rest) in enumerate(groups)}
    assert pairs(run.loss) == dict.fromkeys(range(100, 600, 100), 3)
    assert run.validation["val/box_loss + val/cls_loss"].values.tolist() == [7] * 5


def test_wandb_runs_side_by_side(read):
    header = ",".join(f'"{run} - train/loss{end}"' for run in ("a - b", "c") for end in ("", "__MIN", "__MAX"))
    text = f'"Step",{header}\n"0","1","0","9","2","0","9"\n"1","3","0","9","","",""'
    assert [(run.name, pairs(run.loss)) for run in read(text, ss.runs.read_all)] == [
        ("a - b", {0: 1, 1: 3}),
        ("c", {0: 2}),
    ]
    assert read(text, run="C").name == "c"
    with pytest.raises(ValueError, match="several runs: 'a - b', 'c'"):
        read(text)
    with pytest.raises(ValueError, match=r"no run 'd'\. The runs are 'a - b', 'c'"):
        read(text, run="d")


def test_the_trainers_step_beats_that_of_wandb(read):
    run = read(
        "_step,_runtime,train/global_step,train/learning_rate,train/loss,train/train_loss\n0,3,10,0.1,2,\n1,4,20,0.1,1,9\n"
    )
    assert pairs(run.loss) == {10: 2, 20: 1}


def test_runs_one_below_another(read):
    runs = read("run,step,lr\nx,0,1\ny,0,2\nx,1,3\n", ss.runs.read_all)
    assert [(run.name, pairs(run.rate)) for run in runs] == [("x", {0: 1, 1: 3}), ("y", {0: 2})]


def test_steps_that_start_again_each_epoch(read):
    run = read(
        table("epoch,step,lr", "{},{},0.1", [(epoch, step) for epoch in (1, 2, 3) for step in (0, 10, 20)]),
        steps_per_epoch=25,
    )
    assert run.steps.tolist() == [25 + step for step in (-25, -15, -5, 0, 10, 20, 25, 35, 45)]
    assert run.resumes == ()


def test_validation_without_a_step_belongs_to_the_row_before(read):
    assert pairs(read(JSON_LINES + '{"val_loss": 3}\n').validation["val_loss"]) == {1500: 3}


def test_columns_named_by_hand(read):
    run = read("tick,eta,Cost,loss\n5,0.1,2,7\n", step="tick", rate="eta", loss="cost")
    assert (pairs(run.rate), pairs(run.loss)) == ({5: 0.1}, {5: 2})
    assert pairs(read("lr,loss\n0.1,2\n\n0.2,1\n", step="row").rate) == {0: 0.1, 1: 0.2}


def test_settings_beside_the_rate_are_not_groups(read):
    run = read("step,lr-Adam,lr-Adam-momentum,max_lr,lr_scheduler,loss_scale,loss\n0,0.1,0.9,1,cosine,65536,2\n")
    assert (list(run.groups), run.loss.name) == (["lr-Adam"], "loss")


def test_lightning_groups_may_have_any_name(read):
    run = read("step,lr-AdamW/base,lr-AdamW/no_decay,lr-AdamW/base-weight_decay\n0,0.1,0.2,0.5\n")
    assert (list(run.groups), run.rates.tolist()) == (["lr-AdamW/base", "lr-AdamW/no_decay"], [0.2])


def test_the_newest_checkpoint_of_a_folder(tmp_path):
    for step in (500, 1000):
        (folder := tmp_path / f"checkpoint-{step}").mkdir()
        (folder / "trainer_state.json").write_text(json.dumps({"log_history": RECORDS[: step // 500 + 1]}))
    assert ss.runs.read(tmp_path).last_step == 1000


def test_a_folder_of_several_files_lists_them(tmp_path):
    for name in ("a.csv", "b.csv"):
        (tmp_path / name).write_text(CSV)
    with pytest.raises(ValueError, match=r"'a\.csv', 'b\.csv'"):
        ss.runs.read(tmp_path)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("step,a,b\n0,1,2\n", {}, "rate or a loss.*'step', 'a', 'b'"),
        ("lr,loss\n1,2\n", {}, "step or an epoch.*'lr', 'loss'"),
        ("step,lr,learning_rate\n0,1,2\n", {}, "could be the rate: 'lr', 'learning_rate'"),
        ("step,g_loss,d_loss\n0,1,2\n", {}, "could be the loss: 'g_loss', 'd_loss'"),
        (CSV, {"rate": "eta"}, "no column 'eta'.*'step', 'lr', 'loss'"),
        (CSV.replace("2.25", "about 2"), {}, "'about 2' in data row 2"),
        (CSV.replace("0.0003", "-0.0003"), {}, "no learning rate"),
        (CSV.replace(".", ","), {}, "commas mark both columns and decimals"),
        ('step,loss\n0,"1,234"\n', {}, "decimals or thousands"),
        (CSV.encode("utf-16-le"), {}, "not UTF-8"),
        ("", {}, "empty"),
        ("step,lr,loss\n", {}, "Nothing has been logged"),
        ("1,2,3\n4,5,6\n", {}, "No row of column names"),
        (SAME_LOG["JSON list"][:-30], {}, "cut short"),
        pytest.param("[" * 100_000, {}, "nested too deeply", id="deep"),
        pytest.param("step," * 30_000 + "\n1,2\n", {}, "limit is 20,000", id="wide"),
    ],
)
def test_bad_input_names_its_cause(read, text, options, message):
    with pytest.raises(ValueError, match=message):
        read(text, **options)


PIECES = [
    "step",
    "lr",
    "loss",
    "epoch",
    "run",
    "nan",
    "1",
    "0.5",
    "-",
    "e",
    ",",
    ",",
    ";",
    "\n",
    "\n",
    '"',
    " - ",
    "{",
    "[",
    ":",
]


@settings(max_examples=150)
@given(st.sampled_from([CSV, JSON_LINES, ""]), st.lists(st.sampled_from(PIECES), max_size=12), st.integers(0, 120))
def test_damage_gives_a_run_or_a_message(tmp_path_factory, text, pieces, place):
    (path := tmp_path_factory.getbasetemp() / "damaged").write_text(text[:place] + "".join(pieces) + text[place:])
    try:
        runs = ss.runs.read_all(path)
    except ValueError as error:
        message = str(error)
        assert message.startswith(str(path))
        assert message.endswith(".")
    else:
        assert all(np.all(np.diff(run.steps) > 0) for run in runs)


def test_only_event_files_need_the_extra(tmp_path):
    (tmp_path / "log.csv").write_text(CSV)
    code = """
import sys; sys.modules["tensorboard"] = None
import stepsize as ss
print(ss.runs.read("log.csv").last_step)
ss.runs.read("events.out.tfevents.1")
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=tmp_path)
    assert done.stdout == "1500\n"
    assert "logs extra" in done.stderr
