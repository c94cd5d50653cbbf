"""A layer as the quantized model has it. From codes to codes, it runs several times as fast as in float."""

import numpy as np

from quantizer._graph import Node, Tensor, Use
from quantizer._interpreter.floats import variables
from quantizer._numerics import DType, QParams
from quantizer._ops import definition_of
from quantizer._passes.editing import is_plain_float
from quantizer._planning import Plan

_LARGEST_BIAS = 2**30  # The sum of products needs room too.


def in_int8(node: Node, plan: Plan) -> Node | None:
    """None unless it is a layer that reads and writes int8 codes, with no conversion around it."""
    roles = definition_of(node).weights
    if not roles or roles.position != 1 or variables(node) != [node.input(0)]:
        return None
    source, weights, bias = node.input(0), node.input(1), node.optional_input(roles.bias_position)
    reads = plan.reads.get(Use(node, 0)), plan.reads.get(Use(node, 1))
    choices = [*reads, plan.stored.get(source), plan.stored.get(node.output)]
    found = [choice.params for choice in choices if choice and choice.params.dtype is DType.INT8]
    if len(found) < len(choices) or not all(is_plain_float(tensor) for tensor in (weights, bias) if tensor):
        return None
    read, of_weights, stored, of_result = found
    of_bias = QParams.of(DType.INT32, np.multiply(of_weights.scales, read.scale))
    offsets = bias.value.ravel() if bias else np.zeros(weights.shape[roles.channel_axis])
    # A corrected bias may be larger than the one that the plan has made room for.
    if read != stored or not (np.abs(offsets) < np.multiply(of_bias.scales, _LARGEST_BIAS)).all():
        return None
    operands = (
        source.clone(dtype=DType.INT8, qparams=read),
        Tensor.constant("weights", of_weights.quantize(weights.value), DType.INT8, of_weights),
        Tensor.constant("bias", of_bias.quantize(offsets), DType.INT32, of_bias),
    )
    result = node.output.clone(dtype=DType.INT8, qparams=of_result)
    return node.clone(inputs=operands, outputs=(result,), version=None)
