"""Samples in a CSV or TSV file: one in each row, or a single one that fills the table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantizer._data.columns import Sheet, choose_columns
from quantizer._data.delimited import Line, decimal_mark, is_missing, is_number, numbers, read_cells
from quantizer._data.fitting import sample_shape
from quantizer._data.labels import LABEL_COLUMNS
from quantizer._data.options import DataOptions
from quantizer._errors import DataError
from quantizer._graph import Port
from quantizer._numerics import Array
from quantizer._text import counted

_TOTALS = ("total", "totals", "grand total", "sum")


@dataclass(frozen=True)
class Table:
    values: Array  # Rows by the columns that are inputs.
    names: list[str | None]  # Of these columns, in lower case.
    labels: list[str] | None
    description: str  # Of what each column is used for.
    warning: str | None


def load_table(path: Path, ports: Sequence[Port], options: DataOptions) -> Table:
    lines, separator = read_cells(path)
    header, body, warning = _split(lines)
    filled = sorted({at for line in body for at, cell in enumerate(line.cells) if cell})
    if short := next((line for line in body if len(line.cells) <= filled[-1]), None):
        long = next(line for line in body if len(line.cells) > filled[-1])
        raise DataError(
            f"line {short.number} has {counted(len(short.cells), 'cell')}, "
            f"and line {long.number} has {len(long.cells)}"
        )
    if header and len(header) == filled[-1] and _names_rows(body):  # R gives that column no cell up there.
        header = ["", *header]
    sheet = Sheet(header, body, filled)
    are_scalars = all(math.prod(sample_shape(port)) == 1 for port in ports)
    choice = choose_columns(sheet, options, _row_widths(ports), [port.name for port in ports if are_scalars])

    cells = [Line(line.number, [line.cells[at] for at in choice.inputs]) for line in body]
    mark = decimal_mark(cells, separator)
    values = np.empty((len(cells), len(choice.inputs)))
    for row, line in zip(values, cells, strict=True):
        row[:] = numbers(line, mark)
    labels = None if choice.label is None else sheet.cells(choice.label)
    return Table(values, list(map(sheet.name, choice.inputs)), labels, sheet.describe(choice), warning)


def _split(lines: list[Line]) -> tuple[list[str], list[Line], str | None]:
    """The header, the rows of numbers without titles and totals, and a warning if that was a close call."""
    lines = [
        Line(number, [first.lstrip("# ") if first.startswith("# ") else first, *rest])
        for number, (first, *rest) in lines
    ]
    width = max((sum(map(bool, line.cells)) for line in lines[-10:]), default=0)
    start = next((at for at in range(len(lines)) if _starts_data(lines, at, width)), None)
    if start is None:
        raise DataError("it holds no rows of numbers")
    warning = None
    if _counts_columns(lines[start].cells) and start + 1 < len(lines):
        if all(cell.isdigit() for line in lines[start : start + 2] for cell in line.cells):
            warning = "a first row of 0, 1, 2, ... was taken for the header that pandas writes"
        start += 1
    headers = [line.cells for line in lines[:start] if sum(map(bool, line.cells)) >= max(width - 1, 1)]
    named = (cells for cells in headers if {cell.lower() for cell in cells} & set(LABEL_COLUMNS))
    header = next(named, max(headers, key=lambda cells: len({*cells} - {""}), default=[]))  # Units repeat.
    body = [line for line in lines[start:] if line.cells not in headers]  # Joined files repeat theirs.
    if body and body[-1].cells[0].lower().rstrip(":") in _TOTALS:
        body.pop()
    if not body:
        raise DataError("it holds no rows of numbers")
    return header, body, warning


def _starts_data(lines: list[Line], at: int, width: int) -> bool:
    """Mostly numbers, or any number below a header: the other cells may be text, or faulty."""
    cells = lines[at].cells
    present = [cell for cell in cells if not is_missing(cell)]
    is_title = len(present) == 1 < width - 1 or len(cells) < width / 2
    follows_header = at > 0 and sum(map(bool, lines[at - 1].cells)) >= max(width, 3)
    count = sum(map(is_number, present))
    return not is_title and count > 0 and (count >= len(present) / 2 or follows_header)


def _names_rows(body: list[Line]) -> bool:
    cells = [line.cells[0] for line in body]
    is_unique = len(set(cells)) == len(cells)
    return is_unique and (all(map(str.isdecimal, cells)) or not any(map(is_number, cells)))


def _counts_columns(cells: list[str]) -> bool:
    found = list(filter(is_number, cells))
    return len(found) > 2 and found == [str(at) for at in range(len(found))]


def _width(ports: Sequence[Port]) -> int | None:
    shapes = [sample_shape(port) for port in ports]
    return None if any(-1 in shape for shape in shapes) else sum(map(math.prod, shapes))


def _row_widths(ports: Sequence[Port]) -> set[int]:
    """A row holds a sample, or the last axes of one that fills the table."""
    shape = sample_shape(ports[0]) if len(ports) == 1 else ()
    return {_width(ports) or -1, *(math.prod(shape[axis:]) for axis in range(len(shape)))}


def fit_table(table: Table, ports: Sequence[Port]) -> dict[str, Array]:
    """A stack for each input. The columns fill them in order."""
    values, shapes = table.values, [sample_shape(port) for port in ports]
    rows, columns = values.shape
    if values.shape[1] == _width(ports):
        parts = np.split(values, np.cumsum([math.prod(shape) for shape in shapes])[:-1], axis=1)
        return {p.name: part.reshape(rows, *s) for p, part, s in zip(ports, parts, shapes, strict=True)}
    if len(ports) == 1 and (shape := shapes[0]).count(-1) <= 1:
        size, is_dynamic = abs(math.prod(shape)), -1 in shape
        if columns in (1, *_row_widths(ports)) and (
            values.size % size == 0 if is_dynamic else values.size == size
        ):
            return {ports[0].name: values.reshape(1, *shape)}
        if is_dynamic and columns % size == 0:
            return {ports[0].name: values.reshape(rows, *shape)}
    wanted = " + ".join(str(list(shape)) for shape in shapes)
    raise DataError(
        f"it has {counted(columns, 'column')} in {counted(rows, 'row')}, "
        f"and a sample has {_width(ports) or 'any number of'} values ({wanted}). "
        f"Name the inputs with --columns (now: {table.description})"
    )
