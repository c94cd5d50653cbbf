"""Removes RESHAPE, SQUEEZE, EXPAND_DIMS and TRANSPOSE operators that are not needed."""

import math

import numpy as np

from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import Shape
from quantizer._ops import Trait, has_trait, operators_with
from quantizer._ops.reductions import reduced_axes
from quantizer._passes.editing import (
    bypass,
    integer_constant,
    private_producer,
    replace_node,
    reshape_node,
    same_encoding,
)
from quantizer._passes.shapes import KnownShapes

_MAX_RANK = 4  # Every kernel handles this many dimensions.
_MAX_CONE = 16  # Operators that a reshape is moved through at once.
_PASSABLE = operators_with(Trait.RESHAPES | Trait.REDUCES | Trait.ELEMENTWISE) | {"SOFTMAX"}


def _keeps_encoding(node: Node | None, traits: Trait) -> bool:
    return node is not None and has_trait(node, traits) and same_encoding(node.input(0), node.output)


def merge_reshapes(graph: Graph) -> bool:
    """A first operator with other consumers stays for them. Otherwise it is now dead code.

    x -> RESHAPE -> SQUEEZE -> y    =>    x -> RESHAPE -> y,  or just x if the shapes are equal
    """
    shapes, changed = KnownShapes(graph), False
    for node in graph.nodes:
        if not _keeps_encoding(node, Trait.RESHAPES):
            continue
        first = node.input(0).producer
        source = first.input(0) if first and _keeps_encoding(first, Trait.RESHAPES) else node.input(0)
        target = shapes.static(node.output)
        same = [t for t in (source, node.input(0)) if target is not None and shapes.static(t) == target]
        if same and bypass(graph, node, same[0]):
            changed = True
        elif source is not node.input(0):
            if node.op == "RESHAPE":
                graph.set_input(node, 0, source)
                changed = True
            elif (dimensions := shapes.as_reshape_operand(node.output)) is not None:
                replace_node(graph, node, reshape_node(source, node.output, dimensions))
                changed = True
    return changed


def state_row_widths(graph: Graph) -> bool:
    """Keras computes both sizes of a Dense layer's input at run time, though the weights settle its width.

    x -> RESHAPE(PACK(..)) -> FULLY_CONNECTED(n by k)    =>    x -> RESHAPE([-1, k]) -> FULLY_CONNECTED
    """
    changed = False
    for node in graph.nodes:
        if node.op != "FULLY_CONNECTED" or len(weights := node.input(1).dimensions) != 2 or weights[1] < 1:
            continue
        rows, width = node.input(0), weights[1]
        if rows.dimensions == (-1, -1) and (reshape := private_producer(graph, rows, ("RESHAPE",))):
            rows.shape = (max(math.prod(reshape.input(0).shape) // width, 1), width)
            rows.signature = (-1, width)
            replace_node(graph, reshape, reshape_node(reshape.input(0), rows, rows.signature))
            changed = True
    return changed


def is_idle_gather(node: Node, shapes: KnownShapes) -> bool:
    """A GATHER_ND that takes every value in its order, as Hugging Face's masks are exported."""
    sizes = shapes.static(node.input(0)) if node.op == "GATHER_ND" and node.input(1).is_constant else None
    if not sizes or node.input(1).shape[-1:] != (len(sizes),) or shapes.static(node.output) is None:
        return False
    indices = node.input(1).value.reshape(-1, len(sizes))
    return len(indices) == math.prod(sizes) and np.array_equal(indices, np.argwhere(np.ones(sizes, bool)))


def merge_transposes(graph: Graph) -> bool:
    """x -> TRANSPOSE(p) -> TRANSPOSE(q) -> y    =>    x -> TRANSPOSE(p[q]) -> y,  or just x"""

    def order_of(node: Node | None) -> Shape | None:
        if node is None or not _keeps_encoding(node, Trait.PERMUTES) or not node.input(1).is_constant:
            return None
        order = node.input(1).value
        return tuple((order % max(order.size, 1)).tolist())

    changed = False
    for node in graph.nodes:
        if (order := order_of(node)) is None:
            continue
        first = node.input(0).producer
        if first and (earlier := order_of(first)) is not None:
            order = tuple(earlier[axis] for axis in order)
            graph.rewire(node, inputs=[first.input(0), integer_constant(f"{node.name}/order", order)])
            changed = True
        if order == tuple(range(len(order))):
            changed |= bypass(graph, node, node.input(0))
    return changed


def absorb_reshapes(graph: Graph) -> bool:
    """Moves a reshape up through elementwise operators, if it ends in operators that can absorb it.

    RESHAPE(a) -> SOFTMAX -> RESHAPE(b)    =>    RESHAPE(b) -> SOFTMAX
    MEAN -> ADD -> RSQRT -> RESHAPE        =>    MEAN(keep_dims) -> ADD -> RSQRT
    """
    shapes, changed = KnownShapes(graph), False
    for node in graph.nodes:
        if node not in graph or not _keeps_encoding(node, Trait.RESHAPES):
            continue
        target = shapes.as_reshape_operand(node.output)
        cone = None if target is None else _cone(graph, node, target, shapes)
        if target is None or not cone:
            continue
        for member in cone:
            member.output.shape, member.output.signature = node.output.shape, node.output.signature
            if has_trait(member, Trait.RESHAPES):
                replace_node(graph, member, reshape_node(member.input(0), member.output, target))
            elif has_trait(member, Trait.REDUCES):
                member.options["keep_dims"] = True
            else:
                graph.rewire(member, inputs=[_without_leading_ones(t) for t in member.present_inputs])
        bypass(graph, node, node.input(0))
        changed = True
    return changed


def _cone(graph: Graph, reshape: Node, target: Shape, shapes: KnownShapes) -> list[Node] | None:
    """The operators that would produce `target` in place of their present shape."""
    present = shapes.dimensions(reshape.input(0))
    if present is None:
        return None
    keeps_rows = bool(target) and target[-1:] == present[-1:] != (-1,)
    can_move = -1 not in present + target and len(target) <= max(len(present), _MAX_RANK)
    cone: list[Node] = []
    pending = [reshape.input(0)]
    while pending:
        tensor = pending.pop()
        node = private_producer(graph, tensor, _PASSABLE)
        if node is None or shapes.dimensions(tensor) != present or len(cone) == _MAX_CONE:
            return None
        cone.append(node)
        if has_trait(node, Trait.RESHAPES):
            if not _keeps_encoding(node, Trait.RESHAPES):
                return None
        elif has_trait(node, Trait.REDUCES):
            if _with_kept_axes(node, shapes) != target:
                return None
        elif not can_move or (node.op == "SOFTMAX" and not keeps_rows):
            return None
        else:
            for operand in dict.fromkeys(node.present_inputs):
                if not operand.is_constant:
                    pending.append(operand)
                elif not _broadcasts_alike(operand, keeps_rows):
                    return None
    return cone


def _with_kept_axes(reduction: Node, shapes: KnownShapes) -> Shape | None:
    source, axes = shapes.dimensions(reduction.input(0)), reduction.input(1)
    if source is None or not axes.is_constant:
        return None
    reduced = reduced_axes(axes.value, len(source))
    return tuple(1 if axis in reduced else size for axis, size in enumerate(source))


def _broadcasts_alike(constant: Tensor, keeps_rows: bool) -> bool:
    """A scalar fits any shape, and a row fits any shape with the same last axis."""
    if constant.sparsity or (constant.qparams and constant.qparams.is_per_axis):
        return False
    return math.prod(constant.shape) == 1 or (keeps_rows and math.prod(constant.shape[:-1]) == 1)


def _without_leading_ones(tensor: Tensor) -> Tensor:
    """A constant of higher rank than the new shape would raise the rank of the result."""
    shape = tuple(size for size in tensor.shape if size != 1) if tensor.is_constant else tensor.shape
    return tensor if shape == tensor.shape else tensor.clone(shape=shape, signature=None)
