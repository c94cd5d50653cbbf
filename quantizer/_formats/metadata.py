"""The parts of TFLITE_METADATA that we use: how each input is normalized, and the rate of audio."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from flatbuffers.number_types import Float32Flags, Uint32Flags
from flatbuffers.table import Table

from quantizer._graph import Model

# LiteRT ships no bindings for the metadata schema. These are the slots of the fields on our path.
_SUBGRAPHS, _INPUT_TENSORS, _CONTENT, _PROCESS_UNITS = 3, 2, 3, 4
_UNION_TYPE, _UNION_VALUE, _MEAN, _STD, _SAMPLE_RATE = 0, 1, 0, 1, 0
_NORMALIZATION_OPTIONS, _AUDIO_PROPERTIES = 1, 4  # Types within their unions.

_Fact = TypeVar("_Fact")


class Normalization(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]


def input_normalizations(model: Model) -> dict[int, Normalization]:
    return _of_each_input(model, _normalization)


def input_sample_rate(model: Model) -> int | None:
    """In Hz, of the first input that is described as audio."""
    return next(iter(_of_each_input(model, _sample_rate).values()), None)


def _of_each_input(model: Model, read: Callable[[Any], _Fact | None]) -> dict[int, _Fact]:
    """By the position of the input in the first subgraph. Unreadable metadata counts as none."""
    content = model.find_metadata("TFLITE_METADATA")
    if not content or content[4:8] != b"M001":
        return {}
    try:
        root = Table(content, struct.unpack_from("<I", content)[0])
        return {
            position: fact
            for subgraph in _tables(root, _SUBGRAPHS)[:1]
            for position, tensor in enumerate(_tables(subgraph, _INPUT_TENSORS))
            if (fact := read(tensor))
        }
    except (struct.error, IndexError, ValueError, TypeError):
        return {}


def _field(table: Any, slot: int) -> int:
    return int(table.Offset(4 + 2 * slot))


def _tables(table: Any, slot: int) -> list[Any]:
    if not (field := _field(table, slot)):
        return []
    start = table.Vector(field)
    return [Table(table.Bytes, table.Indirect(start + 4 * index)) for index in range(table.VectorLen(field))]


def _floats(table: Any, slot: int) -> tuple[float, ...]:
    field = _field(table, slot)
    return tuple(np.asarray(table.GetVectorAsNumpy(Float32Flags, field)).tolist()) if field else ()


def _child(table: Any, slot: int) -> Any:
    field = _field(table, slot)
    return Table(table.Bytes, table.Indirect(table.Pos + field)) if field else None


def _union(table: Any, wanted_type: int) -> Any:
    field = _field(table, _UNION_TYPE)
    return _child(table, _UNION_VALUE) if field and table.Bytes[table.Pos + field] == wanted_type else None


def _normalization(tensor: Any) -> Normalization | None:
    for unit in reversed(_tables(tensor, _PROCESS_UNITS)):
        options = _union(unit, _NORMALIZATION_OPTIONS)
        if options and (mean := _floats(options, _MEAN)) and (std := _floats(options, _STD)):
            return Normalization(mean, std)
    return None


def _sample_rate(tensor: Any) -> int | None:
    content = _child(tensor, _CONTENT)
    audio = content and _union(content, _AUDIO_PROPERTIES)
    field = audio and _field(audio, _SAMPLE_RATE)
    return int(audio.Get(Uint32Flags, audio.Pos + field)) if field else None
