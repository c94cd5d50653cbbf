"""Layers that quantize their float input on each run, and tables that are stored quantized."""

import numpy as np
import pytest

import quantizer
from tests.support import instruction_sets, layers
from tests.support.judges import BUILTIN, REFERENCE, LiteRT
from tests.support.net import Net


@pytest.mark.parametrize("kind", ["convolution", "depthwise", "transposed", "fully_connected"])
def test_hybrid_layers_give_the_results_of_the_reference_kernels(kind, monkeypatch):
    for seed, path in enumerate(instruction_sets.PATHS * 2, start=20):
        net = Net(seed)
        options = {"asymmetricQuantizeInputs": seed % 2} if kind == "fully_connected" else {}
        output = getattr(layers, kind)(net, "float32", hybrid="int8", **options)
        with monkeypatch.context() as patch:
            instruction_sets.use(path, patch)
            layers.assert_close(net, output, "cpu", "generated", tolerance=1e-4, samples=net.samples(2))


@pytest.mark.parametrize("is_adjoint", [False, True])
def test_so_does_a_product_with_a_constant_matrix(is_adjoint):
    net = Net()
    weights = net.const(layers.codes(net.rng, (20, 20)), "int8", q=(0.01, 0))
    output = net.op(
        "BATCH_MATMUL", net.input(2, 5, 20), weights, adjY=is_adjoint, asymmetricQuantizeInputs=True
    )
    layers.assert_close(net, output, "cpu", "generated", samples=net.samples(2))


def compressed(net, output, **options):
    return quantizer.quantize(net.build(output), effort="fast", **options).to_bytes()


def assert_like_litert(content, inputs, resolver, tolerance):
    ours = quantizer.Runtime(content, strict=True)
    assert {placement.backend for placement in ours.placements} == {"generated"}
    (actual,), (expected,) = ours.run(inputs).values(), LiteRT(content, resolver).raw(inputs)
    np.testing.assert_allclose(actual, expected, atol=tolerance * np.abs(expected).max(), strict=True)


@pytest.mark.parametrize(("depth", "block_size"), [(96, None), (70, None), (96, 32), (128, 64)])
def test_int4_weights_with_and_without_blocks(depth, block_size, monkeypatch):
    net = Net()
    content = compressed(net, net.dense(net.input(-1, depth), 52), scheme="w4", block_size=block_size)
    for path, rows in zip(instruction_sets.PATHS, (3, 7, 1, 2, 13), strict=True):
        values = net.rng.normal(1, 1, (rows, depth)).astype(np.float32)
        values[1:2] = 0
        with monkeypatch.context() as patch:
            instruction_sets.use(path, patch)
            assert_like_litert(content, [values], BUILTIN if block_size else REFERENCE, 1e-5)


@pytest.mark.parametrize(("path", "written_out"), [("avx2", False), ("avx2", True), ("avx512", False)])
def test_the_largest_products_with_int4_weights_do_not_saturate(path, written_out, monkeypatch):
    instruction_sets.use(path, monkeypatch, written_out)
    net = Net()
    weights = net.const(np.repeat([[-8], [7]] * 9, 64, axis=1), "int4", q=(np.ones(18), 0))
    output = net.op("FULLY_CONNECTED", net.input(2, 64), weights, np.zeros(18), asymmetricQuantizeInputs=True)
    assert_like_litert(net.build(output), [np.ones((2, 64), np.float32)], REFERENCE, 1e-6)


@pytest.mark.parametrize(
    ("width", "options"),
    [(50, {"scheme": "w8"}), (50, {"scheme": "w4"}), (96, {"scheme": "w4", "block_size": 32})],
)
def test_the_rows_of_a_quantized_table(width, options):
    net = Net()
    output = net.op("EMBEDDING_LOOKUP", net.input(3, dtype="int32"), net.random(40, width))
    assert_like_litert(compressed(net, output, **options), [np.int32([39, 0, 7])], BUILTIN, 1e-6)
