"""The pictures of "Choosing a schedule"."""

from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.textbook.claims import SHAPES
from stepsize.schedules.picture import sample, tidy

FOLDER = Path(__file__).parents[2] / "docs" / "img"
TITLES = {"fashion": "Fashion-MNIST, SGD with momentum", "transformer": "Transformer, AdamW"}


def _shapes(figure, tables):
    order = sorted(
        SHAPES, key=lambda shape: -sum(rows[shape]["loss"] / rows["cosine"]["loss"] for rows in tables.values())
    )
    outlines, *panels = figure.subplots(1, 3, sharey=True, width_ratios=(1, 3, 3))
    for height, shape in enumerate(order):
        steps, rates = sample(SHAPES[shape].over(1000).with_peak(0.7))
        outlines.fill_between(steps, height - 0.35, height - 0.35 + rates, linewidth=0, alpha=0.6)
    outlines.set(xticks=[], yticks=range(len(order)), yticklabels=order, frame_on=False)
    for ax, (name, rows) in zip(panels, tables.items(), strict=True):
        for height, shape in enumerate(order):
            ax.errorbar(rows[shape]["loss"], height, xerr=rows[shape]["spread"], fmt="o")
        tidy(ax, "validation loss", "")
        ax.set_title(TITLES[name], fontsize="medium")


def _curves(ax, tables, x, top):
    """Plot loss against the rows' labels. Runs that are off the chart are marked along its top."""
    for index, (label, rows) in enumerate(tables.items()):
        places, losses = list(map(float, rows)), [row["loss"] for row in rows.values()]
        (line,) = ax.plot(places, [loss if loss < top else float("nan") for loss in losses], "o-", label=label)
        lost = [place for place, loss in zip(places, losses, strict=True) if loss >= top]
        ax.plot(lost, [top * (1 - 0.015 * index)] * len(lost), "x", color=line.get_color())
    ax.set_xscale("log")
    ax.set_xticks(places, list(map(str, rows)))
    ax.minorticks_off()
    tidy(ax, x, "validation loss")
    ax.legend(frameon=False, loc="upper left", bbox_to_anchor=(1, 1))


def _warmup(figure, tables):
    _curves(figure.subplots(), tables, "peak rate", top=float("inf"))


def _scaling(figure, tables):
    rules = {rule: rows for rule, rows in tables.items() if rule != "noise scale"}
    ax, noise = figure.subplots(), tables["noise scale"]["at 50%"]
    ax.axvspan(noise["low"], noise["high"], color="0.9", label="noise scale at mid-run")
    _curves(ax, rules, "batch size (× marks a loss off the chart)", top=0.6)


def draw(claim, tables):
    """Draw the picture of a claim, if it has one."""
    if paint := {"shapes": _shapes, "warmup": _warmup, "scaling": _scaling}.get(claim):
        figure = Figure(figsize=(8, 3.6 if claim == "shapes" else 3), layout="constrained")
        paint(figure, tables)
        FOLDER.mkdir(parents=True, exist_ok=True)
        figure.savefig(FOLDER / f"choosing-{claim}.png", dpi=130)
