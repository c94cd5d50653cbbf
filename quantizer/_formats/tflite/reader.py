"""From the bytes of a TFLite file to a Model."""

import struct
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from quantizer._errors import ModelError
from quantizer._formats.archive import extract_archive
from quantizer._formats.tflite import schema
from quantizer._formats.tflite.options import read_options
from quantizer._formats.tflite.schema import decode_text, fb
from quantizer._formats.tflite.tensors import integers, read_quantization, read_sparsity
from quantizer._graph import Buffer, Graph, Model, Node, Signature, Tensor
from quantizer._graph.check import check_model
from quantizer._numerics import Array, DType

Item = TypeVar("Item")

# The bindings follow offsets without checking them, and fail in any of these ways.
_DAMAGE = (struct.error, IndexError, ValueError, TypeError, OverflowError)


def read_model(content: bytes) -> Model:
    if not content:
        raise ModelError("the file is empty")
    if content[4:8] != schema.IDENTIFIER:
        raise ModelError("it is not a TFLite model (the TFL3 identifier is missing)")
    try:
        model = _Reader(content).model()
    except _DAMAGE as error:
        raise ModelError("the file is truncated or corrupted") from error
    check_model(model)
    return model


def _pick(items: Sequence[Item], index: int, kind: str) -> Item:
    if not 0 <= index < len(items):
        raise ModelError(f"the file is corrupted: it refers to {kind} {index}, and has {len(items)}")
    return items[index]


def _extras(table: Any, fields: tuple[str, ...]) -> dict[str, Any]:
    return {field: getattr(table, field) for field in fields}


class _Reader:
    def __init__(self, content: bytes) -> None:
        self._content = content
        self._root = fb.Model.GetRootAs(content, 0)
        if self._root.Version() != schema.VERSION:
            raise ModelError(
                f"it has schema version {self._root.Version()}, and only {schema.VERSION} is read"
            )
        self._table = fb.ModelT.InitFromObj(self._root)
        self._buffers = [self._buffer(table) for table in self._table.buffers or ()]
        self._graphs = [Graph(name=decode_text(table.name)) for table in self._table.subgraphs or ()]

    def model(self) -> Model:
        table = self._table
        schema.check_known_fields(self._root._tab, "Model")
        for index, graph in enumerate(self._graphs):
            self._fill_graph(graph, self._root.Subgraphs(index), table.subgraphs[index])
        extras = _extras(table, schema.MODEL_EXTRAS)
        extras["unnamed_metadata"] = [self._bytes_at(index) for index in integers(table.metadataBuffer)]
        return Model(
            self._graphs,
            [self._signature(signature) for signature in table.signatureDefs or ()],
            [(decode_text(entry.name), self._bytes_at(entry.buffer)) for entry in table.metadata or ()],
            extract_archive(self._content),
            extras,
        )

    def _behind_flatbuffer(self, offset: int, size: int) -> Array:
        return np.frombuffer(self._content, np.uint8, size, offset)

    def _buffer(self, table: Any) -> Buffer | None:
        data = self._behind_flatbuffer(table.offset, table.size) if table.offset > 1 else table.data
        return None if data is None or len(data) == 0 else Buffer(data)

    def _bytes_at(self, index: int) -> Buffer:
        return _pick(self._buffers, index, "buffer") or Buffer(b"")

    def _fill_graph(self, graph: Graph, accessor: Any, table: Any) -> None:
        schema.check_known_fields(accessor._tab, "SubGraph")
        graph.extras = _extras(table, schema.GRAPH_EXTRAS)
        graph.declared = [self._tensor(tensor) for tensor in table.tensors or ()]

        def tensor_at(index: int) -> Tensor:
            return _pick(graph.declared, index, "tensor")

        for index, tensor in enumerate(graph.declared):
            schema.check_known_fields(accessor.Tensors(index)._tab, "Tensor")
            if quantization := table.tensors[index].quantization:
                schema.check_known_fields(
                    accessor.Tensors(index).Quantization()._tab, "QuantizationParameters"
                )
                read_quantization(quantization, tensor, tensor_at)
        graph.inputs = [tensor_at(index) for index in integers(table.inputs)]
        graph.outputs = [tensor_at(index) for index in integers(table.outputs)]

        for index, operator in enumerate(table.operators or ()):
            schema.check_known_fields(accessor.Operators(index)._tab, "Operator")
            code = _pick(self._table.operatorCodes or (), operator.opcodeIndex, "operator code")
            node = Node(
                _operator_name(code),
                tuple(None if index == -1 else tensor_at(index) for index in integers(operator.inputs)),
                tuple(map(tensor_at, integers(operator.outputs))),
                intermediates=tuple(map(tensor_at, integers(operator.intermediates))),
                version=code.version,
                extras=_extras(operator, schema.OPERATOR_EXTRAS),
            )
            if operator.largeCustomOptionsOffset > 1:
                place = operator.largeCustomOptionsOffset, operator.largeCustomOptionsSize
                node.extras["customOptions"] = self._behind_flatbuffer(*place)
            read_options(accessor.Operators(index), operator, node, self._graphs)
            graph.add(node)

    def _tensor(self, table: Any) -> Tensor:
        name = decode_text(table.name)
        if schema.TYPE_NAMES.get(table.type) not in DType.__members__:
            raise schema.newer_schema(f"tensor {name!r} has type {table.type}")
        return Tensor(
            name,
            DType[schema.TYPE_NAMES[table.type]],
            integers(table.shape),
            signature=None if table.shapeSignature is None else integers(table.shapeSignature),
            buffer=_pick(self._buffers, table.buffer, "buffer") if table.buffer else None,
            sparsity=table.sparsity and read_sparsity(table.sparsity),
            is_variable=table.isVariable,
            is_external=bool(table.externalBuffer),
            extras=_extras(table, schema.TENSOR_EXTRAS),
        )

    def _signature(self, table: Any) -> Signature:
        key, graph = decode_text(table.signatureKey), _pick(self._graphs, table.subgraphIndex, "subgraph")

        def positions(entries: Any, interface: list[Tensor]) -> tuple[tuple[str, int], ...]:
            found: list[tuple[str, int]] = []
            for entry in entries or ():
                name, tensor = decode_text(entry.name), _pick(graph.declared, entry.tensorIndex, "tensor")
                places = [position for position, other in enumerate(interface) if other is tensor]
                if not places:
                    raise ModelError(
                        f"{name!r} of signature {key!r} is not an input or output of its subgraph"
                    )
                # A tensor that is returned twice has a name for each place.
                taken = {position for _, position in found}
                found.append((name, next((place for place in places if place not in taken), places[0])))
            return tuple(found)

        return Signature(
            key, graph, positions(table.inputs, graph.inputs), positions(table.outputs, graph.outputs)
        )


def _operator_name(code: Any) -> str:
    # Old files set only the deprecated field, and leave the new one at 0.
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    if number == fb.BuiltinOperator.CUSTOM:
        return f"CUSTOM:{decode_text(code.customCode)}"
    return schema.OPERATOR_NAMES.get(number, f"BUILTIN:{number}")
