"""A float model with the inputs of its plan. Methods edit candidates, and never a quantized graph."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from quantizer._errors import ModelError
from quantizer._evaluation import Runner
from quantizer._formats import Content, read_model, write_model
from quantizer._graph import Copies, Graph, Model, Node, Tensor
from quantizer._graph.garbage import make_room_for
from quantizer._numerics import Array, DType
from quantizer._ops.window import VALID_PADDING
from quantizer._passes import clean_up, mark_dequantization
from quantizer._passes.driver import run_passes
from quantizer._passes.editing import is_plain_float
from quantizer._passes.names import with_short_names
from quantizer._passes.xnnpack_forms import XNNPACK_FORMS
from quantizer._planning import Plan, materialize, solve, verify
from quantizer._planning.conformance import check_against_target


@dataclass
class Candidate:
    model: Model
    plan: Plan  # Unsolved.

    def copy(self) -> "Candidate":
        copies = Copies()
        model = self.model.copy(copies)
        mark_dequantization(model)
        return Candidate(model, self.plan.fresh(copies))

    def solved(self) -> Plan:
        plan = self.plan.fresh()
        solve(self.model, plan)
        return plan

    def has(self, *operators: str) -> bool:
        return any(node.op in operators for node in self.model.nodes())

    def private_constants(self) -> set[Tensor]:
        """The float constants that can be changed without another copy of them in the file."""
        holders: dict[object, list[Tensor]] = {}
        for graph in self.model.graphs:
            for tensor in filter(is_plain_float, graph.tensors):
                holders.setdefault(tensor.buffer, []).extend([tensor] * len(tensor.uses))
        return {tensors[0] for tensors in holders.values() if len(tensors) == 1}


def set_constant(graph: Graph, node: Node, position: int, values: Array) -> None:
    """For this node alone. Others that read the old constant keep it."""
    old = node.optional_input(position)
    name = old.name if old and len(old.uses) == 1 else f"{node.name}/constant_{position}"
    graph.set_input(node, position, Tensor.constant(name, values, DType.FLOAT32))


def depthwise_node(source: Tensor, target: Tensor, weights: Array, bias: float, **options: int) -> Node:
    """Without padding."""
    constants = (
        Tensor.constant(f"{target.name}/weights", weights, DType.FLOAT32),
        Tensor.constant(f"{target.name}/bias", np.full(weights.shape[3], bias), DType.FLOAT32),
    )
    ones = ("stride_w", "stride_h", "dilation_w_factor", "dilation_h_factor", "depth_multiplier")
    defaults = dict.fromkeys(ones, 1) | {"padding": VALID_PADDING, "fused_activation_function": 0}
    return Node("DEPTHWISE_CONV_2D", (source, *constants), (target,), defaults | options)


@dataclass(frozen=True)
class Built:
    """A candidate that has become a verified file."""

    model: Model
    plan: Plan  # Solved.
    content: Content

    def runner(self) -> Runner:
        """In LiteRT, as most users will run it."""
        return Runner(read_model(self.content), self.content)


def build(candidate: Candidate, add_outputs: Callable[[Model, Plan], None] | None = None) -> Built:
    """Solves the plan of a copy, and edits its graphs to match. Added outputs change none of the choices."""
    make_room_for(candidate.model)
    candidate = candidate.copy()
    model, plan = candidate.model, candidate.plan
    solve(model, plan)
    if add_outputs:
        add_outputs(model, plan)
    materialize(model, plan)
    clean_up(model)
    if plan.settings.target.uses_xnnpack:
        run_passes(model, XNNPACK_FORMS)
    _verify(model, plan)
    check_against_target(model, plan)
    is_in_flash = plan.settings.target.memory.holds == "arena"
    return Built(model, plan, write_model(with_short_names(model) if is_in_flash else model))


def _verify(model: Model, plan: Plan) -> None:
    """A fault in a part that came to us quantized is the user's to know about. One in our part stops us."""
    ours = {*plan.types, *(node for passage in plan.passages for node in passage.nodes)}
    for violation in verify(model):
        if violation.node in ours or violation.node.version is None:
            raise ModelError(f"the quantized model would be invalid, so it was not written: {violation}")
        plan.warn("original-breaks-rule", f"the original model breaks a rule at {violation}")
