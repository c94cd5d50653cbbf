"""The generated kernels against LiteRT's reference kernels."""

import numpy as np
import pytest

import quantizer
from quantizer._runtime.codegen import backend, jit
from tests.support import layers
from tests.support.judges import BUILTIN, REFERENCE, LiteRT
from tests.support.net import SAME, Net


@pytest.mark.parametrize("kind", layers.GENERATED)
def test_generated_kernels_are_bit_exact(kind):
    for seed in range(4 if "_to_" in kind else 40):
        net = Net(seed)
        layers.assert_exact(net, layers.GENERATED[kind](net), "cpu", "generated")


@pytest.mark.parametrize(
    "kind", ["conv", "depthwise", "fully_connected", "add", "average_pool", "float_to_int8"]
)
def test_the_portable_code_is_bit_exact_too(kind, monkeypatch):
    monkeypatch.setattr(backend, "host_processor", jit.Processor)
    for seed in range(100, 105):
        net = Net(seed)
        layers.assert_exact(net, layers.GENERATED[kind](net), "cpu", "generated")


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("width", [512, 1000, 5000])
def test_a_wide_flat_softmax_runs_where_the_reference_kernel_aborts(device, width):
    net = Net()
    content = net.build(net.softmax(net.input(2, width, dtype="int8", q=(0.01, 0)), q=(1 / 256, -128)))
    logits = np.zeros((2, width), np.int8)
    logits[1, 7] = 127
    (actual,) = quantizer.Runtime(content, device, strict=True).run([logits]).values()
    assert np.abs(actual.astype(int) - LiteRT(content, BUILTIN).raw([logits])[0]).max() <= 1


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_infinite_inputs_saturate(device):
    net = Net()
    content = net.build(net.op("QUANTIZE", net.input(4), dtype="int8", q=(0.1, 3)))
    values = np.float32([np.inf, -np.inf, 3e38, np.nan])
    (actual,) = quantizer.Runtime(content, device, strict=True).run([values]).values()
    assert actual.tolist() == [127, -128, 127, -128]


def test_a_network_with_branches_reuses_memory_safely_at_every_input_size():
    net = Net()
    first = net.conv(net.input(-1, -1, -1, 3), 10)
    second = net.op("ADD", net.conv(net.conv(first, 20), 10, 1), first)
    pooled = net.pool("MAX_POOL_2D", second, padding=SAME)
    scores = net.softmax(net.dense(net.op("RESHAPE", pooled, [-1, 10]), 4))
    rng = np.random.default_rng(0)
    samples = [[rng.normal(size=(1 + at % 2, 3 + at % 4, 5, 3)).astype(np.float32)] for at in range(8)]
    content = quantizer.quantize(net.build(scores, first, pooled), samples).to_bytes()

    ours, judge = quantizer.Runtime(content, strict=True), LiteRT(content, REFERENCE)
    results = [ours.run(sample) for sample in samples]  # An earlier result must outlive a later run.
    assert {placement.backend for placement in ours.placements} == {"generated"}
    for sample, result in zip(samples, results, strict=True):
        for actual, expected in zip(result.values(), judge.raw(sample), strict=True):
            np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("code", "weights", "options"),
    [
        ("CONV_2D", (4, 1, 1, 5), {"strideW": 1, "strideH": 1}),
        ("CONV_2D", (4, 1, 1, 3), {"strideW": 0, "strideH": 1}),
        ("DEPTHWISE_CONV_2D", (1, 1, 1, 4), {"strideW": 1, "strideH": 1}),
        ("FULLY_CONNECTED", (4, 5), {}),
    ],
)
def test_operands_that_do_not_fit_are_refused_before_any_code_runs(device, code, weights, options):
    net, q = Net(), (1.0, 0)
    operands = net.input(1, 2, 2, 3, dtype="int8", q=q), net.const(np.ones(weights), "int8", q=q)
    output = net.op(code, *operands, net.const([0] * 4, q=q), shape=(1, 2, 2, 4), q=q, **options)
    with pytest.raises(quantizer.ModelError, match=f"{code} .* cannot run"):
        quantizer.Runtime(net.build(output), device).run([np.zeros((1, 2, 2, 3), np.int8)])
