"""Elementwise operators of which one byte decides the result become a table of 256. So do chains of them.

x -> LOGISTIC -> MUL    =>    x -> table
 `----------------^
"""

import math
from collections import Counter

import numpy as np

from quantizer._firmware.flatten import refusing
from quantizer._graph import Node, Tensor
from quantizer._numerics import Array
from quantizer._ops import Trait, has_trait
from quantizer._runtime.reference import numpy_kernel

_WITHOUT_THE_TRAIT = ("QUANTIZE", "PRELU", "MAXIMUM", "MINIMUM")


def tabulate(nodes: list[Node], outputs: list[Tensor]) -> list[Node]:
    """Such a node then has one input, and a `table` among its extras, by that input read as unsigned."""
    readers = Counter([*outputs, *(tensor for node in nodes for tensor in set(node.present_inputs))])
    absorbable: dict[Tensor, Node] = {}
    result = []
    for node in nodes:
        with refusing(node):
            table = _as_table(node, absorbable) or _as_table(node, {})
        if table and readers[node.output] == 1:
            absorbable[node.output] = table
        result.append(table or node)
    return result


def _as_table(node: Node, earlier: dict[Tensor, Node]) -> Node | None:
    if not has_trait(node, Trait.ELEMENTWISE) and node.op not in _WITHOUT_THE_TRAIT:
        return None
    varying = [t for t in node.present_inputs if not (t.is_constant and math.prod(t.shape) == 1)]
    if not all(
        t.is_quantized and t.dtype.bits == 8 and not t.params.is_per_axis for t in (*varying, node.output)
    ):
        return None
    sources = {earlier[tensor].input(0) if tensor in earlier else tensor for tensor in varying}
    if len(sources) != 1:
        return None
    (source,) = sources

    def values(tensor: Tensor) -> Array:
        if tensor in earlier:
            return np.asarray(earlier[tensor].extras["table"])
        return np.arange(256).astype(source.dtype.numpy) if tensor is source else tensor.value.reshape(1)

    table = numpy_kernel(node)(*map(values, node.present_inputs))
    return node.clone(inputs=(source,), extras=node.extras | {"table": table})
