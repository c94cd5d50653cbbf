"""Layer and RMS normalization in 8 bits. L2_NORMALIZATION keeps the squares and the root in its 32 bits.

    (x - mean) / sqrt(variance + e) * gamma + beta    =>
    SUB(x, MEAN(x)) -> PADV2(sqrt(n * e)) -> L2_NORMALIZATION -> SLICE -> MUL(gamma * sqrt(n)) -> ADD(beta)

The padded value adds n * e to the sum of the n squares, so this is exact in real numbers.

Exporters spell a normalization in many ways. So each tensor behind x is written as a polynomial in the mean,
the deviation from it, the variance and the inverse root, and is replaced if it comes to the above.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import numpy as np

from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import Array, DType, Shape
from quantizer._ops.integer import Activation
from quantizer._passes.editing import is_plain_float, replace_node
from quantizer._passes.legalization import is_square
from quantizer._passes.shapes import KnownShapes
from quantizer._passes.targeting.builder import NotApplicableError, RewriteBuilder, require
from quantizer._targets import Target, obstacle_to
from quantizer._targets import operands as of

# The kernel's results have a step of 1/128, and are about 1 / sqrt(n) in size. Here that leaves 29 dB.
_LONGEST_ROW = 256


class Powers(NamedTuple):
    deviation: int = 0
    mean: int = 0
    variance: int = 0
    inverse_root: int = 0


Polynomial = dict[Powers, Array]  # With the coefficient of each term, which broadcasts against x.

_ONE, _UNIT = Powers(), np.ones(())
_X = {Powers(deviation=1): _UNIT, Powers(mean=1): _UNIT}
_VARIANCE = {Powers(variance=1): _UNIT}
_MEAN_SQUARE = _VARIANCE | {Powers(mean=2): _UNIT}


def normalize_by_l2(graph: Graph, target: Target, dtype: DType) -> bool:
    changed, shapes = False, KnownShapes(graph)
    for source, axes in dict.fromkeys(_averaged(graph)):
        shape = shapes.static(source)
        if shape is None or not 1 < math.prod(shape[axis] for axis in axes) <= _LONGEST_ROW:
            continue
        algebra = _Algebra(source, axes)
        for node in graph.nodes:
            with suppress(NotApplicableError):
                algebra.follow(node)
        if not (ends := algebra.ends(graph)):
            continue
        builders = [RewriteBuilder(end, lambda tensor: tensor.shape) for end in ends]
        unit = _unit_rows(builders[0], algebra)
        for builder in builders:
            _scale_and_shift(builder, unit, algebra)
        # A TRANSPOSE mostly cancels one of the exporter's, and otherwise has rewrites of its own.
        steps = (node for builder in builders for node in builder.nodes if node.op != "TRANSPOSE")
        if not any(obstacle_to(target, node, dtype) for node in steps):
            for builder in builders:
                replace_node(graph, builder.node, *builder.nodes)
            changed = True
    return changed


def _averaged(graph: Graph) -> Iterator[tuple[Tensor, tuple[int, ...]]]:
    """Each tensor of which a MEAN is taken, or of whose square, with the axes."""
    for node in graph.nodes:
        if node.op == "MEAN" and node.output.dtype is DType.FLOAT32 and node in graph:
            before = node.input(0).producer
            yield (
                before.input(0) if before and is_square(before) else node.input(0),
                tuple(of.reduced_axes(node)),
            )


class _Algebra:
    """What each tensor is, in terms of one tensor's statistics along some axes."""

    def __init__(self, source: Tensor, axes: tuple[int, ...]) -> None:
        self.source, self.axes = source, axes
        self.count = math.prod(source.shape[axis] for axis in axes)
        self.forms: dict[Tensor, Polynomial] = {source: _X}
        self.is_centred, self.epsilon = True, math.nan  # Of the one root.
        self._roots: set[Tensor] = set()  # They are no polynomials, but can divide.

    def follow(self, node: Node) -> None:
        require(
            len(node.outputs) == 1 and any(t in self.forms or t in self._roots for t in node.present_inputs)
        )
        require(len(node.output.shape) <= len(self.source.shape))
        if node.op == "SQRT":
            self._note_root(self._form(node.input(0)))
            self._roots.add(node.output)
            return
        form = self._result(node)
        # A variance is never negative, so a RELU on it is only a safeguard.
        activation = node.options.get("fused_activation_function")
        if not activation or (activation == Activation.RELU and _equal(form, _VARIANCE)):
            self.forms[node.output] = form

    def ends(self, graph: Graph) -> list[Node]:
        """The last operators whose results are still the normalized x, scaled and shifted."""
        normalized = dict.fromkeys(tensor for tensor in self.forms if self.scale_and_shift(tensor))
        return [
            tensor.producer
            for tensor in normalized
            if tensor.producer
            and (
                tensor in graph.outputs
                or any(normalized.keys().isdisjoint(n.outputs) for n in tensor.consumers)
            )
        ]

    def scale_and_shift(self, tensor: Tensor) -> tuple[Array, Array] | None:
        form = dict(self.forms[tensor])
        shift, scale = form.pop(_ONE, np.zeros(())), form.get(Powers(deviation=1, inverse_root=1))
        if scale is None or tensor.shape != self.source.shape:
            return None
        data = {Powers(deviation=1): _UNIT} if self.is_centred else _X
        return (scale, shift) if _equal(form, _product(data, {Powers(inverse_root=1): scale})) else None

    def _form(self, tensor: Tensor) -> Polynomial:
        if is_plain_float(tensor):
            return _sum({}, {_ONE: tensor.value.astype(np.float64)})
        require(tensor in self.forms)
        return self.forms[tensor]

    def _result(self, node: Node) -> Polynomial:
        first, inverse_root = self._form(node.input(0)), {Powers(inverse_root=1): _UNIT}
        if node.op == "MEAN":
            return self._mean(node, first)
        if node.op == "RSQRT":
            self._note_root(first)
            return inverse_root
        if node.op == "DIV":
            require(node.input(1) in self._roots)
            return _product(first, inverse_root)
        if node.op == "NEG":
            return _sum({}, first, -1)
        if is_square(node):
            return _product(first, first)
        require(node.op in ("ADD", "SUB", "MUL", "SQUARED_DIFFERENCE"))
        second = self._form(node.input(1))
        if node.op == "MUL":
            return _product(first, second)
        total = _sum(first, second, 1 if node.op == "ADD" else -1)
        return _product(total, total) if node.op == "SQUARED_DIFFERENCE" else total

    def _mean(self, node: Node, form: Polynomial) -> Polynomial:
        """The deviations have a mean of 0, and their squares one of the variance."""
        shape = self.source.shape
        kept = tuple(1 if axis in self.axes else size for axis, size in enumerate(shape))
        require(node.input(0).shape == shape and tuple(of.reduced_axes(node)) == self.axes)
        require((1,) * (len(shape) - len(node.output.shape)) + node.output.shape == kept)
        mean: Polynomial = {}
        for powers, factor in form.items():
            require(factor.size == 1 and powers.deviation <= 2)
            if powers.deviation != 1:
                averaged = powers._replace(deviation=0, variance=powers.variance + powers.deviation // 2)
                mean = _sum(mean, {averaged: factor})
        return mean

    def _note_root(self, form: Polynomial) -> None:
        epsilon, rest = (
            form.get(_ONE, np.zeros(())),
            {powers: form[powers] for powers in form.keys() - {_ONE}},
        )
        require(math.isnan(self.epsilon) and epsilon.size == 1 and epsilon.item() >= 0)
        require(_equal(rest, _VARIANCE) or _equal(rest, _MEAN_SQUARE))
        self.is_centred, self.epsilon = _equal(rest, _VARIANCE), epsilon.item()


def _sum(one: Polynomial, other: Polynomial, sign: int = 1) -> Polynomial:
    total = {powers: one.get(powers, 0) + sign * other.get(powers, 0) for powers in one | other}
    return {powers: np.asarray(factor) for powers, factor in total.items() if np.any(factor)}


def _product(one: Polynomial, other: Polynomial) -> Polynomial:
    total: Polynomial = {}
    for left, right in product(one, other):
        powers = Powers(*(a + b for a, b in zip(left, right, strict=True)))
        require(max(powers) <= 2)
        total = _sum(total, {powers: one[left] * other[right]})
    return total


def _equal(one: Polynomial, other: Polynomial) -> bool:
    return not _sum(one, other, -1)


def _unit_rows(builder: RewriteBuilder, algebra: _Algebra) -> Tensor:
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


def _scale_and_shift(builder: RewriteBuilder, unit: Tensor, algebra: _Algebra) -> None:
    factors = algebra.scale_and_shift(builder.node.output)
    assert factors
    scale, shift = builder.floats(factors[0] * math.sqrt(algebra.count)), factors[1]
    if shift.any():
        builder.end("ADD", builder.add("MUL", unit, scale, like=unit), builder.floats(shift))
    else:
        builder.end("MUL", unit, scale)
