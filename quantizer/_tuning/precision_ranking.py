"""Sets of operators to raise, each holding the one before, in the order of noise removed for the cost.

A tensor is only spared its rounding if its producer and all its readers are raised, so those go together.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from quantizer._graph import Model, Node, Tensor
from quantizer._interpreter.floats import is_activation
from quantizer._numerics import DType
from quantizer._ops import Trait, definition_of, has_trait
from quantizer._planning import Plan, precisions_for
from quantizer._planning.precision import computes_in_float
from quantizer._tuning.effects import Effects

Types = dict[Node, str]  # As a recipe names them.
_Change = dict[Node, DType]

# Against the same work in 8 bits. Float also makes the weights four times as large.
_PRICES = {8: 0.0, 16: 1.0, 32: 3.0}
_PRODUCTS_PER_VALUE = 16  # That take as long as reading and writing one value.


@dataclass(frozen=True, eq=False)
class _Move:
    nodes: tuple[Node, ...]
    bits: int
    noise: float  # What it removes.


def rank_precisions(model: Model, plan: Plan, effects: Effects) -> list[Types]:
    """`plan` is solved. The last rung has every operator as wide as it can be."""
    climb = _Climb(model, plan, effects)
    moves, rungs = list(climb.moves()), []
    near: dict[Node, list[_Move]] = {}
    for move in moves:
        for node in move.nodes:
            near.setdefault(node, []).append(move)

    def worth(move: _Move) -> float:
        change = climb.change_for(move)
        finished = {each for node in change for each in near[node] if climb.finishes(each, change)}
        return math.fsum(each.noise for each in finished) / climb.cost_of(change)

    worths = {move: worth(move) for move in moves if climb.change_for(move)}
    while worths:
        change = climb.change_for(max(worths, key=worths.__getitem__))
        climb.raised |= change
        rungs.append(dict(climb.raised))
        touched = {other for node in change for other in (node, *_neighbours(node))}
        for move in {each for node in touched for each in near.get(node, ())} & worths.keys():
            if climb.change_for(move):
                worths[move] = worth(move)
            else:
                del worths[move]
    if rest := climb.change_for(_Move(tuple(climb.options), 32, 0.0)):
        rungs.append(climb.raised | rest)
    return [{node: str(dtype) for node, dtype in rung.items()} for rung in rungs]


def _types_worth_having(node: Node, plan: Plan) -> list[DType]:
    """XNNPACK has no int16 kernels, and LiteRT's take over ten times as long as float.

    A dense layer loses less, since its time goes into reading weights, and int16 keeps those small.
    """
    types = precisions_for(node, plan)
    is_slow = plan.settings.target.uses_xnnpack and DType.FLOAT32 in types and types[0].bits == 8
    is_slow &= node.op != "FULLY_CONNECTED" and not any(tensor.is_variable for tensor in node.present_inputs)
    is_useless = is_slow or has_trait(node, Trait.NO_BETTER_IN_INT16)
    return [dtype for dtype in types if not (is_useless and dtype is DType.INT16)]


def _neighbours(node: Node) -> Iterator[Node]:
    yield from (tensor.producer for tensor in node.present_inputs if tensor.producer)
    yield from (reader for tensor in node.outputs for reader in tensor.consumers)


class _Climb:
    def __init__(self, model: Model, plan: Plan, effects: Effects) -> None:
        self._plan, self._effects = plan, effects
        self.options = {
            node: _types_worth_having(node, plan)
            for node in model.nodes()
            if node in plan.types and computes_in_float(node) and not plan.is_pinned(node)
        }
        self.raised: _Change = {}
        self._total_work = sum(map(self._work, self.options)) or 1.0

    def moves(self) -> Iterator[_Move]:
        for tensor, noise in self._effects.activations.items():
            nodes = tuple(node for node in dict.fromkeys(self._around(tensor)) if node in self.options)
            bits = min((self._type(node).bits for node in nodes), default=32)
            yield _Move(nodes, 2 * bits, noise)
            if bits == 8:  # Sixteen bits leave a little, which only float removes.
                yield _Move(nodes, 32, self._effects.in_int16[tensor])
        for node, noise in self._effects.weights.items():
            if node in self.options:
                yield _Move((node,), 32, noise)

    def change_for(self, move: _Move) -> _Change:
        change = {}
        for node in move.nodes:
            options = self.options[node] or [self._type(node)]
            dtype = next((each for each in options if each.bits >= move.bits), options[-1])
            if self._type(node).bits < min(move.bits, dtype.bits):
                change[node] = dtype
        return change

    def finishes(self, move: _Move, change: _Change) -> bool:
        missing = self.change_for(move)
        is_done = all(node in change and change[node].bits >= dtype.bits for node, dtype in missing.items())
        reaches = all(change.get(node, self._type(node)).bits >= move.bits for node in move.nodes)
        return bool(missing) and is_done and reaches

    def cost_of(self, change: _Change) -> float:
        """Half of it is a share of the model's work, and half a share of its operators."""

        def price(work: float) -> float:
            return work / self._total_work + 1 / len(self.options)

        cost = sum(
            (_PRICES[dtype.bits] - _PRICES[self._type(node).bits]) * price(self._work(node))
            for node, dtype in change.items()
        )
        edges = {t for node in change for t in (*node.present_inputs, *node.outputs) if is_activation(t)}
        conversions = math.fsum(
            (self._conversions(tensor, change) - self._conversions(tensor, {})) * price(self._size(tensor))
            for tensor in edges
        )
        return max(cost + conversions / 2, cost / 4)

    def _conversions(self, tensor: Tensor, change: _Change) -> int:
        ends = [tensor.producer, *tensor.consumers]
        return len({change.get(node, self._type(node)) if node else DType.FLOAT32 for node in ends}) - 1

    def _around(self, tensor: Tensor) -> Iterator[Node]:
        """Its producer and its readers. Those that only move its values hand it on to theirs."""
        if tensor.producer:
            yield tensor.producer
        for reader in tensor.consumers:
            yield reader
            if has_trait(reader, Trait.MOVES_DATA):
                for output in filter(is_activation, reader.outputs):
                    yield from self._around(output)

    def _type(self, node: Node) -> DType:
        return self.raised.get(node) or self._plan.types.get(node, DType.FLOAT32)

    def _size(self, tensor: Tensor) -> int:
        return self._effects.sizes.get(tensor) or math.prod(tensor.shape)

    def _work(self, node: Node) -> float:
        values = sum(map(self._size, node.outputs))
        stored = sum(math.prod(tensor.shape) for tensor in node.present_inputs if tensor.is_constant)
        if (roles := definition_of(node).weights) is None:
            return values + stored
        weights = node.input(roles.position).shape
        products = values * math.prod(weights) / max(weights[roles.channel_axis], 1)
        return values + stored + products / _PRODUCTS_PER_VALUE
