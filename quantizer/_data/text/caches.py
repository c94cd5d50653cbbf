"""Lets the steps of a sequence share one KV cache, where each would hold a copy of many megabytes.

A step sees no place behind its own, so the cache of the last step serves all those before it.

    step 1  [a b . .]                step 1 --.
    step 2  [a b c .]       ->       step 2 --+-> [a b c d]
    step 3  [a b c d]                step 3 --'
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from quantizer._data.samples import Sample
from quantizer._numerics import Array


def sharing_caches(samples: Iterable[Sample]) -> Iterator[Sample]:
    """Each comes only once its sequence has ended."""
    steps: list[Sample] = []
    for sample in samples:
        if not (sample.moment and sample.moment.step):
            yield from _with_last_cache(steps)
            yield replace(sample, shared=_state_inputs(sample))  # Every sequence starts from the same zeros.
            steps = []
            continue
        if steps:
            last = steps[-1]
            shared = last.shared if len(steps) > 1 else _caches(last, sample)
            arrays = [np.zeros(0) if at in shared else array for at, array in enumerate(last.arrays)]
            steps[-1], sample = replace(last, arrays=arrays, shared=shared), replace(sample, shared=shared)
        steps.append(sample)
    yield from _with_last_cache(steps)


def _state_inputs(sample: Sample) -> frozenset[int]:
    pairs = sample.moment.pairs if sample.moment else ()
    return frozenset(pair.input for pair in pairs if pair.input is not None)


def _caches(one: Sample, following: Sample) -> frozenset[int]:
    """The states that a step only adds to. That of a convolution or a recurrent cell is overwritten."""
    return frozenset(at for at in _state_inputs(one) if _only_grows(one.arrays[at], following.arrays[at]))


def _only_grows(before: Array, after: Array) -> bool:
    return bool(((before == after) | (before == 0)).all())


def _with_last_cache(steps: list[Sample]) -> Iterator[Sample]:
    for step in steps:
        arrays = [steps[-1].arrays[at] if at in step.shared else own for at, own in enumerate(step.arrays)]
        yield replace(step, arrays=arrays)
