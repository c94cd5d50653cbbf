import pytest

from quantizer._formats import read_model
from quantizer._numerics import Range
from quantizer._passes.sensitivity import find_sensitive
from tests.support.net import Net


def last_axis(net, code, x):
    return net.op(code, x, [-1], keepDims=True)


def keras_norm(net, x):
    mean = last_axis(net, "MEAN", x)
    variance = last_axis(net, "MEAN", net.op("SQUARED_DIFFERENCE", x, mean))
    gain = net.op("MUL", net.op("RSQRT", net.op("ADD", variance, 1e-3)), net.random(16))
    return net.op("ADD", net.op("MUL", x, gain), net.op("SUB", net.random(16), net.op("MUL", mean, gain)))


def divided_norm(net, x):
    centred = net.op("SUB", x, last_axis(net, "MEAN", x))
    variance = last_axis(net, "MEAN", net.op("POW", centred, 2.0))
    return net.op("DIV", centred, net.op("SQRT", net.op("ADD", variance, 1e-5)))


def rms_norm(net, x):
    factor = net.op("RSQRT", net.op("ADD", last_axis(net, "MEAN", net.op("MUL", x, x)), 1e-6))
    return net.op("MUL", net.op("MUL", x, factor), net.random(16))


def l2_norm(net, x):
    return net.op(
        "MUL", x, net.op("RSQRT", net.op("MAXIMUM", last_axis(net, "SUM", net.op("SQUARE", x)), 1e-12))
    )


def written_out_softmax(net, x):
    exps = net.op("EXP", net.op("SUB", x, last_axis(net, "REDUCE_MAX", x)))
    return net.op("DIV", exps, last_axis(net, "SUM", exps))


def log_sum_exp(net, x):
    return net.op("SUB", x, net.op("LOG", last_axis(net, "SUM", net.op("EXP", x))))


REGIONS = {
    Net.layer_norm: "SQUARED_DIFFERENCE MEAN ADD RSQRT MUL",
    keras_norm: "SQUARED_DIFFERENCE MEAN ADD RSQRT MUL MUL MUL SUB ADD",
    divided_norm: "POW MEAN ADD SQRT DIV",
    rms_norm: "MUL MEAN ADD RSQRT MUL",
    l2_norm: "SQUARE SUM MAXIMUM RSQRT MUL",
    written_out_softmax: "EXP SUM DIV",
    log_sum_exp: "EXP SUM LOG",
}


def marked(content, extremes=None):
    model = read_model(content)
    by_name = {tensor.name: tensor for tensor in model.graphs[0].tensors}
    reasons = find_sensitive(model, {by_name[name]: span for name, span in (extremes or {}).items()})
    return [node.op for node in model.nodes() if node in reasons]


@pytest.mark.parametrize("pattern", REGIONS, ids=lambda pattern: pattern.__name__)
def test_the_region_is_found_and_the_residual_stream_stays_out_of_it(pattern):
    net = Net()
    stream = net.input(3, 16)
    for _ in range(2):
        stream = net.op("ADD", stream, net.dense(pattern(net, stream), 16))
        stream = pattern(net, net.op("ADD", stream, net.op("MUL", stream, 0.5)))
    assert marked(net.build(stream)) == REGIONS[pattern].split() * 4


@pytest.mark.parametrize(
    ("span", "expected"),
    [
        (Range(1e-3, 5), ["ADD", "ABS", "ADD", "DIV"]),
        (Range(-1, 5), ["ADD", "ABS", "ADD", "DIV"]),
        (Range(1, 5), []),
    ],
)
def test_a_denominator_is_judged_by_its_range(span, expected):
    net = Net()
    x = net.input(3, 16)
    denominator = net.op("ADD", net.op("ABS", net.op("ADD", net.dense(x, 16), x)), 1e-3, name="denominator")
    assert marked(net.build(net.op("DIV", x, denominator)), {"denominator": span}) == expected
