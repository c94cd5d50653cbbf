"""Tiny encoders, spelled as litert-torch writes them."""

import numpy as np

from tests.support.net import Net

LENGTH, WIDTH, HEADS, WORDS = 12, 16, 2, 40


def torch_norm(net, x, epsilon=1e-12):
    """The statistics are flat, and the mean is taken off last."""
    column = [1, x.shape[1], 1]
    mean = net.op("MEAN", x, [0, 2], keepDims=False)
    squares = net.op("SQUARED_DIFFERENCE", x, net.op("RESHAPE", mean, column))
    factor = net.op("RSQRT", net.op("ADD", net.op("MEAN", squares, [0, 2], keepDims=False), epsilon))
    shift = net.op("SUB", 0.0, net.op("MUL", factor, mean))
    return net.op(
        "ADD", net.op("MUL", x, net.op("RESHAPE", factor, column)), net.op("RESHAPE", shift, column)
    )


def attention(net, x, mask=None, offset=0.0, is_fused=False):
    """All keys and values share an `offset`."""
    _, length, width = x.shape
    weights = net.rng.normal(0, width**-0.5, (3, width, width)) * [[[0.5]], [[1]], [[1]]]
    biases = net.rng.normal(0, offset, (3, width)) * [[0], [1], [1]]
    if is_fused:
        joined = net.op("FULLY_CONNECTED", x, weights.reshape(-1, width), biases.ravel(), keepNumDims=True)
        parts = [net.op("SLICE", joined, [0, 0, at * width], [1, length, width]) for at in range(3)]
    else:
        parts = [
            net.op("FULLY_CONNECTED", x, *pair, keepNumDims=True)
            for pair in zip(weights, biases, strict=True)
        ]
    orders = [0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3]
    queries, keys, values = (
        net.op("TRANSPOSE", net.op("RESHAPE", part, [1, length, HEADS, width // HEADS]), order)
        for part, order in zip(parts, orders, strict=True)
    )
    scores = net.op("BATCH_MATMUL", queries, keys)
    mixed = net.op("BATCH_MATMUL", net.softmax(net.op("ADD", scores, mask) if mask else scores), values)
    mixed = net.op("RESHAPE", net.op("TRANSPOSE", mixed, [0, 2, 1, 3]), [1, length, width])
    last = net.rng.normal(0, width**-0.5, (width, width))
    return net.op("FULLY_CONNECTED", mixed, last, -last @ biases[2], keepNumDims=True)


def mean_of_tokens(net, x, mask, counts_integers=False, floor=1e-9):
    column = net.op("RESHAPE", mask, [1, x.shape[1], 1])
    if counts_integers:
        kept = net.op("SELECT_V2", net.op("CAST", column, dtype="bool"), x, 0.0)
        count = net.op("CAST", net.op("SUM", mask, [1], keepDims=True), dtype="float32")
    else:
        weights = column if mask.dtype == "float32" else net.op("CAST", column, dtype="float32")
        kept = net.op("MUL", x, weights)
        count = net.op("MAXIMUM", net.op("SUM", weights, [1], keepDims=False), [[floor]])
    return net.op("DIV", net.op("SUM", kept, [1], keepDims=False), count)


def unit_length(net, x):
    size = net.op("ABS", x)
    length = net.op("SQRT", net.op("SUM", net.op("MUL", size, size), [1], keepDims=True))
    return net.op("DIV", x, net.op("MAXIMUM", length, [[1e-12]]))


def sentence_encoder(width=WIDTH, hidden=32):
    net = Net()
    ids, mask = (net.input(1, LENGTH, dtype="int32") for _ in range(2))
    rows = net.op("EMBEDDING_LOOKUP", net.op("RESHAPE", ids, [LENGTH]), net.random(WORDS, width))
    x = torch_norm(net, net.op("RESHAPE", rows, [1, LENGTH, width]))
    places = np.argwhere(np.ones((1, LENGTH))).reshape(1, 1, 1, LENGTH, 2)
    is_kept = net.op("GATHER_ND", net.op("CAST", mask, dtype="bool"), places)
    is_kept = net.op("LOGICAL_AND", np.ones((1, 1, LENGTH, 1), bool), is_kept)
    x = torch_norm(net, net.op("ADD", attention(net, x, net.op("SELECT_V2", is_kept, 0.0, -np.inf)), x))
    x = torch_norm(net, net.op("ADD", net.dense(net.op("GELU", net.dense(x, hidden)), width), x))
    return net.build(unit_length(net, mean_of_tokens(net, x, mask)))


def sentences(count, seed=0):
    rng = np.random.default_rng(seed)
    masks = np.arange(LENGTH) < rng.integers(3, LENGTH + 1, (count, 1, 1))
    return [[np.int32(rng.integers(WORDS, size=(1, LENGTH))), np.int32(mask)] for mask in masks]
