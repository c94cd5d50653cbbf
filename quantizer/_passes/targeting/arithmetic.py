"""Elementwise operators in terms of simpler ones."""

import math

from quantizer._graph import Node, Tensor
from quantizer._ops.integer import Activation
from quantizer._passes.editing import is_plain_float
from quantizer._passes.legalization import has_inverse, is_square
from quantizer._passes.targeting.draft import Draft, Rewrite, require

_GELU_REACH = 4.0  # Beyond it, GELU is its input or 0 to within 1e-4.


def _square(draft: Draft, node: Node) -> None:
    """SQUARE(x),  POW(x, 2)    =>    MUL(x, x)"""
    require(is_square(node))
    draft.end("MUL", node.input(0), node.input(0))


def _squared_difference(draft: Draft, node: Node) -> None:
    """SQUARED_DIFFERENCE(a, b)    =>    d = SUB(a, b);  MUL(d, d)"""
    difference = draft.add("SUB", *node.inputs, like=node.output)
    draft.end("MUL", difference, difference)


def _negation(draft: Draft, node: Node) -> None:
    """NEG(x)    =>    MUL(x, -1)"""
    draft.end("MUL", node.input(0), draft.floats([-1]))


def _subtraction(draft: Draft, node: Node) -> None:
    """SUB(x, c)    =>    ADD(x, -c)"""
    require(is_plain_float(node.input(1)))
    draft.end("ADD", node.input(0), draft.floats(-node.input(1).value), **node.options)


def _division(draft: Draft, node: Node) -> None:
    """DIV(x, c)    =>    MUL(x, 1 / c)"""
    require(has_inverse(node.input(1)))
    draft.end("MUL", node.input(0), draft.floats(1 / node.input(1).value), **node.options)


def _clamp(draft: Draft, node: Node) -> None:
    """RELU_0_TO_1(x),  RELU_N1_TO_1(x)    =>    MINIMUM(MAXIMUM(x, low), 1)"""
    low = draft.floats([0 if node.op == "RELU_0_TO_1" else -1])
    draft.end("MINIMUM", draft.add("MAXIMUM", node.input(0), low, like=node.output), draft.floats([1]))


def _leaky_relu(draft: Draft, node: Node) -> None:
    """LEAKY_RELU(x)    =>    PRELU(x, [alpha, ...])"""
    draft.end("PRELU", node.input(0), draft.floats([node.options.get("alpha", 0.0)]))


def _hard_swish(draft: Draft, node: Node) -> None:
    """HARD_SWISH(x)    =>    MUL(x, MUL(ADD(x, 3, relu6), 1 / 6))"""
    x = node.input(0)
    gate = draft.add("ADD", x, draft.floats([3]), like=x, fused_activation_function=Activation.RELU6)
    draft.end("MUL", x, draft.add("MUL", gate, draft.floats([1 / 6]), like=x))


def _gelu(draft: Draft, node: Node) -> None:
    """Its tanh form, which is within 0.0005 of the exact one. The clamp keeps the cube's range small.

    GELU(x)    =>    c = clamp(x);  MUL(x, LOGISTIC(c * (a + b * c * c)))
    """
    x, linear = node.input(0), 2 * math.sqrt(2 / math.pi)

    def step(op: str, left: Tensor, right: Tensor | float) -> Tensor:
        return draft.add(op, left, right if isinstance(right, Tensor) else draft.floats([right]), like=x)

    clamped = step("MINIMUM", step("MAXIMUM", x, -_GELU_REACH), _GELU_REACH)
    slope = step("ADD", step("MUL", step("MUL", clamped, clamped), 0.044715 * linear), linear)
    draft.end("MUL", x, draft.add("LOGISTIC", step("MUL", clamped, slope), like=x))


def _other_select(draft: Draft, node: Node) -> None:
    """SELECT    <=>    SELECT_V2, where nothing is broadcast"""
    require(len({draft.dimensions(tensor) for tensor in node.present_inputs}) == 1)
    draft.end("SELECT_V2" if node.op == "SELECT" else "SELECT", *node.inputs)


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
