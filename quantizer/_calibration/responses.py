"""What a float model's layers make of a few samples, channel by channel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from quantizer._graph import EntryPoint, Graph, Model, Node, Tensor
from quantizer._numerics import Array
from quantizer._ops import definition_of
from quantizer._ops.integer import fused_activation
from quantizer._runtime import Executor
from quantizer._runtime.constants import is_static, static_value
from quantizer._runtime.litert import lending_backend

_CLASS_CURVES = ("SOFTMAX", "LOG_SOFTMAX")
_RESHAPES = ("RESHAPE", "SQUEEZE")


@dataclass(frozen=True)
class Response:
    """To one sample."""

    layers: list[Array]  # For each, the mean and the variance of each channel, in front of its activation.
    peaks: list[float]  # For each layer, the largest magnitude.
    scores: Array | None  # The only output if it is a vector, or what its SOFTMAX reads.


class ResponseMeter:
    def __init__(self, model: Model, entry: EntryPoint) -> None:
        """The model is edited."""
        layers = [node for node in entry.graph.nodes if _is_layer(node)]
        for node in layers:
            _split_activation(entry.graph, node)
        self.biases = [_bias(node) for node in layers]
        scores, self.has_logits = _scores(entry.graph)
        self._layers, self._scores = [node.output for node in layers], scores
        self._moments: dict[Tensor, Array] = {}
        self._peaks: dict[Tensor, float] = {}
        self._last_scores: Array | None = None
        observers = {tensor: partial(self._see, tensor) for tensor in filter(None, (*self._layers, scores))}
        self._run = Executor(model, [lending_backend(model)], dict(observers)).runner(entry)

    def response_to(self, inputs: Sequence[Array]) -> Response:
        self._run(inputs)
        moments = [self._moments[tensor] for tensor in self._layers]
        return Response(moments, [self._peaks[tensor] for tensor in self._layers], self._last_scores)

    def _see(self, tensor: Tensor, values: Array) -> None:
        rows = np.atleast_2d(values)
        rows = rows.reshape(-1, rows.shape[-1])
        if tensor is self._scores:
            is_one_vector = (rows == rows[:1]).all()  # A fixed batch is filled with one sample.
            vector = rows[0].astype(np.float64)
            if self.has_logits and len(vector) == 1:
                vector = np.append(vector, 0)  # A LOGISTIC is a SOFTMAX against a class whose logit is 0.
            self._last_scores = vector if is_one_vector and len(vector) > 1 else None
        self._peaks[tensor] = float(max(rows.max(), -rows.min()))
        weights = np.full(len(rows), 1 / len(rows), rows.dtype)  # A product is far faster than mean().
        with np.errstate(all="ignore"):
            mean = weights @ rows
            centred = rows - mean
            self._moments[tensor] = np.array([mean, weights @ np.square(centred, out=centred)], np.float64)


def _is_layer(node: Node) -> bool:
    roles = definition_of(node).weights
    return bool(roles and is_static(node.input(roles.position)) and not node.output.is_quantized)


def _bias(node: Node) -> Array | float:
    roles = definition_of(node).weights
    bias = node.optional_input(roles.bias_position) if roles else None
    return static_value(bias).astype(np.float64) if bias and is_static(bias) else 0.0


def _split_activation(graph: Graph, node: Node) -> None:
    """CONV_2D(relu)    =>    CONV_2D -> RELU"""
    if clamp := fused_activation(node):
        result, bare = node.output, node.output.clone(name=f"{node.name}/bare")
        node.options["fused_activation_function"] = 0
        graph.rewire(node, outputs=[bare])
        graph.add_after(Node(clamp.name, (bare,), (result,)), node)


def _scores(graph: Graph) -> tuple[Tensor | None, bool]:
    if len(graph.outputs) != 1 or graph.outputs[0].dtype.numpy.kind != "f":
        return None, False
    node = graph.outputs[0].producer
    while node and node.op in _RESHAPES:
        node = node.input(0).producer
    if node and (node.op in _CLASS_CURVES or (node.op == "LOGISTIC" and node.output.shape[-1:] == (1,))):
        return node.input(0), True
    return graph.outputs[0], False
