import numpy as np
import pytest

from quantizer._formats import read_model, write_model
from quantizer._passes.token_tables import tie_heads
from tests.support.decoders import keras_decoder
from tests.support.judges import Parsed, worst_sqnr
from tests.support.net import Net
from tests.support.planning import quantize_fast

TABLE = np.random.default_rng(0).normal(size=(1500, 32)).astype(np.float32)
TABLE[0] = 0  # For padding.


def model_with(head):
    net = Net()
    x = net.op("TANH", net.op("GATHER", TABLE, net.input(1, 8, dtype="int32")))
    return net.build(net.op("FULLY_CONNECTED", x, head, net.random(1500), keepNumDims=True))


@pytest.mark.parametrize("factors", [1 / 30, np.linspace(-2, 5, 32)], ids=["soft cap", "gain"])
def test_a_scaled_copy_of_the_table_is_stored_once(factors):
    model = read_model(content := model_with(TABLE * factors))
    tie_heads(model)
    assert len(tied := write_model(model)) < 0.55 * len(content)
    assert worst_sqnr(content, tied, [[np.arange(8, dtype=np.int32)[None] * 200]]) > 100
    assert len(quantize_fast(content, scheme="dynamic").to_bytes()) < 0.25 * len(content)


@pytest.mark.parametrize("build", [keras_decoder, lambda: model_with(TABLE[::-1])], ids=["open", "fixed"])
@pytest.mark.parametrize(("scheme", "least_db"), [("dynamic", 30), ("w4", 15)])
def test_a_gathered_table_is_not_expanded(build, scheme, least_db):
    quantized = quantize_fast(content := build(), scheme=scheme).to_bytes()
    assert Parsed(quantized).one("EMBEDDING_LOOKUP").inputs[1].type in ("int8", "int4")
    assert not Parsed(quantized).all("DEQUANTIZE")
    assert worst_sqnr(content, quantized, [[np.arange(8, dtype=np.int32)[None] * 200]]) > least_db


def test_a_head_that_differs_in_one_row_stays():
    head = TABLE * 2
    head[-1] *= 1.001
    model = read_model(content := model_with(head))
    tie_heads(model)
    assert len(write_model(model)) > 0.99 * len(content)
