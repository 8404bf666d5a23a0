"""`stepsize tune`: search for the best peak of a function or a command."""

import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import stepsize as ss
from stepsize.cli import common, full_run, running
from stepsize.cli.report import print_result
from stepsize.schedules.arguments import amount

if TYPE_CHECKING:
    from stepsize.search import Command, Setting, TuneResult
    from stepsize.search.commands.target import Target

_WEEK = 7 * 24 * 3600


def tune(
    target: Annotated[list[str], typer.Argument(metavar="FILE.py:FUNCTION | -- COMMAND...", show_default=False)],
    steps: common.Steps = None,
    epochs: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="The full run in epochs, if trials must be whole epochs.")
    ] = None,
    steps_per_epoch: common.StepsPerEpoch = None,
    budget: Annotated[
        float | None, typer.Option(metavar="RUNS", help="The most to spend, in full runs: 1.5 for the peak alone.")
    ] = None,
    also: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=VALUE[:LOW:HIGH]", help="Another setting to tune, with today's value. Repeat it."),
    ] = None,
    size: Annotated[
        list[str] | None,
        typer.Option(metavar="LABEL=PARAMETERS", help="A model's size. Repeat it: the largest is the one to train."),
    ] = None,
    max_size: Annotated[str | None, typer.Option(metavar="LABEL", help="No trial's size exceeds this.")] = None,
    past: Annotated[
        list[Path] | None, typer.Option(metavar="RUNS", help="A table, journal or folder of logs to start from.")
    ] = None,
    seed: running.Seed = 0,
    schedule: Annotated[
        list[str] | None, typer.Option(metavar="SCHEDULE", help="A recipe to keep. Repeat it to compare.")
    ] = None,
    metric: Annotated[str | None, typer.Option(metavar="NAME", help="The score's name in the dict or output.")] = None,
    pattern: Annotated[
        str | None, typer.Option(metavar="REGEX", help="Finds a command's score, as its one group.")
    ] = None,
    maximize: Annotated[
        bool | None, typer.Option("--maximize/--minimize", help="By default, told from the first trials.")
    ] = None,
    start: Annotated[float | None, typer.Option(metavar="RATE", help="A guess of the best peak.")] = None,
    max_peak: Annotated[float | None, typer.Option(metavar="RATE", help="No trial's peak exceeds this.")] = None,
    time_limit: Annotated[float | None, typer.Option(metavar="SECONDS", help="For the whole search.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the plan and its cost, and run nothing.")] = False,
    journal: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Where trials are recorded. By default, in .stepsize/.")
    ] = None,
    no_journal: Annotated[bool, typer.Option("--no-journal", help="Record nothing and reuse nothing.")] = False,
    same_job: Annotated[bool, typer.Option("--same-job", help="Reuse trials although the job was edited.")] = False,
    workers: Annotated[int | None, typer.Option(metavar="N", min=1, help="Trials to run at once.")] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="[ADDRESS]", help="Run trials on Ray, which starts here without an address.")
    ] = None,
    cpus: Annotated[float, typer.Option(metavar="N", help="CPUs for each trial on Ray.")] = 1,
    gpus: Annotated[float, typer.Option(metavar="N", help="GPUs for each trial on Ray.")] = 0,
    retries: Annotated[int, typer.Option(metavar="N", min=0, help="Further attempts at a trial that crashes.")] = 2,
    trial_timeout: Annotated[
        float, typer.Option(metavar="SECONDS", min=0.001, help="For one run of a command.", show_default="7 days")
    ] = _WEEK,
    result_file: Annotated[
        str | None, typer.Option(metavar="FILE", help="Read a command's score from here, such as {dir}/metrics.json.")
    ] = None,
    writes_nothing: Annotated[
        bool, typer.Option("--writes-nothing", help="The command saves no files, and so needs no {dir}.")
    ] = False,
    unwatched: running.Unwatched = None,
    run: Annotated[bool, typer.Option("--run", help="Start the full run after the search.")] = False,
    out: Annotated[Path, typer.Option(metavar="FOLDER", help="The full run's {dir}, for --run.")] = Path("run"),
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Save the schedule here (.json, .toml, .yaml)."),
    ] = None,
    log_to: Annotated[
        list[str] | None, typer.Option(metavar="TRACKER[:PLACE]", help="Log trials to wandb, mlflow or tensorboard.")
    ] = None,
    show_output: Annotated[bool, typer.Option("--show-output", help="Show what the trials print.")] = False,
    report: running.Report = None,
    plot: common.Plot = None,
    as_json: common.Json = False,
    force: common.Force = False,
) -> None:
    """Find the best peak rate for a training function, or for any command.

    A command's arguments may hold {peak}, {floor}, {steps}, {epochs}, {warmup}, {seed}, {schedule}, {size} and {dir},
    or multiples such as {peak/10}, and each name given to --also. Run the same line again to go on after a crash.

    \b
    Examples:
      stepsize tune train.py:train --steps 10000
      stepsize tune --steps 10000 --metric val_loss -- python train.py --lr {peak} --max-steps {steps} --out {dir}
      stepsize tune train.py:train --steps 10000 --also weight_decay=0.01 --also dropout=0.1:0:0.5
      stepsize tune train.py:train --steps 50000 --size small=30M --size base=120M --size xl=1.3B
      stepsize tune --epochs 30 --metric val_loss -- python train.py --lr {peak} --epochs {epochs} --out {dir}
    """  # noqa: D301
    from stepsize.schedules.files import SYNTAXES
    from stepsize.trials import processes

    if run and not processes.rank():
        full_run.check_folder(out, force)
    common.check_output(output, SYNTAXES, force)
    common.check_output(report, [".html"], force)
    common.check_output(plot, common.PICTURES, force)
    if journal and journal.resolve() in [path.resolve() for path in (output, report, plot) if path]:
        common.fail(f"{journal} is the journal: give the output another name.")
    if (steps is None) == (epochs is None):
        common.fail("Give the length of the full run, with either --steps N or --epochs N.")
    if ray is None and (cpus, gpus) != (1, 0):
        common.fail("--cpus and --gpus are for --ray. Local --workers divide this machine's among them.")
    with common.input_errors():
        length = epochs * (steps_per_epoch or 1) if epochs else steps
        total = ss.constant().over(length, steps_per_epoch=steps_per_epoch).total or 0
        epoch = steps_per_epoch or (1 if epochs else None)
        recipes = [common.read_schedule(text).over(total, steps_per_epoch=epoch) for text in schedule or ()]
        options: dict[str, Any] = {"pattern": pattern, "writes_nothing": writes_nothing, "unwatched": unwatched or ()}
        others = _read_also(also or ())
        sizes = {label: amount("--size", text) for label, text in common.pairs("--size", size).items()}
        command = ss.Command(target, metric, result_file, trial_timeout, also=others, **options) if target[1:] else None
    if command and len(sizes) > 1 and "size" not in command.placeholders:
        common.fail("The command has no {size}, so every trial would train the same model.")
    if command and not sizes and any(word.rpartition("=")[2] == "{size}" for word in target):
        common.fail("The command takes {size}: give each model with --size LABEL=PARAMETERS.")
    if command:
        _check_command(command, bool(epochs), steps_per_epoch, len(recipes), (workers or 1) > 1 or ray is not None)
    elif result_file or pattern or trial_timeout != _WEEK:
        common.fail("--result-file, --pattern and --trial-timeout are for a command, given after --.")
    train = command or running.load_target(target[0], unwatched)
    whole_epochs = bool(epochs or (command and "epochs" in command.placeholders))
    settings: dict[str, Any] = {"schedule": recipes or None, "maximize": maximize, "metric": metric, "start": start}
    further: dict[str, Any] = {
        "steps_per_epoch": steps_per_epoch,
        "whole_epochs": whole_epochs or None,
        "max_peak": max_peak,
    }
    further |= {"also": others or None, "sizes": sizes or None, "max_size": max_size, "past": past or None}
    settings |= {name: value for name, value in further.items() if value is not None}

    def reword(text: str) -> str:
        text = common.as_flags(text, for_command=command is not None)
        return re.sub(r"--steps(?!-)", "--epochs", text) if epochs and not steps_per_epoch else text

    if dry_run:
        with running.users_code(reword):
            plan = ss.Search(total, budget, workers=workers or 1, **settings).plan()
        if as_json:
            sized = zip(plan.rows, plan.sizes, strict=True)
            rows = [{"trials": n, "steps": each, **({"size": name} if name else {})} for (n, each), name in sized]
            common.print_json({"rows": rows, "cost": plan.cost})
        else:
            typer.echo(plan)
        return
    with running.users_code(reword), train.searched(), ExitStack() as stack:
        executor = None if ray is None else stack.enter_context(ss.RayExecutor(ray or None, cpus=cpus, gpus=gpus))
        search: Callable[..., Any] = partial(
            ss.tune, train, total, budget, seed, workers=workers, executor=executor, retries=retries,
            time_limit=time_limit, same_job=same_job, progress=True, show_output=show_output, log_to=log_to or (),
            **settings,
        )  # fmt: skip
        if journal or no_journal:
            result = _recorded(search, journal)
        else:
            stem = _journal_stem(target, train, [total, {"seed": seed, **settings}])
            result, journal = _resume_or_start(search, stem, run)
    # A command that takes only the peak follows a schedule of its own, which a schedule file would misstate.
    if journal and not output and (not command or "schedule" in command.placeholders):
        output = Path(f"{journal}.schedule.json")
    if not processes.rank():
        _finish(result, command, output if result.schedule else None, report, plot, as_json)
        if journal and not result.cancelled:
            more = f"--journal {shlex.quote(str(journal))} and a larger --budget"
            typer.echo(f"To refine this search, add {more}.", err=True)
    if result.cancelled:
        raise typer.Exit(common.Exit.INTERRUPTED)
    if not result.conclusive:
        raise typer.Exit(common.Exit.NO_ANSWER)
    if run:
        full_run.run(result, train, out, journal, quiet_stdout=as_json)


def _read_also(texts: Sequence[str]) -> dict[str, Setting | None]:
    def number(text: str) -> float | None:
        text = text.strip()
        if text.endswith("%"):
            return float(text[:-1]) / 100
        return None if not text else int(text) if text.lstrip("+-").isdecimal() else float(text)

    settings: dict[str, Setting | None] = {}
    for text in texts:
        name, _, numbers = text.partition("=")
        if (name := name.strip().replace("-", "_")) in settings:
            raise ValueError(f"--also names {name} twice.")
        try:
            value, low, high = map(number, numbers.split(":") if ":" in numbers else [numbers, "", ""])
        except ValueError:
            raise ValueError(f"--also {text}: write one NAME=VALUE, or NAME=VALUE:LOW:HIGH, in numbers.") from None
        settings[name] = None if value is None else ss.Setting(value, low, high)
    return settings


def _check_command(
    command: Command, counts_epochs: bool, steps_per_epoch: int | None, recipes: int, parallel: bool
) -> None:
    """Refuse a command that does not fit the other options."""
    from stepsize.search.commands.placeholders import names_in
    from stepsize.search.commands.watch import shared_result

    used = command.placeholders
    if recipes > 1 and "schedule" not in used:
        common.fail("Recipes cannot be compared unless the command takes {schedule}.")
    if "epochs" in used and not (counts_epochs or steps_per_epoch):
        common.fail("The command takes {epochs}: give the full run's with --epochs N, in place of --steps.")
    if "steps" in used and counts_epochs and not steps_per_epoch:
        common.fail("The command takes {steps}, and --epochs alone does not tell them: add --steps-per-epoch N.")
    if parallel and command.result_file and not {"dir", "peak"} & names_in([command.result_file], command.also):
        common.fail(shared_result(command.result_file))


def _journal_stem(target: list[str], train: Command | Target, settings: list[Any]) -> str:
    """Name a job's journals by its script and a digest. No argument's text gets in, since it may be a secret."""
    from stepsize.search.commands.masking import Masker
    from stepsize.search.journal.identity import digest

    masked = list(map(Masker(target), target))
    script = next(iter(train.entry_files), Path(masked[0]))
    return f"{re.sub(r'[^A-Za-z0-9_]+', '-', script.stem)[:40]}-{digest([masked, *settings])[:6]}"


def _recorded(search: Callable[..., TuneResult], journal: Path | None) -> TuneResult:
    from stepsize.trials import processes

    if journal and not processes.rank():
        typer.echo(f"Recording trials in {journal}", err=True)
    return search(journal=journal)


def _resume_or_start(search: Callable[..., TuneResult], stem: str, run: bool) -> tuple[TuneResult, Path]:
    """Go on with the job's last search if it, or its full run, is unfinished and still holds. Or start afresh."""
    from stepsize.search.commands.watch import make_home
    from stepsize.search.journal import file

    home = make_home(Path())
    numbers = (path.stem.rpartition("-")[2] for path in home.glob(f"{stem}-*.jsonl"))
    newest = max((int(number) for number in numbers if number.isdecimal()), default=0)
    last, fresh = (home / f"{stem}-{number}.jsonl" for number in (newest, newest + 1))
    try:
        is_unfinished = last.exists() and (not file.read(last).finished or (run and full_run.mark(last).exists()))
    except file.JournalError:
        is_unfinished = False
    if is_unfinished:
        try:
            return _recorded(search, last), last
        except file.JournalMismatchError:
            typer.echo(f"The job has changed since {last} was written, so the search starts afresh.", err=True)
    return _recorded(search, fresh), fresh


def _finish(
    result: TuneResult, command: Command | None, output: Path | None, report: Path | None, plot: Path | None,
    as_json: bool,
) -> None:  # fmt: skip
    line = command.line(result.trial()) if command and result.schedule else None
    print_result(result, as_json, line, output, for_command=command is not None)
    with common.input_errors():
        running.save_all(result, output, plot)
        if report:
            result.save(report, command=line or (command.line() if command else None))
            typer.echo(f"Saved {report}", err=True)
