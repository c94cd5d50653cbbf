"""Single operators with seeded random shapes and parameters, for tests of exactness.

Each builder takes a Net and a `dtype`: "int8" (the default), "uint8", "int16" or "float32".
Scales are passed around as those of int8. An int16 tensor covers the same range in finer steps.
"""

import numpy as np
import pytest

import quantizer
from tests.support.judges import REFERENCE, LiteRT
from tests.support.net import SAME, VALID

# Below, at and above the widths of a vector and of a tile.
SIZES = (1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 24, 33)
FINENESS = {"int8": 1, "uint8": 1, "int16": 256, "float32": 1}
UNIT_INTERVAL = {"int8": (2**-8, -128), "uint8": (2**-8, 0), "int16": (2**-15, 0), "float32": None}
SIGNED_UNIT_INTERVAL = {"int8": (2**-7, 0), "int16": (2**-15, 0), "float32": None}
_BIAS_CODES = {"int32": 2, "int64": 4}


def encoding(dtype, scale, zero_point=0):
    if dtype == "uint8":
        return scale, zero_point + 128
    return {"int8": (scale, zero_point), "int16": (scale / FINENESS["int16"], 0), "float32": None}[dtype]


def params(rng, scale=None, dtype="int8"):
    """Powers of two are mixed in, since they make ties."""
    if scale is None:
        scale = 10 ** rng.uniform(-3, 0)
    if rng.random() < 0.25:
        scale = 2.0 ** np.round(np.log2(scale))
    return encoding(dtype, scale, int(rng.choice([-128, 127, 0, *rng.integers(-128, 128, 4)])))


def codes(rng, shape, dtype="int8"):
    limits = np.iinfo(dtype)
    return rng.integers(limits.min, limits.max + 1, shape).astype(dtype)


def values(rng, shape, dtype):
    if dtype == "bool":
        return rng.integers(2, size=shape).astype(bool)
    if dtype != "float32":
        return codes(rng, shape, dtype)
    return np.asarray(np.round(rng.normal(0, 20, shape) * 64) / 64, np.float32)  # With ties.


def source(net, *shape, scale=None, dtype="int8"):
    q = params(net.rng, scale)
    return net.input(*map(int, shape), dtype=dtype, q=encoding(dtype, *q)), q[0]


def _weighted(
    net, code, x, input_scale, shape, axis, before=(), bias="usual", computed=False, hybrid=None, **options
):
    """`bias` is a type, None, or "usual". With `computed`, the weights and the bias are inputs.

    `hybrid` is the type of a float layer's weights.
    """
    rng, channels, dtype = net.rng, shape[axis], x.dtype
    scales = 10 ** rng.uniform(-3, -2, channels if rng.random() < 0.8 and dtype != "uint8" else 1)
    scales = 2.0 ** np.round(np.log2(scales)) if rng.random() < 0.25 else scales
    is_narrow = rng.random() < 0.2  # Small sums, with factors near and above 1.
    weights = rng.integers(-1, 2, shape) if is_narrow else rng.integers(-127, 128, shape)
    offsets = rng.integers(-50, 50, channels) * (1 if is_narrow else 100) * FINENESS[dtype]
    spread = 1 if is_narrow else 100 * np.sqrt(np.prod(shape) / channels)
    q = params(rng, input_scale * scales.mean() * spread, dtype)

    def operand(value, kind, q):
        if dtype == "float32":
            value, kind, q = value / (100 * spread), dtype, None
        if not computed:
            return net.const(value, kind, q=q)
        ref = net.input(*value.shape, dtype=kind, q=q)
        ref.feed = value.astype(kind)
        return ref

    bias = ("int64" if dtype == "int16" else "int32") if bias == "usual" else bias
    if dtype == "int16" and bias and code != "DEPTHWISE_CONV_2D":
        options["quantizedBiasType"] = _BIAS_CODES[bias]
    if hybrid:
        if shape[-1] != x.shape[-1] or code == "DEPTHWISE_CONV_2D":  # LiteRT needs a scale for each channel.
            scales = np.resize(scales, channels)
        weights = net.const(weights >> 4 if hybrid == "int4" else weights, hybrid, q=(scales, 0, axis))
    elif dtype == "uint8":
        weights = operand(weights + 128, dtype, (scales, 128 if is_narrow else rng.integers(256), axis))
    else:
        weights = operand(weights, "int8", (scales, 0, axis))
    operands = [*before, weights, x] if before else [x, weights]
    if bias:
        operands.append(operand(offsets, bias, (input_scale / FINENESS[dtype] * scales,)))
    return net.op(code, *operands, dtype=dtype, q=q, fusedActivationFunction=rng.integers(4), **options)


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


def convolution(net, dtype="int8", **variant):
    rng = net.rng
    size, taps, options = _window(rng)
    groups, depth = rng.choice([1, 1, 1, 2, 3]), rng.choice(SIZES)
    shape = (groups * rng.choice(SIZES), *taps, depth)
    x = source(net, *size, groups * depth, dtype=dtype)
    return _weighted(net, "CONV_2D", *x, shape, 0, **options, **variant)


def depthwise(net, dtype="int8", **variant):
    size, taps, options = _window(net.rng)
    depth, multiplier = net.rng.choice(SIZES), net.rng.choice([1, 1, 1, 2, 17])
    shape = (1, *taps, depth * multiplier)
    x = source(net, *size, depth, dtype=dtype)
    return _weighted(net, "DEPTHWISE_CONV_2D", *x, shape, 3, depthMultiplier=multiplier, **options, **variant)


def transposed(net, dtype="int8", **variant):
    (batch, *size), taps, options = _window(net.rng, dilates=False)
    depth, channels = net.rng.choice(SIZES, 2)
    strides = np.array([options["strideH"], options["strideW"]])
    grown = size * strides if options["padding"] == SAME else (np.array(size) - 1) * strides + taps
    x, shape = source(net, batch, *size, depth, dtype=dtype), (channels, *taps, depth)
    return _weighted(net, "TRANSPOSE_CONV", *x, shape, 0, [[batch, *grown, channels]], **options, **variant)


def fully_connected(net, dtype="int8", **variant):
    rows, depth, channels = net.rng.choice(SIZES, 3)
    x = source(net, net.rng.integers(1, 3), rows, depth, dtype=dtype)
    return _weighted(
        net, "FULLY_CONNECTED", *x, (channels, depth), 0, keepNumDims=net.rng.integers(2), **variant
    )


def batch_matmul(net, dtype="int8"):
    rng = net.rng
    (rows, depth, columns), (adjoint_x, adjoint_y) = rng.choice(SIZES, 3), rng.integers(2, size=2)
    left, one = source(net, 2, 1, *((depth, rows) if adjoint_x else (rows, depth)), dtype=dtype)
    right, other = source(net, 3, *((columns, depth) if adjoint_y else (depth, columns)), dtype=dtype)
    q = encoding(dtype, np.float32(one) * np.float32(other) * 512)  # Near a power of two, for near ties.
    return net.op("BATCH_MATMUL", left, right, q=q, adjX=adjoint_x, adjY=adjoint_y)


def broadcasting(code):
    def build(net, dtype="int8"):
        rng = net.rng
        full = rng.choice(SIZES[:9], rng.integers(1, 5))
        shapes = [
            np.where(rng.random(full.size) < 0.3, 1, full)[rng.integers(full.size) * side :]
            for side in (0, 1)
        ]
        left, scale = source(net, *shapes[0], dtype=dtype)
        other = params(rng, scale * 10 ** rng.uniform(-1, 1))
        q = encoding(dtype, *other)
        right = (
            net.const(values(rng, shapes[1], dtype), dtype, q=q)
            if rng.random() < 0.3
            else net.input(*shapes[1], dtype=dtype, q=q)
        )
        steps = {"MUL": 60 * scale * other[0], "SQUARED_DIFFERENCE": 200 * max(scale, other[0]) ** 2}
        options = {"fusedActivationFunction": rng.integers(4)} if code in ("ADD", "SUB", "MUL") else {}
        options |= {"potScaleInt16": False} if code in ("ADD", "SUB") else {}
        return net.op(code, left, right, q=params(rng, steps.get(code, scale + other[0]), dtype), **options)

    return build


def pool(code):
    def build(net, dtype="int8"):
        size, taps, options = _window(net.rng, dilates=False)
        q = params(net.rng, dtype=dtype)
        x = net.input(*size, net.rng.choice(SIZES), dtype=dtype, q=q)
        window = {
            "filterHeight": taps[0],
            "filterWidth": taps[1],
            "fusedActivationFunction": net.rng.integers(4),
        }
        return net.op(code, x, q=q, **window, **options)

    return build


def softmax(net, dtype="int8"):
    x, _ = source(net, net.rng.integers(1, 40), net.rng.choice([*SIZES, 100, 500]), dtype=dtype)
    return net.op("SOFTMAX", x, q=UNIT_INTERVAL[dtype], beta=net.rng.choice([1.0, 0.3, 4.0]))


def reduction(code, keeps_params=False):
    def build(net, dtype="int8"):
        q = params(net.rng)
        x = net.input(*net.rng.choice(SIZES[:8], 4), dtype=dtype, q=encoding(dtype, *q))
        axes = net.rng.choice(np.arange(-4, 4), net.rng.integers(1, 4))
        step = q[0] * (8 if code == "SUM" else 0.4)
        target = encoding(dtype, *q) if keeps_params else params(net.rng, step, dtype)
        return net.op(code, x, axes, q=target, keepDims=net.rng.integers(2))

    return build


mean = reduction("MEAN")


def resize(net, dtype="int8", code="RESIZE_BILINEAR"):
    q, mode = params(net.rng, dtype=dtype), net.rng.integers(3)
    x = net.input(2, *net.rng.integers(1, 9, 2), 3, dtype=dtype, q=q)
    return net.op(
        code, x, net.rng.integers(1, 20, 2), q=q, alignCorners=mode == 1, halfPixelCenters=mode == 2
    )


def conversion(code, source_type, target_type):
    def build(net):
        scale = 10 ** net.rng.uniform(-2, 0)

        def of_type(dtype):
            step, zero_point = params(net.rng, scale * net.rng.uniform(0.3, 3))
            by_type = {
                "int8": (step, zero_point),
                "uint8": (step, zero_point + 128),
                "int16": (step / 200, 0),
            }
            return by_type.get(dtype)

        x = net.input(net.rng.choice(SIZES), 31, dtype=source_type, q=of_type(source_type))
        return net.op(code, x, dtype=target_type, q=of_type(target_type))

    return build


def random_inputs(net):
    """An input that cannot take just any values names its own as `feed`."""
    return [ref.feed if hasattr(ref, "feed") else values(net.rng, ref.shape, ref.dtype) for ref in net.inputs]


class Micro:
    """tflite-micro as a judge. The test is skipped where it is not installed."""

    def __init__(self, content, output_count=1):
        runtime = pytest.importorskip("tflite_micro").runtime
        self.interpreter = runtime.Interpreter.from_bytes(content, arena_size=8 << 20)
        self.output_count = output_count

    def raw(self, inputs):
        for position, value in enumerate(inputs):
            self.interpreter.set_input(value, position)
        self.interpreter.invoke()
        return [self.interpreter.get_output(position) for position in range(self.output_count)]


def _results(net, output, device, backend, rounding, samples=None, resolver=REFERENCE):
    """Pairs of our result and the judge's."""
    outputs = output if isinstance(output, list) else [output]
    content = net.build(*outputs)
    judge = Micro(content, len(outputs)) if rounding == "micro" else LiteRT(content, resolver)
    ours = quantizer.Runtime(content, device, rounding=rounding, strict=True)
    assert backend is None or {placement.backend for placement in ours.placements} == {backend}
    for inputs in samples or (random_inputs(net), random_inputs(net)):
        yield from zip(ours.run(inputs).values(), judge.raw(inputs), strict=True)


def assert_exact(net, output, device, backend=None, rounding="reference"):
    for actual, expected in _results(net, output, device, backend, rounding):
        np.testing.assert_array_equal(actual, expected, strict=True)


def assert_close(net, output, device, backend=None, tolerance=1e-5, samples=None, resolver=REFERENCE):
    """For float32. Sums cancel, so part of the tolerance goes by the typical result."""
    for actual, expected in _results(net, output, device, backend, "reference", samples, resolver):
        magnitudes = np.abs(expected[np.isfinite(expected)])
        typical = max(1.0, float(np.median(magnitudes))) if magnitudes.size else 1.0
        np.testing.assert_allclose(actual, expected, tolerance, 5 * tolerance * typical, strict=True)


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
