"""An operator's options, between the schema's tables and a node's plain dictionary."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quantizer._errors import ModelError
from quantizer._formats.tflite import schema
from quantizer._formats.tflite.schema import fb
from quantizer._graph import Graph, Node
from quantizer._ops import definition_of

_TABLE_NAMES = {field: schema.names_of(union) for field, union in schema.OPTION_UNIONS.items()}


@dataclass(frozen=True)
class _UnknownTable:
    """Options from a newer schema. They can be copied blindly as long as they point to nothing."""

    field: str
    type_code: int
    offsets: tuple[int, ...]
    body: bytes  # Without the link to the vtable.
    misalignment: int

    @classmethod
    def read(cls, table: Any, field: str, type_code: int) -> "_UnknownTable":
        size, offsets = schema.field_offsets(table.Bytes, table.Pos)
        for offset in offsets:
            if offset and offset % 4 == 0 and offset + 4 <= size:
                (value,) = struct.unpack_from("<I", table.Bytes, table.Pos + offset)
                if value % 4 == 0 and size <= offset + value < len(table.Bytes) - table.Pos:
                    raise schema.newer_schema(f"an operator has options of type {type_code}")
        return cls(
            field, type_code, offsets, bytes(table.Bytes[table.Pos + 4 : table.Pos + size]), table.Pos % 8
        )

    def Pack(self, builder: Any) -> int:
        """Named as the generated tables name it, since the bindings call it."""
        size = len(self.body) + 4
        vtable = struct.pack(f"<{len(self.offsets) + 2}H", 2 * len(self.offsets) + 4, size, *self.offsets)
        builder.Prep(8, size + self.misalignment)
        for byte in reversed(vtable + struct.pack("<i", len(vtable)) + self.body):
            builder.PrependUint8(byte)
        return int(builder.Offset()) - len(vtable)


def read_options(accessor: Any, unpacked: Any, node: Node, graphs: Sequence[Graph]) -> None:
    for field, table_names in _TABLE_NAMES.items():
        type_code, table = getattr(unpacked, f"{field}Type"), getattr(accessor, f"B{field[1:]}")()
        if not type_code or table is None:
            continue
        if type_code not in table_names:
            node.extras["unknown_options"] = _UnknownTable.read(table, field, type_code)
            continue
        schema.check_known_fields(table, table_names[type_code])
        node.extras["options_table"] = table_names[type_code]
        for key, value in vars(getattr(unpacked, field)).items():
            option = schema.snake_case(key)
            if schema.names_subgraphs(option) and value is not None:
                node.bodies[option] = _called_graphs(node, np.atleast_1d(value).tolist(), graphs)
            else:
                node.options[option] = value


def _called_graphs(node: Node, indices: list[int], graphs: Sequence[Graph]) -> tuple[Graph, ...]:
    if not all(0 <= index < len(graphs) for index in indices):
        raise ModelError(f"{node} calls a subgraph that does not exist")
    return tuple(graphs[index] for index in indices)


def write_options(node: Node, operator: Any, graph_indices: dict[Graph, int]) -> None:
    if unknown := node.extras.get("unknown_options"):
        setattr(operator, unknown.field, unknown)
        setattr(operator, f"{unknown.field}Type", unknown.type_code)
    table_name = node.extras.get("options_table")
    if table_name is None and (node.options or node.bodies):
        table_name = definition_of(node).options_table
        assert table_name, f"{node.op} needs an options_table in its definition"
    if table_name is None:
        return
    table = getattr(fb, f"{table_name}T")()
    for key, default in list(vars(table).items()):
        option = schema.snake_case(key)
        if option in node.bodies:
            indices = [graph_indices[graph] for graph in node.bodies[option]]
            setattr(table, key, indices if default is None else indices[0])
        else:
            setattr(table, key, node.options.get(option, default))
    field = next(field for field, union in schema.OPTION_UNIONS.items() if hasattr(union, table_name))
    setattr(operator, field, table)
    setattr(operator, f"{field}Type", getattr(schema.OPTION_UNIONS[field], table_name))
