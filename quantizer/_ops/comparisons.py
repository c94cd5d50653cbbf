"""Operators that give truth values."""

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType
from quantizer._numerics.fixed_point import Multiplier
from quantizer._ops.arithmetic import broadcast_shape
from quantizer._ops.definition import (
    Compute,
    Constraint,
    Operator,
    ShapeRule,
    UnsupportedError,
    Versions,
    same_shape,
)
from quantizer._ops.integer import byte_params, centred
from quantizer._ops.traits import Trait

FRACTION_BITS = 8
_PLAIN_TYPES = (DType.FLOAT32, DType.INT32, DType.INT64, DType.BOOL)


def _compare(node: Node) -> Compute:
    relation: Compute = getattr(np, node.op.lower())
    left, right = node.input(0), node.input(1)
    if left.dtype is right.dtype and left.dtype in _PLAIN_TYPES:
        return relation
    params = byte_params(left, right)

    def compute(*operands: Array) -> Array | list[Array]:
        return relation(
            *(
                Multiplier.of(each.scale).apply(centred(codes, each) << FRACTION_BITS)
                for codes, each in zip(operands, params, strict=True)
            )
        )

    return compute


def _logical(name: str, function: Compute, shape: ShapeRule) -> Operator:
    def kernel(node: Node) -> Compute:
        if any(tensor.dtype is not DType.BOOL for tensor in (*node.present_inputs, node.output)):
            raise UnsupportedError("its operands are not all bool")
        return function

    return Operator(name, kernel=kernel, shape=shape)


OPERATORS = [
    *(
        Operator(name, Constraint.FREE, Versions(2), _compare, broadcast_shape, (0, 1), traits=Trait.COMPARES)
        for name in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
    ),
    _logical("LOGICAL_AND", np.logical_and, broadcast_shape),
    _logical("LOGICAL_OR", np.logical_or, broadcast_shape),
    _logical("LOGICAL_NOT", np.logical_not, same_shape),
]
