"""Where new constants live: in memory up to a budget, and beyond it in mapped temporary files.

So code that replaces a model's weights one at a time needs the memory for one of them, and not for all.
"""

import mmap
import tempfile
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

import numpy as np

from quantizer._errors import QuantizerError
from quantizer._numerics import Array

MEMORY_BUDGET = 2**28  # Also the size above which a file is mapped and not read.
_SMALL = 2**14  # Not worth counting.
_BLOCK_SIZE = 2**28  # Constants share files, since a process may keep only so many open.
_ALIGNMENT = 64


@contextmanager
def temporary_space() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise QuantizerError(
            f"a model this large needs room in {tempfile.gettempdir()} (set TMPDIR to move it): "
            f"{error.strerror or error}"
        ) from error


class _Mappings:
    """The pages of mapped files count as a process's memory once they are read, until it gives them back."""

    def __init__(self) -> None:
        self.open: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self._read = 0

    def note_read(self, size: int) -> None:
        self._read += size
        if self._read > MEMORY_BUDGET // 2 and hasattr(mmap, "MADV_DONTNEED"):
            self._read = 0
            for mapping in list(self.open):
                mapping.madvise(mmap.MADV_DONTNEED)


mappings = _Mappings()


class _Block(mmap.mmap):
    """A file without a name, which disappears with the last constant in it."""

    file: IO[bytes]

    def __new__(cls, size: int) -> "_Block":
        file = tempfile.TemporaryFile()  # noqa: SIM115 - it is closed with the block
        file.truncate(size)
        block = super().__new__(cls, file.fileno(), size, access=mmap.ACCESS_READ)
        block.file = file
        mappings.open.add(block)
        weakref.finalize(block, file.close)
        return block

    def append(self, content: Array) -> Array:
        """Goes through the file, since a full disk would crash a write to the mapping."""
        start = self.file.tell()
        self.file.write(content.data)
        self.file.seek(-content.size % _ALIGNMENT, 1)
        self.file.flush()
        return np.frombuffer(self, np.uint8, content.size, start)


class _Store:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._in_memory = 0
        self._block: weakref.ref[_Block] | None = None

    def keep(self, values: Array) -> Array:
        """A copy of the array's bytes."""
        if values.nbytes < _SMALL:
            return np.frombuffer(values.tobytes(), np.uint8)
        with self._lock:
            if self._in_memory + values.nbytes > MEMORY_BUDGET:
                with temporary_space():
                    return self._on_disk(np.ravel(values).view(np.uint8))
            copy = np.frombuffer(values.tobytes(), np.uint8)
            self._count(copy.size)
            weakref.finalize(copy, self._count, -copy.size)
            return copy

    def _count(self, size: int) -> None:
        with self._lock:
            self._in_memory += size

    def _on_disk(self, content: Array) -> Array:
        block = self._block() if self._block else None
        if block is None or block.file.tell() + content.size > len(block):
            block = _Block(max(content.size, _BLOCK_SIZE))
            self._block = weakref.ref(block)
        return block.append(content)


keep = _Store().keep
