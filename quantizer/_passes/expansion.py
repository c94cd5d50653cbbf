"""Expands compressed and sparse weights to float32, for the operators that will be quantized.

    float16 or codes -> conversion -> CONV_2D    =>    float32 -> CONV_2D
    int8 weights -> hybrid CONV_2D               =>    float32 -> CONV_2D

Weights of operators that stay float, such as custom ones, stay as they are.
"""

import numpy as np

from quantizer._graph import Buffer, Graph, Mark, Node, Tensor
from quantizer._numerics import Array, DType
from quantizer._ops import Trait, definition_of, has_trait
from quantizer._ops.integer import fused_activation
from quantizer._passes.dequantization import constant_derived


def expand_weights(graph: Graph, min_bits: int = 0) -> bool:
    """Runs between marking and folding. Lifting a mark is enough for folding to do the rest.

    Weights of fewer bits than `min_bits` stay as they are.
    """
    derived = constant_derived(graph)
    wanted: set[Tensor] = set()
    changed = False
    expanded: dict[Tensor, Tensor] = {}
    for node in reversed(graph.nodes):
        if node.outputs and node.output in derived:
            is_narrow = Mark.NO_FOLD in node.marks and node.input(0).dtype.bits < min_bits
            if is_narrow or wanted.isdisjoint(node.outputs):
                continue
            node.marks.discard(Mark.NO_FOLD)
            if node.op in ("DEQUANTIZE", "DENSIFY") and node.input(0).is_constant:
                changed |= _expand_in_place(graph, node)
        elif _will_be_quantized(node, min_bits):
            changed |= _expand_operands(graph, node, expanded, min_bits)
        else:
            continue
        wanted.update(node.present_inputs)
    return changed


def _will_be_quantized(node: Node, min_bits: int) -> bool:
    if has_trait(node, Trait.RECURRENT):  # A weight-only scheme would lose their hybrid kernels.
        return not min_bits
    return definition_of(node).constraint is not None and fused_activation(node) is not None


def _expand_in_place(graph: Graph, node: Node) -> bool:
    """For the forms of storage that folding leaves alone."""
    source, result = node.input(0), node.output
    if not (source.sparsity or source.scale_tensors) or result in graph.outputs:
        return False
    values = source.value if node.op == "DENSIFY" else real_values(source)
    if values is None:
        return False
    graph.remove(node)
    result.buffer, result.sparsity = Buffer.of(values, result.dtype), None
    return True


def _expand_operands(graph: Graph, node: Node, expanded: dict[Tensor, Tensor], min_bits: int) -> bool:
    if (
        not node.outputs
        or node.output.dtype is not DType.FLOAT32
        or node.options.get("quant_spec") is not None
    ):
        return False
    changed = False
    for position, tensor in enumerate(node.inputs):
        if tensor is None or not tensor.is_constant or tensor.dtype.bits < min_bits:
            continue
        if not (tensor.is_quantized or tensor.sparsity or tensor.dtype is DType.FLOAT16):
            continue
        if tensor not in expanded:
            if (values := real_values(tensor, is_hybrid=True)) is None:
                continue
            expanded[tensor] = Tensor.constant(tensor.name, values, DType.FLOAT32)
        graph.set_input(node, position, expanded[tensor])
        node.options.pop("asymmetric_quantize_inputs", None)
        node.version, changed = None, True
    return changed


def real_values(tensor: Tensor, *, is_hybrid: bool = False) -> Array | None:
    values = tensor.value
    if blocks := tensor.scale_tensors:
        if blocks.kind != "BlockwiseQuantization":
            return None
        offsets = _per_element(blocks.zero_points.value, values) if blocks.zero_points else 0
        return np.asarray((values.astype(np.float32) - offsets) * _per_element(blocks.scales.value, values))
    if not tensor.is_quantized:
        return values
    # The first hybrid models label their signed weights uint8.
    is_mislabelled = is_hybrid and tensor.dtype is DType.UINT8 and not any(tensor.params.zero_points)
    return tensor.params.dequantize(values.view(np.int8) if is_mislabelled else values)


def _per_element(per_block: Array, values: Array) -> Array:
    grid = per_block if per_block.ndim == values.ndim else per_block.reshape(*values.shape[:-1], -1)
    for axis, size in enumerate(values.shape):
        grid = grid.repeat(size // grid.shape[axis], axis)
    return grid.astype(np.float32)
