"""What must hold for any graph."""

from functools import partial

import numpy as np
import pytest

import quantizer
from quantizer._formats import read_model, write_model
from quantizer._passes import cleanup, dequantization, fusion, layout, legalization, optimize, reshapes
from quantizer._passes.driver import run_passes
from quantizer._passes.expansion import expand_weights
from quantizer._passes.folding import fold_constants
from quantizer._pipeline.optimize import evaluate_constant
from quantizer._planning import verify
from tests.support.judges import BUILTIN, REFERENCE, XNNPACK, LiteRT, outputs_of, subgraphs
from tests.support.planning import quantize_fast
from tests.support.random_graphs import random_graph
from tests.support.rewriting import assert_same_results

SEEDS = range(60)
FOLD = partial(fold_constants, evaluate=evaluate_constant)
PASSES = [
    [FOLD],
    [dequantization.mark_conversions, FOLD, dequantization.mark_constants],
    [dequantization.mark_conversions, expand_weights, FOLD],
    [reshapes.merge_reshapes],
    [reshapes.state_row_widths],
    [reshapes.merge_transposes],
    [reshapes.absorb_reshapes],
    [layout.push_transposes],
    [layout.fold_padding],
    [fusion.fuse_activations],
    [partial(fusion.fuse_constant_arithmetic, shared=())],
    [partial(fusion.fuse_through_reshapes, shared=())],
    [cleanup.remove_dead_code],
    [cleanup.cancel_conversions],
    [legalization.lower_for_int16],
]


@pytest.mark.parametrize("seed", SEEDS)
def test_every_pass_keeps_the_results_and_is_idempotent(seed):
    content, samples = random_graph(seed)
    runs = [
        *(partial(run_passes, passes=passes) for passes in PASSES),
        partial(optimize, evaluate=evaluate_constant),
    ]
    for run in runs:
        model = read_model(content)
        if run(model):
            result = write_model(model)
            assert_same_results(content, result, samples[:3])
            assert not run(read_model(result))


@pytest.mark.parametrize("seed", SEEDS)
def test_every_quantized_graph_is_valid_and_runs_everywhere(seed):
    content, samples = random_graph(seed)
    has_float_operator = any("SIN" in graph.names for graph in subgraphs(content))
    fallback = "float" if has_float_operator else ("float", "int16", "none")[seed % 3]
    io_type = ("float32", "int8", "float32", "uint8", "int16")[seed % 5]
    result = quantize_fast(content, samples, fallback=fallback, io_type=io_type).to_bytes()
    assert verify(read_model(result)) == []

    expected = outputs_of(content, samples, in_place=False)
    for resolver in (REFERENCE, BUILTIN, XNNPACK):
        for wanted, got in zip(expected, outputs_of(result, samples, resolver), strict=True):
            assert np.sqrt(np.mean((got - wanted) ** 2)) <= 0.1 * np.abs(wanted).max() + 0.02

    if io_type == "float32" and not has_float_operator and fallback != "float":
        ours, judge = quantizer.Runtime(result), LiteRT(result, REFERENCE)
        for sample in samples[:3]:
            for actual, wanted in zip(ours.run(sample).values(), judge.raw(sample), strict=True):
                np.testing.assert_array_equal(actual, wanted, strict=True)
