"""For each method, a model that is clearly worse in LiteRT when that one method is left out."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import quantizer
from quantizer._algorithms.catalog import ALGORITHMS
from quantizer._pipeline import tuning
from quantizer._targets import load_target
from quantizer._tuning.prices import FREE
from tests.support.encoders import attention
from tests.support.judges import worst_sqnr
from tests.support.recurrent import lstm
from tests.support.tuning import correlated, loud_neurons, single, transformer, uneven_block

FOR_FREE = replace(load_target("litert"), prices=FREE)  # These models are too small to pay for anything.


def wide_pool(net, x):
    return net.pool("AVERAGE_POOL_2D", net.conv(x, 8, size=1), 12, 12)


def far_from_zero(net, x, has_bias=True):
    """With two features, the weights alone cannot cancel the error that the offset brings."""
    weights = net.rng.normal(size=(64, 2))
    return net.op("FULLY_CONNECTED", net.op("ADD", x, 10.0), weights, np.zeros(64) if has_bias else None)


def residual_stream(net, x):
    """Each ADD rounds the whole stream again, and its large channel makes those steps coarse."""
    is_outlier = np.arange(16) == 3
    x = net.op("ADD", x, 60.0 * is_outlier)
    for _ in range(3):
        x = net.op("ADD", x, net.op("MUL", net.op("TANH", net.layer_norm(x)), 0.1))
    return net.op("SLICE", net.layer_norm(x), [0, 4], [6, 12])


def redundant(net, x):
    """The wide layer repeats its few inputs, so the next one can undo the errors of its weights."""
    return net.dense(net.dense(net.dense(x, 4), 8), 64)


def step_on_few_features(net, x):
    """One large weight makes the others coarse. The input has rank 3, so their errors can cancel."""
    result = lstm(net, net.dense(x, 48, scale=0.5), 8)
    for index in net.graph.operators[-1].inputs[1:5]:
        weights = net.rng.normal(0, 0.1, (8, 48)).astype(np.float32)
        weights[0, 0] = 5
        net.graph.tensors[index].buffer = net.buffer(weights.tobytes())
    return result


CASES = {
    "range headroom": (uneven_block, 12, "int16x8"),
    "bias correction": (lambda: single(far_from_zero, 8, 2), 60, "w4"),
    "new biases": (lambda: single(partial(far_from_zero, has_bias=False), 8, 2), 60, "w4"),
    "pool scales": (lambda: single(wide_pool, 1, 12, 12, 4), 100, "int8"),
    "residual streams": (lambda: single(residual_stream, 6, 16), 60, "int8"),
    "cross-layer equalization": (uneven_block, 60, "int8"),
    "gated activations": (lambda: uneven_block(lambda net, x: net.op("HARD_SWISH", x)), 60, "int8"),
    "outlier neurons": (lambda: single(loud_neurons, 1, 8, 16), 30, "int8"),
    "centred attention": (lambda: single(partial(attention, offset=8), 1, 12, 16), 30, "int8"),
    "SmoothQuant": (transformer, 60, "int8"),
    "MSE clipping": (
        lambda: single(lambda net, x: net.op("TANH", net.dense(x, 64, scale=12)), 4, 2),
        60,
        "int8",
    ),
    "least-squares reconstruction": (lambda: single(redundant, 64, 4), 60, "w4"),
    "GPTQ for fused LSTMs": (lambda: single(step_on_few_features, 1, 3), 60, "int8"),
    "GPTQ": (lambda: single(correlated, 64, 4), 60, "w4"),
}


@pytest.mark.parametrize("name", CASES)
def test_leaving_a_method_out_costs_accuracy(name, monkeypatch):
    build, count, scheme = CASES[name]
    net, model = build()

    def reached():
        content = quantizer.quantize(model, net.samples(count), scheme=scheme, target=FOR_FREE).to_bytes()
        return worst_sqnr(model, content, net.samples(100, seed=7))

    with_all = reached()
    monkeypatch.setattr(tuning, "ALGORITHMS", [each for each in ALGORITHMS if each.name != name])
    assert with_all > reached() + 3
