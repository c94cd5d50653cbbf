"""A convolution or FULLY_CONNECTED as a matrix, with all folded in that is known when compiling."""

import math
from dataclasses import dataclass, replace

import numpy as np

from quantizer._firmware.geometry import Axis, axes_of
from quantizer._graph import Node, Tensor
from quantizer._numerics import Array, DType
from quantizer._numerics.fixed_point import INT32_MAX, Multiplier
from quantizer._ops import UnsupportedError, definition_of
from quantizer._ops.integer import fused_activation, padding_value, to_codes
from quantizer._ops.weighted import IntegerOperands, Rescaling
from quantizer._runtime.codegen.ir import F32, I32, I64, element_of

LONGEST_QUICK_SHIFT = 22  # Up to here, a zero point that is shifted as far still fits beside a product.
PAIRED_SUM_LIMIT = 2**23  # Two sums below this can share a register.


@dataclass(frozen=True)
class Layer:
    """Each sum is `bias` plus the products of `weights` with the input's codes as they are stored."""

    source: Tensor
    target: Tensor
    images: int
    rows: Axis
    columns: Axis
    depth: int  # The input's channels.
    weights: Array  # A row for each output channel.
    bias: Array
    bounds: tuple[float, float]
    multiplier: Multiplier | None = None  # One for each channel, unless the layer is float.
    rescaling: Rescaling = Rescaling.DOUBLE
    shares_weights: bool = False  # With another layer, as the steps of an unrolled LSTM do.
    has_nibbles: bool = False  # The file stores the weights in four bits.

    @property
    def channels(self) -> int:
        return len(self.weights)

    @property
    def element(self) -> str:
        return element_of(self.source.dtype.numpy)

    @property
    def zero(self) -> int:
        return padding_value(self.source)

    @property
    def sum_ranges(self) -> tuple[Array, Array]:
        """The lowest and the highest sum that any input gives, by channel."""
        low, high = self.source.dtype.limits
        ups, downs = (pick(self.weights, 0).sum(axis=1, dtype=np.int64) for pick in (np.maximum, np.minimum))
        return self.bias + low * ups + high * downs, self.bias + high * ups + low * downs

    @property
    def largest_sums(self) -> Array:
        return np.asarray(np.abs(self.sum_ranges).max(axis=0))

    @property
    def sums(self) -> str:
        """Their type. With an int32 bias they wrap around in the reference kernels too."""
        if self.multiplier is None:
            return F32
        return I64 if self.rescaling is Rescaling.REDUCED and self.largest_sums.max() > INT32_MAX else I32

    def fixed_outputs(self) -> tuple[Array, Array]:
        """Which channels give the same code for any input, and those codes."""
        assert self.multiplier is not None
        is_double = self.rescaling is Rescaling.DOUBLE
        apply = self.multiplier.apply if is_double else self.multiplier.apply_reduced
        low, high = (
            to_codes(apply(sums.clip(-INT32_MAX, INT32_MAX)), self.target.params, self.code_bounds)
            for sums in self.sum_ranges
        )
        return (low == high) & (self.largest_sums <= INT32_MAX), low

    @property
    def code_bounds(self) -> tuple[int, int]:
        return int(self.bounds[0]), int(self.bounds[1])


def layer_of(node: Node) -> Layer:
    roles, source, weights = definition_of(node).weights, node.input(0), node.input(1)
    assert roles is not None
    bias = node.optional_input(roles.bias_position)
    matrix = np.moveaxis(weights.value, roles.channel_axis, 0).reshape(weights.shape[roles.channel_axis], -1)
    if node.op == "FULLY_CONNECTED":
        depth = weights.shape[1]
        count = math.prod(source.shape) // depth
        geometry = 1, Axis(1, 1), Axis(count, count), depth
    else:
        geometry = source.shape[0], *axes_of(node, weights.shape[1:3]), source.shape[3]

    shares = "shares_weights" in node.extras
    if source.dtype is weights.dtype is DType.FLOAT32:
        activation = fused_activation(node)
        if activation is None:
            raise UnsupportedError("its fused activation is not a clamp")
        offsets = bias.value.reshape(-1) if bias else np.zeros(len(matrix), np.float32)
        return Layer(
            source, node.output, *geometry, matrix, offsets, activation.bounds, shares_weights=shares
        )
    if source.dtype not in (DType.INT8, DType.INT16) or weights.dtype not in (DType.INT8, DType.INT4):
        raise UnsupportedError(f"no kernel for {source.dtype} with {weights.dtype} weights")
    operands = IntegerOperands.of(node, roles, len(weights.shape))
    scaling = operands.bounds, Multiplier.of(operands.factors), operands.rescaling
    matrix, has_nibbles = matrix.astype(np.int8), weights.dtype is DType.INT4
    return folded(Layer(source, node.output, *geometry, matrix, operands.bias, *scaling, shares, has_nibbles))


def folded(layer: Layer) -> Layer:
    """From a layer whose bias is the file's, for inputs less their zero point."""
    offsets = layer.source.params.zero_point * layer.weights.sum(axis=1, dtype=np.int64)
    return _tamed(replace(layer, bias=layer.bias - offsets))


def _tamed(layer: Layer) -> Layer:
    """Training leaves dead channels with extreme scales, which would deny their layer the quick arithmetic.

    Each that always gives the same code gets no weights, a factor of 1/8, and the bias for that code.
    """
    assert layer.multiplier is not None
    mantissa, exponent = layer.multiplier
    is_fixed, codes = layer.fixed_outputs()
    is_extreme = (
        (exponent > -2) | (exponent < -LONGEST_QUICK_SHIFT) | (layer.largest_sums >= PAIRED_SUM_LIMIT)
    )
    is_tamed = is_fixed & is_extreme
    return replace(
        layer,
        weights=np.where(is_tamed[:, None], np.int8(0), layer.weights),
        bias=np.where(is_tamed, 8 * (codes.astype(np.int64) - layer.target.params.zero_point), layer.bias),
        multiplier=Multiplier(np.where(is_tamed, 2**30, mantissa), np.where(is_tamed, -2, exponent)),
    )
