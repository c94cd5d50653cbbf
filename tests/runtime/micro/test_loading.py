import numpy as np
import pytest

import quantizer
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.simulate import simulate
from tests.support.judges import LiteRT
from tests.support.layers import Micro
from tests.support.net import Net


def test_the_device_refuses_a_file_whose_stored_shapes_mislead_tflite_micro():
    net = Net()
    blocks = net.op("SPACE_TO_BATCH_ND", net.input(-1, 8, 3), [2], [[0, 0]], shape=(-1, 4, 3))
    curve = net.op("TANH", blocks, shape=(-1, 4, 3))
    content = net.build(net.op("BATCH_TO_SPACE_ND", curve, [2], [[0, 0]], shape=(-1, 8, 3)))
    (sample,) = net.samples(1)
    assert not np.allclose(Micro(content).raw(sample)[0], LiteRT(content).raw(sample)[0], atol=0.1)

    with pytest.raises(quantizer.ModelError, match=r"shape \[1, 4, 3\], which is really \[2, 4, 3\]"):
        quantizer.Runtime(content, "micro")
    assert [each.rule for each in simulate(ModelFile(content), "micro").fallbacks] == ["shapes"] * 2


def test_the_device_refuses_an_operator_that_tflite_micro_lacks():
    net = Net()
    content = net.build(net.op("GELU", net.input(4)))
    with pytest.raises(RuntimeError):
        Micro(content)
    with pytest.raises(quantizer.ModelError, match="micro has no GELU"):
        quantizer.Runtime(content, "micro")
