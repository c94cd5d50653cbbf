"""What the rest of the toolkit needs to know about an operator."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from quantizer._graph import Node
from quantizer._numerics import Array, DType, QParams, Range, Shape
from quantizer._ops.gradients import Gradient, by_differences, by_numbering
from quantizer._ops.matmul_views import MatmulView
from quantizer._ops.traits import Trait

# Takes one array for each input (None for an omitted one), and gives the output or a list of them.
Compute = Callable[..., Array | list[Array]]
Kernel = Callable[[Node], Compute]
# Takes the node and one shape for each input, and gives the output's. Raises ValueError on a misfit.
ShapeRule = Callable[[Node, Sequence[Shape]], Shape]

EVERYTHING = Range(-math.inf, math.inf)
REFERENCE_KERNELS = "LiteRT's reference kernels and tflite-micro"


class UnsupportedError(Exception):
    """A kernel cannot run this node. The message is the reason."""


class Constraint(Enum):
    FREE = auto()  # Inputs and output each have parameters of their own.
    TIED = auto()  # Codes are moved without rescaling, so data inputs and outputs share parameters.
    FIXED = auto()  # The kernel dictates the output's parameters.
    WEIGHTED = auto()  # A sum of products with symmetric weights, and an integer bias.
    RECURRENT = auto()  # Several matrices of weights and a state, each with rules of its own.


@dataclass(frozen=True)
class Weights:
    position: int
    channel_axis: int
    bias_position: int
    needs_bias: bool = False  # The integer kernel refuses to run without one.
    int4_version: int | None = None  # With int8 data and int4 weights. None: there is no such kernel.


@dataclass(frozen=True)
class Versions:
    """The operator's version in the file, by the type of its data."""

    int8: int = 1
    int16: int | None = None  # None: there is no int16 kernel.
    other: int = 1
    uint8: int | None = 1  # None: there is no uint8 kernel.
    by_feature: Callable[[Node], int | None] | None = None  # A later version that an option calls for.
    runtimes: Mapping[int, str] = field(default_factory=dict)  # First LiteRT release, if after 1.14.

    def of(self, dtype: DType) -> int | None:
        return {DType.INT8: self.int8, DType.UINT8: self.uint8, DType.INT16: self.int16}.get(
            dtype, self.other
        )


@dataclass(frozen=True)
class Operator:
    name: str
    constraint: Constraint | None = None  # None: never quantized, for the reason in `stays_float`.
    versions: Versions = field(default_factory=Versions)
    kernel: Kernel | None = None  # Builds the NumPy kernel or raises UnsupportedError.
    shape: ShapeRule | None = None
    data: tuple[int, ...] | None = (0,)  # The inputs that carry real values. None: all of them.
    options_table: str | None = None  # Needed only for operators that a pass creates with options.
    stays_float: str = "it has no int8 kernel"

    traits: Trait = Trait.NONE
    gradient: Gradient | None = None  # Elementwise operators, and those that move data, need none.
    bounds: Range = EVERYTHING  # Of its result.
    flat_outside: Range = EVERYTHING  # Beyond these inputs, its 8-bit result no longer changes.
    pole: int | None = None  # The input at whose zero the result is infinite.
    index_output: int | None = None  # The output that holds positions.

    weights: Weights | None = None
    # Without `weights`: the inputs that are weights if they are constant, each with the axis of its channels.
    matrix_axes: Callable[[Node], Mapping[int, int]] | None = None
    as_matmul: Callable[[Node, Shape], MatmulView] | None = None  # Takes the shape of the data input.
    symmetric_constants: bool = False  # Its constants are weights, for which fast kernels want no offset.
    int16_options: Mapping[str, int] = field(default_factory=dict)  # Set when it runs in int16.
    hybrid_options: Mapping[str, int] = field(default_factory=dict)  # Set when floats meet its codes.
    fixed: Mapping[DType, QParams] = field(default_factory=dict)
    # From the operands' scales, the step between the results that the integer arithmetic can give.
    # Kernels refuse or abort on an output scale that is far finer.
    grain: Callable[[Sequence[float]], float] | None = None
    min_input_scale: float = 0.0
    refuses_negatives: bool = False  # The kernel stops with an error at a code below the zero point.
    # What some kernel gets wrong, though the specification allows it, if the node reads this integer type.
    # It is judged by shapes and types alone, and thus holds for any input. The node may still be float.
    fault: Callable[[Node, DType], str | None] = lambda node, dtype: None
    broken_kernel: str = ""  # For one that we never quantize: what is wrong where other tools do.

    # These three describe TIED operators.
    propagates_backward: bool = False  # It hands its output's parameters to its inputs.
    mixes_values: bool = False  # It averages or adds, so clipping its input would change its output.
    needs_zero_offset: bool = False  # It fills with the code 0, whatever the zero point.

    @cached_property
    def _all_traits(self) -> int:
        moves = (
            Trait.MOVES_DATA if self.constraint is Constraint.TIED and not self.mixes_values else Trait.NONE
        )
        return (self.traits | moves | (Trait.MULTIPLIES_MATRICES if self.weights else Trait.NONE)).value

    def has(self, traits: Trait) -> bool:
        """Any of these."""
        return bool(self._all_traits & traits.value)

    @property
    def gradient_rule(self) -> Gradient | None:
        if self.gradient:
            return self.gradient
        if self.has(Trait.ELEMENTWISE):
            return by_differences
        return by_numbering if self.has(Trait.MOVES_DATA) else None

    def data_positions(self, node: Node) -> list[int]:
        """Shapes, axes, indices, weights and biases are not among these."""
        positions = range(len(node.inputs)) if self.data is None else self.data
        return [position for position in positions if node.optional_input(position) is not None]

    def fixed_params(self, dtype: DType) -> QParams | None:
        if dtype is DType.UINT8 and DType.INT8 in self.fixed:
            return self.fixed[DType.INT8].as_type(dtype)
        return self.fixed.get(dtype)

    def version_for(self, node: Node) -> int:
        dtype = node.input(self.data_positions(node)[0]).dtype if self.constraint else None
        versions = self.versions
        version = versions.other if dtype is None else versions.of(dtype) or versions.int8
        if dtype is DType.INT8 and self.weights and node.input(self.weights.position).dtype is DType.INT4:
            version = self.weights.int4_version or version
        return max(version, (versions.by_feature and versions.by_feature(node)) or 0)


def same_shape(node: Node, shapes: Sequence[Shape]) -> Shape:
    return shapes[0]


def above_rank(rank: int, version: int, position: int = 0) -> Callable[[Node], int | None]:
    return lambda node: version if len(node.input(position).shape) > rank else None
