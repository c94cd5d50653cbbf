"""Moves a normalization's gain and offset into the layers that read it."""

from collections.abc import Container
from functools import cache

import numpy as np

from quantizer._graph import Buffer, Graph, Model, Node, Tensor
from quantizer._numerics import DType, Shape
from quantizer._ops import Trait, has_trait
from quantizer._passes.cleanup import remove_dead_code
from quantizer._passes.driver import run_passes
from quantizer._passes.editing import bypass, floats_in, is_plain_float
from quantizer._passes.targeting.normalization import centre_first


def is_dense_layer(node: Node) -> bool:
    """A FULLY_CONNECTED over its input's last axis, whose weights and bias can be edited."""
    if node.op != "FULLY_CONNECTED" or node.options.get("weights_format"):
        return False
    has_plain_operands = all(map(is_plain_float, node.present_inputs[1:])) and len(node.input(1).shape) == 2
    return has_plain_operands and node.input(0).dimensions[-1:] == node.input(1).shape[1:]


def is_rms_norm(node: Node) -> bool:
    """LiteRT's composite, whose second operand is the gain."""
    return node.options.get("name") == b"odml.rms_norm" and len(node.inputs) == 2


def channel_constant(node: Node, *operators: str) -> int | None:
    """The position of a constant with one value for each channel, in a MUL, an ADD or an RMS norm."""
    if not (node.op in operators or ("MUL" in operators and is_rms_norm(node))):
        return None
    width = node.output.dimensions[-1:]
    for at, (constant, other) in enumerate((node.present_inputs, node.present_inputs[::-1])):
        is_vector = is_plain_float(constant) and constant.shape[-1:] == width == (constant.value.size,)
        if is_vector and other.dimensions == node.output.dimensions and not other.is_constant:
            return None if node.options.get("fused_activation_function") else at
    return None


def value_readers(tensor: Tensor) -> list[Node]:
    return [node for node in tensor.consumers if not has_trait(node, Trait.READS_SHAPE)]


def put_gains_last(model: Model) -> None:
    """Keras multiplies the inverse root by the gain, where no layer could take it over.

    MUL(x - mean, MUL(inverse root, g))    =>    MUL(MUL(x - mean, inverse root), g)
    """
    run_passes(model, [centre_first, remove_dead_code])


def fold_gains(model: Model, spared: Container[Buffer]) -> None:
    """Weights that are `spared` stay as they are. Those that signatures share are still shared afterwards.

    x -> MUL(g) -> ADD(c) -> FULLY_CONNECTED(w, b)    =>    x -> FULLY_CONNECTED(w * g, b + w @ c)
    """

    @cache  # By the gain's values, of which each signature may have a copy.
    def scaled(weights: Buffer, shape: Shape, gain: bytes) -> Buffer:
        return Buffer.of(floats_in(weights, shape) * np.frombuffer(gain, np.float32), DType.FLOAT32)

    for graph in model.graphs:
        for node in graph.nodes:
            if node not in graph or (at := channel_constant(node, "MUL")) is None:
                continue
            gain, last = node.input(at), node
            if graph.consumer_count(node.output) == 1 and node.output.uses:
                (reader,) = node.output.consumers
                last = node if channel_constant(reader, "ADD") is None else reader
            layers = _only_layers_behind(graph, last.output)
            if not layers or any(each.input(1).buffer in spared for each in layers):
                continue
            if last is not node:
                _fold_offset(graph, last, node.output, layers)
            for layer in layers:
                weights = layer.input(1)
                buffer = scaled(weights.buffer, weights.shape, gain.value.tobytes())
                graph.set_input(layer, 1, weights.clone(buffer=buffer))
            if is_rms_norm(node):
                graph.set_input(node, at, Tensor.constant(gain.name, np.ones(gain.shape), DType.FLOAT32))
            else:
                bypass(graph, node, node.input(1 - at))


def _only_layers_behind(graph: Graph, tensor: Tensor) -> list[Node]:
    """Also behind reshapes that keep the channels. Empty if anything else needs the tensor's values."""
    layers = []
    for node in value_readers(tensor):
        if has_trait(node, Trait.RESHAPES) and node.output.dimensions[-1:] == tensor.dimensions[-1:]:
            found = _only_layers_behind(graph, node.output)
        else:
            found = [node] if is_dense_layer(node) else []
        if not found or tensor in graph.outputs:
            return []
        layers += found
    return layers


def _fold_offset(graph: Graph, addition: Node, source: Tensor, layers: list[Node]) -> None:
    offset = next(tensor for tensor in addition.present_inputs if tensor is not source).value.ravel()
    for layer in layers:
        bias = layer.optional_input(2)
        values = layer.input(1).value @ offset + (bias.value.ravel() if bias else 0)
        graph.set_input(layer, 2, Tensor.constant(f"{layer.name}/bias", values, DType.FLOAT32))
        layer.version = None
    bypass(graph, addition, source)
