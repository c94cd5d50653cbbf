import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as fb

import quantizer
from quantizer._runtime import control, guards
from tests.support.judges import sqnr
from tests.support.net import Net
from tests.support.storage import sparse

DEVICES = ["cpu", "reference", "litert"]
VALUES = np.random.default_rng(0).integers(-7, 8, (8, 64)) * (np.arange(64) // 4 % 3 > 0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["float16", "int8", "hybrid"])
def test_sparse_compressed_weights_give_their_real_values(dtype, device):
    net = Net()
    weights = sparse(net, VALUES, dtype.replace("hybrid", "int8"))
    if dtype != "float16":
        net.graph.tensors[weights.index].quantization = fb.QuantizationParametersT(scale=[1.0], zeroPoint=[0])
    if dtype != "hybrid":
        weights = net.op("DEQUANTIZE", weights, dtype="float32", shape=VALUES.shape)
    model = net.build(net.op("FULLY_CONNECTED", net.input(1, 64), weights, np.zeros(8), shape=(1, 8)))
    ((x,),) = net.samples(1)
    (actual,) = quantizer.Runtime(model, device).run([x]).values()
    assert sqnr(x @ VALUES.T, actual) > (30 if dtype == "hybrid" else 100)


def count_to(net, limit, inner=0):
    """A loop that counts up to a tensor, and runs a loop of `inner` turns in each of its own."""
    condition, body = net.body(), net.body()
    condition.returns(condition.op("LESS", *(condition.input(dtype="int32") for _ in range(2)), dtype="bool"))
    count, passed = (body.input(dtype="int32") for _ in range(2))
    step = body.op("SUB", count_to(body, body.const(inner)), inner - 1) if inner else 1
    body.returns(body.op("ADD", count, step), passed)
    options = {"condSubgraphIndex": condition.index, "bodySubgraphIndex": body.index}
    return net.call("WHILE", [0, limit], [limit, limit], **options)[0]


def counter(device, inner=0):
    net = Net()
    runtime = quantizer.Runtime(net.build(count_to(net, net.input(dtype="int32"), inner)), device)
    return lambda limit: int(*runtime.run([np.int32(limit)]).values())


@pytest.mark.parametrize("device", DEVICES)
def test_a_loop_may_reach_the_limit_and_not_pass_it(device, monkeypatch):
    for module in (control, guards):
        monkeypatch.setattr(module, "MAX_ITERATIONS", 50)
    run = counter(device)
    assert run(50) == 50
    with pytest.raises(quantizer.ModelError, match="did not end within the limit"):
        run(51)
    assert run(50) == 50


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_loops_within_a_loop_count_towards_its_limit(device, monkeypatch):
    monkeypatch.setattr(control, "MAX_ITERATIONS", 50)
    run = counter(device, inner=9)
    assert run(5) == 5
    with pytest.raises(quantizer.ModelError, match="did not end within the limit of 50 iterations"):
        run(6)


def test_the_stated_limit_stops_litert():
    with pytest.raises(quantizer.ModelError, match="limit of 100,000 iterations"):
        counter("litert", inner=2)(2**31 - 1)
