"""Samples as the steps of sequences, for a model whose caller hands its state on.

Each sample holds all inputs, with the state that the float model had at that step. So it can run alone, in
any order. A model that has just run the step before gets its own state instead, so its errors add up.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from quantizer._data.fitting import sample_shape
from quantizer._graph import Port
from quantizer._graph.state import StatePair
from quantizer._numerics import Array

if TYPE_CHECKING:
    from quantizer._data.samples import Sample


@dataclass(frozen=True)
class Moment:
    """Where in a sequence a sample stands."""

    sequence: int
    step: int
    pairs: tuple[StatePair, ...]  # Of the sample's entry point.
    is_in_stretch: bool = False  # It was kept together with its neighbours.


class OwnState:
    """What one model's outputs hold for its next step."""

    def __init__(self) -> None:
        self._held: dict[str, tuple[int, int, Array]] = {}

    def inputs(self, sample: "Sample") -> list[Array]:
        arrays = list(sample.arrays)
        if moment := sample.moment:
            for name, _, at in moment.pairs:
                held = self._held.get(name)
                if held and at is not None and held[:2] == (moment.sequence, moment.step):
                    arrays[at] = held[2]
        return arrays

    def keep(self, sample: "Sample", outputs: Sequence[Array]) -> None:
        if moment := sample.moment:
            for name, out, _ in moment.pairs:
                held = self._held.get(name)
                if out is not None:
                    self._held[name] = moment.sequence, moment.step + 1, outputs[out]
                elif held and held[:2] == (moment.sequence, moment.step):  # It was only read.
                    self._held[name] = moment.sequence, moment.step + 1, held[2]


def state_outputs(sample: "Sample") -> set[int]:
    """The positions of the outputs that are only state. If all are, they are the result as well."""
    found = (
        {pair.output for pair in sample.moment.pairs if pair.output is not None} if sample.moment else set()
    )
    return found if len(found) < len(sample.entry.outputs) else set()


def are_sequences(samples: Iterable["Sample"]) -> bool:
    """If so, an error in the state shows in later results, and the state itself need not be judged."""
    return any(sample.moment and sample.moment.step for sample in samples)


def as_sequences(
    arrays: Sequence[Any], ports: Sequence[Port]
) -> tuple[int, int, Iterator[tuple[Array, ...]]] | None:
    """The number of sequences, the steps in each, and the inputs of every step. None if no such shape fits.

    The arrays may hold one step, one sequence or a stack of sequences. Axes of 1 may be left out of a step.
    """
    shapes = [sample_shape(port) for port in ports]
    if any(-1 in shape for shape in shapes):
        return None
    fronts = {_front(array.shape, shape) for array, shape in zip(arrays, shapes, strict=True)}
    if len(fronts) != 1 or (front := fronts.pop()) is None or len(front) > 2:
        return None
    count, steps = (1, 1, *front)[-2:]

    def steps_of(array: Any, shape: Sequence[int]) -> Iterator[Array]:
        for part in array if front else [array]:  # A large file is read row by row.
            yield from np.reshape(np.asarray(part), (-1, *shape))

    return count, steps, zip(*map(steps_of, arrays, shapes), strict=True)


def _front(shape: Sequence[int], step: Sequence[int]) -> tuple[int, ...] | None:
    """The axes in front of those of one step."""
    own, wanted = ([size for size in each if size != 1] for each in (shape, step))
    cut = len(own) - len(wanted)
    return tuple(own[:cut]) if cut >= 0 and own[cut:] == wanted and 0 not in shape else None
