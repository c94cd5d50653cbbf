"""Normalizations in int16, where some rows are far louder than others."""

import pytest

from tests.support.encoders import torch_norm
from tests.support.judges import BUILTIN, REFERENCE, Parsed, worst_sqnr
from tests.support.net import Net
from tests.support.planning import quantize_fast


@pytest.mark.parametrize("target", ["litert", "ethos-u55"])
@pytest.mark.parametrize("outlier, quietest, roots", [(0, 1, 1), (400, 1, 2), (400, 0, 4)])
def test_quiet_rows_keep_their_gain_beside_an_outlier(outlier, quietest, roots, target):
    net = Net()
    model, samples = net.build(torch_norm(net, net.input(1, 8, 128))), net.samples()
    for (x,) in samples:
        x[0, 0, 5] += outlier
        x[0, 7] *= quietest
    content = quantize_fast(model, samples, scheme="int16x8", fallback="int16", target=target).to_bytes()
    assert Parsed(content).names.count("RSQRT") == roots
    assert worst_sqnr(model, content, samples, (BUILTIN, REFERENCE)) > 35
