"""Removes work whose result is unused or undone."""

import numpy as np

from quantizer._graph import Graph, Node
from quantizer._numerics import DType
from quantizer._ops.integer import Activation, code_bounds
from quantizer._passes.dequantization import is_pure
from quantizer._passes.editing import bypass, private_producer, replace_node, same_encoding


def remove_dead_code(graph: Graph) -> bool:
    """x -> op -> (no consumer)    =>    x"""
    changed = False
    for node in reversed(graph.nodes):
        if is_pure(node) and not any(graph.consumer_count(tensor) for tensor in node.outputs):
            graph.remove(node)
            changed = True
    return changed


def cancel_conversions(graph: Graph) -> bool:
    """Only round trips that lose nothing. QUANTIZE followed by DEQUANTIZE rounds, so it stays.

    codes -> DEQUANTIZE -> QUANTIZE(same parameters)    =>    codes
    x -> CAST(wider) -> CAST(back)                      =>    x
    """
    changed = False
    for node in graph.nodes:
        if node.op not in ("QUANTIZE", "CAST"):
            continue
        sources, first = [node.input(0)], node.input(0).producer
        if first and _is_lossless_before(first, node):
            sources.append(first.input(0))
        if source := next((tensor for tensor in sources if same_encoding(tensor, node.output)), None):
            changed |= bypass(graph, node, source)
    return changed


def _is_lossless_before(first: Node, second: Node) -> bool:
    if (first.op, second.op) == ("CAST", "CAST"):
        narrow, wide = first.input(0).dtype, first.output.dtype
        is_exact = narrow.has_numpy and narrow.bits < wide.bits and wide.has_numpy
        return is_exact and np.can_cast(narrow.numpy, wide.numpy)
    return (first.op, second.op) == ("DEQUANTIZE", "QUANTIZE")


def merge_requantizations(graph: Graph) -> bool:
    """Where our integer operators meet those that the model already had.

    codes -> DEQUANTIZE -> QUANTIZE(other parameters)    =>    codes -> QUANTIZE
    """
    changed = False
    for node in graph.nodes:
        first = node.input(0).producer if node.op == "QUANTIZE" else None
        if first is None or first.op != "DEQUANTIZE":
            continue
        source = first.input(0)
        types = {source.dtype, node.output.dtype}
        has_kernel = types <= {DType.INT8, DType.UINT8} or types <= {DType.INT8, DType.INT16}
        if has_kernel and not any(tensor.params.is_per_axis for tensor in (source, node.output)):
            replace_node(graph, node, Node("QUANTIZE", (source,), node.outputs))
            changed = True
    return changed


def drop_idle_clamps(graph: Graph) -> bool:
    """A TRANSPOSE_CONV gets no fused activation. In 8 bits, the range of its result can do the same.

    TRANSPOSE_CONV[-9..9] -> RELU6[0..6]    =>    TRANSPOSE_CONV[0..6]
    """
    changed = False
    for node in graph.nodes:
        if node.op not in Activation.__members__ or not private_producer(
            graph, node.input(0), ("TRANSPOSE_CONV",)
        ):
            continue
        source, result = node.input(0), node.output
        if not (result.is_quantized and source.is_quantized and source.dtype is result.dtype):
            continue
        is_idle = code_bounds(result.params, Activation[node.op].bounds) == result.dtype.limits
        # The layer's scales were not made to reach a result that is far finer.
        if is_idle and result.params.scale > source.params.scale / 256:
            source.name, source.qparams = result.name, result.qparams
            changed |= bypass(graph, node, source)
    return changed
