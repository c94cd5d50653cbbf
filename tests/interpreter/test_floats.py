import numpy as np
import pytest

from quantizer._interpreter import floats
from tests.support.judges import XNNPACK, LiteRT
from tests.support.net import Net
from tests.support.tuning import candidate_of


@pytest.mark.parametrize("worth_sharing", [0, 10**9], ids=["two threads", "one"])
def test_each_sample_is_looked_at_once_and_in_order(worth_sharing, monkeypatch):
    monkeypatch.setattr(floats, "_WORTH_SHARING", worth_sharing)
    net, inner = Net(), Net()
    model = net.build(net.op("TANH", net.conv(net.input(1, 6, 6, 4), 8)))
    judge = LiteRT(inner.build(inner.conv(inner.input(1, 6, 6, 4), 8)), XNNPACK)
    candidate, context = candidate_of(model, net.samples(12))
    samples, watched = context.samples[:5], [candidate.model.graphs[0].nodes[0].output]
    found = floats.look_at(candidate.model, samples, watched, lambda _, values, at: (at, values.copy()))
    numbers, arrays = zip(*(each for _, each in found), strict=True)
    assert numbers == (0, 1, 2, 3, 4)
    np.testing.assert_allclose(arrays, [judge.raw(sample.arrays)[0] for sample in samples], atol=1e-5)
