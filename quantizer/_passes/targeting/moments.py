"""Recognizes layer and RMS normalizations, which exporters spell in many ways.

Each tensor behind x is written as a polynomial in the mean, the deviation from it, the variance and the
inverse root. A normalization is whatever comes to `deviation * inverse root * scale + shift`.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from itertools import product
from typing import NamedTuple

import numpy as np

from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import Array, DType
from quantizer._ops import Trait, has_trait
from quantizer._ops.integer import Activation
from quantizer._passes.editing import is_plain_float
from quantizer._passes.legalization import is_square
from quantizer._passes.shapes import KnownShapes
from quantizer._passes.targeting.builder import NotApplicableError, require
from quantizer._targets import operands as of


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


def normalizations(graph: Graph) -> Iterator[tuple["Algebra", list[Node]]]:
    """Each with its last operators. The caller may replace those before it asks for the next."""
    shapes = KnownShapes(graph)
    known = {node: node.input(0) for node in graph.nodes if node.op == "MEAN"}
    known = {node: x for node, x in known.items() if x.dtype is DType.FLOAT32 and shapes.dimensions(x)}
    for source, axes in dict.fromkeys(map(_averaged, known)):
        if axes and all(source.dimensions[axis] > 1 for axis in axes):
            algebra = Algebra(source, axes)
            for node in graph.nodes:
                with suppress(NotApplicableError):
                    algebra.follow(node)
            if ends := algebra.ends(graph):
                yield algebra, ends


def _averaged(mean: Node) -> tuple[Tensor, tuple[int, ...]]:
    """The tensor of which the MEAN is taken, or of whose square, with the axes."""
    before = mean.input(0).producer
    return before.input(0) if before and is_square(before) else mean.input(0), _long_axes(mean)


def _long_axes(mean: Node) -> tuple[int, ...]:
    """litert-torch also averages over a batch of one."""
    return tuple(axis for axis in of.reduced_axes(mean) if mean.input(0).dimensions[axis] != 1)


class Algebra:
    """What each tensor is, in terms of one tensor's statistics along some axes."""

    def __init__(self, source: Tensor, axes: tuple[int, ...]) -> None:
        self.source, self.axes = source, axes
        self.count = math.prod(source.shape[axis] for axis in axes)
        self.kept = tuple(1 if axis in axes else size for axis, size in enumerate(source.dimensions))
        self.forms: dict[Tensor, Polynomial] = {source: _X}
        self.is_centred, self.epsilon = True, math.nan  # Of the one root.
        self._roots: set[Tensor] = set()  # They are no polynomials, but can divide.
        self._flat: set[Tensor] = set()  # Statistics in a shape that does not broadcast against x.

    def follow(self, node: Node) -> None:
        require(
            len(node.outputs) == 1 and any(t in self.forms or t in self._roots for t in node.present_inputs)
        )
        self._follow_shape(node)
        if has_trait(node, Trait.RESHAPES) and node.input(0) in self._roots:
            self._roots.add(node.output)
            return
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

    def is_plain_product(self, end: Node) -> bool:
        """Whether it is written as `deviation * inverse root`, with the variance from the deviations."""
        data, root = {Powers(deviation=1): _UNIT} if self.is_centred else _X, {Powers(inverse_root=1): _UNIT}
        sources = [t for t in end.present_inputs if not t.is_constant]
        if len(sources) == 1 and sources[0].producer and self.scale_and_shift(sources[0]):
            return self.is_plain_product(sources[0].producer)
        forms = [self.forms.get(tensor, {}) for tensor in sources]
        has_raw_squares = self.is_centred and any(_equal(form, _MEAN_SQUARE) for form in self.forms.values())
        return not has_raw_squares and all(any(_equal(f, wanted) for f in forms) for wanted in (data, root))

    def scale_and_shift(self, tensor: Tensor) -> tuple[Array, Array] | None:
        form = dict(self.forms[tensor])
        shift, scale = form.pop(_ONE, np.zeros(())), form.get(Powers(deviation=1, inverse_root=1))
        if scale is None or tensor.shape != self.source.shape:
            return None
        data = {Powers(deviation=1): _UNIT} if self.is_centred else _X
        return (scale, shift) if _equal(form, _product(data, {Powers(inverse_root=1): scale})) else None

    def _follow_shape(self, node: Node) -> None:
        """Flat statistics only line up with others of their shape, and with scalars."""
        result = node.output.dimensions
        require(len(result) <= len(self.kept))
        if node.op == "MEAN" or has_trait(node, Trait.RESHAPES):
            if (1,) * (len(self.kept) - len(result)) + result != self.kept:
                self._flat.add(node.output)
        elif not self._flat.isdisjoint(node.inputs):
            operands = [t for t in node.present_inputs if not t.is_constant or math.prod(t.shape) > 1]
            require(all(t in self._flat and t.dimensions == result for t in operands))
            self._flat.add(node.output)

    def _form(self, tensor: Tensor) -> Polynomial:
        if is_plain_float(tensor):
            return _sum({}, {_ONE: tensor.value.astype(np.float64)})
        require(tensor in self.forms)
        return self.forms[tensor]

    def _result(self, node: Node) -> Polynomial:
        first, inverse_root = self._form(node.input(0)), {Powers(inverse_root=1): _UNIT}
        if node.op == "MEAN":
            return self._mean(node, first)
        if has_trait(node, Trait.RESHAPES):
            require(all(not powers.deviation and factor.size == 1 for powers, factor in first.items()))
            return first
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
        require(node.input(0).dimensions == self.source.dimensions and _long_axes(node) == self.axes)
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
