import numpy as np
import pytest

from tests.support.net import Net
from tests.support.rewriting import optimized


@pytest.fixture
def net():
    return Net()


@pytest.fixture
def x(net):
    return net.op("TANH", net.input(2, 3, 4))


def test_a_chain_becomes_one_reshape(net, x):
    squeezed = net.op("SQUEEZE", net.op("RESHAPE", x, [1, 6, 4]), squeezeDims=[0])
    parsed = optimized(net, net.op("EXPAND_DIMS", squeezed, 2))
    assert (parsed.names, parsed.outputs[0].shape) == (["TANH", "RESHAPE"], (6, 4, 1))


def test_a_chain_that_comes_back_vanishes_and_the_output_keeps_its_name(net, x):
    parsed = optimized(net, net.op("RESHAPE", net.op("EXPAND_DIMS", x, 0), [2, -1, 4], name="result"))
    assert (parsed.names, parsed.outputs[0].name) == (["TANH"], "result")


def test_one_operator_stays_between_an_input_and_an_output(net):
    assert optimized(net, net.op("RESHAPE", net.op("RESHAPE", net.input(2, 3), [6]), [2, 3])).names == [
        "RESHAPE"
    ]


@pytest.mark.parametrize("consumer", ["operator", "graph output"])
def test_a_second_consumer_keeps_the_first_operator(net, x, consumer):
    first = net.op("RESHAPE", x, [6, 4])
    other = net.softmax(first) if consumer == "operator" else first
    parsed = optimized(net, net.op("RESHAPE", first, [24]), other)
    assert [reshape.output.shape for reshape in parsed.all("RESHAPE")] == [(6, 4), (24,)]


def test_a_dynamic_dimension_outranks_the_stored_one(net):
    swapped = net.op(
        "RESHAPE", net.op("TANH", net.input(-1, 1, 4), shape=(-1, 1, 4)), [1, -1, 4], shape=(1, -1, 4)
    )
    assert optimized(net, swapped, samples=[[np.ones((5, 1, 4), np.float32)]]).names == ["TANH", "RESHAPE"]


def test_a_shape_without_its_signature_is_not_trusted(net):
    swapped = net.op("RESHAPE", net.op("TANH", net.input(-1, 1, 4)), [1, -1, 4])
    assert optimized(net, swapped, samples=[[np.ones((5, 1, 4), np.float32)]]).names == ["TANH", "RESHAPE"]


def test_a_dynamic_chain_still_merges(net):
    flat = net.op("RESHAPE", net.input(-1, 2, 2), [-1, 4], shape=(-1, 4))
    parsed = optimized(
        net, net.op("EXPAND_DIMS", flat, 1, shape=(-1, 1, 4)), samples=[[np.ones((5, 2, 2), np.float32)]]
    )
    assert parsed.one("RESHAPE").inputs[1].value.tolist() == [-1, 1, 4]


def test_differing_parameters_block_it(net):
    codes = net.op("QUANTIZE", net.input(2, 3), dtype="int8", q=(0.1, 0))
    back = net.op("RESHAPE", net.op("RESHAPE", codes, [6], q=(0.2, 0)), [2, 3], q=(0.2, 0))
    assert optimized(net, net.op("DEQUANTIZE", back, dtype="float32")).names.count("RESHAPE") == 2


@pytest.mark.parametrize("code", ["MEAN", "SUM", "REDUCE_MAX"])
def test_restoring_a_reduced_axis_becomes_keep_dims(net, x, code):
    assert optimized(net, net.op("RESHAPE", net.op(code, x, [1], keepDims=False), [2, 1, 4])).names == [
        "TANH",
        code,
    ]


def test_another_shape_after_a_reduction_stays(net, x):
    assert (
        "RESHAPE"
        in optimized(net, net.op("RESHAPE", net.op("MEAN", x, [1], keepDims=False), [2, 4, 1])).names
    )


def test_reshapes_cancel_through_elementwise_operators_and_softmax(net, x):
    left, right = (net.op("RESHAPE", source, [1, 1, 6, 4]) for source in (x, net.input(2, 3, 4)))
    scores = net.softmax(net.op("MUL", net.op("ADD", left, right), net.random(1, 1, 1, 4)))
    assert optimized(net, net.op("RESHAPE", scores, [2, 3, 4])).names == ["TANH", "ADD", "MUL", "SOFTMAX"]


@pytest.mark.parametrize("middle", ["softmax", "row", "column", "shared"])
def test_they_do_not_where_the_shape_matters(net, x, middle):
    inner = net.op("RESHAPE", x, [4, 6])
    result = {
        "softmax": lambda: net.softmax(inner),
        "row": lambda: net.op("ADD", inner, net.random(6)),
        "column": lambda: net.op("ADD", inner, net.random(4, 1)),
        "shared": lambda: net.op("ABS", inner),
    }[middle]()
    parsed = optimized(net, net.op("RESHAPE", result, [2, 3, 4]), *[result] * (middle == "shared"))
    assert parsed.names.count("RESHAPE") == 2


@pytest.mark.parametrize(("second", "names"), [([2, 0, 1], ["TANH"]), ([0, 2, 1], ["TANH", "TRANSPOSE"])])
def test_transposes_cancel_or_merge(net, x, second, names):
    assert optimized(net, net.op("TRANSPOSE", net.op("TRANSPOSE", x, [1, 2, 0]), second)).names == names
