"""Rewrites of a quantized graph into operators that XNNPACK takes, so that it runs in one partition."""

import math

import numpy as np

from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import DType, QParams
from quantizer._ops import Trait, has_trait
from quantizer._ops.integer import Activation
from quantizer._ops.window import VALID_PADDING
from quantizer._passes.editing import integer_constant, same_encoding
from quantizer._passes.shapes import KnownShapes

_CLAMPS = {"RELU": Activation.RELU, "RELU6": Activation.RELU6, "RELU_N1_TO_1": Activation.RELU_N1_TO_1}
_ADD_RESCALES = 2**-10, 2**8  # Beyond these, XNNPACK leaves an ADD alone.
_MOST_TAPS = 64  # Of a pool that becomes a convolution, since each takes a weight for every channel.


def plain_reshapes(graph: Graph) -> bool:
    """x -> SQUEEZE,  x -> EXPAND_DIMS    =>    x -> RESHAPE"""
    shapes, changed = KnownShapes(graph), False
    for node in graph.nodes:
        is_other = has_trait(node, Trait.RESHAPES) and node.op != "RESHAPE"
        if is_other and (sizes := shapes.as_reshape_operand(node.output)) is not None:
            _become(graph, node, "RESHAPE", [integer_constant(f"{node.name}/shape", sizes)])
            changed = True
    return changed


def clamps_as_sums(graph: Graph) -> bool:
    """x -> RELU    =>    x -> ADD(0, relu)"""
    changed = False
    for node in graph.nodes:
        if node.op not in _CLAMPS or not _is_int8(node):
            continue
        scale = node.input(0).params.scale
        if _ADD_RESCALES[0] <= scale / node.output.params.scale < _ADD_RESCALES[1]:
            zero = Tensor.constant(f"{node.name}/zero", 0, DType.INT8, QParams.of(DType.INT8, scale))
            _become(graph, node, "ADD", [zero], fused_activation_function=int(_CLAMPS[node.op]))
            changed = True
    return changed


def pools_as_sums(graph: Graph) -> bool:
    """At a border, a pool leaves the padding out of its count, so a padded one stays.

    x -> AVERAGE_POOL_2D    =>    x -> MEAN                    over the whole image
                                  x -> DEPTHWISE(1 / taps)     or else
    """
    shapes, changed = KnownShapes(graph), False
    for node in graph.nodes:
        if node.op != "AVERAGE_POOL_2D" or not _is_int8(node):
            continue
        sizes, options = shapes.dimensions(node.input(0)) or (-1,) * 4, node.options
        taps = options["filter_height"], options["filter_width"]
        strides = options["stride_h"], options["stride_w"]
        tiles = taps == strides and all(n > 0 and n % k == 0 for n, k in zip(sizes[1:3], taps, strict=True))
        if not (tiles or options.get("padding") == VALID_PADDING):
            continue
        if sizes[1:3] == taps and not options.get("fused_activation_function"):
            _become(graph, node, "MEAN", [integer_constant(f"{node.name}/axes", (1, 2))], keep_dims=True)
            changed = True
        elif sizes[3] > 0 and math.prod(taps) <= _MOST_TAPS:
            _average_by_convolution(graph, node, (1, *taps, sizes[3]))
            changed = True
    return changed


def upsampling_as_copies(graph: Graph) -> bool:
    """x -> RESIZE_NEAREST_NEIGHBOR(twice the size)    =>    CONCAT(x, x, x, x) -> DEPTH_TO_SPACE"""
    shapes, changed = KnownShapes(graph), False
    for node in graph.nodes:
        if node.op != "RESIZE_NEAREST_NEIGHBOR" or not _is_int8(node) or node.options.get("align_corners"):
            continue
        source, sizes = node.input(0), shapes.dimensions(node.input(0)) or (-1,)
        if (
            len(sizes) != 4
            or -1 in sizes[1:]
            or not node.input(1).is_constant
            or not same_encoding(source, node.output)
        ):
            continue
        if node.input(1).value.tolist() == [2 * sizes[1], 2 * sizes[2]]:
            shape, signature = ((*each[:3], 4 * sizes[3]) for each in (source.shape, sizes))
            copies = source.clone(
                name=f"{node.name}/copies", shape=shape, signature=source.signature and signature
            )
            graph.add(Node("CONCATENATION", (source,) * 4, (copies,), {"axis": 3}), before=node)
            graph.set_input(node, 0, copies)
            _become(graph, node, "DEPTH_TO_SPACE", [], block_size=2)
            changed = True
    return changed


def _average_by_convolution(graph: Graph, pool: Node, shape: tuple[int, ...]) -> None:
    # With weights of 1 the kernels' two roundings would both meet ties, and shift the mean.
    codes, share = np.full(shape, 127), 1 / 127 / math.prod(shape[:3])
    sums = QParams.of(DType.INT32, pool.input(0).params.scale * share)
    constants = [
        Tensor.constant(f"{pool.name}/weights", codes, DType.INT8, QParams.of(DType.INT8, share)),
        Tensor.constant(f"{pool.name}/bias", np.zeros(shape[3]), DType.INT32, sums),
    ]
    options = {key: pool.options.get(key, 0) for key in ("stride_h", "stride_w", "fused_activation_function")}
    options |= dict.fromkeys(("dilation_w_factor", "dilation_h_factor", "depth_multiplier"), 1)
    _become(graph, pool, "DEPTHWISE_CONV_2D", constants, padding=VALID_PADDING, **options)


def _is_int8(node: Node) -> bool:
    return all(t.dtype is DType.INT8 and t.qparams for t in (node.input(0), node.output))


def _become(graph: Graph, node: Node, op: str, constants: list[Tensor], **options: int) -> None:
    """The node keeps its place in the plan and the report."""
    node.op, node.options, node.extras, node.version = op, dict(options), {}, None
    graph.rewire(node, inputs=[node.input(0), *constants])


XNNPACK_FORMS = [plain_reshapes, clamps_as_sums, pools_as_sums, upsampling_as_copies]
