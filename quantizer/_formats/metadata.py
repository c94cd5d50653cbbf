"""The one part of TFLITE_METADATA that we use: how each input is normalized."""

import struct
from typing import Any, NamedTuple

import numpy as np
from flatbuffers.number_types import Float32Flags
from flatbuffers.table import Table

from quantizer._graph import Model

# LiteRT ships no bindings for the metadata schema. These are the slots of the fields on our path.
_SUBGRAPHS, _INPUT_TENSORS, _PROCESS_UNITS = 3, 2, 4
_UNIT_TYPE, _UNIT_OPTIONS, _MEAN, _STD = 0, 1, 0, 1
_NORMALIZATION_OPTIONS = 1


class Normalization(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]


def input_normalizations(model: Model) -> dict[int, Normalization]:
    """By the position of the input in the first subgraph. Unreadable metadata counts as none."""
    content = model.find_metadata("TFLITE_METADATA")
    if not content or content[4:8] != b"M001":
        return {}
    try:
        root = Table(content, struct.unpack_from("<I", content)[0])
        return {
            position: normalization
            for subgraph in _tables(root, _SUBGRAPHS)[:1]
            for position, tensor in enumerate(_tables(subgraph, _INPUT_TENSORS))
            for unit in _tables(tensor, _PROCESS_UNITS)
            if (normalization := _normalization(unit))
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


def _normalization(unit: Any) -> Normalization | None:
    kind, field = _field(unit, _UNIT_TYPE), _field(unit, _UNIT_OPTIONS)
    if not (kind and field) or unit.Bytes[unit.Pos + kind] != _NORMALIZATION_OPTIONS:
        return None
    options = Table(unit.Bytes, unit.Indirect(unit.Pos + field))
    mean, std = _floats(options, _MEAN), _floats(options, _STD)
    return Normalization(mean, std) if mean and std else None
