"""`stepsize range-test`: a quick look at which rates a training function bears."""

from typing import Annotated

import typer

import stepsize as ss
from stepsize.cli import common, running


def _reword(text: str) -> str:
    text = running.for_function(text).replace("--start", "--from")
    return text.replace(" end=", " --to ").replace("use tune()", "use stepsize tune")


def range_test(
    target: Annotated[str, typer.Argument(metavar="FILE.py:FUNCTION", help="A function that reports its losses.")],
    updates: Annotated[int, typer.Option("--steps", metavar="N", help="Optimizer updates in the test.")] = 100,
    start: Annotated[float, typer.Option("--from", metavar="RATE", help="The first rate.")] = 1e-7,
    end: Annotated[float, typer.Option("--to", metavar="RATE", help="The last rate.")] = 10.0,
    mode: Annotated[str, typer.Option(metavar="exponential|linear", help="How the rate rises.")] = "exponential",
    seed: running.Seed = 0,
    run_steps: Annotated[int | None, typer.Option(metavar="N", min=1, help="Updates in the run to come.")] = None,
    steps_per_epoch: common.StepsPerEpoch = None,
    unwatched: running.Unwatched = None,
    report: running.Report = None,
    plot: common.Plot = None,
    as_json: common.Json = False,
    force: common.Force = False,
) -> None:
    """Train briefly at a rising rate, and suggest a peak.

    \b
    Example:
      stepsize range-test train.py:train --plot range.png
    """  # noqa: D301
    common.check_output(report, [".html"], force)
    common.check_output(plot, common.PICTURES, force)
    train = running.load_target(target, unwatched)
    with running.users_code(_reword), train.searched():
        result = ss.range_test(
            train,
            updates,
            start=start,
            end=end,
            mode=mode,
            seed=seed,
            run_steps=run_steps,
            steps_per_epoch=steps_per_epoch,
        )
    if as_json:
        common.print_json(result.to_dict())
    else:
        typer.echo(result if result.conclusive else _reword(str(result)))
    with common.input_errors():
        running.save_all(result, report, plot)
    if not result.conclusive:
        raise typer.Exit(common.Exit.NO_ANSWER)
