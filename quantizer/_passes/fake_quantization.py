"""Quantization-aware training leaves its ranges in the float graph. These passes give them one form.

An activation gets a QUANTIZE and a DEQUANTIZE, whose parameters the planner gives to the operators on both
sides, so that the pair cancels. Weights are rounded, and their buffer remembers the parameters.
"""

import numpy as np

from quantizer._errors import ModelError
from quantizer._graph import Buffer, Graph, Node, Tensor
from quantizer._numerics import Array, DType, QParams, Range, round_half_away
from quantizer._passes.editing import is_plain_float, replace_node


def _grid(node: Node) -> tuple[float, int, int]:
    """The step of a FAKE_QUANT, and how many steps it reaches below and above zero.

    As in TensorFlow, its range is shifted so that zero lies on a step.
    """
    low, high = np.float32(node.options.get("min", 0.0)), np.float32(node.options.get("max", 0.0))
    bits = node.options.get("num_bits", 0)
    if not (2 <= bits <= 16 and -np.inf < low < high < np.inf):
        raise ModelError(f"{node} has no valid range: {bits} bits from {low} to {high}")
    steps = 2**bits - 1 - bool(node.options.get("narrow_range"))
    scale = (high - low) / np.float32(steps)
    below = int(np.clip(round_half_away(-low / scale), 0, steps))
    return float(scale), below, steps - below


def _rounded(node: Node, values: Array) -> Array:
    scale, below, above = _grid(node)
    return np.asarray(np.clip(round_half_away(values / np.float32(scale)), -below, above) * np.float32(scale))


def _int8_params(node: Node) -> QParams | None:
    scale, below, above = _grid(node)
    return QParams.of(DType.INT8, scale, below - 128) if below + above <= 255 else None


def _make_constant(graph: Graph, node: Node, values: Array, params: QParams | None) -> None:
    result = node.output
    graph.remove(node)
    result.shape, result.signature, result.buffer = values.shape, None, Buffer.of(values, DType.FLOAT32)
    result.buffer.trained = params


def round_weights(graph: Graph) -> bool:
    """w -> FAKE_QUANT,  w -> QUANTIZE -> DEQUANTIZE    =>    w'"""
    changed = False
    for node in graph.nodes:
        if node.op not in ("FAKE_QUANT", "DEQUANTIZE") or node.output in graph.outputs:
            continue
        source, first = node.input(0), node.input(0).producer
        if node.op == "FAKE_QUANT" and is_plain_float(source):
            _make_constant(graph, node, _rounded(node, source.value), _int8_params(node))
            changed = True
        elif (
            node.op == "DEQUANTIZE"
            and first
            and _starts_pair(graph, first)
            and is_plain_float(first.input(0))
        ):
            params = source.params
            values = params.dequantize(params.quantize(first.input(0).value))
            _make_constant(graph, node, values, params.as_type(DType.INT8))
            if not source.uses:
                graph.remove(first)
            changed = True
    return changed


def lower_to_conversions(graph: Graph) -> bool:
    """x -> FAKE_QUANT    =>    x -> QUANTIZE -> DEQUANTIZE"""
    nodes = [node for node in graph.nodes if node.op == "FAKE_QUANT"]
    for node in nodes:
        _lower(graph, node)
    return bool(nodes)


def lower_narrow_ranges(graph: Graph) -> bool:
    """The same for the FAKE_QUANTs of 255 values, which LiteRT refuses to run."""
    nodes = [node for node in graph.nodes if node.op == "FAKE_QUANT" and node.options.get("narrow_range")]
    for node in nodes:
        if is_plain_float(node.input(0)) and node.output not in graph.outputs:
            _make_constant(graph, node, _rounded(node, node.input(0).value), _int8_params(node))
        else:
            _lower(graph, node)
    return bool(nodes)


def _lower(graph: Graph, node: Node) -> None:
    """With fewer than 256 values, a MINIMUM keeps the upper end. With more, only the ends matter in int8."""
    (scale, below, above), params = _grid(node), _int8_params(node)
    source, span = node.input(0), Range(-below * scale, above * scale)

    def like(role: str, params: QParams | None = None) -> Tensor:
        dtype = params.dtype if params else DType.FLOAT32
        return node.output.clone(name=f"{node.name}/{role}", dtype=dtype, qparams=params)

    def limit(op: str, operand: Tensor, end: float, result: Tensor) -> Node:
        return Node(
            op, (operand, Tensor.constant(f"{node.name}/{op.lower()}", end, DType.FLOAT32)), (result,)
        )

    steps = [limit("MINIMUM", source, span.high, like("capped"))] * (below + above != 255)
    capped = steps[0].output if steps else source
    if params:
        rounded = like("rounded", params)
        steps += [Node("QUANTIZE", (capped,), (rounded,)), Node("DEQUANTIZE", (rounded,), node.outputs)]
    else:
        steps.append(limit("MAXIMUM", capped, span.low, node.output))
    replace_node(graph, node, *steps)


def retype_conversions(graph: Graph, dtype: DType) -> bool:
    """The two 8-bit types hold the same values. TensorFlow writes these pairs in uint8.

    x -> QUANTIZE[uint8] -> DEQUANTIZE    =>    x -> QUANTIZE[int8] -> DEQUANTIZE
    """
    changed = False
    for node in graph.nodes:
        if _starts_pair(graph, node) and node.output.dtype is not dtype:
            node.output.dtype, node.output.qparams = dtype, node.output.params.as_type(dtype)
            for each in (node, *node.output.consumers):
                each.version = None
            changed = True
    return changed


def _starts_pair(graph: Graph, node: Node) -> bool:
    if node.op != "QUANTIZE" or node.input(0).dtype is not DType.FLOAT32 or node.output in graph.outputs:
        return False
    is_undone = all(reader.op == "DEQUANTIZE" for reader in node.output.consumers)
    return is_undone and node.output.dtype in (DType.INT8, DType.UINT8) and node.output.qparams is not None
