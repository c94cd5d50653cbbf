"""Arrays that stay in their file and are read a sample at a time, so that they need not fit in memory."""

import math
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from quantizer._errors import DataError
from quantizer._numerics import Array, Shape

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


@dataclass(frozen=True)
class StoredArray:
    shape: Shape
    dtype: np.dtype[Any]
    rows: Callable[[], Iterator[Array]]
    whole: Callable[[], Array]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return self.rows()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.whole(), dtype)


def load_numpy(path: Path) -> Array | dict[str, StoredArray]:
    """By content, since a file may have the other one's suffix."""
    with _numpy_errors(), path.open("rb") as file:
        if file.read(2) != b"PK":
            return np.asarray(np.load(path, mmap_mode="r"))
        arrays = {}
        with zipfile.ZipFile(file) as archive:
            for member in archive.infolist():
                if member.filename.endswith(".npy") and not Path(member.filename).name.startswith("._"):
                    with archive.open(member) as stream:
                        opener = partial(_open_member, path, member.filename)
                        arrays[member.filename[:-4]] = _describe(stream, member.file_size, opener)
        return arrays


@contextmanager
def _open_member(path: Path, name: str) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive, archive.open(name) as stream:
        yield stream


def _describe(stream: IO[bytes], size: int, opener: Opener) -> StoredArray:
    """A member of an .npz file, which numpy.load would unpack whole."""
    read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
    shape, is_fortran, dtype = read_header(stream)
    start = stream.tell()
    if min(shape, default=0) < 0 or (
        not dtype.hasobject and start + math.prod(shape) * dtype.itemsize > size
    ):
        raise DataError(f"it is cut short: {size} bytes cannot hold the shape {list(shape)}")

    def blocks(count: int, block: Shape) -> Iterator[Array]:
        if dtype.hasobject:
            raise DataError("it holds Python objects, which are never unpickled")
        with _numpy_errors(), opener() as file:
            file.read(start)
            for _ in range(count):
                values = np.frombuffer(file.read(math.prod(block) * dtype.itemsize), dtype)
                yield values.reshape(block, order="F" if is_fortran else "C")

    def whole() -> Array:
        (values,) = blocks(1, shape)
        return values

    # In Fortran order each sample is spread over the whole file.
    return StoredArray(
        shape, dtype, lambda: iter(whole()) if is_fortran else blocks(shape[0], shape[1:]), whole
    )


@contextmanager
def _numpy_errors() -> Iterator[None]:
    damage = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, SyntaxError, TokenError, TypeError)
    try:
        yield
    except OSError as error:
        raise DataError(f"it cannot be read: {error.strerror or error}") from error
    except (ValueError, OverflowError, *damage) as error:
        raise DataError(
            "it is not a valid NumPy file of numbers: it is cut short or damaged, "
            "or it holds Python objects, which are never unpickled"
        ) from error
