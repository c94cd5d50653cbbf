"""From the bytes of a TFLite or Circle file to a Model."""

import struct
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from quantizer._errors import ModelError
from quantizer._formats.archive import extract_archive
from quantizer._formats.content import Content
from quantizer._formats.flatbuffer.bounds import check_bounds
from quantizer._formats.flatbuffer.options import read_options
from quantizer._formats.flatbuffer.schema import (
    BUFFER_LOCATION,
    FORMATS,
    GRAPH_EXTRAS,
    MODEL_EXTRAS,
    OPERATOR_EXTRAS,
    TENSOR_EXTRAS,
    Schema,
    decode_text,
    schema_of,
)
from quantizer._formats.flatbuffer.tensors import integers, read_quantization, read_sparsity
from quantizer._formats.operands import check_operands
from quantizer._graph import Buffer, Graph, Model, Node, Signature, Tensor
from quantizer._graph.check import check_model
from quantizer._graph.limits import check_call_limits, check_tensor_limits
from quantizer._numerics import Array, DType
from quantizer._text import shorten

Item = TypeVar("Item")

_DAMAGE = (struct.error, IndexError, ValueError, TypeError, OverflowError)


def format_of(content: Content) -> str:
    """Goes by the identifier, which is in the first eight bytes."""
    if not len(content):
        raise ModelError("the file is empty")
    if (identifier := bytes(content[4:8])) not in FORMATS:
        raise ModelError(f"it is not a TFLite or Circle model: {_what_else(bytes(content[:8]))}")
    return FORMATS[identifier]


def _what_else(start: bytes) -> str:
    known = {
        b"\x89HDF": "it is an HDF5 file, such as a Keras .h5 model",
        b"\x1f\x8b": "it is compressed with gzip, so unpack it first",
        b"version ": "it looks like a Git LFS pointer, so fetch the file with `git lfs pull`",
        b"<": "it looks like a web page, so download the file again",
    }
    missing = "it has neither the TFL3 nor the CIR0 identifier"
    return next((kind for magic, kind in known.items() if start.startswith(magic)), missing)


def read_model(content: Content) -> Model:
    schema = schema_of(format_of(content))
    try:
        check_bounds(content, schema)
        model = _Reader(content, schema).model()
    except _DAMAGE as error:
        raise ModelError("the file is truncated or corrupted") from error
    check_model(model)
    check_call_limits(model)
    check_operands(model)
    return model


def _pick(items: Sequence[Item], index: int, kind: str) -> Item:
    if not 0 <= index < len(items):
        raise ModelError(f"the file is corrupted: it refers to {kind} {index}, and has {len(items)}")
    return items[index]


def _extras(table: Any, fields: tuple[str, ...]) -> dict[str, Any]:
    return {field: getattr(table, field) for field in fields if hasattr(table, field)}


class _Reader:
    def __init__(self, content: Content, schema: Schema) -> None:
        self._content, self._schema = content, schema
        self._root = schema.bindings.Model.GetRootAs(content, 0)
        if self._root.Version() not in schema.versions:
            raise ModelError(
                f"it has schema version {self._root.Version()}, and only {schema.versions[0]} is read"
            )
        self._table = schema.bindings.ModelT.InitFromObj(self._root)
        self._buffers = [self._buffer(table) for table in self._table.buffers or ()]
        self._graphs = [Graph(name=decode_text(table.name)) for table in self._table.subgraphs or ()]

    def model(self) -> Model:
        table = self._table
        for index, graph in enumerate(self._graphs):
            self._fill_graph(graph, self._root.Subgraphs(index), table.subgraphs[index])
        extras = _extras(table, MODEL_EXTRAS)
        extras["unnamed_metadata"] = [self._bytes_at(index) for index in integers(table.metadataBuffer)]
        metadata = [(decode_text(entry.name), self._bytes_at(entry.buffer)) for entry in table.metadata or ()]
        return Model(
            self._graphs,
            [self._signature(signature) for signature in table.signatureDefs or ()],
            [entry for entry in metadata if entry[0] != BUFFER_LOCATION],  # The writer decides that anew.
            extract_archive(self._content),
            extras,
            self._schema.format,
        )

    def _behind_flatbuffer(self, offset: int, size: int) -> Array:
        return np.frombuffer(self._content, np.uint8, size, offset)

    def _buffer(self, table: Any) -> Buffer | None:
        data = self._behind_flatbuffer(table.offset, table.size) if table.offset > 1 else table.data
        return None if data is None or len(data) == 0 else Buffer(data)

    def _bytes_at(self, index: int) -> Buffer:
        return _pick(self._buffers, index, "buffer") or Buffer(b"")

    def _fill_graph(self, graph: Graph, accessor: Any, table: Any) -> None:
        graph.extras = _extras(table, GRAPH_EXTRAS)
        graph.declared = [self._tensor(tensor) for tensor in table.tensors or ()]

        def tensor_at(index: int) -> Tensor:
            return _pick(graph.declared, index, "tensor")

        for tensor, stored in zip(graph.declared, table.tensors or (), strict=True):
            check_tensor_limits(tensor)
            if stored.quantization:
                read_quantization(self._schema, stored.quantization, tensor, tensor_at)
        graph.inputs = [tensor_at(index) for index in integers(table.inputs)]
        graph.outputs = [tensor_at(index) for index in integers(table.outputs)]

        for index, operator in enumerate(table.operators or ()):
            code = _pick(self._table.operatorCodes or (), operator.opcodeIndex, "operator code")
            node = Node(
                _operator_name(self._schema, code),
                tuple(None if index == -1 else tensor_at(index) for index in integers(operator.inputs)),
                tuple(map(tensor_at, integers(operator.outputs))),
                intermediates=tuple(map(tensor_at, integers(operator.intermediates))),
                version=code.version,
                extras=_extras(operator, OPERATOR_EXTRAS),
            )
            if operator.largeCustomOptionsOffset > 1:
                place = operator.largeCustomOptionsOffset, operator.largeCustomOptionsSize
                node.extras["customOptions"] = self._behind_flatbuffer(*place)
            read_options(self._schema, accessor.Operators(index), operator, node, self._graphs)
            graph.add(node)

    def _tensor(self, table: Any) -> Tensor:
        name, schema = decode_text(table.name), self._schema
        if schema.type_names.get(table.type) not in DType.__members__:
            raise schema.is_newer(f"tensor {shorten(name)!r} has type {table.type}")
        if getattr(table, "compressionType", 0):
            raise ModelError(
                f"tensor {shorten(name)!r} is Huffman-coded: export the model without compressing weights"
            )
        return Tensor(
            name,
            DType[schema.type_names[table.type]],
            integers(table.shape),
            signature=None if table.shapeSignature is None else integers(table.shapeSignature),
            buffer=_pick(self._buffers, table.buffer, "buffer") if table.buffer else None,
            sparsity=table.sparsity and read_sparsity(schema, table.sparsity),
            is_variable=table.isVariable,
            is_external=bool(getattr(table, "externalBuffer", 0)),
            extras=_extras(table, TENSOR_EXTRAS),
        )

    def _signature(self, table: Any) -> Signature:
        key, graph = decode_text(table.signatureKey), _pick(self._graphs, table.subgraphIndex, "subgraph")

        def positions(entries: Any, interface: list[Tensor]) -> tuple[tuple[str, int], ...]:
            places: dict[Tensor, list[int]] = {}
            for position, tensor in reversed(list(enumerate(interface))):
                places.setdefault(tensor, []).append(position)
            found = []
            for entry in entries or ():
                name, tensor = decode_text(entry.name), _pick(graph.declared, entry.tensorIndex, "tensor")
                if not (free := places.get(tensor)):
                    raise ModelError(
                        f"{shorten(name)!r} of signature {shorten(key)!r} "
                        "is not an input or output of its subgraph"
                    )
                # A tensor that is returned twice has a name for each place.
                found.append((name, free.pop() if len(free) > 1 else free[0]))
            return tuple(found)

        return Signature(
            key, graph, positions(table.inputs, graph.inputs), positions(table.outputs, graph.outputs)
        )


def _operator_name(schema: Schema, code: Any) -> str:
    # Old files set only the deprecated byte, and leave the new field at 0. Circle's own codes are negative.
    fields = code.builtinCode, code.deprecatedBuiltinCode
    number = min(fields) if schema.format == "circle" and min(fields) < 0 else max(fields)
    if number == schema.bindings.BuiltinOperator.CUSTOM:
        return f"CUSTOM:{decode_text(code.customCode)}"
    return schema.operator_names.get(number, f"BUILTIN:{number}")
