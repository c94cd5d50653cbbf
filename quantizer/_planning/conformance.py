"""Holds a finished model against its target's profile."""

from quantizer._errors import ModelError
from quantizer._graph import Model, Node
from quantizer._numerics import DType
from quantizer._planning.plan import Plan
from quantizer._targets import load_target, violation_of

# The operators whose uint8 form onert 0.1 runs, and runs right. ONE's other runtimes have more.
_RIGHT_IN_ONERT = frozenset(
    "ADD ARG_MAX ARG_MIN AVERAGE_POOL_2D BATCH_TO_SPACE_ND CONCATENATION CONV_2D DEPTHWISE_CONV_2D "  # noqa: SIM905
    "DEPTH_TO_SPACE EQUAL EXPAND_DIMS FULLY_CONNECTED GATHER L2_NORMALIZATION LOGISTIC LOG_SOFTMAX MAXIMUM "
    "MAX_POOL_2D MEAN MINIMUM MUL PAD PADV2 RANK RESHAPE RESIZE_BILINEAR SHAPE SLICE SOFTMAX "
    "SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT SQUEEZE SUB TANH TRANSPOSE DEQUANTIZE".split()
)


def check_against_target(model: Model, plan: Plan) -> None:
    """What an accelerator refuses runs on its host. What neither runs is an error."""
    target = plan.settings.target
    runtime = load_target(target.host) if target.host else target
    for node in model.nodes():
        violation = violation_of(target, node) and violation_of(runtime, node)
        if not violation:
            continue
        if node.op.startswith("CUSTOM"):
            plan.warn(
                "custom-operator", f"{runtime.name} has no {node}, so you have to register a kernel for it"
            )
        elif node.version is not None and runtime.unlisted_operators and violation.rule != "operators":
            plan.warn(
                "original-breaks-target-rule",
                f"the original model breaks a rule of {runtime.name} at {node}: {violation}",
            )
        else:
            raise ModelError(f"{runtime.name} cannot run {node}: {violation}")
    if target.format == "circle" and (faults := sorted(set(filter(None, map(_onert_fault, model.nodes()))))):
        plan.warn(
            "wrong-in-runtime",
            f"onert 0.1 fails on, or miscomputes, these in uint8: {', '.join(faults)}. "
            "A recipe can keep them in float32, which helps where onert has a float kernel",
        )


def _onert_fault(node: Node) -> str | None:
    sources = [tensor for tensor in node.present_inputs if tensor.is_quantized]
    if not sources or sources[0].dtype is not DType.UINT8:
        return None
    if node.op == "FULLY_CONNECTED" and node.input(1).params.is_per_axis:
        return "per-channel FULLY_CONNECTED"
    return None if node.op in _RIGHT_IN_ONERT else node.op
