"""Options, exit codes and output that mean the same in every command."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from enum import IntEnum
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

import stepsize as ss
from stepsize.extras import MissingExtraError


class Exit(IntEnum):
    """Why a command did not succeed."""

    FAILED = 1
    BAD_INPUT = 2
    NO_ANSWER = 3
    INTERRUPTED = 130


Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else, on stdout.")]
Force = Annotated[bool, typer.Option("--force", help="Overwrite output files that exist.")]
Plot = Annotated[Path | None, typer.Option("--plot", metavar="FILE", help="Save a picture, as .png or .svg.")]
Steps = Annotated[str | None, typer.Option("--steps", metavar="N", help="Optimizer updates in the full run.")]
StepsPerEpoch = Annotated[
    int | None, typer.Option("--steps-per-epoch", metavar="N", min=1, help="Optimizer updates in an epoch.")
]
RunName = Annotated[str | None, typer.Option("--run", metavar="NAME", help="Only the runs with this in their name.")]
StepColumn = Annotated[
    str | None, typer.Option("--step", metavar="COLUMN", help="The column of steps; 'row' counts the rows.")
]
RateColumn = Annotated[str | None, typer.Option("--rate", metavar="COLUMN", help="The column of learning rates.")]
LossColumn = Annotated[str | None, typer.Option("--loss", metavar="COLUMN", help="The column of losses.")]
PICTURES = (".png", ".svg")

_FLAGS = (
    "budget|epochs|journal|max_peak|maximize|metric|pattern|result_file|retries|same_job|schedule|seed|start|steps"
    "|steps_per_epoch|time_limit|unwatched|whole_epochs|workers|writes_nothing|cpus|gpus|max_size|past|tokens"
)
_ARGUMENT = re.compile(rf"(?<![\w.'\"/(-])(?P<name>{_FLAGS})=(?P<value>True|False|None|(?=[\w'\"]))?")
_ARGUMENT_AND_FLAG = re.compile(r"\b\w+=\w*(?: or \w+=)? \((--[\w-]+)(?:, (--[\w-]+))?\)")
_MAPPING = re.compile(r"\b(also|given|column|size)s?=\{'(\w+)': ([^{}]+)\}")
_SETTING = re.compile(r"ss\.Setting\((\S+), low=(\S+), high=(\S+)\)")
_TRIAL_FIELD = re.compile(r"\btrial\.(dir|epochs|peak|schedule|seed|size|steps)\b")


def as_flags(text: str, *, for_command: bool = True) -> str:
    """Reword a message for the command line: `budget=4` becomes `--budget 4`.

    For a command, `trial.dir` becomes `{dir}` too. Indented lines quote the user's own output, and stay as they are.
    """

    def flag(match: re.Match[str]) -> str:
        name = {"whole_epochs": "epochs"}.get(match["name"], match["name"].replace("_", "-"))
        if name == "maximize":
            return {"True": "--maximize", "False": "--minimize"}.get(match["value"], "--maximize or --minimize")
        return f"no --{name}" if match["value"] in ("False", "None") else f"--{name}{' ' * (match['value'] == '')}"

    def reword(line: str) -> str:
        line = _SETTING.sub(r"\1:\2:\3", _MAPPING.sub(r"--\1 \2=\3", line)).replace("out of also=", "out of --also")
        line = _ARGUMENT.sub(flag, _ARGUMENT_AND_FLAG.sub(lambda both: " or ".join(filter(None, both.groups())), line))
        return _TRIAL_FIELD.sub(r"{\1}", line) if for_command else line

    return "\n".join(line if line.startswith(" ") else reword(line) for line in text.split("\n"))


def fail(message: object, code: Exit = Exit.BAD_INPUT) -> NoReturn:
    """End the command with a message on stderr."""
    typer.echo(f"Error: {message}", err=True)
    raise typer.Exit(code)


@contextmanager
def input_errors() -> Iterator[None]:
    """Report bad input in one line. Never wrap the user's own code, whose traceback they need."""
    try:
        yield
    except OSError as error:
        fail(f"{error.filename}: {error.strerror}." if error.filename else error)
    except (ValueError, MissingExtraError) as error:
        fail(as_flags(str(error), for_command=False))


def check_output(path: Path | None, suffixes: Collection[str], force: bool) -> None:
    """Refuse, before any work is done, a file that cannot or should not be written."""
    if path is None:
        return
    if path.suffix.lower() not in suffixes:
        fail(f"{path}: the name must end in {' or '.join(suffixes)}.")
    if not path.parent.is_dir():
        fail(f"The folder {path.parent} does not exist: create it first.")
    if path.exists() and not force:
        fail(f"{path} exists: choose another name, or pass --force to overwrite it.")


def read_schedule(text: str) -> ss.Schedule:
    """Read a schedule from its text form, or from the file that `text` names."""
    return ss.load(text) if re.search(r"\.[a-z]+$", text, re.IGNORECASE) else ss.parse(text)


def pairs(option: str, texts: Iterable[str] | None) -> dict[str, str]:
    """Read an option that is given as NAME=VALUE, any number of times."""
    found: dict[str, str] = {}
    for text in texts or ():
        name, _, value = (part.strip() for part in text.partition("="))
        if not (name and value) or name in found:
            raise ValueError(f"{option} {text}: write NAME=VALUE, and each name once.")
        found[name] = value
    return found


def print_json(data: Any) -> None:
    """Print strict JSON, with null for NaN and infinity."""
    typer.echo(json.dumps(json.loads(json.dumps(data), parse_constant=lambda _: None), indent=2))
