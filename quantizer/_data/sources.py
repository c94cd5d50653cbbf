"""Whatever the user gives as data, as a sequence of records."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path
from typing import Any

from quantizer._data import hdf5
from quantizer._data.files import LIST_SUFFIXES, Kind, find_files, kind_of, read_list
from quantizer._data.fitting import fits
from quantizer._data.labels import file_labels, label_table
from quantizer._data.raw import sample_bytes
from quantizer._errors import DataError
from quantizer._graph import EntryPoint

_ENDLESS = -1  # The cardinality of a tf.data.Dataset that repeats.


class Origin(Enum):
    """This settles whether axis 0 is the sample, where the shape allows both readings."""

    WHOLE = auto()  # The only array or file.
    FILE = auto()  # One file of several.
    LOADER = auto()  # An item of tf.data, or of a loader that makes batches.
    ITEM = auto()


@dataclass(frozen=True)
class File:
    path: Path
    kind: Kind
    siblings: Sequence[Path] = ()  # All files of its folder or list, which are to be read alike.


@dataclass(frozen=True)
class Parts:
    """One sample, with a file, raw bytes or an array for each input."""

    parts: Sequence[Any]


@dataclass(frozen=True)
class Record:
    label: str
    content: Any  # A File, Parts, or what the caller handed over.
    origin: Origin
    truths: tuple[Any, ...] = ()  # The label that its folder gives it.
    signature: str | None = None


@dataclass(frozen=True)
class Source:
    records: Iterable[Record]
    count: int | None
    files: list[Path] = field(default_factory=list)  # No output may replace these.
    ignored_files: int = 0
    warning: str | None = None


@contextmanager
def naming(label: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        error.args = (str(error) if label in str(error) else f"{label}: {error}",)
        raise
    except OSError as error:
        raise DataError(f"cannot read {error.filename or label}: {error.strerror or error}") from error


def open_source(
    source: Any, entries: Sequence[EntryPoint], limit: int | None, class_names: Sequence[str] | None
) -> Source:
    if isinstance(source, str | os.PathLike):
        with naming(str(Path(source))):
            return _open_path(Path(source), entries, limit, class_names)
    if isinstance(source, Mapping) or hasattr(source, "__array__") or _is_as_for_fit(source, entries):
        return Source([Record("the data", source, Origin.WHOLE)], 1)

    items = source() if callable(source) and not isinstance(source, Iterable) else source
    if hasattr(items, "element_spec") and limit is None and items.cardinality() == _ENDLESS:
        raise DataError("the dataset repeats without end: give samples=N, or use its take(N)")
    count = len(items) if isinstance(items, list | tuple) else None
    is_loader = hasattr(items, "element_spec") or hasattr(items, "batch_size")
    if not isinstance(items, Iterable) and hasattr(items, "__getitem__") and hasattr(items, "__len__"):
        count = len(items)  # A PyTorch Dataset need not say where it ends in any other way.
        items = map(items.__getitem__, range(count))
    if not isinstance(items, Iterable) or isinstance(items, bytes):
        raise DataError(f"samples come as a path, an array or an iterable, not as {type(items).__name__}")
    origin = Origin.LOADER if is_loader else Origin.ITEM
    return Source((_item(f"item {index}", item, origin) for index, item in enumerate(items)), count)


def _is_as_for_fit(source: Any, entries: Sequence[EntryPoint]) -> bool:
    """Keras takes `(x, y)`, and a list with a stack for each input. Other sequences hold samples."""
    if not isinstance(source, list | tuple) or len(source) < 2 or not hasattr(source[-1], "__array__"):
        return False
    if any(fits(source[-1], entry.inputs) for entry in entries):
        return False
    is_pair = isinstance(source, tuple) and len(source) == 2
    return any((is_pair or len(source) == len(e.inputs)) and fits(source, e.inputs) for e in entries)


def _item(label: str, item: Any, origin: Origin) -> Record:
    signature = None
    if origin is Origin.LOADER and isinstance(item, list):
        item = tuple(item)  # As it was before PyTorch made a batch of it.
    if isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str):
        signature, item = item  # As a representative_dataset names it.
    if isinstance(item, str | os.PathLike) and (kind := kind_of(Path(item))):
        return Record(f"{label} ({item})", File(Path(item), kind), origin, signature=signature)
    return Record(label, item, origin, signature=signature)


def _open_path(
    path: Path, entries: Sequence[EntryPoint], limit: int | None, class_names: Sequence[str] | None
) -> Source:
    raw_sizes = {sample_bytes(entry.inputs) for entry in entries}
    if path.is_file() and path.suffix.lower() == ".json":
        from quantizer._data.coco import listed_photos  # It takes pydantic a while to load.

        photos = listed_photos(path)
        return Source(
            [Record(str(p), _file(p, photos), Origin.FILE) for p in photos], len(photos), [path, *photos]
        )
    is_text = path.is_file() and path.suffix.lower() in LIST_SUFFIXES
    if is_text and not (path.suffix == "" and path.stat().st_size in raw_sizes):
        if (lines := read_list(path)) is None:
            return Source([Record(str(path), File(path, Kind.TABLE), Origin.WHOLE)], 1, [path])
        listed = [file for line in lines for file in line]
        records = (record for line in lines for record in _line_records(line, listed))
        return Source(records, len(lines), [path, *listed])

    listing = find_files(path, limit, raw_sizes)
    files, count = listing.files, len(listing.files)
    labels = file_labels(path, files, class_names) if class_names is not None and path.is_dir() else {}
    origin = Origin.WHOLE if len(listing.every_file) == 1 else Origin.FILE
    if count == 1 and kind_of(files[0]) is Kind.HDF5:
        with naming(str(files[0])):
            count, _ = hdf5.one_layout(files[0]) or (1, False)
    records = (
        record
        for file in files
        for record in _file_records(file, listing.every_file, origin, (labels[file],) if labels else ())
    )
    table = label_table(path) if path.is_dir() else None
    inputs = [*listing.every_file, *filter(None, [table])]
    return Source(records, count, inputs, listing.ignored)


def _file(path: Path, siblings: Sequence[Path] = ()) -> File:
    return File(path, kind_of(path) or Kind.RAW, siblings)


def _line_records(line: list[Path], siblings: Sequence[Path]) -> Iterable[Record]:
    if len(line) == 1:
        return _file_records(line[0], siblings, Origin.FILE, ())
    return [Record(" ".join(map(str, line)), Parts([_file(path) for path in line]), Origin.FILE)]


def _file_records(
    path: Path, siblings: Sequence[Path], origin: Origin, truths: tuple[Any, ...]
) -> Iterator[Record]:
    with naming(str(path)):
        if kind_of(path) is not Kind.HDF5 or not (layout := hdf5.one_layout(path)):
            yield Record(str(path), _file(path, siblings), origin, truths)
            return
        _, is_raw = layout
        for index, arrays in enumerate(hdf5.one_samples(path)):
            parts = Parts([array.tobytes() if is_raw else array for array in arrays])
            yield Record(f"sample {index} of {path}", parts, Origin.ITEM, truths)
