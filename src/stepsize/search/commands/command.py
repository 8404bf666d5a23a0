"""Any program as a training function."""

import os
import re
import shutil
import subprocess
import sys
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from stepsize.schedules.arguments import unknown
from stepsize.search.commands.scores import read_metric
from stepsize.search.journal import identity
from stepsize.trials.running import TrialFailedError
from stepsize.trials.trial import LOG, Trial, TrialNotObeyedError

PLACEHOLDERS = ("peak", "steps", "warmup", "seed", "schedule", "dir")
_PLACEHOLDER = re.compile(r"(?<!\$)\{(\w+)\}")
_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_LOG_LINES_SHOWN = 20


@dataclass(frozen=True)
class Command:
    """A training function that runs a program, never through a shell, and reads its score.

    Args:
        arguments: The program and its arguments, with the placeholders `{peak}`, `{steps}`, `{warmup}`,
            `{seed}`, `{schedule}` and `{dir}`.
        metric: The score's name in the output. Left out, the last line is the score.
        result_file: A file to read the score from instead; it may hold placeholders.
        timeout: Seconds after which an attempt counts as failed.
        folder: Where the program runs.
    """

    arguments: Sequence[str]
    metric: str | None = None
    result_file: str | None = None
    timeout: float | None = None
    folder: Path = Path()

    def __post_init__(self) -> None:
        if isinstance(self.arguments, str) or not self.arguments:
            raise ValueError("A command is a list: the program, and then each of its arguments.")
        object.__setattr__(self, "folder", self.folder.resolve())
        for name in (used := self.placeholders) - set(PLACEHOLDERS):
            raise unknown("placeholder", name, PLACEHOLDERS)
        if not used & {"peak", "schedule"}:
            raise ValueError("The command has no {peak} or {schedule}, so every trial would run at the same rate.")
        if not used & {"steps", "schedule"}:
            raise ValueError("The command has no {steps} or {schedule}, so every trial would run at full length.")
        if not (shutil.which(program := self.arguments[0]) or shutil.which(self.folder / program)):
            raise ValueError(f"Cannot find the program {program!r}: check its name, and that it is executable.")

    @property
    def placeholders(self) -> set[str]:
        """The placeholders that the command uses."""
        return {name for argument in self.arguments for name in _PLACEHOLDER.findall(argument)}

    def filled(self, trial: Trial, folder: str) -> list[str]:
        """Return the arguments for a trial."""
        return [_fill(argument, trial, folder) for argument in self.arguments]

    def __call__(self, trial: Trial) -> float:
        """Run the program for one trial, keeping its output in the trial's folder."""
        log = trial.dir / LOG
        source = self.folder / _fill(self.result_file, trial, str(trial.dir)) if self.result_file else log
        before = source.stat().st_mtime_ns if source != log and source.exists() else None
        with (
            log.open("wb") as output,
            subprocess.Popen(
                [sys.executable, "-P", _SUPERVISOR, *self.filled(trial, str(trial.dir))],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=self.folder,
                env={"PYTHONUNBUFFERED": "1", **os.environ},
                start_new_session=True,  # Ctrl-C reaches the search alone, which then closes the pipe.
            ) as supervisor,
        ):
            try:
                problem = f"it exited with code {code}" if (code := supervisor.wait(self.timeout)) else None
            except subprocess.TimeoutExpired:
                problem = f"it ran past the limit of {self.timeout:g} s"
        if problem:
            raise TrialFailedError(f"{problem}.\n{_tail(log)}")
        try:
            if not source.exists() or source.stat().st_mtime_ns == before:
                raise ValueError(f"The command did not write {source}.")
            return read_metric(source, self.metric)
        except ValueError as error:
            raise TrialNotObeyedError(f"{error}\n{_tail(log)}") from None

    def identity(self) -> dict[str, str]:
        """Digest the command, and the scripts that it names."""
        scripts = [path for word in self.arguments if word.endswith(".py") and (path := self.folder / word).is_file()]
        return {"the command": identity.digest([*self.arguments, self.result_file]), **identity.of_files(scripts)}


def _fill(text: str, trial: Trial, folder: str) -> str:
    schedule = trial.schedule
    values = (trial.peak, trial.steps, schedule.warmup_steps, trial.seed, schedule, folder)
    known = dict(zip(PLACEHOLDERS, values, strict=True))
    return _PLACEHOLDER.sub(lambda match: str(known.get(match[1], match[0])), text)


def _tail(log: Path) -> str:
    with log.open(encoding="utf-8", errors="replace") as file:
        lines = deque(file, _LOG_LINES_SHOWN)
    return f"The end of {log}:\n" + "".join(f"  {line.rstrip():.500}\n" for line in lines)
