"""Vela judges placement and cycles. benchmarks/targets.py does so on more models, and one at a time."""

import math

import numpy as np
import pytest

from quantizer._formats import read_model
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.simulate import simulate
from quantizer._targets import load_target, violation_of
from tests.support.ethos_cases import CASES, fails_in_vela
from tests.support.judges import SHARED, needs_shared
from tests.support.mobile_nets import mobile_net
from tests.support.net import SAME, VALID, Net
from tests.support.planning import best_result
from tests.support.recurrent import bidirectional
from tests.support.single import Single, outputs_of
from tests.support.vela import compile_with_vela

BATCHES = 4


def is_quick(name):
    """The others are left to the benchmark."""
    dtype, make = CASES[name]
    make(single := Single(dtype))
    is_small = max(math.prod(tensor.shape) for tensor in single.net.graph.tensors) <= 20_000
    return is_small and not fails_in_vela(name)


@pytest.mark.parametrize(
    ("target", "start"), [*(("ethos-u55", at) for at in range(BATCHES)), ("ethos-u85", 1)]
)
def test_the_same_operators_fall_back_on_each_side_of_a_limit(target, start):
    names = [name for name in list(CASES)[start::BATCHES] if is_quick(name)]
    if target == "ethos-u85":  # There Vela stops with an error on several operators in int32.
        names = [name for name in names if CASES[name][0] != "int32"]
    net = Net()
    results = {name: outputs_of(CASES[name][1](Single(CASES[name][0], net))) for name in names}
    content = net.build(*(output for outputs in results.values() for output in outputs))
    ours = {each.output for each in simulate(ModelFile(content), target).fallbacks}
    # Its usual search for a memory layout takes minutes with so many branches.
    flags = ["--tensor-allocator", "LinearAlloc", "--arena-cache-size", str(2**30)]
    differing = ours ^ compile_with_vela(content, target, flags).on_cpu
    assert [name for name, outputs in results.items() if outputs[0].name in differing] == []
    assert 0 < len(ours) < len(results)


def assert_close_to_vela(content):
    ours, judged = simulate(ModelFile(content), "ethos-u55"), compile_with_vela(content)
    assert {each.output for each in ours.fallbacks} == judged.on_cpu
    assert ours.cycles == pytest.approx(judged.cycles, rel=0.3)


@pytest.mark.parametrize(("depth", "steepest"), [(16, 0.5), (32, 1.5)])
def test_the_cycles_of_a_prelu_follow_its_depth_and_its_slopes(depth, steepest):
    single = Single()
    slopes = single.net.const(np.linspace(-20, 100, depth).reshape(1, 1, -1), "int8", q=(steepest / 100, 0))
    source = single.x(1, 32, 32, depth)
    assert_close_to_vela(single.build(single.op("PRELU", source, slopes, shape=source.shape, q=(0.04, -9))))


def test_the_cycles_of_a_generated_network():
    assert_close_to_vela(best_result(*mobile_net(0), target="ethos-u55", effort="fast").to_bytes())


@needs_shared
@pytest.mark.parametrize("name", ["ad_autoencoder.official", "vww_mobilenet_v1.tfconv"])
def test_the_cycles_of_real_models(name):
    assert_close_to_vela((SHARED / "corpus" / "int8" / f"{name}.tflite").read_bytes())


def stem(net, depth=16):
    return net.conv(net.input(1, 24, 24, 8), depth, 1)


def multiplied(net):
    options = {"padding": SAME, "strideH": 1, "strideW": 1, "depthMultiplier": 2}
    return net.op("DEPTHWISE_CONV_2D", stem(net), net.random(1, 3, 3, 32), net.random(32), **options)


LOWERED = {
    "joined in place": lambda net: net.conv(net.concat(stem(net), stem(net)), 8, 1),
    "joined with itself": lambda net: net.concat(*[stem(net)] * 3),
    "read in parts": lambda net: net.op("MUL", *net.op("SPLIT", 3, stem(net, 32), count=2, numSplits=2)),
    "large stride": lambda net: net.conv(stem(net), 16, 4, strideH=4, strideW=4, padding=VALID),
    "large dilation": lambda net: net.conv(stem(net), 16, dilationHFactor=3, dilationWFactor=4),
    "depth multiplier": multiplied,
    "padded channels": lambda net: net.op("PAD", stem(net), [[0, 0], [0, 0], [0, 0], [0, 16]]),
    "largest channel": lambda net: net.op("REDUCE_MAX", stem(net), [3], keepDims=True),
    "short rows": lambda net: net.softmax(stem(net, 2)),
}


@pytest.mark.parametrize("name", LOWERED)
def test_the_cycles_of_operators_that_the_compiler_reshapes(name):
    net = Net()
    model = net.build(LOWERED[name](net))
    assert_close_to_vela(best_result(model, net.samples(2), target="ethos-u55", effort="fast").to_bytes())


def test_a_zero_point_beyond_every_type_is_a_broken_rule():
    single = Single()
    weights = single.net.const(np.ones((8, 16)), "int8", q=(0.01, 2**40))
    content = single.build(single.op("FULLY_CONNECTED", single.x(1, 16), weights, None, shape=(1, 8)))
    assert violation_of(load_target("ethos-u55"), *read_model(content).nodes()).rule == "operands"


def test_a_bidirectional_lstm_runs_whole_on_the_npu_in_about_velas_time():
    net, target = Net(), "ethos-u55"
    (both,) = bidirectional(net, "LSTM", net.input(1, 6, 20), units=40, mergeOutputs=True)
    content = best_result(net.build(both), net.samples(8), target=target, effort="fast").to_bytes()
    ours, judged = simulate(ModelFile(content), target), compile_with_vela(content, target)
    assert not judged.on_cpu and not ours.fallbacks
    assert ours.cycles == pytest.approx(judged.cycles, rel=0.3)
