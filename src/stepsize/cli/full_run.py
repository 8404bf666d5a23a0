"""`stepsize tune --run`: the full run, once the search has chosen its settings."""

import io
import math
import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

import typer

from stepsize.cli import common, running

if TYPE_CHECKING:
    from stepsize.search import Command, TuneResult
    from stepsize.search.commands.target import Target
    from stepsize.trials import Trial
    from stepsize.trials.record import TrialRecord


def check_folder(out: Path, force: bool) -> None:
    """Refuse, before the search, a folder whose files the run could overwrite or resume from."""
    if out.exists() and not (out.is_dir() and (force or not any(out.iterdir()))):
        common.fail(f"{out} is no empty folder: choose another with --out, or pass --force to let the run use it.")


def mark(journal: Path) -> Path:
    """Return the file that stands while a search's full run is unfinished, so that the search is not repeated."""
    return Path(f"{journal}.running")


def run(result: TuneResult, train: Command | Target, out: Path, journal: Path | None, *, quiet_stdout: bool) -> None:
    """Run the job in full with `out` for its folder, unless a trial has done so already."""
    from stepsize.search import Command
    from stepsize.trials import processes

    # A function may save only when its trial is no scratch run, while a command cannot tell.
    if isinstance(train, Command) and (kept := result.kept) and _is_as_advised(kept.trial, result):
        shutil.copytree(kept.folder, out, dirs_exist_ok=True, symlinks=True)
        typer.echo(f"Trial {kept.trial.number} was such a run already, so its files are now in {out}.", err=True)
        return
    trial, is_first = result.trial(out.resolve()), processes.rank() == 0
    if is_first:
        typer.echo("Starting the full run.", err=True)
    if is_first and journal:
        mark(journal).touch()
    if isinstance(train, Command):
        score = _run_command(train, trial, sys.stderr if quiet_stdout else sys.stdout)
    else:
        with running.users_code():
            returned = train(trial)
        score = None if returned is None else _score(returned, result.metric)
    if is_first and journal:
        mark(journal).unlink(missing_ok=True)
    if score is not None and not math.isfinite(score):
        common.fail("The full run diverged: try a third of the peak, or train under a guard.", common.Exit.FAILED)
    if is_first and score is not None:
        typer.echo(f"The full run scored {score:.6g}.", err=True)


def _is_as_advised(trial: TrialRecord, result: TuneResult) -> bool:
    low, high = result.interval or (0, 0)
    return low <= trial.peak <= high and (trial.recipe, trial.values) == (result.recipe, result.values)


def _score(returned: object, metric: str | None) -> float | None:
    from stepsize.trials.record import score_of

    with suppress(TypeError, ValueError):
        return score_of(returned, metric)
    return None


def _run_command(command: Command, trial: Trial, screen: TextIO) -> float | None:
    """Pass the output through, and return the score in it, if any."""
    from stepsize.search.commands import placeholders
    from stepsize.search.commands.result_files import read_score
    from stepsize.search.commands.scores import ScoreError, ScoreReader

    folder, reader = (
        str(trial.dir) if "dir" in command.placeholders else "",
        ScoreReader(command.metric, command.pattern),
    )
    environment = {"PYTHONUNBUFFERED": "1", **os.environ}
    arguments = command.filled(trial, folder)
    with subprocess.Popen(
        arguments, cwd=command.folder, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as process:
        assert process.stdout
        for line in io.TextIOWrapper(process.stdout, errors="replace", newline=""):
            print(line, end="", file=screen, flush=True)
            reader.take(line, 0)
    if process.returncode:
        common.fail(f"The full run ended with exit code {process.returncode}.", common.Exit.FAILED)
    with suppress(ScoreError, OSError):
        if not command.result_file:
            return reader.score()
        path = command.folder / placeholders.fill(command.result_file, trial, folder)
        return read_score(path, command.metric, command.pattern)
    return None
