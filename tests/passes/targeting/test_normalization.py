"""Each spelling of a normalization gives the same floats in LiteRT, and runs in int8 in tflite-micro."""

import pytest

from quantizer._formats import read_model, write_model
from quantizer._numerics import DType
from quantizer._passes.targeting import rewrite_for_integers, rewrite_for_target
from quantizer._targets import load_target
from tests.support.encoders import torch_norm
from tests.support.judges import LiteRT, Parsed, decode, sqnr
from tests.support.layers import Micro
from tests.support.net import RELU, Net
from tests.support.planning import built
from tests.support.rewriting import assert_same_results

EPSILON = 0.3  # Large, so that a form without it would be far off.


def mean(net, x, axes=(-1,), keep=True):
    return net.op("MEAN", x, list(axes), keepDims=keep)


def root(net, variance, code="RSQRT"):
    return net.op(code, net.op("ADD", variance, EPSILON))


def moments(net, x, axes=(-1,), keep=True):
    centre = mean(net, x, axes, keep)
    return centre, mean(net, net.op("SQUARED_DIFFERENCE", x, centre), axes, keep)


def as_batch_norm(net, axes=(-1,), keep=True, shape=(1, 5, 16)):
    x = net.input(*shape)
    centre, variance = moments(net, x, axes, keep)
    factor = net.op("MUL", root(net, variance), net.random(shape[-1]))
    shift = net.op("SUB", net.random(shape[-1]), net.op("MUL", centre, factor))
    return net.op("ADD", net.op("MUL", x, factor), shift)


def by_division(net):
    x = net.input(1, 5, 16)
    deviation = net.op("SUB", x, mean(net, x))
    return net.op("DIV", deviation, root(net, mean(net, net.op("MUL", deviation, deviation)), "SQRT"))


def by_raw_moments(net):
    x = net.input(1, 5, 16)
    centre = mean(net, x)
    squares = mean(net, net.op("SQUARE", x)), net.op("SQUARE", centre)
    return net.op(
        "MUL", net.op("SUB", x, centre), root(net, net.op("SUB", *squares, fusedActivationFunction=RELU))
    )


def root_mean_square(net):
    x = net.input(1, 5, 16)
    return net.op("MUL", net.op("MUL", x, root(net, mean(net, net.op("SQUARE", x)))), net.random(16))


FORMS = {
    "as a batch norm": as_batch_norm,
    "over leading axes": lambda net: as_batch_norm(net, (0, 1, 2), False, (1, 16, 1, 5)),
    "in groups": lambda net: as_batch_norm(net, (1, 2, 4), True, (1, 3, 2, 2, 4)),
    "by division": by_division,
    "by raw moments": by_raw_moments,
    "root mean square": root_mean_square,
    "with flat statistics": lambda net: torch_norm(net, net.input(1, 5, 16), EPSILON),
}


def rewritten(content):
    rewrite_for_target(model := read_model(content), load_target("micro"), DType.INT8)
    return write_model(model)


@pytest.mark.parametrize("form", FORMS)
def test_a_normalization_runs_in_int8(form):
    net = Net()
    content, samples = net.build(FORMS[form](net)), [[x + 0.5] for (x,) in net.samples(8)]
    assert "L2_NORMALIZATION" in Parsed(rewritten(content)).names
    assert_same_results(content, rewritten(content), samples[:2])

    result, _ = built(content, samples, target="micro")
    assert Parsed(result).reading("float32") == []
    ends = LiteRT(result)
    (codes,) = Micro(result).raw([ends.encoded(0, samples[0][0])])
    actual = decode(codes, ends.interpreter.get_output_details()[0])
    assert sqnr(LiteRT(content).raw(samples[0])[0], actual) > 28


@pytest.mark.parametrize("form", FORMS)
def test_for_integers_the_mean_is_taken_off_first(form):
    net = Net()
    content = net.build(FORMS[form](net))
    rewrite_for_integers(model := read_model(content))
    assert_same_results(content, write_model(model), [[x + 0.5] for (x,) in net.samples(2)])
    parsed = Parsed(write_model(model))
    (product,) = (each for each in parsed.operators if parsed.one("RSQRT").output in each.inputs)
    before = parsed.producer(product.inputs[0])
    assert product.name == "MUL" and (before is None if form == "root mean square" else before.name == "SUB")


def uncentred(net):
    x = net.input(1, 5, 16)
    return net.op("MUL", x, root(net, moments(net, x)[1]))


def crossed(net):
    """The means of the rows are taken from the columns."""
    x = net.input(4, 4)
    centre, variance = moments(net, x, keep=False)
    return net.op("MUL", net.op("SUB", x, centre), root(net, variance))


@pytest.mark.parametrize("make", [uncentred, crossed, lambda net: as_batch_norm(net, shape=(1, 2, 300))])
def test_a_likeness_or_a_long_row_stays(make):
    net = Net()
    assert "L2_NORMALIZATION" not in Parsed(rewritten(net.build(make(net)))).names
