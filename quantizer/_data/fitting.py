"""Matching arrays to a model's inputs, by name and by shape."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from quantizer._data.files import LABEL_NAMES
from quantizer._errors import DataError
from quantizer._graph import Port
from quantizer._graph.interface import shape_fits
from quantizer._numerics import Array, Shape


def _is_labelled_pair(item: Any, ports: Sequence[Port]) -> bool:
    """Inputs and labels, as training pipelines yield them."""
    if not isinstance(item, tuple) or len(item) != 2:
        return False
    return isinstance(item[0], Mapping | tuple) or (len(ports) != 2 and _holds_arrays(item))


def _holds_arrays(item: Sequence[Any]) -> bool:
    """For a single input, a list of plain numbers is the array itself."""
    return bool(item) and bool(getattr(item[0], "shape", ()))


def bind(item: Any, ports: Sequence[Port]) -> list[Array]:
    """One array for each input, from a mapping by name, a sequence in input order, or a lone array."""
    if isinstance(item, Mapping):
        return [_as_array(item[name]) for name in _names_for(list(item), ports)]
    if _is_labelled_pair(item, ports):
        return bind(item[0], ports)
    if isinstance(item, list | tuple) and len(item) == len(ports) and (len(ports) > 1 or _holds_arrays(item)):
        return [_as_array(part) for part in item]
    if len(ports) != 1:
        raise DataError(f"the model has the inputs {_listed(ports)}: name one array after each")
    return [_as_array(item)]


def labels_in(item: Any, ports: Sequence[Port]) -> Any:
    """None if the item has none. `y` holds labels unless an input has that name."""
    if isinstance(item, Mapping):
        taken = _names_for(list(item), ports)
        return next((item[name] for name in LABEL_NAMES if name in item and name not in taken), None)
    return item[1] if _is_labelled_pair(item, ports) else None


def _listed(ports: Sequence[Port]) -> str:
    return ", ".join(repr(port.name) for port in ports)


def _names_for(names: list[str], ports: Sequence[Port]) -> list[str]:
    found = [port.name_in(names) for port in ports]
    if found == [None]:
        candidates = [name for name in names if name not in LABEL_NAMES]
        found = ["x" if "x" in names else candidates[0] if len(candidates) == 1 else None]
    if missing := [port for port, name in zip(ports, found, strict=True) if name is None]:
        present = ", ".join(map(repr, names)) or "none"
        raise DataError(f"no array is named after the input {_listed(missing)}; found {present}")
    return [name for name in found if name is not None]


def _as_array(value: Any) -> Array:
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise DataError(f"it is not an array: {error}") from error
    if array.dtype.kind not in "biuf":
        raise DataError(f"it holds {array.dtype.name} values, not real numbers")
    return array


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


def count_samples(arrays: Sequence[Array], ports: Sequence[Port], *, prefer_stack: bool) -> int | None:
    """How many samples lie along axis 0, or None if the arrays are a single sample."""
    pairs = list(zip(arrays, ports, strict=True))
    is_single = all(fitted_shape(array.shape, port) is not None for array, port in pairs)
    misfits = [(a, port) for a, port in pairs if a.ndim == 0 or fitted_shape(a.shape[1:], port) is None]
    is_waveform = all(array.ndim == 1 for array in arrays)
    # The rows of one grey image would pass for images themselves, with a batch and a channel axis added.
    is_far_fetched = any(array.ndim - 1 == len(port.tensor.shape) - 2 for array, port in pairs)
    if is_single and (misfits or is_waveform or is_far_fetched or not prefer_stack):
        return None
    if misfits:
        array, port = misfits[0]
        raise DataError(
            f"an array of shape {list(array.shape)} does not fit the input {port.name!r}, "
            f"which takes {list(port.tensor.dimensions)}"
        )
    if len({len(array) for array in arrays}) > 1:
        counts = ", ".join(f"{len(array)} for {port.name!r}" for array, port in pairs)
        raise DataError(f"the arrays differ in their number of samples: {counts}")
    return len(arrays[0])
