"""The parts of a node that rules speak of."""

from quantizer._graph import Node, Tensor
from quantizer._ops import definition_of
from quantizer._ops.window import SAME_PADDING, Sweep


def data_of(node: Node) -> list[Tensor]:
    return [node.input(position) for position in definition_of(node).data_positions(node)]


def source_of(node: Node) -> Tensor:
    """The first data input, or the output of an operator that has none."""
    return next(iter(data_of(node)), None) or node.output


def weights_of(node: Node) -> Tensor | None:
    roles = definition_of(node).weights
    return node.optional_input(roles.position) if roles else None


def bias_of(node: Node) -> Tensor | None:
    roles = definition_of(node).weights
    return node.optional_input(roles.bias_position) if roles else None


def indices_of(node: Node) -> list[Tensor]:
    others = (*data_of(node), weights_of(node), bias_of(node))
    return [t for t in node.present_inputs if t not in others and t.dtype.is_integer and not t.is_quantized]


def integers_at(node: Node, position: int) -> list[int] | None:
    """The values of a constant operand."""
    tensor = node.optional_input(position)
    return tensor.value.ravel().tolist() if tensor and tensor.is_constant else None


def strides_of(node: Node) -> tuple[int, int]:
    return node.options.get("stride_h", 1), node.options.get("stride_w", 1)


def dilations_of(node: Node) -> tuple[int, int]:
    return node.options.get("dilation_h_factor", 1), node.options.get("dilation_w_factor", 1)


def window_of(node: Node) -> tuple[int, int]:
    if (weights := weights_of(node)) and len(weights.shape) == 4:
        return weights.shape[1], weights.shape[2]
    return node.options.get("filter_height", 1), node.options.get("filter_width", 1)


def is_padded(node: Node) -> bool:
    """SAME padding adds nothing where the windows happen to end within the input."""
    axes = zip(
        as_nhwc(source_of(node))[-3:-1], window_of(node), strides_of(node), dilations_of(node), strict=True
    )
    sweeps = (Sweep(size, taps, max(stride, 1), dilation, True) for size, taps, stride, dilation in axes)
    return node.options.get("padding") == SAME_PADDING and any(s.padded_size > s.size for s in sweeps)


def cropped_by(node: Node) -> tuple[int, ...]:
    """The rows above and the columns to the left that a TRANSPOSE_CONV with SAME padding leaves out."""
    if node.options.get("padding") != SAME_PADDING:
        return 0, 0
    axes = zip(as_nhwc(node.output)[1:3], window_of(node), strides_of(node), strict=True)
    return tuple(Sweep(size, taps, stride, 1, True).before for size, taps, stride in axes)


def reduced_axes(node: Node) -> list[int]:
    rank = len(source_of(node).shape)
    return sorted({axis % rank for axis in integers_at(node, 1) or ()}) if rank else []


def as_nhwc(tensor: Tensor) -> tuple[int, ...]:
    """Accelerators take a tensor of lower rank as one with leading axes of size 1."""
    return (1,) * (4 - len(tensor.shape)) + tensor.shape
