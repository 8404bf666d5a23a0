"""Logged cells, whatever file they came from, and the numbers that they hold."""

import re
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

ABSENT = ("", "NA", "N/A", "n/a", "#N/A", "None", "null", "NULL", "-", "--", "–", "—")
GROUPED = "[1-9][0-9]{0,2}(?:[.,'’ \u00a0\u202f][0-9]{3})+"
"""A whole number written with a mark between its thousands."""

_SPELLINGS = (
    (r"^(?:tensor\(|Array\(|np\.float\d+\(|tf\.Tensor\()([^,)]+).*|^\[([^,]+)\]$", r"\1\2"),
    (r"^=|[\s\"'’]", ""),
    ("−", "-"),
    ("^#NUM!$", "nan"),
)
_MOST_LISTED = 40


@dataclass
class Table:
    """Columns of cells. Each is indexed by its row in the file, and holds only the rows that have a value."""

    columns: dict[str, pd.Series]
    decimal: str = "."
    planned: int | None = None
    planned_epochs: int | None = None
    reopened: list[int] = field(default_factory=list)
    """The rows at which the log was opened again."""
    notes: list[str] = field(default_factory=list)
    empty: list[str] = field(default_factory=list)
    """The columns that have a name and no value."""
    is_printed: bool = False
    """Whether one program printed it. Losses side by side are then parts of one, where a table's may be of two runs."""
    length: int = 0
    """The rows of a finished CSV, with those whose cells are all empty."""

    def listing(self) -> str:
        """List the columns, for a message."""
        return listing(list(self.columns))

    def numbers(self, name: str) -> pd.Series[float]:
        """Return a column as numbers."""
        cells = self.columns[name]
        numbers, unreadable = self._parse(cells)
        if len(unreadable):
            raise ValueError(
                f"The column {name!r} holds {cells[unreadable[0]]!r:.60} in data row {unreadable[0] + 1:,}, "
                "which is not a number: correct the cell, or empty it."
            )
        return numbers

    def counts(self, name: str) -> pd.Series[float]:
        """Return a column of steps or epochs. A row with a word there, such as a total, is left out."""
        cells = self.columns[name]
        if not pd.api.types.is_numeric_dtype(cells):
            cells = cells.astype(str).str.strip()
            if cells.str.contains(r"\D").any():
                grouped = cells.str.fullmatch(GROUPED)
                # An epoch of 1.125 is a fraction if others, such as 1.25, can be nothing else.
                if not cells[~grouped].str.fullmatch(r"\d+[.,]\d*[1-9]\d*").any():
                    cells = cells.mask(grouped, cells[grouped].str.replace(r"\D", "", regex=True))
                cells = cells.str.replace(r"(?<=\d)\s*/\s*\d+$", "", regex=True)  # "3/100"
        numbers = self._parse(cells)[0]
        return numbers[numbers.abs() < np.inf]

    def _parse(self, cells: pd.Series) -> tuple[pd.Series[float], pd.Index]:
        """Return the numbers among the cells, and the rows of the cells that are neither number nor blank."""
        if self.decimal == "," and not pd.api.types.is_numeric_dtype(cells):  # Then 262.144 is a whole number.
            cells = cells.astype(str).str.replace(r"^(\s*[1-9]\d{0,2})\.(\d{3}\s*)$", r"\1\2", regex=True)
        try:
            return cells.astype(float), cells.index[:0]
        except ValueError, TypeError, OverflowError:
            text = cells.astype(str)
        numbers = pd.to_numeric(text.str.replace(self.decimal, "."), errors="coerce").astype(float)
        odd = text[numbers.isna()].str.strip()
        blank = odd.isin(ABSENT)
        odd = odd[~blank].str.normalize("NFKC")
        for pattern, plain in _SPELLINGS:
            odd = odd.str.replace(pattern, plain, regex=True)
        thousands = re.escape("." if self.decimal == "," else ",")
        odd = odd.str.replace(rf"{thousands}(?=\d{{3}}(?!\d))", "", regex=True).str.replace(self.decimal, ".")
        numbers[odd.index] = pd.to_numeric(odd, errors="coerce").astype(float)
        unreadable = odd.index[numbers[odd.index].isna() & ~odd.str.fullmatch(r"[+-]?nan", case=False)]
        return numbers.drop(blank.index[blank]), unreadable


def plain_name(name: object) -> str:
    """Return a name from a file on one line, with nothing that a terminal would act on."""
    return "".join(filter(str.isprintable, " ".join(str(name).split())))


def listing(names: list[str]) -> str:
    """List names, for a message."""
    more = f" and {len(names) - _MOST_LISTED:,} more" if len(names) > _MOST_LISTED else ""
    return (", ".join(f"{name!r:.120}" for name in names[:_MOST_LISTED]) or "none") + more
