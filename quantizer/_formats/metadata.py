"""The parts of TFLITE_METADATA that we use: how each input is normalized, the rate of audio, and anchors."""

import struct
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import numpy as np
from flatbuffers.number_types import BoolFlags, Float32Flags, Uint8Flags, Uint32Flags
from flatbuffers.table import Table

from quantizer._graph import Model

# LiteRT ships no bindings for the metadata schema. These are the slots of the fields on our path.
_SUBGRAPHS, _INPUT_TENSORS, _CONTENT, _PROCESS_UNITS = 3, 2, 3, 4
_UNION_TYPE, _UNION_VALUE, _MEAN, _STD, _SAMPLE_RATE = 0, 1, 0, 1, 0
_NORMALIZATION_OPTIONS, _AUDIO_PROPERTIES = 1, 4  # Types within their unions.
# And those of MediaPipe's ObjectDetectorOptions, which lie among a subgraph's custom metadata.
_CUSTOM_METADATA, _DATA, _SSD_ANCHORS, _DECODING, _FIXED_ANCHORS, _ANCHORS = 9, 1, 1, 2, 0, 0
_SCALES, _HAS_LOG_SIZES = range(6, 10), 10

_Fact = TypeVar("_Fact")


class Normalization(NamedTuple):
    mean: tuple[float, ...]
    std: tuple[float, ...]


class StatedAnchors(NamedTuple):
    anchors: list[list[float]]  # The x and y of the centre, the width and the height.
    scales: tuple[float, ...]  # In the same order.
    has_log_sizes: bool


def stated_anchors(model: Model) -> StatedAnchors | None:
    """Those of a detector for MediaPipe Tasks."""
    return next(iter(_of_each(model, _CUSTOM_METADATA, _anchors).values()), None)


def input_normalizations(model: Model) -> dict[int, Normalization]:
    return _of_each(model, _INPUT_TENSORS, _normalization)


def input_sample_rate(model: Model) -> int | None:
    """In Hz, of the first input that is described as audio."""
    return next(iter(_of_each(model, _INPUT_TENSORS, _sample_rate).values()), None)


def _of_each(model: Model, slot: int, read: Callable[[Any], _Fact | None]) -> dict[int, _Fact]:
    """By the position in a list of the first subgraph. Unreadable metadata counts as none."""
    content = model.find_metadata("TFLITE_METADATA")
    if not content or content[4:8] != b"M001":
        return {}
    try:
        root = Table(content, struct.unpack_from("<I", content)[0])
        return {
            position: fact
            for subgraph in _tables(root, _SUBGRAPHS)[:1]
            for position, table in enumerate(_tables(subgraph, slot))
            if (fact := read(table))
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


def _scalar(table: Any, slot: int, flags: Any) -> Any:
    field = _field(table, slot)
    return table.Get(flags, table.Pos + field) if field else 0


def _anchors(custom: Any) -> StatedAnchors | None:
    field = _field(custom, _DATA)
    content = custom.GetVectorAsNumpy(Uint8Flags, field).tobytes() if field else b""
    if content[4:8] != b"V001":
        return None
    options = Table(content, struct.unpack_from("<I", content)[0])
    ssd, decoding = _child(options, _SSD_ANCHORS), _child(options, _DECODING)
    if not (decoding and ssd and (fixed := _child(ssd, _FIXED_ANCHORS))):
        return None
    return StatedAnchors(
        [[_scalar(each, slot, Float32Flags) for slot in range(4)] for each in _tables(fixed, _ANCHORS)],
        tuple(_scalar(decoding, slot, Float32Flags) or 1.0 for slot in _SCALES),
        bool(_scalar(decoding, _HAS_LOG_SIZES, BoolFlags)),
    )


def _sample_rate(tensor: Any) -> int | None:
    content = _child(tensor, _CONTENT)
    audio = content and _union(content, _AUDIO_PROPERTIES)
    field = audio and _field(audio, _SAMPLE_RATE)
    return int(audio.Get(Uint32Flags, audio.Pos + field)) if field else None
