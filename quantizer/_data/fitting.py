"""Matching arrays to a model's inputs, by name and by shape."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quantizer._data.stored import StoredArray
from quantizer._errors import DataError
from quantizer._graph import Port
from quantizer._graph.interface import shape_fits
from quantizer._numerics import Array, Shape

Values = Array | StoredArray

_LABEL_NAMES = ("labels", "y", "label")


class MissingInputsError(DataError):
    """Arrays have names, and some inputs have none of them."""

    def __init__(self, message: str, found: Sequence[Port] = ()) -> None:
        super().__init__(message)
        self.found = found


def is_label(name: Any) -> bool:
    return str(name).lower() in _LABEL_NAMES


def split_labels(item: Any, ports: Sequence[Port]) -> tuple[Any, Any]:
    """The inputs, and the labels or None. In a mapping, `y` holds labels unless an input has that name."""
    if isinstance(item, Mapping):
        taken = _names_for(list(item), ports)
        names = [name for name in item if is_label(name) and name not in taken]
        return item, item[min(names, key=lambda name: _LABEL_NAMES.index(name.lower()))] if names else None
    if not isinstance(item, list | tuple) or len(item) < 2:
        return item, None
    # Keras may add sample weights as a third part, and PyTorch's loaders turn tuples into lists.
    first, count = item[0], len(ports)
    if len(item) <= 3 and (
        isinstance(first, Mapping) or (isinstance(first, list | tuple) and _holds_arrays(first))
    ):
        return first, item[1]
    if isinstance(item, tuple) and len(item) == 2 and isinstance(first, tuple):
        return first, item[1]
    if count > 1 and len(item) == count + 1:
        return item[:count], item[count]
    if count != 2 and len(item) <= 3 and len(item) != count and _holds_arrays(item):
        is_pair = isinstance(item, tuple) and len(item) == 2
        if is_pair or any(np.shape(part) != np.shape(first) for part in item[1:]):
            return first, item[1]
    return item, None


def _holds_arrays(item: Sequence[Any]) -> bool:
    """For a single input, a list of plain numbers is the array itself."""
    return bool(item) and bool(getattr(item[0], "shape", ()))


def bind(item: Any, ports: Sequence[Port]) -> list[Values]:
    """One array for each input, from a mapping by name, a sequence in input order, or a lone array."""
    item, _ = split_labels(item, ports)
    if isinstance(item, Mapping):
        return [as_array(item[name]) for name in _names_for(list(item), ports)]
    if isinstance(item, list | tuple) and len(item) == len(ports) and (len(ports) > 1 or _holds_arrays(item)):
        return [as_array(part) for part in item]
    if len(ports) != 1:
        raise DataError(f"the model has the inputs {_listed(ports)}: name one array after each")
    return [as_array(item)]


def fits(item: Any, ports: Sequence[Port]) -> bool:
    """As one sample, or as several."""
    try:
        count_samples(bind(item, ports), ports, prefer_stack=True)
    except DataError:
        return False
    return True


def _listed(ports: Sequence[Port]) -> str:
    return ", ".join(repr(port.name) for port in ports)


def _names_for(names: list[str], ports: Sequence[Port]) -> list[str]:
    found = [port.name_in(names) for port in ports]
    if found == [None]:
        candidates = [name for name in names if not is_label(name)]
        candidates = candidates or [name for name in names if name not in ("labels", "y")]
        found = ["x" if "x" in names else candidates[0] if len(candidates) == 1 else None]
    if missing := [port for port, name in zip(ports, found, strict=True) if name is None]:
        present = ", ".join(map(repr, names[:10])) + ", ..." * (len(names) > 10) or "none"
        raise MissingInputsError(
            f"no array is named after the input {_listed(missing)}; found {present}",
            [port for port in ports if port not in missing],
        )
    return [name for name in found if name is not None]


def as_array(value: Any, *, any_type: bool = False) -> Values:
    if hasattr(value, "detach"):  # A PyTorch tensor may carry a gradient, or be on a GPU.
        value = value.detach().cpu()
    try:
        array = value if isinstance(value, StoredArray) else np.asarray(value)
    except (ValueError, TypeError) as error:
        raise DataError(f"it is not an array: {error}") from error
    if isinstance(array, StoredArray) and array.dtype.hasobject:
        raise DataError("it holds Python objects, which are never unpickled")
    if not any_type and array.dtype.kind not in "biuf":
        kind = "text" if array.dtype.kind in "SU" else f"{array.dtype.name} values"
        raise DataError(f"it holds {kind}, not real numbers")
    return array


def sample_shape(port: Port) -> Shape:
    """For formats that state no shape. A dynamic batch is 1, and other dynamic axes stay -1."""
    dimensions = port.tensor.dimensions
    return (1, *dimensions[1:]) if len(dimensions) > 1 and dimensions[0] == -1 else dimensions


def fitted_shape(shape: Shape, port: Port) -> Shape | None:
    """The shape of one sample as the input takes it. A fixed batch above 1 is filled up later."""
    dimensions = port.tensor.dimensions
    if shape_fits(shape, dimensions):
        return shape
    if shape[:1] == (1,) and shape_fits(shape[1:], dimensions):
        return shape[1:]
    one = (1, *dimensions[1:]) if dimensions else ()
    # The batch axis, and a last axis of one channel, are often left out.
    candidates = [shape, (1, *shape)]
    if len(dimensions) > 2 and dimensions[-1] == 1:
        candidates += [(*shape, 1), (1, *shape, 1)]
    return next((candidate for candidate in candidates if shape_fits(candidate, one)), None)


def count_samples(arrays: Sequence[Values], ports: Sequence[Port], *, prefer_stack: bool) -> int | None:
    """How many samples lie along axis 0, or None if the arrays are a single sample."""
    pairs = list(zip(arrays, ports, strict=True))
    is_single = all(fitted_shape(array.shape, port) is not None for array, port in pairs)
    misfits = [(a, port) for a, port in pairs if a.ndim == 0 or fitted_shape(a.shape[1:], port) is None]
    is_waveform = all(array.ndim == 1 for array in arrays)
    # The rows of one grey image would pass for images themselves, with a batch and a channel axis added.
    is_far_fetched = any(array.ndim - 1 == len(port.tensor.shape) - 2 for array, port in pairs)
    # An input without a batch axis shows in that the inputs, or their arrays, disagree on axis 0.
    batches = {port.tensor.dimensions[:1] for port in ports}
    lengths = {array.shape[:1] for array in arrays}
    has_no_batch = batches != {(-1,)} and (len(lengths) > 1 or len(batches) > 1)
    if is_single and (misfits or is_waveform or is_far_fetched or has_no_batch or not prefer_stack):
        return None
    if misfits:
        array, port = misfits[0]
        raise DataError(
            f"an array of shape {list(array.shape)} does not fit the input {port.name!r}, "
            f"which takes {list(port.tensor.dimensions)}{_remedy(array.shape, port)}"
        )
    if len({len(array) for array in arrays}) > 1:
        counts = ", ".join(f"{len(array)} for {port.name!r}" for array, port in pairs)
        remedy = ". If they are one sample, give each a first axis of 1" * is_single
        raise DataError(f"the arrays differ in their number of samples: {counts}{remedy}")
    return len(arrays[0])


def _remedy(shape: Shape, port: Port) -> str:
    def would_fit(other: Shape) -> bool:
        return fitted_shape(other, port) is not None or fitted_shape(other[1:], port) is not None

    wanted = sample_shape(port)
    if len(shape) >= 3 and len(wanted) >= 3:
        *stack, first, second, third = shape
        if first <= 4 and would_fit((*stack, second, third, first)):
            return ": its channels come first, so move them last with numpy.moveaxis(x, -3, -1)"
        if third <= 4 and would_fit((*stack, third, first, second)):
            return ": its channels come last, so move them first with numpy.moveaxis(x, -1, -3)"
        if would_fit((*stack, second, first, third)) or would_fit((*stack, first, third, second)):
            return ": two of its axes are swapped"
        if len(wanted) == 4 and third in (1, 3, 4) and third in (wanted[1], wanted[3]):
            return ": if these are images of another size, choose a way to --resize them"
    if -1 not in wanted and math.prod(wanted) in (math.prod(shape), math.prod(shape[1:])):
        return ": the number of values is right, so reshape or transpose it"
    return ""
