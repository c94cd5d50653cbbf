"""The rules that a profile names under `requires`."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from quantizer._graph import Node, Tensor
from quantizer._numerics import DType
from quantizer._ops.integer import Activation, fused_activation
from quantizer._ops.recurrent.operands import lstm_variants
from quantizer._ops.window import SAME_PADDING
from quantizer._targets import operands as of
from quantizer._targets.profile import Condition

_LONGEST_AXIS = 2**16
_TOLERANCE = 1e-6  # Relative, between scales that must be equal.


class Requirement(NamedTuple):
    holds: Callable[[Node], bool]
    problem: str
    remedy: str


def are_close(scales: Sequence[float], others: Sequence[float]) -> bool:
    pairs = zip(scales, others, strict=False)
    return len(scales) == len(others) and all(abs(a - b) <= _TOLERANCE * b for a, b in pairs)


def _bias_has_scale_of_sums(node: Node) -> bool:
    """With a scale for each channel, that of the bias is never read."""
    source, weights, bias = of.source_of(node), of.weights_of(node), of.bias_of(node)
    if not (bias and weights and weights.qparams and source.is_quantized) or weights.qparams.is_per_axis:
        return True
    wanted = [source.params.scale * weights.qparams.scale]
    return bool(bias.qparams and not any(bias.qparams.zero_points) and are_close(bias.qparams.scales, wanted))


def _has_no_groups(node: Node) -> bool:
    return of.source_of(node).shape[-1:] == node.input(1).shape[-1:]


def _has_no_broadcast(node: Node) -> bool:
    return len({tensor.shape for tensor in (*node.present_inputs, node.output)}) == 1


def _has_no_scalars(node: Node) -> bool:
    indices = of.indices_of(node) if node.op == "GATHER" else []
    return all(tensor.shape for tensor in (*of.data_of(node), *indices, *node.outputs))


def _multiplier_is_below_one(node: Node) -> bool:
    factors = [t.qparams for t in (*of.data_of(node), of.weights_of(node)) if t and t.is_quantized]
    if not (node.output.is_quantized and node.output.qparams):
        return True
    return math.prod(max(params.scales) for params in factors if params) < max(node.output.qparams.scales)


def _works_on_depth(node: Node) -> bool:
    return of.reduced_axes(node) == [len(of.source_of(node).shape) - 1]


def _spares_last_axis(node: Node) -> bool:
    rank = len((node.output if node.op == "PACK" else node.input(0)).shape)
    return node.options.get("axis", 0) not in (-1, rank - 1)


def _reduces_depth_alone(node: Node) -> bool:
    source = of.source_of(node)
    return len(source.shape) - 1 not in of.reduced_axes(node) or 1 in of.as_nhwc(source)[-3:]


def _sum_fits(node: Node) -> bool:
    source = of.source_of(node)
    count = math.prod(source.shape[axis] for axis in of.reduced_axes(node))
    return not source.is_quantized or count * (source.dtype.limits[1] + 1) <= 2**31


def _is_small_transpose(node: Node) -> bool:
    """Two axes are swapped at a time, with all the others folded into a third."""
    source, order = of.source_of(node), of.integers_at(node, 1) or []
    order = [*range(4 - len(order)), *(axis + max(4 - len(order), 0) for axis in order)]
    sizes = of.as_nhwc(source)
    if order == sorted(order):
        return True
    if source.dtype is DType.INT32:
        swaps_plane = order == [0, 2, 1, 3] and sizes[0] == 1 and sizes[3] <= _LONGEST_AXIS // 4
        swaps_depth = order == [0, 1, 3, 2] and sizes[0] * sizes[1] <= _LONGEST_AXIS
        return max(sizes) <= _LONGEST_AXIS and (swaps_plane or swaps_depth)
    if math.prod(sizes[:-3]) == 1 and order[:-3] == [*range(len(order) - 3)]:
        return max(sizes) <= _LONGEST_AXIS
    return math.prod(sorted(sizes)[2:]) <= _LONGEST_AXIS


def _pairs_uint8_with_int8(node: Node) -> bool:
    types = {of.source_of(node).dtype, node.output.dtype}
    return DType.UINT8 not in types or DType.INT8 in types


def _names_its_axes(node: Node) -> bool:
    axes = node.options.get("squeeze_dims")
    return axes is not None and len(axes) > 0


def _is_symmetric(node: Node) -> bool:
    source = of.source_of(node)
    return source.dtype is not DType.INT8 or not (source.qparams and any(source.qparams.zero_points))


def _upscales_exactly(node: Node) -> bool:
    strides = of.strides_of(node)
    axes = zip(of.as_nhwc(of.source_of(node))[1:3], strides, of.window_of(node), strict=True)
    if max(strides) > 2 or (max(strides) == 2 and any(s == 1 and (n, k) != (1, 1) for n, s, k in axes)):
        return False
    return _has_no_output_padding(node)


def _upscales_by_powers(node: Node) -> bool:
    sizes, results = of.as_nhwc(of.source_of(node))[1:3], of.as_nhwc(node.output)[1:3]
    if sizes in ((1, 1), results):
        return True
    corner = int(bool(node.options.get("align_corners")))
    factors = {
        (result - corner) / (size - corner) if size > corner else math.inf
        for size, result in zip(sizes, results, strict=True)
        if (size, result) != (1, 1)
    }
    only_doubles = node.op == "RESIZE_BILINEAR" and node.options.get("half_pixel_centers")
    return len(factors) == 1 and factors <= ({2} if only_doubles else {2, 4, 8})


def _strides_forward_in_space(node: Node) -> bool:
    strides = [1] * 4 + (of.integers_at(node, 3) or [])
    return min(strides) > 0 and all(stride == 1 for stride in (*strides[:-3], strides[-1]))


def _has_constant_weights_or_int8(node: Node) -> bool:
    return node.input(1).is_constant or of.source_of(node).dtype is DType.INT8


def _crops_whole_strides(node: Node) -> bool:
    """With more than 16 input channels and strides up to 2, CMSIS-NN takes another way, which is right."""
    source, strides = of.source_of(node), of.strides_of(node)
    if source.dtype is not DType.INT8 or (source.shape[-1] > 16 and max(strides) <= 2):
        return True
    return of.cropped_by(node)[0] % strides[0] == 0


def _shares_no_adjoint(node: Node) -> bool:
    left, right = (of.as_nhwc(node.input(at))[-3] for at in (0, 1))
    return not (node.options.get("adj_x") and len(node.input(1).shape) > 2 and left > right)


def _has_no_output_padding(node: Node) -> bool:
    sizes, results = of.as_nhwc(of.source_of(node))[1:3], of.as_nhwc(node.output)[1:3]
    is_same = node.options.get("padding") == SAME_PADDING
    axes = zip(sizes, results, of.strides_of(node), of.window_of(node), strict=True)
    return all(out == n * s + (0 if is_same else max(k - s, 0)) for n, out, s, k in axes)


def _upscales_by_any_powers(node: Node) -> bool:
    corner = int(bool(node.options.get("align_corners")))
    axes = zip(of.as_nhwc(of.source_of(node))[1:3], of.as_nhwc(node.output)[1:3], strict=True)
    factors = {(result - corner) / (size - corner) for size, result in axes if size > 1}
    return factors <= {2**power for power in range(11 + corner)}


def _joins_only_zeros(node: Node) -> bool:
    constants = (tensor for tensor in node.present_inputs if tensor.is_constant)
    # A float constant that stands in for a quantized one still holds floats, which are 0 bit for bit.
    return all(t.buffer and (not t.buffer.bytes.any() or _is_at_zero_point(t)) for t in constants)


def _is_at_zero_point(tensor: Tensor) -> bool:
    return tensor.is_quantized and bool((tensor.value == tensor.params.zero_point).all())


CONDITIONS: dict[Condition, Requirement] = {
    "axis_after_batches": Requirement(
        lambda node: (
            node.options.get("axis", 0) % len(node.input(0).shape) == node.options.get("batch_dims", 0)
        ),
        "it does not gather along the first axis behind its batch axes",
        "transpose that axis to the front",
    ),
    "crop_of_whole_strides": Requirement(
        _crops_whole_strides,
        "CMSIS-NN computes it wrongly, since its SAME padding is no multiple of its stride",
        "use VALID padding, and crop with a SLICE behind it",
    ),
    "no_output_padding": Requirement(
        _has_no_output_padding, "its output is not its input times its stride", "use no output padding"
    ),
    "no_shared_adjoint": Requirement(
        _shares_no_adjoint,
        "CMSIS-NN mixes up a transposed left side whose matrices share one right side",
        "put a TRANSPOSE before it",
    ),
    "one_row": Requirement(
        lambda node: math.prod(node.output.shape[:-1]) == 1,
        "its output has more than one row",
        "use a 1 x 1 convolution",
    ),
    "unit_strides": Requirement(
        lambda node: set(of.integers_at(node, 3) or ()) <= {1},
        "it skips values",
        "downsample with a pool of 1 x 1",
    ),
    "upscale_by_powers_of_2": Requirement(
        _upscales_by_any_powers, "it does not enlarge each axis by a power of 2", "resize by powers of 2"
    ),
    "zero_constants": Requirement(
        _joins_only_zeros, "it joins a constant that is not all zeros", "pad with zeros, and ADD the constant"
    ),
    "batch_of_one": Requirement(
        lambda node: of.as_nhwc(of.source_of(node))[-4] == 1,
        "its batch is larger than 1",
        "export the model with a batch of 1",
    ),
    "bias": Requirement(lambda node: bool(of.bias_of(node)), "it has no bias", "give it a bias of zeros"),
    "bias_scale": Requirement(
        _bias_has_scale_of_sums,
        "its bias has a zero point, or not the scale of its input times that of its weights",
        "quantize the float model again",
    ),
    "constant_scalars": Requirement(
        lambda node: all(
            tensor.shape or tensor.is_constant for tensor in (*node.present_inputs, *node.outputs)
        ),
        "it has a scalar operand that is not constant",
        "give the operand the shape [1]",
    ),
    "depth_axis": Requirement(
        _works_on_depth, "it does not work along the last axis", "transpose that axis to the end"
    ),
    "depth_reduced_alone": Requirement(
        _reduces_depth_alone,
        "it reduces the last axis of an input whose height, width and depth all exceed 1",
        "merge height and width with a RESHAPE",
    ),
    "equal_dilations": Requirement(
        lambda node: len(set(of.dilations_of(node))) == 1,
        "its two dilations differ",
        "spread the filter out with zeros",
    ),
    "exact_upscaling": Requirement(
        _upscales_exactly,
        "it does not enlarge both axes by exactly 1 or 2",
        "use strides of 2 and no output padding, in several steps if needed",
    ),
    "explicit_squeeze": Requirement(
        _names_its_axes,
        "it does not name its axes",
        "use RESHAPE",
    ),
    "constant_weights_or_int8": Requirement(
        _has_constant_weights_or_int8,
        "its weights are computed, and its data is not int8",
        "quantize it to int8",
    ),
    "forward_spatial_strides": Requirement(
        _strides_forward_in_space,
        "it steps backwards, or along the batch or the channels",
        "step forwards along height and width only",
    ),
    "fused_relu": Requirement(
        lambda node: not node.output.is_quantized or fused_activation(node) is Activation.RELU,
        "its integer kernel needs a fused RELU",
        "quantize the float model for this target, which unrolls it",
    ),
    "inner_three_axes": Requirement(
        lambda node: all(math.prod(t.shape[:-3]) == 1 for t in (*of.data_of(node), *node.outputs)),
        "an axis before the last three is larger than 1",
        "export the model with a batch of 1, or merge axes",
    ),
    "multiplier_below_one": Requirement(
        _multiplier_is_below_one,
        "the product of its inputs' scales is not below its output's scale",
        "give its output a wider range",
    ),
    "no_activation": Requirement(
        lambda node: not node.options.get("fused_activation_function"),
        "it has a fused activation",
        "make the activation an operator of its own",
    ),
    "no_broadcast": Requirement(
        _has_no_broadcast, "its operands differ in shape", "broadcast them to one shape first"
    ),
    "no_crops": Requirement(
        lambda node: not any(of.integers_at(node, 2) or ()), "it crops", "crop with a STRIDED_SLICE behind it"
    ),
    "no_empty_axes": Requirement(
        lambda node: all(0 not in tensor.shape for tensor in (*of.data_of(node), *node.outputs)),
        "an operand has an axis of size 0",
        "leave the empty tensor out",
    ),
    "no_groups": Requirement(_has_no_groups, "it is grouped", "use one convolution for each group"),
    "no_int32_activation": Requirement(
        lambda node: not (node.output.dtype is DType.INT32 and node.options.get("fused_activation_function")),
        "it has a fused activation on int32",
        "make the activation a MAXIMUM of its own",
    ),
    "no_padding": Requirement(
        lambda node: not any(of.integers_at(node, 2) or ()),
        "it pads, which its kernel does with an unset value",
        "put a PAD before it",
    ),
    "no_scalars": Requirement(_has_no_scalars, "it reads or writes a scalar", "keep an axis of size 1"),
    "not_last_axis": Requirement(
        _spares_last_axis, "it works along the last axis", "use RESHAPE with CONCATENATION or SPLIT"
    ),
    "plain_lstm": Requirement(
        lambda node: not lstm_variants(node),
        "it has peepholes, a projection, layer normalization, coupled gates or diagonal weights",
        "quantize the float model for this target, which rewrites it",
    ),
    "small_transpose": Requirement(
        _is_small_transpose, "it moves axes of more than 65,536 elements", "transpose in smaller parts"
    ),
    "sum_fits_32_bits": Requirement(_sum_fits, "its sum may not fit in 32 bits", "reduce one axis at a time"),
    "square_output": Requirement(
        lambda node: len(set(node.output.shape[1:3])) == 1, "its output is not square", "resize to a square"
    ),
    "symmetric_int8": Requirement(_is_symmetric, "its int8 input has a zero point", "use uint8"),
    "two_inputs_with_constant": Requirement(
        lambda node: len(node.inputs) <= 2 or not any(t.is_constant for t in node.present_inputs),
        "it joins a constant with more than one other input",
        "join the constant in a step of its own",
    ),
    "uint8_with_int8": Requirement(
        _pairs_uint8_with_int8, "it converts between uint8 and a type other than int8", "convert through int8"
    ),
    "upscale_by_2_4_8": Requirement(
        _upscales_by_powers,
        "it does not enlarge both axes by 2, 4 or 8 (bilinear with half-pixel centres: by 2)",
        "resize in steps of 2",
    ),
}
