"""The cells of a CSV or TSV file, and the numbers in them, as spreadsheets of any country write them."""

import csv
import re
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from quantizer._errors import DataError
from quantizer._text import read_text, shorten

MOST_BYTES = 64_000_000
_MISSING = ("", "na", "n/a", "#n/a", "null", "none")
_NUMBER = re.compile(r"[+-]?((\d[\d.,]*|[.,]\d+)(e[+-]?\d+)?|nan|inf|infinity)", re.IGNORECASE)
_DATE = re.compile(r"\d+\.\d\d?\.\d+")
_TIDY = str.maketrans("\N{MINUS SIGN}", "-", "'\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}")


class Line(NamedTuple):
    number: int
    cells: list[str]


def read_cells(path: Path) -> tuple[list[Line], str]:
    """The rows that are not empty, and the separator."""
    lines = read_text(path, DataError, MOST_BYTES).removesuffix("\x1a").split("\n")
    if stated := re.fullmatch(r'"?sep=(.)"?', lines[0], re.IGNORECASE):  # Excel's way to say it.
        separator, lines[0] = stated[1], ""
    else:
        separator = _separator([line for line in lines if line.strip()])
    reader = csv.reader(
        (f"{line.strip() if separator == ' ' else line}\n" for line in lines),
        delimiter=separator,
        skipinitialspace=True,
    )
    try:
        rows = [Line(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise DataError(f"cannot read {path}: line {reader.line_num}: {error}") from error
    return [row for row in rows if any(row.cells)], separator


def _separator(lines: list[str]) -> str:
    """From the starts of the last lines: titles come first, and detection is slow on much text."""
    from clevercsv import Detector

    tail = [line[:400] for line in lines[-30:]]
    # Spaces also pad cells and stand in names, so they are a candidate only where nothing else is.
    candidates = [each for each in ",;\t|" if any(each in line for line in tail[-2:])] or [" "]
    dialect = Detector().detect("\n".join(tail), delimiters=candidates)
    return (dialect and dialect.delimiter) or candidates[0]


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell.translate(_TIDY))) and not _DATE.fullmatch(cell)


def is_missing(cell: str) -> bool:
    return cell.lower() in _MISSING


def _may_group(mark: str, cell: str) -> bool:
    """Whether the mark can stand between thousands here, as in 1,234."""
    return bool(re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+((?![{mark}])[.,]\d*)?", cell))


def decimal_mark(lines: Iterable[Line], separator: str) -> str:
    """One for the whole file. Refuses a file in which 1,234 or 1.234 has two readings."""
    certain: dict[str, str] = {}
    doubtful: dict[str, str] = {}
    has_whole_numbers = False
    for line in lines:
        for cell in line.cells:
            marks = [mark for mark in ".," if mark in cell]
            has_whole_numbers |= not marks and cell != ""
            for mark in marks:
                if mark not in certain and is_number(cell):
                    found = doubtful if _may_group(mark, cell.translate(_TIDY)) else certain
                    found.setdefault(mark, f"{cell} on line {line.number}")
    if len(certain) == 2:
        raise DataError(f"it mixes decimal points and commas: {' and '.join(certain.values())}")
    if certain or not doubtful:
        return next(iter(certain), ".")
    (mark, example), *others = doubtful.items()
    is_usual = separator != ";" if mark == "." else separator == ";"
    if others or (has_whole_numbers and not is_usual):
        raise DataError(
            f"{example} may have decimals or thousands: save the numbers without grouping, and with points"
        )
    return mark


def numbers(line: Line, mark: str) -> list[float]:
    """An empty cell is NaN."""
    other = "," if mark == "." else "."
    values = []
    for cell in line.cells:
        try:
            values.append(float(cell if mark == "." else cell.replace(".", "?").replace(",", ".")))
        except ValueError:
            try:
                tidy = "nan" if is_missing(cell) else cell.translate(_TIDY)
                values.append(float(tidy.replace(other, "").replace(mark, ".")))
            except ValueError:
                raise DataError(f"line {line.number} has {shorten(cell)!r}, which is not a number") from None
    return values
