"""Rewrites that give a float model the form that the integer kernels need."""

import numpy as np

from quantizer._graph import Buffer, Graph, Model, Node, Tensor
from quantizer._graph.model import copy_graph
from quantizer._numerics import DType
from quantizer._ops import definition_of
from quantizer._ops.integer import FUSED_TANH, fused_activation
from quantizer._passes.editing import is_plain_float, private_producer, replace_node


def split_concatenation_activations(graph: Graph) -> bool:
    """XNNPACK ignores this fused activation, and the builtin kernels refuse it.

    CONCATENATION(relu)    =>    CONCATENATION -> RELU
    """
    changed = False
    for node in graph.nodes:
        code = node.options.get("fused_activation_function")
        if node.op != "CONCATENATION" or not code:
            continue
        clamp, result = fused_activation(node), node.output
        if clamp or code == FUSED_TANH:
            joined = result.clone(name=f"{result.name}/joined")
            node.options["fused_activation_function"] = 0
            graph.rewire(node, outputs=[joined])
            graph.add_after(Node(clamp.name if clamp else "TANH", (joined,), (result,)), node)
            changed = True
    return changed


def add_missing_biases(graph: Graph) -> bool:
    """CONV_2D(w)    =>    CONV_2D(w, zeros)"""
    changed = False
    for node in graph.nodes:
        roles = definition_of(node).weights
        if not roles or not roles.needs_bias or node.optional_input(roles.bias_position):
            continue
        if node.output.dtype is DType.FLOAT32:
            zeros = np.zeros(node.input(roles.position).shape[roles.channel_axis])
            graph.set_input(
                node, roles.bias_position, Tensor.constant(f"{node.name}/bias", zeros, DType.FLOAT32)
            )
            changed = True
    return changed


def densify_weights(graph: Graph) -> bool:
    """XNNPACK refuses or misreads sparse weights that are also compressed. They keep their type.

    sparse -> [DENSIFY] -> reader    =>    dense -> reader
    """
    changed = False
    for node in graph.nodes:
        if node.op == "DENSIFY" and node.input(0).is_constant and node.output not in graph.outputs:
            graph.remove(node)
            node.output.buffer, node.output.sparsity = Buffer.of(node.input(0).value, node.output.dtype), None
            changed = True
    for tensor in graph.tensors:
        if tensor.sparsity and tensor.is_constant and all(map(_takes_dense_weights, tensor.consumers)):
            tensor.buffer, tensor.sparsity = Buffer.of(tensor.value, tensor.dtype), None
            changed = True
    return changed


def _takes_dense_weights(node: Node) -> bool:
    return node.op == "DEQUANTIZE" or definition_of(node).constraint is not None


def lower_for_int16(graph: Graph) -> bool:
    """The steps of a normalization that have no int16 kernel, in terms of those that have one.

    SQUARED_DIFFERENCE(a, b)    =>    d = SUB(a, b);  MUL(d, d)
    SQUARE(a),  POW(a, 2)       =>    MUL(a, a)
    DIV(a, SQRT(v))             =>    MUL(a, RSQRT(v))
    DIV(a, constant)            =>    MUL(a, 1 / constant)
    """
    changed = False
    for node in graph.nodes:
        if not node.outputs or node.output.dtype is not DType.FLOAT32:
            continue
        if node.op == "SQUARED_DIFFERENCE":
            difference = node.output.clone(name=f"{node.name}/difference")
            subtract = Node("SUB", node.inputs, (difference,))
            replace_node(graph, node, subtract, Node("MUL", (difference, difference), node.outputs))
        elif is_square(node) and node.op != "MUL":
            replace_node(graph, node, Node("MUL", (node.input(0), node.input(0)), node.outputs))
        elif node.op == "DIV" and (root := private_producer(graph, node.input(1), ("SQRT",))):
            inverse = root.output.clone(name=f"{root.name}/inverse")
            multiply = Node("MUL", (node.input(0), inverse), node.outputs, dict(node.options))
            replace_node(graph, node, Node("RSQRT", root.inputs, (inverse,)), multiply)
        elif node.op == "DIV" and has_inverse(divisor := node.input(1)):
            inverse = Tensor.constant(f"{node.name}/inverse", 1 / divisor.value, DType.FLOAT32)
            replace_node(graph, node, Node("MUL", (node.input(0), inverse), node.outputs, dict(node.options)))
        else:
            continue
        changed = True
    return changed


def has_inverse(tensor: Tensor) -> bool:
    return is_plain_float(tensor) and bool(np.all(np.abs(tensor.value) > 1e-30))


def is_square(node: Node) -> bool:
    if node.op == "POW":
        exponent = node.input(1)
        return is_plain_float(exponent) and exponent.shape in ((), (1,)) and exponent.value.item() == 2
    return node.op == "SQUARE" or (node.op == "MUL" and node.input(0) is node.input(1))


def unshare_bodies(model: Model) -> None:
    """Each call gets a body of its own, which can then have ranges of its own. Weights stay shared."""
    taken = {model.graphs[0], *(signature.graph for signature in model.signatures)}

    def own(body: Graph) -> Graph:
        if body in taken:
            body = copy_graph(body)
            model.graphs.append(body)
        taken.add(body)
        return body

    for graph in model.graphs:  # It grows while it is walked.
        for node in graph.nodes:
            if node.op != "CALL_ONCE":
                node.bodies = {option: tuple(map(own, bodies)) for option, bodies in node.bodies.items()}
