"""Folds an explicit PAD into the window that reads it."""

import numpy as np

from quantizer._graph import Graph, Node
from quantizer._numerics import DType
from quantizer._numerics.qparams import FILL_MAGNITUDE
from quantizer._ops.window import SAME_PADDING, VALID_PADDING, Sweep, Window
from quantizer._passes.editing import same_encoding
from quantizer._passes.shapes import KnownShapes

_CONVOLUTIONS = ("CONV_2D", "DEPTHWISE_CONV_2D")


def fold_padding(graph: Graph) -> bool:
    """At stride 2, PyTorch pads an even size in front, where SAME pads it behind. That PAD stays.

    x -> PAD(1, 1) -> CONV_2D(3 x 3, VALID)    =>    x -> CONV_2D(3 x 3, SAME)
    """
    shapes, changed = KnownShapes(graph), False
    for node in graph.nodes:
        if node.op not in (*_CONVOLUTIONS, "MAX_POOL_2D") or node.options.get("padding") != VALID_PADDING:
            continue
        pad = node.input(0).producer
        if pad is None or pad.op not in ("PAD", "PADV2") or not _fills_like(pad, node):
            continue
        if not pad.input(1).is_constant or pad.input(1).shape != (4, 2) or pad.input(1).value[[0, 3]].any():
            continue
        if node.op in _CONVOLUTIONS:
            taps = node.input(1).shape[1:3]
        else:
            taps = node.options.get("filter_height", 0), node.options.get("filter_width", 0)
        if len(taps) != 2 or min(*taps, node.options.get("stride_h", 0), node.options.get("stride_w", 0)) < 1:
            continue
        sizes = shapes.dimensions(pad.input(0))
        window = Window.of(node, sizes if sizes and len(sizes) == 4 else (-1,) * 4, taps)
        rows, columns = pad.input(1).value[1:3].tolist()
        if _is_same_padding(window.rows, *rows) and _is_same_padding(window.columns, *columns):
            graph.set_input(node, 0, pad.input(0))
            node.options["padding"] = SAME_PADDING
            changed = True
    return changed


def _fills_like(pad: Node, reader: Node) -> bool:
    """A convolution pads with zeros, and a maximum with what never wins."""
    fill = pad.optional_input(2)
    if not same_encoding(pad.input(0), pad.output):
        return False
    if fill is None:
        return reader.op in _CONVOLUTIONS
    if not fill.is_constant or fill.dtype is not DType.FLOAT32:
        return False
    return bool(np.all(fill.value == 0 if reader.op in _CONVOLUTIONS else fill.value <= -FILL_MAGNITUDE))


def _is_same_padding(sweep: Sweep, before: int, after: int) -> bool:
    """For an open size, it must hold whatever is left over by the stride."""
    sizes = [sweep.size] if sweep.size > 0 else range(sweep.reach, sweep.reach + sweep.stride)
    return all(
        (same := sweep._replace(size=size, is_padded=True)).before == before
        and same.steps == sweep._replace(size=before + size + after).steps
        for size in sizes
    )
