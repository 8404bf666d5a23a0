"""Picks of a learning rate, summed up as tables and a plot."""

import statistics
from typing import NamedTuple

from stepsize.schedules import picture


class Pick(NamedTuple):
    """One method's choice on one job and seed. `cost` is in full runs, with the final run counted."""

    method: str
    job: str
    group: str
    cost: float
    regret: float
    holds: bool | None = None
    """Whether the method's interval held the best peak."""


def grouped(picks, field):
    values = dict.fromkeys(getattr(pick, field) for pick in picks)
    return {value: [pick for pick in picks if getattr(pick, field) == value] for value in values}


def mean_regret(picks):
    return statistics.fmean(min(pick.regret, 1) for pick in picks)


def print_table(picks, digits=1):
    groups = sorted(grouped(picks, "group"), reverse=True)
    print(
        "| Method | Cost |", *(f"{group}: mean | median | worst | over 50% |" for group in groups), "Interval holds |"
    )
    print("|---" * (3 + 4 * len(groups)) + "|")
    for method, own in grouped(picks, "method").items():
        cells = [method, f"{statistics.fmean(pick.cost for pick in own):.2f}"]
        for some in ([pick for pick in own if pick.group == group] for group in groups):
            regrets = [min(pick.regret, 1) for pick in some]
            cells += [
                f"{figure:.{digits}%}" for figure in (mean_regret(some), statistics.median(regrets), max(regrets))
            ]
            cells.append(f"{sum(regret > 0.5 for regret in regrets)} of {len(regrets)}")
        held = [pick.holds for pick in own if pick.holds is not None]
        print("|", " | ".join([*cells, f"{statistics.fmean(held):.0%}" if held else ""]), "|")


def print_worst(picks, count=12):
    for method, own in grouped(picks, "method").items():
        worst = sorted(grouped(own, "job").items(), key=lambda item: -mean_regret(item[1]))[:count]
        print(f"\n{method}:", ", ".join(f"{job} {mean_regret(seeds):.0%}" for job, seeds in worst))


def plot(picks, ax):
    points = {
        method: (statistics.fmean(pick.cost for pick in own), 100 * mean_regret(own))
        for method, own in grouped([pick for pick in picks if pick.group == "supervised"], "method").items()
    }
    for prefix, colour in (("tune", "#c2410c"), ("Optuna", "#5b6472")):
        line = sorted(point for method, point in points.items() if method.startswith(prefix))
        ax.plot([x for x, _ in line], [y for _, y in line], color=colour, lw=1)
    for method, point in points.items():
        is_ours = method.startswith(("tune", "range"))
        colour = "#c2410c" if is_ours else "#5b6472"
        ax.plot(*point, "o", color=colour)
        label = f"stepsize {method}" if is_ours else method
        is_left = point[0] == 1 or method == "range test"  # The others crowd them on the right.
        place = {"xytext": (-6 if is_left else 6, -2), "ha": "right" if is_left else "left"}
        ax.annotate(label, point, **place, textcoords="offset points", color=colour, fontsize="small")
    ax.set(xscale="log", yscale="log", xlim=(0.4, 22), ylim=(0.5, 80))
    ax.minorticks_off()
    ax.set_xticks([1, 2, 4, 8, 16], ["1", "2", "4", "8", "16"])
    ax.set_yticks([0.5, 1, 2, 5, 10, 20, 50], ["0.5%", "1%", "2%", "5%", "10%", "20%", "50%"])
    picture.tidy(ax, "cost in full runs, with the final run", "mean loss above the best of a full grid")
