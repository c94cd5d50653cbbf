"""Trades time for memory where one sample's activations are large: the cheap ones are not kept."""

from collections.abc import Container, Sequence

from quantizer._graph import Node, Tensor
from quantizer._interpreter.floats import (
    MOST_TRACED_BYTES,
    Values,
    bytes_of,
    is_activation,
    step_of,
    variables,
)
from quantizer._numerics import Array
from quantizer._ops import Trait, has_trait


def worth_recomputing(tensors: Sequence[Tensor]) -> set[Tensor]:
    """None of them, if all fit in memory."""
    if sum(map(bytes_of, tensors)) <= MOST_TRACED_BYTES:
        return set()
    return {t for t in tensors if t.producer and _is_cheap(t.producer) and is_activation(t)}


def _is_cheap(node: Node) -> bool:
    is_scaling = node.op == "DEPTHWISE_CONV_2D" and node.input(1).shape[:3] == (1, 1, 1)
    is_cheap = is_scaling or has_trait(node, Trait.ELEMENTWISE | Trait.MOVES_DATA)
    return is_cheap and len(node.outputs) == 1 and all(map(is_activation, variables(node)))


class Recomputing(dict[Tensor, Array]):
    """One sample's values. Those that were `left_out` are computed from the others when they are read."""

    def __init__(self, values: Values, left_out: Container[Tensor]) -> None:
        super().__init__(values)
        self._left_out = left_out

    def __contains__(self, tensor: object) -> bool:
        return super().__contains__(tensor) or tensor in self._left_out

    def __missing__(self, tensor: Tensor) -> Array:
        if tensor not in self._left_out:
            raise KeyError(tensor)
        pending = [tensor]  # A residual stream may be too long for recursion.
        while pending:
            node = pending[-1].producer
            assert node
            if missing := [t for t in variables(node) if t in self._left_out and self.get(t) is None]:
                pending.append(missing[0])
            else:
                (self[pending.pop()],) = step_of(node)([self[source] for source in variables(node)])
        return self[tensor]
