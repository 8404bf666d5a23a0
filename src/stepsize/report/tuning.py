"""Plots of a search, a range test, a horizon sweep and a fit, from their results as plain data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from stepsize.schedules.picture import new_axes, tidy
from stepsize.trials import breakdown
from stepsize.trials.running import HARMLESS_PEAK

ACCENT, INK = "#c2410c", "#1e3a5f"
_BLOWN_UP = 5  # A training loss that rises by more than so many times its first may leave the picture.


def by_rung(result: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """Group the winning recipe's trials that trained at today's settings by size and length, in order of peak."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for trial in sorted(result["trials"], key=lambda t: (result["sizes"].get(t["size"], 0), t["steps"], t["peak"])):
        is_shown = trial["purpose"] in ("peak", "size") and trial["peak"] > HARMLESS_PEAK and not trial["failure"]
        if is_shown and trial["recipe"] == result["recipe"]:
            size = f"{trial['size']}, ".replace("$", r"\$") * (len(result["sizes"]) > 1)
            groups.setdefault(f"{size}{trial['steps']:,} {result['step_name']}", []).append(trial)
    return groups


def fit_range(ax: Axes, low: float, high: float) -> None:
    """Show these values, and let those that blew up leave the picture."""
    margin = 0.08 * (high - low) or 0.05 * abs(high) or 1
    ax.set_ylim(low - margin, high + margin)
    ax.ticklabel_format(axis="y", useOffset=False)


def draw_valleys(result: Mapping[str, Any], ax: Axes | None = None) -> Axes:
    """Draw the score against the peak, a line for each length."""
    ax = ax or new_axes()
    groups, sign = by_rung(result), -1 if result["maximize"] else 1
    shown: list[float] = []
    colours = colormaps["viridis"](np.linspace(0.8, 0, len(groups)))
    for (label, trials), colour in zip(groups.items(), colours, strict=True):
        scored = [trial for trial in trials if not trial["diverged"]]
        scores = [trial["score"] for trial in scored]
        ax.plot([trial["peak"] for trial in scored], scores, "o-", color=colour, ms=4, label=label)
        if scores:  # Scores up to the best are of runs that trained; those after it may be astronomical.
            shown += scores[: int(np.argmin(sign * np.array(scores))) + 1]
    untrained = [trial for trial in result["trials"] if trial["peak"] <= HARMLESS_PEAK and trial["score"] is not None]
    if untrained:
        shown.append(untrained[0]["score"])
        ax.axhline(shown[-1], color="grey", ls=":", label="untrained")
    if diverged := [trial["peak"] for trials in groups.values() for trial in trials if trial["diverged"]]:
        edge = [0.03 if result["maximize"] else 0.97] * len(diverged)
        ax.plot(diverged, edge, "x", color="crimson", transform=ax.get_xaxis_transform(), label="diverged")
    if result["interval"]:
        ax.axvspan(*result["interval"], color=ACCENT, alpha=0.12, lw=0, label="holds the best, 9 times in 10")
        ax.axvline(result["peak"], color=ACCENT, label=f"use for {result['steps']:,}: {result['peak']:g}")
    if shown:
        fit_range(ax, min(shown), max(shown))
    direction = "higher" if result["maximize"] else "lower"
    tidy(ax, "peak learning rate", f"{result['metric'] or 'score'} ({direction} is better)")
    ax.yaxis.label.set_parse_math(False)
    if groups:
        ax.set_xscale("log")
        ax.legend(fontsize="small")
    return ax


def draw_effect(result: Mapping[str, Any], name: str, ax: Axes) -> None:
    """Draw what each value of a setting should gain in the full run, with the doubt and the values tried."""
    effect = result["effects"][name]
    values, low, middle, high = np.transpose(effect["curve"])
    ax.fill_between(values, low, high, color=ACCENT, alpha=0.15, lw=0, label="9 times in 10")
    ax.plot(values, middle, color=ACCENT)
    ax.axhline(0, color="grey", lw=0.8)
    ax.plot(effect["today"], 0, "o", color=INK, label=f"today: {effect['today']:g}")
    if effect["value"] != effect["today"]:
        ax.plot(effect["value"], effect["gain"], "*", color=ACCENT, ms=12, label=f"use {effect['value']:g}")
    tried = [trial["values"][name] for trial in result["trials"] if trial["purpose"] == "settings"]
    ax.plot(tried, [0.03] * len(tried), "|", color=INK, transform=ax.get_xaxis_transform(), label="tried")
    if effect["scale"] == "complement":
        ax.set_xscale("function", functions=(lambda x: -np.log(np.maximum(1 - x, 1e-12)), lambda x: 1 - np.exp(-x)))
        ticks = {1 - float(f"{distance:.1g}") for distance in np.geomspace(1 - values.min(), 1 - values.max(), 5)}
        ax.set_xticks(sorted(ticks), [f"{tick:.10g}" for tick in sorted(ticks)])
    elif effect["scale"] == "ratio" and values.max() > 10 * (least := values[values > 0].min(initial=np.inf)):
        ax.set_xscale("log") if values.min() else ax.set_xscale("symlog", linthresh=least)
    tidy(ax, name, "gain in the full run")
    ax.legend(fontsize="x-small")


def draw_curves(title: str, trials: Sequence[Mapping[str, Any]], ax: Axes) -> None:
    """Draw the training losses of trials of one size and length."""
    peaks = [trial["peak"] for trial in trials]
    shade = LogNorm(min(peaks) / 1.01, max(peaks) * 1.3)
    ends: list[float] = []
    for trial in trials:
        curve = np.array(trial["curve"], float)
        middles = (np.arange(len(curve)) + 0.5) * trial["updates"] / max(len(curve), 1)
        ax.plot(
            middles, curve, lw=1.2, color=colormaps["plasma"](0.9 * shade(trial["peak"])), label=f"{trial['peak']:g}"
        )
        if len(finite := curve[np.isfinite(curve)]):
            is_sound = not trial["diverged"] and finite.max() - finite[0] < _BLOWN_UP * abs(finite[0])
            ends += [finite.min(), finite.max() if is_sound else finite.min() if ends else finite[0]]
    if ends:
        fit_range(ax, min(ends), max(ends))
    tidy(ax, "update", "training loss")
    ax.set_title(title, fontsize="medium")
    ax.legend(title="peak", fontsize="x-small", title_fontsize="x-small", ncols=1 + (len(trials) > 5))


def draw_range_test(result: Mapping[str, Any], ax: Axes | None = None) -> Axes:
    """Draw a range test, from `RangeTestResult.to_dict()`."""
    ax = ax or new_axes()
    losses = np.array(result["losses"])
    ax.plot(result["rates"], np.where(np.isfinite(losses), losses, np.nan), color=INK)
    if len(finite := losses[np.isfinite(losses)]):
        low, high = finite.min(), finite[: max(finite.argmin() + 1, 5)].max()
        fit_range(ax, low, high + 0.4 * (high - low))
    if result["bounds"]:
        lower, upper = result["bounds"]
        ax.axvspan(lower, upper, color=ACCENT, alpha=0.12, lw=0, label=f"bounds {lower:g} to {upper:g}")
        ax.axvline(result["suggestion"], color=ACCENT, label=f"suggestion {result['suggestion']:g}")
        if result["divergence"]:
            ax.axvline(result["divergence"], color="crimson", ls=":", label=f"diverges at {result['divergence']:g}")
        ax.legend(fontsize="small")
    ax.set_xscale("log")
    tidy(ax, "learning rate", "loss")
    return ax


def draw_horizons(scores: Mapping[int, float], ax: Axes | None = None) -> Axes:
    """Draw final scores by length."""
    ax = ax or new_axes()
    ax.plot(list(scores), list(scores.values()), "o-", color=ACCENT)
    tidy(ax, "length of the run, in updates", "final score")
    return ax


def draw_fit(losses: breakdown.Floats, undone: Sequence[tuple[int, int]], ax: Axes | None = None) -> Axes:
    """Draw a run's training loss, and the stretches of updates that a guard undid."""
    ax, finite = ax or new_axes(), np.where(np.isfinite(losses), losses, np.nan)
    smooth = breakdown.running_median(np.nan_to_num(finite, nan=np.inf), breakdown.window(len(losses), 0.02))
    ax.plot(finite, color=INK, alpha=0.25, lw=0.5)
    ax.plot(smooth, color=INK)
    for number, (start, end) in enumerate(undone):
        ax.axvspan(start, end, color=ACCENT, alpha=0.2, lw=0, label=None if number else "undone by a rescue")
    fit_range(ax, np.nanmin(finite), max(finite[0], np.nanquantile(finite, 0.9)))
    tidy(ax, "update", "training loss")
    if undone:
        ax.legend(fontsize="small")
    return ax
