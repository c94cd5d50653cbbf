"""The rules that hold a number: what each one measures, and what to do about too much of it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from quantizer._graph import Node
from quantizer._ops import definition_of
from quantizer._targets import operands as of


class Measure(NamedTuple):
    what: str
    take: Callable[[Node], int]
    remedy: str


def _version(node: Node) -> int:
    return node.version or definition_of(node).version_for(node)


def _rank(node: Node) -> int:
    return max((len(tensor.shape) for tensor in (*of.data_of(node), *node.outputs)), default=0)


def _padded_stride(node: Node) -> int:
    return max(of.strides_of(node)) if of.is_padded(node) or max(of.dilations_of(node)) > 1 else 0


def _reduced_axis(node: Node) -> int:
    return max((of.source_of(node).shape[axis] for axis in of.reduced_axes(node)), default=0)


def _weight_sum(node: Node) -> int:
    weights, roles = of.weights_of(node), definition_of(node).weights
    if not (weights and roles and weights.is_constant and weights.dtype.is_integer and weights.qparams):
        return 0
    channels = np.moveaxis(weights.value, roles.channel_axis, 0).reshape(
        weights.shape[roles.channel_axis], -1
    )
    offsets = np.array(weights.qparams.zero_points, np.int32)[:, None]
    return int(np.abs(channels - offsets).sum(axis=1, dtype=np.int64).max(initial=0))


def _bias(node: Node) -> int:
    bias = of.bias_of(node)
    if not (bias and bias.is_constant and bias.dtype.is_integer):
        return 0
    return max(int(bias.value.max(initial=0)), ~int(bias.value.min(initial=0)))


_SMALLER_POOLS = "pool in several smaller steps"
LIMITS = {
    "max_inputs": Measure("number of inputs", lambda node: len(node.inputs), "join them in several steps"),
    "max_rank": Measure("rank", _rank, "merge axes with a RESHAPE around it"),
    "max_depth": Measure(
        "depth", lambda node: of.as_nhwc(of.source_of(node))[-1], "split the last axis, or do this on the CPU"
    ),
    "max_output_depth": Measure(
        "output's depth", lambda node: of.as_nhwc(node.output)[-1], "split the last axis"
    ),
    "max_plane": Measure(
        "height times width",
        lambda node: math.prod(of.as_nhwc(of.source_of(node))[-3:-1]),
        "split the input into smaller parts",
    ),
    "max_stride": Measure(
        "stride", lambda node: max(of.strides_of(node)), "downsample in several smaller steps"
    ),
    "max_padded_stride": Measure(
        "stride, with padding or dilation,",
        _padded_stride,
        "use PAD and VALID padding, with no dilation",
    ),
    "max_dilation": Measure(
        "dilation", lambda node: max(of.dilations_of(node)), "spread the filter out with zeros"
    ),
    "max_window_height": Measure("window's height", lambda node: of.window_of(node)[0], _SMALLER_POOLS),
    "max_window_area": Measure(
        "window's area",
        lambda node: math.prod(of.window_of(node)) * of.source_of(node).is_quantized,
        _SMALLER_POOLS,
    ),
    "max_padded_window": Measure(
        "window, with padding,",
        lambda node: max(of.window_of(node)) * of.is_padded(node),
        "use VALID padding, or a smaller window",
    ),
    "max_reduced_axis": Measure("longest reduced axis", _reduced_axis, "reshape the axis into two"),
    "max_weight_sum": Measure(
        "largest sum of a channel's weights", _weight_sum, "split the layer along its input channels"
    ),
    "max_bias": Measure("largest bias", _bias, "give its weights a coarser scale"),
    "max_version": Measure("version", _version, "do without the type or option that calls for that version"),
}
