"""How `w4` lays out a language model's weights, where the user has not said."""

from quantizer._data.text_inputs import text_inputs
from quantizer._graph import Model, Node, Tensor, entry_points
from quantizer._numerics import DType
from quantizer._ops import Trait, has_trait
from quantizer._passes.editing import is_plain_float
from quantizer._passes.norm_gains import is_dense_layer
from quantizer._planning.plan import Plan, WeightFormat
from quantizer._planning.weight_formats import block_refusal

_BLOCK = 32
# Such as a cap on the logits, or a slice of the last ones.
_AFTER_HEAD = Trait.ELEMENTWISE | Trait.MOVES_DATA
HYBRID_INT8 = WeightFormat(DType.INT8, is_hybrid=True)


def head_weights(model: Model) -> list[Tensor]:
    """Of the layers that give a language model's logits. Empty for any other model."""
    found = []
    for entry in entry_points(model):
        inputs = text_inputs(entry)
        node = entry.outputs[inputs.logits].tensor.producer if inputs and inputs.logits is not None else None
        while node and (has_trait(node, _AFTER_HEAD) or node.op in ("LOG_SOFTMAX", "CAST")):
            node = next((each.producer for each in node.present_inputs if each.producer), None)
        if node and is_dense_layer(node):
            found.append(node.input(1))
    return found


def is_left_to_us(node: Node, plan: Plan) -> bool:
    """No recipe has chosen its weights."""
    choices = plan.choices
    return not any(node in each for each in (choices.types, choices.granularities, choices.block_sizes))


def int4_layout(model: Model, plan: Plan, *, widens_head: bool) -> dict[Node, WeightFormat]:
    """Blocks of 32, and perhaps 8 bits for the head and for a table that shares its weights."""
    settings, trial, formats = plan.settings, plan.fresh(), {}
    heads = {weights.buffer for weights in head_weights(model)}
    widened = heads if widens_head and "dynamic" in settings.target.schemes else set()
    for node in model.nodes():
        buffers = {tensor.buffer for tensor in node.present_inputs if is_plain_float(tensor)}
        if not (buffers and is_left_to_us(node, plan)):
            continue
        if buffers & widened:
            formats[node] = HYBRID_INT8
        elif has_trait(node, Trait.TAKES_BLOCKS) and not (settings.granularity or settings.block_size):
            trial.weights[node] = blocks = WeightFormat(DType.INT4, block_size=_BLOCK)
            if is_plain_float(node.input(1)) and not block_refusal(node, trial):
                formats[node] = blocks
    return formats
