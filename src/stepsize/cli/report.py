"""`stepsize report`: the result of a search, from its journal."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stepsize.cli import common, running

if TYPE_CHECKING:
    from stepsize.search import TuneResult
    from stepsize.trials import TrialRecord


def report(
    journal: Annotated[Path, typer.Argument(metavar="JOURNAL", help="The journal of a search, finished or not.")],
    report: running.Report = None,
    plot: common.Plot = None,
    as_json: common.Json = False,
    force: common.Force = False,
) -> None:
    """Show the result of a search again, and rebuild its report.

    \b
    Example:
      stepsize report search.jsonl --report report.html
    """  # noqa: D301
    from stepsize.search.journal.file import read
    from stepsize.search.result import conclude

    common.check_output(report, [".html"], force)
    common.check_output(plot, common.PICTURES, force)
    with common.input_errors():
        contents = read(journal)
        result = conclude(contents.settings, list(contents.trials.values()), interrupted=not contents.finished)
        print_result(result, as_json)
        running.save_all(result, report, plot)
    if not result.conclusive:
        raise typer.Exit(common.Exit.NO_ANSWER)


def print_result(
    result: TuneResult,
    as_json: bool,
    command: str | None = None,
    saved: Path | None = None,
    for_command: bool = False,
) -> None:
    """Print the table of trials and the recommendation. `command` replaces the line of Python."""
    if as_json:
        common.print_json(result.to_dict() | {"command": command, "schedule_file": saved and str(saved)})
        return
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    settings, several = result.settings, len(result.settings.recipes) > 1
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    asked = [*["schedule"] * several, *["size"] * bool(settings.sizes), settings.step_name, "peak", *result.values]
    for name in ["trial", *asked, result.metric or "score", "seconds"]:
        table.add_column(Text(name), justify="right", overflow="fold")

    def order(trial: TrialRecord) -> tuple[float, ...]:
        return trial.purpose == "settings", settings.share_of(trial.size), trial.steps, trial.recipe, trial.peak

    for trial in sorted(result.trials, key=order):
        recipe = f"{trial.recipe + 1} {type(settings.recipes[trial.recipe]).__name__}"
        score = "failed" if trial.failure else "diverged" if trial.score is None else f"{trial.score:.6g}"
        numbers = (f"{number:g}" for number in (trial.peak, *trial.values.values()))
        cells = [
            *[recipe] * several,
            *[trial.size or ""] * bool(settings.sizes),
            f"{trial.steps:,}",
            *numbers,
            score,
            f"{trial.seconds:.1f}",
        ]
        table.add_row(str(trial.number), *map(Text, cells))
    Console().print(table)
    typer.echo()
    for schedule, best in result.candidates if several else ():
        typer.echo(f"{best:>12.6g}  {schedule}")
    typer.echo(common.as_flags(str(result).removesuffix(f"\n{result.code}"), for_command=for_command))
    if result.code:
        folder = ", with a folder of yours for OUTPUT_FOLDER" if command and "OUTPUT_FOLDER" in command else ""
        typer.echo(f"The full run{folder}:\n{command}" if command else result.code)
