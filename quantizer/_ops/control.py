"""Control flow and resource variables."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from quantizer._errors import ModelError
from quantizer._graph import Graph, Model, Node, Tensor, Use
from quantizer._numerics import DType
from quantizer._ops.definition import Operator

CALLS = ("WHILE", "IF", "STABLEHLO_COMPOSITE")
ACCESSES = ("READ_VARIABLE", "ASSIGN_VARIABLE")


def variable_name(handle: Node) -> str:
    """Two VAR_HANDLE operators mean the same variable when this is equal."""
    return repr([handle.options.get(option) or b"" for option in ("container", "shared_name")])


@dataclass(frozen=True, eq=False)
class Passage:
    """A value that passes between graphs, or through a variable. It has one encoding at every end."""

    nodes: list[Node]  # The operators that move it.
    arrivals: list[Tensor]
    reads: list[Use]  # Where it leaves as an operand.
    returns: list[tuple[Graph, int]]  # Where it leaves as a body's output.

    @property
    def departures(self) -> list[Tensor]:
        operands = [node.input(position) for node, position in self.reads]
        return operands + [graph.outputs[position] for graph, position in self.returns]


def call_passages(node: Node) -> Iterator[Passage]:
    """Inputs first. Raises ModelError if the bodies do not fit the call."""
    if node.op not in CALLS:
        return
    bodies, first = list(node.called_graphs()), int(node.op == "IF")
    returning = [node.body("body_subgraph_index")] if node.op == "WHILE" else bodies
    count = len(node.inputs) - first
    fits = all(len(body.inputs) == count for body in bodies) and (
        node.op != "WHILE" or len(node.outputs) == count
    )
    if not (bodies and fits and all(len(body.outputs) == len(node.outputs) for body in returning)):
        raise ModelError(
            f"{node} and the subgraphs that it calls differ in their number of inputs or outputs"
        )

    for position in range(count):
        arrivals, read = [body.inputs[position] for body in bodies], Use(node, first + position)
        if node.op == "WHILE":
            yield Passage([node], [*arrivals, node.outputs[position]], [read], [(returning[0], position)])
        else:
            yield Passage([node], arrivals, [read], [])
    if node.op != "WHILE":
        for position, output in enumerate(node.outputs):
            yield Passage([node], [output], [], [(body, position) for body in bodies])


def variable_passages(model: Model) -> list[Passage]:
    """Empty if a handle is passed around, since its reads and writes can then not all be found."""
    accesses = defaultdict(list)
    for node in model.nodes():
        for handle in (tensor for tensor in node.present_inputs if tensor.dtype is DType.RESOURCE):
            if node.op in ACCESSES and handle.producer and handle.producer.op == "VAR_HANDLE":
                accesses[variable_name(handle.producer)].append(node)
            elif node.op in (*ACCESSES, *CALLS):
                return []
    return [
        Passage(
            nodes,
            [node.output for node in nodes if node.op == "READ_VARIABLE"],
            [Use(node, 1) for node in nodes if node.op == "ASSIGN_VARIABLE"],
            [],
        )
        for nodes in accesses.values()
    ]


OPERATORS = [
    *(Operator(name, stays_float="it passes on a value that is float on both sides") for name in CALLS),
    *(Operator(name, stays_float="its variable stays float") for name in ACCESSES),
]
