"""Tensor bytes without a header. Only the model says what they mean, so each reading is checked."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from quantizer._data.fitting import sample_shape
from quantizer._data.stored import StoredArray
from quantizer._errors import DataError
from quantizer._graph import Port
from quantizer._numerics import Array

_FLOAT32, _UINT8 = np.dtype("<f4"), np.dtype("u1")
_CHECKED_BYTES = 65536
_ADVICE = "A .npy file would state its own type and shape"


def sample_bytes(ports: Sequence[Port]) -> int | None:
    """None if it is not fixed."""
    shapes = [sample_shape(port) for port in ports]
    if any(-1 in shape for shape in shapes):
        return None
    return sum(math.prod(s) * port.tensor.dtype.numpy.itemsize for s, port in zip(shapes, ports, strict=True))


def load_raw(path: Path, ports: Sequence[Port]) -> tuple[list[StoredArray], str | None]:
    """A stack of samples for each input, and a warning if the type is a guess."""
    with path.open("rb") as file:
        record = _record_type(file.read(_CHECKED_BYTES), path.stat().st_size, ports)
    count = path.stat().st_size // record.itemsize

    def stack(field: str) -> StoredArray:
        def rows() -> Iterator[Array]:
            with path.open("rb") as file:
                for _ in range(count):
                    yield np.frombuffer(file.read(record.itemsize), record)[0][field]

        return StoredArray(
            (count, *record[field].shape), record[field].base, rows, lambda: np.array([*rows()])
        )

    is_guess = record[0].base == _UINT8 != ports[0].tensor.dtype.numpy
    warning = "raw files with one byte for each value were read as uint8" if is_guess else None
    return [stack(field) for field in record.names or ()], warning


def from_bytes(content: bytes, port: Port) -> Array:
    """Exactly one sample of one input."""
    record = _record_type(content[:_CHECKED_BYTES], len(content), [port])
    if record.itemsize != len(content):
        raise DataError(f"it has {len(content)} bytes, and the input {port.name!r} takes {record.itemsize}")
    return np.asarray(np.frombuffer(content, record)[0][0])


def _record_type(start: bytes, size: int, ports: Sequence[Port]) -> np.dtype[np.void]:
    """One sample: the inputs back to back, in the model's order."""
    own = [port.tensor.dtype.numpy for port in ports]
    shapes = [sample_shape(port) for port in ports]
    if len(ports) == 1 and shapes[0].count(-1) == 1:
        length = max(size // max(-math.prod(shapes[0]) * own[0].itemsize, 1), 1)
        shapes = [tuple(length if each == -1 else each for each in shapes[0])]
    if any(-1 in shape for shape in shapes):
        raise DataError(f"raw bytes do not say what size the model's dynamic axes have. {_ADVICE}")

    def record_of(types: Sequence[np.dtype[np.generic]]) -> np.dtype[np.void]:
        return np.dtype([("", dtype, shape) for dtype, shape in zip(types, shapes, strict=True)])

    record = record_of(own)
    # The data of a float model also serves its quantized one.
    real = record_of([_FLOAT32 if p.tensor.is_quantized else t for p, t in zip(ports, own, strict=True)])
    fitting = [each for each in (real, record) if size and each.itemsize and size % each.itemsize == 0]
    if fitting and len(ports) == 1 and own[0] == np.int32 and _looks_like_int64(start):
        raise DataError(f"its bytes look like int64 values, and the input takes int32. {_ADVICE}")
    for each in fitting:
        if each[0].base != _FLOAT32 or _looks_like_float32(
            start[: each[0].itemsize if len(ports) > 1 else None]
        ):
            return each
    if len(ports) == 1 and own[0].kind == "f" and size == math.prod(shapes[0]):
        return record_of([_UINT8])
    if fitting:
        raise DataError(f"its bytes do not look like little-endian float32 values. {_ADVICE}")
    wanted = " + ".join(f"{dtype}{list(shape)}" for dtype, shape in zip(own, shapes, strict=True))
    raise DataError(f"it has {size} bytes, and one sample has {record.itemsize} ({wanted}). {_ADVICE}")


def _looks_like_int64(content: bytes) -> bool:
    """Every second word is only the sign of the one before it."""
    words = np.frombuffer(content, "<i4")
    lower, upper = words[::2], words[1::2]
    return np.unique(lower).size > 4 and np.array_equal(lower >> 31, upper)


def _looks_like_float32(content: bytes) -> bool:
    """Bytes of other types give absurd exponents. A mask has one huge value, a heat map some tiny ones."""
    words = np.frombuffer(content, "<u4")
    exponents = ((words >> 23) & 0xFF).astype(int) - 127
    is_number = (words << 1 != 0) & (exponents != 128)
    if not is_number.any():
        return True
    is_huge = np.unique(words[is_number & (exponents > 50)]).size > max(is_number.sum() / 16, 1)
    is_tiny = exponents[is_number].max() < -100
    return not (is_huge or is_tiny or _looks_like_float64(words, exponents))


def _looks_like_float64(words: Array, exponents: Array) -> bool:
    """The upper halves vary but have nearly one exponent. The lower ones are noise, or almost empty."""
    if len(words) < 16 or np.unique(words[1::2]).size <= 4:
        return False
    is_steady = exponents[1::2][words[1::2] != 0].std() < 3
    lower = exponents[::2][words[::2] != 0]
    return bool(is_steady and (lower.std() > 20 if lower.size else True))
