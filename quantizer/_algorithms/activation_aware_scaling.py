"""AWQ (Lin et al., 2024) and SmoothQuant: a layer's loud inputs shrink, and their weights grow.

    MUL(g) -> FULLY_CONNECTED(w)    =>    MUL(g / s) -> FULLY_CONNECTED(w * s)

The constants in front take the factors, so no operator is added, but for a MUL behind a table that shares
the layer's weights.
"""

from collections import defaultdict
from functools import cache

import numpy as np

from quantizer._algorithms.algorithm import Algorithm, Applied
from quantizer._algorithms.candidate import Candidate
from quantizer._algorithms.context import Context
from quantizer._graph import Buffer, Graph, Model, Node, Tensor, Use
from quantizer._interpreter.lockstep import Runs, interpret
from quantizer._numerics import Array, DType, Shape
from quantizer._ops import Trait, has_trait
from quantizer._passes.editing import floats_in
from quantizer._passes.norm_gains import channel_constant, is_dense_layer, put_gains_last, value_readers
from quantizer._passes.rotation import table_position
from quantizer._planning.weight_formats import choose_weight_formats

# With 8 bits the weights and the inputs are rounded alike. With 4, the weights can take less of the burden.
_STRENGTHS = {DType.INT8: 0.5, DType.INT4: 0.25}
_QUIETEST = 0.1  # Of the median channel. One that was silent in the samples may not be so in use.


def scale_inputs(candidate: Candidate, context: Context) -> Applied:
    candidate = candidate.copy()
    model, formats = candidate.model, candidate.plan.fresh()
    put_gains_last(model)
    choose_weight_formats(model, formats)
    graphs = {node: graph for graph in model.graphs for node in graph.nodes}
    readers: dict[Buffer | None, list[Node]] = defaultdict(list)
    for node in graphs:
        for tensor in node.present_inputs:
            readers[tensor.buffer].append(node)

    absorbers: dict[Node, list[Use]] = {}
    for weights, nodes in readers.items():
        layers = [node for node in nodes if table_position(node) is None]
        is_wanted = all(
            node in formats.weights and formats.weights[node].dtype in _STRENGTHS for node in layers
        )
        if is_wanted and all(is_dense_layer(node) and node.input(1).buffer is weights for node in layers):
            found = {node: _absorbers(graphs[node], node.input(0)) for node in layers}
            absorbers |= found if all(found.values()) else {}

    energies = _input_energies(model, context, absorbers)
    for weights, energy in energies.items():
        layers = [node for node in readers[weights] if node in absorbers]
        factors = _factors(energy, layers[0].input(1).value, _STRENGTHS[formats.weights[layers[0]].dtype])
        _rescale(readers[weights], absorbers, graphs, factors)
    return Applied(candidate if energies else None)


def _absorbers(graph: Graph, tensor: Tensor) -> list[Use]:
    """The constants to divide, for the tensor to be divided and nothing else. Empty if there are none."""
    node, is_shared = tensor.producer, len(value_readers(tensor)) > 1 or tensor in graph.outputs
    if not node or is_shared or node.options.get("fused_activation_function"):
        return []
    if is_dense_layer(node):
        return [Use(node, at) for at in (1, 2) if node.optional_input(at)]
    if (at := channel_constant(node, "MUL")) is not None:
        return [Use(node, at)]
    if (at := channel_constant(node, "ADD")) is not None:
        return (before := _absorbers(graph, node.input(1 - at))) and [*before, Use(node, at)]
    if node.op == "MUL" and node.input(0) is not node.input(1):
        sources = node.present_inputs  # Either side of a gate will do.
    else:
        sources = [node.input(0)] if has_trait(node, Trait.RESHAPES) else []
    found = (_absorbers(graph, each) for each in sources if each.dimensions[-1:] == tensor.dimensions[-1:])
    return next(filter(None, found), [])


def _input_energies(
    model: Model, context: Context, layers: dict[Node, list[Use]]
) -> dict[Buffer | None, Array]:
    energies: dict[Buffer | None, Array] = {}

    def measure(graph: Graph, node: Node, exact: Runs, _: Runs) -> None:
        for run in range(len(exact.frames)):
            rows = exact.read(node, node.input(0), run).reshape(-1, node.input(1).shape[1])
            weights = node.input(1).buffer
            energies[weights] = energies.get(weights, 0) + np.square(rows).sum(0, np.float64)

    interpret(model, context.quick().samples, None, measure, layers)
    return {key: energy for key, energy in energies.items() if 0 < np.median(energy) <= energy.sum() < np.inf}


def _factors(energy: Array, weights: Array, strength: float) -> Array:
    inputs, columns = (
        np.sqrt(each + _QUIETEST**2 * np.median(each) + 1e-30)
        for each in (energy, np.einsum("ij,ij->j", weights, weights))
    )
    factors = (inputs / columns) ** strength
    return np.asarray(factors / np.median(factors), np.float32)


def _rescale(
    readers: list[Node], absorbers: dict[Node, list[Use]], graphs: dict[Node, Graph], factors: Array
) -> None:
    @cache  # What was shared stays shared.
    def scaled(buffer: Buffer, shape: Shape, axis: int, power: int) -> Buffer:
        along = factors if axis else factors[:, None]
        return Buffer.of(floats_in(buffer, shape) * along**power, DType.FLOAT32)

    @cache
    def scaled_tensor(old: Tensor, axis: int, power: int) -> Tensor:
        return old.clone(buffer=scaled(old.buffer, old.shape, axis, power))

    def edit(node: Node, position: int, axis: int, power: int) -> None:
        graphs[node].set_input(node, position, scaled_tensor(node.input(position), axis, power))

    for reader in readers:
        edit(reader, 1 if (table := table_position(reader)) is None else table, -1, 1)
        if table is not None:
            _divide_result(graphs[reader], reader, factors)
        for node, position in absorbers.get(reader, ()):
            edit(node, position, 0 if (node.op, position) == ("FULLY_CONNECTED", 1) else -1, -1)


def _divide_result(graph: Graph, lookup: Node, factors: Array) -> None:
    result = lookup.output
    rows = result.clone(name=f"{result.name}/scaled")
    graph.rewire(lookup, outputs=[rows])
    inverse = Tensor.constant(f"{result.name}/factors", 1 / factors, DType.FLOAT32)
    graph.add_after(Node("MUL", (rows, inverse), (result,), {"fused_activation_function": 0}), lookup)


ACTIVATION_AWARE_SCALING = Algorithm("activation-aware scaling", scale_inputs)
