"""A float model with the inputs of its plan. Methods edit drafts, and never a quantized graph."""

from dataclasses import dataclass

from quantizer._evaluation import Runner
from quantizer._formats import Content, read_model
from quantizer._graph import Copies, Graph, Model, Node, Tensor
from quantizer._numerics import Array, DType
from quantizer._passes import mark_dequantization
from quantizer._passes.editing import is_plain_float
from quantizer._planning import Plan, solve


@dataclass
class Draft:
    model: Model
    plan: Plan  # Unsolved.

    def copy(self) -> "Draft":
        copies = Copies()
        model = self.model.copy(copies)
        mark_dequantization(model)
        return Draft(model, self.plan.fresh(copies))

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


@dataclass(frozen=True)
class Built:
    """A draft that has become a verified file."""

    model: Model
    plan: Plan  # Solved.
    content: Content

    def runner(self) -> Runner:
        """In LiteRT, as most users will run it."""
        return Runner(read_model(self.content), self.content)
