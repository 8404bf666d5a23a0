"""The durable record of a search: a header, then one line of JSON for each round and finished trial."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from io import FileIO
from pathlib import Path
from typing import Any

import filelock
import msgspec

from stepsize.search.journal import identity
from stepsize.search.settings import BINDING, Settings
from stepsize.trials.record import Request, TrialRecord

FORMAT = 3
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
    finished: bool = False


@dataclass
class Contents:
    """What a journal holds."""

    settings: Settings
    job: dict[str, str]
    requests: list[Request] = field(default_factory=list)
    trials: dict[int, TrialRecord] = field(default_factory=dict)
    finished: bool = False
    format: int = FORMAT


def _load(path: Path) -> tuple[Contents | None, int]:
    if path.stat().st_size > LARGEST_JOURNAL:
        raise JournalError(f"{path} is too large for a journal: the limit is {LARGEST_JOURNAL:,} bytes.")
    return decode(path.read_bytes(), path)


def decode(data: bytes, path: Path) -> tuple[Contents | None, int]:
    """Return the contents, and where the last whole line ends. A torn last line is left out."""
    data = data.rstrip(b" \0\r\n")
    opening = data.removeprefix(b"\xef\xbb\xbf").lstrip()
    if not _OPENING.startswith(opening[: len(_OPENING)]):
        raise JournalError(f"{path} is not a stepsize journal, and is left as it is: choose another path.")
    contents, end, lines = None, len(data) - len(opening), opening.splitlines(keepends=True)
    for number, line in enumerate(lines, start=1):
        try:
            if contents is None:
                contents = _read_header(path, msgspec.json.decode(line, type=_Header))
            elif line.strip():
                _take(contents, line)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, KeyError, TypeError) as error:
            if number == len(lines):
                break
            fix = "delete that line to go on" if contents else "restore the file, or choose another path"
            raise JournalError(f"Line {number} of {path} is damaged ({error}): {fix}.") from None
        end += len(line)
    return contents, end


def _read_header(path: Path, header: _Header) -> Contents:
    if header.stepsize_journal == 1:  # It called recipes shapes, and digested a job in another way.
        settings = {"recipes" if name == "shapes" else name: value for name, value in header.settings.items()}
        return Contents(Settings.from_data(settings), {}, format=1)
    if header.stepsize_journal not in (2, FORMAT):  # Format 2 lacks only other settings and sizes.
        raise JournalError(f"{path} has format {header.stepsize_journal}: upgrade stepsize to read it.")
    return Contents(Settings.from_data(header.settings), header.job, format=header.stepsize_journal)


def _take(contents: Contents, line: bytes) -> None:
    entry = msgspec.json.decode(line.replace(b'"shape"', b'"recipe"') if contents.format == 1 else line, type=_Entry)
    asked_anew = {request.number for request in entry.round}
    contents.requests = [request for request in contents.requests if request.number not in asked_anew] + entry.round
    contents.finished = entry.finished
    if entry.trial:
        contents.trials[entry.trial.number] = entry.trial


def encode(contents: Contents) -> bytes:
    """Return a whole journal."""
    entries = [_Entry(round=contents.requests)] if contents.requests else []
    entries += [_Entry(trial=trial) for trial in contents.trials.values()] + [_Entry(finished=True)] * contents.finished
    return msgspec.json.Encoder().encode_lines([_Header(FORMAT, contents.settings.to_data(), contents.job), *entries])


def is_journal(path: Path) -> bool:
    """Whether a file starts as a journal does."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return _OPENING in file.read(2 * len(_OPENING))


def read(path: str | os.PathLike[str]) -> Contents:
    """Read a journal, also one that a search is still writing."""
    contents, _ = _load(Path(path))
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
            stored, self._end = _load(path) if path.exists() else (None, 0)
            if stored and stored.trials:
                self._check(stored, settings, {} if same_job else job)
            elif not stored or stored.settings != settings:  # Nothing there is worth keeping.
                stored = None
            self.contents = replace(stored or Contents(settings, {}), settings=settings, format=FORMAT)
            self.contents.job = dict(job) or self.contents.job
            self._is_current = self.contents == stored
            self.is_unverified = bool(stored and stored.trials and stored.format == 1)
            self._file: FileIO | None = None
            self._room_end = 0
        except BaseException:
            self._lock.release()
            raise

    def _check(self, stored: Contents, settings: Settings, job: Mapping[str, str]) -> None:
        fresh = "To start afresh, delete it or choose another path."
        for name in BINDING:
            if (old := getattr(stored.settings, name)) != (new := getattr(settings, name)):
                shown = "schedule" if name == "recipes" else name
                if name == "also":
                    old, new = ({each.name: each.given for each in also} for also in (old, new))
                elif name == "sizes":
                    old, new = ({each.name: each.parameters for each in sizes} for sizes in (old, new))
                raise JournalMismatchError(f"{self.path} is from a search with {shown}={old!r}, not {new!r}. {fresh}")
        if changed := identity.changes(stored.job, job):
            raise JournalMismatchError(
                f"{self.path} is from another job, or the job was edited: {', '.join(changed[:3])} changed. {fresh} "
                "If the change cannot affect the scores, pass same_job=True."
            )

    def add_round(self, requests: Sequence[Request]) -> None:
        """Record the trials that are about to start."""
        self._write(msgspec.json.encode(_Entry(round=list(requests))))

    def add_trial(self, trial: TrialRecord) -> None:
        """Record a finished trial."""
        self._write(msgspec.json.encode(_Entry(trial=trial)))

    def finish(self) -> None:
        """Record that the plan has run to its end."""
        self._write(msgspec.json.encode(_Entry(finished=True)))

    def make_room(self, trials: int) -> None:
        """Take the disk space for this many results, as blanks that they will overwrite."""
        self._open()
        if (missing := self._end + (trials + 1) * _ROOM_A_TRIAL - self._room_end) > 0:
            self._put(self._room_end, b" " * missing)

    def _open(self) -> FileIO:
        """Return the file, ready for more entries. Until now it was left alone, since the job might be refused."""
        if self._file is None:
            if not self._is_current:  # A new journal, an old format, or other hints than last time.
                (draft := Path(f"{self.path.resolve()}.draft")).write_bytes(data := encode(self.contents))
                with draft.open("r+b") as file:
                    os.fsync(file.fileno())
                draft.replace(self.path.resolve())
                self._end = len(data)
            self._file, self._room_end = FileIO(self.path, "r+"), self._end
            self._file.truncate(self._end)
            self._file.seek(self._end - 1)
            if self._file.read(1) != b"\n":
                self._write(b"")
        return self._file

    def _write(self, line: bytes) -> None:
        self._open()
        self._put(self._end, line + b"\n")
        self._end += len(line) + 1

    def _put(self, position: int, data: bytes) -> None:
        try:
            file, written = self._open(), 0
            file.seek(position)
            while written < len(data):
                written += file.write(data[written:])
            os.fsync(file.fileno())
        except OSError as error:
            advice = "Its finished trials are safe: free some space, and run the same search again"
            raise OSError(error.errno, f"{error.strerror}. {advice}", str(self.path)) from None
        self._room_end = max(self._room_end, position + len(data))

    def close(self) -> None:
        """Give back the unused space and the lock."""
        if self._file and not self._file.closed:
            with self._file:
                self._file.truncate(self._end)
        self._lock.release()
