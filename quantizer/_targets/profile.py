"""The form of a target profile. The docstrings of the fields become those of the JSON Schema.

These are plain dataclasses, since importing pydantic takes longer than quantizing a small model.
"""

from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from annotated_types import Ge, Gt, Le, MinLen

from quantizer._numerics import DType, QParams
from quantizer._schemes import Granularity, SchemeName

TypeName = Literal["float32", "float16", "int4", "int8", "uint8", "int16", "int32", "int64", "bool"]
Condition = Literal[
    "batch_of_one",
    "axis_after_batches",
    "bias",
    "bias_scale",
    "constant_scalars",
    "crop_of_whole_strides",
    "depth_axis",
    "depth_reduced_alone",
    "equal_dilations",
    "exact_upscaling",
    "explicit_squeeze",
    "constant_weights_or_int8",
    "forward_spatial_strides",
    "fused_relu",
    "inner_three_axes",
    "multiplier_below_one",
    "no_activation",
    "no_broadcast",
    "no_crops",
    "no_empty_axes",
    "no_groups",
    "no_int32_activation",
    "no_output_padding",
    "no_padding",
    "no_scalars",
    "no_shared_adjoint",
    "not_last_axis",
    "one_row",
    "plain_lstm",
    "small_transpose",
    "sum_fits_32_bits",
    "square_output",
    "symmetric_int8",
    "two_inputs_with_constant",
    "uint8_with_int8",
    "unit_strides",
    "upscale_by_2_4_8",
    "upscale_by_powers_of_2",
    "zero_constants",
]
Limit = Annotated[float, Ge(0)] | None  # A profile lifts an inherited limit with `inf`.
Positive = Annotated[float, Gt(1e-15), Le(1e15)]
Cycles = Annotated[float, Ge(0), Le(1e15)]
Count = Annotated[int, Ge(1), Le(2**20)]


class _Table:
    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "use_attribute_docstrings": True}


@dataclass(frozen=True, kw_only=True)
class FixedOutput(_Table):
    scale: Positive
    zero_point: int = 0


@dataclass(frozen=True, kw_only=True)
class Rules(_Table):
    """What a target asks of one operator. A key that is left out asks nothing."""

    types: tuple[TypeName, ...] | None = None
    """The types of its data. An empty list withdraws the operator."""
    output_types: tuple[TypeName, ...] | None = None
    """For operators that change the type."""
    weight_types: tuple[TypeName, ...] | None = None
    """For quantized weights."""
    index_types: tuple[TypeName, ...] | None = None
    """For indices, axes and sizes."""
    hybrid: bool = True
    """Whether float data may meet quantized weights."""
    per_channel: tuple[TypeName, ...] | None = None
    """The types of constants that may have a scale for each channel."""
    per_channel_data: tuple[TypeName, ...] | None = None
    """The types of data with which they may."""
    granularity: Granularity | None = None
    """What its weights get unless the user says otherwise."""
    needs_scales: bool = False
    """Whether 8-bit and 16-bit operands must have a scale."""
    same_scale: bool = False
    """Whether inputs and output must share scale and zero point."""
    fixed_output: dict[TypeName, FixedOutput] = field(default_factory=dict)
    """The output's scale and zero point, by type."""
    max_version: Limit = None
    """Of the operator, as the file states it."""
    shapes: Literal["any", "dynamic-batch", "static"] = "any"
    """Which sizes the file may leave open."""
    constant_inputs: tuple[Annotated[int, Ge(0)], ...] = ()
    """The positions of inputs that must be constant."""
    unset_options: tuple[str, ...] = ()
    """Options that must be false or 0, by their names in the schema."""
    ranks: tuple[int, ...] | None = None
    """The only ranks that its first data input may have."""
    max_inputs: Limit = None
    max_rank: Limit = None
    max_depth: Limit = None
    """The size of the input's last axis."""
    max_output_depth: Limit = None
    max_plane: Limit = None
    """The input's height times its width."""
    max_stride: Limit = None
    max_padded_stride: Limit = None
    """Where the input is padded, or the filter dilated."""
    max_dilation: Limit = None
    max_window_height: Limit = None
    max_window_area: Limit = None
    """For quantized data."""
    max_padded_window: Limit = None
    """Height and width, where the input is padded."""
    max_reduced_axis: Limit = None
    max_weight_sum: Limit = None
    """Of the magnitudes of one output channel's quantized weights."""
    max_bias: Limit = None
    """The magnitude of a quantized bias."""
    requires: tuple[Condition, ...] = ()
    """Conditions that take no number."""

    def fixed_params(self, dtype: DType) -> QParams | None:
        fixed = next((fixed for name, fixed in self.fixed_output.items() if name == str(dtype)), None)
        return QParams.of(dtype, fixed.scale, fixed.zero_point) if fixed else None

    def allows_per_channel(self, constant: DType, data: DType) -> bool:
        pairs = (constant, self.per_channel), (data, self.per_channel_data)
        return all(allowed is None or str(dtype) in allowed for dtype, allowed in pairs)


@dataclass(frozen=True, kw_only=True)
class Defaults(_Table):
    """What `quantize --target` does where no flag says otherwise."""

    scheme: SchemeName = "int8"
    granularity: Granularity = "channel"
    fallback: Literal["float", "int16", "none"] = "float"
    io_type: Literal["scheme", "float32", "int8", "uint8", "int16"] = "scheme"
    """With "scheme", the type of the scheme's activations."""


@dataclass(frozen=True, kw_only=True)
class Kernels(_Table):
    """What the CPU kernels that run the file can do. Setting `format` resets these to that format's."""

    runtime: str = "LiteRT"
    """Their name in messages."""
    like_litert: bool = True
    """Whether they have the types and the faults of LiteRT's. If not, an operator takes every scheme."""
    hybrid: bool = True
    """Whether float operators read quantized weights. If not, a DEQUANTIZE stands between them."""
    per_channel_uint8: bool = False
    """Whether uint8 weights may be per-channel."""
    mixed_int16: bool = True
    """Whether a sensitive layer of an 8-bit model may become int16. If not, float is preferred."""
    forgets_lstm_state: bool = False
    """Whether an integer LSTM may start each call from zero. That of a streaming model is then unrolled."""
    extra_operators: tuple[str, ...] = ()
    """Operators to quantize that would stay float in LiteRT."""
    wrong_in_uint8: tuple[str, ...] = ()
    """Operators that are never given that type."""
    right_in_uint8: tuple[str, ...] = ()
    """If there are any, a warning names the other uint8 operators, and a per-channel FULLY_CONNECTED."""


@dataclass(frozen=True, kw_only=True)
class Partitions(_Table):
    limit: Limit = None
    """How many the accelerator takes."""
    keep: Literal["largest", "first"] = "largest"
    """Which stay when there are more. "largest" counts operators."""
    dynamic_graphs: bool = True
    """False: one tensor whose size is only known while running leaves the whole graph to the CPU."""


@dataclass(frozen=True, kw_only=True)
class Memory(_Table):
    capacity: Positive | None = None
    """Bytes on the chip."""
    is_limit: bool = False
    """Whether `quantize` must keep within the capacity. True if your own profile states the capacity."""
    flash: Positive | None = None
    """The most bytes that the file may take."""
    holds: Literal["activations", "weights", "arena"] = "activations"
    """An "arena" is tflite-micro's: the activations, and all that its interpreter and kernels keep."""


@dataclass(frozen=True, kw_only=True)
class Costs(_Table):
    """The machine that cycles are estimated for."""

    clock_mhz: Positive = 500
    macs: Positive = 256
    """8-bit multiply-accumulates a cycle. Wider data takes proportionally longer."""
    tile: tuple[Count, Count, Count] = (1, 1, 16)
    """The rows, columns and channels of the results that the array works on at once."""
    pass_cycles: Count = 1
    """The array takes its weights in blocks that last this long."""
    native_stride: Count | None = None
    """With a larger one, an operator is started anew for each step, and fetches its weights again."""
    native_dilation: Count | None = None
    """A dilation that does not divide this one is reached by spreading the filter out with zeros."""
    array_weights: Positive = 256
    """Weights that enter the array in a cycle."""
    steps_per_cycle: Positive = 16
    """Of the output stage, which rescales sums and does all that the array does not."""
    steps: dict[str, Positive] = field(default_factory=dict)
    """For each element, by operator. ARRAY is for results of the array, and OTHER, by the byte, for the rest.
    Both default to 1. If BATCH_MATMUL is listed, it runs here, and its steps are for each product.
    SOFTMAX_ROW is added for each row, and INTERLEAVE for each result of a depth multiplier.
    GENTLE_PRELU is for a PRELU whose slopes are all below 1."""
    chains: bool = False
    """Whether an ADD, SUB or MUL is free where it can take another operator's results as they come."""
    startup: Cycles = 0
    """Cycles to fill and drain the pipeline, for each operator that lasts at least as long."""
    compressed_weights: bool = False
    """Whether weights are fetched in an entropy code."""
    weight_bytes: Positive = 8
    """Bytes a cycle from where weights are kept."""
    weight_latency: Cycles = 0
    """Cycles until a read from there is answered."""
    lstm_waits: Cycles = 12
    """How often each step of a fused LSTM waits that long: for its eight matrices, and for its state."""
    border_latency: Cycles = 0
    """Cycles to fetch each cell of a PAD's border from there. With 0, borders are not fetched."""
    row_cycles: Cycles = 0
    """Further cycles for each result of an elementwise operator whose constant is too deep to be kept."""
    activation_bytes: Positive = 8
    """Bytes a cycle from and to where activations are kept."""
    thin_input_bytes: Positive | None = None
    """The same where a layer reads a partition's input that has fewer channels than a tile."""
    cpu_macs: Positive = 2
    """Multiply-accumulates or elements that the CPU does in one of the accelerator's cycles."""


@dataclass(frozen=True, kw_only=True)
class Cpu(_Table):
    """Nanoseconds, for a target without an accelerator. The tables go by the type of an operator's data."""

    name: str = ""
    """Of the processor that they hold for. Without one, no time is estimated."""
    operator: Cycles = 0
    """To start one."""
    product: dict[TypeName, Cycles] = field(default_factory=dict)
    """For each multiply-accumulate of a layer."""
    depthwise_product: dict[TypeName, Cycles] = field(default_factory=dict)
    result: dict[TypeName, Cycles] = field(default_factory=dict)
    """For each value that a layer writes."""
    weight_byte: Cycles = 0
    """A layer takes at least as long as reading its weights."""
    value: dict[TypeName, Cycles] = field(default_factory=dict)
    """For each value of any other operator that computes."""
    moved_byte: Cycles = 0
    slow_value: dict[TypeName, Cycles] = field(default_factory=dict)
    """In place of `value`, where the delegate does not take the operator."""
    slow_layer: dict[TypeName, Positive] = field(default_factory=dict)
    """How many times longer a layer takes there."""


@dataclass(frozen=True, kw_only=True)
class Prices(_Table):
    """What 1% more of each must gain, in percent of the output's amplitude that is no longer noise."""

    time: Cycles = 0.02
    ram: Cycles = 0.002
    flash: Cycles = 0.005


@dataclass(frozen=True, kw_only=True)
class Target(_Table):
    """A runtime or an accelerator that models are quantized for."""

    version: Literal[1] = 1
    """Of this form."""
    extends: str | None = None
    """A built-in target, or a file beside this one. Tables are merged, and other values replaced."""
    name: str = ""
    """By default the file's."""
    description: str = ""
    unverified: tuple[str, ...] = ()
    """The keys and tables whose values were checked against neither the target nor its maker's sources."""
    format: Literal["tflite", "circle"] = "tflite"
    host: Literal["litert", "micro", "circle"] | None = None
    """For an accelerator, the runtime whose CPU kernels take the operators that it leaves."""
    delegate: Literal["none", "xnnpack"] = "none"
    """With "xnnpack", the file is written in the forms that this delegate of LiteRT runs fast."""
    rounding: Literal["reference", "micro"] = "reference"
    reusable_executions: bool = True
    """Whether its driver can compute one execution several times."""
    compiler_merges: tuple[Literal["blocked_convolutions", "reshape_sizes"], ...] = ()
    """What its compiler removes first: SPACE_TO_BATCH_ND and BATCH_TO_SPACE_ND around a convolution, and
    the operators that compute a RESHAPE's size from shapes."""
    normalizes_by_l2: bool = False
    """Whether a layer normalization becomes an 8-bit L2_NORMALIZATION, where it would stay float."""
    schemes: Annotated[tuple[SchemeName, ...], MinLen(1)] = ("int8",)
    defaults: Defaults = field(default_factory=Defaults)
    kernels: Kernels = field(default_factory=Kernels)
    partitions: Partitions = field(default_factory=Partitions)
    memory: Memory = field(default_factory=Memory)
    costs: Costs = field(default_factory=Costs)
    cpu: Cpu = field(default_factory=Cpu)
    prices: Prices = field(default_factory=Prices)
    unlisted_operators: bool = False
    """Whether it runs operators that have no table under `operators`."""
    every_operator: Rules = field(default_factory=Rules)
    """An operator's own table replaces these keys, but adds to `requires`."""
    operators: dict[str, Rules] = field(default_factory=dict)

    @property
    def is_accelerator(self) -> bool:
        return self.host is not None

    @property
    def uses_xnnpack(self) -> bool:
        return self.delegate == "xnnpack" and self.format == "tflite" and not self.is_accelerator

    def rules(self, op: str) -> Rules | None:
        """None for an operator that the target does not have."""
        rules = self.operators.get(op, self.every_operator if self.unlisted_operators else None)
        return None if rules is None or rules.types == () else rules
