"""Stores the table of tokens once, and in a form that is never expanded whole."""

import math
from itertools import product

import numpy as np

from quantizer._graph import Graph, Model, Node, Tensor
from quantizer._numerics import Array, DType
from quantizer._passes.driver import finish_edit
from quantizer._passes.editing import integer_constant, replace_node, reshape_node, shape_node
from quantizer._passes.norm_gains import is_dense_layer
from quantizer._passes.rotation import table_position
from quantizer._passes.shapes import KnownShapes

_ROWS = 1024  # Compared at a time. A table may have gigabytes.
_TOLERANCE = 1e-5  # Some roundings of float32.


def gather_by_lookup(graph: Graph) -> bool:
    """A GATHER needs all of a compressed table in float. An EMBEDDING_LOOKUP expands the rows that it reads.

    GATHER(table, tokens)    =>    tokens -> RESHAPE -> EMBEDDING_LOOKUP(table) -> RESHAPE
    """
    shapes, changed = KnownShapes(graph), False
    for node in graph.nodes:
        if node.op != "GATHER" or table_position(node) is None or node.input(1).dtype is not DType.INT32:
            continue
        (table, tokens), result = node.present_inputs, node.output
        count, width, is_open = math.prod(tokens.shape), table.shape[1], not shapes.static(tokens)
        flat = Tensor(f"{result.name}/tokens", DType.INT32, (count,), (-1,) if is_open else None)
        rows = Tensor(f"{result.name}/rows", DType.FLOAT32, (count, width), (-1, width) if is_open else None)
        nodes = [reshape_node(tokens, flat, (-1,)), Node("EMBEDDING_LOOKUP", (flat, table), (rows,))]
        if dimensions := shapes.as_reshape_operand(result):
            nodes.append(reshape_node(rows, result, dimensions))
        else:
            outer = shape_node(tokens, f"{result.name}/outer")
            parts = outer.output, integer_constant(f"{result.name}/width", (width,))
            sizes = Tensor(f"{result.name}/shape", DType.INT32, (len(result.shape),))
            joined = Node("CONCATENATION", parts, (sizes,), {"axis": 0})
            nodes += [outer, joined, Node("RESHAPE", (rows, sizes), (result,))]
        replace_node(graph, node, *nodes)
        changed = True
    return changed


def tie_heads(model: Model) -> None:
    """Converters fold a gain or a scale into a head that shares the table, and so store it twice.

    x -> FULLY_CONNECTED(table * f)    =>    x -> MUL(f) -> FULLY_CONNECTED(table)
    """
    lookups = (node.input(at) for node in model.nodes() if (at := table_position(node)) is not None)
    tables = {table.buffer: table for table in lookups}
    for graph, table in product(model.graphs, tables.values()):
        for layer in filter(is_dense_layer, graph.nodes):
            source, weights = layer.input(0), layer.input(1)
            if weights.shape != table.shape or weights.buffer in tables or source.is_constant:
                continue
            if (factors := _column_factors(weights.value, table.value)) is not None:
                scaled = source.clone(name=f"{layer.name}/scaled")
                gain = Tensor.constant(f"{layer.name}/factors", factors, DType.FLOAT32)
                graph.add(
                    Node("MUL", (source, gain), (scaled,), {"fused_activation_function": 0}), before=layer
                )
                graph.rewire(layer, inputs=[scaled, weights.clone(buffer=table.buffer), *layer.inputs[2:]])
                finish_edit(model)


def _column_factors(weights: Array, table: Array) -> Array | None:
    """None unless each column of the weights is a multiple of the table's."""
    if len(table) <= table.shape[1]:  # No vocabulary, and not worth a MUL.
        return None
    at = np.abs(table[:_ROWS]).argmax(0), np.arange(table.shape[1])
    with np.errstate(all="ignore"):
        factors = weights[at] / table[at]
        parts = (slice(start, start + _ROWS) for start in range(0, len(table), _ROWS))
        is_multiple = all(
            np.allclose(weights[part], table[part] * factors, _TOLERANCE, 1e-30) for part in parts
        )
    return factors if is_multiple else None
