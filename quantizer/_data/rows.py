"""Cutting a record into single samples, each with the shapes that the model takes."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, repeat
from typing import Any

import numpy as np

from quantizer._data.files import Kind
from quantizer._data.fitting import as_array, bind, count_samples, fits, fitted_shape, is_label, split_labels
from quantizer._data.images import Layout, image_layout, resize_pixels
from quantizer._data.options import DataOptions
from quantizer._data.photos import Photo
from quantizer._data.preprocess import load_function
from quantizer._data.reading import Content, Reader
from quantizer._data.sequences import as_sequences
from quantizer._data.sources import File, Origin, Record, naming
from quantizer._errors import DataError
from quantizer._graph import Port
from quantizer._numerics import Array

# Whether the model treats the rows of these arrays, one for each input, as separate samples.
BatchTest = Callable[[Sequence[Port], Sequence[Array]], bool]


@dataclass(frozen=True)
class Row:
    label: str
    values: Any  # In the end, one array for each input, not yet normalized.
    truths: tuple[Any, ...]
    among: int = 1  # The number of samples in its record.
    is_image_file: bool = False
    channel_axis: int | None = None  # If it is known to be an image.
    place: tuple[int, int] = (0, 1)  # Its index among the steps of its sequence, and their number.
    photo: Photo | None = None


class Cutter:
    def __init__(self, options: DataOptions, class_names: Sequence[str] | None, has_batch: BatchTest) -> None:
        self._resize, self._has_batch = options.resize, has_batch
        self._function = None if options.preprocess is None else load_function(options.preprocess)
        self._with_labels = class_names is not None
        self.reader = Reader(options, class_names)
        self.stepwise: set[tuple[Port, ...]] = set()  # Inputs that a state goes with. Their rows are steps.

    def rows(self, record: Record, ports: Sequence[Port]) -> Iterator[Row]:
        with naming(record.label):
            whole = Row(record.label, None, record.truths)
            layout = image_layout(ports[0]) if len(ports) == 1 else None
            if isinstance(record.content, File) and record.content.kind is Kind.IMAGE:
                yield from self._image_file(whole, record.content, ports, layout)
                return
            content = self.reader.read(record.content, ports)
            whole = replace(whole, values=content.item)
            if self._resize and layout and not fits(content.item, ports):
                for row in self._pictures(whole, ports):
                    pixels = resize_pixels(row.values[0], layout, self._resize)
                    yield from self._picture(replace(row, values=pixels), ports, layout)
            elif self._function:
                for row in self._unprocessed(whole, ports, record, content):
                    yield from self._processed(row, ports, layout)
            else:
                yield from self._fitted(whole, ports, record.origin, content.is_stack)

    def _fitted(
        self, whole: Row, ports: Sequence[Port], origin: Origin, is_stack: bool | None = None
    ) -> Iterator[Row]:
        arrays, labels = bind(whole.values, ports), split_labels(whole.values, ports)[1]
        if tuple(ports) in self.stepwise and (sequences := as_sequences(arrays, ports)):
            return self._steps(whole, labels, *sequences)
        if is_stack:
            return self._cut(whole, arrays, labels, len(arrays[0]))
        prefer_stack = origin in (Origin.WHOLE, Origin.FILE)
        if prefer_stack and all(map(_fills_axis_0, arrays, ports)):
            prefer_stack = self._has_batch(ports, list(map(np.asarray, arrays)))
        prefer_stack = prefer_stack or self._is_batch(arrays, labels, ports, origin)
        return self._cut(whole, arrays, labels, count_samples(arrays, ports, prefer_stack=prefer_stack))

    def _steps(
        self, whole: Row, labels: Any, count: int, steps: int, inputs: Iterator[tuple[Array, ...]]
    ) -> Iterator[Row]:
        """A sequence has a label for each step, or one that counts at its last step."""
        labels = np.asarray(labels) if self._with_labels and labels is not None else None
        if labels is not None and count > 1 and _length(labels) != count:
            raise DataError(f"it has {count} sequences, but not as many labels")
        for number in range(count):
            name = f"sequence {number} of {whole.label}" if count > 1 else whole.label
            own = labels[number] if labels is not None and count > 1 else labels
            is_for_each = own is not None and steps > 1 and _length(own) == steps
            for index, values in enumerate(islice(inputs, steps)):
                truths = whole.truths if own is None else (own[index] if is_for_each else own,)
                yield Row(
                    f"step {index} of {name}" if steps > 1 else name,
                    list(values),
                    truths if is_for_each or index == steps - 1 else (),
                    among=count * steps,
                    place=(index, steps),
                )

    def _is_batch(self, arrays: Sequence[Any], labels: Any, ports: Sequence[Port], origin: Origin) -> bool:
        """For an item that the model also takes as it is. Its axis 0 might be time."""
        lengths = set(map(_length, arrays))
        if len(lengths) != 1 or not (rows := lengths.pop()) or arrays[0].ndim < 2:
            return False
        has_labels = _length(labels) == rows
        if self._with_labels and labels is not None and not has_labels:
            return False
        if rows == 1:
            return origin is Origin.LOADER
        if not all(port.accepts(array.shape) for port, array in zip(ports, arrays, strict=True)):
            return origin is Origin.LOADER or has_labels
        sizes, looks_so = {port.tensor.dimensions[0] for port in ports}, has_labels or arrays[0].ndim == 4
        if sizes == {-1}:
            return (looks_so or origin is Origin.LOADER) and self._has_batch(ports, arrays)
        return looks_so and sizes == {rows}  # A fixed batch is put together again.

    def _cut(self, whole: Row, arrays: Sequence[Any], labels: Any, count: int | None) -> Iterator[Row]:
        """Along axis 0, unless `count` is None."""
        labels = labels if self._with_labels else None
        if count is None:
            truths = whole.truths if labels is None else (_plain(labels),)
            yield replace(whole, values=[np.asarray(array) for array in arrays], truths=truths)
            return
        if labels is not None and _length(labels) != count:
            raise DataError(f"it has {count} samples, but not as many labels")
        every: Iterable[Any] = repeat(whole.truths, count) if labels is None else zip(map(_plain, labels))
        for index, (truths, *values) in enumerate(zip(every, *arrays, strict=True)):
            label = f"sample {index} of {whole.label}" if count > 1 else whole.label
            photo = whole.photo if count == 1 else None
            yield Row(label, values, truths, among=count, place=(index, count), photo=photo)

    def _image_file(
        self, whole: Row, file: File, ports: Sequence[Port], layout: Layout | None
    ) -> Iterator[Row]:
        if not layout and not self._function:
            if len(ports) != 1:
                raise DataError(f"an image cannot feed a model with {len(ports)} inputs: use an .npz file")
            shape = list(ports[0].tensor.dimensions)
            raise DataError(f"input {ports[0].name!r} has shape {shape}, which is not that of an image")
        layout = layout or Layout()
        pixels, photo = self.reader.image(file, layout)
        return self._picture(replace(whole, values=pixels, is_image_file=True, photo=photo), ports, layout)

    def _pictures(self, whole: Row, ports: Sequence[Port]) -> Iterator[Row]:
        """Arrays of any height and width, with the channels last or left out."""
        (array,) = bind(whole.values, ports)
        has_channels = array.ndim > 2 and array.shape[-1] in (1, 3, 4)
        if array.ndim - has_channels not in (2, 3) or 0 in array.shape:
            raise DataError(
                f"--resize takes images with the channels last, not the shape {list(array.shape)}"
            )
        count = len(array) if array.ndim - has_channels == 3 else None
        return self._cut(whole, [array], split_labels(whole.values, ports)[1], count)

    def _picture(self, row: Row, ports: Sequence[Port], layout: Layout) -> Iterator[Row]:
        if self._function:
            yield from self._processed(replace(row, values=row.values.astype(np.float32)), ports, layout)
            return
        pixels = np.moveaxis(row.values, -1, layout.channel_axis)
        if fitted_shape(pixels.shape, ports[0]) is None:
            raise DataError(
                f"an image of shape {list(row.values.shape)} does not fit the input {ports[0].name!r}, "
                f"which takes {list(ports[0].tensor.dimensions)}"
            )
        yield replace(row, values=[pixels], channel_axis=layout.channel_axis)

    def _unprocessed(
        self, whole: Row, ports: Sequence[Port], record: Record, content: Content
    ) -> Iterator[Row]:
        """What the preprocess function is called with."""
        if content.item is record.content and record.origin is not Origin.WHOLE:
            yield whole  # Only the caller knows what the items of an iterable are.
            return
        if content.is_stack is not False and fits(content.item, ports):
            names = [port.name for port in ports]
            rows = self._fitted(whole, ports, record.origin, content.is_stack)
            rows = (replace(row, values=list(map(_as_real, row.values, ports))) for row in rows)
        else:
            named, labels = _named_arrays(content.item)
            names, arrays = list(named), list(named.values())
            is_stack = record.origin is Origin.WHOLE if content.is_stack is None else content.is_stack
            if is_stack and (len(lengths := set(map(_length, arrays))) != 1 or None in lengths):
                raise DataError("its arrays must have the sample as axis 0, and the same number of them")
            rows = self._cut(whole, arrays, labels, len(arrays[0]) if is_stack else None)
        for row in rows:
            values = [np.array(value) for value in row.values]  # The function may write to them.
            yield replace(row, values=values[0] if len(names) == 1 else dict(zip(names, values, strict=True)))

    def _processed(self, row: Row, ports: Sequence[Port], layout: Layout | None) -> Iterator[Row]:
        assert self._function
        with naming(row.label):
            result = self._function(row.values)
            is_picture = layout and getattr(result, "ndim", 0) == 3 and result.shape[-1] == layout.channels
            if layout and is_picture and not fits(result, ports):
                result = np.moveaxis(np.asarray(result), -1, layout.channel_axis)
            for each in self._fitted(Row(row.label, result, row.truths, photo=row.photo), ports, Origin.ITEM):
                yield replace(each, among=each.among * row.among, place=max(row.place, each.place, key=_size))


def _size(place: tuple[int, int]) -> int:
    return place[1]


def _fills_axis_0(array: Any, port: Port) -> bool:
    """Its rows may be a fixed batch, or just as well the rows of one image or the steps of one sequence."""
    return port.accepts(array.shape) and array.ndim > 0 and port.tensor.dimensions[0] > 1


def _named_arrays(item: Any) -> tuple[dict[str, Any], Any]:
    """Inputs and labels, where the model's inputs are no guide."""
    item, labels = item if isinstance(item, tuple) else (item, None)
    named = dict(item) if isinstance(item, Mapping) else {"x": item}
    if len(named) > 1 and (name := next(filter(is_label, named), None)):
        labels = named.pop(name)
    return {name: as_array(value, any_type=True) for name, value in named.items()}, labels


def _as_real(values: Array, port: Port) -> Array:
    """Arithmetic on uint8 pixels would wrap around."""
    is_real = port.tensor.dtype.numpy.kind == "f" or port.tensor.is_quantized
    return np.asarray(values, np.float32 if is_real else None)


def _plain(label: Any) -> Any:
    return np.array(label) if hasattr(label, "__array__") and not isinstance(label, np.generic) else label


def _length(values: Any) -> int | None:
    try:
        return len(values)
    except TypeError:
        return None
