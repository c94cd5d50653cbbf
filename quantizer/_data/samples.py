"""One pass over a source of data, as samples that are ready to run."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from quantizer._data.files import find_files, is_image, load_arrays
from quantizer._data.fitting import bind, count_samples, fitted_shape, labels_in
from quantizer._data.images import load_image
from quantizer._data.labels import file_labels
from quantizer._data.normalization import Normalizer
from quantizer._errors import DataError, OptionError
from quantizer._graph import EntryPoint
from quantizer._numerics import Array
from quantizer._text import counted


@dataclass(frozen=True)
class Sample:
    label: str  # Where it came from, for messages.
    entry: EntryPoint
    arrays: list[Array]  # One for each input.
    is_batch: bool = False  # Of a fixed size above 1, filled with `count` samples and then repeats of them.
    count: int = 1
    truths: tuple[Any, ...] = ()  # The label of each of them, if the data has labels.
    pixels: Array | None = None  # Before normalization and with the channels last, if it is an image.


@dataclass(frozen=True)
class _Record:
    """A file, an array, or one item of an iterable."""

    label: str
    content: Any
    is_stack: bool  # If its shape allows both readings, axis 0 is the sample.


@contextmanager
def _naming(label: str) -> Iterator[None]:
    try:
        yield
    except DataError as error:
        raise DataError(f"{label}: {error}") from error


class SampleStream:
    """Iterate once. Each record feeds every entry point that it fits."""

    def __init__(
        self,
        source: Any,
        entries: Sequence[EntryPoint],
        normalizer: Normalizer,
        limit: int | None = None,
        *,
        skip_nonfinite: bool = False,
        class_names: Sequence[str] | None = None,
    ) -> None:
        """Labels are only read if there are `class_names`, which may be empty."""
        if limit is not None and (not isinstance(limit, int | np.integer) or limit < 1):
            raise OptionError(f"samples must be a whole number of at least 1, not {limit!r}")
        self._entries, self.normalizer, self._limit = entries, normalizer, limit
        self._skip_nonfinite = skip_nonfinite
        self._class_names = class_names
        self._file_labels: dict[Path, int] = {}
        self._taken: Counter[EntryPoint] = Counter()
        self.files: list[Path] = []
        self.ignored_files = 0
        self.nonfinite: dict[str, list[str]] = defaultdict(list)  # Labels of skipped samples, by input.
        self._record_count: int | None = None
        self._sample_count: int | None = None
        self._records = self._open(source)

    @property
    def expected(self) -> int | None:
        """The number of samples, as far as it is known by now."""
        count = self._sample_count if self._record_count == 1 else self._record_count
        return min(filter(None, (count, self._limit)), default=None)

    def __iter__(self) -> Iterator[Sample]:
        partial: dict[EntryPoint, list[Sample]] = defaultdict(list)
        for record in self._records:
            for sample in self._samples_of(record):
                size = _fixed_batch(sample)
                partial[sample.entry].append(sample)
                if len(partial[sample.entry]) >= size:
                    yield _as_batch(partial.pop(sample.entry))
            if all(map(self._is_full, self._entries)):
                break
        yield from map(_as_batch, partial.values())
        if not self._taken.total():
            causes = [f"input {name!r} holds NaN or infinity in every sample" for name in self.nonfinite]
            raise DataError(causes[0] if len(causes) == 1 else "the data holds no usable samples")

    def warnings(self) -> Iterator[str]:
        for name, labels in self.nonfinite.items():
            listed = ", ".join(labels[:10]) + ", ..." * (len(labels) > 10)
            skipped = counted(len(labels), "sample")
            yield f"skipped {skipped} in which input {name!r} holds NaN or infinity: {listed}"

    def _is_full(self, entry: EntryPoint) -> bool:
        return self._limit is not None and self._taken[entry] >= self._limit

    def _open(self, source: Any) -> Iterable[_Record]:
        if isinstance(source, str | os.PathLike):
            self.files, self.ignored_files = find_files(Path(source), self._limit)
            self._record_count = len(self.files)
            if self._class_names is not None and Path(source).is_dir():
                self._file_labels = file_labels(Path(source), self.files, self._class_names)
            return (_Record(str(path), path, is_stack=True) for path in self.files)
        if isinstance(source, Mapping) or hasattr(source, "__array__"):
            self._record_count = 1
            return [_Record("the data", source, is_stack=True)]
        items = source() if callable(source) and not isinstance(source, Iterable) else source
        if not isinstance(items, Iterable) or isinstance(items, bytes):
            raise DataError(f"samples come as a path, an array or an iterable, not as {type(items).__name__}")
        self._record_count = len(items) if isinstance(items, list | tuple) else None
        return (_Record(f"item {index}", item, is_stack=False) for index, item in enumerate(items))

    def _samples_of(self, record: _Record) -> Iterator[Sample]:
        content, entries = record.content, self._entries
        if isinstance(content, tuple) and len(content) == 2 and isinstance(content[0], str):
            key, content = content  # As a representative_dataset names the signature.
            if not (entries := [entry for entry in entries if entry.key == key]):
                raise DataError(f"{record.label}: the model has no signature {key!r}")
        if isinstance(content, str | os.PathLike):
            content = Path(content) if is_image(Path(content)) else load_arrays(Path(content))

        errors: list[DataError] = []
        for entry in entries:
            try:
                with _naming(record.label):
                    rows, channel_axis = self._rows(record, content, entry)
            except DataError as error:
                errors.append(error)
                continue
            for label, arrays, truths in rows:
                if self._is_full(entry):
                    break
                if sample := self._prepare(label, entry, arrays, channel_axis):
                    self._taken[entry] += 1
                    yield replace(sample, truths=truths, pixels=_as_image(arrays, channel_axis))
        if len(errors) == len(entries):
            raise errors[0]

    def _rows(
        self, record: _Record, content: Any, entry: EntryPoint
    ) -> tuple[Iterable[tuple[str, list[Array], tuple[Any, ...]]], int | None]:
        """Each sample's origin, raw arrays and label, and for an image the axis of its channels."""
        is_labelled = isinstance(record.content, Path) and record.content in self._file_labels
        of_file = (self._file_labels[record.content],) if is_labelled else ()
        if isinstance(content, Path):
            if len(entry.inputs) != 1:
                raise DataError(
                    f"an image cannot feed a model with {len(entry.inputs)} inputs: use an .npz file"
                )
            pixels, channel_axis = load_image(content, entry.inputs[0])
            return [(record.label, [pixels], of_file)], channel_axis
        arrays = bind(content, entry.inputs)
        count = self._sample_count = count_samples(arrays, entry.inputs, prefer_stack=record.is_stack)
        given = None if self._class_names is None else labels_in(content, entry.inputs)
        if count is None:
            return [(record.label, arrays, of_file if given is None else (given,))], None
        if given is not None and _length(given) != count:
            raise DataError(f"it has {count} samples, but not as many labels")
        return (
            (
                f"sample {row} of {record.label}",
                [a[row] for a in arrays],
                of_file if given is None else (given[row],),
            )
            for row in range(count)
        ), None

    def _prepare(
        self, label: str, entry: EntryPoint, raw: list[Array], channel_axis: int | None
    ) -> Sample | None:
        arrays = []
        for values, port in zip(raw, entry.inputs, strict=True):
            shape = fitted_shape(values.shape, port)
            assert shape is not None
            with _naming(label):
                ready = self.normalizer.apply(
                    np.asarray(values).reshape(shape),
                    port,
                    is_image=channel_axis is not None,
                    channel_axis=channel_axis or -1,
                )
            if self._skip_nonfinite and not np.isfinite(ready).all():
                self.nonfinite[port.name].append(label)
                return None
            arrays.append(np.array(ready, order="C"))  # A copy, since generators may reuse their buffer.
        return Sample(label, entry, arrays)


def _length(labels: Any) -> int | None:
    try:
        return len(labels)
    except TypeError:
        return None


def _as_image(arrays: list[Array], channel_axis: int | None) -> Array | None:
    if channel_axis is not None:
        return np.moveaxis(arrays[0], channel_axis, -1)
    first = arrays[0] if arrays else np.zeros(0)
    first = first[0] if first.ndim == 4 and len(first) == 1 else first
    return np.array(first) if first.ndim == 3 and first.shape[-1] in (1, 3) else None


def _lacking_batch(sample: Sample) -> list[int]:
    """The positions of inputs whose fixed batch one sample does not fill."""
    pairs = enumerate(zip(sample.arrays, sample.entry.inputs, strict=True))
    return [position for position, (array, port) in pairs if not port.accepts(array.shape)]


def _fixed_batch(sample: Sample) -> int:
    lacking = _lacking_batch(sample)
    sizes = {sample.entry.inputs[position].tensor.shape[0] for position in lacking}
    if lacking and (len(lacking) < len(sample.arrays) or len(sizes) > 1):
        port, array = sample.entry.inputs[lacking[0]], sample.arrays[lacking[0]]
        raise DataError(
            f"{sample.label}: the shape {list(array.shape[1:])} does not fit the input {port.name!r}, "
            f"which takes {list(port.tensor.dimensions)}"
        )
    return sizes.pop() if sizes else 1


def _as_batch(samples: list[Sample]) -> Sample:
    first, size = samples[0], _fixed_batch(samples[0])
    if size == 1:
        return first
    stacks = [np.concatenate(column) for column in zip(*(sample.arrays for sample in samples), strict=True)]
    arrays = [np.resize(stack, (size, *stack.shape[1:])) for stack in stacks]
    truths = tuple(truth for sample in samples for truth in sample.truths)
    return replace(first, arrays=arrays, is_batch=True, count=len(samples), truths=truths)
