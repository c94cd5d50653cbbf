"""Fills in a plan: precision first, then the parameters of every tensor and edge."""

from quantizer._graph import Graph, Model, Node, Tensor, Use
from quantizer._graph.interface import entry_graphs
from quantizer._numerics import DType, QParams, Range
from quantizer._ops import Constraint, Trait, has_trait
from quantizer._ops.arithmetic import is_comparable
from quantizer._planning.plan import (
    Choice,
    Plan,
    common_params,
    dequantized_from,
    float_outputs,
    quantized_to,
)
from quantizer._planning.precision import choose_precision
from quantizer._planning.propagation import dictated_params, propagate_backward, propagate_forward
from quantizer._planning.recurrent import choose_inner_params
from quantizer._planning.requests import check_pins
from quantizer._planning.speed import wanted_symmetric
from quantizer._planning.state import set_state_interface, tie_states
from quantizer._planning.support import rules_for, terms_of
from quantizer._planning.weight_formats import choose_weight_formats
from quantizer._planning.weights import WeightPlanner

# Kernels refuse to scale a result up by 128 or 256, and a finer output scale would gain nothing.
_FINEST_SHARE_OF_GRAIN = 1 / 64
_SHARE_BELOW_ONE = 1.02  # For a target that cannot scale up at all.
_MAX_ROUNDS = 50


def solve(model: Model, plan: Plan) -> None:
    """Never edits the model. To solve again, start from `plan.fresh()`."""
    plan.notes_before_solving = len(plan.repairs), len(plan.warnings)
    plan.results = {tensor for graph in model.graphs for tensor in graph.outputs}
    choose_precision(model, plan)
    choose_weight_formats(model, plan)
    plan.symmetric = wanted_symmetric(plan)
    weights = WeightPlanner(plan)
    for _ in range(_MAX_ROUNDS):
        plan.stored, plan.reads, plan.returns = {}, {}, {}
        tie_states(model, plan)
        seed_outputs(plan)
        propagate_backward(model, plan)
        propagate_forward(model, plan)
        for node in plan.types:
            _choose_operands(node, plan, weights)
        if not _widen_fine_outputs(plan):
            break
    for graph in entry_graphs(model):
        _choose_interface(graph, plan)
    set_state_interface(model, plan)
    check_pins(plan)
    _report_odd_tensors(plan)
    weights.choose_for_floats(model)
    weights.report()


def seed_outputs(plan: Plan) -> None:
    for node, dtype in plan.types.items():
        if terms_of(node, plan).constraint is not Constraint.TIED and float_outputs(node):
            choice, dictated = plan.covering(node.output, dtype), dictated_params(node, plan)
            if dictated and dictated != choice.params:
                choice = Choice(dictated, "fixed")
            plan.stored[node.output] = choice


def _choose_operands(node: Node, plan: Plan, weights: WeightPlanner) -> None:
    definition, dtype = terms_of(node, plan), plan.types[node]
    if definition.constraint is Constraint.TIED:
        return
    positions = definition.data_positions(node)
    if has_trait(node, Trait.COMPARES):
        plan.reads.update(dict.fromkeys((Use(node, 0), Use(node, 1)), _compared_as(node, plan)))
        return
    for position in positions:
        tensor = node.input(position)
        if tensor.is_constant:
            choice = plan.covering(tensor, dtype, symmetric=definition.symmetric_constants)
            if (given := plan.weight_params.get(node)) and given.dtype is dtype and not definition.weights:
                choice = choice._replace(params=given)
        else:
            choice = plan.offered(tensor, dtype)
            if (node.op, position) == ("BATCH_MATMUL", 1) and tensor in plan.symmetric:
                choice = plan.covering(tensor, dtype) if choice.params.zero_point else choice
        params = choice.params
        has_negatives = definition.refuses_negatives and dtype.bits == 8 and params.span.low < 0
        if has_negatives or params.scale < definition.min_input_scale:
            span = (
                Range(0.0, max(plan.range_of(tensor).high, 0.0)) if has_negatives else plan.range_of(tensor)
            )
            params = QParams.covering(span, dtype, min_scale=definition.min_input_scale)
            choice = Choice(params, f"what the kernel of {node.op} accepts")
        plan.reads[Use(node, position)] = choice
    if definition.weights:
        weights.choose_for_integers(node, definition.weights, plan.reads[Use(node, positions[0])].params)
    elif definition.constraint is Constraint.RECURRENT:
        choose_inner_params(node, plan)


def _compared_as(node: Node, plan: Plan) -> Choice:
    """Equal values only compare equal if both sides round them alike."""
    common = common_params(node, plan, plan.types[node])
    for tensor in node.present_inputs:
        held = plan.offered(tensor, common.dtype).params
        reaches = (
            held.span.low <= common.span.low + held.scale and common.span.high <= held.span.high + held.scale
        )
        if not tensor.is_constant and reaches and is_comparable(held):
            return Choice(held, f"the same as {tensor.name!r}")
    return Choice(common, "common to both sides of the comparison")


def _widen_fine_outputs(plan: Plan) -> bool:
    """A tensor that hardly varies gets a scale that the kernel in front of it cannot reach."""
    widened = False
    for node in plan.types:
        definition = terms_of(node, plan)
        if definition.grain is None:
            continue
        positions = [
            *definition.data_positions(node),
            *([definition.weights.position] if definition.weights else []),
        ]
        grain = definition.grain(
            [max(plan.reads[Use(node, position)].params.scales) for position in positions]
        )
        is_strict = "multiplier_below_one" in rules_for(node, plan).requires
        floor = grain * (_SHARE_BELOW_ONE if is_strict else _FINEST_SHARE_OF_GRAIN)
        if plan.stored[node.output].params.scale < floor * 0.99 and plan.min_scales.get(node.output) != floor:
            plan.min_scales[node.output] = floor
            widened = True
    return widened


def _choose_interface(graph: Graph, plan: Plan) -> None:
    def is_calibrated(tensor: Tensor) -> bool:
        return tensor.dtype is DType.FLOAT32 and (tensor in plan.observed or tensor.is_constant)

    def as_type(tensor: Tensor, dtype: DType) -> Choice:
        if pinned := plan.pinned(tensor, dtype):
            return pinned
        for own in (DType.INT8, DType.UINT8) if dtype.bits == 8 else (dtype,):
            if held := dequantized_from(tensor, own) or quantized_to(tensor, own, plan):
                return Choice(held.as_type(dtype), "the model quantizes it so")
        reads = {choice.params if (choice := plan.reads.get(use)) else None for use in tensor.uses}
        # An input can take the parameters that all of its readers want.
        wanted = (
            reads.pop()
            if len(reads) == 1 and tensor.producer is None and tensor not in graph.outputs
            else None
        )
        # The other 8-bit type holds the same values, so the conversion between the two is exact.
        held = wanted or (plan.stored[tensor].params if tensor in plan.stored else None)
        inner = held.dtype if held and held.dtype.bits == dtype.bits else dtype
        params = wanted if wanted and wanted.dtype is inner else plan.offered(tensor, inner).params
        params = params.as_type(dtype)
        return Choice(params, "the type of the interface")

    settings = plan.settings
    if settings.input_type is not DType.FLOAT32:
        plan.stored |= {t: as_type(t, settings.input_type) for t in graph.inputs if is_calibrated(t)}
    if settings.output_type is not DType.FLOAT32:
        for position, tensor in enumerate(graph.outputs):
            if is_calibrated(tensor):
                plan.returns[graph, position] = as_type(tensor, settings.output_type)


def _report_odd_tensors(plan: Plan) -> None:
    """Names the first of each kind, since the others mostly follow from it."""
    if not plan.needs_data:
        return
    quantized = {*plan.stored, *(node.input(position) for node, position in plan.reads)}
    dead = [
        t
        for t, seen in plan.observed.items()
        if t in quantized and t not in plan.tied and seen.with_fills == (0, 0) and 0 not in t.shape
    ]
    with_nan = [tensor for tensor, seen in plan.observed.items() if seen.saw_nan]
    for tensors, code, problem in (
        (dead, "always-zero", "was a constant zero in every sample, so its range is a guess"),
        (with_nan, "nan-in-float-model", "holds NaN in the float model, and those values were ignored"),
    ):
        if tensors:
            names = ", ".join(repr(tensor.name) for tensor in tensors[1:4]) + ", ..." * (len(tensors) > 4)
            plan.warn(code, f"tensor {tensors[0].name!r} {problem}" + f" (likewise {names})" * bool(names))
