"""The durable record of a search: a header, then one line of JSON for each round and finished trial."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import filelock
import msgspec

from stepsize.search.settings import Settings
from stepsize.trials.record import Request, TrialRecord

FORMAT = 1
LARGEST_JOURNAL = 100_000_000
_OPENING = b'{"stepsize_journal":'
_ROOM_A_TRIAL = 4096


class JournalError(ValueError):
    """A journal cannot serve this search."""


class JournalMismatchError(JournalError):
    """A journal was written for another job or other settings."""


class _Header(msgspec.Struct):
    stepsize_journal: int
    settings: dict[str, Any] = {}
    job: dict[str, str] = {}


class _Entry(msgspec.Struct, omit_defaults=True):
    round: list[Request] = []
    trial: TrialRecord | None = None
    changes_itself: list[str] = []
    """Parts of the job's fingerprint that running a trial alters, such as its own output files."""
    finished: bool = False


@dataclass
class Contents:
    """What a journal holds."""

    settings: Settings
    job: dict[str, str]
    requests: list[Request] = field(default_factory=list)
    trials: dict[int, TrialRecord] = field(default_factory=dict)
    finished: bool = False


def _decode(path: Path) -> tuple[Contents | None, int]:
    """Return the contents, and where the last whole line ends. A torn last line is left out."""
    if path.stat().st_size > LARGEST_JOURNAL:
        raise JournalError(f"{path} is too large for a journal: the limit is {LARGEST_JOURNAL:,} bytes.")
    data = path.read_bytes().rstrip(b" \0\r\n")
    opening = data.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not _OPENING.startswith(opening[: len(_OPENING)]):
        raise JournalError(f"{path} is not a stepsize journal, and is left as it is: choose another path.")
    contents, end, lines = None, len(data) - len(opening), opening.splitlines(keepends=True)
    for number, line in enumerate(lines, start=1):
        try:
            if contents is None:
                contents = _read_header(path, msgspec.json.decode(line, type=_Header))
            elif line.strip():
                _take(contents, msgspec.json.decode(line, type=_Entry))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, KeyError, TypeError) as error:
            if number == len(lines):
                break
            fix = "delete that line to go on" if contents else "restore the file, or choose another path"
            raise JournalError(f"Line {number} of {path} is damaged ({error}): {fix}.") from None
        end += len(line)
    return contents, end


def _read_header(path: Path, header: _Header) -> Contents:
    if header.stepsize_journal != FORMAT:
        raise JournalError(f"{path} has format {header.stepsize_journal}: upgrade stepsize to read it.")
    return Contents(Settings.from_data(header.settings), header.job)


def _take(contents: Contents, entry: _Entry) -> None:
    contents.requests += entry.round
    contents.finished = entry.finished
    if entry.trial:
        contents.trials[entry.trial.number] = entry.trial
    for name in entry.changes_itself:
        contents.job.pop(name, None)


def read(path: str | os.PathLike[str]) -> Contents:
    """Read a journal, also one that a search is still writing."""
    contents, _ = _decode(Path(path))
    if contents is None:
        raise JournalError(f"{path} holds no search yet.")
    return contents


class Journal:
    """A journal that is open for one search, and locked against others.

    Disk space for a round's results is taken before the round starts, so a full disk stops the search
    while no finished trial can be lost.
    """

    def __init__(self, path: Path, settings: Settings, job: Mapping[str, str], *, same_job: bool) -> None:
        self.path = path
        self.trial_folders = Path(f"{path.resolve()}.trials")
        path.parent.mkdir(parents=True, exist_ok=True)
        self._lock = filelock.FileLock(f"{path.resolve()}.lock", thread_local=False)
        try:
            self._lock.acquire(blocking=False)
        except filelock.Timeout:
            raise JournalError(f"{path} is in use by another search: wait for it, or choose another path.") from None
        try:
            stored, self._end = _decode(path) if path.exists() else (None, 0)
            if stored and stored.trials:
                self._check(stored, settings, {} if same_job else job)
            elif not stored or stored.settings != settings or stored.job != job:  # Nothing there is worth keeping.
                stored, self._end = None, 0
            self._file = path.open("r+b" if path.exists() else "w+b", buffering=0)
            self._file.truncate(self._end)
            self._room_end = self._end
            self.contents = stored or Contents(settings, dict(job))
            if stored is None:
                self._write(msgspec.json.encode(_Header(FORMAT, settings.to_data(), dict(job))))
            else:
                self._file.seek(self._end - 1)
                if self._file.read(1) != b"\n":
                    self._write(b"")
        except BaseException:
            self._lock.release()
            raise

    def _check(self, stored: Contents, settings: Settings, job: Mapping[str, str]) -> None:
        fresh = "To start afresh, delete it or choose another path."
        for name in Settings.__dataclass_fields__:
            if (old := getattr(stored.settings, name)) != (new := getattr(settings, name)):
                raise JournalMismatchError(f"{self.path} is from a search with {name}={old!r}, not {new!r}. {fresh}")
        if job and (changed := [name for name, digest in stored.job.items() if job.get(name) != digest]):
            raise JournalMismatchError(
                f"{self.path} is from another job, or the job was edited: {', '.join(changed[:3])} changed. {fresh} "
                "If the change cannot affect the scores, pass same_job=True (--same-job)."
            )

    def add_round(self, requests: Sequence[Request]) -> None:
        """Record the trials that are about to start."""
        self._write(msgspec.json.encode(_Entry(round=list(requests))))

    def add_trial(self, trial: TrialRecord, changes_itself: Sequence[str] = ()) -> None:
        """Record a finished trial."""
        self._write(msgspec.json.encode(_Entry(trial=trial, changes_itself=list(changes_itself))))

    def finish(self) -> None:
        """Record that the plan has run to its end."""
        self._write(msgspec.json.encode(_Entry(finished=True)))

    def make_room(self, trials: int) -> None:
        """Take the disk space for this many results, as blanks that they will overwrite."""
        if (missing := self._end + (trials + 1) * _ROOM_A_TRIAL - self._room_end) > 0:
            self._put(self._room_end, b" " * missing)

    def _write(self, line: bytes) -> None:
        self._put(self._end, line + b"\n")
        self._end += len(line) + 1

    def _put(self, position: int, data: bytes) -> None:
        try:
            self._file.seek(position)
            written = 0
            while written < len(data):
                written += self._file.write(data[written:])
            os.fsync(self._file.fileno())
        except OSError as error:
            advice = "Its finished trials are safe: free some space, and run the same search again"
            raise OSError(error.errno, f"{error.strerror}. {advice}", str(self.path)) from None
        self._room_end = max(self._room_end, position + len(data))

    def close(self) -> None:
        """Give back the unused space and the lock."""
        if not self._file.closed:
            with self._file:
                self._file.truncate(self._end)
            self._lock.release()
