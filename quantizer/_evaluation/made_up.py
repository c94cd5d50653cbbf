"""Inputs for a model that comes with no data. They show what its weights lose, and nothing about ranges."""

import numpy as np

from quantizer._data import Sample
from quantizer._data.text_inputs import table_of
from quantizer._graph import EntryPoint, Model, Tensor, entry_points
from quantizer._numerics import Array

_COUNT = 16
_OPEN_SIZE = 32  # Of an axis that the model leaves open, other than the batch.


def made_up_samples(model: Model) -> list[Sample]:
    generator = np.random.default_rng(0)
    return [made_up_sample(entry, generator, at) for entry in entry_points(model) for at in range(_COUNT)]


def made_up_sample(entry: EntryPoint, generator: np.random.Generator, number: int = 0) -> Sample:
    arrays = [_values_for(port.tensor, generator) for port in entry.inputs]
    return Sample(f"made-up sample {number}", entry, arrays)


def _values_for(tensor: Tensor, generator: np.random.Generator) -> Array:
    shape = [size if size >= 0 else _OPEN_SIZE if axis else 1 for axis, size in enumerate(tensor.dimensions)]
    rows, _ = table_of(tensor) or (0, 0)
    if rows or tensor.dtype.numpy.kind != "f":  # Integers that are no tokens, such as masks, are ones.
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
