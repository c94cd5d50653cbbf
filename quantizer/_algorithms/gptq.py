"""GPTQ (Frantar et al., 2023): rounds one feature at a time, and the later ones make up for each error."""

from dataclasses import replace

import numpy as np

from quantizer._algorithms.algorithm import Algorithm
from quantizer._algorithms.layerwise import Fit, Problem
from quantizer._numerics import Array, DType, QParams
from quantizer._numerics.weight_scales import least_error_scales

_BLOCK = 64


def search_scales(problem: Problem) -> Problem:
    """Anew, for the int4 weights of a FULLY_CONNECTED that reconstruction has moved."""
    old, weights = problem.params, problem.view.weights(problem.matrices).astype(np.float32)
    if old.dtype is not DType.INT4 or not old.block:
        return problem
    scales = least_error_scales(weights.reshape(-1, old.block), old.code_limits)
    return replace(problem, params=QParams.of_blocks(old.dtype, scales, old.block))


def round_weights(problem: Problem) -> Problem:
    steps, zero_points = map(problem.view.matrices, problem.params.grid(problem.view.shape))
    lowest, highest = (limit - zero_points for limit in problem.params.code_limits)
    return replace(problem, matrices=round_in_turn(problem.matrices, problem.hessian, steps, lowest, highest))


def round_in_turn(matrices: Array, hessian: Array, steps: Array, lowest: Array, highest: Array) -> Array:
    """All but `hessian` are [group, feature, channel]. A weight becomes `lowest` to `highest` steps.

    With hessian = L D L', the output's error is the sum over k of D[k] * (L' error)[k] ** 2. Going
    from the last feature to the first, each term has one weight left to choose. The features that
    matter most go first, while the most others are left to make up for them.
    """
    importance = np.diagonal(hessian, axis1=1, axis2=2) * np.square(steps).mean(2)
    order = np.argsort(importance, 1, kind="stable")
    group = np.arange(len(order))[:, None]
    lower = np.linalg.cholesky(hessian[group[:, :, None], order[:, :, None], order[:, None, :]])
    feedback = (
        (lower / np.diagonal(lower, axis1=1, axis2=2)[:, None, :]).swapaxes(1, 2).astype(np.float32, "C")
    )
    wanted, steps, lowest, highest = (
        each[group, order].astype(np.float32) for each in (matrices, steps, lowest, highest)
    )

    errors, rounded = np.zeros_like(wanted), np.empty_like(wanted)
    for stop in range(wanted.shape[1], 0, -_BLOCK):
        start = max(stop - _BLOCK, 0)
        aims = wanted[:, start:stop] + feedback[:, start:stop, stop:] @ errors[:, stop:]
        for k in reversed(range(start, stop)):
            aim = aims[:, k - start] + (feedback[:, k : k + 1, k + 1 : stop] @ errors[:, k + 1 : stop])[:, 0]
            codes = np.minimum(np.maximum(np.rint(aim / steps[:, k]), lowest[:, k]), highest[:, k])
            rounded[:, k] = codes * steps[:, k]
            errors[:, k] = wanted[:, k] - rounded[:, k]
    return np.asarray(rounded[group, np.argsort(order, 1)])


GPTQ = Algorithm("GPTQ", Fit(weights=(round_weights,)), strengths={"damping": (0.2, 5.0)})
