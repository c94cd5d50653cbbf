"""The statistics of a layer's inputs, from which its Hessian is made."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np

from quantizer._numerics import Array, Shape
from quantizer._ops.matmul_views import MatmulView

_PATCHES_PER_FEATURE, _FEWEST_PATCHES = 16, 8192
_VALUES_AT_ONCE = 2**21
_LEAST_DAMPING, _DORMANT = 1e-3, 0.1


Pairs = Callable[[int], tuple[Array, Array]]  # A sample's input in the float model and in the quantized one.
Shares = Callable[[int], Array | None]  # How much each patch of a sample counts. None: all alike.


@dataclass(frozen=True)
class Moments:
    """Sums over a layer's patches in the quantized model, about their means, for each group."""

    count: int
    mean_patch: Array
    mean_error: Array  # That the rounding of the input causes in each output channel.
    inputs: Array  # Of the features' products with each other.
    errors: Array  # Of their products with that error.

    @classmethod
    def of(cls, patches: Array, errors: Array) -> "Moments":
        mean_patch = patches.mean(1, keepdims=True)
        patches = patches - mean_patch
        products = patches.swapaxes(1, 2) @ patches, patches.swapaxes(1, 2) @ errors
        return cls(patches.shape[1], mean_patch, errors.mean(1, keepdims=True), *products)

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        shift, error_shift = other.mean_patch - self.mean_patch, other.mean_error - self.mean_error
        column = shift.swapaxes(1, 2) * (self.count * other.count / count)
        inputs = self.inputs + other.inputs
        inputs += column * shift
        return Moments(
            count,
            self.mean_patch + shift * (other.count / count),
            self.mean_error + error_shift * (other.count / count),
            inputs,
            self.errors + other.errors + column * error_shift,
        )

    def about_zero(self, *, is_mean_corrected: bool) -> "Moments":
        """Ready to add to another layer's. Where no bias takes away the mean error, the weights must."""
        inputs, errors = self.inputs, self.errors
        if not is_mean_corrected:
            column = self.mean_patch.swapaxes(1, 2) * self.count
            inputs, errors = inputs + column * self.mean_patch, errors + column * self.mean_error
        return Moments(self.count, 0 * self.mean_patch, 0 * self.mean_error, inputs, errors)

    def damped(self, damping: float) -> Array:
        """The fewer the patches for each feature, the less their correlations are to be believed."""
        features = self.inputs.shape[1]
        variances = np.maximum(np.diagonal(self.inputs, axis1=1, axis2=2), 0)
        typical = variances.mean(1, keepdims=True)
        share = damping * features / self.count + _LEAST_DAMPING
        # A feature that never varied in the samples may do so in use.
        added = share * (variances + _DORMANT * typical) + 1e-20
        damped = self.inputs.copy()
        damped[:, range(features), range(features)] += added
        return damped


def draw(count: int, size: int, shares: Array | None, generator: np.random.Generator) -> Array:
    """The positions of some patches. One with a large share can come several times."""
    if shares is None or len(shares) != count:
        return generator.choice(count, size, replace=False)
    return np.searchsorted(np.cumsum(shares[:-1]), (np.arange(size) + generator.random(size)) / size)


def gather_moments(
    layer: MatmulView,
    matrices: Array,
    shapes: Sequence[Shape],
    pairs: Pairs,
    shares: Shares,
    helper: Executor,
) -> Moments | None:
    """Over patches drawn from every sample. None if the input is always empty."""
    groups, features, _ = matrices.shape
    available = [layer.positions(shape) for shape in shapes]
    if not any(available):
        return None
    wanted = max(_PATCHES_PER_FEATURE * features, _FEWEST_PATCHES // min(groups, 8))
    share, generator = min(wanted / sum(available), 1), np.random.default_rng(0)
    drawn = [
        (sample, draw(count, math.ceil(count * share), shares(sample), generator))
        for sample, count in enumerate(available)
        if count
    ]
    size = max(_VALUES_AT_ONCE // (len(drawn[0][1]) * groups * features), 1)

    def of_batch(batch: Sequence[tuple[int, Array]]) -> Moments:
        exact, rounded = zip(
            *(layer.patches(pairs(sample), positions) for sample, positions in batch), strict=True
        )
        patches = np.concatenate(rounded)
        for one, other in zip(exact, rounded, strict=True):
            one -= other
        return Moments.of(layer.by_group(patches), layer.products(np.concatenate(exact), matrices))

    def of_part(part: Sequence[tuple[int, Array]]) -> Moments:
        return reduce(add, (of_batch(part[start : start + size]) for start in range(0, len(part), size)))

    if len(drawn) == 1:
        return of_part(drawn)
    other_half = helper.submit(of_part, drawn[1::2])
    return of_part(drawn[::2]) + other_half.result()
