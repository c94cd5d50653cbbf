import gc
import os
import threading
import time

import numpy as np
import pytest

import quantizer
from tests.support.judges import REFERENCE, LiteRT
from tests.support.net import SAME, Net
from tests.support.planning import best_result


@pytest.fixture(scope="module")
def case():
    """Large enough for every kernel to be split between threads."""
    net = Net()
    x = net.op("RESIZE_BILINEAR", net.conv(net.input(1, 37, 41, 8), 24), [61, 50], alignCorners=False)
    mixed = net.op(
        "DEPTHWISE_CONV_2D", x, net.random(1, 3, 3, 24), net.random(24), padding=SAME, strideW=1, strideH=1
    )
    joined = net.concat(net.op("ADD", net.conv(mixed, 24, 1), x), net.op("TANH", x))
    model = net.build(net.softmax(net.pool("MAX_POOL_2D", joined)))
    content = best_result(model, net.samples(2), effort="fast", fallback="none").to_bytes()
    (sample,) = net.samples(1)
    return content, sample, LiteRT(content, REFERENCE).raw(sample)[0]


def is_right(runtime, case):
    return np.array_equal(next(iter(runtime.run(case[1]).values())), case[2])


def helpers():
    return {thread for thread in threading.enumerate() if thread.name.startswith("quantizer-helper")}


@pytest.mark.parametrize("threads", [2, 5])
def test_any_number_of_threads_gives_the_same_values(case, threads):
    runtime = quantizer.Runtime(case[0], threads=threads, strict=True)
    assert all(is_right(runtime, case) for _ in range(100))


def test_helpers_sleep_when_idle_wake_again_and_end_with_their_runtime(case):
    others, runtime = helpers(), quantizer.Runtime(case[0], threads=3)
    for _ in range(2):
        assert is_right(runtime, case)
        own = helpers() - others
        while not all(thread._target.__self__._is_asleep for thread in own):
            time.sleep(0.001)
    assert len(own) == 2
    del runtime
    gc.collect()
    for thread in own:
        thread.join(30)
    assert not own & helpers()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_runtime_survives_a_fork(case):
    runtime = quantizer.Runtime(case[0], threads=2)
    assert is_right(runtime, case)
    if (child := os.fork()) == 0:
        works = False
        try:
            works = is_right(runtime, case) and len(helpers()) == 1
        finally:
            os._exit(not works)
    assert os.waitpid(child, 0)[1] == 0
    assert is_right(runtime, case)
