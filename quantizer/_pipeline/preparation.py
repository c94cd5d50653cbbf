"""The step before calibration: simplifying the float model."""

from quantizer import _graph
from quantizer._errors import ModelError
from quantizer._formats import convert_model
from quantizer._numerics import DType
from quantizer._ops import Trait, has_trait
from quantizer._passes import legalize, prepare_for_quantizing
from quantizer._passes.composites import inline_composites
from quantizer._passes.driver import run_passes
from quantizer._passes.recurrent import lower_recurrent
from quantizer._passes.targeting import rewrite_for_integers, rewrite_for_target, write_static_shapes
from quantizer._passes.token_tables import gather_by_lookup, tie_heads
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.optimize import evaluate_constant
from quantizer._planning import Scheme, Settings
from quantizer._planning.language import head_weights
from quantizer._planning.precision import computes_in_float
from quantizer._runtime.control import has_state
from quantizer._runtime.shapes import observe_shapes
from quantizer._targets import Target
from quantizer._targets.xnnpack import is_faster_in_float


def prepare(loaded: ModelFile, settings: Settings) -> _graph.Model:
    module = loaded.module.copy()
    convert_model(module, settings.target.format)
    legalize(module)
    if settings.widest is not DType.FLOAT32:
        inline_composites(module)
    write_static_shapes(module, settings.target, observe_shapes)
    prepare_for_quantizing(
        module,
        evaluate_constant,
        for_int16=settings.widest is DType.INT16,
        min_bits=_fewest_bits_to_expand(settings.scheme),
    )
    if not settings.scheme.needs_data:
        tie_heads(module)
        # Only for language models, since other files would then need a newer LiteRT than they do.
        if settings.scheme.weights.is_integer and settings.target.uses_xnnpack and head_weights(module):
            run_passes(module, [gather_by_lookup])
    lower_recurrent(module, settings.target, settings.scheme.activations, is_streaming=has_state(module))
    if settings.widest is not DType.FLOAT32:
        rewrite_for_integers(module)
    rewrite_for_target(module, settings.target, settings.scheme.activations)
    return module


def _fewest_bits_to_expand(scheme: Scheme) -> int:
    """A weight-only scheme leaves alone weights that are already as small, unless its kernels need them."""
    return 0 if scheme.needs_data else scheme.weights.bits + (not scheme.is_hybrid)


def refuse_if_quantized(model: _graph.Model, target: Target) -> None:
    """A model of integers alone, such as one that only moves indices, has simply nothing to quantize."""
    has_codes = any(tensor.is_quantized for node in model.nodes() for tensor in node.outputs)
    floats = list(filter(computes_in_float, model.nodes()))
    if has_codes and not floats:
        raise ModelError("the model is already quantized: it has no float operator left")
    is_meant = target.uses_xnnpack and any(map(is_faster_in_float, floats))
    if has_codes and is_meant and all(is_faster_in_float(n) or has_trait(n, Trait.RESHAPES) for n in floats):
        raise ModelError("the model is already quantized: its few float operators are faster so in LiteRT")
