"""Each rule, by the parameters in the written file and by the values that LiteRT computes from it."""

import numpy as np
import pytest

from quantizer._data import Sample
from quantizer._formats import read_model
from quantizer._graph import entry_points
from quantizer._planning import Plan, Settings
from quantizer._planning.precision import choose_precision
from quantizer._planning.propagation import propagate_backward, propagate_forward
from quantizer._planning.solve import seed_outputs
from tests.support.judges import BUILTIN, REFERENCE, XNNPACK, LiteRT, Parsed, outputs_of, sqnr, worst_sqnr
from tests.support.net import FUSED_TANH, RELU, RELU6, RELU_N1_TO_1, Net
from tests.support.planning import calibrate, quantize_fast

BORDER = [[0, 0], [1, 1], [1, 1], [0, 0]]
FIXED = {"LOGISTIC": (1 / 256, -128), "SOFTMAX": (1 / 256, -128), "TANH": (1 / 128, 0)}


@pytest.fixture
def net():
    return Net()


@pytest.fixture
def x(net):
    return net.input(1, 4, 4, 3)


def quantized(net, *outputs, floor=30, **options):
    model, samples = net.build(*outputs), net.samples()
    content = quantize_fast(model, samples, **options).to_bytes()
    assert worst_sqnr(model, content, samples, (REFERENCE, BUILTIN, XNNPACK)) > floor
    parsed = Parsed(content)
    assert parsed.reading("float32") == []
    return parsed


def shares_params(*tensors):
    return len({tensor.params for tensor in tensors}) == 1 and tensors[0].params != ()


def own_params(net, ref):
    """Worked out here from LiteRT's float values, as the specification defines them."""
    (values,) = outputs_of(net.build(ref), net.samples())
    scale = (max(values.max(), 0) - min(values.min(), 0)) / 255
    return pytest.approx((scale, round(-128 - min(values.min(), 0) / scale)), rel=1e-4)


def join(net, code, *parts):
    return (
        net.concat(*parts)
        if code == "CONCATENATION"
        else net.op("PACK", *parts, valuesCount=len(parts), axis=0)
    )


@pytest.mark.parametrize("code", ["CONCATENATION", "PACK"])
def test_a_join_gives_its_parameters_to_its_inputs(net, x, code):
    joined = join(net, code, net.conv(x, 4), net.conv(x, 4, scale=3))
    parsed = quantized(net, joined)
    assert shares_params(parsed.one(code).output, *(conv.output for conv in parsed.all("CONV_2D")))
    assert parsed.one(code).output.params == own_params(net, joined)
    assert parsed.requantizations == []


def test_one_hot_gives_them_to_its_values_and_not_to_indices_or_depth(net):
    parsed = quantized(net, net.op("ONE_HOT", net.input(6, dtype="int32"), 3, 4.0, -1.0, axis=-1), floor=60)
    one_hot = parsed.one("ONE_HOT")
    indices, depth, on, off = one_hot.inputs
    assert [(t.type, t.params) for t in (indices, depth)] == [("int32", ())] * 2
    assert shares_params(one_hot.output, on, off)
    assert (on.value, off.value) == (127, -128)


def test_padv2_gives_them_to_its_input_and_its_pad_value(net, x):
    parsed = quantized(net, net.op("PADV2", net.conv(x, 4), BORDER, 9.0))
    pad = parsed.one("PADV2")
    assert shares_params(pad.output, parsed.one("CONV_2D").output, pad.inputs[2])
    assert pad.inputs[2].value == 127
    assert (pad.inputs[1].type, parsed.requantizations) == ("int32", [])


@pytest.mark.parametrize(("code", "operand"), [("RESHAPE", [4, -1]), ("TRANSPOSE", [0, 3, 1, 2])])
def test_reshape_and_transpose_give_them_to_their_input(net, x, code, operand):
    # The pool has a narrower range than the convolution, which shows the direction.
    moved = net.op(code, net.pool("MAX_POOL_2D", net.conv(x, 4)), operand)
    parsed = quantized(net, moved)
    assert parsed.one("CONV_2D").output.params == own_params(net, moved)
    assert shares_params(parsed.one(code).output, parsed.one(code).inputs[0], parsed.one("CONV_2D").output)


def test_a_constant_is_cloned_and_quantized_once_from_float(net, x):
    constant = net.random(1, 4, 4, 3, scale=0.3)
    parsed = quantized(
        net, net.concat(net.conv(x, 4, scale=2), constant), net.op("MUL", x, constant), floor=28
    )
    joined, own = parsed.one("CONCATENATION").inputs[1], parsed.one("MUL").inputs[1]
    scale, zero_point = joined.params
    assert shares_params(joined, parsed.one("CONCATENATION").output)
    np.testing.assert_array_equal(joined.value, np.round(constant.value / scale) + zero_point)
    assert own.scales[0] == pytest.approx(np.ptp(constant.value) / 255)
    assert parsed.requantizations == []


@pytest.mark.parametrize("other_consumer", ["operator", "graph output"])
def test_a_producer_with_several_consumers_is_requantized_on_that_one_edge(net, x, other_consumer):
    shared = net.conv(x, 4)
    other = net.conv(shared, 2) if other_consumer == "operator" else shared
    parsed = quantized(net, net.concat(shared, net.conv(x, 4, scale=3)), other)
    (requantize,), concat = parsed.requantizations, parsed.one("CONCATENATION")
    assert requantize.inputs[0].params == own_params(net, shared)
    assert [op for op in parsed.operators if requantize.output in op.inputs] == [concat]
    assert shares_params(concat.output, *concat.inputs)


@pytest.mark.parametrize("code", FIXED)
def test_fixed_parameters_are_not_overwritten(net, x, code):
    bounded = net.softmax(net.conv(x, 4)) if code == "SOFTMAX" else net.op(code, net.conv(x, 4))
    parsed = quantized(net, net.concat(bounded, net.conv(x, 4)))
    (requantize,), concat = parsed.requantizations, parsed.one("CONCATENATION")
    assert parsed.one(code).output.params == FIXED[code]
    assert (requantize.inputs[0], requantize.output) == (parsed.one(code).output, concat.inputs[0])
    assert shares_params(concat.output, *concat.inputs)


def test_a_join_of_equal_fixed_parameters_needs_no_requantization(net, x):
    parsed = quantized(net, net.concat(*(net.op("LOGISTIC", net.conv(x, 4)) for _ in range(2))))
    assert (parsed.one("CONCATENATION").output.params, parsed.requantizations) == (FIXED["LOGISTIC"], [])


@pytest.mark.parametrize(("code", "operand"), [("RESHAPE", [4, -1]), ("TRANSPOSE", [0, 3, 1, 2])])
@pytest.mark.parametrize("block", ["fixed", "shared"])
def test_a_blocked_reshape_or_transpose_takes_the_parameters_of_its_input(net, x, code, operand, block):
    source = net.op("TANH", net.conv(x, 4, scale=0.2)) if block == "fixed" else net.conv(x, 4)
    moved = net.op(code, net.pool("MAX_POOL_2D", source), operand)
    parsed = quantized(net, moved, *[source] * (block == "shared"))
    assert parsed.one(code).output.params == (FIXED["TANH"] if block == "fixed" else own_params(net, source))
    assert parsed.requantizations == []


@pytest.mark.parametrize("io_type", ["float32", "int8"])
def test_a_graph_input_may_be_overwritten(net, x, io_type):
    parsed = quantized(net, net.concat(net.input(1, 4, 4, 2), net.conv(x, 4, scale=3)), io_type=io_type)
    concat = parsed.one("CONCATENATION")
    assert shares_params(concat.output, *concat.inputs)
    assert parsed.requantizations == []
    assert (concat.inputs[0] is parsed.inputs[1]) == (io_type == "int8")


def test_one_output_of_a_split_is_not_overwritten(net, x):
    source = net.conv(x, 4)
    first, second = net.op("SPLIT", 3, source, count=2, numSplits=2)
    parsed = quantized(net, net.concat(first, net.conv(x, 4, scale=3)), second)
    (requantize,), split = parsed.requantizations, parsed.one("SPLIT")
    assert shares_params(split.inputs[1], *split.outputs)
    assert split.inputs[1].params == own_params(net, source)
    assert requantize.inputs[0] is split.outputs[0]


@pytest.mark.parametrize("fill", [np.finfo(np.float32).min, -np.inf])
@pytest.mark.parametrize("source_kind", ["free", "fixed", "shared"])
def test_padv2_with_the_lowest_float_takes_the_parameters_of_its_input(net, x, fill, source_kind):
    source = net.op("TANH", net.conv(x, 4)) if source_kind == "fixed" else net.conv(x, 4)
    pooled = net.pool("MAX_POOL_2D", net.op("PADV2", source, BORDER, fill), 2, 1)
    parsed = quantized(net, pooled, *[source] * (source_kind == "shared"))
    pad = parsed.one("PADV2")
    assert pad.inputs[0].params == (FIXED["TANH"] if source_kind == "fixed" else own_params(net, source))
    assert shares_params(pad.inputs[0], pad.inputs[2], pad.output)
    assert (pad.inputs[2].value, parsed.requantizations) == (-128, [])


@pytest.mark.parametrize(
    ("activation", "function"),
    [
        (RELU, lambda v: np.maximum(v, 0)),
        (RELU6, lambda v: np.clip(v, 0, 6)),
        (RELU_N1_TO_1, lambda v: np.clip(v, -1, 1)),
        (FUSED_TANH, np.tanh),
    ],
)
def test_a_fused_activation_is_split_from_a_concatenation_first(net, x, activation, function):
    parts, samples = (net.conv(x, 4), net.conv(x, 4, scale=3)), net.samples()
    model = net.build(net.concat(*parts, shape=(1, 4, 4, 8), fusedActivationFunction=activation))
    result = quantize_fast(model, samples)

    net.graph.operators[-1].builtinOptions.fusedActivationFunction = 0
    (bare,) = outputs_of(net.build(), samples)
    for resolver in (REFERENCE, BUILTIN, XNNPACK):
        assert sqnr(function(bare), outputs_of(result.to_bytes(), samples, resolver)[0]) > 26
    assert result.report.outputs[0].sqnr_db > 26
    parsed = Parsed(result.to_bytes())
    concat = parsed.one("CONCATENATION")
    assert shares_params(concat.output, *(conv.output for conv in parsed.all("CONV_2D")))
    assert concat.output.scales[0] == pytest.approx(np.ptp(bare) / 255, rel=1e-4)


def same_scale_chain(net, source):
    padded = net.op("PAD", net.pool("MAX_POOL_2D", source), [[0, 0], [2, 2], [1, 1], [0, 0]])
    return net.op("SLICE", padded, [0, 1, 0, 0], [1, 4, 4, 4])


def test_it_continues_through_same_scale_operators(net, x):
    parsed = quantized(net, net.concat(same_scale_chain(net, net.conv(x, 4)), net.conv(x, 4, scale=3)))
    chain = [parsed.one(code).output for code in ("MAX_POOL_2D", "PAD", "SLICE", "CONCATENATION")]
    assert shares_params(*chain, *(conv.output for conv in parsed.all("CONV_2D")))
    assert parsed.requantizations == []


def test_where_that_is_blocked_the_quantize_goes_on_the_edge_into_the_join(net, x):
    source = net.op("TANH", net.conv(x, 4))
    parsed = quantized(net, net.concat(same_scale_chain(net, source), net.conv(x, 4, scale=3)))
    (requantize,) = parsed.requantizations
    assert {parsed.one(code).output.params for code in ("MAX_POOL_2D", "PAD", "SLICE")} == {FIXED["TANH"]}
    assert requantize.inputs[0] is parsed.one("SLICE").output
    assert requantize.output is parsed.one("CONCATENATION").inputs[0]


def test_the_input_of_an_average_is_not_clipped(net, x):
    wide = net.conv(x, 4, scale=3)
    narrow = net.pool("MAX_POOL_2D", net.conv(x, 4, scale=0.5), 4)
    parsed = quantized(net, net.concat(net.pool("AVERAGE_POOL_2D", wide, 4), narrow), floor=27)
    assert parsed.one("CONCATENATION").output.params == own_params(net, wide)
    assert parsed.requantizations == []


def test_rows_of_a_table_that_calibration_never_read_are_not_clipped(net):
    table = np.float32([[0.1, -0.2], [0.3, 0.1], [5.0, -4.0]])
    model = net.build(net.op("RESHAPE", net.op("GATHER", table, net.input(4, dtype="int32"), axis=0), [-1]))
    content = quantize_fast(model, net.samples()).to_bytes()
    np.testing.assert_allclose(LiteRT(content).real([np.int32([2, 2, 0, 1])])[0][:2], table[2], atol=0.04)


def test_forward_propagation_covers_the_rest(net, x):
    source = net.conv(x, 4)
    parsed = quantized(net, same_scale_chain(net, source))
    for code in ("CONV_2D", "MAX_POOL_2D", "PAD", "SLICE"):
        assert parsed.one(code).output.params == own_params(net, source)


def nested(net, x):
    inner = net.concat(net.conv(x, 2), net.op("LOGISTIC", net.conv(x, 2)))
    middle = net.concat(net.op("TRANSPOSE", inner, [0, 2, 1, 3]), net.conv(x, 4, scale=2))
    return net.op("RESHAPE", net.concat(middle, net.conv(x, 4, scale=3)), [16, -1])


def test_nested_chains_settle_in_one_run(net, x):
    parsed = quantized(net, nested(net, x))
    (requantize,) = parsed.requantizations
    assert requantize.inputs[0] is parsed.one("LOGISTIC").output
    joins = parsed.all("CONCATENATION")
    assert shares_params(parsed.one("RESHAPE").output, *(tensor for each in joins for tensor in each.inputs))


def test_a_second_run_changes_nothing(net, x):
    model = read_model(net.build(nested(net, x), same_scale_chain(net, net.conv(x, 4))))
    (entry,) = entry_points(model)
    plan = Plan(
        Settings(), calibrate(model, [Sample("", entry, arrays) for arrays in net.samples()], "minmax")
    )
    choose_precision(model, plan)
    seed_outputs(plan)
    assert [propagate_backward(model, plan), propagate_forward(model, plan)] == [True, True]
    assert [propagate_backward(model, plan), propagate_forward(model, plan)] == [False, False]
