"""For each kind of operator, the gradient at an input from the gradient at its output."""

from collections.abc import Callable, Iterator
from functools import cache

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._interpreter.floats import Values, is_activation, step_of, variables
from quantizer._numerics import Array, Shape
from quantizer._ops import definition_of
from quantizer._ops.integer import fused_activation
from quantizer._ops.layout import RESHAPES
from quantizer._ops.pooling import pool_window
from quantizer._ops.reductions import reduced_axes
from quantizer._ops.window import Window
from quantizer._passes.families import ELEMENTWISE, MOVEMENT
from quantizer._runtime.constants import is_static, static_value

_CHOOSERS = ("MAXIMUM", "MINIMUM", "MAX_POOL_2D", "REDUCE_MAX", "REDUCE_MIN", "TOPK_V2", "ONE_HOT")
_LARGEST_INDEX = 2**24  # That a float32 holds exactly.


class _Call:
    """One operator in one sample."""

    def __init__(self, node: Node, values: Values, gradient: Array) -> None:
        self.node, self.values, self.gradient = node, values, gradient

    def operand(self, position: int) -> Array:
        tensor = self.node.input(position)
        return static_value(tensor) if is_static(tensor) else self.values[tensor]

    @property
    def result(self) -> Array:
        return self.values[self.node.output]


class Derivatives:
    def __init__(self) -> None:
        self._step_of = cache(step_of)
        self._generator = np.random.default_rng(0)

    def back(self, node: Node, values: Values, gradients: Values) -> Iterator[tuple[Tensor, Array]]:
        """`gradients` holds those of the node's outputs that matter."""
        for position, tensor in enumerate(node.inputs):
            if not (tensor and is_activation(tensor) and tensor in values and values[tensor].size):
                continue
            for output in filter(gradients.__contains__, node.outputs):
                call = _Call(node, values, gradients[output])
                yield tensor, _summed_to(self._through(call, position, output), values[tensor].shape)

    def _through(self, call: _Call, position: int, output: Tensor) -> Array:
        node = call.node
        if node.op in _RULES and position in definition_of(node).data_positions(node):
            return _RULES[node.op](call, position)
        if node.op in ELEMENTWISE or node.op == "PRELU":
            return self._by_differences(call, position)
        small = call.operand(position).size < _LARGEST_INDEX
        if node.op in MOVEMENT and node.op not in _CHOOSERS and small:
            return self._by_numbering(call, position, output)
        return self._by_guess(call, position, output)

    def _run(self, call: _Call, changed: Values) -> list[Array]:
        return list(self._step_of(call.node)([changed.get(t, call.values[t]) for t in variables(call.node)]))

    def _by_differences(self, call: _Call, position: int) -> Array:
        tensor, values = call.node.input(position), call.operand(position)
        magnitudes = np.abs(values)
        step = (magnitudes + (0.1 * magnitudes.mean() + 1e-12)) * np.float32(2**-8)
        slope = (self._run(call, {tensor: values + step})[0] - call.result) / step
        # A tensor in both positions was changed in both.
        return np.asarray(call.gradient * slope / call.node.inputs.count(tensor))

    def _by_numbering(self, call: _Call, position: int, output: Tensor) -> Array:
        """An operator that only moves values shows where each came from when it is given their numbers."""
        tensor, values = call.node.input(position), call.operand(position)
        blanks = {t: np.zeros_like(call.values[t]) for t in variables(call.node) if is_activation(t)}
        numbers = np.arange(1, values.size + 1, dtype=np.float32).reshape(values.shape)
        at = call.node.outputs.index(output)
        moved = self._run(call, blanks | {tensor: numbers})[at]
        sources = np.where(moved == self._run(call, blanks)[at], 0, moved).astype(np.intp)
        sums = np.bincount(sources.ravel(), call.gradient.ravel(), values.size + 1)[1:]
        return sums.astype(np.float32).reshape(values.shape) / call.node.inputs.count(tensor)

    def _by_guess(self, call: _Call, position: int, output: Tensor) -> Array:
        """Takes the operator to pass on the relative size of an error, in a direction that is unknown."""
        values = call.operand(position)
        energy = np.square(call.gradient).sum() * np.square(call.values[output]).mean()
        size = np.sqrt(energy / (np.square(values).sum() + 1e-30))
        return np.asarray(size * self._generator.standard_normal(values.shape, np.float32))


def before_activation(node: Node, result: Array, gradient: Array) -> Array:
    activation = fused_activation(node)
    if not activation:
        return gradient
    return np.asarray(gradient * ((result > activation.bounds.low) & (result < activation.bounds.high)))


def _summed_to(gradient: Array, shape: Shape) -> Array:
    """Undoes broadcasting."""
    padded = (1,) * (gradient.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(padded) if size != gradient.shape[axis])
    return np.asarray(gradient.sum(axes) if axes else gradient).reshape(shape)


def _unclamped(call: _Call) -> Array:
    return before_activation(call.node, call.result, call.gradient)


def _scattered(window: Window, shape: Shape, of_tap: Callable[[int, int], Array]) -> Array:
    """Adds up what each tap of a sliding window hands back."""
    rows, columns = window.rows, window.columns
    padded = np.zeros((shape[0], rows.padded_size, columns.padded_size, shape[3]), np.float32)
    for row, column in np.ndindex(rows.taps, columns.taps):
        padded[:, rows.tap(row), columns.tap(column)] += of_tap(row, column)
    return padded[:, rows.before : rows.before + shape[1], columns.before : columns.before + shape[2]]


def _convolution(call: _Call, position: int) -> Array:
    gradient, shape, weights = _unclamped(call), call.operand(0).shape, call.operand(1)
    groups = shape[3] // weights.shape[3]
    by_group = gradient.reshape(-1, groups, len(weights) // groups).transpose(1, 0, 2)

    def of_tap(row: int, column: int) -> Array:
        products = by_group @ weights[:, row, column].reshape(groups, -1, weights.shape[3])
        return np.asarray(products.transpose(1, 0, 2).reshape(*gradient.shape[:3], -1))

    if weights.shape[1:3] == (1, 1) and gradient.shape[1:3] == shape[1:3]:
        return of_tap(0, 0)
    return _scattered(Window.of(call.node, shape, weights.shape[1:3]), shape, of_tap)


def _depthwise(call: _Call, position: int) -> Array:
    gradient, shape, weights = _unclamped(call), call.operand(0).shape, call.operand(1)
    window = Window.of(call.node, shape, weights.shape[1:3])
    widened = _scattered(window, (*shape[:3], weights.shape[3]), lambda y, x: gradient * weights[0, y, x])
    return widened if widened.shape == shape else np.asarray(widened.reshape(*shape, -1).sum(-1))


def _dense(call: _Call, position: int) -> Array:
    weights = call.operand(1)
    return np.reshape(_unclamped(call).reshape(-1, len(weights)) @ weights, call.operand(0).shape)


def _matmul(call: _Call, position: int) -> Array:
    swapped = [bool(call.node.options.get(name)) for name in ("adj_x", "adj_y")]
    other = call.operand(1 - position)
    other = other if swapped[1 - position] else other.swapaxes(-1, -2)
    gradient = other @ call.gradient if position else call.gradient @ other
    return np.asarray(gradient.swapaxes(-1, -2) if swapped[position] else gradient)


def _average_pool(call: _Call, position: int) -> Array:
    window, shape = pool_window(call.node, call.operand(0).shape), call.operand(0).shape
    share = _unclamped(call) / (window.rows.taps * window.columns.taps)
    if share.shape[1:3] == (1, 1):
        return np.broadcast_to(share, shape)
    return _scattered(window, shape, lambda row, column: share)


def _max_pool(call: _Call, position: int) -> Array:
    window, values = pool_window(call.node, call.operand(0).shape), call.operand(0)
    wins = [view == call.result for view in window.views(values, fill=0)]
    share = _unclamped(call) / np.maximum(np.sum(wins, 0, np.float32), 1)
    return _scattered(window, values.shape, lambda y, x: share * wins[y * window.columns.taps + x])


def _reduction(call: _Call, position: int) -> Array:
    values = call.operand(0)
    axes = reduced_axes(call.operand(1), values.ndim)
    shape = [1 if axis in axes else size for axis, size in enumerate(values.shape)]
    gradient = call.gradient.reshape(shape)
    if call.node.op in ("REDUCE_MAX", "REDUCE_MIN"):
        return np.asarray(gradient * (values == call.result.reshape(shape)))
    share = gradient.size / values.size if call.node.op == "MEAN" else 1
    return np.broadcast_to(gradient * np.float32(share), values.shape)


def _softmax(call: _Call, position: int) -> Array:
    weighted = call.gradient * call.result * np.float32(call.node.options.get("beta", 1))
    return np.asarray(weighted - call.result * weighted.sum(-1, keepdims=True))


def _resize(call: _Call, position: int) -> Array:
    """As if each result came from the nearest source alone."""
    gradient = call.gradient
    for axis in (1, 2):
        size, count = call.operand(0).shape[axis], gradient.shape[axis]
        sources = np.arange(count) * size // count == np.arange(size)[:, None]
        gradient = np.moveaxis(np.tensordot(sources.astype(np.float32), gradient, (1, axis)), 0, axis)
    return gradient


def _difference(call: _Call, position: int) -> Array:
    return np.asarray(2 * call.gradient * (call.operand(position) - call.operand(1 - position)))


_RULES: dict[str, Callable[[_Call, int], Array]] = {
    "CONV_2D": _convolution,
    "DEPTHWISE_CONV_2D": _depthwise,
    "FULLY_CONNECTED": _dense,
    "BATCH_MATMUL": _matmul,
    "AVERAGE_POOL_2D": _average_pool,
    "MAX_POOL_2D": _max_pool,
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), _reduction),
    "SOFTMAX": _softmax,
    "RESIZE_BILINEAR": _resize,
    "ADD": lambda call, position: _unclamped(call),
    "SUB": lambda call, position: -_unclamped(call) if position else _unclamped(call),
    "MUL": lambda call, position: _unclamped(call) * call.operand(1 - position),
    "SQUARED_DIFFERENCE": _difference,
    **dict.fromkeys(RESHAPES, lambda call, position: call.gradient.reshape(call.operand(0).shape)),
}
