"""CPU seconds to quantize with `effort="fast"`, for 1,000 and for 10,000 operators of the same kind.

python -m benchmarks.many_operators [--operators 1000] [KIND ...]
"""

import argparse
import time

from tests.support.net import SAME, Net
from tests.support.planning import quantize_fast

ROW = (1, 8)


def residual_convolutions(net, count):
    x = net.input(*(shape := (1, 4, 4, 4)))
    for _ in range(count // 4):
        inner = net.op("RELU", net.conv(x, 4, padding=SAME, shape=shape), shape=shape)
        x = net.op("TANH", net.op("ADD", x, inner, shape=shape), shape=shape)
    return [x]


def normalized_layers(net, count):
    x = net.input(*ROW)
    for _ in range(count // 10):
        x = net.op("ADD", x, net.softmax(net.dense(x, 8, shape=ROW), shape=ROW), shape=ROW)
        mean = net.op("MEAN", x, [-1], keepDims=True, shape=(1, 1))
        squares = net.op("SQUARED_DIFFERENCE", x, mean, shape=ROW)
        variance = net.op("MEAN", squares, [-1], keepDims=True, shape=(1, 1))
        factor = net.op("RSQRT", net.op("ADD", variance, 1e-3, shape=(1, 1)), shape=(1, 1))
        x = net.op("MUL", net.op("SUB", x, mean, shape=ROW), factor, shape=ROW)
    return [x]


def tied_chain(net, count):
    """Every tensor must have the parameters of every other."""
    x = net.input(*(shape := (1, 4, 4, 4)))
    for _ in range(count // 2):
        pooled = net.pool("MAX_POOL_2D", x, stride=1, padding=SAME, shape=shape)
        x = net.op("TRANSPOSE", pooled, [0, 2, 1, 3], shape=shape)
    return [x]


def wide_join(net, count):
    x = net.input(*ROW)
    return [net.concat(*(net.dense(x, 8, shape=ROW) for _ in range(count)), shape=(1, 8 * count))]


def many_outputs(net, count):
    x = net.input(*ROW)
    return [net.op("TANH", net.dense(x, 8, shape=ROW), shape=ROW) for _ in range(count // 2)]


KINDS = {
    kind.__name__: kind
    for kind in (residual_convolutions, normalized_layers, tied_chain, wide_join, many_outputs)
}


def job(kind, count):
    net = Net()
    content, samples = net.build(*KINDS[kind](net, count)), net.samples(8)
    return lambda: quantize_fast(content, samples)


def seconds(work):
    start = time.process_time()
    work()
    return time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS))
    parser.add_argument("--operators", type=int, default=1000)
    options = parser.parse_args()
    for kind in options.kinds:
        job(kind, 20)()  # Imports are not to count.
        few = job(kind, options.operators)
        small = sorted(seconds(few) for _ in range(3))[1]
        large = seconds(job(kind, 10 * options.operators))
        print(f"{kind:24} {small:6.2f} s  {large:6.2f} s  {large / small:5.1f} times", flush=True)


if __name__ == "__main__":
    main()
