"""Elementwise operators in terms of simpler ones."""

import math

from quantizer._graph import Node, Tensor
from quantizer._ops.integer import Activation
from quantizer._passes.editing import is_plain_float
from quantizer._passes.legalization import has_inverse, is_square
from quantizer._passes.targeting.builder import Rewrite, RewriteBuilder, require

_GELU_REACH = 4.0  # Beyond it, GELU is its input or 0 to within 1e-4.


def _square(builder: RewriteBuilder, node: Node) -> None:
    """SQUARE(x),  POW(x, 2)    =>    MUL(x, x)"""
    require(is_square(node))
    builder.end("MUL", node.input(0), node.input(0))


def _squared_difference(builder: RewriteBuilder, node: Node) -> None:
    """SQUARED_DIFFERENCE(a, b)    =>    d = SUB(a, b);  MUL(d, d)"""
    difference = builder.add("SUB", *node.inputs, like=node.output)
    builder.end("MUL", difference, difference)


def _negation(builder: RewriteBuilder, node: Node) -> None:
    """NEG(x)    =>    MUL(x, -1)"""
    builder.end("MUL", node.input(0), builder.floats([-1]))


def _subtraction(builder: RewriteBuilder, node: Node) -> None:
    """SUB(x, c)    =>    ADD(x, -c)"""
    require(is_plain_float(node.input(1)))
    builder.end("ADD", node.input(0), builder.floats(-node.input(1).value), **node.options)


def _division(builder: RewriteBuilder, node: Node) -> None:
    """DIV(x, c)    =>    MUL(x, 1 / c)"""
    require(has_inverse(node.input(1)))
    builder.end("MUL", node.input(0), builder.floats(1 / node.input(1).value), **node.options)


def _clamp(builder: RewriteBuilder, node: Node) -> None:
    """RELU_0_TO_1(x),  RELU_N1_TO_1(x)    =>    MINIMUM(MAXIMUM(x, low), 1)"""
    low = builder.floats([0 if node.op == "RELU_0_TO_1" else -1])
    builder.end("MINIMUM", builder.add("MAXIMUM", node.input(0), low, like=node.output), builder.floats([1]))


def _leaky_relu(builder: RewriteBuilder, node: Node) -> None:
    """LEAKY_RELU(x)    =>    PRELU(x, [alpha, ...])"""
    builder.end("PRELU", node.input(0), builder.floats([node.options.get("alpha", 0.0)]))


def _hard_swish(builder: RewriteBuilder, node: Node) -> None:
    """HARD_SWISH(x)    =>    MUL(x, MUL(ADD(x, 3, relu6), 1 / 6))"""
    x = node.input(0)
    gate = builder.add("ADD", x, builder.floats([3]), like=x, fused_activation_function=Activation.RELU6)
    builder.end("MUL", x, builder.add("MUL", gate, builder.floats([1 / 6]), like=x))


def _gelu(builder: RewriteBuilder, node: Node) -> None:
    """Its tanh form, which is within 0.0005 of the exact one. The clamp keeps the cube's range small.

    GELU(x)    =>    c = clamp(x);  MUL(x, LOGISTIC(c * (a + b * c * c)))
    """
    x, linear = node.input(0), 2 * math.sqrt(2 / math.pi)

    def step(op: str, left: Tensor, right: Tensor | float) -> Tensor:
        return builder.add(op, left, right if isinstance(right, Tensor) else builder.floats([right]), like=x)

    clamped = step("MINIMUM", step("MAXIMUM", x, -_GELU_REACH), _GELU_REACH)
    slope = step("ADD", step("MUL", step("MUL", clamped, clamped), 0.044715 * linear), linear)
    builder.end("MUL", x, builder.add("LOGISTIC", step("MUL", clamped, slope), like=x))


def _other_select(builder: RewriteBuilder, node: Node) -> None:
    """SELECT    <=>    SELECT_V2, where nothing is broadcast"""
    require(len({builder.dimensions(tensor) for tensor in node.present_inputs}) == 1)
    builder.end("SELECT_V2" if node.op == "SELECT" else "SELECT", *node.inputs)


REWRITES: dict[str, list[Rewrite]] = {
    "DIV": [_division],
    "GELU": [_gelu],
    "HARD_SWISH": [_hard_swish],
    "LEAKY_RELU": [_leaky_relu],
    "NEG": [_negation],
    "POW": [_square],
    "RELU_0_TO_1": [_clamp],
    "RELU_N1_TO_1": [_clamp],
    "SELECT": [_other_select],
    "SELECT_V2": [_other_select],
    "SQUARE": [_square],
    "SQUARED_DIFFERENCE": [_squared_difference],
    "SUB": [_subtraction],
}
