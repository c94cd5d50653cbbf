"""Seeded random float graphs over our operators, rich in the patterns that the passes look for."""

import numpy as np

from tests.support.net import SAME, Net
from tests.support.programs import branch, loop


def _pick(net, items):
    return items[net.rng.integers(len(items))]


def _reshape(net, x, pool):
    earlier = [ref.shape for ref in pool if np.prod(ref.shape) == np.prod(x.shape)]
    return net.op("RESHAPE", x, _pick(net, [*earlier, (-1, x.shape[-1]), (1, 1, -1, x.shape[-1]), (-1,)]))


def _squeeze(net, x, pool):
    if len(x.shape) > 1 and 1 in x.shape:
        return net.op("SQUEEZE", x, squeezeDims=[x.shape.index(1)])
    return net.op("EXPAND_DIMS", x, net.rng.integers(len(x.shape))) if len(x.shape) < 4 else None


def _partner(net, x, pool):
    return _pick(net, [ref for ref in pool if ref.shape == x.shape])


def _binary(net, x, pool):
    constants = [
        net.const(net.rng.uniform(0.5, 1.5, shape))
        for shape in ((), x.shape[-1:], (1, 1, x.shape[-1]), x.shape)
    ]
    other = _pick(net, [_partner(net, x, pool)] * 3 + constants)
    code = _pick(net, ["ADD", "ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM"])
    return net.op(code, *_pick(net, [(x, other), (other, x)]))


def _reduce(net, x, pool):
    axis = int(net.rng.integers(len(x.shape)))
    reduced = net.op(_pick(net, ["MEAN", "REDUCE_MAX", "REDUCE_MIN"]), x, [axis], keepDims=len(x.shape) == 1)
    return net.op("EXPAND_DIMS", reduced, axis) if len(x.shape) > 1 and net.rng.random() < 0.6 else reduced


def _spatial(net, x, pool):
    if len(x.shape) != 4:
        return None
    window = {"padding": SAME, "strideW": 1, "strideH": 1}
    depthwise = net.random(1, 3, 3, x.shape[3], scale=0.3), net.random(x.shape[3], scale=0.1)
    return _pick(
        net,
        [
            lambda: net.conv(x, 4, fusedActivationFunction=net.rng.integers(2)),
            lambda: net.op("DEPTHWISE_CONV_2D", x, *depthwise, **window),
            lambda: net.pool(_pick(net, ["MAX_POOL_2D", "AVERAGE_POOL_2D"]), x, padding=SAME),
            lambda: net.op("RESIZE_BILINEAR", x, [3, 4], alignCorners=False),
            lambda: net.op("PAD", x, [[0, 0], [1, 0], [0, 1], [0, 0]]),
        ],
    )()


def _compressed_dense(net, x, pool):
    stored = net.const(net.rng.normal(0, x.shape[-1] ** -0.5, (x.shape[-1], 4)), "float16")
    weights = net.op("TRANSPOSE", net.op("DEQUANTIZE", stored, dtype="float32"), [1, 0])
    return net.op("FULLY_CONNECTED", x, weights, None, keepNumDims=True)


def _split(net, x, pool):
    if x.shape[-1] % 2:
        return None
    first, second = net.op("SPLIT", len(x.shape) - 1, x, count=2, numSplits=2)
    pool.append(second)
    return first


def _control(net, x, pool):
    def step(body, h):
        return _pick(
            body, [lambda: body.op("TANH", h), lambda: body.dense(h, h.shape[-1]), lambda: body.op("SIN", h)]
        )()

    return loop(net, x, step, 2) if net.rng.random() < 0.5 else branch(net, net.inputs[1], x, step, step)


_UNARY = ["RELU", "RELU", "RELU6", "TANH", "LOGISTIC", "ABS", "HARD_SWISH", "SIN", "GELU"]
_STEPS = [
    *[_reshape, _binary, _spatial, lambda net, x, pool: net.op(_pick(net, _UNARY), x)] * 3,
    *[_squeeze, _reduce, _compressed_dense, _split, _control],
    lambda net, x, pool: net.op("TRANSPOSE", x, net.rng.permutation(len(x.shape))),
    lambda net, x, pool: net.dense(x, 4),
    lambda net, x, pool: net.softmax(x),
    lambda net, x, pool: net.layer_norm(x, 0.1),
    lambda net, x, pool: net.concat(x, _partner(net, x, pool), axis=int(net.rng.integers(len(x.shape)))),
    lambda net, x, pool: net.op("SLICE", x, [0] * len(x.shape), [-(-size // 2) for size in x.shape]),
]


def random_graph(seed):
    net = Net(seed)
    pool = [net.input(1, 4, 3, 4)]
    net.input(1, dtype="bool")
    for _ in range(net.rng.integers(4, 16)):
        x = pool[-1] if net.rng.random() < 0.8 else _pick(net, pool)
        if (result := _pick(net, _STEPS)(net, x, pool)) is not None:
            pool.append(result)
    outputs = dict.fromkeys([pool[-1], _pick(net, pool)][: net.rng.integers(1, 3)])
    return net.build(*outputs, signature="main"), net.samples(12)
