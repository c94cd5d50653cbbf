"""Seeded graphs as converters write them for a model from ONNX or PyTorch: NCHW, but for each convolution."""

from tests.support.net import VALID, Net

TO_NHWC, TO_NCHW = [0, 2, 3, 1], [0, 3, 1, 2]


def conv(net, x, channels, size=1, stride=1):
    if size > 1:
        x = net.op("PAD", x, [[0, 0], [0, 0], [size // 2] * 2, [size // 2] * 2])
    x = net.conv(
        net.op("TRANSPOSE", x, TO_NHWC), channels, size, padding=VALID, strideW=stride, strideH=stride
    )
    return net.op("TRANSPOSE", x, TO_NCHW)


def silu(net, x):
    return net.op("MUL", x, net.op("LOGISTIC", x))


def _squeeze_and_excite(net, x):
    mean = net.op("RESHAPE", net.op("MEAN", x, [2, 3], keepDims=False), [1, x.shape[1], 1, 1])
    return net.op("MUL", x, net.op("LOGISTIC", conv(net, mean, x.shape[1])))


def _half_weights(net, x):
    return net.op(
        "MUL",
        net.op("DEQUANTIZE", net.const(net.rng.normal(size=x.shape[1:]), "float16"), dtype="float32"),
        x,
    )


def _cross_stage(net, x):
    one, two = net.op("SPLIT", 1, conv(net, x, 4), count=2, numSplits=2)
    return net.concat(one, two, net.op("ADD", two, conv(net, two, 2, 3)), axis=1)


def _through_rows(net, x):
    rows = net.op("RESHAPE", x, [1, x.shape[1], -1])
    return net.op("RESHAPE", net.op("SUB", rows, net.random(x.shape[1], 1)), list(x.shape))


def _through_columns(net, x):
    column = net.op("STRIDED_SLICE", x, [0] * 4, [0, 0, 0, 1], [1] * 4, endMask=7, shrinkAxisMask=8)
    return net.op("ADD", x, net.op("EXPAND_DIMS", net.op("TANH", column), -1))


# Each of these can compute in any layout.
BLOCKS = [
    silu,
    _squeeze_and_excite,
    _half_weights,
    _cross_stage,
    _through_rows,
    _through_columns,
    lambda net, x: conv(net, x, 4, 3),
    lambda net, x: net.op("ADD", x, conv(net, x, x.shape[1], 3)),
    lambda net, x: net.op("PRELU", x, net.random(x.shape[1], 1, 1)),
    lambda net, x: net.op("ADD", net.op("MUL", x, net.random(1, x.shape[1], 1, 1)), 0.5),
    lambda net, x: net.op("MIRROR_PAD", x, [[0, 0], [0, 0], [1, 0], [0, 1]], mode=1),
    lambda net, x: net.op("SLICE", net.op("TILE", x, [1, 2, 1, 1]), [0, 1, 0, 0], [-1, x.shape[1], -1, -1]),
    lambda net, x: net.op("SUB", x, net.op("REDUCE_MAX", x, [-3], keepDims=True)),
    lambda net, x: net.op("GATHER", x, net.rng.permutation(x.shape[1]), axis=1),
    lambda net, x: net.op("REVERSE_V2", x, [1]),
    lambda net, x: net.op("SELECT_V2", net.op("GREATER", x, 0.0, dtype="bool"), x, net.op("SIN", x)),
    lambda net, x: net.op(
        "PACK",
        *net.op("UNPACK", x, count=x.shape[1], num=x.shape[1], axis=1)[::-1],
        axis=1,
        valuesCount=x.shape[1],
    ),
    lambda net, x: net.concat(*net.op("SPLIT_V", x, [1, -1], 2, count=2, numSplits=2)[::-1], axis=-2),
    lambda net, x: net.op("STRIDED_SLICE", x, [0, 0, -1, 0], [1, 9, 0, 9], [1, 1, -1, 1], endMask=14),
]
# These tie a part of the graph to its layout.
OBSTACLES = [
    lambda net, x: net.softmax(x),
    lambda net, x: net.op("ADD", x, net.input(*x.shape)),
    lambda net, x: net.op("TRANSPOSE", x, [0, 1, 3, 2]),
    lambda net, x: net.op("RESHAPE", net.op("ABS", net.op("RESHAPE", x, [1, -1, x.shape[3]])), list(x.shape)),
    lambda net, x: net.op("MUL", x, net.input(x.shape[3])),
    lambda net, x: net.op("ADD", x, net.op("TRANSPOSE", x, [0, 1, 3, 2])) if x.shape[2] == x.shape[3] else x,
]


def channels_first_graph(seed, *, with_obstacles):
    """Gives the network and its outputs. With obstacles, some tensors on the way are outputs too."""
    net = Net(seed)
    blocks = BLOCKS + OBSTACLES * 2 * with_obstacles
    x, outputs = conv(net, net.input(1, 3, 4, int(net.rng.integers(3, 6))), 4, 3), []
    for at in net.rng.integers(len(blocks), size=7):
        x = blocks[at](net, x)
        if with_obstacles and net.rng.random() < 0.15:
            outputs.append(x)
    last = x if with_obstacles and seed % 2 else conv(net, x, 2)
    return net, list(dict.fromkeys([*outputs, last]))
