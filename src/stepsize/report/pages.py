"""Self-contained HTML reports."""

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup
from matplotlib.axes import Axes

from stepsize.report.carrying import draw_fitted, draw_trend
from stepsize.report.tuning import by_rung, draw_curves, draw_effect, draw_range_test, draw_valleys
from stepsize.schedules import parse, picture

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("stepsize.report"), autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True
)


def _figure(paint: Callable[[Axes], object], size: tuple[float, float] = (8, 4.2)) -> Markup:
    return Markup(picture.svg(paint, size))  # Matplotlib escapes the text in it.


def _save(path: Path, paint: Callable[[Axes], object], template: str, parts: Callable[[], dict[str, Any]]) -> None:
    if path.suffix.lower() in (".png", ".svg"):
        picture.save(paint, path)
    elif path.suffix.lower() in (".html", ".htm"):
        path.write_text(_TEMPLATES.get_template(template).render(plot=_figure(paint), **parts()), encoding="utf-8")
    else:
        raise ValueError(f"{path}: a report ends in .html, and a plot in .png or .svg.")


def save_tuning(result: Mapping[str, Any], path: Path) -> None:
    """Write the report or the plot of a search."""

    def parts() -> dict[str, Any]:
        reported = [(title, own) for title, own in by_rung(result).items() if any(trial["curve"] for trial in own)]
        schedule = result["schedule"] and parse(result["schedule"])
        return {
            "result": result,
            "effects": [_figure(partial(draw_effect, result, name), (4.4, 3.2)) for name in result["effects"]],
            "fitted": result["fitted"] and _figure(partial(draw_fitted, result)),
            "trend": result["trend"] and _figure(partial(draw_trend, result)),
            "curves": [_figure(partial(draw_curves, *rung), (5.2, 3.2)) for rung in reported],
            "schedule": schedule and _figure(partial(picture.draw, [schedule]), (8, 2.6)),
        }

    _save(path, partial(draw_valleys, result), "tuning.html", parts)


def save_range_test(result: Mapping[str, Any], path: Path) -> None:
    """Write the report or the plot of a range test."""
    _save(path, partial(draw_range_test, result), "ranging.html", lambda: {"result": result})
