"""Which operators share a kernel, and that LiteRT's reference kernels agree with each such plan."""

import numpy as np
import pytest

import quantizer
from quantizer._runtime.codegen.isa import host_isa
from quantizer._runtime.codegen.kernels import kernels_for
from quantizer._runtime.schedule.fusion import POINTER_BUDGET
from tests.support.generated import groups, runner, schedules
from tests.support.judges import REFERENCE, LiteRT, subgraphs
from tests.support.net import SAME, VALID, Net
from tests.support.programs import loop
from tests.support.random_graphs import random_graph


@pytest.fixture
def net():
    return Net()


def assert_agrees(content, samples, exact, **options):
    run, judge = runner(content, **options), LiteRT(content, REFERENCE, in_place=False)
    for sample in samples:
        encoded = [judge.encoded(position, value) for position, value in enumerate(sample)]
        for actual, expected in zip(run(encoded), judge.raw(encoded), strict=True):
            if exact:
                np.testing.assert_array_equal(actual, expected, strict=True)
            else:
                np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4, strict=True)


def in_float(net, *outputs):
    content = net.build(*outputs)
    assert_agrees(content, net.samples(2), exact=False)
    return groups(content)


def in_both_types(net, *outputs):
    """The operators of each group, which must be the same in float and in int8."""
    codes = quantizer.quantize(
        net.build(*outputs), net.samples(), io_type="int8", fallback="none", effort="fast"
    ).to_bytes()
    assert_agrees(codes, net.samples(2), exact=True)
    assert_agrees(codes, net.samples(2), exact=True, threads=3)
    names = [operators for operators, _ in in_float(net, *outputs)]
    assert [operators for operators, _ in groups(codes)] == names
    return names


def test_a_node_merges_the_regions_of_its_inputs(net):
    left, right = net.op("TANH", net.input(3, 1, 20)), net.op("ABS", net.input(5, 1))
    assert in_both_types(net, net.op("MUL", net.op("ADD", left, right), 0.5)) == ["TANH ABS ADD MUL"]


def test_side_consumers_and_outputs_keep_their_values_and_names(net):
    small = net.op("TANH", net.input(1, 20), name="small")
    middle = net.op("ADD", small, net.input(6, 20), name="middle")
    outputs = net.op("ABS", middle, name="last"), small, net.dense(middle, 3, name="side")
    assert in_both_types(net, *outputs) == ["TANH ADD ABS", "FULLY_CONNECTED"]
    assert list(quantizer.Runtime(net.build()).run(net.samples(1)[0])) == ["last", "small", "side"]


def test_softmax_and_reductions_over_the_last_axis_are_part_of_a_region(net):
    expected = "MEAN SQUARED_DIFFERENCE MEAN ADD RSQRT SUB MUL SOFTMAX REDUCE_MAX"
    result = net.op("REDUCE_MAX", net.softmax(net.layer_norm(net.input(2, 5, 37), 0.1)), [2], keepDims=True)
    assert in_both_types(net, result) == [expected]


def test_select_comparisons_casts_and_conversions_too(net):
    x, mask = net.input(4, 9), net.op("CAST", net.input(9, dtype="bool"), dtype="float32")
    chosen = net.op("SELECT_V2", net.op("GREATER", x, mask, dtype="bool"), x, -1.0)
    result = net.op("DEQUANTIZE", net.op("QUANTIZE", chosen, dtype="int8", q=(0.25, 0)), dtype="float32")
    assert [operators for operators, _ in in_float(net, result)] == [
        "CAST GREATER SELECT_V2 QUANTIZE DEQUANTIZE"
    ]


def test_outputs_that_cannot_broadcast_together_end_a_region(net):
    shared = net.op("TANH", net.input(1, 4))
    plan = in_float(net, net.op("ADD", shared, net.input(3, 4)), net.op("MUL", shared, net.input(5, 4)))
    assert [operators for operators, _ in plan] == ["TANH ADD", "MUL"]
    assert "cannot broadcast together" in plan[0][1]


@pytest.mark.parametrize(("operand", "count"), [("input", 2), ("vector", 2), ("scalar", 1), ("shared", 1)])
def test_what_counts_against_the_budget(net, operand, count):
    total = first = net.input(2, 8)
    for step in range(POINTER_BUDGET):
        other = {
            "input": lambda: net.input(2, 8),
            "vector": lambda: net.random(8),
            "scalar": lambda: 0.5,
            "shared": lambda: first,
        }
        total = net.op(("ADD", "SUB")[step % 2], total, other[operand]())
    plan = in_float(net, total)
    assert (len(plan), "budget" in plan[0][1]) == (count, count == 2)


@pytest.mark.parametrize("middle", ["TRANSPOSE", "SIGN"])
def test_a_diamond_through_another_operator_makes_no_cycle(net, middle):
    top = net.op("TANH", net.input(4, 4))
    side = net.op(middle, top, *[[1, 0]] * (middle == "TRANSPOSE"))
    plan = in_float(net, net.op("ADD", top, side))
    assert [operators for operators, _ in plan] == ["TANH", *["TRANSPOSE"] * (middle == "TRANSPOSE"), "ADD"]
    assert ("cycle" in plan[0][1]) == (middle == "TRANSPOSE")


def test_regions_stop_at_control_flow(net):
    looped = loop(net, net.op("TANH", net.input(1, 4)), lambda body, h: body.op("ABS", h), turns=2)
    assert {"TANH", "ABS", "LOGISTIC"} <= {
        operators for operators, _ in in_float(net, net.op("LOGISTIC", looped))
    }


@pytest.mark.parametrize("shows_mean", [False, True])
def test_a_normalization_that_drops_its_axis_and_restores_it_is_one_region(net, shows_mean):
    x = net.op("ADD", net.dense(net.input(5, 12), 20), net.input(1, 5, 20))
    mean = net.op("MEAN", x, [0, 2], keepDims=False)
    squares = net.op("SQUARED_DIFFERENCE", x, net.op("RESHAPE", mean, [1, 5, 1]))
    factor = net.op("RSQRT", net.op("ADD", net.op("MEAN", squares, [0, 2], keepDims=False), 0.1))
    offset = net.op("RESHAPE", net.op("MUL", mean, factor), [1, 5, 1])
    result = net.op("SUB", net.op("MUL", x, net.op("RESHAPE", factor, [1, 5, 1])), offset)
    plan = [operators for operators, _ in in_float(net, result, *[mean] * shows_mean)]
    expected = "FULLY_CONNECTED ADD MEAN SQUARED_DIFFERENCE MEAN ADD RSQRT MUL MUL SUB"
    assert plan == [expected, *["RESHAPE"] * shows_mean]


def test_one_value_for_each_row_can_also_be_read_along_a_row(net):
    x = net.input(6, 6)
    in_float(net, net.op("SUB", x, net.op("ABS", net.op("MEAN", x, [1], keepDims=False))))


def test_an_attention_takes_in_slices_and_a_mask_of_a_higher_rank(net):
    joined = net.input(2, 7, 24)
    query, key, value = (net.op("SLICE", joined, [0, 0, first], [2, 7, 8]) for first in (0, 8, 16))
    scores = net.op("ADD", net.op("BATCH_MATMUL", query, key, adjY=True), net.random(1, 1, 7, 7))
    result = net.op("BATCH_MATMUL", net.op("RESHAPE", net.softmax(scores), [2, 7, 7]), value)
    assert len(in_float(net, result)) == 1


def test_a_residual_block_runs_as_its_convolutions(net):
    x = net.input(2, 9, 7, 20)
    expanded = net.op(
        "HARD_SWISH", net.conv(net.op("PAD", x, [[0, 0], [2, 0], [1, 1], [0, 0]]), 40, padding=VALID)
    )
    weights = net.random(1, 3, 3, 40, scale=0.3), net.random(40)
    padded = net.op("PAD", expanded, [[0, 0], [0, 0], [0, 0], [0, 0]])
    mixed = net.op("DEPTHWISE_CONV_2D", padded, *weights, padding=SAME, strideW=1, strideH=1)
    result = net.op("ADD", net.conv(net.op("PRELU", mixed, net.random(1, 1, 40)), 20, 1), x)
    assert in_both_types(net, result) == [
        "PAD CONV_2D HARD_SWISH",
        "PAD DEPTHWISE_CONV_2D PRELU",
        "CONV_2D ADD",
    ]


def test_two_layers_never_share_a_loop(net):
    x = net.input(1, 4, 4, 3)
    plan = in_float(net, net.op("ADD", net.conv(x, 4), net.conv(x, 4)))
    assert [operators for operators, _ in plan] == ["CONV_2D", "CONV_2D ADD"]


@pytest.mark.parametrize("tokens", [2, 17, 150])
def test_attention_is_one_region(net, tokens):
    def heads(order):
        return net.op("TRANSPOSE", net.op("RESHAPE", net.input(2, tokens, 30), [2, tokens, 3, 10]), order)

    scores = net.op("BATCH_MATMUL", heads([0, 2, 1, 3]), heads([0, 2, 3, 1]), adjX=False)
    weights = net.softmax(net.op("ADD", net.op("MUL", scores, 0.3), net.input(2, 1, 1, tokens)))
    mixed = net.op(
        "TRANSPOSE", net.op("BATCH_MATMUL", weights, heads([0, 2, 1, 3]), adjX=False), [0, 2, 1, 3]
    )
    (operators,) = in_both_types(net, net.op("RESHAPE", mixed, [2, tokens, 30]))
    assert operators.count("BATCH_MATMUL") == 2


def test_a_chain_of_8_bit_unary_operators_is_one_table(net):
    x = net.op("MUL", net.op("GELU", net.op("TANH", net.input(1, 100))), 3.0)
    content = quantizer.quantize(
        net.build(net.op("MUL", x, net.op("LOGISTIC", x))), net.samples(), io_type="int8", effort="fast"
    ).to_bytes()
    assert_agrees(content, net.samples(2), exact=True)
    (plan,) = schedules(content)
    (kernel,) = kernels_for(plan.groups[0], plan, host_isa(), threads=1)
    assert (len(plan.groups), sum(isinstance(operand, np.ndarray) for operand in kernel.operands)) == (1, 1)


@pytest.mark.parametrize("seed", range(30))
def test_random_graphs_fused_and_unfused(seed):
    content, samples = random_graph(seed)
    assert_agrees(content, samples[:2], exact=False)
    if not any("SIN" in graph.names for graph in subgraphs(content)):
        codes = quantizer.quantize(
            content, samples, fallback=("none", "int16")[seed % 2], effort="fast"
        ).to_bytes()
        for fuse in (True, False):
            assert_agrees(codes, samples[:2], exact=True, fuse=fuse)


def test_a_small_result_is_not_computed_over_and_over(net):
    gate = net.op("TANH", net.op("LOGISTIC", net.input(1, 64)))
    (first, reason), (second, _) = in_float(net, net.op("MUL", net.input(2000, 64), gate))
    assert (first, second, "over and over" in reason) == ("LOGISTIC TANH", "MUL", True)


def test_a_pad_with_a_value_of_its_own_is_not_folded(net):
    padded = net.op("PAD", net.input(1, 4, 4, 2), [[0, 0], [1, 1], [1, 1], [0, 0]], 0.5)
    assert in_both_types(net, net.conv(padded, 3, padding=VALID)) == ["PAD", "CONV_2D"]


@pytest.mark.parametrize("is_adjoint", [False, True])
def test_a_product_with_a_constant_matrix_runs_as_a_layer(net, is_adjoint):
    weights = net.random(1, *((7, 20) if is_adjoint else (20, 7)))
    model = net.build(net.op("TANH", net.op("BATCH_MATMUL", net.input(3, 5, 20), weights, adjY=is_adjoint)))
    assert_agrees(model, net.samples(2), exact=False)
    assert_agrees(
        quantizer.quantize(model, net.samples(), effort="fast").to_bytes(), net.samples(2), exact=True
    )
    assert [operators for operators, _ in groups(model)] == ["RESHAPE", "CONV_2D RESHAPE TANH"]


def test_a_row_that_is_all_masked_with_infinity_stays_finite(net):
    in_float(net, net.softmax(net.op("ADD", net.input(2, 4), [[0.0], [-np.inf]])))
