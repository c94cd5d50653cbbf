"""Forms on which CMSIS-NN fails. What we write for them gives the reference kernels' bytes under QEMU."""

import runpy
import shutil

import numpy as np
import pytest

from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.simulate import simulate
from tests.support.judges import SHARED, LiteRT, Parsed, needs_shared
from tests.support.layers import Micro
from tests.support.net import SAME, Net
from tests.support.planning import built


def dense(net):
    return net.dense(net.input(1, 12), 5)


def grouped(net):
    operands = net.input(1, 5, 4, 4), net.random(8, 3, 3, 2), net.random(8)
    return net.op("CONV_2D", *operands, padding=SAME, strideW=1, strideH=1)


def joined(net):
    return net.concat(*[net.input(1, 3)] * 12)


@needs_shared
@pytest.mark.skipif(not shutil.which("qemu-system-arm"), reason="QEMU is not installed")
@pytest.mark.parametrize("scheme", ["int8", "int16x8"])
@pytest.mark.parametrize("make", [dense, grouped, joined])
def test_the_output_is_that_of_the_reference_kernels_and_the_arena_suffices(make, scheme, tmp_path):
    net = Net()
    content, _ = built(net.build(make(net)), net.samples(4), target="micro", scheme=scheme)
    (path := tmp_path / "model.tflite").write_bytes(content)
    source = LiteRT(content).interpreter.get_input_details()[0]
    count = np.prod(source["shape"]) * np.dtype(source["dtype"]).itemsize
    noise = (np.arange(count, dtype=np.uint32) * np.uint32(2654435761) >> 24).astype(np.uint8)  # The board's.
    (expected,) = Micro(content).raw([noise.view(source["dtype"]).reshape(source["shape"])])

    run = runpy.run_path(str(SHARED / "tools" / "cortex_m" / "measure.py"))["peer"]("cortex-m55", path)
    simulation = simulate(ModelFile(content), "micro")
    assert run["output"] == list(expected.tobytes())
    assert run["arena"] <= (simulation.helium_peak_bytes or simulation.peak_bytes)


@pytest.mark.parametrize(("target", "scales"), [("micro", 1), ("ethos-u55", 5)])
def test_an_int16_dense_layer_is_per_tensor_on_the_cpu_only(target, scales):
    net = Net()
    content, _ = built(net.build(dense(net)), net.samples(4), target=target, scheme="int16x8")
    assert len(Parsed(content).one("FULLY_CONNECTED").inputs[1].scales) == scales
