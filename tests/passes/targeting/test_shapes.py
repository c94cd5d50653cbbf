import numpy as np
import pytest

import quantizer
from quantizer._formats import read_model
from quantizer._passes.targeting import sized_while_running
from tests.support.judges import Parsed, outputs_of, sqnr, worst_sqnr
from tests.support.layers import Micro
from tests.support.net import Net


def with_placeholders(*shape):
    """As converters write it: open sizes are stored as 1, and a flattening reads the batch with SHAPE."""
    net = Net()
    features = net.conv(net.input(*shape), 4)
    batch = net.op("SLICE", net.op("SHAPE", features, dtype="int32", outType=2), [0], [1])
    flat = net.op("RESHAPE", features, net.concat(batch, net.const([-1]), axis=0), shape=(-1, -1))
    table = net.graph.tensors[features.index]
    table.shape, table.shapeSignature = [1, 1, 1, 4], [-1, -1, -1, 4]
    samples = [[values] for values in np.random.default_rng(0).normal(size=(16, 1, 6, 5, 3)).astype("f")]
    return net.build(net.op("TANH", flat, shape=(-1, -1))), samples


@pytest.mark.parametrize("target", ["micro", "ethos-u55", "edgetpu", "nnapi-30"])
def test_shapes_are_inferred_and_written(target):
    content, samples = with_placeholders(-1, 6, 5, 3)
    result = quantizer.quantize(content, samples, target=target, effort="fast").to_bytes()

    parsed = Parsed(result)
    assert parsed.names == ["CONV_2D", "RESHAPE", "TANH"]
    assert [operator.output.shape for operator in parsed.operators] == [(1, 6, 5, 4), (1, 120), (1, 120)]
    assert not any(tensor.signature for tensor in parsed.tensors)
    assert worst_sqnr(content, result, samples) > 28


def test_rows_that_move_into_an_open_batch_are_all_computed_in_tflite_micro():
    net = Net()
    rows = net.op("RESHAPE", net.input(-1, 4, 6), [-1, 6], shape=(-1, 6))
    layer = net.op("FULLY_CONNECTED", rows, net.random(3, 6), net.random(3), shape=(-1, 3), keepNumDims=False)
    content, samples = net.build(net.op("RESHAPE", layer, [-1, 12], shape=(-1, 12))), net.samples()
    result = quantizer.quantize(content, samples, target="micro", io_type="float32", effort="fast").to_bytes()
    assert sqnr(outputs_of(content, samples[:1])[0], Micro(result).raw(samples[0])[0].ravel()) > 30


def test_batches_of_samples_still_calibrate():
    content, samples = with_placeholders(-1, 6, 5, 3)
    batches = [[np.concatenate([x for (x,) in samples[at : at + 4]])] for at in range(0, 16, 4)]
    results = (
        quantizer.quantize(content, data, target="micro", effort="fast") for data in (samples, batches)
    )
    assert len({result.to_bytes() for result in results}) == 1


def test_litert_keeps_its_open_sizes():
    content, samples = with_placeholders(-1, 6, 5, 3)
    parsed = Parsed(quantizer.quantize(content, samples, effort="fast").to_bytes())
    assert parsed.inputs[0].signature == (-1, 6, 5, 3)


def test_an_open_height_is_not_guessed():
    content, samples = with_placeholders(1, -1, 5, 3)
    with pytest.raises(quantizer.ModelError, match=r"micro cannot run CONV_2D.*leaves sizes"):
        quantizer.quantize(content, samples, target="micro", effort="fast")


def test_only_sizes_that_depend_on_values_are_left_to_run_time():
    net = Net()
    x = net.input(2, 6)
    by_shape = net.op("RESHAPE", x, net.op("SHAPE", x, dtype="int32", outType=2), shape=(2, 6))
    gathered = net.op("GATHER", x, net.input(3, dtype="int32"), shape=(3, 6))
    by_value = net.op("RESHAPE", x, net.input(2, dtype="int32"), shape=(-1, -1), name="by value")
    (graph,) = read_model(net.build(by_shape, gathered, by_value)).graphs
    assert [node.name for node in sized_while_running(graph)] == ["by value"]
