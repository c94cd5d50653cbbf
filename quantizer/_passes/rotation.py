"""Turns the channels of a transformer's tensors by a Hadamard matrix H, which spreads their outliers.

    FULLY_CONNECTED(v) -> ADD -> norm -> FULLY_CONNECTED(w)
    =>
    FULLY_CONNECTED(H @ v) -> ADD -> norm -> FULLY_CONNECTED(w @ H)

H is orthogonal and its rows sum to 1, so it changes neither the length nor the mean of a token's vector, and
RMS and layer normalization are blind to it. It is its own inverse. It acts on blocks of channels, so that
a small layer can turn a tensor where no weights can, as behind a table that the head shares.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator
from functools import cache, reduce

import numpy as np

from quantizer._graph import Buffer, Graph, Model, Node, Tensor, Use
from quantizer._numerics import DType, Shape
from quantizer._ops import Trait, has_trait
from quantizer._passes.editing import floats_in, is_plain_float, reshape_node, shape_node
from quantizer._passes.norm_gains import is_dense_layer, is_rms_norm

ROTATED = "/rotated"  # Ends the name of a tensor that no longer holds the float model's values.
_MOST_ADDED_WORK = 0.02  # As a share of the products in the layers whose weights are turned.

# An operand, a result, or one axis of a matrix of weights.
_Port = Use | Tensor | tuple[Buffer | None, int]


def table_position(node: Node) -> int | None:
    """For an operator that looks up rows of a float matrix."""
    at = {"EMBEDDING_LOOKUP": 1, "GATHER": 0}.get(node.op)
    if at is None or node.options.get("axis") or node.options.get("batch_dims"):
        return None
    return at if is_plain_float(node.input(at)) and len(node.input(at).shape) == 2 else None


def rotate(model: Model, block: int) -> list[Node]:
    """`block` is a power of 4. Gives the layers that it added."""
    links = [
        link for graph in model.graphs for node in graph.nodes for link in _links(graph, node, block) if link
    ]
    blind = {port for link in links for port in link}
    outputs = {tensor for graph in model.graphs for tensor in graph.outputs}

    def crossings(tensor: Tensor) -> int:
        return (tensor not in blind) + any(use not in blind for use in tensor.uses)

    turned: set[Tensor] = set()
    for space in _spaces(links):
        fits = all(_width(t) % block == 0 and t not in outputs for t in space)
        added = sum(math.prod(tensor.shape) * crossings(tensor) for tensor in space) * block
        is_read = any(is_dense_layer(node) for tensor in space for node in tensor.consumers)
        if fits and is_read and added < _MOST_ADDED_WORK * _products_at(space):
            turned.update(space)

    rotator = _Rotator(block)
    for graph in model.graphs:
        own = [tensor for tensor in graph.tensors if tensor in turned]
        for node in graph.nodes:
            rotator.turn_constants(graph, node, turned, blind)
        for tensor in own:
            rotator.bridge(graph, tensor, blind)
    return rotator.layers


def _width(tensor: Tensor) -> int:
    return tensor.dimensions[-1] if tensor.dimensions else 1


def _products_at(space: list[Tensor]) -> int:
    nodes = dict.fromkeys(node for tensor in space for node in (tensor.producer, *tensor.consumers))
    layers = (node for node in nodes if node and is_dense_layer(node))
    return sum(math.prod(node.input(0).shape) * node.input(1).shape[0] for node in layers)


def _links(graph: Graph, node: Node, block: int) -> Iterator[list[_Port]]:
    """Groups of a node's operands and results that may be turned, if all of a group are."""
    if node.op == "SHAPE":
        yield [Use(node, 0)]
    if len(node.outputs) != 1 or node.output.dtype is not DType.FLOAT32:
        return
    result, is_linear = node.output, not node.options.get("fused_activation_function")
    wide = [Use(node, at) for at, t in enumerate(node.inputs) if t and _width(t) != 1]
    if is_dense_layer(node):
        yield [Use(node, 0), (node.input(1).buffer, 1)]
        if is_linear:
            yield [result, (node.input(1).buffer, 0)]
    elif (at := table_position(node)) is not None:
        yield [result, (node.input(at).buffer, 1)]
    elif not is_linear:
        return
    elif node.op in ("ADD", "SUB"):
        if all(is_plain_float(t) or not t.is_constant for t in node.present_inputs):
            yield [result, *(use for use in wide if not node.input(use.position).is_constant)]
    elif _sums_channels(node) or (_squares(node, len(wide)) and _is_only_summed(graph, result)):
        yield [use for use in wide if node.input(use.position).dtype is DType.FLOAT32]
    elif node.op == "BATCH_MATMUL":
        if not node.options.get("adj_y") and not node.input(1).is_constant:
            yield [Use(node, 1), result]
    elif node.op == "MUL" or (node.op == "DIV" and wide == [Use(node, 0)]):
        if len(wide) == 1 and not node.input(wide[0].position).is_constant:
            yield [wide[0], result]
    elif _keeps_channels(node) and _width(node.input(0)) % block == _width(result) % block == 0:
        yield [Use(node, 0), result]


def _sums_channels(node: Node) -> bool:
    if node.op not in ("MEAN", "SUM") or not node.input(1).is_constant:
        return False
    return bool(np.isin(node.input(1).value, (-1, len(node.input(0).shape) - 1)).any())


def _squares(node: Node, wide_operands: int) -> bool:
    if node.op == "POW":
        return is_plain_float(node.input(1)) and node.input(1).value.ravel().tolist() == [2]
    if node.op == "MUL":
        return node.input(0) is node.input(1)
    return node.op in ("SQUARE", "SQUARED_DIFFERENCE") and wide_operands == 1


def _is_only_summed(graph: Graph, tensor: Tensor) -> bool:
    return tensor not in graph.outputs and all(map(_sums_channels, tensor.consumers))


def _keeps_channels(node: Node) -> bool:
    if not node.inputs or node.input(0).is_constant:
        return False
    if is_rms_norm(node):
        return is_plain_float(gain := node.input(1)) and bool((gain.value == 1).all())
    if node.op == "TRANSPOSE":
        return (order := node.input(1)).is_constant and order.value[-1] in (-1, order.value.size - 1)
    if node.op in ("SLICE", "BROADCAST_TO"):
        return _width(node.input(0)) == _width(node.output)
    return has_trait(node, Trait.RESHAPES)


def _spaces(links: list[list[_Port]]) -> Iterator[list[Tensor]]:
    """Tensors that can only be turned together."""
    neighbours: dict[Hashable, list[Hashable]] = defaultdict(list)
    for link in links:
        first, *others = (port.node.input(port.position) if isinstance(port, Use) else port for port in link)
        neighbours[first] += others
        for other in others:
            neighbours[other].append(first)
    while neighbours:
        space, pending = [], [next(iter(neighbours))]
        while pending:
            if (following := neighbours.pop(member := pending.pop(), None)) is None:
                continue
            pending += following
            if isinstance(member, Tensor):
                space.append(member)
        yield space


class _Rotator:
    def __init__(self, block: int) -> None:
        of_four = (np.ones((4, 4), np.float32) - 2 * np.eye(4, dtype=np.float32)) / 2
        self._matrix = reduce(np.kron, [of_four] * round(math.log(block, 4)))
        self._buffer = Buffer.of(self._matrix, DType.FLOAT32)
        self._turned = cache(self._turn)  # What was shared stays shared.
        self._tensors: dict[tuple[Tensor, tuple[int, ...]], Tensor] = {}
        self.layers: list[Node] = []

    def turn_constants(self, graph: Graph, node: Node, turned: set[Tensor], blind: set[_Port]) -> None:
        writes = any(tensor in turned and tensor in blind for tensor in node.outputs)
        if is_dense_layer(node):
            axes = {1: (0,) * writes + (1,) * (node.input(0) in turned), 2: (-1,) * writes}
        elif writes and (at := table_position(node)) is not None:
            axes = {at: (1,)}
        else:
            adds = writes and node.op in ("ADD", "SUB")
            axes = {at: (-1,) for at in (0, 1) if adds and _width(node.input(at)) != 1}
        for at, own in axes.items():
            if own and (constant := node.optional_input(at)) and constant.is_constant:
                buffer = self._turned(constant.buffer, constant.shape, own)
                tensor = self._tensors.setdefault((constant, own), constant.clone(buffer=buffer))
                graph.set_input(node, at, tensor)

    def _turn(self, buffer: Buffer, shape: Shape, axes: tuple[int, ...]) -> Buffer:
        values, block = floats_in(buffer, shape), len(self._matrix)
        for axis in axes:
            if axis == 0:
                values = self._matrix @ values.reshape(-1, block, shape[1])
            else:
                values = values.reshape(-1, block) @ self._matrix
        return Buffer.of(values, DType.FLOAT32)

    def bridge(self, graph: Graph, tensor: Tensor, blind: set[_Port]) -> None:
        """Operators that would notice the rotation write and read the tensor as it was."""
        uses = list(tensor.uses)
        noticing, plain = [use for use in uses if use not in blind], tensor.clone()
        if tensor in blind:
            tensor.name += ROTATED
            if noticing:
                self._add_layer(graph, tensor, plain, tensor.producer)
            moved = noticing
        else:
            plain.name += ROTATED
            self._add_layer(graph, tensor, plain, tensor.producer)
            moved = [use for use in uses if use in blind]
        for node, position in moved:
            graph.set_input(node, position, plain)

    def _add_layer(self, graph: Graph, source: Tensor, target: Tensor, after: Node | None) -> None:
        """source -> RESHAPE -> FULLY_CONNECTED(H) -> RESHAPE -> target"""
        block = len(self._matrix)
        shape = (math.prod(source.shape) // block, block)
        signature = (-1, block) if -1 in source.dimensions else None
        blocks, turned = (
            Tensor(f"{target.name}/{name}", DType.FLOAT32, shape, signature)
            for name in ("blocks", "hadamard")
        )
        weights = Tensor("hadamard", DType.FLOAT32, (block, block), buffer=self._buffer)
        options = {"fused_activation_function": 0, "keep_num_dims": False}
        self.layers.append(layer := Node("FULLY_CONNECTED", (blocks, weights, None), (turned,), options))
        back = [reshape_node(turned, target, target.dimensions)]
        if target.dimensions.count(-1) > 1:  # A RESHAPE works out one size at most.
            measure = shape_node(source, f"{target.name}/shape")
            back = [measure, Node("RESHAPE", (turned, measure.output), (target,))]
        for node in (reshape_node(source, blocks, blocks.dimensions), layer, *back):
            after = graph.add_after(node, after)
