"""An operator as the quantized model has it. From codes to codes, it is several times as fast as in float."""

import numpy as np

from quantizer._graph import Node, Tensor, Use
from quantizer._interpreter.floats import is_activation
from quantizer._numerics import DType, QParams
from quantizer._ops import Trait, definition_of
from quantizer._passes.editing import is_plain_float
from quantizer._planning import Plan

_LARGEST_BIAS = 2**30  # The sum of products needs room too.


def in_int8(node: Node, plan: Plan) -> Node | None:
    """None unless it is a layer or an elementwise operator that is all int8, with a kernel that is sound."""
    definition, roles = definition_of(node), definition_of(node).weights
    is_plain = roles.position == 1 if roles else definition.has(Trait.ELEMENTWISE) and definition.pole is None
    if not is_plain or plan.types.get(node) is not DType.INT8 or definition.fault(node, DType.INT8):
        return None
    tensors = [node.input(at) for at in range(2 if roles else len(node.inputs))]
    choices = [*(plan.reads.get(Use(node, at)) for at in range(len(tensors))), plan.stored.get(node.output)]
    params = [choice.params for choice in choices if choice and choice.params.dtype is DType.INT8]
    if len(params) < len(choices) or definition.refuses_negatives:
        return None
    if not all(is_activation(tensor) or is_plain_float(tensor) for tensor in tensors):
        return None
    operands = list(map(_encoded, tensors, params))
    if roles:
        if not (bias := _bias(node, *params[:2])):
            return None
        operands.append(bias)
    return node.clone(inputs=tuple(operands), outputs=(_encoded(node.output, params[-1]),), version=None)


def _encoded(tensor: Tensor, params: QParams) -> Tensor:
    if tensor.is_constant:
        return Tensor.constant(tensor.name, params.quantize_in_slabs(tensor.value), params.dtype, params)
    return tensor.clone(dtype=params.dtype, qparams=params)


def _bias(layer: Node, source: QParams, weights: QParams) -> Tensor | None:
    roles = definition_of(layer).weights
    assert roles
    bias = layer.optional_input(roles.bias_position)
    if bias and not is_plain_float(bias):
        return None
    values = bias.value.ravel() if bias else np.zeros(layer.input(1).shape[roles.channel_axis])
    scales = np.multiply(weights.scales, source.scale)
    if not (np.abs(values) < scales * _LARGEST_BIAS).all():  # Corrected, it may have outgrown the plan.
        return None
    params = QParams.of(DType.INT32, scales)
    return Tensor.constant("bias", params.quantize(values), DType.INT32, params)
