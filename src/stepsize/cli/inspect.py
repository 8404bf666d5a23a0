"""`stepsize inspect`: what did a run really do?"""

import shutil
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stepsize.cli import common
from stepsize.cli.chart import chart
from stepsize.schedules import picture

if TYPE_CHECKING:
    from matplotlib.axes import Axes

    from stepsize.runs import Audit

_MOST_PLOTTED = 6


def inspect(
    log: Annotated[Path, typer.Argument(metavar="LOG", help="A log file, or the folder that a trainer wrote.")],
    run: common.RunName = None,
    step: common.StepColumn = None,
    rate: common.RateColumn = None,
    loss: common.LossColumn = None,
    steps_per_epoch: common.StepsPerEpoch = None,
    plot: common.Plot = None,
    as_json: common.Json = False,
    force: common.Force = False,
) -> None:
    """Recover the schedule that a run followed, and point out faults.

    Reads the saved console output of any trainer, trainer_state.json, CSV from Lightning, Keras,
    timm and Ultralytics, the stores of W&B and MLflow, TensorBoard event files, and plain CSV or
    JSON Lines. --json prints a list with one entry for each run.

    \b
    Example:
      stepsize inspect output/trainer_state.json --plot run.png
    """  # noqa: D301
    common.check_output(plot, common.PICTURES, force)
    from stepsize import runs

    with common.input_errors():
        found = runs.read_all(log, run=run, step=step, rate=rate, loss=loss, steps_per_epoch=steps_per_epoch)
        if plot and len(found) > _MOST_PLOTTED:
            common.fail(f"{log} holds {len(found):,} runs, and a picture at most {_MOST_PLOTTED}: choose with --run.")
        audits = [runs.audit(one) for one in found]
        if plot:
            _save_picture(audits, plot)
    if as_json:
        common.print_json([audit.to_dict() for audit in audits])
    else:
        typer.echo("\n\n".join(map(_report, audits)))


def _report(audit: Audit) -> str:
    if len(audit.run.rate) < 2:
        return str(audit)
    drawing, _ = chart([(audit.run.steps, audit.run.rates)], min(shutil.get_terminal_size().columns, 110), height=10)
    return f"{drawing}\n\n{audit}"


def _save_picture(audits: list[Audit], path: Path) -> None:
    from stepsize.report.runs import RUN_SIZE

    def paint(whole: Axes) -> None:
        figure = whole.figure
        whole.remove()
        for audit, ax in zip(audits, figure.subplots(len(audits), squeeze=False).flat, strict=True):
            audit.plot(ax)

    width, height = RUN_SIZE
    panels = sum(bool(audit.run.rate) + bool(audit.run.loss or audit.run.validation) for audit in audits)
    picture.save(paint, path, (width, height * max(panels / 2, 0.7)))
