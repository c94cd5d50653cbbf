"""All that is saved of a pass over samples. It has no links into a graph."""

from dataclasses import dataclass, field
from typing import NamedTuple

from quantizer._calibration.fingerprint import Fingerprint
from quantizer._calibration.observers import Observer
from quantizer._data.sequences import Moment
from quantizer._graph.state import StatePairs
from quantizer._numerics import Array


class Form(NamedTuple):
    """The model as it is prepared for some settings, by its watched tensors."""

    names: list[str]  # Empty for a tensor that no name of the original model stands for alone.
    observers: list[Observer]


class KeptSample(NamedTuple):
    label: str
    entry: int  # Its position among the entry points.
    arrays: list[Array]
    is_batch: bool
    size: int  # How many samples it stands for.
    moment: Moment | None = None


@dataclass(frozen=True)
class Summary:
    model: Fingerprint  # Of the original.
    forms: dict[Fingerprint, Form]
    samples: list[KeptSample]
    keep: int  # The limit that they were kept under.
    seen: int
    ignored_files: int
    normalization: list[str]
    warnings: list[str]
    states: StatePairs = field(default_factory=dict)

    def lacks_samples(self, wanted: int) -> bool:
        """Whether a limit of `wanted` would have kept more."""
        return self.keep < wanted and self.keep <= len(self.samples) < self.seen
