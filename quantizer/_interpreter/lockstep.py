"""Takes all samples through a model together, one operator at a time: exactly, and as if quantized.

A loop or a variable makes one run depend on the whole of another, so those cannot go in step. The float
model therefore runs first, and records what each call and each variable gives. Every call of a body then
counts as a sample of that body.
"""

import math
from collections import deque
from collections.abc import Callable, Container, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from quantizer._data import Sample
from quantizer._graph import Graph, Model, Node, Tensor
from quantizer._interpreter.floats import blanks, by_graph, bytes_of, entry_of, variables
from quantizer._interpreter.interpreter import Frame, Interpreter
from quantizer._numerics import Array
from quantizer._ops.control import ACCESSES
from quantizer._ops.recurrent import takes_one_step
from quantizer._planning import Plan
from quantizer._runtime import Executor, LiteRTBackend
from quantizer._runtime.constants import expands_constant

_MOST_VALUES = 64_000_000  # Held at once, at five bytes each. Large tensors leave room for fewer samples.
_MOST_CALLS = 2048  # Of one body.
_WORTH_SHARING = 4_000_000  # Bytes of activations that an operator has yet to go through.


@dataclass(frozen=True)
class Runs:
    """The runs of one graph, which have all reached the same operator."""

    interpreter: Interpreter
    frames: list[Frame]

    def read(self, node: Node, tensor: Tensor, run: int) -> Array:
        return self.interpreter.read(node, tensor, self.frames[run])

    def advance(self, node: Node, spent: Sequence[Tensor], waiting: deque[Frame] | None = None) -> None:
        """Threads with an interpreter each can share the runs that are `waiting`."""
        waiting = deque(self.frames) if waiting is None else waiting
        for frame in _taken_from(waiting):
            self.interpreter.run([node], frame)
            for tensor in spent:
                del frame[tensor]
        self.interpreter.release(node)


def _taken_from(waiting: deque[Frame]) -> Iterator[Frame]:
    with suppress(IndexError):
        while True:
            yield waiting.popleft()


Visit = Callable[[Graph, Node, Runs, Runs], None]  # Gets the exact runs, and then the quantized ones.


def interpret(
    model: Model, samples: Sequence[Sample], plan: Plan | None, visit: Visit, layers: Container[Node]
) -> None:
    """`visit` comes before each of the `layers`. Constants that it changes count only in the quantized runs.

    Without a plan, it gets the exact runs twice.
    """
    nodes = {graph: _leading_to(graph, layers) for graph in model.graphs}
    recorded = {node for node in model.nodes() if _is_recorded(node, layers)}
    with ThreadPoolExecutor(1, initializer=np.seterr, initargs=("ignore",)) as helper:
        for graph, given in _given_values(model, samples, nodes, recorded, plan).items():
            exact = _runs(Interpreter(), given)
            quantized = _runs(Interpreter(plan), given) if plan else exact
            originals = {node: node.clone() for node in nodes[graph] if node not in recorded}
            last_readers = {tensor: node for node in originals for tensor in variables(node)}
            for node, original in originals.items():
                if expands_constant(node):
                    continue
                if node in layers:
                    visit(graph, node, exact, quantized)
                if not any(tensor in last_readers for tensor in node.outputs):
                    continue
                spent = [tensor for tensor in variables(node) if last_readers[tensor] is node]
                waiting = deque(exact.frames)
                in_float = helper.submit(exact.advance, original, spent, waiting)
                if plan:
                    quantized.advance(node, spent)
                if _is_worth_sharing(original, len(waiting)):
                    Runs(Interpreter(), exact.frames).advance(original, spent, waiting)
                in_float.result()


def _leading_to(graph: Graph, layers: Container[Node]) -> list[Node]:
    """Nothing else needs to run. The logits of a language model would fill the memory."""
    needed: dict[Node, None] = {}
    for node in reversed(graph.nodes):
        if node in layers or any(use.node in needed for tensor in node.outputs for use in tensor.uses):
            needed[node] = None
    return list(reversed(needed))


def _is_worth_sharing(node: Node, runs: int) -> bool:
    """A second thread needs a kernel of its own, with a copy of the weights."""
    weights = sum(bytes_of(tensor) for tensor in node.present_inputs if tensor.is_constant)
    return runs * sum(map(bytes_of, [*variables(node), *node.outputs])) > _WORTH_SHARING + 8 * weights


def _runs(interpreter: Interpreter, given: list[dict[Tensor, Array]]) -> Runs:
    frames: list[Frame] = [{} for _ in given]
    for frame, arrays in zip(frames, given, strict=True):
        for tensor, values in arrays.items():
            interpreter.write(tensor, values, frame)
    return Runs(interpreter, frames)


def _is_recorded(node: Node, layers: Container[Node]) -> bool:
    if node.op == "STABLEHLO_COMPOSITE":  # With nothing to visit inside, it is an operator like any other.
        inner = (each for body in node.called_graphs() for each in body.nodes)
        return any(each in layers or _is_recorded(each, layers) for each in inner)
    return bool(node.bodies) or node.op in (*ACCESSES, "VAR_HANDLE") or takes_one_step(node)


def _given_values(
    model: Model,
    samples: Sequence[Sample],
    nodes: dict[Graph, list[Node]],
    recorded: set[Node],
    plan: Plan | None,
) -> dict[Graph, list[dict[Tensor, Array]]]:
    """For each run of each graph, the tensors that its operators do not compute in step."""
    entries = {}
    for graph, own in by_graph(model, samples).items():
        # A KV cache that the samples share takes no memory, unless each run gets a quantized copy.
        free = {graph.inputs[at] for at in own[0].shared} - set(plan.stored if plan else ())
        sizes = (array.size for t, array in zip(graph.inputs, own[0].arrays, strict=True) if t not in free)
        entries[graph] = own[: _room(graph, nodes[graph], sum(sizes), free)]
    if not recorded:
        return {
            graph: [dict(zip(graph.inputs, each.arrays, strict=True)) | blanks(graph) for each in own]
            for graph, own in entries.items()
        }
    records: dict[Graph, dict[Tensor, _Record]] = {}
    for graph in model.graphs:
        given = [*graph.inputs, *(t for node in graph.nodes if node in recorded for t in node.outputs)]
        room = max(len(entries.get(graph, ())), min(_room(graph, nodes[graph]), _MOST_CALLS))
        records[graph] = {tensor: _Record(room) for tensor in given if tensor.dtype.has_numpy}
    observers = {tensor: record.add for each in records.values() for tensor, record in each.items()}
    executor = Executor(model, [LiteRTBackend(forgetful=True)], dict(observers))
    chosen = {id(sample) for own in entries.values() for sample in own}
    for sample in (sample for sample in samples if id(sample) in chosen):
        executor.call(entry_of(model, sample).graph, sample.arrays)
    return {
        graph: [dict(zip(own, arrays, strict=True)) | blanks(graph) for arrays in runs]
        for graph, own in records.items()
        if (runs := list(zip(*(record.arrays for record in own.values()), strict=True)))
    }


class _Record:
    """An even draw from the values that a tensor takes. Those of one graph all keep the same runs."""

    def __init__(self, room: int) -> None:
        self.arrays: list[Array] = []
        self._room, self._seen, self._generator = room, 0, np.random.default_rng(0)

    def add(self, values: Array) -> None:
        self._seen += 1
        if self._seen <= self._room:
            self.arrays.append(values)
        elif (at := int(self._generator.integers(self._seen))) < self._room:
            self.arrays[at] = values


def _room(
    graph: Graph, nodes: list[Node], input_size: int | None = None, free: Container[Tensor] = ()
) -> int:
    """How many runs fit in memory. Stored shapes may be placeholders, for inputs larger than they say."""
    last_readers = {tensor: node for node in nodes for tensor in variables(node)}
    stored = alive = widest = sum(math.prod(tensor.shape) for tensor in graph.inputs if tensor not in free)
    for node in nodes:
        alive += sum(
            math.prod(t.shape) for t in node.outputs if t in last_readers and not expands_constant(node)
        )
        alive -= sum(
            math.prod(tensor.shape)
            for tensor in variables(node)
            if last_readers[tensor] is node and tensor not in free
        )
        widest = max(widest, alive)
    return max(_MOST_VALUES // max(widest * (input_size or stored) // max(stored, 1), 1), 1)
