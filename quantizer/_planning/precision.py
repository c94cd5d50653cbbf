"""Which operators run in the scheme's type, which in another, and which stay float."""

from quantizer._errors import ModelError
from quantizer._graph import Graph, Model, Node, Tensor, Use
from quantizer._graph.check import callees_first
from quantizer._graph.interface import entry_graphs
from quantizer._notices import Notice
from quantizer._numerics import DType
from quantizer._ops import Trait, definition_of, has_trait
from quantizer._ops.control import ACCESSES, CALLS, Passage, call_passages, variable_passages
from quantizer._ops.conversions import CONVERSIONS
from quantizer._ops.reductions import reduced_count
from quantizer._passes.sensitivity import find_sensitive, misfit_of_fixed_range
from quantizer._passes.shapes import KnownShapes
from quantizer._planning.concatenations import find_uneven_joins, with_movers
from quantizer._planning.passages import Ends
from quantizer._planning.plan import Plan
from quantizer._planning.raw_units import find_raw_units, may_scale_in_float
from quantizer._planning.requests import requested_types, type_in_recipe
from quantizer._planning.speed import faster_in_float
from quantizer._planning.state import uneven_stacks
from quantizer._planning.support import fixed_params, refusal, target_refusal
from quantizer._reasons import Cause, Reason


def computes_in_float(node: Node) -> bool:
    operands = (*node.present_inputs, *node.outputs)
    return node.op not in (*CONVERSIONS, "DENSIFY") and any(t.dtype.numpy.kind in "fc" for t in operands)


def precisions_for(node: Node, plan: Plan) -> list[DType]:
    """The types worth giving a float operator: from the scheme's up, as far as the fallback allows."""
    if fixed := type_in_recipe(node, plan):
        return [fixed]
    base, widest = plan.settings.scheme.activations, plan.settings.widest
    wider = [dtype for dtype in (DType.INT16, DType.FLOAT32) if base.bits < dtype.bits <= widest.bits]
    types = [dtype for dtype in (base, *wider) if not refusal(node, dtype, plan)]
    # int16 is not worth losing an operator to an accelerator's CPU. Float is, where the user allows it.
    if not target_refusal(node, base, plan) and target_refusal(node, DType.INT16, plan):
        return [dtype for dtype in types if dtype is not DType.INT16]
    return types


def choose_precision(model: Model, plan: Plan) -> None:
    nodes = list(filter(computes_in_float, model.nodes()))
    plan.uncounted = _uncounted_sums(model)
    requests = requested_types(nodes, plan)
    if plan.settings.scheme.needs_data:
        for node in nodes:
            _assign(node, *_first_choice(node, plan), plan)
        extremes = {tensor: seen.extremes for tensor, seen in plan.observed.items()}
        sensitive = find_sensitive(model, extremes)
        sensitive |= _misfit_softmaxes(nodes, plan)
        sensitive |= find_raw_units(model, plan)
        for node in uneven_stacks(model, plan):
            if node not in requests and (dtype := _type_for_stack(node, plan)):
                _assign(node, dtype, Reason(Cause.UNEVEN_PARTS), plan)
        raised = {node for node, (dtype, _) in requests.items() if dtype.bits > 8}
        sensitive = find_uneven_joins(model, plan, raised | (sensitive.keys() - requests)) | sensitive
        _raise_precision(
            plan, {n: why for n, why in sensitive.items() if n in plan.types and n not in requests}
        )
        _warn_of_narrow_sizes(model, plan, sensitive)
        for node in faster_in_float(model, plan):
            _assign(node, DType.FLOAT32, Reason(Cause.FASTER_IN_FLOAT), plan)
    for node, (dtype, reason) in requests.items():
        _assign(node, dtype, reason, plan)
    if not plan.needs_data:
        return

    ends = Ends(plan)
    variables = variable_passages(model)
    for passage in filter(lambda each: not _meets_call(each), variables):
        ends.decide(passage)
    for node in (node for graph in callees_first(model) for node in graph.nodes):
        for passage in call_passages(node):
            ends.decide(passage)
    for passage in filter(_meets_call, variables):
        ends.decide(passage)
    for node in nodes:
        if has_trait(node, Trait.READS_SHAPE) and node in plan.types and node not in requests:
            ends.follow_input(node)
    if plan.settings.scheme.needs_data:
        _settle_reasons(model, plan)


def _meets_call(variable: Passage) -> bool:
    """A stateful Keras layer keeps what its loop gives. The variable then follows the loop."""
    return any(tensor.producer and tensor.producer.op in CALLS for tensor in variable.departures)


def _type_for_stack(node: Node, plan: Plan) -> DType | None:
    """Float costs nothing at a float interface."""
    wider = [dtype for dtype in precisions_for(node, plan) if dtype.bits > 8]
    return wider[-1 if plan.settings.input_type is DType.FLOAT32 else 0] if wider else None


def _uncounted_sums(model: Model) -> set[Node]:
    uncounted = set()
    for graph in model.graphs:
        if sums := [node for node in graph.nodes if node.op == "SUM"]:
            shapes = KnownShapes(graph)
            uncounted |= {n for n in sums if shapes.dimensions(n.input(0)) is None or not reduced_count(n)}
    return uncounted


def _misfit_softmaxes(nodes: list[Node], plan: Plan) -> dict[Node, Reason]:
    """A RESHAPE behind one would round its result again."""
    reasons: dict[Node, Reason] = {}
    for node in nodes:
        if reason := misfit_of_fixed_range(node, plan.observed):
            can_rise = any(dtype.bits > 8 for dtype in precisions_for(node, plan))
            reasons |= dict.fromkeys(with_movers(node, plan) if can_rise else [node], reason)
    return reasons


def _assign(node: Node, dtype: DType, reason: Reason | None, plan: Plan) -> None:
    if dtype is DType.FLOAT32:
        plan.types.pop(node, None)
    else:
        plan.types[node] = dtype
    if reason and dtype is not plan.settings.scheme.activations:
        plan.reasons[node] = reason
    else:
        plan.reasons.pop(node, None)


def _first_choice(node: Node, plan: Plan) -> tuple[DType, Reason | None]:
    """The scheme's type if the target runs that, and else the nearest that it does run."""
    base, widest = plan.settings.scheme.activations, plan.settings.widest
    # Even where the target could quantize it.
    if widest is DType.FLOAT32 and definition_of(node).constraint is None:
        return widest, Reason(Cause.UNSUPPORTED, definition_of(node).stays_float)
    reason = target_refusal(node, base, plan)
    if reason is None:
        return base, None
    others = [dtype for dtype in (DType.FLOAT32, DType.INT16, DType.INT8) if dtype.bits <= widest.bits]
    if _converts(base, plan):
        for dtype in others:
            if not target_refusal(node, dtype, plan):
                return dtype, reason
    # What an accelerator leaves to the CPU is best kept in the type of its neighbours.
    return next((dtype for dtype in (base, *others) if not refusal(node, dtype, plan)), DType.FLOAT32), reason


def _converts(dtype: DType, plan: Plan) -> bool:
    """An operator of another type only stays on an accelerator if the conversions around it do."""
    rules = plan.settings.target.rules("QUANTIZE")
    return rules is not None and str(dtype) in (rules.output_types or [str(dtype)])


def _raise_precision(plan: Plan, sensitive: dict[Node, Reason]) -> None:
    widest, left_narrow = plan.settings.widest, []
    for node, reason in sensitive.items():
        if has_trait(node, Trait.READS_SHAPE):
            continue
        types = precisions_for(node, plan)
        # A layer with weights keeps them small in int16.
        stays_integer = definition_of(node).weights and (
            plan.settings.target.kernels.mixed_int16 or plan.types[node] is DType.INT16
        )
        if reason.cause is Cause.RAW_UNITS and may_scale_in_float(node, plan):
            _assign(node, DType.FLOAT32, reason, plan)
        elif reason.cause is Cause.FRONT_END and DType.FLOAT32 in types:
            # Even int8 weights would leak loud bands into weak ones.
            _assign(node, DType.FLOAT32, reason, plan)
        elif reason.cause is Cause.LOOP_CONTROL and not (stays_integer and widest is DType.FLOAT32):
            _assign(node, DType.FLOAT32, reason, plan)  # A loop's test in integers might never end it.
        elif DType.INT16 in types and (stays_integer or DType.FLOAT32 not in types):
            _assign(node, DType.INT16, reason, plan)
        elif DType.FLOAT32 in types:
            _assign(node, DType.FLOAT32, reason, plan)
        elif node.op not in ("SOFTMAX", "LOG_SOFTMAX") or fixed_params(node, plan):
            left_narrow.append(node)
    if coarse := [
        node for node in sensitive if plan.types.get(node) is DType.INT16 and _outruns_its_table(node, plan)
    ]:
        plan.warn(
            "int16-table-coarse",
            f"the int16 kernel of {coarse[0]} is too coarse for its smallest inputs: "
            "a fallback of float would be exact",
        )
    if left_narrow:
        first = left_narrow[0]
        cause = "the fallback is none" if plan.settings.fallback.bits == 8 else "they have no int16 kernel"
        plan.warn(
            "sensitive-left-narrow",
            f"{len(left_narrow)} precision-sensitive operators are {plan.types[first]} because {cause}, "
            f"such as {first}: {sensitive[first]}",
        )


def _warn_of_narrow_sizes(model: Model, plan: Plan, sensitive: dict[Node, Reason]) -> None:
    if plan.settings.output_type.bits == 8:
        plan.warnings += [
            Notice(
                "small-sizes-lost",
                f"one {plan.settings.output_type} scale destroys the small sizes in the output "
                f"{tensor.name!r}; --output-type float32 would keep them",
            )
            for graph in entry_graphs(model)
            for tensor in graph.outputs
            if tensor.producer and sensitive.get(tensor.producer) == Reason(Cause.SIZE_DECODING)
        ]


def _outruns_its_table(node: Node, plan: Plan) -> bool:
    """These kernels draw 256 straight segments over the positive inputs, and the first starts at the pole."""
    is_steep = has_trait(node, Trait.INTERPOLATES_IN_INT16) and definition_of(node).pole is not None
    span = plan.range_of(node.input(0)) if is_steep else None
    return span is not None and span.low < span.high / 256


def _settle_reasons(model: Model, plan: Plan) -> None:
    """Leaves a reason on exactly the operators that leave the scheme's type, and enforces the fallback."""
    quantized: set[Use | Tensor] = set()
    for passage in plan.passages:
        quantized.update(passage.reads, passage.arrivals)
    for node in filter(computes_in_float, model.nodes()):
        if node.op in (*CALLS, *ACCESSES):
            ends: dict[Use | Tensor, Tensor] = {Use(node, at): t for at, t in enumerate(node.inputs) if t}
            ends |= {tensor: tensor for tensor in node.outputs}
            if all(end in quantized for end, tensor in ends.items() if tensor.dtype.numpy.kind in "fc"):
                plan.reasons.pop(node, None)
                continue
        is_float = node not in plan.types and plan.reasons[node].cause not in (Cause.RECIPE, Cause.RAW_UNITS)
        if is_float and plan.settings.widest is not DType.FLOAT32:
            raise ModelError(
                f"{node} can only run in float, which the fallback does not allow: {plan.reasons[node]} "
                "(--fallback float allows it)"
            )

    for graph in model.graphs:
        if missed := sum(plan.reasons.get(node) == Reason(Cause.UNREACHED) for node in graph.nodes):
            plan.warn(
                "unreached-graph",
                f"no sample reached {_describe(model, graph)}, so its {missed} operators stay float",
            )


def _describe(model: Model, graph: Graph) -> str:
    key = next((signature.key for signature in model.signatures if signature.graph is graph), None)
    return f"signature {key!r}" if key else f"subgraph {model.graphs.index(graph)} {graph.name!r}"
