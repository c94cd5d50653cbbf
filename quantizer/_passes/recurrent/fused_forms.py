"""Fused recurrent operators in terms of other fused ones."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._ops.recurrent import operands as at
from quantizer._ops.recurrent.shapes import is_well_formed
from quantizer._passes.editing import is_plain_float
from quantizer._passes.targeting.builder import RewriteBuilder, require

_SHARED_OPTIONS = ("fused_activation_function", "cell_clip", "proj_clip", "time_major")


class _Layout(NamedTuple):
    """Positions among the operands of a bidirectional operator. Each pair is forward and backward."""

    op: str
    own: tuple[list[int], list[int]]
    second_input: int
    second_weights: tuple[range, range]  # For the second input, in the order of those for the first.


_LAYOUTS = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": _Layout(
        at.SEQUENCE_LSTM,
        ([*range(1, 18), 35, 36], [*range(18, 35), 37, 38]),
        39,
        (range(40, 44), range(44, 48)),
    ),
    "BIDIRECTIONAL_SEQUENCE_RNN": _Layout(
        at.SEQUENCE_RNN, ([1, 2, 3, 4], [5, 6, 7, 8]), 9, (range(10, 11), range(11, 12))
    ),
}


def _options(node: Node) -> dict[str, float]:
    return {key: node.options[key] for key in _SHARED_OPTIONS if key in node.options}


def split_directions(builder: RewriteBuilder, node: Node) -> None:
    """BIDIRECTIONAL(x)    =>    SEQUENCE(x),  REVERSE_V2(SEQUENCE(REVERSE_V2(x)))

    A second input that has weights is joined to the first. One without is what the backward half reads.
    """
    layout, merges = _LAYOUTS[node.op], bool(node.options.get("merge_outputs"))
    first, second = node.input(0), node.optional_input(layout.second_input)
    require(len(first.shape) == 3 and len(node.outputs) == 2 - merges)
    require(-1 not in first.dimensions[1:] and (first.dimensions[0] > 0 or at.time_axis(node) == 1))
    # LiteRT misplaces the states of all but the first row of such a batch, so nothing else equals it.
    require(not (merges and layout.op == at.SEQUENCE_LSTM and at.time_axis(node) and first.shape[0] > 1))
    sources = [first, second or first]
    if is_joined := second and any(map(node.optional_input, layout.second_weights[0])):
        require(second.shape[:2] == first.shape[:2] and len(second.shape) == 3)
        shape = (*first.shape[:2], first.shape[2] + second.shape[2])
        sources = [builder.add("CONCATENATION", first, second, like=shape, axis=2)] * 2
    elif second and layout.op == at.SEQUENCE_RNN:  # With the batch first, LiteRT ignores the second input.
        require(at.time_axis(node) == 0)

    results, time = [], builder.integers([at.time_axis(node)])
    for side, source in enumerate(sources):
        operands = list(map(node.optional_input, layout.own[side]))
        for position, extra in enumerate(layout.second_weights[side] if is_joined else ()):
            operands[position] = _side_by_side(builder, operands[position], node.optional_input(extra))
        state = operands[-2 if layout.op == at.SEQUENCE_LSTM else -1]
        require(state and state.shape)
        assert state
        if side:
            source = builder.add("REVERSE_V2", source, time, like=source.shape)
        shape = (*source.shape[:2], state.shape[-1])
        result = builder.add(layout.op, source, *operands, like=shape, **_options(node))
        require(is_well_formed(builder.nodes[-1]))
        results.append(builder.add("REVERSE_V2", result, time, like=shape) if side else result)
    if merges:
        builder.end("CONCATENATION", *results, axis=2)
    else:
        for result, output in zip(results, node.outputs, strict=True):
            next(each for each in builder.nodes if each.output is result).outputs = (output,)


def _side_by_side(builder: RewriteBuilder, left: Tensor | None, right: Tensor | None) -> Tensor | None:
    if left is None and right is None:
        return None
    require(left and right and is_plain_float(left) and is_plain_float(right))
    assert left and right
    require(len(left.shape) == len(right.shape) == 2 and left.shape[0] == right.shape[0])
    return builder.floats(np.hstack([left.value, right.value]))


def as_plain_lstm(builder: RewriteBuilder, node: Node, is_accepted: Callable[[Node], bool]) -> Node:
    """LSTM(x)    =>    RESHAPE(UNIDIRECTIONAL_SEQUENCE_LSTM(RESHAPE(x)))

    Diagonal weights are filled up with zeros. A coupled input gate gets the negated weights of the forget
    gate, since 1 - logistic(z) is logistic(-z). Gives the new LSTM.
    """
    require(node.op in at.LSTMS)
    operands = list(map(node.optional_input, range(at.LSTM_OPERANDS)))
    for gate in at.gates_of(node):
        if len((recurrent := node.input(gate.recurrent)).shape) == 1:
            operands[gate.recurrent] = builder.floats(np.diag(recurrent.value))
    if not operands[at.INPUT_GATE.weights] and not {"peepholes", "layer normalization"} & {
        *at.lstm_variants(node)
    }:
        for role in ("weights", "recurrent", "bias"):
            mirrored = operands[getattr(at.FORGET_GATE, role)]
            assert mirrored
            operands[getattr(at.INPUT_GATE, role)] = builder.floats(-mirrored.value)

    if node.op == at.SEQUENCE_LSTM:
        builder.end(node.op, *operands, **_options(node))
        fused = builder.nodes[-1]
    else:
        batch, size = node.input(at.OUTPUT_STATE).shape
        source = builder.reshaped(node.input(0), (batch, 1, node.input(0).shape[-1]))
        result = builder.add(at.SEQUENCE_LSTM, source, *operands[1:], like=(batch, 1, size), **_options(node))
        fused = builder.nodes[-1]
        builder.write(node.output, "RESHAPE", result, builder.integers((batch, size)))
    require(is_accepted(fused))
    return fused
