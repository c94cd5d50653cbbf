"""The bytes of a whole file: in memory if it is small, and mapped from the disk if it is large."""

import mmap
import os
import tempfile
import weakref
from collections.abc import Callable
from io import BytesIO
from pathlib import Path
from typing import IO, Any, TypeAlias

from quantizer._graph import storage

_DESCRIPTORS = Path("/dev/fd")  # Names even a file that has none. Windows lacks it.


class MappedFile(mmap.mmap):
    """Has a length and slices, as bytes do. Its pages are the system's to load and to drop."""

    path: str | None  # Opens this very file for as long as the mapping lives.

    @classmethod
    def of(cls, file: IO[bytes], name: str | None = None) -> "MappedFile":
        """A temporary file must get no `name`: Windows refuses to open it again."""
        descriptor = os.dup(file.fileno())
        mapped = cls(descriptor, 0, access=mmap.ACCESS_READ)
        weakref.finalize(mapped, os.close, descriptor)
        storage.mappings.open.add(mapped)
        by_descriptor = _DESCRIPTORS / str(descriptor)
        mapped.path = str(by_descriptor) if by_descriptor.exists() else name
        return mapped

    def __fspath__(self) -> str:
        assert self.path
        return self.path

    def __reduce__(self) -> tuple[Any, ...]:
        return bytes, (self[:],)


Content: TypeAlias = bytes | MappedFile


def read_content(path: Path, check_start: Callable[[bytes], object]) -> Content:
    """`check_start` gets the first eight bytes, so that a foreign file or an endless one is not read."""
    with path.open("rb") as file:
        start = file.read(8)
        check_start(start)
        if os.fstat(file.fileno()).st_size > storage.MEMORY_BUDGET:
            return MappedFile.of(file, str(path.absolute()))
        if not file.seekable():
            return start + file.read()
        file.seek(0)
        return file.read()


def collect_content(size: int, write: Callable[[IO[bytes]], None]) -> Content:
    """What `write` writes, which is about `size` bytes."""
    if size <= storage.MEMORY_BUDGET:
        memory = BytesIO()
        write(memory)
        return memory.getvalue()
    with storage.temporary_space(), tempfile.TemporaryFile() as file:
        write(file)
        file.flush()
        return MappedFile.of(file)
