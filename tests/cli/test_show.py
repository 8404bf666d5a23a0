import json

import numpy as np
import pytest
from typer.testing import CliRunner

import stepsize as ss
from stepsize.cli import app


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def show(*arguments):
    return CliRunner().invoke(app, ["show", *arguments])


def test_it_draws_several_schedules_with_their_key_values():
    ss.save(ss.wsd(2), "wsd.toml")
    shown = show("linear(1, warmup=1ep)", "wsd.toml", "--steps", "10ep", "--steps-per-epoch", "100").stdout
    assert shown.isascii()
    assert shown.splitlines()[0].split()[:2] == ["2", "|" + "o" * shown.splitlines()[0].count("o")]
    assert "warmup 100" in shown
    assert "cooldown start 800" in shown


def test_json_and_files(tmp_path):
    done = show("linear(1)", "--steps", "1e3", "--json", "--csv", "s.csv", "--plot", "s.png")
    assert json.loads(done.stdout)[0]["last"] == 0.001
    table = np.loadtxt("s.csv", delimiter=",", skiprows=1)
    np.testing.assert_allclose(table, [[t, 1 - t / 1000] for t in range(1000)])
    assert (tmp_path / "s.png").read_bytes().startswith(b"\x89PNG")
    assert show("constant(1)", "--csv", "s.csv").exit_code == 2
    assert len(np.loadtxt("s.csv", delimiter=",", skiprows=1)) == 1000


@pytest.mark.parametrize(("text", "message"), [("cosin(1)", "did you mean"), ("gone.json", "No such file")])
def test_bad_input(text, message):
    done = show(text)
    assert (done.exit_code, done.stdout) == (2, "")
    assert message in done.stderr


@pytest.mark.parametrize("command", ["tune", "range-test", "report", "show", "inspect", "forecast"])
def test_help_has_an_example(command):
    assert f"  stepsize {command} " in CliRunner().invoke(app, [command, "--help"]).stdout
