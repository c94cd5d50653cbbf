"""Runs our passes on a file, and has LiteRT confirm that its results stayed the same."""

import numpy as np

from quantizer._formats import read_model, write_model
from quantizer._passes import optimize
from quantizer._pipeline.optimize import evaluate_constant
from tests.support.judges import LiteRT, Parsed


def optimized_model(content):
    model = read_model(content)
    optimize(model, evaluate_constant)
    return model


def assert_same_results(before, after, samples):
    judges = LiteRT(before, in_place=False), LiteRT(after, in_place=False)
    for sample in samples:
        for expected, actual in zip(*(judge.raw(sample) for judge in judges), strict=True):
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
            np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-4)
    assert judges[0].interpreter.get_signature_list() == judges[1].interpreter.get_signature_list()
    for side in ("inputs", "outputs"):
        assert [t.name for t in getattr(Parsed(before), side)] == [
            t.name for t in getattr(Parsed(after), side)
        ]


def optimized(net, *outputs, samples=None):
    content = net.build(*outputs, signature="main")
    result = write_model(optimized_model(content))
    assert_same_results(content, result, samples or net.samples(3))
    return Parsed(result)
