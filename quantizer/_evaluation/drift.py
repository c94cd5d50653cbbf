"""The error of each result along the steps of the sequences, in memory that does not grow with them."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from quantizer._data import Sample
from quantizer._data.sequences import state_outputs
from quantizer._evaluation.errors import Energy, comparable, decibels
from quantizer._evaluation.results import ErrorOverTime
from quantizer._numerics import Array

_MOST_POINTS = 64


class _Curve:
    """Two neighbouring points become one whenever a step lies beyond the last."""

    def __init__(self) -> None:
        self.width, self.sums = 1, np.zeros((_MOST_POINTS, 3))  # Samples, signal and noise.

    def add(self, step: int, energy: Energy) -> None:
        while step >= self.width * _MOST_POINTS:
            halved = self.sums.reshape(-1, 2, 3).sum(1)
            self.width, self.sums = 2 * self.width, np.concatenate([halved, np.zeros_like(halved)])
        self.sums[step // self.width] += 1, energy.signal, energy.noise


class Drift:
    def __init__(self) -> None:
        self._curves: dict[tuple[str | None, str], _Curve] = defaultdict(_Curve)

    def add(self, sample: Sample, wanted: Sequence[Array], got: Sequence[Array]) -> None:
        if sample.moment and not (sample.shared and not state_outputs(sample)):  # A prefill has no result.
            for at, port in enumerate(sample.entry.outputs):
                if at not in state_outputs(sample) and wanted[at].dtype.kind == "f":
                    energy = Energy().add(*comparable(np.atleast_1d(wanted[at]), got[at]))
                    self._curves[sample.entry.key, port.name].add(sample.moment.step, energy)

    def curves(self) -> list[ErrorOverTime]:
        return [
            ErrorOverTime(
                name=name,
                signature=key,
                steps=(reached * curve.width).tolist(),
                sqnr_db=[round(decibels(signal, noise), 2) for _, signal, noise in curve.sums[reached]],
            )
            for (key, name), curve in self._curves.items()
            if len(reached := np.flatnonzero(curve.sums[:, 0])) > 1
        ]
