"""`stepsize suggest`: the settings for a new run, from runs that have finished."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

import stepsize as ss
from stepsize.cli import common
from stepsize.schedules.arguments import amount


def suggest(
    runs: Annotated[list[Path], typer.Argument(metavar="RUNS...", help="Tables, journals or folders of logs.")],
    size: Annotated[str | None, typer.Option(metavar="N", help="The new model's parameters, such as 1.3B.")] = None,
    tokens: Annotated[str | None, typer.Option(metavar="N", help="The new run's tokens or samples.")] = None,
    steps: Annotated[str | None, typer.Option(metavar="N", help="Its length in updates.")] = None,
    epochs: Annotated[str | None, typer.Option(metavar="N", help="Its length in epochs.")] = None,
    given: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE", help="Hold a setting, or keep only the runs with this text. Repeat it."),
    ] = None,
    metric: Annotated[str | None, typer.Option(metavar="COLUMN", help="The column of scores.")] = None,
    maximize: Annotated[
        bool | None, typer.Option("--maximize/--minimize", help="By default, told from the name or the runs.")
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(metavar="ROLE=COLUMN", help="The column of the peak, size, tokens, steps or a setting."),
    ] = None,
    plot: common.Plot = None,
    as_json: common.Json = False,
    force: common.Force = False,
) -> None:
    """Give the peak, batch size and other settings for a larger or longer run, from past runs.

    \b
    Examples:
      stepsize suggest runs.csv --size 1.3e9 --tokens 5e10
      stepsize suggest wandb_export.csv --size 7B --tokens 140B --given batch_size=1M --given optimizer=adamw
      stepsize suggest search.jsonl --steps 30000
    """  # noqa: D301
    common.check_output(plot, common.PICTURES, force)
    with common.input_errors(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "There is no suggestion")
        asked = {"size": size, "tokens": tokens, "steps": steps, "epochs": epochs}
        amounts = {name: amount(f"--{name}", text) for name, text in asked.items() if text is not None}
        settled = {name: _number_or_text(text) for name, text in common.pairs("--given", given).items()}
        columns = common.pairs("--column", column)
        found = ss.suggest(runs, **amounts, given=settled, metric=metric, maximize=maximize, columns=columns)
        common.print_json(found.to_dict()) if as_json else typer.echo(found)
        if plot:
            found.save(plot)
            typer.echo(f"Saved {plot}", err=True)
    if not found.conclusive:
        raise typer.Exit(common.Exit.NO_ANSWER)


def _number_or_text(text: str) -> float | str:
    try:
        number = amount("", text)
    except ValueError:
        return text
    return int(number) if number.is_integer() else number
