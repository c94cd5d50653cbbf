"""What a task must know. To add one, write such a class and have `choosing.py` give it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from quantizer._data import Sample
from quantizer._data.photos import Photo
from quantizer._evaluation.errors import Energy
from quantizer._evaluation.results import View
from quantizer._numerics import Array


@dataclass(frozen=True)
class Label:
    """What the data tells of one sample."""

    given: Any  # What came with it, such as a row of `y`, or None.
    photo: Photo | None

    def array(self) -> Array | None:
        """If an array of numbers came with it. Other labels may be meant for the user's own metric."""
        given = self.given
        return given if isinstance(given, np.ndarray) and given.ndim and given.dtype.kind in "biuf" else None


class Task(ABC):
    """Each method takes one sample, but for `figures`.

    A prediction is what the outputs mean, and a truth is what it is held to. A record is the little that must
    be kept of the two.
    """

    name: ClassVar[str]

    def predict(self, outputs: Sequence[Array]) -> Any:
        return outputs

    def predictions(self, sample: Sample, outputs: Sequence[Sequence[Array]]) -> list[Any]:
        """One for each model, the float one first. None at all if the sample does not count."""
        return list(map(self.predict, outputs))

    def as_truth(self, prediction: Any) -> Any:
        """From the float model's prediction."""
        return prediction

    @abstractmethod
    def truth(self, label: Label, prediction: Any) -> Any:
        """None if the sample has no label of this kind. It may raise UnfitLabelsError."""

    @abstractmethod
    def record(self, prediction: Any, truth: Any) -> Any: ...

    @abstractmethod
    def figures(self, records: Sequence[Any], weights: Array) -> dict[str, Array]:
        """Each for every row of `weights`, which says how often each sample counts. The main one is first."""

    @abstractmethod
    def loss(self, wanted: Any, got: Any) -> tuple[float, str]:
        """Of two predictions: a number that ranks the worst samples, and what was lost in words."""

    def sqnr_db(self, got: Any, pairs: Iterable[tuple[Array, Array]]) -> float:
        """Of the outputs behind the prediction `got`, each paired with the float model's."""
        energy = Energy()
        for pair in pairs:
            energy.add(*pair)
        return energy.sqnr_db

    def views(self, truth: Any, wanted: Any, got: Any) -> list[View]:
        """To draw on the sample. `truth` is None without labels."""
        return []


def weighted_ratio(pairs: Sequence[tuple[float, float]], weights: Array) -> Array:
    """The sum of the first numbers over that of the second ones, or NaN."""
    above, below = (weights @ np.array(pairs, np.float64)).T
    return np.asarray(above / np.where(below, below, np.nan))
