"""HDF5 files: datasets that are named as in an .npz file, or ONE's /value/<sample>/<input>."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from quantizer._data.stored import StoredArray
from quantizer._errors import DataError
from quantizer._numerics import Array

_BLOCK_BYTES = 16_000_000


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        import h5py
    except ImportError as error:
        raise DataError("HDF5 files need h5py: pip install h5py") from error
    try:
        with h5py.File(path, "r") as file:
            yield file
    except (OSError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise DataError(f"it is not a valid HDF5 file: {error}") from error


def _is_dataset(node: Any) -> bool:
    return hasattr(node, "dtype")


def one_layout(path: Path) -> tuple[int, bool] | None:
    """For a file in ONE's layout, the number of samples and whether they are raw bytes."""
    with _opened(path) as file:
        if "value" not in file or _is_dataset(file["value"]):
            return None
        return len(file["value"]), "rawData" in file["value"].attrs


def one_samples(path: Path) -> Iterator[list[Array]]:
    with _opened(path) as file:
        for sample in _numbered(file["value"]):
            yield [np.asarray(dataset[()]) for dataset in _numbered(sample)]


def _numbered(group: Any) -> Iterator[Any]:
    if _is_dataset(group):
        raise DataError(f"{group.name} is a dataset, where ONE's layout has a group with one for each input")
    for index in range(len(group)):
        if str(index) not in group:
            raise DataError(f"{group.name}/{index} is missing: ONE numbers from 0, without gaps")
        yield group[str(index)]


def load_datasets(path: Path) -> dict[str, StoredArray]:
    """Those inside groups are named by their path."""
    arrays = {}

    def note(name: str, node: Any) -> None:
        if _is_dataset(node) and node.shape is not None:
            arrays[name] = _stored(path, name, node.shape, node.dtype)

    with _opened(path) as file:
        file.visititems(note)
    return arrays


def _stored(path: Path, name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> StoredArray:
    def rows() -> Iterator[Array]:
        # A compressed chunk spans many samples, and would be unpacked again for each of them.
        step = max(_BLOCK_BYTES // max(math.prod(shape[1:]) * dtype.itemsize, 1), 1)
        with _opened(path) as file:
            for start in range(0, shape[0], step):
                yield from file[name][start : start + step]

    def whole() -> Array:
        with _opened(path) as file:
            return np.asarray(file[name][()])

    return StoredArray(shape, dtype, rows, whole)
