"""The means leave keys and values, and the float results stay."""

import pytest

from quantizer._algorithms.attention_centring import centre_attention
from quantizer._algorithms.candidate import build
from tests.support.encoders import attention
from tests.support.judges import worst_sqnr
from tests.support.net import Net
from tests.support.tuning import candidate_of, in_float


@pytest.mark.parametrize("is_fused", [False, True])
def test_the_float_model_is_the_same_and_the_quantized_one_better(is_fused):
    net = Net()
    model = net.build(attention(net, net.input(1, 12, 16), offset=8, is_fused=is_fused))
    before, context = candidate_of(model, samples := net.samples(40))
    after = centre_attention(before, context).candidate
    assert worst_sqnr(model, in_float(after), samples) > 80
    old, new = (worst_sqnr(model, bytes(build(each).content), samples) for each in (before, after))
    assert new > old + 10


@pytest.mark.parametrize("other_use", ["keys", "scores"])
def test_keys_that_count_elsewhere_stay(other_use):
    net = Net()
    x = net.input(1, 12, 16)
    keys = net.dense(x, 16, scale=5)
    scores = net.op("BATCH_MATMUL", x, keys, adjY=True)
    model = net.build(net.softmax(scores), net.op("TANH", keys if other_use == "keys" else scores))
    assert centre_attention(*candidate_of(model, net.samples())).candidate is None
