import pytest

from tests.support.net import Net
from tests.support.programs import variable
from tests.support.rewriting import optimized


def test_dead_code_goes_with_its_weights():
    net = Net()
    x = net.input(1, 4)
    net.op("TANH", net.dense(x, 8))
    parsed = optimized(net, net.op("ABS", x))
    assert (parsed.names, len(parsed.tensors)) == (["ABS"], 2)


def test_side_effects_are_not_dead_code():
    net = Net()
    assert {"CALL_ONCE", "ASSIGN_VARIABLE"} <= set(optimized(net, variable(net)).names)


@pytest.mark.parametrize(("scale", "count"), [(0.1, 2), (0.2, 4)])
def test_only_a_round_trip_that_loses_nothing_is_dropped(scale, count):
    net = Net()
    x = net.input(8)
    for step in (0.1, scale):
        x = net.op("DEQUANTIZE", net.op("QUANTIZE", x, dtype="int8", q=(step, 0)), dtype="float32")
    assert len(optimized(net, x).names) == count


@pytest.mark.parametrize(("through", "names"), [("float64", ["ABS"]), ("int32", ["CAST", "CAST", "ABS"])])
def test_casts_cancel_through_a_wider_type_only(through, names):
    net = Net()
    back = net.op("CAST", net.op("CAST", net.input(8), dtype=through), dtype="float32")
    assert optimized(net, net.op("ABS", back)).names == names
