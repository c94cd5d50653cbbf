"""The tensors at which a model is judged.

Most outputs are judged as they are. But behind a sort, an ARG_MAX or a detector's post-process, two close
scores that change places move whole rows, although nothing was lost. There the tensors in front are judged.

    boxes --+-> TFLite_Detection_PostProcess -> outputs        heads: boxes, scores
    scores -'
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from quantizer._evaluation.isolation import unconverted
from quantizer._evaluation.matching import variables
from quantizer._graph import EntryPoint, Graph, Model, Node, Tensor
from quantizer._graph.interface import entry_graphs
from quantizer._ops import Trait, has_trait, operators_with
from quantizer._ops.conversions import CONVERSIONS

_SELECTIONS = (
    *("ARG_MAX", "ARG_MIN", "TOPK_V2", "STABLEHLO_SORT", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"),
    "CUSTOM:TFLite_Detection_PostProcess",
)


@dataclass(frozen=True)
class Head:
    name: str
    tensor: Tensor
    position: int  # Among the outputs, which are followed by the `inner_tensors`.
    in_front_of: Node | None = None
    # An output behind a selection counts only in the samples where these indices are the float model's.
    indices: tuple[int, ...] = ()

    @property
    def producer(self) -> Node | None:
        """The operator that computed the values, before any change of layout."""
        node = self.tensor.producer
        while node and node.op in (*operators_with(Trait.LAYOUT), *CONVERSIONS):
            node = node.input(0).producer
        return node

    @property
    def origins(self) -> set[str]:
        """The operators that computed its parts, where it was put together from several."""
        nodes = _walk_back(self.tensor, operators_with(Trait.MOVES_DATA) | set(CONVERSIONS))
        tensors = (self.tensor, *(tensor for node in nodes for tensor in variables(node)))
        return {t.producer.op for t in tensors if t.producer and t.producer not in nodes and _is_real(t)}


def heads_of(entry: EntryPoint, *, looks_inside: bool = True) -> list[Head]:
    inner = inner_tensors(entry.graph) if looks_inside else []
    positions = {tensor: len(entry.outputs) + at for at, tensor in enumerate(inner)}
    heads: dict[object, Head] = {}
    for position, port in enumerate(entry.outputs):
        front, indices = _selected_from(entry.graph, port.tensor) if inner else ({}, [])
        for tensor, selection in front.items():
            if tensor not in map(unconverted, entry.graph.outputs):
                heads.setdefault(tensor, Head(tensor.name, tensor, positions[tensor], selection))
        is_judged = _is_real(port.tensor) and indices if front else port.tensor.dtype.numpy.kind in "biuf"
        if is_judged:
            heads[position] = Head(
                port.name, port.tensor, position, None, tuple(map(positions.__getitem__, indices))
            )
    return list(heads.values())


def inner_tensors(graph: Graph) -> list[Tensor]:
    """Those that the heads need beside the outputs. A model's quantized forms have them in the same order."""
    if all(map(_is_real, graph.outputs)) and not any(node.op in _SELECTIONS for node in graph.nodes):
        return []
    found = (_selected_from(graph, output) for output in graph.outputs)
    return list(dict.fromkeys(tensor for front, indices in found for tensor in (*front, *indices)))


def with_inner_outputs(model: Model) -> Model:
    """A copy that also returns its inner tensors, or the model itself if it has none."""
    if not any(map(inner_tensors, entry_graphs(model))):
        return model
    model = model.copy()
    for graph in entry_graphs(model):
        add_outputs(model, graph, inner_tensors(graph))
    return model


def add_outputs(model: Model, graph: Graph, tensors: list[Tensor]) -> None:
    added = tuple((f"inner#{at}", at) for at, _ in enumerate(tensors, len(graph.outputs)))
    graph.outputs = [*graph.outputs, *tensors]
    model.signatures = [
        replace(each, outputs=each.outputs + added) if each.graph is graph else each
        for each in model.signatures
    ]


def _selected_from(graph: Graph, output: Tensor) -> tuple[dict[Tensor, Node], list[Tensor]]:
    """The real tensors that an output is selected from, each with its reader, and the indices that select."""
    ancestors = _walk_back(
        output, {node.op for node in graph.nodes} - operators_with(Trait.MULTIPLIES_MATRICES)
    )
    selections = [node for node in ancestors if node.op in _SELECTIONS]
    if not (
        selections or _is_real(output)
    ):  # A threshold or a cast turns the smallest error into a whole one.
        selections = [n for n in ancestors if not has_trait(n, Trait.READS_SHAPE) and not _is_real(n.output)]
    behind = set(selections)
    for node in graph.nodes:
        if node in ancestors and any(tensor.producer in behind for tensor in node.present_inputs):
            behind.add(node)
    front = {
        tensor: node
        for node in ancestors
        if node in behind
        for tensor in map(unconverted, variables(node))
        if _is_real(tensor) and tensor.producer and tensor.producer not in behind
    }
    indices = [t for node in selections for t in node.outputs if not _is_real(t)]
    return front, indices if front and _is_real(output) else []


def _walk_back(tensor: Tensor, through: Iterable[str]) -> dict[Node, None]:
    """In an order that conversions on the way do not change."""
    operators, found, pending = set(through), dict[Node, None](), [tensor]
    while pending:
        node = pending.pop().producer
        if node and node not in found and node.op in operators and not node.bodies:
            found[node] = None
            pending += reversed(variables(node))
    return found


def _is_real(tensor: Tensor) -> bool:
    return tensor.is_quantized or tensor.dtype.numpy.kind == "f"
