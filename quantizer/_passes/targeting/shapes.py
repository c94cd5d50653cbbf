"""Static shapes, for targets that plan their memory from the file."""

import math
from collections.abc import Callable, Iterator, Mapping

from quantizer._graph import Buffer, Graph, Model, Node, Tensor, entry_points
from quantizer._numerics import Shape
from quantizer._ops import Trait, has_trait
from quantizer._passes.dequantization import is_pure
from quantizer._passes.driver import finish_edit
from quantizer._targets import Target, TargetViolation

# Runs a model, and gives the shapes of the tensors that it saw.
Observe = Callable[[Model], Mapping[Tensor, Shape]]

_SIZED_BY_DATA = ("WHERE", "UNIQUE", "SEGMENT_SUM")
# The inputs whose values decide the output's shape.
_SIZES_AT = {
    **dict.fromkeys(("FILL", "SPLIT", "TRANSPOSE_CONV", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL"), (0,)),
    **dict.fromkeys(("RESHAPE", "EXPAND_DIMS", "TRANSPOSE", "TILE", "BROADCAST_TO", "ONE_HOT"), (1,)),
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), (1,)),
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ANY"), (1,)),
    **dict.fromkeys(("REDUCE_ALL", "ARG_MAX", "ARG_MIN", "TOPK_V2", "SPARSE_TO_DENSE", "MULTINOMIAL"), (1,)),
    **dict.fromkeys(("SLICE", "SPLIT_V", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"), (1, 2)),
    **dict.fromkeys(("SCATTER_ND", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5"), (2,)),
    "STRIDED_SLICE": (1, 2, 3),
    "RANGE": (0, 1, 2),
}


def sized_while_running(graph: Graph) -> list[Node]:
    """The operators whose results are sized by the values of the inputs, and not just by their shapes."""
    known: set[Tensor] = set()  # Values that follow from shapes and constants.
    culprits = []
    for node in graph.nodes:
        open_at = {at for at, t in enumerate(node.inputs) if t and not t.is_constant and t not in known}
        if node.op in _SIZED_BY_DATA or open_at.intersection(_SIZES_AT.get(node.op, ())):
            culprits.append(node)
        elif has_trait(node, Trait.READS_SHAPE) or (not open_at and is_pure(node)):
            known.update(node.outputs)
    return culprits


def write_static_shapes(model: Model, target: Target, observe: Observe) -> bool:
    """Fixes an open batch at the size that the file stores, and gives each tensor the shape that follows.

    [-1, 8, 8, 3] -> CONV_2D -> [-1, -1, -1, 4] -> SHAPE    =>    [1, 8, 8, 3] -> CONV_2D -> [1, 8, 8, 4]

    A graph with an input that is open beyond its batch is left alone: only its user knows the size.
    """
    graphs = [
        entry.graph
        for entry in entry_points(model)
        if all(-1 not in tensor.dimensions[1:] for tensor in entry.graph.inputs)
        and (target.every_operator.shapes != "any" or _needs_static_shapes(entry.graph, target))
    ]
    shapes = observe(model) if graphs else {}
    graphs = [
        graph
        for graph in graphs
        if _needs_static_shapes(graph, target)
        or any(tensor.dimensions != shape for tensor, shape in _settled_shapes(graph, shapes))
    ]
    for graph in graphs:
        settled = {tensor: tensor.shape for tensor in graph.inputs} | dict(_settled_shapes(graph, shapes))
        for tensor, shape in settled.items():
            tensor.shape, tensor.signature = shape, None
        for node in graph.nodes:
            if node.op == "SHAPE" and node.output not in graph.outputs and node.input(0) in settled:
                graph.remove(node)
                node.output.buffer = Buffer.of(node.input(0).shape, node.output.dtype)
    if graphs:
        finish_edit(model)
    return bool(graphs)


def _needs_static_shapes(graph: Graph, target: Target) -> bool:
    """Where open sizes are allowed, an accelerator still gains if no operator has to compute them."""
    if target.every_operator.shapes == "any" and not target.is_accelerator:
        return False
    computes_shapes = any(node.op == "SHAPE" for node in graph.nodes)
    first = int(target.every_operator.shapes != "static")
    return computes_shapes or any(-1 in tensor.dimensions[first:] for tensor in graph.tensors)


def misshapen(model: Model, observe: Observe) -> dict[Node, TargetViolation]:
    """The operators whose results the file gives the wrong room. tflite-micro trusts the file."""
    shapes = observe(model)
    return {
        node: TargetViolation(
            "shapes",
            f"the file gives its result the shape {list(tensor.shape)}, which is really {list(shape)}",
            "quantize the float model for this target with --target",
        )
        for node in model.nodes()
        for tensor in node.outputs
        if tensor.shape
        and math.prod(shape := shapes.get(tensor, tensor.shape)) != abs(math.prod(tensor.shape))
    }


def _settled_shapes(graph: Graph, shapes: Mapping[Tensor, Shape]) -> Iterator[tuple[Tensor, Shape]]:
    unsettled: set[Tensor] = set()
    culprits = set(sized_while_running(graph))
    for node in graph.nodes:
        is_opaque = node.bodies or node.op.startswith(("CUSTOM", "BUILTIN", "READ_VARIABLE"))
        if node in culprits or is_opaque or unsettled.intersection(node.present_inputs):
            unsettled.update(node.outputs)
        else:
            yield from ((tensor, shapes[tensor]) for tensor in node.outputs if tensor in shapes)
