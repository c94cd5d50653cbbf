"""The layer-wise methods reach every kind of matrix, wherever it is. LiteRT is the judge."""

from dataclasses import replace

import numpy as np
import pytest

import quantizer
from quantizer._algorithms.bias_correction import BIAS_CORRECTION, NEW_BIASES
from quantizer._algorithms.candidate import build
from quantizer._algorithms.context import Caution
from quantizer._algorithms.least_squares import LEAST_SQUARES
from quantizer._pipeline import tuning
from tests.support.judges import LiteRT, sqnr, subgraphs
from tests.support.net import SAME, Net
from tests.support.programs import branch, loop
from tests.support.tuning import candidate_of

ROWS, WIDTH, WIDE, DIRECTIONS = 64, 256, 5003, 16


def dominated(shape, count, seed, offset=0.0):
    """Along the last axis, 16 directions hold all but a hundredth of the energy."""
    basis = np.random.default_rng(99).normal(0, DIRECTIONS**-0.5, (DIRECTIONS, shape[-1]))
    rng = np.random.default_rng(seed)
    strong = rng.normal(size=(count, *shape[:-1], DIRECTIONS)) @ basis
    return np.float32(strong + rng.normal(offset, 0.1, strong.shape))


def dense(net, x, weights=None):
    return net.op("FULLY_CONNECTED", x, weights or net.random(32, x.shape[-1]), None)


def shared_by_layers(net):
    x, weights = net.input(ROWS, WIDTH), net.random(32, WIDTH)
    return net.concat(*(dense(net, half, weights) for half in net.op("SPLIT", 0, x, count=2, numSplits=2)))


def matmul_on_the_left(net):
    return net.op("BATCH_MATMUL", net.random(32, WIDTH), net.input(ROWS, WIDTH), adjY=True)


def in_a_branch(net):
    x = net.input(ROWS, WIDTH)
    flag = net.op("GREATER", net.op("SUM", x, [0, 1], keepDims=False), 0.0, dtype="bool")
    return branch(net, flag, x, dense, dense)


def in_a_loop(net):
    """The state holds the input, and sums the layer's results in its last columns."""

    def step(body, state):
        result = dense(body, body.op("SLICE", state, [0, 0], [ROWS, WIDTH]))
        return body.op("ADD", state, body.op("PAD", result, [[0, 0], [WIDTH, 0]]))

    start = net.op("PAD", net.input(ROWS, WIDTH), [[0, 0], [0, 32]])
    return net.op("SLICE", loop(net, start, step, turns=3), [0, WIDTH], [ROWS, 32])


def in_a_composite(net):
    body = net.body()
    body.returns(result := dense(body, body.input(ROWS, WIDTH)))
    options = {
        "name": "test.layer",
        "decompositionSubgraphIndex": body.index,
        "compositeAttributes": [0, 0, 1, 0, 0, 36, 1],
    }
    return net.call("STABLEHLO_COMPOSITE", [net.input(ROWS, WIDTH)], [result], **options)[0]


def transposed(net):
    shape, options = (1, 16, 16, 16), {"padding": SAME, "strideW": 2, "strideH": 2}
    x, weights = net.input(1, 8, 8, WIDTH), net.random(16, 2, 2, WIDTH)
    return net.op("TRANSPOSE_CONV", list(shape), weights, x, shape=shape, **options)


KINDS = {
    "plain": lambda net: dense(net, net.input(ROWS, WIDTH)),
    "shared by layers": shared_by_layers,
    "matmul": lambda net: net.op(
        "BATCH_MATMUL", net.input(1, ROWS, WIDTH), net.random(WIDTH, 32), adjX=False
    ),
    "matmul on the left": matmul_on_the_left,
    "matmul of batches": lambda net: net.op(
        "BATCH_MATMUL", net.input(2, ROWS, WIDTH), net.random(2, WIDTH, 32), adjX=False
    ),
    "IF": in_a_branch,
    "WHILE": in_a_loop,
    "composite": in_a_composite,
    "transposed": transposed,
    "wide": lambda net: dense(net, net.input(16, WIDE)),
}


def results(content, inputs):
    judge = LiteRT(content)
    return np.array([judge.real([x])[0] for x in inputs])


def with_and_without_data(layer, offset=0.0, count=96):
    """The results of the float model and of both w4 files on new inputs, and the file that had data."""
    net = Net()
    model, shape = net.build(layer(net)), net.inputs[0].shape
    result = quantizer.quantize(model, [[x] for x in dominated(shape, count, 1, offset)], scheme="w4")
    files = model, quantizer.quantize(model, scheme="w4").to_bytes(), result.to_bytes()
    return *(results(each, dominated(shape, 8, 2, offset)) for each in files), result


def int4_buffers(content):
    return {t.buffer for graph in subgraphs(content) for t in graph.tensors if t.type == "int4"}


def skips(result, method):
    (found,) = (each for each in result.report.methods if each.name.endswith(method))
    return [(layer.operator, layer.reason) for layer in found.skipped]


@pytest.mark.parametrize("kind", KINDS)
def test_data_gains_6_db_for_every_kind_of_matrix(kind):
    wanted, before, after, result = with_and_without_data(KINDS[kind])
    assert sqnr(wanted, after) > sqnr(wanted, before) + 6
    assert skips(result, "GPTQ") == []
    assert len(int4_buffers(result.to_bytes())) == (2 if kind == "IF" else 1)


@pytest.mark.parametrize("width", [WIDTH, WIDE])
def test_a_few_single_rows_are_enough(width):
    wanted, before, after, _ = with_and_without_data(lambda net: dense(net, net.input(1, width)), count=128)
    assert sqnr(wanted, after) > sqnr(wanted, before) + 6


def test_weights_that_two_signatures_share_suit_both_and_are_stored_once():
    """Each signature has dominant directions of its own, so a fit to only one would fail the other."""
    first = Net()
    second, weights = first.body(), first.random(32, WIDTH)
    same = second.tensor(weights.shape, buffer=first.graph.tensors[weights.index].buffer)
    same.value = weights.value
    second.returns(dense(second, second.input(ROWS, WIDTH, name="y"), same), signature="second")
    model = first.build(dense(first, first.input(ROWS, WIDTH, name="x"), weights), signature="first")

    def inputs(count, seed):
        rows = dominated((ROWS, WIDTH), count, seed)
        return {"first": ("x_key", rows), "second": ("y_key", rows[..., ::-1].copy())}

    result = quantizer.quantize(model, dict(inputs(96, 1).values()), scheme="w4")
    files = model, quantizer.quantize(model, scheme="w4").to_bytes(), result.to_bytes()
    for key, (name, rows) in inputs(8, 2).items():
        runners = (LiteRT(each).interpreter.get_signature_runner(key) for each in files)
        wanted, before, after = (np.array([[*run(**{name: x}).values()] for x in rows]) for run in runners)
        assert sqnr(wanted, after) > sqnr(wanted, before) + 6
    assert len(int4_buffers(result.to_bytes())) == 1


WITH_BIASES = {kind: layer for kind, layer in KINDS.items() if not kind.startswith(("matmul", "transposed"))}
WITH_BIASES["matmul and add"] = lambda net: net.op("ADD", KINDS["matmul"](net), net.random(32))


@pytest.mark.parametrize("kind", WITH_BIASES)
def test_bias_correction_reaches_every_kind(kind, monkeypatch):
    monkeypatch.setattr(tuning, "ALGORITHMS", [BIAS_CORRECTION, NEW_BIASES])
    offset = 4 * np.resize([1, -1], WIDE if kind == "wide" else WIDTH)  # The branch is still left to chance.
    wanted, before, after, _ = with_and_without_data(WITH_BIASES[kind], offset, count=24)
    assert sqnr(wanted, after) > sqnr(wanted, before) + 6


@pytest.mark.parametrize("kind", KINDS)
def test_reconstruction_reaches_every_kind_in_int8(kind):
    """One outlier makes the input's steps coarse. Most of that noise lies outside the dominant directions."""
    net = Net()
    model, shape = net.build(KINDS[kind](net)), net.inputs[0].shape
    samples, new = dominated(shape, 24, 1), dominated(shape, 4, 2)
    samples[-1].flat[0] = 80 if kind == "WHILE" else 200  # The loop's sums share that scale.
    candidate, context = candidate_of(model, [[x] for x in samples])
    context = replace(context, caution=Caution(damping=0.02))
    corrected = BIAS_CORRECTION.apply(candidate, context).candidate
    fitted, skipped = (BIAS_CORRECTION.apply + LEAST_SQUARES.apply)(candidate, context)
    before, after = (
        sqnr(results(model, new), results(bytes(build(each).content), new)) for each in (corrected, fitted)
    )
    assert after > before + 0.3 and not skipped


def test_a_table_that_is_also_looked_up_is_skipped_and_stored_once():
    net = Net()
    table = net.random(64, 64)
    rows = net.op("EMBEDDING_LOOKUP", net.input(4, dtype="int32"), table)
    model = net.build(dense(net, net.op("ADD", rows, net.input(4, 64)), table))
    result = quantizer.quantize(model, net.samples(), scheme="w4")
    assert skips(result, "GPTQ") == [("FULLY_CONNECTED", "it shares its weights with EMBEDDING_LOOKUP")]
    assert "shares its weights with EMBEDDING_LOOKUP" in str(result.report)
    assert len(int4_buffers(result.to_bytes())) == 1


def test_a_branch_that_no_sample_takes_is_skipped():
    *_, result = with_and_without_data(in_a_branch, offset=1, count=12)
    assert skips(result, "GPTQ") == [("FULLY_CONNECTED", "no sample reaches it")]


def test_weights_that_are_also_read_transposed_are_skipped():
    def tied(net):
        weights = net.random(64, 64)
        return net.op("BATCH_MATMUL", dense(net, net.input(ROWS, 64), weights), weights, adjY=False)

    net = Net()
    result = quantizer.quantize(net.build(tied(net)), net.samples(), scheme="w8", granularity="layer")
    assert {reason for _, reason in skips(result, "GPTQ")} == {
        "another layer reads its weights in another order"
    }
