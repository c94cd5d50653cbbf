"""tflite-micro loads each model in the arena that we state, and not in three quarters of it."""

import subprocess
import sys

import pytest

from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.simulate import simulate
from tests.support.mobile_nets import mobile_net
from tests.support.net import SAME, Net
from tests.support.planning import built

pytest.importorskip("tflite_micro")

# An arena that is too small can crash the process, so each try gets its own.
LOAD = """
import os, sys
from tflite_micro import runtime
for path, size in zip(sys.argv[1::2], sys.argv[2::2]):
    if not (child := os.fork()):
        runtime.Interpreter.from_file(path, arena_size=int(size))
        os._exit(0)
    print(int(os.waitpid(child, 0)[1] == 0))
"""


def layers(net):
    """The multipliers of each channel outweigh the activations."""
    return net.dense(net.dense(net.dense(net.input(1, 8), 300), 200), 4)


def chain(net):
    """The planner's own tables outweigh the activations."""
    x = net.input(1, 4)
    for _ in range(30):
        x = net.op("TANH", net.op("ADD", x, 0.5))
    return x


def attention(net):
    x = net.input(1, 24, 40)
    return net.op("BATCH_MATMUL", net.softmax(net.op("BATCH_MATMUL", x, x, adjY=True)), x)


def decoder(net):
    options = {"padding": SAME, "strideW": 2, "strideH": 2}
    image = net.op("TRANSPOSE_CONV", [1, 12, 12, 8], net.random(8, 3, 3, 4), net.input(1, 6, 6, 4), **options)
    return net.op("MEAN", image, [3], keepDims=False)


def files():
    for make in (layers, chain, attention, decoder):
        net = Net()
        yield (content := net.build(make(net)))
        yield from (built(content, net.samples(2), target="micro", scheme=s)[0] for s in ("int8", "int16x8"))
    content, samples = mobile_net(1)
    yield built(content, samples[:1], target="micro")[0]


def test_the_arena_is_enough_and_not_far_more(tmp_path):
    arguments = []
    for number, content in enumerate(files()):
        (path := tmp_path / f"{number}.tflite").write_bytes(content)
        peak = simulate(ModelFile(content), "micro").peak_bytes
        arguments += [str(path), str(peak), str(path), str(peak * 3 // 4)]
    run = subprocess.run([sys.executable, "-c", LOAD, *arguments], capture_output=True, text=True, check=True)
    assert run.stdout.split() == ["1", "0"] * 13


def test_the_operators_to_register_are_those_of_the_file():
    net = Net()
    simulation = simulate(ModelFile(net.build(attention(net))), "micro")
    assert simulation.operators_to_register == ["BATCH_MATMUL", "SOFTMAX"]
    assert simulation.resolver_calls == ["AddBatchMatMul()", "AddSoftmax()"]
    assert "MicroMutableOpResolver<2>" in str(simulation)
