"""Weight-only layers compute from the stored codes, and keep them as they are."""

import numpy as np
import pytest

import quantizer
from quantizer._runtime.codegen import backend
from quantizer._runtime.codegen.isa import Isa, host_isa
from quantizer._runtime.codegen.kernels import kernels_for
from tests.support.generated import schedules
from tests.support.judges import LiteRT
from tests.support.net import SAME, Net

WINDOW = {"padding": SAME, "strideW": 1, "strideH": 1}
LAYERS = {
    "FULLY_CONNECTED": ((48, 64), 0, {"keepNumDims": True}),
    "CONV_2D": ((48, 3, 3, 64), 0, WINDOW),
    "DEPTHWISE_CONV_2D": ((1, 7, 7, 64), 3, WINDOW),
}


def stored(net, form, shape, axis):
    """The weights as a float tensor, their real values, and the bytes for each."""
    codes, along = net.rng.integers(-8, 8, shape), [-1 if at == axis else 1 for at in range(len(shape))]
    scales = net.rng.uniform(0.01, 0.1, shape[axis]).astype(np.float32)
    if form == "cast":
        real = net.op("CAST", net.const(codes + 8, "uint8"), dtype="float32")
        return (
            net.op("MUL", net.op("SUB", real, 7.0), scales.reshape(along)),
            (codes + 1) * scales.reshape(along),
            1,
        )
    if form == "float16":
        values = (codes * 10.0 ** net.rng.integers(-7, 0, shape)).astype(np.float16)  # Some are subnormal.
        return net.op("DEQUANTIZE", net.const(values, "float16"), dtype="float32"), values, 2
    source = net.const(codes, form, q=(scales, 0, axis))
    return (
        net.op("DEQUANTIZE", source, dtype="float32", shape=shape),
        codes * scales.reshape(along),
        0.5 if form == "int4" else 1,
    )


@pytest.mark.parametrize("is_portable", [False, True])
@pytest.mark.parametrize("form", ["int8", "int4", "float16", "cast"])
@pytest.mark.parametrize("code", LAYERS)
def test_compressed_weights_give_the_float_result_at_their_own_size(code, form, is_portable, monkeypatch):
    if is_portable:
        monkeypatch.setattr(backend, "host_isa", lambda: Isa(host_isa().triple))
    (shape, axis, options), net, twin = LAYERS[code], Net(), Net()
    weights, values, size = stored(net, form, shape, axis)
    bias = net.rng.normal(size=shape[axis])
    content = net.build(net.op(code, net.input(1, 5, 6, 64), weights, bias, **options))
    expanded = twin.build(twin.op(code, twin.input(1, 5, 6, 64), values.astype(np.float32), bias, **options))

    (sample,) = net.samples(1)
    (actual,) = quantizer.Runtime(content, strict=True).run(sample).values()
    np.testing.assert_allclose(actual, LiteRT(expanded).raw(sample)[0], atol=1e-4)
    (plan,) = schedules(content)
    (kernel,) = kernels_for(plan.groups[0], plan, host_isa(), threads=1)
    assert (
        max(operand.nbytes for operand in kernel.operands if isinstance(operand, np.ndarray))
        == values.size * size
    )
