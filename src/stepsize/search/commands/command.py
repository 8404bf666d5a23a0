"""Any program as a training function."""

import math
import re
import shlex
import shutil
import signal
import sys
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path

from stepsize.search.commands import placeholders, process
from stepsize.search.commands.inventory import is_source, stamp
from stepsize.search.commands.masking import Masker
from stepsize.search.commands.program import Program
from stepsize.search.commands.result_files import read_score
from stepsize.search.commands.scores import ScoreError, ScoreReader
from stepsize.search.commands.watch import Watch
from stepsize.search.journal import identity
from stepsize.trials.running import NO_MEMORY, TrialCrashedError, TrialFailedError
from stepsize.trials.trial import LOG, Trial, TrialNotObeyedError

_SETTINGS_SUFFIXES = (".yaml", ".yml", ".toml", ".gin", ".cfg", ".ini")
_UPLOADS = re.compile(r"--push[_-]to[_-]hub(?![\w-]|[ =](?:false|no|0)\b)", re.IGNORECASE)
_REOPENS_OUTPUT = re.compile(r"/dev/(std(out|err)|fd/[12])|/proc/self/fd/[12]")
_NOT_THE_RATE = re.compile(f"{NO_MEMORY.pattern}|No space left")
_CANNOT_START = (126, 127)
_SIGNALLED = 128
_LINES_SHOWN, _LINES_SEARCHED = 20, 100


@dataclass(frozen=True)
class Command(Program):
    """A training function that runs a program, never through a shell, and reads its score.

    Args:
        arguments: The program and its arguments, with the placeholders `{peak}`, `{floor}`, `{steps}`, `{epochs}`,
            `{warmup}`, `{seed}`, `{schedule}`, `{size}` and `{dir}`, or multiples such as `{peak/10}`. Each other
            setting that is tuned has one too, such as `{weight_decay}`.
        metric: The score's name in the output. Left out, the last line is the score.
        result_file: A file to read the score from instead; it may hold placeholders.
        timeout: Seconds after which an attempt counts as failed.
        folder: Where the program runs.
        pattern: A regular expression whose one group is the score, where a name is not enough.
        writes_nothing: The program saves no files, and so needs no `{dir}`.
        unwatched: Paths in `folder` that may change during the search, and that trials may share.
        also: The names of the other settings, so that they are checked at once.
    """

    arguments: Sequence[str] = field(repr=False)
    metric: str | None = None
    result_file: str | None = None
    timeout: float | None = None
    folder: Path = Path()
    _: KW_ONLY
    pattern: str | None = None
    writes_nothing: bool = False
    unwatched: Sequence[str | Path] = ()
    also: Collection[str] = ()
    _watch: Watch = field(init=False, repr=False, compare=False)
    keeps_its_log = True

    def __post_init__(self) -> None:
        if isinstance(self.arguments, str) or not self.arguments:
            raise ValueError("A command is a list: the program, and then each of its arguments.")
        if isinstance(self.unwatched, str):
            raise ValueError(f"unwatched is a list of paths, such as [{self.unwatched!r}].")
        object.__setattr__(self, "arguments", tuple(map(str, self.arguments)))
        object.__setattr__(self, "folder", Path(self.folder).resolve())
        used = self.placeholders
        placeholders.names_in([self.result_file or ""], self.also)
        self._check_takes(self.also)
        ScoreReader(self.metric, self.pattern)
        if not used & {"peak", "schedule"}:
            raise ValueError("The command has no {peak} or {schedule}, so every trial would run at the same rate.")
        if not used & {"steps", "epochs", "schedule"}:
            raise ValueError(
                "The command has no {steps}, {epochs} or {schedule}, so every trial would run at full length."
            )
        if not (shutil.which(program := self.arguments[0]) or shutil.which(self.folder / program)):
            raise ValueError(f"Cannot find the program {self._mask(program)!r}: check its name, and that it can run.")
        if "dir" not in used and not self.writes_nothing:
            raise ValueError(
                "The command has no {dir}, so trials could overwrite your checkpoints and load each other's. Give "
                "{dir} as its output folder or, if it saves no files, pass writes_nothing=True."
            )
        if upload := _UPLOADS.search(" ".join(self.arguments)):
            raise ValueError(f"With {upload[0]} every trial would upload its model: leave it out until the full run.")
        settings = [path for path in self._named_files() if path.suffix in _SETTINGS_SUFFIXES]
        object.__setattr__(self, "_watch", Watch(self.folder, self.entry_files + settings, self.unwatched))

    @property
    def placeholders(self) -> set[str]:
        """The placeholders that the command uses."""
        return placeholders.names_in(self.arguments, self.also)

    @property
    def entry_files(self) -> list[Path]:
        """The scripts that the command names, also inside a shell's text or after `-m`."""
        return [path for path in self._named_files() if is_source(path.name) or _has_shebang(path)]

    def filled(self, trial: Trial, folder: str) -> list[str]:
        """Return the arguments for a trial."""
        return [placeholders.fill(argument, trial, folder) for argument in self.arguments]

    def line(self, trial: Trial | None = None, folder: str = "OUTPUT_FOLDER") -> str:
        """Return the command as a shell would take it, for a trial if one is given, with secrets masked."""
        return shlex.join(map(self._mask, self.filled(trial, folder) if trial else self.arguments))

    def identity(self) -> dict[str, str]:
        """Digest the command and its entry files. Secrets are left out, since a digest lets a guess be tested."""
        reading = [self.result_file, *filter(None, [self.pattern])]
        command = identity.digest([*map(self._mask, self.arguments), *reading])
        return {"the command": command, **identity.of_files(self.entry_files)}

    def __call__(self, trial: Trial) -> float:
        """Run the program for one trial, keeping its output in the trial's folder."""
        self._check_takes([*trial.values, *["size"] * trial._owes_size])
        result = self.folder / placeholders.fill(self.result_file, trial, str(trial.dir)) if self.result_file else None
        with self._watch.sole_use(result) if result else nullcontext(), self._watch.during(trial):
            return self._run(trial, result)

    def __repr__(self) -> str:
        return f"<Command {self.line()}>"

    @property
    def _mask(self) -> Masker:
        return Masker(self.arguments)

    def _check_takes(self, settings: Collection[str]) -> None:
        used = placeholders.names_in(self.arguments, {*settings, *self.also} - {"size"})
        for name in settings:
            if name not in used and not (name == "warmup" and "schedule" in used):
                raise ValueError(f"The command has no {{{name}}}, so every trial would run with the same {name}.")

    def _run(self, trial: Trial, result: Path | None) -> float:
        log, mask, reader = trial.dir / LOG, self._mask, ScoreReader(self.metric, self.pattern)
        last_lines: deque[str] = deque(maxlen=_LINES_SEARCHED)
        before = result and stamp(result)
        with log.open("w", encoding="utf-8", newline="", buffering=1) as file:

            def take(line: str, writer: int) -> None:
                reader.take(line, writer)
                last_lines.append(mask(line))
                file.write(last_lines[-1])
                if trial._output == "screen":
                    print(last_lines[-1], end="", file=sys.stderr)

            arguments = self.filled(trial, str(trial.dir))
            code = process.run(arguments, self.folder, self.timeout, take, pipe=self._reopens_output())
        shown = "".join(f"  {line.rstrip():.500}\n" for line in list(last_lines)[-_LINES_SHOWN:])
        tail = f"The end of {log}:\n{shown}"
        was_written = result is not None and stamp(result) not in (before, None)

        def read() -> float:
            if result and not was_written:
                raise ScoreError(f"The command did not write {result}.")
            return read_score(result, self.metric, self.pattern) if result else reader.score()

        if code is None:
            raise TrialFailedError(f"it ran past the limit of {self.timeout:g} s.\n{tail}")
        if code < 0 or _SIGNALLED < code < _SIGNALLED + signal.NSIG:
            raise TrialFailedError(f"it was ended by signal {abs(code) % _SIGNALLED}.\n{tail}")
        if code in _CANNOT_START or (
            code and _NOT_THE_RATE.search("".join(last_lines)) and not reader.shows_divergence
        ):
            raise TrialFailedError(f"it exited with code {code}.\n{tail}")
        if reader.shows_divergence and (code or (result and not was_written)):
            return math.nan
        if code:
            with suppress(ScoreError):
                if was_written and not math.isfinite(read()):
                    return math.nan
            raise TrialCrashedError(f"it exited with code {code}.\n{tail}")
        try:
            return read()
        except ScoreError as error:
            raise TrialNotObeyedError(f"{mask(str(error))}\n{tail}") from None

    def _reopens_output(self) -> bool:
        """Whether the program opens /dev/stdout by name, which a socket does not allow."""
        scripts = (path.read_text(errors="replace") for path in self.entry_files)
        return any(map(_REOPENS_OUTPUT.search, (*self.arguments, *scripts)))

    def _named_files(self) -> list[Path]:
        folders, names = [self.folder], []
        for previous, word in zip(["", *(words := list(_words(self.arguments)))], words, strict=False):
            if previous == "cd":
                folders.append(folders[-1] / word)
            elif previous in ("-m", "--module"):
                module = word.replace(".", "/")
                names += [f"{top}{module}{end}" for top in ("", "src/") for end in (".py", "/__main__.py")]
            names.append(word)
        paths = (folder / name for name in names for folder in folders)
        return list(dict.fromkeys(path.resolve() for path in paths if _is_file(path)))


def _words(arguments: Sequence[str]) -> Iterator[str]:
    """Yield each argument, and the words that a shell would see in it."""
    for argument in arguments:
        words = re.findall(r"""(?<=")[^"]+(?=")|(?<=')[^']+(?=')|[^\s"'=;&|()<>]+""", argument)
        yield from [argument] if words == [argument] else [argument, *words, *argument.split()]


def _is_file(path: Path) -> bool:
    with suppress(OSError, ValueError):  # An argument can be any text, of any length.
        return path.is_file()
    return False


def _has_shebang(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return file.read(2) == b"#!"
    return False
