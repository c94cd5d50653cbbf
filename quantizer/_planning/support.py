"""What an operator can run in, and on what terms: by its definition, and by the target's profile."""

import math
from collections.abc import Iterable
from dataclasses import replace

from quantizer._graph import Node, Tensor
from quantizer._numerics import DType, QParams
from quantizer._ops import Constraint, Operator, Trait, definition_of, has_trait
from quantizer._ops.arithmetic import is_comparable
from quantizer._ops.integer import fused_activation
from quantizer._ops.recurrent.operands import SVDF_BIAS
from quantizer._ops.recurrent.rules import integer_misfit
from quantizer._passes.sensitivity import misfit_of_fixed_range
from quantizer._planning.plan import Plan, common_params
from quantizer._planning.recurrent import output_params
from quantizer._planning.safe_forms import has_safe_form
from quantizer._planning.schemes import integer_scheme
from quantizer._reasons import Cause, Reason
from quantizer._targets import Rules, Target, load_target, obstacle_to


def _definition(node: Node, plan: Plan) -> Operator:
    if node.op in plan.settings.target.kernels.extra_operators:
        return replace(definition_of(node), constraint=Constraint.FREE, data=None)
    return definition_of(node)


def _unsupported(objection: str | None) -> Reason | None:
    return Reason(Cause.UNSUPPORTED, objection) if objection else None


def _obstacle(node: Node, plan: Plan) -> Reason | None:
    """Why a float operator cannot have any integer type."""
    if misfit := _misfit_of_operands(node, _definition(node, plan)):
        return _unsupported(misfit)
    if not were_seen((*node.present_inputs, *node.outputs), plan):
        return Reason(Cause.UNREACHED)
    if has_trait(node, Trait.COMPARES) and not is_comparable(common_params(node, plan)):
        return _unsupported("its int8 kernel is wrong for values this large or this small")
    return None


def _misfit_of_operands(node: Node, definition: Operator) -> str | None:
    if definition.constraint is None:
        return definition.stays_float
    if definition.constraint is Constraint.RECURRENT:
        return _misfit_of_recurrent(node)
    positions = definition.data_positions(node)
    if definition.weights:
        positions.append(definition.weights.position)
    other_types = [
        node.input(position).dtype
        for position in positions
        if node.input(position).dtype is not DType.FLOAT32
    ]
    if other_types or not positions:
        return f"it has {other_types[0]} operands" if other_types else "it has no data operand"
    if any(tensor.is_variable or tensor.is_external for tensor in (*node.present_inputs, *node.outputs)):
        return "it has an operand that is a variable tensor or in another file"
    if fused_activation(node) is None:
        return "its fused activation has no integer form"
    if definition.weights and (bias := node.optional_input(definition.weights.bias_position)):
        channels = node.input(definition.weights.position).shape[definition.weights.channel_axis :][:1]
        if not bias.is_constant or (math.prod(bias.shape),) != channels:
            return "its bias is not one constant for each channel"
    return None


def _misfit_of_recurrent(node: Node) -> str | None:
    if other := next((t.dtype for t in node.present_inputs if t.dtype is not DType.FLOAT32), None):
        return f"it has {other} operands"
    is_prepared = node.optional_input(SVDF_BIAS) if node.op == "SVDF" else node.intermediates
    return integer_misfit(node) or (None if is_prepared else "the target has no integer kernel for it")


def were_seen(tensors: Iterable[Tensor], plan: Plan) -> bool:
    return all(t in plan.observed or t.is_constant for t in tensors if t.dtype is DType.FLOAT32)


def target_refusal(node: Node, dtype: DType, plan: Plan) -> Reason | None:
    """Why the target itself would not run the node in this type. An accelerator's host still may."""
    return _refusal(node, dtype, plan.settings.target, plan)


def refusal(node: Node, dtype: DType, plan: Plan) -> Reason | None:
    """Why the node would run nowhere in this type."""
    reason, host = target_refusal(node, dtype, plan), plan.settings.target.host
    return _refusal(node, dtype, load_target(host), plan) if reason and host else reason


def _refusal(node: Node, dtype: DType, target: Target, plan: Plan) -> Reason | None:
    if dtype is not DType.FLOAT32 and (reason := _obstacle(node, plan)):
        return reason
    if (node.op, dtype) == ("HARD_SWISH", DType.INT16) and target.kernels.like_litert:  # It becomes these.
        steps = (Node(op, node.inputs * 2, node.outputs) for op in ("ADD", "MUL"))
        return next(filter(None, (_kernel_refusal(step, dtype, target) for step in steps)), None)
    if node.op == "SUM" and dtype is not DType.FLOAT32 and target.kernels.like_litert:
        if node in plan.uncounted:
            return _unsupported("a quantized SUM is written as a MEAN, which needs a fixed number of terms")
        if dtype is DType.INT16:  # It becomes this and a MUL.
            return _kernel_refusal(node.clone(op="MEAN"), dtype, target)
    key = node, dtype, target.is_accelerator
    if key not in plan.refusals:
        plan.refusals[key] = _kernel_refusal(node, dtype, target)
    return plan.refusals[key]


def _kernel_refusal(node: Node, dtype: DType, target: Target) -> Reason | None:
    if dtype is not DType.FLOAT32:
        definition = definition_of(node)
        if integer_scheme(dtype, target).name not in target.schemes:
            return _unsupported(f"{target.name} has no {dtype} scheme")
        if dtype is DType.UINT8 and definition.needs_zero_offset:
            return _unsupported("it fills with the integer 0, which in uint8 does not stand for zero")
        if target.kernels.like_litert and not definition.versions.of(dtype):
            return _unsupported(f"it has no {dtype} kernel")
        if definition.has(Trait.RECURRENT) and not target.kernels.like_litert:
            return _unsupported(f"{target.kernels.runtime} has no integer kernel for it")
        if fault := _unavoidable_fault(node, dtype, target):
            return _unsupported(fault)
    violation = obstacle_to(target, node, dtype)
    return _unsupported(violation.problem) if violation else None


def _unavoidable_fault(node: Node, dtype: DType, target: Target) -> str | None:
    if dtype is DType.UINT8 and node.op in target.kernels.wrong_in_uint8:
        return f"{target.kernels.runtime} computes it wrongly in uint8"
    if not target.kernels.like_litert or target.is_accelerator or has_safe_form(node, dtype, target):
        return None
    return definition_of(node).fault(node, dtype)


def rules_for(node: Node, plan: Plan) -> Rules:
    """Those of the target, or of its host where the node is left to that."""
    target = plan.settings.target
    if target.host and target_refusal(node, plan.types.get(node, DType.FLOAT32), plan):
        target = load_target(target.host)
    return target.rules(node.op) or target.every_operator


def terms_of(node: Node, plan: Plan) -> Operator:
    """The definition of a quantized operator, with the ties that the target adds."""
    definition = _definition(node, plan)
    if definition.constraint is not Constraint.FREE or not rules_for(node, plan).same_scale:
        return definition
    is_clamp = has_trait(node, Trait.CLAMPS)  # Clipping its input to the range of its output changes nothing.
    return replace(
        definition,
        constraint=Constraint.TIED,
        grain=None,
        propagates_backward=is_clamp or len(definition.data_positions(node)) > 1,
        mixes_values=not is_clamp,
    )


def _escapes_fixed_range(node: Node, plan: Plan) -> bool:
    """Its safe form can have any output range. An accelerator may not take that form, so it is not risked."""
    dtype, target = plan.types[node], plan.settings.target
    if not misfit_of_fixed_range(node, plan.observed) or not has_safe_form(node, dtype, target):
        return False
    return not target.is_accelerator or target_refusal(node, dtype, plan) is not None


def fixed_params(node: Node, plan: Plan) -> QParams | None:
    dtype = plan.types[node]
    if has_trait(node, Trait.GIVES_WHOLE_NUMBERS):  # ONE gives whole numbers a whole scale.
        span = plan.range_of(node.output)
        return QParams.covering(span, dtype, min_scale=math.ceil(QParams.covering(span, dtype).scale))
    if has_trait(node, Trait.RECURRENT):
        return output_params(node, dtype, plan)
    if _escapes_fixed_range(node, plan):
        return None
    return rules_for(node, plan).fixed_params(dtype) or definition_of(node).fixed_params(dtype)
