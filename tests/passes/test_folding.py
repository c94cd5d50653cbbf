import numpy as np

from tests.support.net import Net
from tests.support.rewriting import optimized


def test_a_constant_expression_becomes_one_constant():
    net = Net()
    values = net.random(3, 4)
    folded = net.op("TRANSPOSE", net.op("SIN", net.op("MUL", values, 2.0)), [1, 0])
    parsed = optimized(net, net.op("ADD", net.input(4, 3), folded))
    np.testing.assert_allclose(parsed.one("ADD").inputs[1].value, np.sin(2 * values.value).T, atol=1e-6)
    assert len(parsed.tensors) == 3


def test_a_fold_that_would_grow_the_file_is_left():
    net = Net()
    shared = net.random(32, 32)
    grown = net.op("BROADCAST_TO", net.random(32), [32, 32]), net.op("TRANSPOSE", shared, [1, 0]), shared
    x = net.input(32, 32)
    assert {"BROADCAST_TO", "TRANSPOSE"} <= set(
        optimized(net, *(net.op("ADD", x, each) for each in grown)).names
    )


def test_random_numbers_are_not_constants():
    net = Net()
    noise = net.op("RANDOM_UNIFORM", [4], dtype="float32", shape=(4,))
    parsed = optimized(net, net.op("FLOOR", noise))
    assert parsed.names == ["RANDOM_UNIFORM", "FLOOR"]
