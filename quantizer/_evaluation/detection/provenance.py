"""Which layer computed each number of an output, behind any reshaping, joining and slicing.

    conv (boxes) ------------+
    conv -> LOGISTIC (score) +-> CONCATENATION -> RESHAPE -> TRANSPOSE -> output

The operators on the way are run on the serial numbers of the layers' values.
"""

import math
from dataclasses import dataclass

import numpy as np

from quantizer._evaluation.matching import variables
from quantizer._graph import Node, Tensor
from quantizer._numerics import Array
from quantizer._ops import Trait, has_trait
from quantizer._ops.conversions import CONVERSIONS
from quantizer._runtime.constants import is_static, static_value
from quantizer._runtime.reference import blamed_on, numpy_kernel

_JOINS = ("CONCATENATION", "PACK")
_KEEP_PLACES = (*CONVERSIONS, "LOGISTIC", "SOFTMAX")


@dataclass(frozen=True)
class Provenance:
    """Each array has an entry for each number of the output."""

    sources: list[Tensor]
    source: Array  # An index into those.
    index: Array  # Within that tensor, flattened.
    is_score: Array  # Whether it went through a LOGISTIC or a SOFTMAX.

    def transposed(self) -> "Provenance":
        return Provenance(self.sources, self.source.T, self.index.T, self.is_score.T)


def provenance_of(output: Tensor, shape: tuple[int, int]) -> Provenance:
    """Of the first image of a batch, in the given shape."""
    sources: list[Tensor] = []
    starts, known = [1], dict[Tensor, Array]()

    def numbers(tensor: Tensor) -> Array:
        """Negative for a score."""
        if tensor not in known:
            node = tensor.producer
            moved = _moved(node, list(map(numbers, _data(node)))) if node and _is_followed(node) else {}
            if tensor in moved and moved[tensor].shape == tensor.shape:
                known.update(moved)
            else:
                sources.append(tensor)
                starts.append(starts[-1] + math.prod(tensor.shape))
                known[tensor] = np.arange(*starts[-2:], dtype=np.int32).reshape(tensor.shape)
        return known[tensor]

    signed = numbers(output).ravel()[: math.prod(shape)].reshape(shape)
    source = np.searchsorted(starts, abs(signed), side="right") - 1
    return Provenance(sources, source, abs(signed) - np.array(starts)[source], signed < 0)


def _data(node: Node) -> list[Tensor]:
    return node.present_inputs if node.op in _JOINS else variables(node)[:1]


def _is_followed(node: Node) -> bool:
    if node.op in _JOINS or not variables(node):
        return node.op in _JOINS
    if has_trait(node, Trait.RESHAPES):
        return math.prod(node.input(0).shape) == math.prod(node.output.shape)
    moves = node.op in _KEEP_PLACES or has_trait(node, Trait.PERMUTES | Trait.TAKES_PARTS)
    return moves and len(variables(node)) == 1


def _moved(node: Node, data: list[Array]) -> dict[Tensor, Array]:
    if node.op in _KEEP_PLACES:
        return {node.output: data[0] if node.op in CONVERSIONS else -abs(data[0])}
    if has_trait(node, Trait.RESHAPES):
        return {node.output: data[0].reshape(node.output.shape)}
    if node.op in _JOINS:
        join = np.concatenate if node.op == "CONCATENATION" else np.stack
        with blamed_on(node):
            return {node.output: join(data, node.options.get("axis", 0))}
    operands = (static_value(t) if is_static(t) else data[0] for t in node.present_inputs)
    with blamed_on(node):
        result = numpy_kernel(node)(*operands)
    return dict(zip(node.outputs, result if isinstance(result, list) else [result], strict=True))
