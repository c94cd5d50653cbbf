"""What a model would be fed from a source of data."""

import tracemalloc

from quantizer._data import DataOptions
from quantizer._formats import read_model
from quantizer._pipeline.samples import open_samples
from tests.support.net import Net


def model_taking(*shapes, dtype="float32", q=None):
    """Its inputs are named a, b, ..., and a_key, b_key, ... in the signature."""
    net = Net()
    inputs = [
        net.input(*shape, dtype=dtype, name=name, q=q) for name, shape in zip("abc", shapes, strict=False)
    ]
    net.returns(*inputs, signature="main")
    return net


def fed(net, source, mean=None, std=None, limit=None, **options):
    reading = DataOptions(mean, std, limit, **options)
    stream = open_samples(read_model(net.build()), source, reading, skip_nonfinite=True)
    return [sample.arrays for sample in stream], stream


def peak_bytes(net, source):
    """The most memory that reading all of the source holds at one time."""
    model = read_model(net.build())
    tracemalloc.start()
    try:
        assert sum(1 for _ in open_samples(model, source)) > 1
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
