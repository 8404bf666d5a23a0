"""Running the user's code from a command: its output, its tracebacks and its exit code."""

import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stepsize.cli import common
from stepsize.extras import MissingExtraError

if TYPE_CHECKING:
    from stepsize.search import RangeTestResult, TuneResult
    from stepsize.search.commands.target import Target

Seed = Annotated[int, typer.Option(metavar="N", help="The seed that the training function gets.")]
Report = Annotated[Path | None, typer.Option("--report", metavar="FILE", help="Save a self-contained .html report.")]
Unwatched = Annotated[
    list[Path] | None,
    typer.Option(metavar="PATH", help="A path in the working folder that may change, and that trials may share."),
]
for_function = partial(common.as_flags, for_command=False)
_PACKAGE = str(Path(__file__).parents[1]) + os.sep
_ENTRY = str(Path(_PACKAGE, "search", "commands", "target.py"))


@contextmanager
def users_code(reword: Callable[[str], str] = for_function) -> Iterator[None]:
    """Send what the user's code prints to stderr, and show an exception in it with their own traceback.

    Our own errors are shown in one message, in the words that `reword` gives them.
    """
    from stepsize.trials import TrialFailedError, TrialNotObeyedError

    sys.stdout.flush()
    stdout = os.dup(1)
    os.dup2(2, 1)  # At this level it also holds for worker processes and compiled code.
    try:
        with warnings.catch_warnings():  # The command says these itself.
            warnings.filterwarnings("ignore", "The (search is inconclusive|search ended early|range test has no)")
            yield
    except KeyboardInterrupt:
        common.fail("Interrupted.", common.Exit.INTERRUPTED)
    except (TrialFailedError, TrialNotObeyedError) as error:
        common.fail(reword(str(error)), common.Exit.FAILED)
    except MissingExtraError as error:
        common.fail(error)
    except Exception as error:
        if _print_users_traceback(error):
            raise typer.Exit(common.Exit.FAILED) from None
        if isinstance(error, TypeError | ValueError):
            common.fail(reword(str(error)))
        with common.input_errors():
            raise
    finally:
        sys.stdout.flush()
        os.dup2(stdout, 1)
        os.close(stdout)


def _print_users_traceback(error: Exception) -> bool:
    """Print the traceback from where the user's code was entered. Return False if it never was."""
    if type(error.__cause__).__name__ == "_RemoteTraceback" or type(error).__name__.startswith("RayTaskError"):
        typer.echo(str(error.__cause__ or error).strip('"\n'), err=True)
        return True
    entry, frames = error.__traceback__, traceback.extract_tb(error.__traceback__)
    depth = next((i for i, frame in enumerate(frames) if frame.filename == _ENTRY), None)
    if isinstance(error, SyntaxError):
        depth = len(frames)
    elif depth is None or all(frame.filename.startswith(_PACKAGE) for frame in frames[depth:]):
        return False
    for index, frame in enumerate(frames):
        if entry and (index < depth or frame.filename.startswith((_PACKAGE, "<frozen"))):
            entry = entry.tb_next
        else:
            break
    traceback.print_exception(type(error), error, entry)
    return True


def load_target(text: str, unwatched: Sequence[Path] | None) -> Target:
    """Import FILE.py:FUNCTION."""
    from stepsize.search.commands.target import Target

    with common.input_errors():
        target = Target.parse(text, unwatched or ())
    with users_code():
        target.check()
    return target


def save_all(result: TuneResult | RangeTestResult, *paths: Path | None) -> None:
    """Save a result to each file that was asked for."""
    for path in filter(None, paths):
        result.save(path)
        typer.echo(f"Saved {path}", err=True)
