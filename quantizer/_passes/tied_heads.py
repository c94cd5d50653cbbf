"""Converters fold a gain or a scale into a head that shares the table of tokens, and so store it twice.

x -> FULLY_CONNECTED(table * f)    =>    x -> MUL(f) -> FULLY_CONNECTED(table)
"""

from itertools import product

import numpy as np

from quantizer._graph import Model, Node, Tensor
from quantizer._numerics import Array, DType
from quantizer._passes.driver import finish_edit
from quantizer._passes.norm_gains import is_dense_layer
from quantizer._passes.rotation import table_position

_ROWS = 1024  # Compared at a time. A table may have gigabytes.
_TOLERANCE = 1e-5  # Some roundings of float32.


def tie_heads(model: Model) -> None:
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
