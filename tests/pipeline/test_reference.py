import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as fb

import quantizer
from tests.support.judges import outputs_of, sqnr
from tests.support.net import Net
from tests.support.storage import sparse

VALUES = np.random.default_rng(0).integers(-7, 8, (8, 64)) * (np.arange(64) // 4 % 3 > 0)


@pytest.mark.parametrize("device", ["cpu", "litert"])
@pytest.mark.parametrize(("dtype", "is_hybrid"), [("float16", False), ("int8", False), ("int8", True)])
def test_sparse_compressed_weights_are_measured_by_their_real_values(dtype, is_hybrid, device):
    net = Net()
    weights = sparse(net, VALUES, dtype)
    if dtype == "int8":
        net.graph.tensors[weights.index].quantization = fb.QuantizationParametersT(scale=[1.0], zeroPoint=[0])
    if not is_hybrid:
        weights = net.op("DEQUANTIZE", weights, dtype="float32", shape=VALUES.shape)
    model = net.build(net.op("FULLY_CONNECTED", net.input(1, 64), weights, np.zeros(8), shape=(1, 8)))
    samples = net.samples()
    result = quantizer.quantize(model, samples, effort="fast")
    (compared,) = quantizer.compare(model, result.to_bytes(), samples, device=device).models

    exact = np.concatenate([x for (x,) in samples]) @ VALUES.T
    expected = sqnr(exact.ravel(), outputs_of(result.to_bytes(), samples)[0])
    # A hybrid layer rounds its input, so the model itself is a little off the exact product.
    near = pytest.approx(expected, abs=3 if is_hybrid else 0.1)
    assert compared.outputs[0].sqnr_db == near and result.report.outputs[0].sqnr_db > 30
    assert min(layer.accumulated_sqnr_db for layer in compared.layers) > 30
