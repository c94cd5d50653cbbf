"""Which weights each node has, in what type and granularity, and whether its kernel reads them so."""

import math
from typing import NamedTuple

from quantizer._errors import ModelError
from quantizer._graph import Model, Node, Tensor, Use
from quantizer._numerics import DType, QParams
from quantizer._ops import Trait, definition_of, has_trait
from quantizer._ops.integer import fused_activation
from quantizer._passes.editing import is_plain_float
from quantizer._planning.plan import Plan, WeightFormat
from quantizer._planning.requests import scheme_in_recipe
from quantizer._planning.schemes import SCHEMES, Scheme, integer_scheme
from quantizer._planning.support import rules_for
from quantizer._targets.xnnpack import is_fast_as_hybrid


class Constant(NamedTuple):
    use: Use
    axis: int | None  # Of its channels. None for one that is no matrix of weights.

    @property
    def tensor(self) -> Tensor:
        return self.use.node.input(self.use.position)

    @property
    def size(self) -> int:
        return math.prod(self.tensor.shape)


def choose_weight_formats(model: Model, plan: Plan) -> None:
    """Once the activation types are known. A request wins over the recipe, and that over the scheme."""
    for node in model.nodes():
        if node in plan.types and not definition_of(node).weights:
            continue
        if chosen := plan.requested_weights.get(node) or _preset_format(node, plan):
            if node in plan.types and not _has_integer_kernel(node, chosen.dtype, plan):
                raise ModelError(f"{node} cannot have {chosen.dtype} weights with {plan.types[node]} data")
            plan.weights[node] = chosen


def _preset_format(node: Node, plan: Plan) -> WeightFormat | None:
    if (scheme := _scheme_of(node, plan)) is None:
        return None
    choices, settings = plan.choices, plan.settings
    granularity = choices.granularities.get(node, settings.granularity)
    is_int4 = scheme.weights is DType.INT4 and node not in choices.named
    # A scale takes 12 bytes of the file, so on the few weights of such a channel 4 bits save little.
    if is_int4 and (node.op == "DEPTHWISE_CONV_2D" or (node in plan.types and not takes_int4(node, plan))):
        return WeightFormat(DType.INT8, granularity)
    block_size = choices.block_sizes.get(node, 0 if node in choices.granularities else settings.block_size)
    return WeightFormat(scheme.weights, granularity, block_size, scheme.is_hybrid)


def _scheme_of(node: Node, plan: Plan) -> Scheme | None:
    """The preset that suits the node's activation type. None leaves its weights float."""
    scheme = scheme_in_recipe(node, plan) if node in plan.choices.types else plan.settings.scheme
    activations = plan.types.get(node, DType.FLOAT32)
    if scheme and scheme.activations is activations:
        return scheme
    if activations.is_integer:
        return integer_scheme(activations, plan.settings.target)
    if scheme is SCHEMES["int16x8"] and node.op == "EMBEDDING_LOOKUP" and rules_for(node, plan).hybrid:
        return SCHEMES["w8"]  # It has no int16 kernel, and its table is weights.
    return None


def _has_integer_kernel(node: Node, weights: DType, plan: Plan) -> bool:
    activations = plan.types[node]
    if weights is DType.INT4:
        return takes_int4(node, plan)
    schemes = (SCHEMES[name] for name in plan.settings.target.schemes)
    usual = integer_scheme(activations, plan.settings.target)
    return any((each.activations, each.weights) == (activations, weights) for each in (usual, *schemes))


def takes_int4(node: Node, plan: Plan) -> bool:
    """Whether a layer with integer activations has a kernel for such weights."""
    roles, allowed = definition_of(node).weights, rules_for(node, plan).weight_types
    has_kernel = bool(roles and roles.int4_version and node.input(roles.position).is_constant)
    return has_kernel and plan.types[node] is DType.INT8 and "int4" in (allowed or ())


def float_constants(node: Node) -> list[Constant]:
    """Those that could be stored in fewer bits while the node computes in float."""
    definition = definition_of(node)
    if not (definition.kernel or definition.matrix_axes) or node.options.get("weights_format"):
        return []
    axes = definition.matrix_axes(node) if definition.matrix_axes else {}
    if definition.weights:
        axes = {definition.weights.position: definition.weights.channel_axis}
    return [
        Constant(Use(node, at), axes[at] % len(t.shape) if at in axes and len(t.shape) > 1 else None)
        for at, t in enumerate(node.inputs)
        if t and is_plain_float(t) and 0 not in t.shape
    ]


def block_refusal(node: Node, plan: Plan) -> str | None:
    """Why the node's int4 weights cannot have the blocks that it asks for."""
    size, target = plan.weights[node].block_size, plan.settings.target
    if not (target.kernels.hybrid and rules_for(node, plan).hybrid):
        return f"{target.name} has no kernels for blocks"
    if not has_trait(node, Trait.TAKES_BLOCKS) or len(node.input(1).shape) != 2:
        return "only FULLY_CONNECTED and EMBEDDING_LOOKUP have kernels for blocks"
    if size % 32 or node.input(1).shape[1] % size:
        return f"its rows of {node.input(1).shape[1]} are not made of such blocks, in multiples of 32"
    if node in plan.types or (node.op == "FULLY_CONNECTED" and not _takes_hybrid_weights(node)):
        return "its kernel for blocks does not take these operands"
    return None


def is_read_quantized(weights: Constant, params: QParams, plan: Plan) -> bool:
    """By a float operator. Where a hybrid kernel is missing or wrong, a DEQUANTIZE does the same job."""
    node, shape = weights.use.node, weights.tensor.shape
    if params.block:
        return True
    if not (params.dtype.is_integer and plan.settings.target.kernels.hybrid and rules_for(node, plan).hybrid):
        return False
    if node.op == "EMBEDDING_LOOKUP":  # It expands only the rows that it needs, of whole bytes.
        return len(shape) == 2 and shape[1] * params.dtype.bits % 8 == 0
    if weights.use.position != 1 or not _takes_hybrid_weights(node) or not _wants_hybrid(node, plan):
        return False
    if node.op == "BATCH_MATMUL":
        return len(shape) == 2 and not node.options.get("adj_y")
    is_grouped = node.op == "CONV_2D" and node.input(0).shape[-1:] != shape[-1:]
    return params.is_per_axis or not (is_grouped or node.op == "DEPTHWISE_CONV_2D")


def _wants_hybrid(node: Node, plan: Plan) -> bool:
    dtype, _, _, is_hybrid = plan.weights[node]
    if not plan.settings.target.uses_xnnpack or (is_hybrid and node in plan.choices.named):
        return is_hybrid
    # XNNPACK does not take int4 weights behind a DEQUANTIZE.
    return (is_hybrid or dtype is DType.INT4) and is_fast_as_hybrid(node, dtype)


def _takes_hybrid_weights(node: Node) -> bool:
    definition = definition_of(node)
    if not definition.has(Trait.MULTIPLIES_MATRICES) or fused_activation(node) is None:
        return False
    return node.output.dtype is node.input(definition.data_positions(node)[0]).dtype is DType.FLOAT32
