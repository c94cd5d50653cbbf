"""From raw values to what an input takes: (x - mean) / std, then the input's own type."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from quantizer._data.conventions import RAW, Choice, Convention, are_pixels, listed, may_be_pixels
from quantizer._data.fitting import fitted_shape
from quantizer._data.images import image_layout
from quantizer._data.options import DataOptions
from quantizer._data.rows import Row
from quantizer._errors import DataError, OptionError
from quantizer._graph import EntryPoint, Port, Tensor
from quantizer._numerics import Array

_AS_READY = "none: arrays are taken as ready for the model"
_LEAST_UNIT_STD = 0.02  # Of pixels in 0..1. Less is a factor such as 1/255, given in place of a divisor.


@dataclass(frozen=True)
class Question:
    """Which normalization a model wants for some pixels, where neither flags nor metadata say."""

    entry: EntryPoint
    port: Port
    channels: int
    are_files: bool  # Otherwise they are arrays, which may well be ready as they are.
    inputs_with: Callable[[Convention, slice], list[list[Array]]]  # Of some of the surveyed samples.


Chooser = Callable[[Question], Choice | None]


class Normalizer:
    """Image files and arrays are settled apart, for each entry point, and then stay so."""

    def __init__(
        self,
        options: DataOptions,
        from_metadata: Mapping[Tensor, Convention],
        choose: Chooser,
    ) -> None:
        self.given = None
        if options.mean is not None or options.std is not None:
            self.given = Convention(_numbers("mean", options.mean, 0), _numbers("std", options.std, 1))
        self._bgr, self.from_metadata, self._choose = options.bgr, from_metadata, choose
        self._choices: dict[tuple[EntryPoint, bool], list[Choice | None]] = {}  # One for each input.
        self._used: set[str] = set()

    @property
    def used(self) -> list[str]:
        """Each normalization that was settled so far, in words."""
        return sorted(self._used)

    def is_settled(self, row: Row, entry: EntryPoint) -> bool:
        return (entry, row.is_image_file) in self._choices

    def needs_survey(self, row: Row, entry: EntryPoint) -> bool:
        """Whether it takes more samples than this first one to settle how they are read."""
        if row.is_image_file:
            return not self.given and entry.inputs[0].tensor not in self.from_metadata
        return (not self.given or _is_in_unit_form(self.given)) and any(
            self._could_hold_pixels(port, values) and may_be_pixels(np.asarray(values))
            for port, values in zip(entry.inputs, row.values, strict=True)
        )

    def settle(self, rows: Sequence[Row], entry: EntryPoint, *, with_rivals: bool) -> None:
        """From some rows, which are all image files or all arrays."""
        are_files = rows[0].is_image_file
        columns = zip(entry.inputs, zip(*(row.values for row in rows), strict=True), strict=True)
        with_pixels = [
            port
            for port, column in columns
            if (are_files and _takes_reals(port))
            or (self._could_hold_pixels(port, column[0]) and are_pixels(list(map(np.asarray, column))))
        ]
        unknown = [port for port in with_pixels if not self.given and port.tensor not in self.from_metadata]
        choices = {port: self._stated(port, port in with_pixels) for port in entry.inputs}

        def inputs_with(candidate: Convention, part: slice) -> list[list[Array]]:
            tried = [candidate if port in unknown else _best(choice) for port, choice in choices.items()]
            return [self._ready(row, entry, tried) for row in rows[part]]

        if unknown:
            channels = min(_channels(port) or 1 for port in unknown)
            found = self._choose(Question(entry, unknown[0], channels, are_files, inputs_with))
            if found and not with_rivals:
                found = replace(found, rivals=())
            choices |= dict.fromkeys(unknown, found)
        self._choices[entry, are_files] = list(choices.values())
        self._used |= {_in_words(port, choice) for port, choice in choices.items()}

    def versions(self, row: Row, entry: EntryPoint) -> list[list[Array]]:
        """The model's inputs in the chosen normalization, and then in each of its rivals."""
        choices = self._choices[entry, row.is_image_file]
        rivals = next((choice.rivals for choice in choices if choice and choice.rivals), ())
        versions = [
            [each if choice and choice.rivals else _best(choice) for choice in choices] for each in rivals
        ]
        return [self._ready(row, entry, version) for version in (list(map(_best, choices)), *versions)]

    def unsettled(self, values: Array, port: Port) -> Array:
        """Good enough to try a model on, before it is known where its samples begin and end."""
        return _converted(values, port, self.given, -1)

    def _could_hold_pixels(self, port: Port, values: Array) -> bool:
        is_encoded = port.tensor.is_quantized and values.dtype == port.tensor.dtype.numpy and not self.given
        return _takes_reals(port) and _channels(port) is not None and not is_encoded

    def _stated(self, port: Port, has_pixels: bool) -> Choice | None:
        """By the flags, or else by the metadata."""
        if not _takes_reals(port):
            return None
        if self.given and has_pixels and _is_in_unit_form(self.given):
            return _for_pixels(self.given)
        if self.given:
            return Choice(self.given, "as given")
        stated = self.from_metadata.get(port.tensor)
        return Choice(stated, "from the model's metadata") if stated and has_pixels else None

    def _ready(self, row: Row, entry: EntryPoint, each: Sequence[Convention | None]) -> list[Array]:
        arrays = []
        for values, port, normalization in zip(row.values, entry.inputs, each, strict=True):
            shape = fitted_shape(values.shape, port)
            assert shape is not None
            ready = _converted(np.asarray(values).reshape(shape), port, normalization, row.channel_axis or -1)
            if (self._bgr or (normalization and normalization.bgr)) and (axis := colour_axis(port)):
                ready = ready.take([2, 1, 0, 3][: ready.shape[axis]], axis)
            arrays.append(np.array(ready, order="C"))  # A copy, since generators may reuse their buffer.
        return arrays


def colour_axis(port: Port) -> int | None:
    layout = image_layout(port)
    return layout.channel_axis if layout and layout.channels > 1 else None


def _channels(port: Port) -> int | None:
    """None unless the input has the shape of an image, or of a flattened square one such as MNIST's."""
    if layout := image_layout(port):
        return layout.channels
    size = port.tensor.dimensions[-1] if len(port.tensor.dimensions) == 2 else 0
    return 1 if 16**2 <= size <= 128**2 and math.isqrt(size) ** 2 == size else None


def _best(choice: Choice | None) -> Convention | None:
    return choice.best if choice else None


def _takes_reals(port: Port) -> bool:
    return port.tensor.dtype.numpy.kind == "f" or port.tensor.is_quantized


def _in_words(port: Port, choice: Choice | None) -> str:
    if not _takes_reals(port):
        return f"none for the {port.tensor.dtype} input {port.name!r}"
    return str(choice or _AS_READY)


def _numbers(option: str, value: ArrayLike | None, default: float) -> tuple[float, ...]:
    try:
        numbers = np.asarray(default if value is None else value, np.float64).reshape(-1)
    except (TypeError, ValueError) as error:
        raise OptionError(f"{option} must be a number, or one number for each channel") from error
    if not numbers.size or not np.isfinite(numbers).all() or (option == "std" and not numbers.all()):
        raise OptionError(f"{option} must be finite{' and not zero' * (option == 'std')}, not {value!r}")
    return tuple(numbers.tolist())


def _is_in_unit_form(given: Convention) -> bool:
    """As torchvision's Normalize takes them. On pixels from 0 to 255, such numbers would be meaningless."""
    is_small = all(0 <= mean < 1 for mean in given.mean) and all(0 < std <= 1 for std in given.std)
    return is_small and (any(given.mean) or min(given.std) < RAW.std[0])


def _for_pixels(given: Convention) -> Choice:
    if min(given.std) < _LEAST_UNIT_STD:
        raise OptionError(
            f"pixels from 0 to 255 are divided by --std, so {listed(given.std)} would make them huge: "
            f"to multiply them by it, give --std {listed(round(1 / std, 1) for std in given.std)}"
        )
    mean, std = (tuple(255 * number for number in numbers) for numbers in (given.mean, given.std))
    return Choice(Convention(mean, std), f"255 times the given {given}, which are meant for 0..1")


def _converted(values: Array, port: Port, normalization: Convention | None, channel_axis: int) -> Array:
    tensor = port.tensor
    if not _takes_reals(port):
        return _as_integers(values, port)
    if normalization:
        mean, std = (_along(channel_axis, each, values) for each in (normalization.mean, normalization.std))
        values = (values.astype(np.float32) - mean) / std
    elif values.dtype == tensor.dtype.numpy:
        return values
    with np.errstate(over="ignore"):
        return tensor.params.quantize(values) if tensor.is_quantized else values.astype(tensor.dtype.numpy)


def _along(axis: int, numbers: Sequence[float], values: Array) -> Array:
    if len(numbers) == 1:
        return np.array(numbers[0], np.float32)
    if values.ndim > 3 and values.shape[axis] != len(numbers) == values.shape[-3]:
        axis = -3  # Channels first.
    if values.ndim == 0 or values.shape[axis] != len(numbers):
        raise DataError(
            f"mean or std has {len(numbers)} values, which does not fit the shape {list(values.shape)}"
        )
    return np.array(numbers, np.float32).reshape(-1, *[1] * (-1 - axis))


def _as_integers(values: Array, port: Port) -> Array:
    with np.errstate(invalid="ignore"):
        converted = values.astype(port.tensor.dtype.numpy)
    if not np.array_equal(converted, values):
        raise DataError(f"input {port.name!r} is {port.tensor.dtype}, and cannot hold these values")
    return converted
