"""Least-squares reconstruction: new weights that give the float model's results from the quantized inputs."""

from dataclasses import replace

import numpy as np

from quantizer._algorithms.algorithm import Algorithm
from quantizer._algorithms.layerwise import Fit, Problem
from quantizer._numerics import Array, QParams


def reconstruct(problem: Problem) -> Problem:
    """A ridge regression, which the damping of the Hessian pulls towards the old weights."""
    matrices = problem.matrices + np.linalg.solve(problem.hessian, problem.errors)
    old, new = map(problem.view.weights, (problem.matrices, matrices))
    return replace(problem, matrices=matrices, params=_stretched(problem.params, old, new))


def _stretched(params: QParams, old: Array, new: Array) -> QParams:
    """A channel whose weights have grown gets a wider scale."""
    if len(params.scales) != old.shape[params.axis]:
        return params
    others = tuple(axis for axis in range(old.ndim) if axis != params.axis)
    before, after = (np.abs(weights).max(others) for weights in (old, new))
    factors = np.maximum(after / np.where(before > 0, before, np.inf), 1)
    return replace(params, scales=tuple((params.scales * factors).astype(np.float32).tolist()))


LEAST_SQUARES = Algorithm("least-squares reconstruction", Fit(weights=(reconstruct,)))
