"""Rewrites that give a float model the form that the integer kernels need."""

import numpy as np

from quantizer._graph import Buffer, Graph, Model, Node, Tensor
from quantizer._graph.model import copy_graph
from quantizer._numerics import DType
from quantizer._ops import definition_of
from quantizer._ops.integer import FUSED_TANH, fused_activation
from quantizer._passes.editing import is_plain_float, private_producer, replace_node

_TINY = 2e-6  # Up to this, a constant beside a divisor is a guard against zero, and its form does not matter.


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
        else:
            continue
        changed = True
    return changed


def lower_divisions(graph: Graph) -> bool:
    """DIV has no integer kernel that can be trusted.

    DIV(a, constant)               =>    MUL(a, 1 / constant)
    DIV(a, SQRT(v))                =>    MUL(a, RSQRT(v))
    DIV(a, MAXIMUM(SQRT(v), e))    =>    MUL(a, RSQRT(ADD(v, e * e)))        as in an L2 norm
    """
    changed = False
    for node in graph.nodes:
        if node.op != "DIV" or node.output.dtype is not DType.FLOAT32:
            continue
        if has_inverse(divisor := node.input(1)):
            inverse, steps = Tensor.constant(f"{node.name}/inverse", 1 / divisor.value, DType.FLOAT32), []
        elif steps := _inverse_root(graph, divisor):
            inverse = steps[-1].output
        else:
            continue
        replace_node(
            graph, node, *steps, Node("MUL", (node.input(0), inverse), node.outputs, dict(node.options))
        )
        changed = True
    return changed


def _inverse_root(graph: Graph, divisor: Tensor) -> list[Node]:
    source, floor = guarded(divisor)
    root = private_producer(graph, source, ("SQRT",))
    if root is None or source.shape != divisor.shape:
        return []
    squares, steps = root.input(0), []
    if floor:
        constant = Tensor.constant(f"{root.name}/floor", [floor**2], DType.FLOAT32)
        steps.append(
            Node("ADD", (squares, constant), (squares := squares.clone(name=f"{root.name}/guarded"),))
        )
    return [*steps, Node("RSQRT", (squares,), (source.clone(name=f"{root.name}/inverse"),))]


def guarded(divisor: Tensor) -> tuple[Tensor, float]:
    """What lies behind a tiny floor or addend that only keeps a divisor from zero, with that constant."""
    node = divisor.producer
    if node and node.op in ("MAXIMUM", "ADD") and not node.options.get("fused_activation_function"):
        for source, floor in (node.present_inputs, node.present_inputs[::-1]):
            if is_plain_float(floor) and 0 < floor.value.min(initial=1) == floor.value.max(initial=0) < _TINY:
                return source, float(floor.value.max())
    return divisor, 0.0


def drop_idle_magnitudes(graph: Graph) -> bool:
    """x -> ABS -> square    =>    x -> square"""
    changed = False
    for node in filter(is_square, graph.nodes):
        if (before := node.input(0).producer) and before.op == "ABS" and node.output.dtype is DType.FLOAT32:
            graph.rewire(node, inputs=[before.input(0) if t is before.output else t for t in node.inputs])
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
