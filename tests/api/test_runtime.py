from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import quantizer
from tests.support.judges import REFERENCE, XNNPACK, LiteRT
from tests.support.net import Net
from tests.support.programs import branch, loop, variable

DEVICES = ["cpu", "reference", "litert"]


def assert_equal_runs(runtime, judge, samples):
    for sample in samples:
        for actual, expected in zip(runtime.run(sample).values(), judge.raw(sample), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.fixture(scope="module")
def two_by_two():
    net = Net()
    left, right = net.input(1, 4, name="z"), net.input(1, 3, name="a")
    model = net.build(net.dense(left, 2, name="y"), net.dense(right, 5, name="b"), signature="main")
    return quantizer.quantize(model, net.samples(), effort="fast").to_bytes(), net.samples(1)[0]


@pytest.mark.parametrize("device", DEVICES)
def test_inputs_go_by_name_or_order_and_outputs_come_in_order(two_by_two, device):
    content, (left, right) = two_by_two
    runtime = quantizer.Runtime(content, device)
    expected = LiteRT(content, XNNPACK if device == "litert" else REFERENCE).raw([left, right])
    for inputs in (
        [left, right],
        {"a_key": right, "z_key": left},
        {"a": right.tolist(), "z": left.astype(float)},
    ):
        outputs = runtime.run(inputs)
        assert list(outputs) == ["y_key", "b_key"]
        np.testing.assert_array_equal(outputs["y_key"], expected[0], strict=True)
        np.testing.assert_array_equal(outputs["b"], expected[1], strict=True)


def test_inputs_that_do_not_fit_are_refused(two_by_two):
    content, (left, right) = two_by_two
    for inputs, cause in (
        ([left], "but got 1 array"),
        ({"z": left, "c": right}, "takes 'z_key', 'a_key'"),
        ([right, left], r"takes the shape \[1, 4\], not \[1, 3\]"),
    ):
        with pytest.raises(quantizer.DataError, match=cause):
            quantizer.Runtime(content).run(inputs)


def test_real_values_are_not_mistaken_for_codes():
    net = Net()
    content = quantizer.quantize(
        net.build(net.dense(net.input(1, 4), 2)), net.samples(), io_type="int8", effort="fast"
    ).to_bytes()
    with pytest.raises(quantizer.DataError, match="takes quantized values"):
        quantizer.Runtime(content).run(net.samples(1)[0])


@pytest.mark.parametrize(
    "options", [{"device": "gpu"}, {"rounding": "up"}, {"threads": 0}, {"device": "litert", "strict": True}]
)
def test_unknown_options_are_refused(two_by_two, options):
    with pytest.raises(quantizer.OptionError):
        quantizer.Runtime(two_by_two[0], **options)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_other_operators_are_handed_to_litert_and_reported_unless_strict(device):
    net = Net()
    hidden = net.conv(net.input(1, 4, 4, 2), 4)
    divisor = net.op("DEQUANTIZE", net.const(np.ones(hidden.shape), "float16"), dtype="float32")
    mixed = net.op("ADD", hidden, net.op("ADD_N", net.op("SIGN", hidden), divisor))
    content = quantizer.quantize(net.build(net.op("TANH", mixed)), net.samples(), effort="fast").to_bytes()

    runtime = quantizer.Runtime(content, device)
    handed_over = [each for each in runtime.placements if each.backend == "litert"]
    assert [each.operator for each in handed_over] == ["SIGN", "ADD_N"]
    assert all(each.reason for each in handed_over)
    assert_equal_runs(runtime, LiteRT(content, REFERENCE), net.samples(4))
    with pytest.raises(quantizer.ModelError, match=r"strict.*SIGN"):
        quantizer.Runtime(content, device, strict=True)


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_control_flow_and_state_are_exact_without_litert(device):
    net = Net()
    step = lambda body, h: body.op("TANH", body.dense(h, 6))  # noqa: E731
    result = branch(net, net.input(1, dtype="bool"), variable(net), step, lambda body, h: body.dense(h, 6))
    content = quantizer.quantize(net.build(result), net.samples(), effort="fast").to_bytes()
    assert_equal_runs(
        quantizer.Runtime(content, device, strict=True), LiteRT(content, REFERENCE), net.samples()
    )


def test_a_loop():
    net = Net()
    model = net.build(loop(net, net.input(1, 6), lambda body, h: body.op("TANH", body.dense(h, 6)), turns=4))
    content = quantizer.quantize(model, net.samples(), effort="fast").to_bytes()
    assert_equal_runs(quantizer.Runtime(content, strict=True), LiteRT(content, REFERENCE), net.samples(4))


@pytest.mark.parametrize("device", DEVICES)
def test_each_signature_runs(device):
    net = Net()
    other = net.body()
    other.returns(other.op("MUL", other.input(2), 3.0, name="tripled"), signature="triple")
    runtime = quantizer.Runtime(
        net.build(net.op("ADD", net.input(1), 1.0, name="next"), signature="add"), device
    )
    for _ in range(2):
        assert runtime.run([[1, 2]], signature="triple")["tripled"].tolist() == [3, 6]
        assert runtime.run([[1]])["next"].tolist() == [2]
    with pytest.raises(quantizer.OptionError, match="it has 'add', 'triple'"):
        runtime.run([[1]], signature="other")


def test_an_unknown_custom_operator_is_named():
    net = Net()
    content = net.build(*net.call("CUSTOM:Mystery", [net.input(2)], net.inputs))
    with pytest.raises(quantizer.ModelError, match="Mystery"):
        quantizer.Runtime(content).run([[1, 2]])


def test_separate_runtimes_work_in_separate_threads(two_by_two):
    content, sample = two_by_two
    expected = LiteRT(content, REFERENCE).raw(sample)[0]
    with ThreadPoolExecutor(4) as pool:
        for outputs in pool.map(lambda _: quantizer.Runtime(content).run(sample), range(8)):
            np.testing.assert_array_equal(outputs["y"], expected)
