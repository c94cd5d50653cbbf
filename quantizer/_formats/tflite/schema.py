"""LiteRT's generated bindings, and what we need to know about them that they do not say."""

import re
import struct
from functools import cache
from types import SimpleNamespace
from typing import Any

from ai_edge_litert import schema_py_generated as fb

from quantizer._errors import ModelError

IDENTIFIER = b"TFL3"
VERSION = 3

__all__ = ["fb"]


def names_of(enum: Any) -> dict[int, str]:
    return {code: name for name, code in vars(enum).items() if not name.startswith("_")}


OPERATOR_NAMES = names_of(fb.BuiltinOperator)
TYPE_NAMES = names_of(fb.TensorType)

# The two unions of option tables, by the field of an operator that holds each.
OPTION_UNIONS = {"builtinOptions": fb.BuiltinOptions, "builtinOptions2": fb.BuiltinOptions2}

# Fields that the graph has no use for. They travel in `extras`.
TENSOR_EXTRAS = ("hasRank", "variantTensors", "externalBuffer")
QUANTIZATION_EXTRAS = ("min", "max")
OPERATOR_EXTRAS = ("customOptions", "customOptionsFormat", "mutatingVariableInputs", "debugMetadataIndex")
GRAPH_EXTRAS = ("debugMetadataIndex",)
MODEL_EXTRAS = ("description", "externalBufferGroups", "externalBuffers")


@cache
def snake_case(name: str) -> str:
    return re.sub("[A-Z]", lambda capital: f"_{capital[0].lower()}", name)


def names_subgraphs(option: str) -> bool:
    return option in ("subgraph", "called_computations") or option.endswith(
        ("subgraph_index", "subgraph_indices")
    )


def decode_text(raw: bytes | None) -> str:
    """Names are not always UTF-8. Whatever they hold must come back on saving."""
    return (raw or b"").decode(errors="surrogateescape")


def encode_text(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def newer_schema(what: str) -> ModelError:
    return ModelError(
        f"{what}, which the installed ai-edge-litert does not know and saving would lose: "
        "upgrade that package, or check that the file is intact"
    )


def field_offsets(content: bytes, position: int) -> tuple[int, tuple[int, ...]]:
    """A table's size, and where in it each field is (0 for an absent one)."""
    vtable = position - struct.unpack_from("<i", content, position)[0]
    if vtable < 0:
        raise ValueError("a table's layout lies before the start of the file")
    length, size = struct.unpack_from("<HH", content, vtable)
    return size, struct.unpack_from(f"<{max(length // 2 - 2, 0)}H", content, vtable + 4)


@cache
def _slot_count(table_name: str) -> int:
    """The bindings state the count in one place only: when they start to build the table."""
    counts: list[int] = []
    getattr(fb, f"{table_name}Start")(SimpleNamespace(StartObject=counts.append))
    return counts[0]


def check_known_fields(table: Any, table_name: str) -> None:
    """The bindings skip a field from a newer schema without a word."""
    _, offsets = field_offsets(table.Bytes, table.Pos)
    if any(offsets[_slot_count(table_name) :]):
        raise newer_schema(f"a {table_name} table has a field")
