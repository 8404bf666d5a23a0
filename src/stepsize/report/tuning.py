"""Plots of a search, a range test, a horizon sweep and a fit, from their results as plain data."""

import statistics
from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import LogNorm

from stepsize.report.scales import fit_range, fit_values
from stepsize.schedules.picture import new_axes, tidy
from stepsize.trials import breakdown
from stepsize.trials.running import HARMLESS_PEAK

ACCENT, INK = "#c2410c", "#1e3a5f"
_HUES = "Greens", "Blues", "Purples", "Greys", "RdPu", "YlOrBr"
_MAGNIFIED = "\nmagnified near the best"


def by_rung(result: Mapping[str, Any]) -> dict[str, list[dict[str, Any]]]:
    """Group the winning recipe's trials that trained at today's settings by size and length, in order of peak."""
    groups: dict[str, list[dict[str, Any]]] = {}
    for trial in sorted(result["trials"], key=lambda t: (result["sizes"].get(t["size"], 0), t["steps"], t["peak"])):
        is_shown = trial["purpose"] in ("peak", "size") and trial["peak"] > HARMLESS_PEAK and not trial["failure"]
        if is_shown and trial["recipe"] == result["recipe"]:
            size = f"{trial['size']}, ".replace("$", r"\$") * (len(result["sizes"]) > 1)
            groups.setdefault(f"{size}{trial['steps']:,} {result['step_name']}", []).append(trial)
    return groups


def rung_colours(groups: Mapping[str, Sequence[Mapping[str, Any]]]) -> dict[str, Any]:
    """Give each group a colour that darkens with its length. Several sizes have a hue each."""
    by_size: dict[str | None, list[str]] = {}
    for label, trials in groups.items():
        by_size.setdefault(trials[0]["size"], []).append(label)
    colours: dict[str, Any] = {}
    for hue, labels in zip(cycle(_HUES if len(by_size) > 1 else ["viridis_r"]), by_size.values()):
        shades = np.linspace(0.9, 0.4 if len(by_size) > 1 else 0.2, len(labels))[::-1]
        colours |= dict(zip(labels, colormaps[hue](shades), strict=True))
    return colours


def advice_label(result: Mapping[str, Any]) -> str:
    """Name the advised peak in a plot of trials at today's settings, which it may not be meant for."""
    is_moved = any(effect["value"] != effect["today"] for effect in result["effects"].values())
    return f"use {result['peak']:g}" + ",\nwith the new settings" * is_moved


def legend_beside(ax: Axes, title: str | None = None) -> None:
    """Put the legend where it hides no trial."""
    ax.legend(title=title, fontsize="small", loc="upper left", bbox_to_anchor=(1, 1), frameon=False)


def frame_scores(
    ax: Axes, runs: Sequence[tuple[float, float | None]], needed: Sequence[float], metric: str, *, maximize: bool
) -> None:
    """Fit the axes to some peaks and scores, and mark at the edge each run that has no place on them."""
    scores = [score for _, score in runs if score is not None]
    is_magnified = False
    if scores or needed:
        middle = (statistics.median_high if maximize else statistics.median_low)(scores or needed)
        is_magnified = fit_values(ax, scores or needed, [*needed, middle], maximize=maximize)
    low, high = ax.get_ylim()
    diverged = [peak for peak, score in runs if score is None]
    beyond = [peak for peak, score in runs if score is not None and not low <= score <= high]
    for peaks, marker, label in (diverged, "x", "diverged"), (beyond, "v" if maximize else "^", "off the scale"):
        if peaks:
            edge = [0.03 if maximize else 0.97] * len(peaks)
            ax.plot(peaks, edge, marker, color="crimson", transform=ax.get_xaxis_transform(), label=label)
    direction = "higher" if maximize else "lower"
    tidy(ax, "peak learning rate", f"{metric} ({direction} is better)" + _MAGNIFIED * is_magnified)
    ax.yaxis.label.set_parse_math(False)
    if runs:
        ax.set_xscale("log")
        legend_beside(ax)


def draw_valleys(result: Mapping[str, Any], ax: Axes | None = None) -> Axes:
    """Draw the score against the peak, a line for each length."""
    ax = ax or new_axes()
    groups, sign = by_rung(result), -1 if result["maximize"] else 1
    needed: list[float] = []
    for label, colour in rung_colours(groups).items():
        scored = [trial for trial in groups[label] if not trial["diverged"]]
        scores = [trial["score"] for trial in scored]
        ax.plot([trial["peak"] for trial in scored], scores, "o-", color=colour, ms=4, label=label)
        if scores:  # Scores up to the best are of runs that trained; those after it may be astronomical.
            needed += scores[: int(np.argmin(sign * np.array(scores))) + 1]
    untrained = [trial for trial in result["trials"] if trial["peak"] <= HARMLESS_PEAK and trial["score"] is not None]
    if untrained:
        needed.append(untrained[0]["score"])
        ax.axhline(needed[-1], color="grey", ls=":", label="untrained")
    if result["interval"]:
        ax.axvspan(
            *result["interval"], color=ACCENT, alpha=0.12, lw=0, label="holds the full run's\nbest, 9 times in 10"
        )
        ax.axvline(result["peak"], color=ACCENT, label=advice_label(result))
    runs = [(trial["peak"], trial["score"]) for trials in groups.values() for trial in trials]
    frame_scores(ax, runs, needed, result["metric"] or "score", maximize=result["maximize"])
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
    # The doubt far from any trial would flatten the curve.
    fit_range(ax, max(low.min(), middle.min() - np.ptp(middle)), high.max())
    tidy(ax, name, "gain in the full run")
    ax.legend(fontsize="small", loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)


def draw_curves(title: str, trials: Sequence[Mapping[str, Any]], ax: Axes) -> None:
    """Draw the training losses of trials of one size and length."""
    peaks = [trial["peak"] for trial in trials]
    shade = LogNorm(min(peaks) / 1.01, max(peaks) * 1.3)
    sound: list[breakdown.Floats] = []
    broken: list[breakdown.Floats] = []
    for trial in trials:
        curve = np.array(trial["curve"], float)
        middles = (np.arange(len(curve)) + 0.5) * trial["updates"] / max(len(curve), 1)
        ax.plot(
            middles, curve, lw=1.2, color=colormaps["plasma"](0.9 * shade(trial["peak"])), label=f"{trial['peak']:g}"
        )
        if len(finite := curve[np.isfinite(curve)]):
            (broken if trial["diverged"] else sound).append(finite)
    # Half of the curves are shown whole however far they rise, and the rest unless they dwarf those.
    shown = sound or [np.array([own.min(), own[0]]) for own in broken]
    is_magnified = bool(shown) and fit_values(
        ax, np.concatenate(shown), [statistics.median_low(own.max() for own in shown)]
    )
    tidy(ax, "update", "training loss" + _MAGNIFIED * is_magnified)
    ax.set_title(title, fontsize="medium")
    legend_beside(ax, "peak")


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
