"""Console logs and JSON Lines as people really save them."""

import json
import math
import re

import pytest

import stepsize as ss
from stepsize.runs.logs.formats import console, json_text

STEPS = list(range(20, 1001, 20))
RATE = ss.cosine(4e-4, warmup=100, floor=1e-5).over(1000)


def loss(t):
    return 2 + 3 * math.exp(-t / 200)


CONSOLE = "".join(f"step {t} loss {loss(t):.4f} lr {RATE(t):.4e}\n" for t in STEPS)
JSON_LINES = "".join(json.dumps({"step": t, "loss": loss(t), "lr": RATE(t)}) + "\n" for t in STEPS)


def before_line(number, insert):
    return lambda text: "".join(insert * (n == number) + line for n, line in enumerate(text.splitlines(True)))


EITHER = {
    "a title that names columns": before_line(0, "Training log: step, lr, loss\n"),
    "settings as JSON": before_line(0, '{"batch_size": 32}\n'),
    "settings as indented JSON": before_line(0, '{\n  "batch_size": 32\n}\n'),
    "a closing word": lambda text: text + "Done.\nIt took 3 s\n",
    "two files joined": before_line(9, "\ufeff"),
    "zero bytes from a crash": before_line(3, "\0" * 50),
    "no final newline": str.rstrip,
}
PRINTED = {
    "decimal commas": lambda text: text.replace(".", ","),
    "minus signs": lambda text: text.replace("-", "−"),
    "tabs": lambda text: text.replace(" ", "\t"),
}


@pytest.fixture
def read(tmp_path):
    def read(text):
        (path := tmp_path / "train.log").write_text(text, encoding="utf-8")
        return ss.runs.read(path)

    return read


@pytest.mark.parametrize(
    "text",
    [
        *(pytest.param(change(CONSOLE), id=f"console, {name}") for name, change in (EITHER | PRINTED).items()),
        *(pytest.param(change(JSON_LINES), id=f"JSON Lines, {name}") for name, change in EITHER.items()),
    ],
)
def test_the_result_is_that_of_the_clean_file(read, text):
    run = read(text)
    assert run.steps.tolist() == run.loss.steps.tolist() == STEPS
    assert run.rates == pytest.approx(RATE(STEPS), rel=1e-4)
    assert run.loss.values == pytest.approx([loss(t) for t in STEPS], rel=1e-4)


def test_a_printed_line_cut_anywhere_is_never_misread(read):
    last = "step 1020 loss 2.0183 lr 1.0000e-05"
    for cut in range(len("step 1020 loss 2"), len(last)):
        run = read(CONSOLE + last[:cut])
        assert (run.last_step, "half-written" in run.notes[0]) == (1000, True), cut


@pytest.mark.parametrize("count", [5, 50])
def test_marks_between_thousands(read, count):
    run = read("".join(f"step {t} loss {600 * loss(t):,.2f}\n" for t in STEPS[:count]))
    assert run.loss.values == pytest.approx([600 * loss(t) for t in STEPS[:count]], abs=0.01)


@pytest.mark.parametrize("space", ["\u00a0", "\t"])
def test_a_running_mean_after_any_space(read, space):
    run = read(re.sub("(?m)$\n", f"\nTest: Loss{space}9.0{space}(3.5)\n", CONSOLE))
    assert set(run.validation["test Loss"].values) == {3.5}


def test_blocks_of_json_lines_of_any_kind_join_up(read, monkeypatch):
    monkeypatch.setattr(json_text, "_BLOCK", 300)
    rows = [{"step": t, "loss": loss(t), "mode": "train"} for t in STEPS]
    rows[0]["loss"], rows[12]["loss"], rows[24]["val_loss"], rows[36]["loss"] = 5, math.nan, 3.5, None
    lines = [*map(json.dumps, rows)]
    lines[44] = lines[44][:20]
    run = read("\n".join(lines))
    expected = {row["step"]: row["loss"] for row in rows if row not in (rows[36], rows[44])}
    assert dict(zip(run.loss.steps.tolist(), run.loss.values, strict=True)) == pytest.approx(expected, nan_ok=True)
    assert run.validation["val_loss"].steps.tolist() == [STEPS[24]]
    assert "first at line 45" in run.notes[0]


def test_blocks_of_printed_lines_join_up(read, monkeypatch):
    monkeypatch.setattr(console, "_BLOCK", 7)
    assert read(CONSOLE).loss.values == pytest.approx([loss(t) for t in STEPS], rel=1e-4)
