"""From a Model to the bytes of a TFLite file. The same model always gives the same bytes."""

import re
from dataclasses import dataclass
from typing import Any

import flatbuffers
import numpy as np

from quantizer._errors import ModelError
from quantizer._formats.archive import append_archive
from quantizer._formats.tflite import schema
from quantizer._formats.tflite.options import write_options
from quantizer._formats.tflite.schema import encode_text, fb
from quantizer._formats.tflite.tensors import write_quantization, write_sparsity
from quantizer._graph import Buffer, Graph, Model, Node, Signature, Tensor
from quantizer._numerics import Array
from quantizer._ops import definition_of

_ALIGNMENT = 16
_MAX_CONSTANT_BYTES = 2**31 - 2**26  # Flatbuffers end at 2 GB, and the tables need room too.
_FIRST_INT8_RUNTIME = "1.14.0"


def write_model(model: Model) -> bytes:
    return append_archive(_Writer(model).flatbuffer(), model.archive)


@dataclass(frozen=True)
class _AlignedBuffer:
    """Stands in for the generated table, which aligns its bytes to 4 only."""

    data: Array | None

    def Pack(self, builder: Any) -> Any:
        if self.data is None or self.data.size == 0:
            return fb.BufferT().Pack(builder)
        builder.Prep(_ALIGNMENT, self.data.size)
        return fb.BufferT(data=self.data).Pack(builder)


def _int32s(values: Any) -> Array:
    return np.array(list(values), np.int32)


def _kept(extras: dict[str, Any], fields: tuple[str, ...]) -> dict[str, Any]:
    return {field: extras[field] for field in fields if field in extras}


class _Writer:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._graph_indices = {graph: index for index, graph in enumerate(model.graphs)}
        self._tensor_indices = {
            graph: {tensor: index for index, tensor in enumerate(graph.tensors)} for graph in model.graphs
        }
        self._buffers: dict[Buffer | None, int] = {None: 0}
        self._codes: dict[tuple[str, int], int] = {}
        self._runtimes: set[str] = set()  # What the operators that were edited need.

    def flatbuffer(self) -> bytes:
        model = self._model
        table = fb.ModelT(version=schema.VERSION, **_kept(model.extras, schema.MODEL_EXTRAS))
        table.subgraphs = [self._graph(graph) for graph in model.graphs]
        table.operatorCodes = [_operator_code(*code) for code in self._codes]
        table.signatureDefs = [self._signature(signature) for signature in model.signatures] or None
        table.metadata = [self._metadata(*entry) for entry in model.metadata] or None
        table.metadataBuffer = [
            self._buffer(buffer) for buffer in model.extras.get("unnamed_metadata", ())
        ] or None
        table.buffers = [_AlignedBuffer(buffer.bytes if buffer else None) for buffer in self._buffers]

        size = sum(buffer.bytes.size + _ALIGNMENT for buffer in self._buffers if buffer)
        if size > _MAX_CONSTANT_BYTES:
            raise ModelError("models of 2 GB and more cannot be written")
        builder = flatbuffers.Builder(min(size + size // 16 + 2**20, 2**31 - 1))
        builder.Finish(table.Pack(builder), file_identifier=schema.IDENTIFIER)
        return bytes(memoryview(builder.Bytes)[builder.Head() :])

    def _buffer(self, buffer: Buffer | None) -> int:
        return self._buffers.setdefault(buffer, len(self._buffers))

    def _graph(self, graph: Graph) -> Any:
        indices = self._tensor_indices[graph]
        return fb.SubGraphT(
            tensors=[self._tensor(tensor, indices) for tensor in indices],
            inputs=_int32s(indices[tensor] for tensor in graph.inputs),
            outputs=_int32s(indices[tensor] for tensor in graph.outputs),
            operators=[self._operator(node, indices) for node in graph.nodes],
            name=encode_text(graph.name) or None,
            **_kept(graph.extras, schema.GRAPH_EXTRAS),
        )

    def _tensor(self, tensor: Tensor, indices: dict[Tensor, int]) -> Any:
        return fb.TensorT(
            name=encode_text(tensor.name),
            type=getattr(fb.TensorType, tensor.dtype.name),
            shape=_int32s(tensor.shape),
            shapeSignature=None if tensor.signature is None else _int32s(tensor.signature),
            buffer=self._buffer(tensor.buffer),
            quantization=write_quantization(tensor, indices),
            sparsity=tensor.sparsity and write_sparsity(tensor.sparsity),
            isVariable=tensor.is_variable,
            **{"hasRank": True, **_kept(tensor.extras, schema.TENSOR_EXTRAS)},
        )

    def _operator(self, node: Node, indices: dict[Tensor, int]) -> Any:
        version = node.version
        if version is None:
            definition = definition_of(node)
            version = definition.version_for(node)
            self._runtimes.add(definition.versions.runtimes.get(version, _FIRST_INT8_RUNTIME))
        table = fb.OperatorT(
            opcodeIndex=self._codes.setdefault((node.op, version), len(self._codes)),
            inputs=_int32s(-1 if tensor is None else indices[tensor] for tensor in node.inputs),
            outputs=_int32s(indices[tensor] for tensor in node.outputs),
            intermediates=[indices[tensor] for tensor in node.intermediates] or None,
            **_kept(node.extras, schema.OPERATOR_EXTRAS),
        )
        write_options(node, table, self._graph_indices)
        return table

    def _signature(self, signature: Signature) -> Any:
        graph = signature.graph

        def entries(names: tuple[tuple[str, int], ...], interface: list[Tensor]) -> list[Any]:
            indices = self._tensor_indices[graph]
            return [
                fb.TensorMapT(encode_text(name), indices[interface[position]]) for name, position in names
            ]

        return fb.SignatureDefT(
            inputs=entries(signature.inputs, graph.inputs),
            outputs=entries(signature.outputs, graph.outputs),
            signatureKey=encode_text(signature.key),
            subgraphIndex=self._graph_indices[graph],
        )

    def _metadata(self, name: str, buffer: Buffer) -> Any:
        if name == "min_runtime_version" and self._runtimes:
            stated = buffer.bytes.tobytes().rstrip(b"\0").decode(errors="replace")
            latest = max([stated, *self._runtimes], key=lambda text: [*map(int, re.findall(r"\d+", text))])
            buffer = Buffer(latest.encode().ljust(16, b"\0"))
        return fb.MetadataT(encode_text(name), self._buffer(buffer))


def _operator_code(op: str, version: int) -> Any:
    kind, _, detail = op.partition(":")
    number = int(detail) if kind == "BUILTIN" else getattr(fb.BuiltinOperator, kind)
    return fb.OperatorCodeT(
        builtinCode=number,
        deprecatedBuiltinCode=min(number, fb.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES),
        customCode=encode_text(detail) if kind == "CUSTOM" else None,
        version=version,
    )
