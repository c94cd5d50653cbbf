import numpy as np

from quantizer._runtime.litert import _Session
from tests.support.net import Net


def test_a_lent_output_that_something_still_holds_does_not_stop_the_next_run():
    net = Net()
    session = _Session(net.build(net.op("NEG", net.input(4))), 1)
    (held,) = session.run([np.ones(4, np.float32)], lent=[0])
    assert held.tolist() == [-1] * 4
    (later,) = session.run([np.full(4, 2, np.float32)], lent=[0])
    del session
    assert later.tolist() == [-2] * 4 and np.shares_memory(held, later)
