"""CSV, as trainers write it and as spreadsheets save it."""

import csv
import io
import re
import warnings
from collections import Counter
from collections.abc import Collection
from contextlib import suppress

import pandas as pd

from stepsize.runs.logs import columns
from stepsize.runs.logs.table import ABSENT, GROUPED, Table, plain_name

_SEPARATORS = ",;\t| "
_HEAD, _HEAD_LINES = 10**6, 60
_TITLE_LINES = 8
_VALUE = re.compile(r"[\s:=]\[?[+-]?\d")
_MOST_COLUMNS = 20_000
_MOST_BROKEN_LINES = 0.02


def read_delimited(text: str, named: Collection[str], *, finished: bool) -> Table:
    """Read a table. The columns `named` by the user help to find the header. Unless `finished`, it may be cut short."""
    lines = text.split("\n", _HEAD_LINES)[:_HEAD_LINES]
    start, separator = _find_header(lines, named)
    header = _cells(lines[start], separator)
    if len(header) > _MOST_COLUMNS:
        raise ValueError(f"The table has {len(header):,} columns, and the limit is {_MOST_COLUMNS:,}: export fewer.")
    body = text[sum(len(line) + 1 for line in lines[: start + 1]) :]
    table = Table({}, decimal=_decimal_mark(body, separator))
    if not finished and _ends_half_written(body, separator, len(header)):
        body = body[: body.rfind("\n") + 1]
        table.notes.append("The last line is half-written, and was skipped.")
    if finished:
        table.length = len(body.rstrip().splitlines())

    # A run that resumes may write its header again. Blanking it keeps the columns numeric, and so quick to read.
    parts = body.split(lines[start] + "\n")
    for part in parts[:-1]:
        table.reopened.append(part.count("\n") + (table.reopened[-1] + 1 if table.reopened else 0))
    frame = _parse("\n".join(parts), separator, len(header), table)
    seen: Counter[str] = Counter()
    for position, name in enumerate(map(plain_name, header)):
        seen[name] += 1
        if name and len(cells := frame[position].dropna()):
            table.columns[name if seen[name] == 1 else f"{name} ({seen[name]})"] = cells
        elif name:
            table.empty.append(name)
    return table


def has_header(text: str, named: Collection[str]) -> bool:
    """Whether a line near the top has cells that name a table's columns, whatever text its rows may hold."""
    asked, lines = set(map(columns.words, named)), text[:_HEAD].split("\n")[:_HEAD_LINES]

    def is_header(row: int, mark: str) -> bool:
        names = _cells(lines[row], mark)[:100]
        known = [name for name in names if columns.is_known(name) or columns.words(name) in asked]
        # A title has no cells of numbers under it, and a printed `step,10,loss,2.5` has them in itself.
        return (
            sum(not _VALUE.search(name) for name in known) > 1
            and not any(map(_is_number, names))
            and any(_is_number(cell) for line in lines[row + 1 :] for cell in _cells(line, mark)[:100])
        )

    return any(is_header(row, mark) for row in range(min(_TITLE_LINES, len(lines))) for mark in ",;\t")


def _cells(line: str, separator: str) -> list[str]:
    try:
        return next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True), [])
    except csv.Error:
        return []


def _is_number(cell: str) -> bool:
    return re.fullmatch(r"[+-]?([\d.,]*\d[\d.,]*(e[+-]?\d+)?|nan|inf)", cell.strip()[:50], re.IGNORECASE) is not None


def _find_header(lines: list[str], named: Collection[str]) -> tuple[int, str]:
    """Return the line and the separator that give the most known names, with numbers under them."""
    asked = set(map(columns.words, named))

    def likeness_to_header(row: int, separator: str) -> tuple[int, ...]:
        names, *below = [_cells(line, separator) for line in lines[row : row + 6]]
        known = sum(columns.is_known(name) or columns.words(name) in asked for name in names[:100])
        # A title can mention "step" and "loss" too, but the line under it is no row of numbers.
        next_row = next((cells for cells in below if any(map(str.strip, cells))), [])
        numbers_below = any(sum(map(_is_number, cells[:100])) > 1 for cells in below)
        is_header = numbers_below and sum(map(bool, names)) > 1 and not any(map(_is_number, names[:100]))
        return is_header, separator != " ", known, any(map(_is_number, next_row[:100])), -row

    places = [(row, mark) for row, line in enumerate(lines) for mark in _SEPARATORS if mark in line.strip(" ")]
    worded = [(row, mark) for row, mark in places if re.search(r"[^\W\d_]{2}", lines[row])]
    worded = worded or [(row, ";") for row, line in enumerate(lines) if columns.words(line) in asked]  # One column.
    if not worded:
        raise ValueError("No row of column names was found: start the table with one, such as step,lr,loss.")
    return max(worded, key=lambda place: likeness_to_header(*place))


def _decimal_mark(body: str, separator: str) -> str:
    sample = body[:20_000].split("\n")[:200] + body[-20_000:].split("\n")[1:][-200:]
    cells = [cell.strip() for line in sample for cell in _cells(line, separator) if _is_number(cell)]
    unambiguous = [cell for cell in cells if not re.fullmatch(GROUPED, cell)]
    if any(cell.rfind(",") > cell.rfind(".") for cell in unambiguous):
        return ","
    if any("." in cell for cell in unambiguous) or not (doubtful := [cell for cell in cells if cell.count(",") == 1]):
        return "."
    if separator == ",":
        raise ValueError(
            f"The comma in {doubtful[0]!r} could mark decimals or thousands: save the numbers with a decimal point."
        )
    return ","


def _ends_half_written(body: str, separator: str, width: int) -> bool:
    """Whether the writer was stopped inside the last line. Many a whole file lacks the final newline too."""
    *earlier, last = body.rsplit("\n", 9)[-9:]
    if not last.strip():
        return False
    cells, rows = _cells(last, separator), [_cells(line, separator) for line in earlier]
    if last.count('"') % 2 or len(cells) < min([width, *(len(row) for row in rows if row)]):
        return True
    above = [row[len(cells) - 1].strip() for row in rows if len(row) >= len(cells) > 0]
    cell, above = cells[-1].strip(), [cell for cell in above if _is_number(cell)]
    if not above or cell in ABSENT or cell.isalpha():
        return False
    if not _is_number(cell) or cell.endswith("."):
        return True
    with suppress(ValueError):
        value, *before = (float(number.replace(",", ".")) for number in (cell, *above[::-1]))
        missing_digits = min(map(len, above)) - len(cell)
        decayed_to_zero = value == 0 and len(before) > 1 and before[0] <= 1.01 * (before[1] - before[0])
        far_off = not abs(before[0]) / 2 <= abs(value) <= 2 * abs(before[0])
        return not decayed_to_zero and (missing_digits > 6 or (missing_digits > 0 and far_off))
    return False


def _parse(body: str, separator: str, width: int, table: Table) -> pd.DataFrame:
    # Two spare columns catch rows that are too long, which pandas would shift or cut without a word.
    spare = [width, width + 1]
    try:
        with warnings.catch_warnings(record=True) as complaints:
            warnings.simplefilter("always")
            frame = pd.read_csv(
                io.BytesIO(body.encode()),
                sep=r"\s+" if separator == " " else separator,
                names=[*range(width), *spare],
                index_col=False,
                decimal=table.decimal,
                skipinitialspace=True,
                skip_blank_lines=False,
                keep_default_na=False,  # A logged NaN is a finding; an empty cell is not.
                na_values=list(ABSENT),
                on_bad_lines="warn",
            )
    except pd.errors.ParserError as error:
        raise ValueError(f"This is not a well-formed table ({str(error).strip()}): check its quotes.") from None
    unusable = frame[spare].notna().any(axis=1)
    broken = int(unusable.sum()) + sum(str(complaint.message).count("Skipping line") for complaint in complaints)
    if broken > max(1, _MOST_BROKEN_LINES * len(frame)):
        raise ValueError(
            f"{broken:,} rows have more cells than the header's {width}. If commas mark both columns and decimals, "
            "save the file with semicolons or decimal points; if a second log was appended, split the file."
        )
    if broken:
        table.notes.append(f"Rows with more cells than the header were skipped: {broken:,}.")
    if width > 1 and not pd.api.types.is_numeric_dtype(frame[0]):  # A line of words alone is a remark.
        unusable |= frame.iloc[:, 1:].isna().all(axis=1)
    return frame[~unusable] if unusable.any() else frame
