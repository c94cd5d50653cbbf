"""Holds a finished model against its target's profile."""

from quantizer._errors import ModelError
from quantizer._graph import Model, Node
from quantizer._numerics import DType
from quantizer._planning.plan import Plan
from quantizer._targets import load_target, violation_of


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
    right = target.kernels.right_in_uint8
    if right and (
        faults := sorted({fault for node in model.nodes() if (fault := _uint8_fault(node, right))})
    ):
        plan.warn(
            "wrong-in-runtime",
            f"{target.kernels.runtime} fails on, or miscomputes, these in uint8: {', '.join(faults)}. "
            "A recipe can keep them in float32, which helps where it has a float kernel",
        )


def _uint8_fault(node: Node, right: tuple[str, ...]) -> str | None:
    sources = [tensor for tensor in node.present_inputs if tensor.is_quantized]
    if not sources or sources[0].dtype is not DType.UINT8:
        return None
    if node.op == "FULLY_CONNECTED" and node.input(1).params.is_per_axis:
        return "per-channel FULLY_CONNECTED"
    return None if node.op in right else node.op
