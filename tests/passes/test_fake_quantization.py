import numpy as np
import pytest

import quantizer
from tests.support.judges import BUILTIN, REFERENCE, XNNPACK, Parsed, outputs_of, sqnr, worst_sqnr
from tests.support.net import RELU, SAME, Net
from tests.support.planning import built, quantize_fast


def fake(net, x, low, high, bits=8, narrow=False):
    return net.op("FAKE_QUANT", x, min=low, max=high, numBits=bits, narrowRange=narrow, shape=x.shape)


def pair(net, x, q, dtype):
    return net.op(
        "DEQUANTIZE", net.op("QUANTIZE", x, dtype=dtype, q=q, shape=x.shape), dtype="float32", shape=x.shape
    )


def trained_net(style):
    """Convolution, pool, reshape and dense layer. The ranges are narrower than the values."""
    net, offset = Net(), 128 * (style == "uint8")

    def activation(x, scale, zero_point):
        if style == "fake":
            return fake(net, x, (-128 - zero_point) * scale, (127 - zero_point) * scale)
        return pair(net, x, (scale, zero_point + offset), style)

    def weights(*shape, by_channel=False):
        values = net.const(net.rng.uniform(-0.25, 0.25, shape))
        if style == "fake":
            return fake(net, values, -128 * 0.003, 127 * 0.003)
        return pair(
            net, values, (np.linspace(0.002, 0.004, shape[0]) if by_channel else 0.003, offset), style
        )

    x = activation(net.input(1, 6, 6, 3), 0.02, 5)
    options = {"padding": SAME, "strideW": 1, "strideH": 1, "fusedActivationFunction": RELU}
    x = net.op("CONV_2D", x, weights(4, 3, 3, 3, by_channel=True), net.random(4, scale=0.1), **options)
    x = activation(net.op("RESHAPE", net.pool("MAX_POOL_2D", x), [1, 36]), 0.006, -128)
    x = net.op("FULLY_CONNECTED", x, weights(5, 36), net.random(5, scale=0.1))
    return net.build(activation(x, 0.015, -20)), net.samples()


LAYERS = ["CONV_2D", "MAX_POOL_2D", "RESHAPE", "FULLY_CONNECTED"]


@pytest.mark.parametrize("options", [{"io_type": "int8"}, {"target": "micro"}, {"target": "ethos-u55"}])
@pytest.mark.parametrize("style", ["fake", "int8", "uint8"])
def test_trained_ranges_become_the_parameters_of_their_tensors(style, options):
    model, samples = trained_net(style)
    content, _ = built(model, samples, **options)
    parsed = Parsed(content)
    assert parsed.names == LAYERS
    found = [
        parsed.inputs[0],
        parsed.one("CONV_2D").output,
        parsed.outputs[0],
        parsed.one("FULLY_CONNECTED").inputs[1],
    ]
    trained = [(0.02, 5), (0.006, -128), (0.015, -20), (0.003, 0)]
    assert [tensor.params for tensor in found] == [pytest.approx(each, 1e-5) for each in trained]
    scales = [0.003] if style == "fake" else np.linspace(0.002, 0.004, 4)
    np.testing.assert_allclose(parsed.one("CONV_2D").inputs[1].scales, scales, 1e-5)
    assert worst_sqnr(model, content, samples, (REFERENCE, BUILTIN, XNNPACK)) > 45


@pytest.mark.parametrize("options", [{}, {"scheme": "uint8"}, {"io_type": "uint8"}, {"fallback": "none"}])
@pytest.mark.parametrize("style", ["fake", "uint8"])
def test_only_the_ends_convert_at_the_default_effort_too(style, options):
    model, samples = trained_net(style)
    content = quantizer.quantize(model, samples, **options).to_bytes()
    assert Parsed(content).names[1:-1] == LAYERS
    assert worst_sqnr(model, content, samples) > 35


@pytest.mark.parametrize("bits", [2, 4, 8, 16])
def test_any_number_of_bits_keeps_its_clipping_and_its_steps(bits):
    net = Net()
    x = net.op(
        "FULLY_CONNECTED",
        fake(net, net.input(1, 8), -0.7, 1.3, bits),
        fake(net, net.random(4, 8), -2, 2, bits),
        None,
    )
    model, samples = net.build(x), net.samples()
    content, _ = built(model, samples, fallback="none")
    assert "FAKE_QUANT" not in Parsed(content).names
    assert worst_sqnr(model, content, samples) > 35


def test_a_narrow_range_is_taken_though_litert_refuses_it():
    net = Net()
    weights = net.random(4, 8)
    x = fake(net, net.input(1, 8), -1.27, 1.27, narrow=True)
    model = net.build(net.op("FULLY_CONNECTED", x, fake(net, weights, -2.54, 2.54, narrow=True), None))
    samples = net.samples()
    content = quantizer.quantize(model, samples, effort="fast").to_bytes()
    inputs = np.round(np.clip(np.reshape(samples, (-1, 8)), -1.27, 1.27), 2)
    rounded = np.round(np.clip(weights.value, -2.54, 2.54) * 50)
    np.testing.assert_array_equal(Parsed(content).one("FULLY_CONNECTED").inputs[1].value, rounded)
    assert sqnr((inputs @ rounded.T / 50).ravel(), outputs_of(content, samples)[0]) > 40


def test_an_output_in_front_of_a_fake_quantization_is_not_clipped():
    net = Net()
    layer = net.dense(net.input(1, 8), 6)
    moved = net.op("RESHAPE", net.dense(layer, 6), [2, 3])
    model = net.build(moved, fake(net, moved, -0.3, 0.3))
    assert worst_sqnr(model, built(model, net.samples())[0], net.samples()) > 28


def test_weights_trained_with_an_offset_are_quantized_anew():
    net = Net()
    model = net.build(net.op("FULLY_CONNECTED", net.input(1, 8), fake(net, net.random(4, 8), -0.5, 2), None))
    assert worst_sqnr(model, built(model, net.samples())[0], net.samples()) > 35


def test_a_trained_range_behind_an_average_does_not_clip_what_is_averaged():
    net = Net()
    means = net.op("RESHAPE", net.pool("AVERAGE_POOL_2D", net.conv(net.input(1, 8, 8, 4), 4), 8), [1, 4])
    rounded = net.op("QUANTIZE", means, dtype="int8", q=(1 / 160, 0))
    model = net.build(net.op("DEQUANTIZE", rounded, dtype="float32"))
    assert worst_sqnr(model, quantize_fast(model, net.samples(40)).to_bytes(), net.samples()) > 18


@pytest.mark.parametrize("style", ["fake", "int8", "uint8"])
def test_a_model_that_holds_all_its_ranges_needs_no_data(style):
    model, samples = trained_net(style)
    without, with_data = (quantize_fast(model, data, target="micro").to_bytes() for data in (None, samples))
    assert Parsed(without).names == LAYERS
    np.testing.assert_array_equal(*(outputs_of(each, samples)[0] for each in (without, with_data)))


def test_ranges_reach_through_what_only_moves_or_bounds_values():
    net = Net()
    x = net.op("RELU", net.op("ADD", fake(net, net.input(1, 4, 4, 8), -4, 4), -0.5))
    x = net.op("MEAN", net.op("TRANSPOSE", fake(net, x, 0, 4), [0, 3, 1, 2]), [1], keepDims=False)
    model = net.build(net.op("LOGISTIC", x))
    content = quantizer.quantize(model).to_bytes()
    assert Parsed(content).reading("float32") == []
    assert worst_sqnr(model, content, net.samples()) > 40


def test_the_first_tensor_without_a_range_is_named():
    net = Net()
    x = net.op("FULLY_CONNECTED", fake(net, net.input(1, 8), -4, 4), net.random(8, 8), None, name="hidden")
    with pytest.raises(quantizer.DataError, match=r"no range for tensor 'hidden'.*--calib"):
        quantizer.quantize(net.build(fake(net, net.dense(x, 4), -9, 9)))
