"""Scales for weights and biases, chosen once the activations' have settled."""

from dataclasses import replace

import numpy as np

from quantizer._graph import Node, Use
from quantizer._numerics import Array, DType, QParams, round_half_away
from quantizer._ops import Weights
from quantizer._planning.measuring import extents, finite
from quantizer._planning.plan import Choice, Plan
from quantizer._planning.requests import Refusals
from quantizer._planning.schemes import integer_scheme
from quantizer._planning.support import rules_for
from quantizer._text import counted

BIAS_TYPES = {DType.INT8: DType.INT32, DType.UINT8: DType.INT32, DType.INT16: DType.INT64}
# Half of what the kernels can sum to, which leaves room for the rounding of the weights.
_SUM_LIMITS = {DType.INT8: 2.0**30, DType.UINT8: 2.0**30, DType.INT16: 2.0**46}
_SMALLEST_BIAS_SCALE = 1e-35  # A normal float32.


class WeightPlanner:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._refusals = plan, Refusals(plan)
        self._zero_channels: dict[Node, int] = {}
        self._widened_channels: dict[Node, int] = {}

    def finish(self) -> None:
        self._refusals.warn()
        for counts, action in (
            (self._zero_channels, "gave all-zero weights a usable scale"),
            (self._widened_channels, "widened the weight scale so that the bias fits"),
        ):
            if layers := [node for node, count in counts.items() if count]:
                others = f" and {counted(len(layers) - 1, 'other layer')}" if len(layers) > 1 else ""
                channels = counted(sum(counts.values()), "channel")
                self._plan.repairs.append(f"{action}: {channels} of {layers[0]}{others}")

    def choose(self, node: Node, roles: Weights, source: QParams) -> None:
        plan, weights, bias = self._plan, node.input(roles.position), node.optional_input(roles.bias_position)
        dtype = integer_scheme(source.dtype, plan.settings.target).weights
        offsets = np.abs(finite(bias.value, bias)).reshape(-1).astype(np.float64) if bias else np.zeros(1)
        if node in plan.choices.block_sizes:
            self._refusals.add(node, "blocks", "only w4 weights come in blocks")
        if weights.is_constant:
            params = self._params(node, roles, dtype, source, offsets)
        else:
            floor = float(offsets.max()) / source.scale / _SUM_LIMITS[source.dtype]
            params = QParams.covering(plan.range_of(weights), dtype, symmetric=True, min_scale=floor)
        kind = "asymmetric" if dtype is DType.UINT8 else "symmetric"
        plan.reads[Use(node, roles.position)] = Choice(params, f"{kind} weights")
        if bias:
            bias_params = QParams.of(BIAS_TYPES[source.dtype], source.scale * np.array(params.scales))
            plan.reads[Use(node, roles.bias_position)] = Choice(bias_params, "input scale times weight scale")

    def _is_per_channel(self, node: Node, dtype: DType) -> bool:
        plan, rules = self._plan, rules_for(node, self._plan)
        wanted = plan.granularity_of(node) or rules.granularity or plan.settings.target.defaults.granularity
        # An accelerator's model also has to run on its host, and TFLite has no such kernel for uint8.
        has_kernel = dtype is not DType.UINT8 or plan.settings.target.format == "circle"
        if has_kernel and rules.allows_per_channel(dtype):
            return wanted == "channel"
        if plan.choices.granularities.get(node) == "channel":
            reason = f"on {plan.settings.target.name} its {dtype} weights must be per-tensor"
            self._refusals.add(node, "a scale for each channel", reason)
        return False

    def _trained(self, node: Node, roles: Weights, dtype: DType, channels: int) -> QParams | None:
        """The parameters of quantization-aware training, if the kernel takes them. They round nothing."""
        buffer = node.input(roles.position).buffer
        if buffer is None or (params := buffer.trained) is None or dtype.bits != 8:
            return None
        if params.is_per_axis and (params.axis, len(params.scales)) != (roles.channel_axis, channels):
            return None
        if dtype is DType.UINT8:
            return params.as_type(dtype)
        low, high, _ = extents(node.input(roles.position), roles.channel_axis)
        # A range of 256 steps reaches -128, which becomes -127.
        fits = np.all(np.maximum(-low, high) < 128.5 * np.array(params.scales))
        return QParams.of(dtype, params.scales, 0, params.axis) if fits else None

    def _params(self, node: Node, roles: Weights, dtype: DType, source: QParams, offsets: Array) -> QParams:
        plan, given = self._plan, self._plan.weight_params.get(node)
        low, high, total = extents(node.input(roles.position), roles.channel_axis)
        needed = (offsets / source.scale + total * 2**source.dtype.bits) / _SUM_LIMITS[source.dtype]
        # Kernels take a smaller multiplier for zero, and the bias would be lost with it.
        needed = np.maximum(
            needed, plan.stored[node.output].params.scale / source.scale * 2**-30 * (offsets > 0)
        )
        if (limit := rules_for(node, plan).max_bias) is not None:
            needed = np.maximum(needed, offsets / source.scale / (0.99 * max(limit, 1)))
        if not self._is_per_channel(node, dtype):
            low, high, needed = low.min(keepdims=True), high.max(keepdims=True), needed.max(keepdims=True)
        scales = (high - low if dtype is DType.UINT8 else np.maximum(-low, high)) / dtype.limits[1]

        # Zeros are exact at any scale, so theirs only has to suit the bias.
        is_zero = scales == 0
        fine_enough = plan.stored[node.output].params.scale / source.scale / 2**10
        scales = np.where(is_zero, fine_enough if is_zero.all() else scales[~is_zero].min(), scales)
        zero_points = round_half_away(-low / scales).astype(int) if dtype is DType.UINT8 else 0
        given = given or self._trained(node, roles, dtype, len(scales))
        if given and not given.is_per_axis and not plan.weight_params.get(node):
            scales, needed, is_zero = scales[:1], needed.max(keepdims=True), is_zero.all(keepdims=True)
        # Parameters for another type are left over from before the layer was given this one.
        if given and given.dtype is dtype and len(given.scales) == len(scales):
            scales, zero_points = np.array(given.scales), np.array(given.zero_points)
        self._zero_channels[node] = int(is_zero.sum())
        self._widened_channels[node] = int((needed > scales).sum())
        scales = np.maximum(np.maximum(scales, needed), _SMALLEST_BIAS_SCALE / min(source.scale, 1))
        params = QParams.of(dtype, scales, zero_points, roles.channel_axis)
        # Next to int16 activations, the rounding of int8 weights is nearly all of the error.
        is_balanced = given.is_balanced if given else plan.settings.scheme.name == "int16x8"
        is_balanced &= dtype is DType.INT8 and params.axis == roles.channel_axis
        return replace(params, is_narrow=dtype is not DType.UINT8, is_balanced=is_balanced)
