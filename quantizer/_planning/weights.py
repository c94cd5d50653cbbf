"""Scales for weights and biases, under integer activations and under float ones."""

from dataclasses import replace

import numpy as np

from quantizer._graph import Model, Node, Tensor, Use
from quantizer._numerics import Array, DType, QParams, round_half_away
from quantizer._numerics.qparams import FLOAT16_RANGE
from quantizer._ops import Trait, Weights, definition_of, has_trait
from quantizer._passes.editing import is_plain_float
from quantizer._planning.measuring import extents, finite, searched_scales
from quantizer._planning.plan import Choice, Plan
from quantizer._planning.requests import Refusals
from quantizer._planning.support import rules_for
from quantizer._planning.weight_formats import Constant, block_refusal, float_constants, is_read_quantized
from quantizer._text import counted

BIAS_TYPES = {DType.INT8: DType.INT32, DType.UINT8: DType.INT32, DType.INT16: DType.INT64}
# Half of what the kernels can sum to, which leaves room for the rounding of the weights.
_SUM_LIMITS = {DType.INT8: 2.0**30, DType.UINT8: 2.0**30, DType.INT16: 2.0**46}
_SMALLEST_BIAS_SCALE = 1e-35  # A normal float32.
# A tensor stays float if it has fewer values than this, and also under this share of all the weights.
_SMALL, _SMALL_SHARE = 1024, 0.01
_FLOAT16 = QParams.of(DType.FLOAT16, 1.0)


class WeightPlanner:
    """Gives parameters to the weights of each node in `plan.weights`."""

    def __init__(self, plan: Plan) -> None:
        self._plan, self._refusals = plan, Refusals(plan)
        self._zero_channels: dict[Node, int] = {}
        self._widened_channels: dict[Node, int] = {}
        self._without_blocks: dict[Node, str] = {}
        self._outside_float16: list[Tensor] = []

    def choose_for_integers(self, node: Node, roles: Weights, source: QParams) -> None:
        """The bias must fit the kernel's sums, so this is repeated until the activations have settled."""
        plan, weights, bias = self._plan, node.input(roles.position), node.optional_input(roles.bias_position)
        dtype = plan.weights[node].dtype
        offsets = np.abs(finite(bias.value, bias)).reshape(-1).astype(np.float64) if bias else np.zeros(1)
        self._block_size(node)  # No such kernel takes blocks, which this reports.
        if weights.is_constant:
            params = self._params_beside_bias(node, roles, source, offsets)
        else:
            floor = float(offsets.max()) / source.scale / _SUM_LIMITS[source.dtype]
            params = QParams.covering(plan.range_of(weights), dtype, symmetric=True, min_scale=floor)
        kind = "asymmetric" if dtype is DType.UINT8 else "symmetric"
        plan.reads[Use(node, roles.position)] = Choice(params, f"{kind} weights")
        if bias:
            bias_params = QParams.of(BIAS_TYPES[source.dtype], source.scale * np.array(params.scales))
            plan.reads[Use(node, roles.bias_position)] = Choice(bias_params, "input scale times weight scale")

    def choose_for_floats(self, model: Model) -> None:
        """Weight-only, dynamic-range and float16 quantization."""
        plan = self._plan
        if not (nodes := [node for node in plan.weights if node not in plan.types]):
            return
        found = {node: float_constants(node) for node in model.nodes()}
        total = sum({each.tensor.buffer: each.size for all_of in found.values() for each in all_of}.values())
        for node in nodes:
            is_named = node in plan.choices.named or node in plan.requested_weights
            for constant in found[node]:
                if is_named or constant.size >= min(_SMALL, _SMALL_SHARE * total):
                    self._compress(constant)
            self._halve_bias(node)
            if plan.weights[node].dtype is not DType.INT4:
                self._block_size(node)
            if node in plan.choices.named and not any(each.use in plan.reads for each in found[node]):
                wish = plan.choices.types.get(node, plan.settings.scheme.name)
                self._refusals.add(node, wish, "it has no float weights that can be stored so")
        if not (plan.settings.scheme.needs_data or plan.reads):
            name = plan.settings.scheme.name
            plan.warn("nothing-to-compress", f"the model has no weights that {name} would make smaller")

    def report(self) -> None:
        plan = self._plan
        self._refusals.warn()
        for counts, action in (
            (self._zero_channels, "gave all-zero weights a usable scale"),
            (self._widened_channels, "widened the weight scale so that the bias fits"),
        ):
            if layers := [node for node, count in counts.items() if count]:
                others = f" and {counted(len(layers) - 1, 'other layer')}" if len(layers) > 1 else ""
                channels = counted(sum(counts.values()), "channel")
                plan.repairs.append(f"{action}: {channels} of {layers[0]}{others}")
        if tensors := self._outside_float16:
            plan.repairs.append(
                f"kept {counted(len(tensors), 'constant')} in float32, "
                f"since float16 cannot hold the values, such as those of {tensors[0].name!r}"
            )
        if refused := self._without_blocks:
            first, reason = next(iter(refused.items()))
            plan.warn(
                "no-blocks",
                f"{counted(len(refused), 'layer')} cannot have blocks and got per-channel weights, "
                f"such as {first}: {reason}",
            )

    def _block_size(self, node: Node) -> int:
        """0 where the node asks for no blocks, or cannot have them, which is then reported."""
        dtype, _, size, _ = self._plan.weights[node]
        is_in_recipe = node in self._plan.choices.block_sizes
        if dtype is not DType.INT4:
            if size and is_in_recipe:
                self._refusals.add(node, "blocks", "only w4 weights come in blocks")
        elif not size or not (reason := block_refusal(node, self._plan)):
            return size
        elif is_in_recipe:
            self._refusals.add(node, f"blocks of {size}", reason)
        else:
            self._without_blocks[node] = reason
        return 0

    def _is_per_channel(self, node: Node) -> bool:
        plan, target = self._plan, self._plan.settings.target
        dtype, wanted, _, _ = plan.weights[node]
        if node not in plan.types:  # A DEQUANTIZE can stand in for any kernel.
            return wanted != "layer"
        rules = rules_for(node, plan)
        has_kernel = dtype is not DType.UINT8 or target.kernels.per_channel_uint8
        if has_kernel and rules.allows_per_channel(dtype, plan.types[node]):
            return (wanted or rules.granularity or target.defaults.granularity) == "channel"
        if plan.choices.granularities.get(node) == "channel":
            self._refusals.add(
                node, "per-channel weights", f"on {target.name} its {dtype} weights must be per-tensor"
            )
        return False

    def _scales(self, node: Node, tensor: Tensor, axis: int, block: int = 0) -> Array:
        """From the weights alone: for each block, for each channel, or for the whole."""
        dtype, is_per_channel = self._plan.weights[node].dtype, self._is_per_channel(node)
        low, high, _ = extents(tensor, axis)
        if dtype is DType.INT4:
            return searched_scales(tensor, axis if is_per_channel else None, block)
        if not is_per_channel:
            low, high = low.min(keepdims=True), high.max(keepdims=True)
        return np.asarray((high - low if dtype is DType.UINT8 else np.maximum(-low, high)) / dtype.limits[1])

    def _compress(self, constant: Constant) -> None:
        plan, dtype = self._plan, self._plan.weights[constant.use.node].dtype
        if constant.axis is None and (dtype.is_integer or constant.size < _SMALL):
            return
        if params := self._params_alone(constant) if dtype.is_integer else self._float16(constant.tensor):
            plan.reads[constant.use] = Choice(params, f"{dtype} weights with float activations")
            if not is_read_quantized(constant, params, plan):
                plan.dequantized.add(constant.use)

    def _halve_bias(self, node: Node) -> None:
        """XNNPACK in LiteRT 1.4 and 2.1 takes float16 weights only with a float16 bias."""
        plan, roles = self._plan, definition_of(node).weights
        if not roles or plan.weights[node].dtype is not DType.FLOAT16:
            return
        weights, bias = Use(node, roles.position), Use(node, roles.bias_position)
        values = node.optional_input(roles.bias_position)
        fits = values and is_plain_float(values) and np.abs(values.value).max(initial=0) <= FLOAT16_RANGE[1]
        if fits and weights in plan.reads:
            plan.reads[bias] = plan.reads[weights]
            plan.dequantized.add(bias)

    def _float16(self, tensor: Tensor) -> QParams | None:
        largest = max(-(values := tensor.value).min(), values.max())
        if largest == 0 or FLOAT16_RANGE[0] <= largest <= FLOAT16_RANGE[1]:
            return _FLOAT16
        self._outside_float16.append(tensor)
        return None

    def _params_alone(self, weights: Constant) -> QParams:
        plan, node, tensor, axis = self._plan, weights.use.node, weights.tensor, weights.axis or 0
        dtype, block = plan.weights[node].dtype, self._block_size(node)
        if (given := plan.weight_params.get(node)) and given.dtype is dtype:
            return given
        scales = self._scales(node, tensor, axis, block)
        if block:
            params = QParams.of_blocks(dtype, scales, block)
        else:  # Zeros are exact at any scale.
            params = QParams.of(dtype, np.maximum(scales.astype(np.float64), 1e-30), axis=axis)
        # Nothing sums the errors of a table's row, and a batch of matrices has no single channel.
        has_channels = bool(definition_of(node).weights) or len(tensor.shape) == 2
        is_balanced = has_trait(node, Trait.MULTIPLIES_MATRICES) and has_channels and params.axis == axis
        return replace(params, is_narrow=dtype is DType.INT8, is_balanced=is_balanced)

    def _params_beside_bias(self, node: Node, roles: Weights, source: QParams, offsets: Array) -> QParams:
        plan, tensor, given = self._plan, node.input(roles.position), self._plan.weight_params.get(node)
        dtype, scales = plan.weights[node].dtype, self._scales(node, tensor, roles.channel_axis)
        low, _, total = extents(tensor, roles.channel_axis)
        output_step = plan.stored[node.output].params.scale / source.scale
        needed = (offsets / source.scale + total * 2**source.dtype.bits) / _SUM_LIMITS[source.dtype]
        # Kernels take a smaller multiplier for zero, and the bias would be lost with it.
        needed = np.maximum(needed, output_step * 2**-30 * (offsets > 0))
        if (limit := rules_for(node, plan).max_bias) is not None:
            needed = np.maximum(needed, offsets / source.scale / (0.99 * max(limit, 1)))
        if len(scales) == 1:
            low, needed = low.min(keepdims=True), needed.max(keepdims=True)

        # Zeros are exact at any scale, so theirs only has to suit the bias.
        is_zero = scales == 0
        scales = np.where(is_zero, output_step / 2**10 if is_zero.all() else scales[~is_zero].min(), scales)
        zero_points = round_half_away(-low / scales).astype(int) if dtype is DType.UINT8 else 0
        given = given or _trained(node, roles, dtype, len(scales))
        if given and not given.is_per_axis and not plan.weight_params.get(node):
            scales, needed, is_zero = scales[:1], needed.max(keepdims=True), is_zero.all(keepdims=True)
        # Parameters for another type are left over from before the layer was given this one.
        if given and given.dtype is dtype and len(given.scales) == len(scales):
            scales, zero_points = np.array(given.scales), np.array(given.zero_points)
        self._zero_channels[node] = int(is_zero.sum())
        self._widened_channels[node] = int((needed > scales).sum())
        scales = np.maximum(np.maximum(scales, needed), _SMALLEST_BIAS_SCALE / min(source.scale, 1))
        params = QParams.of(dtype, scales, zero_points, roles.channel_axis)
        # Weights that are narrower than the activations bring nearly all of the error.
        is_narrower = dtype is DType.INT4 or plan.settings.scheme.activations is DType.INT16
        is_balanced = given.is_balanced if given else is_narrower
        is_balanced &= dtype in (DType.INT4, DType.INT8) and params.axis == roles.channel_axis
        return replace(params, is_narrow=dtype in (DType.INT8, DType.INT16), is_balanced=is_balanced)


def _trained(node: Node, roles: Weights, dtype: DType, channels: int) -> QParams | None:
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
