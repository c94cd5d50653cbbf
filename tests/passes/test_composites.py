"""Composites around a normalization are inlined where nothing may stay float."""

from tests.support.judges import BUILTIN, REFERENCE, Parsed, subgraphs, worst_sqnr
from tests.support.net import Net
from tests.support.planning import quantize_fast


def test_a_shared_rms_norm_is_inlined_at_each_call():
    net = Net()
    body = net.body()
    x, gain = body.input(1, 4, 16), body.input(16)
    mean = body.op("MEAN", body.op("MUL", x, x), [2], keepDims=True)
    body.returns(body.op("MUL", body.op("MUL", x, body.op("RSQRT", body.op("ADD", mean, 1e-6))), gain))
    options = {
        "name": "odml.rms_norm",
        "decompositionSubgraphIndex": body.index,
        "compositeAttributes": [0, 0, 1, 0, 0, 36, 1],
    }
    x = net.input(1, 4, 16)
    for _ in range(2):
        x = net.dense(net.call("STABLEHLO_COMPOSITE", [x, net.random(16)], [x], **options)[0], 16)
    model, samples = net.build(x), net.samples()

    content = quantize_fast(model, samples, fallback="int16").to_bytes()
    assert len(subgraphs(content)) == 1
    assert Parsed(content).names.count("RSQRT") == 2 and Parsed(content).reading("float32") == []
    assert worst_sqnr(model, content, samples, (BUILTIN, REFERENCE)) > 27
    assert "STABLEHLO_COMPOSITE" in Parsed(quantize_fast(model, samples).to_bytes()).names
