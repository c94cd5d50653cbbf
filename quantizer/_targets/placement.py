"""Whether a target runs a node, and if not, which rule stands in the way and what would mend it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from quantizer._graph import Node, Tensor
from quantizer._numerics import DType, QParams
from quantizer._ops.conversions import CODE_TYPES, CONVERSIONS
from quantizer._targets import operands as of
from quantizer._targets.conditions import CONDITIONS, are_close
from quantizer._targets.limits import LIMITS
from quantizer._targets.loading import load_target
from quantizer._targets.profile import Rules, Target

# What a planner settles after it has chosen the types, or what depends on the values that it then picks.
_SETTLED_LATER = {
    "bias",
    "bias_scale",
    "fixed_output",
    "multiplier_below_one",
    "per_channel",
    "same_scale",
    "shapes",
}


class TargetViolation(NamedTuple):
    rule: str  # The profile's key, or the name under `requires`.
    problem: str
    remedy: str

    def __str__(self) -> str:
        return self.problem


def violation_of(target: Target, node: Node) -> TargetViolation | None:
    """The first rule that a node breaks, as it stands in its graph."""
    return next(_violations_of(target, node), None)


def host_violation(target: Target, node: Node) -> TargetViolation | None:
    """Why the CPU runtime that is left with a node cannot run it."""
    return violation_of(load_target(target.host or target), node)


def _violations_of(target: Target, node: Node) -> Iterator[TargetViolation]:
    rules = target.rules(node.op)
    if rules is None:
        remedy = _instead_of_conversion(node) if node.op in CONVERSIONS else "build the model without it"
        yield TargetViolation("operators", f"{target.name} has no {node.op}", remedy)
    elif node.outputs:
        try:
            yield from _check(node, rules, target)
        except (ArithmeticError, IndexError, TypeError, ValueError) as error:
            yield TargetViolation(
                "operands", f"its operands do not fit it ({error})", "export the model again"
            )


def _check(node: Node, rules: Rules, target: Target) -> Iterator[TargetViolation]:
    yield from _check_types(node, rules, target)
    yield from _check_form(node, rules, target)
    for name in rules.requires:
        if not CONDITIONS[name].holds(node):
            yield TargetViolation(name, CONDITIONS[name].problem, CONDITIONS[name].remedy)
    for key, measure in LIMITS.items():
        if (limit := getattr(rules, key)) is not None and (found := measure.take(node)) > limit:
            yield TargetViolation(key, f"its {measure.what} is {found:,}, above {limit:,.0f}", measure.remedy)
    yield from _check_parameters(node, rules, target)


def obstacle_to(target: Target, node: Node, dtype: DType) -> TargetViolation | None:
    """Why the target would not run a float node in that type, whatever parameters it were given."""
    violations = _violations_of(target, node if dtype is DType.FLOAT32 else _stand_in(node, dtype))
    return next((violation for violation in violations if violation.rule not in _SETTLED_LATER), None)


def _stand_in(node: Node, dtype: DType) -> Node:
    """The node as it would be once quantized, with placeholders for its parameters and codes."""
    weight_type = DType.UINT8 if dtype is DType.UINT8 else DType.INT8
    weights, bias = of.weights_of(node), of.bias_of(node)

    def retyped(tensor: Tensor) -> Tensor:
        if tensor.dtype is not DType.FLOAT32:
            return tensor
        if tensor is weights or tensor is bias:  # Their values stay float, which no limit measures.
            return tensor.clone(qparams=QParams.of(weight_type, 1.0))
        return tensor.clone(dtype=dtype, qparams=QParams.of(dtype, 1.0))

    inputs = tuple(tensor and retyped(tensor) for tensor in node.inputs)
    return node.clone(inputs=inputs, outputs=tuple(map(retyped, node.outputs)), version=None)


def _check_types(node: Node, rules: Rules, target: Target) -> Iterator[TargetViolation]:
    data, weights = of.data_of(node), of.weights_of(node)
    converts = node.op in (*CONVERSIONS, "CAST") and rules.output_types is None
    for key, what, tensors, allowed in (
        ("types", "data", [*data, *(node.outputs if converts else ())], rules.types),
        ("output_types", "output", node.outputs, rules.output_types),
        (
            "weight_types",
            "weights",
            [weights] if weights and weights.is_quantized else [],
            rules.weight_types,
        ),
        ("index_types", "indices", of.indices_of(node), rules.index_types),
    ):
        if allowed is not None and (odd := next((t for t in tensors if str(t.dtype) not in allowed), None)):
            problem = f"{target.name} takes {_either(allowed)} for its {what}, not {odd.dtype}"
            is_kept = key == "index_types" or not (odd.is_quantized or odd.dtype is DType.FLOAT32)
            remedy = f"export it with {_either(allowed)}" if is_kept else _requantize(target)
            if node.op in CONVERSIONS:
                remedy = _instead_of_conversion(node)
            yield TargetViolation(key, problem, remedy)
    if not rules.hybrid and weights and weights.is_quantized and not of.source_of(node).is_quantized:
        yield TargetViolation("hybrid", "it has float data and quantized weights", _requantize(target))


def _check_form(node: Node, rules: Rules, target: Target) -> Iterator[TargetViolation]:
    if rules.shapes != "any":
        first = int(rules.shapes == "dynamic-batch")
        if any(-1 in tensor.dimensions[first:] for tensor in (*node.present_inputs, *node.outputs)):
            problem = "the file leaves sizes of its operands open" + " beyond the batch" * first
            yield TargetViolation("shapes", problem, f"{_requantize(target)}, from inputs of a fixed size")
    for position in rules.constant_inputs:
        if (tensor := node.optional_input(position)) and not tensor.is_constant:
            yield TargetViolation(
                "constant_inputs", f"its input {position} is computed", "make that input a constant"
            )
    for option in rules.unset_options:
        if np.any(node.options.get(option)):
            yield TargetViolation("unset_options", f"it sets {option}", f"export it without {option}")
    if rules.ranks is not None and (rank := len(of.source_of(node).shape)) not in rules.ranks:
        yield TargetViolation(
            "ranks", f"its rank is {rank}, not {_either(rules.ranks)}", "put a RESHAPE around it"
        )


def _check_parameters(node: Node, rules: Rules, target: Target) -> Iterator[TargetViolation]:
    bias, data = of.bias_of(node), of.source_of(node).dtype
    for tensor in (*node.present_inputs, *node.outputs):
        if (
            rules.needs_scales
            and tensor.dtype in CODE_TYPES
            and not (tensor.qparams and min(tensor.qparams.scales) > 0)
        ):
            yield TargetViolation("needs_scales", "an operand has no scale", _requantize(target))
        is_per_axis = tensor is not bias and tensor.qparams and tensor.qparams.is_per_axis
        if tensor.is_quantized and is_per_axis and not rules.allows_per_channel(tensor.dtype, data):
            problem = "an operand is quantized per-channel"
            yield TargetViolation(
                "per_channel", problem, f"{_requantize(target)}, or with --granularity layer"
            )
    output = node.output.qparams if node.output.is_quantized else None
    if output and rules.same_scale and not all(_same(t.qparams, output) for t in of.data_of(node)):
        yield TargetViolation(
            "same_scale", "its input and output differ in scale or zero point", _requantize(target)
        )
    if output and (fixed := rules.fixed_params(output.dtype)) and not _same(output, fixed):
        yield TargetViolation("fixed_output", f"its output ({output}) must be ({fixed})", _requantize(target))


def _same(one: QParams | None, other: QParams) -> bool:
    return one is not None and one.zero_points == other.zero_points and are_close(one.scales, other.scales)


def _instead_of_conversion(node: Node) -> str:
    if len({tensor.dtype for tensor in (*node.present_inputs, *node.outputs)}) == 1:
        return "give the tensors that meet behind it one range, or keep them apart"
    return "give the model one integer type throughout, inputs and outputs (--io-type) included"


def _requantize(target: Target) -> str:
    return f"quantize the float model for {target.name} with --target"


def _either(choices: Iterable[object]) -> str:
    *others, last = map(str, choices or ["nothing"])
    return f"{', '.join(others)} or {last}" if others else last
