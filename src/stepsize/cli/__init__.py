"""The `stepsize` command. Each command imports what it needs when it runs, so all start quickly."""

import sys
from typing import Annotated

import typer

import stepsize
from stepsize.cli import common, forecast, inspect, range_test, report, show, suggest, tune

app = typer.Typer(
    help="Find the learning rate and schedule for a training job.",
    epilog="Exit codes: 0 done, 1 your code or a trial failed, 2 bad input, 3 no answer, 130 interrupted.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
for module in (tune, suggest, range_test, report, show, inspect, forecast):
    app.command()(getattr(module, module.__name__.rpartition(".")[2]))


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"stepsize {stepsize.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


def _with_ray_address(words: list[str]) -> list[str]:
    """Give a bare `--ray` an empty address, since Typer has no options whose value is optional."""
    own = words[: words.index("--")] if "--" in words else words
    if "--ray" in own:
        index = own.index("--ray")
        if not own[index + 1 :] or own[index + 1].startswith("-") or ".py:" in own[index + 1]:
            return [*words[:index], "--ray=", *words[index + 1 :]]
    return words


def main() -> None:
    """Run the command line."""
    if "--" not in sys.argv and {"{peak}", "{schedule}"} & {word.rpartition("=")[2] for word in sys.argv}:
        typer.echo("Error: Put -- before the command, as in: stepsize tune --steps N -- python train.py ...", err=True)
        sys.exit(common.Exit.BAD_INPUT)
    app(_with_ray_address(sys.argv[1:]), prog_name="stepsize")
