"""Line charts for the terminal."""

import sys
from collections.abc import Sequence
from itertools import cycle

import numpy as np
import typer
from numpy.typing import ArrayLike

_MARKERS = "*o+x#%"
_COLOURS = ("blue", "yellow", "green", "magenta", "cyan", "red")
_BRAILLE_DOTS = np.array([[0x01, 0x08], [0x02, 0x10], [0x04, 0x20], [0x40, 0x80]])
_MARGIN = 11


def chart(lines: Sequence[tuple[ArrayLike, ArrayLike]], width: int, height: int = 14) -> tuple[str, list[str]]:
    """Draw lines of (x, y) from zero up. Return the drawing, and the legend's mark for each line.

    A terminal gets Braille dots in colour. A pipe gets ASCII, with a marker for each line.
    """
    fine = sys.stdout.isatty() and "utf" in sys.stdout.encoding.lower()
    columns = max(width - _MARGIN - 1, 10)
    right, top = (max(float(np.asarray(line[axis]).max()) for line in lines) or 1 for axis in (0, 1))
    cells = np.full((height, columns), " ", dtype=object)
    legend = []
    for (x, y), marker, colour in zip(lines, cycle(_MARKERS), cycle(_COLOURS), strict=False):
        across = np.linspace(0, np.asarray(x).max(), 40 * columns)
        level = np.interp(across, np.asarray(x, float), np.asarray(y, float))
        dot_rows = np.rint((1 - level / top) * (4 * height - 1)).astype(int)
        dot_columns = np.rint(across / right * (2 * columns - 1)).astype(int)
        patterns = np.zeros((height, columns), int)
        np.bitwise_or.at(patterns, (dot_rows // 4, dot_columns // 2), _BRAILLE_DOTS[dot_rows % 4, dot_columns % 2])
        for cell in zip(*patterns.nonzero(), strict=True):
            cells[cell] = typer.style(chr(0x2800 + patterns[cell]), fg=colour) if fine else marker
        legend.append(typer.style("━", fg=colour) if fine else marker)
    side, corner, base = "│└─" if fine else "|+-"
    labels = [f"{top:.3g}", *[""] * (height - 2), "0"]
    rows = [f"{label:>{_MARGIN - 2}} {side}{''.join(row)}".rstrip() for label, row in zip(labels, cells, strict=True)]
    indent = " " * (_MARGIN - 1)
    return "\n".join([*rows, indent + corner + base * columns, f"{indent} 0{right:>{columns - 1},.0f}"]), legend
