"""Scales for weights, from the weights alone. Each row of the arrays here gets one scale."""

import numpy as np

from quantizer._numerics.dtypes import Array

# Of the scale at which nothing is clipped. A little above 1 can suit the other values better.
_SHARES = np.linspace(1.08, 0.4, 18, dtype=np.float32)
_IN_CACHE = 2**16  # Values.


def unclipped_scales(rows: Array, limits: tuple[int, int]) -> Array:
    lowest, highest = limits
    return np.asarray(np.maximum(rows.max(axis=1, initial=0) / highest, rows.min(axis=1, initial=0) / lowest))


def least_error_scales(rows: Array, limits: tuple[int, int]) -> Array:
    """With few codes, clipping the largest weights costs less than a coarse step for all the others."""
    count = max(_IN_CACHE // max(rows.shape[1], 1), 1)
    return np.concatenate(
        [_searched(rows[at : at + count], limits) for at in range(0, len(rows) or 1, count)]
    )


def _searched(rows: Array, limits: tuple[int, int]) -> Array:
    rows = np.asfortranarray(rows) if len(rows) > rows.shape[1] else rows  # NumPy is slow on short rows.
    widest = np.maximum(unclipped_scales(rows, limits), np.finfo(np.float32).tiny * 4)
    steps = rows / widest[:, None]
    # Weights that were on a symmetric grid before can stay on it.
    symmetric = np.abs(steps).max(axis=1, initial=1) / limits[1]
    candidates = np.stack(np.broadcast_arrays(np.float32(1), symmetric, *_SHARES))
    errors = []
    for shares in candidates:
        scaled = steps / shares[:, None]
        scaled -= np.clip(np.rint(scaled), *limits)
        errors.append(np.einsum("ij,ij->i", scaled, scaled) * shares**2)
    best = candidates[np.argmin(errors, axis=0), np.arange(len(rows))]
    return np.asarray(best * widest * rows.any(axis=1))
