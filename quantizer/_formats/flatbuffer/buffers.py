"""Lays the constants out behind the tables, so that they go from where they are straight to the file.

up to 2 GB:    tables | length, bytes | length, bytes ...    the vectors of an ordinary flatbuffer
above:         tables | bytes | bytes ...                    each Buffer table has an offset and a size
"""

import struct
from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import IO, Any

import flatbuffers

from quantizer._formats.flatbuffer.schema import Schema
from quantizer._graph import Buffer
from quantizer._numerics import Array

MAX_INSIDE = 2**31 - 2**27  # Flatbuffers end at 2 GB, and the tables need room too.
_ALIGNMENT = 16
_LENGTH = struct.Struct("<I")


def room_for(buffers: Iterable[Buffer | None]) -> int:
    return sum(buffer.bytes.size + _LENGTH.size + _ALIGNMENT for buffer in buffers if buffer)


@dataclass(eq=False)
class _Place:
    """Stands in for the generated Buffer table, which would copy its bytes into the builder."""

    bindings: Any
    buffer: Buffer | None
    is_outside: bool
    start: int = 0  # Counted from the end of the tables.
    offset_field: int = 0  # Counted back from there.

    @property
    def size(self) -> int:
        return self.buffer.bytes.size if self.buffer else 0

    def Pack(self, builder: Any) -> Any:
        """Named as the generated tables name it, since the bindings call it."""
        self.bindings.BufferStart(builder)
        if self.size and self.is_outside:
            self.bindings.BufferAddSize(builder, self.size)
            self.bindings.BufferAddOffset(builder, 1)  # Not known until the tables are finished.
            self.offset_field = builder.Offset()
        elif self.size:
            # A builder counts back from its end, so what lies beyond the end has a negative offset.
            builder.PrependUOffsetTRelative(_LENGTH.size - self.start)
            builder.Slot(0)
        return self.bindings.BufferEnd(builder)


class _SharingBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """Writes equal shapes and zero points once. They can take a fifth of a small model's file.

    Scales are not shared, which keeps the file within what the reader's check of its bounds allows.
    """

    def __init__(self) -> None:
        super().__init__(2**16)
        self._written: dict[tuple[str, bytes], int] = {}

    def CreateNumpyVector(self, x: Array) -> Any:
        if x.dtype.kind != "i":
            return super().CreateNumpyVector(x)
        key = x.dtype.str, x.tobytes()
        if key not in self._written:
            self._written[key] = super().CreateNumpyVector(x)
        return self._written[key]


def write_file(
    file: IO[bytes], schema: Schema, root: Any, buffers: Iterable[Buffer | None], outside: Container[Any]
) -> None:
    """`root` is the Model table, complete but for its buffers."""
    root.buffers = [_Place(schema.bindings, buffer, buffer in outside) for buffer in buffers]
    places = sorted((place for place in root.buffers if place.size), key=lambda place: place.is_outside)
    end = 0
    for place in places:
        place.start = -(-(end + _LENGTH.size) // _ALIGNMENT) * _ALIGNMENT
        end = place.start + place.size

    builder = _SharingBuilder()
    builder.Prep(_ALIGNMENT, 0)  # Makes the length of the tables a multiple of it.
    builder.Finish(root.Pack(builder), file_identifier=schema.identifier)
    tables = memoryview(builder.Bytes)[builder.Head() :]
    for place in places:
        if place.is_outside:
            struct.pack_into("<Q", tables, len(tables) - place.offset_field, len(tables) + place.start)

    file.write(tables)
    end = 0
    for place in places:
        length = b"" if place.is_outside else _LENGTH.pack(place.size)
        file.write(length.rjust(place.start - end, b"\0"))
        file.write(place.buffer.bytes.data)
        end = place.start + place.size
    # XNNPACK may read a little past a constant. And one that holds a ZIP must not pass for an appended one.
    file.write(b"\1" * (_ALIGNMENT + -end % _ALIGNMENT))
