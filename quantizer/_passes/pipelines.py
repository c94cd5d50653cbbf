"""The order in which the passes run."""

import hashlib
from collections import Counter
from functools import partial

from quantizer._graph import Buffer, Model
from quantizer._numerics import DType
from quantizer._passes import (
    cleanup,
    dequantization,
    dilation,
    fake_quantization,
    fusion,
    integer_forms,
    layout,
    legalization,
    reshapes,
)
from quantizer._passes.driver import Pass, finish_edit, run_passes
from quantizer._passes.expansion import expand_weights
from quantizer._passes.folding import Evaluate, fold_constants


def _simplifications(model: Model) -> list[Pass]:
    holders = Counter(
        tensor.buffer for graph in model.graphs for tensor in graph.tensors if tensor.buffer and tensor.uses
    )
    shared = {buffer for buffer, count in holders.items() if count > 1}
    return [
        cleanup.cancel_conversions,
        dilation.dilate_convolutions,
        reshapes.merge_transposes,
        reshapes.merge_reshapes,
        reshapes.state_row_widths,
        partial(layout.absorb_into_dense, shared=shared),
        layout.push_transposes,
        layout.fold_padding,
        layout.merge_focus,
        cleanup.remove_dead_code,
        reshapes.absorb_reshapes,
        partial(fusion.fuse_constant_arithmetic, shared=shared),
        fusion.fuse_activations,
        partial(fusion.fuse_through_reshapes, shared=shared),
    ]


def simplify(model: Model) -> None:
    run_passes(model, _simplifications(model))


def optimize(model: Model, evaluate: Evaluate) -> bool:
    """The float passes. Compressed weights stay compressed."""
    folding: list[Pass] = [
        legalization.split_concatenation_activations,
        dequantization.mark_conversions,
        partial(fold_constants, evaluate=evaluate),
        dequantization.mark_constants,
    ]
    return run_passes(model, [*folding, *_simplifications(model)])


def legalize(model: Model) -> bool:
    """Mends the constructs on which LiteRT's own engines fail or disagree."""
    mending: list[Pass] = [
        legalization.split_concatenation_activations,
        legalization.add_missing_biases,
        fake_quantization.lower_narrow_ranges,
    ]
    return run_passes(model, mending)


def prepare_as_reference(model: Model) -> bool:
    """For a float model that others are measured against. LiteRT must run it, and run it correctly."""
    return legalize(model) | run_passes(model, [legalization.densify_weights])


def prepare_for_quantizing(model: Model, evaluate: Evaluate, *, for_int16: bool, min_bits: int = 0) -> None:
    """For a model that has been legalized. Weights of fewer bits than `min_bits` stay compressed."""
    legalization.unshare_bodies(model)
    if not min_bits:  # Only the schemes that quantize activations expand all weights.
        run_passes(model, [fake_quantization.round_weights, fake_quantization.lower_to_conversions])
        run_passes(model, [partial(fake_quantization.retype_conversions, dtype=DType.INT8)])
    expansion: list[Pass] = [
        dequantization.mark_conversions,
        partial(expand_weights, min_bits=min_bits),
        partial(fold_constants, evaluate=evaluate, may_copy_shared=True),
    ]
    run_passes(model, expansion)
    _share_equal_constants(model)
    lowering = [legalization.lower_for_int16] if for_int16 else []
    run_passes(model, [*lowering, *_simplifications(model)])


def _share_equal_constants(model: Model) -> None:
    """Weights that several graphs share have been expanded once for each of them."""
    first_seen: dict[bytes, Buffer] = {}
    for tensor in (tensor for graph in model.graphs for tensor in graph.tensors):
        if tensor.buffer and tensor.is_constant:
            tensor.buffer = first_seen.setdefault(
                hashlib.sha256(tensor.buffer.bytes.data).digest(), tensor.buffer
            )


def clean_up(model: Model) -> None:
    """After quantizing."""
    is_circle = model.format == "circle"
    form = integer_forms.rescale_in_concatenations if is_circle else integer_forms.lower_int16_hard_swish
    run_passes(
        model,
        [
            cleanup.cancel_conversions,
            cleanup.merge_requantizations,
            cleanup.drop_idle_clamps,
            form,
            integer_forms.guard_int16_roots,
            cleanup.remove_dead_code,
        ],
    )
    finish_edit(model)
    mark_dequantization(model)


def prepare_for_running(model: Model) -> None:
    """Gives a Circle model the form in which our kernels compute what ONE means."""
    if model.format == "circle":
        run_passes(model, [integer_forms.emulate_in_float])
        for node in model.nodes():
            if node.op == "FULLY_CONNECTED" and node.output.dtype is DType.UINT8:
                node.rounding = "micro"  # onert rounds it as tflite-micro does.


def mark_dequantization(model: Model) -> None:
    run_passes(model, [dequantization.mark_conversions, dequantization.mark_constants])
