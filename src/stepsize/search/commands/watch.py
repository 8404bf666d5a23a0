"""Keeping trials from changing the user's files, and from seeing each other's.

Trials may run in other processes, so what is known lies on disk, behind a lock. A trial keeps that lock, and so runs
alone, until one has shown that it leaves nothing in the working folder.
"""

import json
import os
import shutil
import sys
import tempfile
import time
import uuid
import weakref
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock
import msgspec

from stepsize.search.commands.tidying import WorkingFolder
from stepsize.search.journal.identity import digest
from stepsize.trials.running import TrialFailedError
from stepsize.trials.trial import Trial, TrialNotObeyedError

HOME = ".stepsize"
_STATE = "state"


class _State(msgspec.Struct):
    folder: WorkingFolder
    started: int = 0
    unchecked: int = 0
    """Trials that have started, and after which the folder has not been checked."""
    may_overlap: bool = False
    littering_steps: int = 0
    """The length at which a trial last left something. Shorter ones prove nothing: they may not reach a checkpoint."""


def make_home(folder: Path) -> Path:
    """Create the place for our own files in a working folder."""
    (home := folder / HOME).mkdir(exist_ok=True)
    if not (home / ".gitignore").exists():
        (home / ".gitignore").write_text("*\n")
    return home


class Watch:
    """Watches a working folder during the trials of one search.

    Args:
        folder: The working folder.
        entry_files: The job's scripts and settings, wherever they lie.
        unwatched: Paths that may change.
    """

    def __init__(self, folder: Path, entry_files: Iterable[Path], unwatched: Iterable[str | Path]) -> None:
        self._folder = folder
        self._unwatched: set[str] = set()
        self.unwatch(unwatched)
        named = (path.relative_to(folder) if path.is_relative_to(folder) else path for path in entry_files)
        self._entry_files = [path.as_posix() for path in named if path.as_posix() not in self._unwatched]
        self._name = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"
        self._base = folder if os.access(folder, os.W_OK) else Path(tempfile.gettempdir())
        self._own = self._base / HOME / f"watch-{self._name}"
        weakref.finalize(self, _remove_if_checked, self._own)

    def unwatch(self, paths: Iterable[str | Path]) -> None:
        """Let some paths change. This holds from the next search on."""
        self._unwatched |= {Path(os.path.relpath(self._folder / path, self._folder)).as_posix() for path in paths}

    @contextmanager
    def during(self, trial: Trial) -> Iterator[None]:
        """Surround a trial. The real run is free to write anywhere.

        Raises:
            TrialNotObeyedError: A file of the user's has changed.
            TrialFailedError: The trial may have seen another's files, and must run again.
        """
        if not trial.scratch or "." in self._unwatched:
            yield
            return
        with ExitStack() as held:
            gate = self._lock("gate")
            held.enter_context(gate)
            with self._state() as state:
                if state.unchecked:
                    self._check(state, trial, completed=False)
                else:
                    state.folder.take_stock()
                if state.folder.problem:
                    raise TrialNotObeyedError(state.folder.problem)
                alone = not (state.may_overlap and state.unchecked)
                state.started, state.unchecked = state.started + 1, state.unchecked + 1
            before = state
            if before.may_overlap:
                running = self._lock(f"running-{before.started}")
                running.acquire()
                held.close()
                held.callback(running.release)
            error: BaseException | None = None
            try:
                yield
            except BaseException as raised:
                error = raised
            if before.may_overlap:
                held.close()
            with gate, self._state() as state:
                self._check(state, trial, completed=error is None)
                state.unchecked -= 1
                littered = state.folder.times_littered > before.folder.times_littered
                if error is None:
                    state.folder.has_been_used = True
                    state.may_overlap |= not littered and trial.steps >= state.littering_steps
        if (problem := state.folder.problem) and isinstance(error, Exception | SystemExit | None):
            raise TrialNotObeyedError(problem) from None
        if problem:
            print(problem, file=sys.stderr)
        shared = littered and not (alone and state.started == before.started)
        misjudged = state.folder.times_misjudged > before.folder.times_misjudged
        if (shared or misjudged) and isinstance(error, Exception | None):
            raise TrialFailedError("it may have seen files that another trial left in the working folder.")
        if error:
            raise error

    @contextmanager
    def sole_use(self, result_file: Path) -> Iterator[None]:
        """Refuse a result file that another trial is using."""
        try:
            lock = self._lock(f"result-{digest(str(result_file))}").acquire(blocking=False)
        except filelock.Timeout:
            raise TrialNotObeyedError(shared_result(str(result_file))) from None
        with lock:
            yield

    def close(self) -> None:
        """Tidy up after trials that were killed, and remove the copies. A later trial begins a new watch."""
        if (self._own / _STATE).exists():
            with self._lock("gate"), self._state() as state:
                if state.unchecked and state.folder.is_disturbed():
                    known = state.folder.problem
                    self._wait_for_trials()
                    state.folder.tidy(0, completed=False)
                    if state.folder.problem != known:
                        print(state.folder.problem, file=sys.stderr)
                state.unchecked = 0
        _remove_if_checked(self._own)

    def _check(self, state: _State, trial: Trial, *, completed: bool) -> None:
        if state.folder.is_disturbed():
            self._wait_for_trials()
            littered = state.folder.times_littered
            state.folder.tidy(trial._schedule.peak or 0, completed=completed)
            if state.folder.times_littered > littered:
                state.may_overlap, state.littering_steps = False, trial.steps

    def _wait_for_trials(self) -> None:
        for path in self._own.glob("running-*"):
            with filelock.FileLock(path):
                pass

    def _lock(self, name: str) -> filelock.BaseFileLock:
        make_home(self._base)
        self._own.mkdir(mode=0o700, exist_ok=True)
        return filelock.FileLock(self._own / name)

    @contextmanager
    def _state(self) -> Iterator[_State]:
        """Load the state, and save it afterwards. The caller holds the gate."""
        path = self._own / _STATE
        if path.exists():
            state = _load(path)
        else:
            places = self._folder, self._own / "copies", self._base / HOME / "set-aside" / self._name
            root, copies, aside = map(str, places)
            state = _State(WorkingFolder(root, copies, aside, self._entry_files, set(self._unwatched)))
        try:
            yield state
        finally:
            path.with_suffix(".new").write_text(json.dumps(msgspec.to_builtins(state)))
            path.with_suffix(".new").replace(path)


def shared_result(result_file: str) -> str:
    """Say why trials that run at once cannot have the same result file."""
    return (
        f"Trials that run at once would all write {result_file}, and read each other's scores. Put it in the "
        f"trial's own folder, as {{dir}}/{Path(result_file).name}, or use one worker."
    )


def _load(path: Path) -> _State:
    return msgspec.convert(json.loads(path.read_text()), _State)  # msgspec's codecs refuse names that are not UTF-8.


def _remove_if_checked(own: Path) -> None:
    """Remove a watch's files, unless a trial was cut off: the copies may then be all that is left of a file."""
    state = own / _STATE
    if not own.exists() or (state.exists() and _load(state).unchecked):
        return
    shutil.rmtree(own, ignore_errors=True)
    with suppress(OSError):
        if [path.name for path in own.parent.iterdir()] == [".gitignore"]:
            shutil.rmtree(own.parent)
