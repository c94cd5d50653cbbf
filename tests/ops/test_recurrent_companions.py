"""LiteRT crashes on each of these damaged files, so they must not get as far as that."""

import pytest

import quantizer
from quantizer._formats import read_model
from tests.support.net import Net
from tests.support.recurrent import bidirectional, lstm


def built(kind):
    net = Net()
    if kind in ("LSTM", "RNN"):
        return net, bidirectional(net, kind, net.input(1, 3, 4), aux=net.input(1, 3, 5), weighs_aux=True)
    return net, [lstm(net, net.input(1, 3, 4) if kind == "sequence" else net.input(1, 4))]


@pytest.mark.parametrize(
    ("kind", "position"),
    [("step", 12), ("sequence", 12), ("LSTM", 12), ("LSTM", 29), ("LSTM", 40), ("LSTM", 44), ("RNN", 9)],
)
def test_a_missing_operand_is_named(kind, position):
    net, outputs = built(kind)
    read_model(net.build(*outputs))
    net.graph.operators[0].inputs[position] = -1
    with pytest.raises(quantizer.ModelError, match=f"lacks its input {position}"):
        read_model(net.build())


@pytest.mark.parametrize(("position", "shape"), [(9, (1, 2, 5)), (9, (3, 5)), (10, (8, 4)), (11, (7, 5))])
def test_a_second_input_must_fit(position, shape):
    net, outputs = built("RNN")
    net.graph.operators[0].inputs[position] = net.random(*shape).index
    with pytest.raises(quantizer.ModelError, match="cannot take a second input"):
        read_model(net.build(*outputs))
