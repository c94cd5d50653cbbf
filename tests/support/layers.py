"""Single int8 operators with seeded random shapes and parameters, for tests of exactness."""

import numpy as np

import quantizer
from tests.support.judges import REFERENCE, LiteRT
from tests.support.net import SAME, VALID

# Below, at and above the widths of a vector and of a tile.
SIZES = (1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 24, 33)


def params(rng, scale=None):
    """Powers of two are mixed in, since they make ties."""
    if scale is None:
        scale = 10 ** rng.uniform(-3, 0)
    if rng.random() < 0.25:
        scale = 2.0 ** np.round(np.log2(scale))
    return scale, int(rng.choice([-128, 127, 0, *rng.integers(-128, 128, 4)]))


def codes(rng, shape, dtype="int8"):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def source(net, *shape, scale=None):
    q = params(net.rng, scale)
    return net.input(*map(int, shape), dtype="int8", q=q), q[0]


def _weighted(net, code, x, input_scale, shape, axis, before=(), **options):
    rng, channels = net.rng, shape[axis]
    scales = 10 ** rng.uniform(-3, -2, channels if rng.random() < 0.8 else 1)
    scales = 2.0 ** np.round(np.log2(scales)) if rng.random() < 0.25 else scales
    is_narrow = rng.random() < 0.2  # Small sums, with factors near and above 1.
    weights = net.const(
        rng.integers(-1, 2, shape) if is_narrow else rng.integers(-127, 128, shape),
        "int8",
        q=(scales, 0, axis),
    )
    bias = net.const(rng.integers(-50, 50, channels) * (1 if is_narrow else 100), q=(input_scale * scales,))
    spread = 1 if is_narrow else 100 * np.sqrt(np.prod(shape) / channels)
    q = params(rng, input_scale * scales.mean() * spread)
    operands = (*before, weights, x, bias) if before else (x, weights, bias)
    return net.op(code, *operands, dtype="int8", q=q, fusedActivationFunction=rng.integers(4), **options)


def _window(rng, dilates=True):
    taps, strides = rng.choice([1, 1, 2, 3, 3, 5, 7], 2), rng.integers(1, 4, 2)
    dilations = rng.choice([1, 1, 1, 2, 3], 2) if dilates else np.ones(2, int)
    size = (taps - 1) * dilations + rng.integers(1, 9, 2)
    options = {"padding": rng.choice([SAME, VALID]), "strideH": strides[0], "strideW": strides[1]}
    if options["padding"] == SAME and rng.random() < 0.3:
        size = rng.integers(1, 4, 2)  # Smaller than the window.
    if dilates:
        options |= {"dilationHFactor": dilations[0], "dilationWFactor": dilations[1]}
    return (rng.integers(1, 3), *size), taps, options


def convolution(net):
    rng = net.rng
    size, taps, options = _window(rng)
    groups, depth = rng.choice([1, 1, 1, 2, 3]), rng.choice(SIZES)
    shape = (groups * rng.choice(SIZES), *taps, depth)
    return _weighted(net, "CONV_2D", *source(net, *size, groups * depth), shape, 0, **options)


def depthwise(net):
    size, taps, options = _window(net.rng)
    depth, multiplier = net.rng.choice(SIZES), net.rng.choice([1, 1, 1, 2, 17])
    shape = (1, *taps, depth * multiplier)
    x = source(net, *size, depth)
    return _weighted(net, "DEPTHWISE_CONV_2D", *x, shape, 3, depthMultiplier=multiplier, **options)


def transposed(net):
    (batch, *size), taps, options = _window(net.rng, dilates=False)
    depth, channels = net.rng.choice(SIZES, 2)
    strides = np.array([options["strideH"], options["strideW"]])
    grown = size * strides if options["padding"] == SAME else (np.array(size) - 1) * strides + taps
    x = source(net, batch, *size, depth)
    return _weighted(
        net, "TRANSPOSE_CONV", *x, (channels, *taps, depth), 0, [[batch, *grown, channels]], **options
    )


def fully_connected(net):
    rows, depth, channels = net.rng.choice(SIZES, 3)
    x = source(net, net.rng.integers(1, 3), rows, depth)
    return _weighted(net, "FULLY_CONNECTED", *x, (channels, depth), 0, keepNumDims=net.rng.integers(2))


def broadcasting(code):
    def build(net):
        rng = net.rng
        full = rng.choice(SIZES[:9], rng.integers(1, 5))
        shapes = [
            np.where(rng.random(full.size) < 0.3, 1, full)[rng.integers(full.size) * side :]
            for side in (0, 1)
        ]
        left, scale = source(net, *shapes[0])
        q = params(rng, scale * 10 ** rng.uniform(-1, 1))
        right = (
            net.const(codes(rng, shapes[1]), "int8", q=q)
            if rng.random() < 0.3
            else net.input(*shapes[1], dtype="int8", q=q)
        )
        step = {"MUL": 60 * scale * q[0], "SQUARED_DIFFERENCE": 200 * max(scale, q[0]) ** 2}.get(
            code, scale + q[0]
        )
        options = {"fusedActivationFunction": rng.integers(4)} if code in ("ADD", "SUB", "MUL") else {}
        return net.op(code, left, right, q=params(rng, step), **options)

    return build


def pool(code):
    def build(net):
        size, taps, options = _window(net.rng, dilates=False)
        q = params(net.rng)
        x = net.input(*size, net.rng.choice(SIZES), dtype="int8", q=q)
        window = {
            "filterHeight": taps[0],
            "filterWidth": taps[1],
            "fusedActivationFunction": net.rng.integers(4),
        }
        return net.op(code, x, q=q, **window, **options)

    return build


def softmax(net):
    x, _ = source(net, net.rng.integers(1, 40), net.rng.choice([*SIZES, 100, 500]))
    return net.op("SOFTMAX", x, q=(1 / 256, -128), beta=net.rng.choice([1.0, 0.3, 4.0]))


def conversion(code, source_type, target_type):
    def build(net):
        scale = 10 ** net.rng.uniform(-2, 0)

        def encoding(dtype):
            step, zero_point = params(net.rng, scale * net.rng.uniform(0.3, 3))
            by_type = {
                "int8": (step, zero_point),
                "uint8": (step, zero_point + 128),
                "int16": (step / 200, 0),
            }
            return by_type.get(dtype)

        x = net.input(net.rng.choice(SIZES), 31, dtype=source_type, q=encoding(source_type))
        return net.op(code, x, dtype=target_type, q=encoding(target_type))

    return build


def random_inputs(net):
    def draw(ref):
        if ref.dtype != "float32":
            return codes(net.rng, ref.shape, ref.dtype)
        return (np.round(net.rng.normal(0, 20, ref.shape) * 64) / 64).astype(np.float32)  # With ties.

    return [draw(ref) for ref in net.inputs]


def assert_exact(net, output, device, backend=None):
    content = net.build(output)
    ours, judge = quantizer.Runtime(content, device, strict=True), LiteRT(content, REFERENCE)
    assert backend is None or {placement.backend for placement in ours.placements} == {backend}
    for _ in range(2):
        inputs = random_inputs(net)
        (actual,) = ours.run(inputs).values()
        np.testing.assert_array_equal(actual, judge.raw(inputs)[0], strict=True)


GENERATED = {
    "conv": convolution,
    "depthwise": depthwise,
    "fully_connected": fully_connected,
    "add": broadcasting("ADD"),
    "max_pool": pool("MAX_POOL_2D"),
    "average_pool": pool("AVERAGE_POOL_2D"),
    "softmax": softmax,
    **{f"float_to_{t}": conversion("QUANTIZE", "float32", t) for t in ("int8", "uint8", "int16")},
    **{f"{t}_to_float": conversion("DEQUANTIZE", t, "float32") for t in ("int8", "uint8", "int16")},
    **{f"int8_to_{t}": conversion("QUANTIZE", "int8", t) for t in ("int8", "uint8", "int16")},
    **{f"{t}_to_int8": conversion("QUANTIZE", t, "int8") for t in ("uint8", "int16")},
}
