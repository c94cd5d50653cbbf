"""Honours what a recipe or a search asks for, or says why that cannot be."""

from collections import defaultdict

from quantizer._errors import ModelError
from quantizer._graph import Node, Tensor
from quantizer._numerics import DType
from quantizer._planning.plan import Plan
from quantizer._planning.schemes import SCHEMES, Scheme, integer_scheme
from quantizer._planning.support import refusal, target_refusal
from quantizer._reasons import Cause, Reason
from quantizer._targets import load_target
from quantizer._text import counted


def scheme_in_recipe(node: Node, plan: Plan) -> Scheme | None:
    """None where the recipe says nothing, or float32."""
    name = plan.choices.types.get(node)
    return integer_scheme(DType.INT16, plan.settings.target) if name == "int16" else SCHEMES.get(name or "")


def type_in_recipe(node: Node, plan: Plan) -> DType | None:
    """None where the recipe says nothing, or asks what cannot be."""
    if node not in plan.choices.types or _recipe_refusal(node, plan):
        return None
    scheme = scheme_in_recipe(node, plan)
    return scheme.activations if scheme else DType.FLOAT32


def _recipe_refusal(node: Node, plan: Plan) -> Reason | None:
    scheme, target = scheme_in_recipe(node, plan), plan.settings.target
    # A layer that is left to an accelerator's host anyway may have any scheme of the host.
    is_on_host = target.host and target_refusal(node, plan.settings.scheme.activations, plan)
    runtime = load_target(target.host) if target.host and is_on_host else target
    if scheme and scheme.name not in (*target.schemes, *runtime.schemes):
        raise ModelError(
            f"the recipe asks for {scheme.name} at {node}, but {target.name} runs only "
            f"{', '.join(target.schemes)}"
        )
    return refusal(node, scheme.activations if scheme else DType.FLOAT32, plan)


class Refusals:
    """A layer that a recipe names must comply. Those that a pattern sweeps up get one warning."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._swept: defaultdict[str, dict[Node, str]] = defaultdict(dict)

    def add(self, node: Node, wish: str, reason: str) -> None:
        if node in self._plan.choices.named:
            raise ModelError(f"the recipe asks for {wish} at {node}, but {reason}")
        self._swept[wish][node] = reason

    def warn(self) -> None:
        for wish, reasons in self._swept.items():
            first, reason = next(iter(reasons.items()))
            layers = counted(len(reasons), "layer")
            text = f"{layers} cannot have the recipe's {wish}, such as {first}: {reason}"
            self._plan.warn("recipe-not-applied", text)


def requested_types(nodes: list[Node], plan: Plan) -> dict[Node, tuple[DType, Reason]]:
    """For the float operators `nodes`. A recipe wins over a search, and over the fallback."""
    requests = {node: (dtype, Reason(Cause.REQUESTED, why)) for node, (dtype, why) in plan.requested.items()}
    refusals, floats = Refusals(plan), set(nodes)
    for node, (dtype, why) in requests.items():
        if reason := refusal(node, dtype, plan):
            raise ModelError(f"{node} cannot be {dtype} ({why}): {reason}")
    for node, name in plan.choices.types.items():
        if node not in floats:
            if node in plan.choices.named and name != "float32":
                refusals.add(node, name, "it does not compute in float")
        elif wanted := type_in_recipe(node, plan):
            requests[node] = wanted, Reason(Cause.RECIPE)
        else:
            refusals.add(node, name, str(_recipe_refusal(node, plan)))
    refusals.warn()
    return requests


def check_pins(plan: Plan) -> None:
    for tensor in plan.choices.pins:
        if problem := _pin_problem(tensor, plan):
            raise ModelError(f"the recipe pins the parameters of {tensor.name!r}, but {problem}")


def _pin_problem(tensor: Tensor, plan: Plan) -> str | None:
    reads = [plan.reads[use] for use in tensor.uses if use in plan.reads]
    # A float tensor is quantized where it is converted for a reader.
    choices = [plan.stored[tensor]] if tensor in plan.stored and tensor.producer else reads
    if outer := plan.interface_type(tensor):  # That conversion has the pin, whatever lies behind it.
        choices = [choice for choice in choices if choice.params.dtype.bits == outer.bits]
    if not choices:
        return None if outer else "that tensor stays float"
    pin = plan.pinned(tensor, choices[0].params.dtype)
    if not any(pin and choice.params == pin.params for choice in choices):
        return f"it must have others ({choices[0].params}: {choices[0].reason})"
    if pin and pin.params.scale < (floor := plan.min_scales.get(tensor, 0.0)):
        return f"the kernel in front of it needs a scale of at least {floor:.3g}"
    return None
