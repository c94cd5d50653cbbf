"""Checks a quantized model against the specification, since LiteRT runs many wrong files in silence.

It reads the graph alone, never the plan, so it judges files from any tool.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from quantizer._graph import Mark, Model, Node, Tensor
from quantizer._numerics import DType, QParams
from quantizer._ops import Constraint, Operator, Trait, Weights, definition_of, has_trait
from quantizer._ops.arithmetic import is_comparable
from quantizer._ops.control import Passage, call_passages, variable_passages
from quantizer._ops.conversions import CODE_TYPES, CONVERSIONS
from quantizer._ops.integer import fused_activation
from quantizer._ops.recurrent.rules import faults_of
from quantizer._ops.softmax import has_fine_result
from quantizer._planning.weights import BIAS_TYPES
from quantizer._targets import load_target

_TOLERANCE = 1e-5  # Relative, between scales that different tools derive in float32.


class Violation(NamedTuple):
    node: Node
    message: str

    def __str__(self) -> str:
        return f"{self.node}: {self.message}"


def verify(model: Model) -> list[Violation]:
    """A Circle file is held to ONE's rules: any operator can be quantized, and rescales where it must."""
    is_circle = model.format == "circle"
    violations = [
        Violation(node, message) for node in model.nodes() for message in _check_node(node, is_circle)
    ]
    passages = [
        *variable_passages(model),
        *(passage for node in model.nodes() for passage in call_passages(node)),
    ]
    return violations + [Violation(p.nodes[0], message) for p in passages for message in _check_passage(p)]


def _check_node(node: Node, is_circle: bool) -> Iterator[str]:
    invalid = [
        message
        for t in dict.fromkeys((*node.present_inputs, *node.outputs))
        for message in _check_tensor(t, is_circle)
    ]
    definition = definition_of(node)
    if invalid:
        yield from invalid
    elif node.op in CONVERSIONS:
        codes = [tensor for tensor in (node.input(0), node.output) if tensor.dtype.is_integer]
        yield from (f"{tensor.name!r} has no scale" for tensor in codes if not tensor.is_quantized)
    elif definition.constraint is Constraint.RECURRENT:
        yield from faults_of(node)
    elif definition.constraint:
        if not has_fine_result(node):
            yield from _check_operator(node, definition, is_circle)
        if not is_circle and Mark.OTHER_KERNEL not in node.marks:
            yield from _check_kernel(node, definition)
    elif not is_circle and definition.broken_kernel and node.output.is_quantized:
        yield definition.broken_kernel
    elif not is_circle and definition.has(Trait.IGNORES_SCALES) and node.output.is_quantized:
        params = {tensor.qparams for tensor in (*node.present_inputs, node.output)}
        if node.op != "NEG" or len(params) > 1 or any(node.output.params.zero_points):
            yield "its integer kernel ignores the scales"
    if node.op == "CONCATENATION" and node.options.get("fused_activation_function"):
        yield "it has a fused activation, which runtimes ignore or refuse"


def _check_tensor(tensor: Tensor, is_circle: bool) -> Iterator[str]:
    params = tensor.qparams
    if params is None or not tensor.dtype.is_integer:
        return
    # ONE keeps the magnitudes of some constants in their scales, and a magnitude can be zero.
    allows_zero = is_circle and tensor.is_constant and params.is_per_axis
    if not all(0 < scale < np.inf or (allows_zero and scale == 0) for scale in params.scales):
        yield f"{tensor.name!r} has a scale that is not finite and positive"
    lowest, highest = tensor.dtype.limits
    if not all(lowest <= zero_point <= highest for zero_point in params.zero_points):
        yield f"{tensor.name!r} has a zero point outside {tensor.dtype}"
    elif tensor.dtype.bits > 8 and any(params.zero_points) and not _is_fine_result(tensor):
        yield f"{tensor.name!r} is {tensor.dtype}, so its zero point must be 0"
    if (
        params.is_per_axis
        and not tensor.is_constant
        and not (tensor.producer and tensor.producer.input(0).is_constant)
    ):
        yield f"{tensor.name!r} is an activation, so it must be per-tensor"


def _is_fine_result(tensor: Tensor) -> bool:
    is_written = tensor.producer is not None and has_fine_result(tensor.producer)
    return is_written and all(reader.op == "QUANTIZE" for reader in tensor.consumers)


def _check_kernel(node: Node, definition: Operator) -> Iterator[str]:
    """Forms that the specification allows, and that some runtime gets wrong."""
    source = next((node.input(position) for position in definition.data_positions(node)), None)
    if source is None or not source.is_quantized:
        return
    if fault := definition.fault(node, source.dtype):
        yield fault
    bias = node.optional_input(definition.weights.bias_position) if definition.weights else None
    has_narrow_bias = source.dtype is DType.INT16 and bias is not None and bias.dtype is DType.INT32
    if has_narrow_bias and node.op in ("DEPTHWISE_CONV_2D", "TRANSPOSE_CONV"):
        yield "with int16 data, tflite-micro misreads its int32 bias"


def _check_operator(node: Node, definition: Operator, is_circle: bool) -> Iterator[str]:
    sources = [node.input(position) for position in definition.data_positions(node)]
    results = [t for t in node.outputs if t.dtype is DType.FLOAT32 or t.dtype in CODE_TYPES][
        : 1 if node.op == "TOPK_V2" else None
    ]
    operands = [*sources, *results]
    if not any(tensor.is_quantized for tensor in operands):
        yield from _check_hybrid(node)
        return
    only_constants = all(tensor.is_constant for tensor in operands if tensor.is_quantized)
    if only_constants and definition.has(Trait.TAKES_QUANTIZED_CONSTANT):
        yield from _check_hybrid(node)
        return
    if len({tensor.dtype for tensor in operands}) > 1:
        types = dict.fromkeys(str(tensor.dtype) for tensor in operands)
        yield f"its operands mix the types {', '.join(types)}"
        return
    if bare := [tensor for tensor in operands if tensor.qparams is None]:
        yield f"{bare[0].name!r} has no scale"
        return
    dtype = operands[0].dtype
    if not is_circle and definition.versions.of(dtype) is None:
        yield f"it has no {dtype} kernel"
    if not is_circle and fused_activation(node) is None:
        yield "integer kernels ignore its fused activation"

    if any(tensor.params.is_per_axis for tensor in operands):
        is_table = sources[0].is_constant and definition.constraint is Constraint.TIED
        if not (is_table or is_circle):
            yield "its data operands must be per-tensor"
    elif definition.constraint is Constraint.TIED:
        rescales = is_circle or (node.op == "CONCATENATION" and dtype is DType.UINT8)
        if not rescales and (
            other := next((t for t in operands if not _same(t.params, operands[0].params)), None)
        ):
            pair = " and ".join(f"{tensor.name!r} ({tensor.qparams})" for tensor in (operands[0], other))
            yield f"{pair} must have the same parameters"
    elif definition.constraint is Constraint.FIXED:
        rules = load_target("circle").rules(node.op) if is_circle else None
        allowed = list(
            filter(None, [definition.fixed_params(dtype), rules.fixed_params(dtype) if rules else None])
        )
        if allowed and not any(_same(node.output.params, each) for each in allowed):
            yield f"its output ({node.output.qparams}) must have the fixed parameters ({allowed[-1]})"
    elif has_trait(node, Trait.COMPARES):
        if dtype.bits == 8 and not is_comparable(
            max((tensor.params for tensor in sources), key=lambda params: params.scale)
        ):
            yield "its kernel compares wrongly unless the larger scale lies between 1/1024 and 1"
    elif definition.weights:
        yield from _check_weights(node, definition.weights, sources[0].params, is_circle)


def _check_hybrid(node: Node) -> Iterator[str]:
    """LiteRT runs these forms, and gives wrong values."""
    weights = node.optional_input(1)
    if weights is None or weights.qparams is None or not weights.is_quantized:
        return
    if node.op == "DEPTHWISE_CONV_2D" and len(weights.qparams.scales) != weights.shape[-1]:
        yield "with float data, its weights must be per-channel"
    if node.op == "EMBEDDING_LOOKUP" and weights.dtype is DType.INT4 and weights.shape[-1] % 2:
        yield "the rows of its int4 table must be whole bytes"


def _same(one: QParams, other: QParams) -> bool:
    return abs(one.scale - other.scale) <= _TOLERANCE * other.scale and one.zero_point == other.zero_point


def _check_weights(node: Node, roles: Weights, source: QParams, is_circle: bool) -> Iterator[str]:
    weights, bias = node.input(roles.position), node.optional_input(roles.bias_position)
    if weights.qparams is None or not weights.dtype.is_integer:
        yield f"its weights {weights.name!r} are not quantized"
        return
    params = weights.qparams
    if source.dtype is DType.UINT8:
        if params.is_per_axis and not is_circle:
            yield "uint8 weights must be per-tensor"
    elif weights.dtype is DType.INT16 and not is_circle:
        yield "LiteRT has no right kernel for int16 weights"
    elif any(params.zero_points):
        yield f"its weights {weights.name!r} must have a zero point of 0"
    elif weights.dtype is DType.INT8 and weights.is_constant and weights.value.min(initial=0) == -128:
        yield f"its weights {weights.name!r} must lie in -127..127"
    if params.is_per_axis and params.axis != roles.channel_axis:
        yield f"its weight scales must be on axis {roles.channel_axis}, not {params.axis}"
    elif bias is None:
        if roles.needs_bias:
            yield "its integer kernel needs a bias"
    elif bias.dtype not in (BIAS_TYPES.get(source.dtype), DType.INT32) or bias.qparams is None:
        yield f"its bias {bias.name!r} must be a quantized {BIAS_TYPES.get(source.dtype, DType.INT32)}"
    elif len(bias.qparams.scales) != len(params.scales) or not np.allclose(
        bias.qparams.scales, source.scale * np.array(params.scales), rtol=_TOLERANCE, atol=0
    ):
        yield f"the scale of its bias {bias.name!r} must be the input's times the weights'"
    elif bias.is_constant and np.abs(bias.value.astype(np.float64)).max(initial=0) >= bias.dtype.limits[1]:
        yield f"its bias {bias.name!r} is clipped at the limit of {bias.dtype}"


def _check_passage(passage: Passage) -> Iterator[str]:
    first, *others = [*passage.departures, *passage.arrivals]
    for other in others:
        if first.dtype is not other.dtype or (first.is_quantized and first.qparams != other.qparams):
            yield f"{first.name!r} and {other.name!r} carry the same value, so type and parameters must agree"
            return
