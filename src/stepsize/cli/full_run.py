"""`stepsize tune --run`: the full run, once the search has chosen its settings."""

import shutil
import subprocess
import sys
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from stepsize.cli import common, running

if TYPE_CHECKING:
    from stepsize.search import Command, TuneResult
    from stepsize.search.commands.target import Target


def check_folder(out: Path, force: bool) -> None:
    """Refuse, before the search, a folder whose files the run could overwrite or resume from."""
    if out.exists() and not (out.is_dir() and (force or not any(out.iterdir()))):
        common.fail(f"{out} is no empty folder: choose another with --out, or pass --force to let the run use it.")


def run(result: TuneResult, train: Command | Target, out: Path, *, quiet_stdout: bool) -> None:
    """Run the job in full with `out` for its folder, unless a trial has done so already."""
    from stepsize.search import Command
    from stepsize.trials import processes

    kept, (low, high) = result.kept, result.interval or (0, 0)
    if processes.share(bool(kept and low <= kept.trial.peak <= high and kept.trial.values == result.values)):
        if kept:
            shutil.copytree(kept.folder, out, dirs_exist_ok=True, symlinks=True)
            typer.echo(f"Trial {kept.trial.number} was such a run already, so its files are now in {out}.", err=True)
        return
    trial = result.trial(out.resolve())
    if processes.rank() == 0:
        typer.echo("Starting the full run.", err=True)
    if isinstance(train, Command):
        arguments = train.filled(trial, str(trial.dir) if "dir" in train.placeholders else "")
        if code := subprocess.run(arguments, cwd=train.folder, stdout=sys.stderr if quiet_stdout else None).returncode:
            common.fail(f"The full run ended with exit code {code}.", common.Exit.FAILED)
        return
    with running.users_code():
        score = train(trial)
    if processes.rank() == 0:
        typer.echo(f"The full run returned {score!r:.200}.", err=True)
