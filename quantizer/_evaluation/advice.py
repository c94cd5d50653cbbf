"""The top causes of a model's loss in plain words, each with what would mend it."""

from collections.abc import Sequence

from quantizer._evaluation.errors import decibels
from quantizer._evaluation.results import LayerErrors, OutputErrors
from quantizer._graph import Model, Node
from quantizer._ops import definition_of
from quantizer._passes.sensitivity import find_sensitive
from quantizer._text import counted, shorten

_GOOD_DB, _GOOD_MAP50, _GOOD_KL = 30.0, 95.0, 0.05  # From here on there is nothing to mend.
_RELEVANT_DB = 10.0  # A layer is named if its effect is within this of the worst one's.
_CAUSES = 3
_MANY_CLIPPED, _FEW_CODES = 1.0, 25.0  # In percent.
_METHODS = "Use --effort default or max, and then --min-sqnr to raise such layers."


def advise(
    reference: Model,
    model: Model,
    outputs: Sequence[OutputErrors],
    layers: Sequence[LayerErrors],
    violations: Sequence[str],
) -> list[str]:
    advice = []
    if violations:
        advice.append(
            f"The file breaks {counted(len(violations), 'rule')} of the format, such as {violations[0]}. "
            "`quantize inspect` lists them; quantize the float model again."
        )
    ruined = {each.boxes or at: each for at, each in enumerate(outputs) if each.ruin and not each.weak_slices}
    advice += [f"The output {output.ruin}." for output in ruined.values()]
    advice += [
        f"The slice {part.start}:{part.stop} on axis {part.axis} of {shorten(output.name)} has only "
        f"{part.sqnr_db:.0f} dB. If it shares a scale with larger values, use --output-type float32."
        for output in outputs
        for part in output.weak_slices[:1]
    ]
    effects = [(layer.effect_db, layer) for layer in layers if layer.effect_db is not None]
    if not effects or all(map(_is_good, outputs)):
        return advice
    nodes = {tensor.name: node for node in model.nodes() for tensor in node.outputs}
    sensitive = {node.name: str(reason) for node, reason in find_sensitive(reference).items()}
    kl = max((output.kl or 0 for output in outputs if output.kind == "tokens"), default=0)
    worst = min(effects[0][0], decibels(1, kl) + _RELEVANT_DB)  # No layer is blamed for a trifle of it.
    for effect, layer in effects[:_CAUSES]:
        if effect <= worst + _RELEVANT_DB:
            is_weights = layer.cause == "weights"
            problem = (
                _weights(nodes.get(layer.name))
                if is_weights
                else _activation(layer, sensitive.get(layer.float_name))
            )
            subject = f"Layer {layer.depth} ({layer.operator} {shorten(layer.float_name, 30)})"
            divergence = f"gives a KL divergence of {10 ** (-effect / 10):.2g}"
            harm = divergence if kl else f"limits the result to {round(effect)} dB"
            advice.append(f"{subject} alone {harm}: {problem}")
    return advice


def _is_good(output: OutputErrors) -> bool:
    """A detector that keeps its boxes may have a low SQNR, from the anchors that are empty."""
    if output.kind == "tokens":
        return (output.kl or 0) <= _GOOD_KL
    keeps_boxes = output.boxes is not None and output.boxes.map50 >= _GOOD_MAP50 and not output.ruin
    return keeps_boxes or output.sqnr_db >= _GOOD_DB


def _weights(node: Node | None) -> str:
    roles = definition_of(node).weights if node else None
    weights = node.input(roles.position) if node and roles else None
    while weights and weights.producer:  # Compressed weights come through a DEQUANTIZE.
        weights = weights.producer.optional_input(0)
    if weights and weights.dtype.bits < 8:
        blocks = "" if weights.scale_tensors else ", --block-size 32,"
        return f'its weights need more than 4 bits. Use --calib{blocks} or type = "w8" in a recipe.'
    if (
        roles
        and weights
        and weights.qparams
        and len(weights.qparams.scales) < weights.shape[roles.channel_axis]
    ):
        return "its weights share one scale. Use --granularity channel."
    return f"its weights round badly, or are not from this float model. {_METHODS}"


def _activation(layer: LayerErrors, sensitive_because: str | None) -> str:
    if layer.operator == "input" and (layer.clipped or 0) < _MANY_CLIPPED:
        return "one scale is too coarse for the input. Use --input-type float32."
    if sensitive_because:
        return f"{sensitive_because}, which 8 bits break. Use --fallback float."
    if (layer.clipped or 0) >= _MANY_CLIPPED:
        remedy = "Calibrate on data like this, with --ranges minmax."
        return f"its range clips {layer.clipped:.0f}% of its values. {remedy}"
    if layer.codes_used is not None and layer.codes_used <= _FEW_CODES:
        return f"its range is so wide that {layer.codes_used:.0f}% of its levels are used. {_METHODS}"
    return f"its activation needs finer steps than its range leaves. {_METHODS}"
