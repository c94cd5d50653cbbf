"""Tiny transformer decoders with the outliers of real ones, written as exporters write them."""

import numpy as np
from flatbuffers import flexbuffers

from tests.support.judges import XNNPACK, outputs_of
from tests.support.language import log_softmax
from tests.support.net import Net

WIDTH, LENGTH, HEAD = 128, 16, 64


def _norm(net, x, kind, gain):
    if kind == "layer":
        return net.op("ADD", net.op("MUL", net.layer_norm(x), gain), net.random(WIDTH, scale=0.1))
    if kind == "composite":
        body = net.body()
        index = body.returns(_norm(body, body.input(*x.shape), "rms", body.input(WIDTH)))
        attributes = np.frombuffer(flexbuffers.Dumps({"epsilon": 1e-5}), np.uint8)
        options = {
            "name": "odml.rms_norm",
            "decompositionSubgraphIndex": index,
            "compositeAttributes": attributes,
        }
        return net.call("STABLEHLO_COMPOSITE", [x, gain], [x], **options)[0]
    energy = net.op("MEAN", net.op("MUL", x, x), [2], keepDims=True)
    return net.op("MUL", net.op("MUL", x, net.op("RSQRT", net.op("ADD", energy, 1e-5))), gain)


def _attention(net, x):
    def heads(order):
        return net.op("TRANSPOSE", net.op("RESHAPE", net.dense(x, WIDTH), [1, LENGTH, -1, HEAD]), order)

    scores = net.op("MUL", net.op("BATCH_MATMUL", heads([0, 2, 1, 3]), heads([0, 2, 3, 1])), HEAD**-0.5)
    odds = net.softmax(net.op("ADD", scores, np.triu(np.full((LENGTH, LENGTH), -1e9), 1)))
    mixed = net.op("TRANSPOSE", net.op("BATCH_MATMUL", odds, heads([0, 2, 1, 3])), [0, 2, 1, 3])
    return net.dense(net.op("RESHAPE", mixed, [1, LENGTH, WIDTH]), WIDTH, name="attended")


def decoder(norm="rms", *, words=512, is_tied=False, loudness=1.0, loud_layer=1.0):
    """The last norm has a channel that is `loudness` times the others, and that the head hardly reads."""
    net = Net()
    directions = net.rng.normal(size=(12, WIDTH))
    rows = net.rng.normal(size=(words, 12)) @ directions / 4 + 0.1 * net.rng.normal(size=(words, WIDTH))
    gain = np.full(WIDTH, 0.1)
    gain[5], rows[:, 5] = gain[5] * loudness, rows[:, 5] / loudness
    table = net.const(rows, name="table")
    tokens = net.op("RESHAPE", net.input(1, LENGTH, dtype="int32", name="input_ids"), [LENGTH])
    x = net.op("RESHAPE", net.op("EMBEDDING_LOOKUP", tokens, table), [1, LENGTH, WIDTH])
    x = net.op("ADD", x, net.random(1, LENGTH, WIDTH, scale=0.1))
    x = net.op("ADD", x, _attention(net, _norm(net, x, norm, net.rng.uniform(0.5, 1.5, WIDTH))))
    normed = _norm(net, x, norm, net.rng.uniform(0.5, 1.5, WIDTH))
    gated = net.op("MUL", net.op("LOGISTIC", net.dense(normed, 192)), net.dense(normed, 192, name="up"))
    x = net.op("ADD", x, net.dense(gated, WIDTH, loud_layer, name="down"), name="stream")
    head = table if is_tied else net.rng.permutation(rows)
    return net.build(
        net.op("FULLY_CONNECTED", _norm(net, x, norm, gain), head, None, keepNumDims=True, name="logits")
    )


def _keras_dense(net, x, weights):
    sizes = net.op("SHAPE", x, dtype="int32", outType=2)
    outer, width = net.op("GATHER", sizes, [0, 1], shape=(2,)), net.op("GATHER", sizes, [2], shape=(1,))
    count = net.op("REDUCE_PROD", outer, [0], keepDims=True, shape=(1,))
    rows = net.op("RESHAPE", x, net.concat(count, width, axis=0), shape=(-1, -1))
    result = net.op("FULLY_CONNECTED", rows, weights, None, shape=(-1, weights.shape[0]))
    wanted = net.concat(outer, [weights.shape[0]], axis=0)
    return net.op("RESHAPE", result, wanted, shape=(-1, -1, weights.shape[0]))


def _keras_norm(net, x):
    wide, thin = {"shape": (-1, -1, WIDTH)}, {"shape": (-1, -1, 1)}
    mean = net.op("MEAN", x, [-1], keepDims=True, **thin)
    variance = net.op("MEAN", net.op("SQUARED_DIFFERENCE", x, mean, **wide), [-1], keepDims=True, **thin)
    root = net.op("RSQRT", net.op("ADD", variance, 1e-3, **thin), **thin)
    factors = net.op("MUL", root, net.rng.uniform(0.5, 1.5, WIDTH), **wide)
    scaled = net.op("MUL", net.op("SUB", x, mean, **wide), factors, **wide)
    return net.op("ADD", scaled, net.random(WIDTH, scale=0.1), **wide)


def keras_decoder(words=2048):
    """Its batch and length are open, and it has no attention."""
    net, wide = Net(), {"shape": (-1, -1, WIDTH)}
    table = net.random(words, WIDTH, scale=0.2)
    x = net.op("GATHER", table, net.input(-1, -1, dtype="int32", name="tokens"), **wide)
    hidden = _keras_dense(net, _keras_norm(net, x), net.random(256, WIDTH, scale=0.1))
    hidden = net.op("RELU", hidden, shape=(-1, -1, 256))
    x = net.op("ADD", x, _keras_dense(net, hidden, net.random(WIDTH, 256, scale=0.05)), name="stream", **wide)
    return net.build(_keras_dense(net, _keras_norm(net, x), table))


def windows(count, words=512, seed=0):
    return np.random.default_rng(seed).integers(1, words - 1, (count, LENGTH), np.int32)


def divergence(original, changed, words=512):
    """On other tokens, in LiteRT."""
    samples = [[row[None]] for row in windows(16, words, seed=9)]
    p, q = (
        log_softmax(outputs_of(each, samples, XNNPACK)[0].reshape(-1, words)) for each in (original, changed)
    )
    return (np.exp(p) * (p - q)).sum(-1).mean()
