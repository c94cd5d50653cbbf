"""Inlines the composites that litert-torch writes around normalizations and attention.

Only a float delegate gains from knowing what they are, and they hide their steps from passes and methods.

    x -> COMPOSITE{MUL -> MEAN -> RSQRT -> MUL} -> y    =>    x -> MUL -> MEAN -> RSQRT -> MUL -> y
"""

from quantizer._graph import Graph, Model, Node
from quantizer._graph.model import copy_graph
from quantizer._ops import Trait, has_trait
from quantizer._ops.control import call_passages
from quantizer._passes.driver import run_passes


def inline_composites(model: Model) -> None:
    called = _called(model)
    if run_passes(model, [_inline_all]):
        kept = {model.graphs[0], *(signature.graph for signature in model.signatures)}
        while unused := called.intersection(model.graphs) - _called(model) - kept:
            model.graphs[:] = [graph for graph in model.graphs if graph not in unused]


def _called(model: Model) -> set[Graph]:
    return {body for node in model.nodes() for body in node.called_graphs()}


def _inline_all(graph: Graph) -> bool:
    calls = [node for node in graph.nodes if node.op == "STABLEHLO_COMPOSITE" and _is_worth_inlining(node)]
    for call in calls:
        _inline(graph, call)
    return bool(calls)


def _is_worth_inlining(call: Node) -> bool:
    list(call_passages(call))  # Refuses a body that does not fit the call.
    body = call.body("decomposition_subgraph_index")
    computes_results = len({t for t in body.outputs if t.producer}) == len(body.outputs)
    return computes_results and any(has_trait(n, Trait.SUMS) or n.op == "SOFTMAX" for n in body.nodes)


def _inline(graph: Graph, call: Node) -> None:
    body = copy_graph(call.body("decomposition_subgraph_index"))
    outer = dict(zip([*body.inputs, *body.outputs], [*call.present_inputs, *call.outputs], strict=True))
    for tensor in body.tensors:
        tensor.name = f"{call.name}/{tensor.name}"
    for node in body.nodes:
        body.remove(node)
        node.inputs = tuple(tensor and outer.get(tensor, tensor) for tensor in node.inputs)
        node.outputs = tuple(outer.get(tensor, tensor) for tensor in node.outputs)
        graph.add(node, before=call)
    graph.remove(call)
