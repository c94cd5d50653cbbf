"""Each fault is put into a correct file, which the verifier must then name."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as fb

import quantizer
from quantizer._algorithms import candidate
from quantizer._formats import read_model
from quantizer._planning import verify
from tests.support.judges import Parsed, subgraphs
from tests.support.net import Net, pack, unpack
from tests.support.planning import quantize_fast
from tests.support.programs import loop


def network():
    net = Net()
    pooled = net.pool("MAX_POOL_2D", net.conv(net.input(1, 4, 4, 4), 4))
    return net.build(loop(net, net.softmax(pooled), lambda body, h: body.dense(h, 4), turns=2)), net.samples()


def change(**fields):
    def apply(tensor, model):
        for name, value in fields.items():
            target = tensor if name == "type" else tensor.quantization
            setattr(target, name, value(getattr(target, name)) if callable(value) else value)

    return apply


def overwrite(value, dtype):
    def apply(tensor, model):
        buffer = model.buffers[tensor.buffer]
        buffer.data = np.full_like(buffer.data.view(dtype), value).view(np.uint8)

    return apply


FAULTS = [
    ("MAX_POOL_2D", -1, change(scale=lambda scale: scale * 1.01), "must have the same parameters"),
    ("MAX_POOL_2D", -1, change(zeroPoint=lambda offset: offset + 1), "must have the same parameters"),
    ("SOFTMAX", -1, change(zeroPoint=[0]), "fixed parameters"),
    ("CONV_2D", 0, change(scale=[0.0]), "not finite and positive"),
    ("CONV_2D", 0, change(scale=[np.nan]), "not finite and positive"),
    ("CONV_2D", 0, change(scale=[np.inf]), "not finite and positive"),
    ("CONV_2D", 0, change(zeroPoint=[200]), "zero point outside int8"),
    ("CONV_2D", 0, change(scale=None), "has no scale"),
    ("CONV_2D", 0, change(scale=[1.0] * 4, zeroPoint=[0] * 4, quantizedDimension=3), "must be per-tensor"),
    ("CONV_2D", -1, change(type=fb.TensorType.FLOAT32), "mix the types"),
    ("CONV_2D", 1, change(zeroPoint=[1] * 4), "zero point of 0"),
    ("CONV_2D", 1, change(quantizedDimension=3), "must be on axis 0"),
    ("CONV_2D", 1, overwrite(-128, np.int8), "-127..127"),
    ("CONV_2D", 2, change(scale=lambda scale: scale * 2), "the input's times the weights'"),
    ("CONV_2D", 2, change(type=fb.TensorType.FLOAT32), "must be a quantized int32"),
    ("CONV_2D", 2, overwrite(2**31 - 1, np.int32), "clipped"),
    ("WHILE", -1, change(scale=lambda scale: scale * 2), "must agree"),
]


@pytest.fixture(scope="module")
def correct():
    return quantize_fast(*network()).to_bytes()


def test_a_correct_file_passes(correct):
    assert verify(read_model(correct)) == []
    assert subgraphs(correct)[2].reading("float32") == []


@pytest.mark.parametrize(("code", "position", "fault", "message"), FAULTS)
def test_a_fault_is_named(correct, code, position, fault, message):
    parsed, model = Parsed(correct), unpack(correct)
    operator = parsed.one(code)
    tensor = operator.outputs[-1] if position < 0 else operator.inputs[position]
    fault(model.subgraphs[0].tensors[parsed.tensors.index(tensor)], model)
    assert any(v.node.op == code and message in v.message for v in verify(read_model(pack(model))))


def test_a_wrong_result_is_never_returned(monkeypatch):
    def solve_wrongly(model, plan):
        solve(model, plan)
        pool = next(node for node in model.nodes() if node.op == "MAX_POOL_2D")
        plan.stored[pool.output] = plan.covering(pool.output, plan.types[pool])

    solve = candidate.solve
    monkeypatch.setattr(candidate, "solve", solve_wrongly)
    with pytest.raises(quantizer.ModelError, match=r"would be invalid.*MAX_POOL_2D"):
        quantize_fast(*network())
