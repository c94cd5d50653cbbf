"""What is recurrent in a model: its cells, and whatever else computes a state from its last value."""

from collections.abc import Iterable
from dataclasses import dataclass

from quantizer._graph import Model, Node, Tensor
from quantizer._numerics import DType
from quantizer._ops.control import call_passages, variable_passages
from quantizer._passes.cells import find_cells
from quantizer._passes.paths import anything, between, blends, is_pointwise, moves_values, upstream
from quantizer._planning.state import float_states

GATE = "it is a gate of a recurrent cell"


@dataclass(frozen=True)
class Recurrence:
    memory: set[Tensor]  # Those that hold the memory of a cell.
    gate_inputs: set[Tensor]  # Those that only the LOGISTICs and TANHs of its gates read.
    parts: dict[str, list[Node]]  # All operators, by their role. The nearest to the memory come first.


def find_recurrence(model: Model) -> Recurrence | None:
    cells = [cell for graph in model.graphs for cell in find_cells(graph)]
    ends = [(state.inputs, state.outputs) for state in float_states(model)]
    ends += [(passage.arrivals, passage.departures) for passage in variable_passages(model)]
    sums, curves, loops = (
        [node for own in ends for node in between(*own, passes) if not moves_values(node)]
        for passes in (blends, is_pointwise, anything)
    )
    if not (cells or loops):
        return None
    links, updates = _links(model), [node for cell in cells for node in cell.update]
    memory = _spread([*(cell.old for cell in cells), *(node.output for node in updates)], links)
    held = _spread([*memory, *(node.output for node in sums)], links)
    gates = [node for cell in cells for node in cell.gates]
    products = [*(node for cell in cells for node in cell.products), *loops]
    roles = {
        "it holds the memory of a recurrent cell": [
            *updates,
            *sums,
            *(node for cell in cells for node in cell.new.consumers if node.op == "TANH"),
            *(node for node in model.nodes() if moves_values(node) and not held.isdisjoint(node.outputs)),
        ],
        GATE: [*gates, *curves],
        "it feeds the gates of a recurrent cell": products,
        "a recurrent cell adds up its errors": upstream((node.output for node in products), anything),
        "the result of a recurrent model needs it": list(model.nodes()),
    }
    first = {node: role for role, nodes in reversed(roles.items()) for node in nodes}
    returned = {tensor for graph in model.graphs for tensor in graph.outputs}
    return Recurrence(
        memory,
        _gate_inputs(gates, returned) - memory,
        {role: [n for n in model.nodes() if first[n] == role] for role in roles},
    )


def _gate_inputs(gates: list[Node], returned: set[Tensor]) -> set[Tensor]:
    def is_squashed(tensor: Tensor) -> bool:
        return tensor not in returned and all(
            node.op in ("LOGISTIC", "TANH") or (moves_values(node) and all(map(is_squashed, node.outputs)))
            for node in tensor.consumers
        )

    return {t for node in gates for t in node.present_inputs if t.producer and is_squashed(t)}


def _links(model: Model) -> list[list[Tensor]]:
    """Groups of tensors that hold the same values, or parts of them."""
    passages = [*variable_passages(model), *(each for node in model.nodes() for each in call_passages(node))]
    links = [[*each.arrivals, *each.departures] for each in passages]
    links += [state.ends for state in float_states(model)]
    links += [[*node.present_inputs, *node.outputs] for node in model.nodes() if moves_values(node)]
    return [[t for t in link if t.dtype is DType.FLOAT32 and not t.is_constant] for link in links]


def _spread(tensors: Iterable[Tensor], links: list[list[Tensor]]) -> set[Tensor]:
    found = set(tensors)
    while more := {tensor for link in links if not found.isdisjoint(link) for tensor in link} - found:
        found |= more
    return found
