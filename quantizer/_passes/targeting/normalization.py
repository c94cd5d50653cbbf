"""Layer and RMS normalization in forms that suit integer kernels."""

import math

import numpy as np

from quantizer._graph import Graph, Tensor
from quantizer._numerics import DType, Shape
from quantizer._passes.editing import replace_node
from quantizer._passes.targeting.builder import RewriteBuilder
from quantizer._passes.targeting.moments import Algebra, normalizations
from quantizer._targets import Target, obstacle_to

# The kernel's results have a step of 1/128, and are about 1 / sqrt(n) in size. Here that leaves 29 dB.
_LONGEST_ROW = 256


def centre_first(graph: Graph) -> bool:
    """Large terms that cancel would each need a wide range. This form also has the fewest operators.

    x * r - mean * r    =>    d = SUB(x, MEAN(x));  MUL(d, RSQRT(ADD(MEAN(MUL(d, d)), e)))
    """
    changed = False
    for algebra, ends in normalizations(graph):
        if all(map(algebra.is_plain_product, ends)):
            continue
        builders = [RewriteBuilder(end, lambda tensor: tensor.dimensions) for end in ends]
        unit = _standardized(builders[0], algebra)
        for builder in builders:
            unit = _scale_and_shift(builder, unit, algebra, 1)
            replace_node(graph, builder.node, *builder.nodes)
        changed = True
    return changed


def _standardized(builder: RewriteBuilder, algebra: Algebra) -> Tensor:
    def mean(values: Tensor) -> Tensor:
        return builder.add("MEAN", values, builder.integers(algebra.axes), like=algebra.kept, keep_dims=True)

    x = algebra.source
    deviation = builder.add("SUB", x, mean(x), like=x) if algebra.is_centred else x
    variance = mean(builder.add("MUL", deviation, deviation, like=x))
    variance = builder.add("ADD", variance, builder.floats([algebra.epsilon]), like=variance)
    return builder.add("MUL", deviation, builder.add("RSQRT", variance, like=variance), like=x)


def normalize_by_l2(graph: Graph, target: Target, dtype: DType) -> bool:
    """In 8 bits. L2_NORMALIZATION keeps the squares and the root in its 32 bits.

    (x - mean) / sqrt(variance + e) * gamma + beta    =>
    SUB(x, MEAN(x)) -> PADV2(sqrt(n * e)) -> L2_NORMALIZATION -> SLICE -> MUL(gamma * sqrt(n)) -> ADD(beta)

    The padded value adds n * e to the sum of the n squares, so this is exact in real numbers.
    """
    changed = False
    for algebra, ends in normalizations(graph):
        if -1 in algebra.source.dimensions or algebra.count > _LONGEST_ROW:
            continue
        builders = [RewriteBuilder(end, lambda tensor: tensor.shape) for end in ends]
        unit = _unit_rows(builders[0], algebra)
        for builder in builders:
            unit = _scale_and_shift(builder, unit, algebra, math.sqrt(algebra.count))
        # A TRANSPOSE mostly cancels one of the exporter's, and otherwise has rewrites of its own.
        steps = (node for builder in builders for node in builder.nodes if node.op != "TRANSPOSE")
        if not any(obstacle_to(target, node, dtype) for node in steps):
            for builder in builders:
                replace_node(graph, builder.node, *builder.nodes)
            changed = True
    return changed


def _unit_rows(builder: RewriteBuilder, algebra: Algebra) -> Tensor:
    """The normalized x, divided by sqrt(n). The kernel works along the last axis, so the axes go there."""
    x, count = algebra.source, algebra.count
    order = [*(axis for axis in range(len(x.shape)) if axis not in algebra.axes), *algebra.axes]
    shape = math.prod(x.shape) // count, count
    turned = _transposed(builder, x, order)
    rows = builder.reshaped(turned, shape) if algebra.axes != (len(x.shape) - 1,) or len(order) > 4 else x
    *outer, _ = rows.shape
    if algebra.is_centred:
        mean = builder.add("MEAN", rows, builder.integers([len(outer)]), like=(*outer, 1), keep_dims=True)
        rows = builder.add("SUB", rows, mean, like=rows)
    margins, extra = [*[(0, 0)] * len(outer), (0, 1)], builder.floats(math.sqrt(count * algebra.epsilon))
    padded = builder.add("PADV2", rows, builder.integers(margins), extra, like=(*outer, count + 1))
    scaled = builder.add("L2_NORMALIZATION", padded, like=padded)
    unit = builder.add(
        "SLICE", scaled, builder.integers([0] * len(rows.shape)), builder.integers(rows.shape), like=rows
    )
    return _transposed(builder, builder.reshaped(unit, turned.shape), np.argsort(order).tolist())


def _transposed(builder: RewriteBuilder, source: Tensor, order: list[int]) -> Tensor:
    shape: Shape = tuple(source.shape[axis] for axis in order)
    return (
        source
        if order == sorted(order)
        else builder.add("TRANSPOSE", source, builder.integers(order), like=shape)
    )


def _scale_and_shift(builder: RewriteBuilder, unit: Tensor, algebra: Algebra, gain: float) -> Tensor:
    """Gives the tensor that holds `unit` from here on, which is the result if there is nothing to do."""
    factors = algebra.scale_and_shift(builder.node.output)
    assert factors
    scale, shift = factors[0] * gain, factors[1]
    is_scaled = (scale != 1).any()
    if shift.any():
        scaled = builder.add("MUL", unit, builder.floats(scale), like=unit) if is_scaled else unit
        builder.end("ADD", scaled, builder.floats(shift))
    elif is_scaled or not builder.nodes:
        builder.end("MUL", unit, builder.floats(scale))
    else:
        builder.nodes[-1].outputs = builder.node.outputs
        return builder.node.output
    return unit
