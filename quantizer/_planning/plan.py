"""Every decision about types and parameters, each with its reason."""

from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from quantizer._errors import ModelError
from quantizer._graph import Copies, Graph, Node, Tensor, Use
from quantizer._notices import Notice
from quantizer._numerics import DType, QParams, Range
from quantizer._numerics.statistics import Observed
from quantizer._ops.control import Passage
from quantizer._planning.schemes import SCHEMES, Scheme
from quantizer._reasons import Cause, Reason
from quantizer._recipes import Choices
from quantizer._targets import Target, load_target

FALLBACKS = {"float": DType.FLOAT32, "int16": DType.INT16, "none": DType.INT8}
IO_TYPES = {str(dtype): dtype for dtype in (DType.FLOAT32, DType.INT8, DType.UINT8, DType.INT16)}

_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Settings:
    fallback: DType = DType.FLOAT32  # The most that a sensitive or unsupported region may get.
    granularity: str | None = None  # None leaves it to the target, which may go by the operator.
    input_type: DType = DType.FLOAT32
    output_type: DType = DType.FLOAT32
    scheme: Scheme = SCHEMES["int8"]
    target: Target = field(default_factory=lambda: load_target("litert"), hash=False, repr=False)
    block_size: int = 0  # Of w4 weights, if they come in blocks.
    open_sides: tuple[str, ...] = ()  # "input" and "output", unless the user chose their type.
    is_default: bool = False  # The user chose nothing but the target.

    @property
    def widest(self) -> DType:
        """The widest type that an operator may get."""
        return max(self.scheme.activations, self.fallback, key=lambda dtype: dtype.bits)


class WeightFormat(NamedTuple):
    """How a node's weights are stored, whatever the type of its activations."""

    dtype: DType
    granularity: str | None = None  # None leaves it to the target.
    block_size: int = 0  # Of int4 weights, if they come in blocks.
    is_hybrid: bool = False  # With float activations, the kernel itself is to read the quantized weights.


class Choice(NamedTuple):
    params: QParams
    reason: str  # For people to read. No decision rests on it.


@dataclass
class Plan:
    """Whatever has no entry stays as it is. Where a read differs from what is stored, a conversion goes."""

    settings: Settings
    observed: dict[Tensor, Observed]
    # What a search or a recipe asks for, and why. It wins over the automatic choice.
    requested: dict[Node, tuple[DType, str]] = field(default_factory=dict)
    # Taken as they are for a layer's weights, unless the bias would not fit.
    weight_params: dict[Node, QParams] = field(default_factory=dict)
    choices: Choices = field(default_factory=Choices)  # A recipe's.
    requested_weights: dict[Node, WeightFormat] = field(default_factory=dict)  # They win over any scheme.

    # Precision.
    types: dict[Node, DType] = field(default_factory=dict)  # Of the activations.
    weights: dict[Node, WeightFormat] = field(default_factory=dict)
    reasons: dict[Node, Reason] = field(default_factory=dict)  # Why a node is not of the scheme's type.
    uncounted: set[Node] = field(default_factory=set)  # SUMs whose number of terms the file does not fix.
    passages: dict[Passage, DType] = field(default_factory=dict)

    # Parameters.
    results: set[Tensor] = field(default_factory=set)  # The outputs of all graphs.
    symmetric: set[Tensor] = field(default_factory=set)  # A fast kernel wants them without a zero point.
    tied: dict[Tensor, Choice] = field(default_factory=dict)  # They hold a state that a caller hands on.
    stored: dict[Tensor, Choice] = field(default_factory=dict)
    reads: dict[Use, Choice] = field(default_factory=dict)
    dequantized: set[Use] = field(default_factory=set)  # Reads of weights that go through a DEQUANTIZE.
    returns: dict[tuple[Graph, int], Choice] = field(default_factory=dict)
    min_scales: dict[Tensor, float] = field(default_factory=dict)

    repairs: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    # How many repairs and warnings there were before solving. None until then.
    notes_before_solving: tuple[int, int] | None = None
    # The target's answers so far, by node, type, and whether an accelerator gave them. Copies share them.
    refusals: dict[tuple[Node, DType, bool], Reason | None] = field(default_factory=dict, repr=False)

    @property
    def needs_data(self) -> bool:
        return needs_data(self.settings, self.choices)

    def fresh(self, copies: Copies | None = None) -> "Plan":
        """The inputs alone, to edit and solve without touching this plan. `copies` moves them to a copy."""
        repairs, warnings = self.notes_before_solving or (None, None)
        nodes, tensors = (copies.nodes, copies.tensors) if copies else (None, None)
        choices, refusals = self.choices, self.refusals
        if nodes is not None:
            refusals = {(nodes[key[0]], *key[1:]): why for key, why in refusals.items() if key[0] in nodes}
        return Plan(
            self.settings,
            _moved(self.observed, tensors),
            _moved(self.requested, nodes),
            _moved(self.weight_params, nodes),
            Choices(
                types=_moved(choices.types, nodes),
                granularities=_moved(choices.granularities, nodes),
                block_sizes=_moved(choices.block_sizes, nodes),
                pins=_moved(choices.pins, tensors),
                ranges=_moved(choices.ranges, tensors),
                named=set(_moved(dict.fromkeys(choices.named), nodes)),
            ),
            _moved(self.requested_weights, nodes),
            refusals=refusals,
            repairs=self.repairs[:repairs],
            warnings=self.warnings[:warnings],
        )

    def warn(self, code: str, text: str) -> None:
        self.warnings.append(Notice(code, text))

    def is_pinned(self, part: Node | Tensor) -> bool:
        """Whether the recipe has set a node's type, or a tensor's parameters or range method."""
        return part in self.choices.types or part in self.choices.pins or part in self.choices.ranges

    def keeps_its_type(self, node: Node) -> bool:
        """Whether the recipe has set it, or has pinned an output, whose scale suits only one type."""
        pinned = (tensor for tensor in node.outputs if tensor in self.choices.pins)
        return self.is_pinned(node) or any(self.interface_type(tensor) is None for tensor in pinned)

    def is_float_for_speed(self, node: Node) -> bool:
        return self.reasons.get(node) == Reason(Cause.FASTER_IN_FLOAT)

    def range_of(self, tensor: Tensor) -> Range:
        if tensor.is_constant:
            return Range.of(tensor.value) or Range(0.0, 0.0)
        return self.observed[tensor].chosen

    def pinned(self, tensor: Tensor, dtype: DType) -> Choice | None:
        """What the recipe sets, or else the encoding of the state that the tensor holds."""
        if (pin := self.choices.pins.get(tensor)) is None:
            tied = self.tied.get(tensor)
            is_alike = tied and tied.params.dtype.bits == dtype.bits
            return Choice(tied.params.as_type(dtype), tied.reason) if tied and is_alike else None
        made_as = self.types.get(tensor.producer) if tensor.producer else None
        own = self.interface_type(tensor) or made_as or dtype
        if own.bits != dtype.bits:
            return None  # This is a conversion of the tensor that is pinned.
        lowest, highest = (0, 0) if own is DType.INT16 else own.limits
        if not lowest <= pin.zero_point <= highest:
            raise ModelError(
                f"the recipe pins the zero point of {tensor.name!r} to {pin.zero_point}, "
                f"but in {own} it must be {f'from {lowest} to {highest}' if highest else 0}"
            )
        return Choice(QParams.of(own, pin.scale, pin.zero_point).as_type(dtype), Cause.RECIPE.value)

    def interface_type(self, pinned: Tensor) -> DType | None:
        """That of an input or output of the model, unless it is float."""
        types = {"input": self.settings.input_type, "output": self.settings.output_type}
        dtype = types.get(self.choices.pins[pinned].side or "")
        return None if dtype is DType.FLOAT32 else dtype

    def covering(self, tensor: Tensor, dtype: DType, *, symmetric: bool = False) -> Choice:
        if pinned := self.pinned(tensor, dtype):
            return pinned
        floor, symmetric = self.min_scales.get(tensor, 0.0), symmetric or tensor in self.symmetric
        params = QParams.covering(self.range_of(tensor), dtype, symmetric=symmetric, min_scale=floor)
        return Choice(params, "its own values" if tensor.is_constant else "its calibrated range")

    def offered(self, tensor: Tensor, dtype: DType) -> Choice:
        """What a reader gets if it has no demands of its own."""
        stored = self.stored.get(tensor)
        if stored and stored.params.dtype is dtype:
            return stored
        if params := dequantized_from(tensor, dtype):
            return Choice(params, "the model already holds it quantized")
        return self.covering(tensor, dtype)


def _moved(entries: dict[_Key, _Value], copies: dict[_Key, _Key] | None) -> dict[_Key, _Value]:
    if copies is None:
        return dict(entries)
    return {copies[key]: value for key, value in entries.items() if key in copies}


def needs_data(settings: Settings, choices: Choices) -> bool:
    asked = (SCHEMES[name] for name in choices.types.values() if name in SCHEMES)
    return any(scheme.needs_data for scheme in (settings.scheme, *asked))


def common_params(node: Node, plan: Plan, dtype: DType = DType.INT8) -> QParams:
    """Parameters that cover both inputs of a node."""
    return QParams.covering(plan.range_of(node.input(0)).union(plan.range_of(node.input(1))), dtype)


def dequantized_from(tensor: Tensor, dtype: DType) -> QParams | None:
    """The parameters behind a tensor that a partly quantized model has just turned back into float."""
    node = tensor.producer
    return per_tensor(node.input(0), dtype) if node and node.op == "DEQUANTIZE" else None


def quantized_to(tensor: Tensor, dtype: DType, plan: Plan) -> QParams | None:
    """The parameters that the model gives a float tensor before anything else reads it."""
    readers = [] if tensor in plan.results else tensor.consumers
    return per_tensor(readers[0].output, dtype) if len(readers) == 1 and readers[0].op == "QUANTIZE" else None


def per_tensor(tensor: Tensor, dtype: DType) -> QParams | None:
    params = tensor.qparams
    return params if params and tensor.dtype is dtype and not params.is_per_axis else None


def float_outputs(node: Node) -> list[Tensor]:
    return [tensor for tensor in node.outputs if tensor.dtype is DType.FLOAT32]
