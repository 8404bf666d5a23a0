"""A training function named as FILE.py:FUNCTION."""

import importlib.util
import sys
from collections.abc import Sequence
from contextlib import nullcontext
from pathlib import Path
from types import ModuleType
from typing import Any

from stepsize.schedules.arguments import unknown
from stepsize.search.commands.program import Program
from stepsize.search.commands.watch import Watch
from stepsize.search.journal import identity
from stepsize.trials import processes
from stepsize.trials.trial import Trial


class Target(Program):
    """Imports its file where it is first needed, so it reaches other processes as just a path and a name.

    The working folder is watched during its trials, except for the `unwatched` paths.
    """

    def __init__(self, path: Path, name: str, unwatched: Sequence[Path] = ()) -> None:
        self.path, self.name = path, name
        self.entry_files = [path]
        self._watch = Watch(Path.cwd(), self.entry_files, unwatched)

    @classmethod
    def parse(cls, text: str, unwatched: Sequence[Path] = ()) -> Target:
        """Read `FILE.py:FUNCTION`, without running the file."""
        file, _, name = text.rpartition(":")
        if not (file.endswith(".py") and name.isidentifier()):
            raise ValueError(
                f"Expected FILE.py:FUNCTION, such as train.py:train, not {text!r}. A command goes after --."
            )
        if not Path(file).is_file():
            raise ValueError(f"There is no file {file} in {Path.cwd()}.")
        return cls(Path(file).resolve(), name, unwatched)

    def load(self) -> ModuleType:
        """Import the file as `python FILE.py` would find its neighbours, but not as `__main__`."""
        name = self.path.stem
        if name in sys.modules and getattr(sys.modules[name], "__file__", None) != str(self.path):
            name = f"_target_{name}"
        if name not in sys.modules:
            spec: Any = importlib.util.spec_from_file_location(name, self.path)
            sys.path.insert(0, str(self.path.parent))
            processes.command_line[:] = processes.command_line or sys.argv
            sys.argv[:] = [str(self.path)]  # The file may parse arguments of its own.
            sys.modules[name] = importlib.util.module_from_spec(spec)
            try:
                spec.loader.exec_module(sys.modules[name])
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]

    def check(self) -> None:
        """Raise if the file has no such function."""
        module = self.load()
        if not callable(getattr(module, self.name, None)):
            own = [name for name, item in vars(module).items() if getattr(item, "__module__", "") == module.__name__]
            raise unknown(f"function in {self.path.name}", self.name, own or ["(it defines none)"])

    def __call__(self, trial: Trial) -> Any:
        """Run the function."""
        with nullcontext() if processes.rank() or not trial.scratch else self._watch.during(trial):
            return getattr(self.load(), self.name)(trial)

    def identity(self) -> dict[str, str]:
        """Digest the file."""
        return identity.of_files(self.entry_files)
