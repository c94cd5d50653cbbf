"""The int8 SVDF. No runtime applies its fused activation: a RELU comes about through the zero point."""

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array
from quantizer._numerics.fixed_point import Multiplier
from quantizer._ops.definition import Compute
from quantizer._ops.integer import centred, to_codes
from quantizer._ops.recurrent import operands as at
from quantizer._ops.recurrent.floats import push_features, unit_sums


def svdf(node: Node) -> Compute:
    """For a node whose types and parameters have been checked."""
    source, state, target = (t.params for t in (node.input(0), node.input(at.SVDF_STATE), node.output))
    to_state, to_output = (
        Multiplier.of(before.scale * node.input(position).params.scale / after.scale)
        for before, position, after in ((source, at.FEATURE_WEIGHTS, state), (state, at.TIME_WEIGHTS, target))
    )

    def compute(x: Array, features: Array, times: Array, bias: Array | None, held: Array) -> Array:
        memory = push_features(held, to_codes(to_state.apply(centred(x, source) @ features.T), state))
        sums = unit_sums(node, centred(memory, state), times, bias).astype(np.int32)  # It wraps on a device.
        return to_codes(to_output.apply(sums), target)

    return compute
