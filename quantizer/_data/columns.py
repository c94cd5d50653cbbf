"""Which columns of a table are the model's inputs, and which one holds the labels."""

import operator
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from quantizer._data.delimited import Line, is_missing, is_number
from quantizer._data.labels import LABEL_COLUMNS
from quantizer._data.options import Column, DataOptions
from quantizer._errors import DataError
from quantizer._text import shorten

_ROW_NUMBERS = ("", "unnamed: 0")  # As pandas writes them.
_CLOCKS = ("time", "timestamp", "date", "datetime")
_INDEXES = (*_ROW_NUMBERS, "index", "id", *_CLOCKS)
_SURE_LABELS = ("label", "labels")
_NEVER_INPUTS = (*_SURE_LABELS, "class", "target", "outcome")
# These are labels at the end of a table, and features elsewhere.
_LAST_LABELS = ("outcome", "result", "output", "response", "diagnosis", "quality", "score", "price")
_MOST_CLASSES = 20
_NAMES_SHOWN = 12


class Choice(NamedTuple):
    inputs: list[int]
    label: int | None


@dataclass(frozen=True)
class Sheet:
    header: list[str]  # May be empty.
    body: list[Line]
    filled: list[int]  # The columns that have any cell.

    def name(self, at: int) -> str | None:
        """In lower case."""
        return self.header[at].lower() if at < len(self.header) else None

    def title(self, at: int) -> str:
        return shorten(self.header[at]) if self.name(at) else str(at + 1)

    def titles(self, columns: Sequence[int]) -> str:
        if not self.header:
            return _as_flag(columns)
        titles = list(map(self.title, columns))
        if len(titles) > _NAMES_SHOWN:
            return f"{', '.join(titles[:3])}, ..., {titles[-1]} ({len(titles)} in all)"
        return ", ".join(titles)

    def cells(self, at: int) -> list[str]:
        return [line.cells[at] for line in self.body]

    def describe(self, choice: Choice) -> str:
        unused = sorted({*self.filled} - {*choice.inputs, choice.label})
        parts = [f"{self.titles(choice.inputs)} as inputs"]
        parts += [] if choice.label is None else [f"{self.title(choice.label)} as the label"]
        return "; ".join(parts + [f"{self.titles(unused)} not used"] * bool(unused))


def choose_columns(
    sheet: Sheet, options: DataOptions, widths: Collection[int], scalar_inputs: Sequence[str]
) -> Choice:
    """`widths` are the numbers of columns that would fit. `scalar_inputs` are names to look for."""
    label = None if options.label_column is None else _find(sheet, options.label_column)
    by_name = {sheet.name(at): at for at in reversed(sheet.filled)}
    if options.columns is not None:
        inputs = _find_all(sheet, options.columns)
    elif scalar_inputs and all(name.lower() in by_name for name in scalar_inputs):
        inputs = [by_name[name.lower()] for name in scalar_inputs]
    else:
        return _infer(sheet, label, widths)
    return Choice(inputs, _named_label(sheet, but=inputs) if label is None else label)


def _find(sheet: Sheet, column: Column) -> int:
    """A name goes before a number, since pandas names columns 0, 1, 2."""
    text = str(column).strip()
    for spell in (str, str.lower) if isinstance(column, str) else ():
        found = [at for at in sheet.filled if spell(text) in map(spell, sheet.header[at : at + 1])]
        if len(found) > 1:
            raise DataError(f"it has several columns called {text!r}: give their numbers, counted from 1")
        if found:
            return found[0]
    if text.isdecimal() and int(text) - 1 in sheet.filled:
        return int(text) - 1
    raise DataError(f"it has no values in a column {text!r}: its columns are {sheet.titles(sheet.filled)}")


def _find_all(sheet: Sheet, columns: Sequence[Column] | str) -> list[int]:
    found: list[int] = []
    for column in columns.split(",") if isinstance(columns, str) else columns:
        span = re.fullmatch(r"\s*(\d+)-(\d+)\s*", str(column))
        if span and column not in sheet.header:
            first, last = (_find(sheet, int(end)) for end in span.groups())
            found += [at for at in sheet.filled if first <= at <= last]
        else:
            found.append(_find(sheet, column))
    return found


def _named_label(sheet: Sheet, but: Collection[int] = ()) -> int | None:
    names = {sheet.name(at): at for at in reversed(sheet.filled) if at not in but}
    last = sheet.filled[-1]
    if "x" in map(sheet.name, sheet.filled) and names.get("y") != last:  # A coordinate.
        names.pop("y", None)
    usual = (names[name] for name in LABEL_COLUMNS if name in names)
    return next(usual, last if sheet.name(last) in _LAST_LABELS and last not in but else None)


def _infer(sheet: Sheet, given_label: int | None, widths: Collection[int]) -> Choice:
    """Leaves out text, then the label and the index, until the rest fits. A column "y" may be an input."""
    first = sheet.filled[0]
    label = _named_label(sheet) if given_label is None else given_label
    index = first if sheet.name(first) in _INDEXES and first != label else None
    inputs = [
        at
        for at in sheet.filled
        if at != given_label
        and sheet.name(at) not in _SURE_LABELS
        and not (at == first and sheet.name(at) in _ROW_NUMBERS)
        and any(is_number(line.cells[at]) for line in sheet.body)
    ]
    is_coordinate = label is not None and sheet.name(label) == "y" and "x" in map(sheet.name, inputs)
    for at in (index, label) if is_coordinate else (label, index):
        if at in inputs and len(inputs) not in widths:
            inputs.remove(at)
    choice = Choice(inputs, None if label in inputs else label)
    if given_label is None and len(inputs) in widths:
        _refuse_if_ambiguous(sheet, choice, index)
    return choice


def _refuse_if_ambiguous(sheet: Sheet, choice: Choice, index: int | None) -> None:
    """The number of columns fits, but it also would with a label among them in place of a feature."""
    inputs, label, last = choice.inputs, choice.label, sheet.filled[-1]
    label_name = None if label is None else sheet.name(label)
    if label_name in (*_SURE_LABELS, "target"):
        return
    if label_name in _LAST_LABELS and index in inputs:
        raise _ambiguity(sheet, inputs, [*inputs[1:], last])
    left_out = [at for at in sheet.filled if at not in inputs and _may_be_feature(sheet, at, index)]
    suspects = [at for at in inputs if label is None and sheet.name(at) in _NEVER_INPUTS]
    is_index_unsorted = index in left_out and sheet.name(index) in _CLOCKS and not _is_sorted(sheet, index)
    if left_out and last in inputs and not _continues_a_series(sheet, last):
        suspects += [last] * (is_index_unsorted or _looks_like_labels(sheet, last))
    if suspects and left_out:
        raise _ambiguity(sheet, inputs, sorted({*inputs, left_out[0]} - {suspects[0]}))
    if suspects:
        raise DataError(
            f"the model needs all of its columns, but {sheet.title(suspects[0])!r} is the name of a label. "
            f"If it is an input, give --columns {_as_flag(inputs)}"
        )


def _ambiguity(sheet: Sheet, one: list[int], other: list[int]) -> DataError:
    (this,), (that,) = {*one} - {*other}, {*other} - {*one}
    return DataError(
        f"either column {sheet.title(this)!r} or column {sheet.title(that)!r} is an input, and the file "
        f"does not tell which: give --columns {_as_flag(one)} for the former, "
        f"or --columns {_as_flag(other)} for the latter"
    )


def _may_be_feature(sheet: Sheet, at: int, index: int | None) -> bool:
    """Numbers may, and so may words that repeat, as those of a category do. Names and dates may not."""
    cells = [cell for cell in sheet.cells(at) if not is_missing(cell)]
    if at == index and sheet.name(at) in _ROW_NUMBERS:
        return False
    return any(map(is_number, cells)) or (at != index and 1 < len(set(cells)) <= len(cells) / 2)


def _is_sorted(sheet: Sheet, at: int) -> bool:
    """As a clock is, though it may start again with each recording."""
    try:
        times = [float(cell.replace(",", ".")) for cell in sheet.cells(at)]
    except ValueError:  # Dates, or times of day.
        return True
    rises, falls = (sum(map(compare, times, times[1:])) for compare in (operator.lt, operator.gt))
    return min(rises, falls) <= len(times) / 10


def _looks_like_labels(sheet: Sheet, at: int) -> bool:
    cells = {cell for cell in sheet.cells(at) if not is_missing(cell)}
    are_classes = len(cells) <= _MOST_CLASSES and all(re.fullmatch(r"-?\d\d?([.,]0+)?", c) for c in cells)
    return are_classes or sheet.name(at) in (*LABEL_COLUMNS, *_LAST_LABELS)


def _continues_a_series(sheet: Sheet, at: int) -> bool:
    """As acc_z does after acc_y, or pixel10 after pixel9."""
    name, before = (re.sub(r"\d+", "0", sheet.name(each) or "") for each in (at, max(at - 1, 0)))
    steps = [ord(a) - ord(b) for a, b in zip(name, before, strict=False) if a != b]
    return bool(name) and len(name) == len(before) and steps in ([], [1])


def _as_flag(columns: Sequence[int]) -> str:
    """Such as 1-8,10."""
    runs: list[list[int]] = []
    for at in columns:
        if runs and runs[-1][1] == at:
            runs[-1][1] = at + 1
        else:
            runs.append([at + 1, at + 1])
    return ",".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
