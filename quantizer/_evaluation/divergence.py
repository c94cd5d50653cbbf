"""Shortens the held-out stretches of a float model that is chaotic over long ones.

A cell that runs far longer than it was trained to may tip into another state at the slightest change. Any
quantized model then differs from it by luck alone, and more bits would be spent on nothing.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from quantizer._data import Sample
from quantizer._data.sequences import state_outputs
from quantizer._data.text_inputs import text_inputs
from quantizer._evaluation.errors import Energy
from quantizer._evaluation.runner import Runner
from quantizer._notices import Notice
from quantizer._numerics import Array

_LENGTHS = (32, 16, 8)
_TRIALS, _NOISE = 6, 0.03  # Of each value of the data: about what 8 bits add on the way.
_STEADY_DB, _AMPLIFIED_DB = 18.0, 6.0


def steadied(
    open_reference: Callable[[], Runner], samples: list[Sample]
) -> tuple[list[Sample], list[Notice]]:
    steps = [sample for sample in samples if sample.moment and sample.moment.is_in_stretch]
    if not (any(map(_real_data, steps)) and (length := _steady_length(open_reference(), steps))):
        return samples, []
    text = (
        f"over long sequences the float model itself ends up elsewhere if its data changes by "
        f"{_NOISE:.0%}, so the file was judged on {length} steps at a time. If the data joins several "
        "sequences, give each its own file or item"
    )
    return _cut_into(samples, length), [Notice("state-diverges", text)]


def _steady_length(reference: Runner, steps: Sequence[Sample]) -> int | None:
    """For how many steps the float model stays near its course. None if the stretches are short enough."""
    wanted = [_result(reference, sample) for sample in steps]

    def worst_db(stretches: Sequence[Sample]) -> float:
        figures, generator = [], np.random.default_rng(0)
        for _ in range(_TRIALS):
            energy = Energy()
            for sample, result in zip(stretches, wanted, strict=True):
                energy.add(result, _result(reference, _disturbed(sample, generator)))
            figures.append(energy.sqnr_db)
        return min(figures)

    if (whole := worst_db(steps)) >= _STEADY_DB:
        return None
    by_length = {length: worst_db(_cut_into(steps, length)) for length in _LENGTHS}
    enough = min(by_length[_LENGTHS[-1]] - _AMPLIFIED_DB / 2, _STEADY_DB + _AMPLIFIED_DB)
    is_chaotic = whole < by_length[_LENGTHS[-1]] - _AMPLIFIED_DB
    return next(length for length, db in by_length.items() if db >= enough) if is_chaotic else None


def _cut_into(samples: Sequence[Sample], length: int) -> list[Sample]:
    """Each piece counts as a sequence of its own, and so starts from the float model's state."""
    return [
        replace(sample, moment=replace(moment, sequence=hash((moment.sequence, moment.step // length))))
        if (moment := sample.moment)
        else sample
        for sample in samples
    ]


def _real_data(sample: Sample) -> list[int]:
    state = {pair.input for pair in sample.moment.pairs} if sample.moment else set()
    real = [at for at, array in enumerate(sample.arrays) if array.dtype.kind == "f" and at not in state]
    return [] if real and text_inputs(sample.entry) else real  # Beside tokens, that is a mask.


def _disturbed(sample: Sample, generator: np.random.Generator) -> Sample:
    arrays = list(sample.arrays)
    for at in _real_data(sample):
        arrays[at] = (arrays[at] * generator.normal(1, _NOISE, arrays[at].shape)).astype(arrays[at].dtype)
    return replace(sample, arrays=arrays)


def _result(runner: Runner, sample: Sample) -> Array:
    """The first output that is no state."""
    return next(array for at, array in enumerate(runner.run(sample)) if at not in state_outputs(sample))
