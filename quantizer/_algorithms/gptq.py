"""Rounds weights one feature at a time, and lets the later features make up for each error."""

import numpy as np

from quantizer._numerics import Array

_BLOCK = 64


def gptq(matrices: Array, covariance: Array, steps: Array, lowest: Array, highest: Array) -> Array:
    """All but `covariance` are [group, feature, channel]. A weight becomes `lowest` to `highest` steps.

    With covariance = L D L', the output's error is the sum over k of D[k] * (L' error)[k] ** 2. Going
    from the last feature to the first, each term has one weight left to choose. The features that
    matter most go first, while the most others are left to make up for them.
    """
    importance = np.diagonal(covariance, axis1=1, axis2=2) * np.square(steps).mean(2)
    order = np.argsort(importance, 1, kind="stable")
    group = np.arange(len(order))[:, None]
    lower = np.linalg.cholesky(covariance[group[:, :, None], order[:, :, None], order[:, None, :]])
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
