"""Inputs for a model that comes with no data. They show what its weights lose, and nothing about ranges."""

import numpy as np

from quantizer._data import Sample
from quantizer._graph import Model, Tensor, entry_points
from quantizer._numerics import Array
from quantizer._ops import Trait, has_trait

_COUNT = 16
_OPEN_SIZE = 32  # Of an axis that the model leaves open, other than the batch.


def made_up_samples(model: Model) -> list[Sample]:
    generator = np.random.default_rng(0)
    return [
        Sample(f"made-up sample {at}", entry, [_values_for(port.tensor, generator) for port in entry.inputs])
        for entry in entry_points(model)
        for at in range(_COUNT)
    ]


def _values_for(tensor: Tensor, generator: np.random.Generator) -> Array:
    shape = [size if size >= 0 else _OPEN_SIZE if axis else 1 for axis, size in enumerate(tensor.dimensions)]
    if tensor.dtype.numpy.kind != "f":
        rows = _table_rows(tensor)
        return np.asarray(generator.integers(0, rows, shape) if rows else np.ones(shape), tensor.dtype.numpy)
    values = generator.standard_normal(shape)
    if (
        len(shape) == 4 and values.size > 1
    ):  # Like a photo, it has more in its coarse shapes than in its details.
        axes = [axis for axis in (1, 2, 3) if shape[axis] > 4]
        grids = np.meshgrid(
            *(np.fft.fftfreq(n) * (at in axes) for at, n in enumerate(shape)), sparse=True, indexing="ij"
        )
        frequencies = np.sqrt(sum(grid**2 for grid in grids)) + 1 / max(shape)
        values = np.fft.ifftn(np.fft.fftn(values, axes=axes) / frequencies, axes=axes).real
        values = 0.25 + 0.5 * values / values.std()
    return np.asarray(values, tensor.dtype.numpy)


def _table_rows(tensor: Tensor) -> int:
    """Of the table that an input of token ids looks up. Zero for other integers, such as masks."""
    for node in tensor.consumers:
        if node.op in ("GATHER", "EMBEDDING_LOOKUP"):
            table = node.input(int(node.op == "EMBEDDING_LOOKUP"))
            if table is not tensor:
                return table.shape[int(node.options.get("axis", 0))]
        if (has_trait(node, Trait.MOVES_DATA) or node.op == "CAST") and (rows := _table_rows(node.output)):
            return rows
    return 0
