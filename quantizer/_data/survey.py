"""A few samples that stand for the data, picked by content so that its order does not matter."""

import hashlib
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from quantizer._data.files import Kind
from quantizer._data.rows import Row
from quantizer._data.sources import File, Record, naming

SURVEYED = 32  # From a source that can be read only once, these are the first ones.
LEAST_SCANNED = 256  # Rows of any other source, however few of them `samples` asks for.

Item = TypeVar("Item")


def can_be_reread(source: Any) -> bool:
    return isinstance(source, str | os.PathLike | Mapping | list | tuple) or hasattr(source, "__array__")


def surveyed_files(records: Iterable[Record]) -> list[Record]:
    """The image files among them go by their bytes, so that only a few are decoded twice."""
    images = (each for each in records if isinstance(each.content, File) and each.content.kind is Kind.IMAGE)
    return _lowest_hashes(images, _file_bytes)


def surveyed_rows(rows: Iterable[Row]) -> list[Row]:
    finite = (row for row in rows if all(np.isfinite(values).all() for values in row.values))
    return _lowest_hashes(map(detached, finite), lambda row: b"".join(v.tobytes() for v in row.values))


def detached(row: Row) -> Row:
    """Generators may reuse their buffer."""
    return replace(row, values=[np.array(values) for values in row.values])


def _file_bytes(record: Record) -> bytes:
    with naming(record.label):
        return bytes(record.content.path.read_bytes())


def _lowest_hashes(items: Iterable[Item], content: Callable[[Item], bytes]) -> list[Item]:
    kept: dict[bytes, Item] = {}
    for item in items:
        kept.setdefault(hashlib.sha1(content(item), usedforsecurity=False).digest(), item)
        if len(kept) > SURVEYED:
            del kept[max(kept)]
    return [kept[digest] for digest in sorted(kept)]
