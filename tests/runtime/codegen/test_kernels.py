"""The generated kernels against LiteRT's reference kernels and tflite-micro."""

import numpy as np
import pytest

import quantizer
from tests.support import instruction_sets, layers
from tests.support.judges import BUILTIN, REFERENCE, LiteRT
from tests.support.net import SAME, Net

KINDS = {
    **{kind: build for kind, build in layers.GENERATED.items() if "_to_" not in kind},
    **{code: layers.broadcasting(code) for code in ("SUB", "MUL")},
    **{code: layers.reduction(code, keeps_params=True) for code in ("REDUCE_MAX", "REDUCE_MIN")},
    **{build.__name__: build for build in (layers.transposed, layers.batch_matmul, layers.resize)},
    "mean": layers.mean,
}


def check(kind, dtype, seeds):
    for seed in seeds:
        net = Net(seed)
        (layers.assert_close if dtype == "float32" else layers.assert_exact)(
            net, KINDS[kind](net, dtype), "cpu", "generated"
        )


@pytest.mark.parametrize("dtype", ["int8", "int16", "float32"])
@pytest.mark.parametrize("kind", KINDS)
def test_generated_kernels_equal_the_reference_kernels(kind, dtype):
    check(kind, dtype, range(20 if dtype == "int8" else 8))


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "batch_matmul"])  # LiteRT has none.
def test_so_do_those_for_uint8(kind):
    check(kind, "uint8", range(4))


@pytest.mark.parametrize("kind", [kind for kind in layers.GENERATED if "_to_" in kind])
def test_so_do_the_conversions(kind):
    for seed in range(4):
        net = Net(seed)
        layers.assert_exact(net, layers.GENERATED[kind](net), "cpu", "generated")


@pytest.mark.parametrize("dtype", ["int8", "float32"])
@pytest.mark.parametrize("kind", KINDS)
def test_and_so_does_the_code_for_other_cpus(kind, dtype, monkeypatch):
    for seed, path in enumerate(("portable", "avx2", "vnni", "avx512"), start=100):
        with monkeypatch.context() as patch:
            instruction_sets.use(path, patch)
            check(kind, dtype, [seed])


@pytest.mark.parametrize("dtype", ["int8", "int16"])
@pytest.mark.parametrize("kind", ["fully_connected", "conv", "softmax", "MUL"])
def test_micro_rounding_equals_tflite_micro(kind, dtype):
    for seed in range(8):
        net = Net(seed)
        layers.assert_exact(net, KINDS[kind](net, dtype), "cpu", "generated", rounding="micro")


@pytest.mark.parametrize(
    "code", ["EXP", "LOGISTIC", "TANH", "GELU", "ELU", "HARD_SWISH", "SQRT", "RSQRT", "ROUND", "FLOOR"]
)
def test_float_functions_hold_over_their_whole_range(code):
    magnitudes = np.float32([*np.geomspace(1e-30, 1e30, 500), *np.linspace(0.01, 110, 3000), 0.5, 1.5, 2.5])
    values = magnitudes if "SQRT" in code else np.concatenate([magnitudes, -magnitudes, np.float32([0])])
    net = Net()
    content = net.build(net.op(code, net.input(len(values)), shape=values.shape))
    runtime = quantizer.Runtime(content, strict=True)
    assert runtime.placements[0].backend == "generated"
    (actual,), (expected,) = runtime.run([values]).values(), LiteRT(content, BUILTIN).raw([values])
    is_moderate = np.abs(expected) < 1e38  # LiteRT's own functions saturate there, and ours overflow.
    absolute = 1e-6 if code in ("GELU", "ELU", "HARD_SWISH") else 1e-7 if code == "LOGISTIC" else 1e-37
    np.testing.assert_allclose(actual[is_moderate], expected[is_moderate], rtol=2e-6, atol=absolute)


@pytest.mark.parametrize("code", ["GATHER", "EMBEDDING_LOOKUP"])
@pytest.mark.parametrize("index", [5, -1, 2**31 - 1])
def test_an_index_out_of_range_is_an_error_and_the_next_run_is_clean(code, index):
    net = Net()
    table, indices = net.random(5, 3), net.input(2, dtype="int32")
    runtime = quantizer.Runtime(
        net.build(net.op(code, *((table, indices) if code == "GATHER" else (indices, table))))
    )
    assert runtime.placements[0].backend == "generated"
    with pytest.raises(quantizer.ModelError, match="out of range"):
        runtime.run([np.int32([0, index])])
    np.testing.assert_allclose(
        next(iter(runtime.run([np.int32([4, 1])]).values())), table.value[[4, 1]], rtol=1e-6
    )


@pytest.mark.parametrize("path", ["avx2", "avx512-vnni"])
def test_sums_of_int16_beyond_int32_are_exact(path, monkeypatch):
    instruction_sets.use(path, monkeypatch)
    net = Net()
    x, weights = (
        net.input(3, 600, dtype="int16", q=(1, 0)),
        net.const(np.full((20, 600), -127), "int8", q=(1, 0)),
    )
    x.feed = np.int16([[-32768], [32767], [5]]).repeat(600, axis=1)
    output = net.op(
        "FULLY_CONNECTED", x, weights, net.const([0] * 20, "int64", q=(1, 0)), q=(1e5, 0), quantizedBiasType=4
    )
    layers.assert_exact(net, output, "cpu", "generated")


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
@pytest.mark.parametrize("code", ["ADD", "SUB"])
def test_a_large_sum_is_exact_for_every_two_codes(code, dtype):
    for seed in range(8):
        net = Net(seed)
        (x, one), (y, other) = (layers.source(net, 256, 256, dtype=dtype) for _ in range(2))
        x.feed, y.feed = np.indices((256, 256)).astype(dtype)
        q = layers.params(net.rng, (one + other) * net.rng.uniform(0.2, 1), dtype)
        layers.assert_exact(
            net, net.op(code, x, y, q=q, fusedActivationFunction=seed % 4), "cpu", "generated"
        )


@pytest.mark.parametrize(
    ("code", "shape", "axis"),
    [
        ("FULLY_CONNECTED", (20, 18), 0),
        ("CONV_2D", (20, 3, 3, 18), 0),
        ("DEPTHWISE_CONV_2D", (1, 3, 3, 18), 3),
    ],
)
def test_int4_weights_under_int8_values(code, shape, axis):
    net, scales = Net(), np.linspace(0.01, 0.02, shape[axis])
    weights = net.const(net.rng.integers(-8, 8, shape), "int4", q=(scales, 0, axis))
    bias = net.const(net.rng.integers(-99, 99, len(scales)), q=(scales, 0))
    window = {} if code == "FULLY_CONNECTED" else {"padding": SAME, "strideW": 1, "strideH": 1}
    output = net.op(code, net.input(1, 4, 4, 18, dtype="int8", q=(1, 5)), weights, bias, q=(1, -3), **window)
    layers.assert_exact(net, output, "cpu", "generated")


def test_empty_tensors_pass():
    net = Net()
    content = net.build(net.concat(net.op("TANH", net.input(-1, 3)), net.input(1, 3), axis=0))
    (result,) = quantizer.Runtime(content, strict=True).run([np.zeros((0, 3)), np.ones((1, 3))]).values()
    assert result.tolist() == [[1, 1, 1]]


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
    content = quantizer.quantize(net.build(scores, first, pooled), samples, effort="fast").to_bytes()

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
