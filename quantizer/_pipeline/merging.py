"""Whether statistics and data that are merged were normalized alike."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

from quantizer._data import Sample, is_remark
from quantizer._data.conventions import conventions_in
from quantizer._data.images import image_layout
from quantizer._errors import DataError
from quantizer._notices import Notice

_OTHER_RANGE = 0.4  # How far the ends are apart, as a share of the wider range. 0..1 and -1..1 have 0.5.


class Part(NamedTuple):
    origin: str
    lines: list[str]  # Its normalization, in words.
    extent: tuple[float, float] | None  # Of what image inputs were fed.

    @property
    def normalization(self) -> str:
        return "; ".join(line for line in self.lines if not is_remark(line))


def extent_of(samples: Sequence[Sample]) -> tuple[float, float] | None:
    images = [
        array
        for sample in samples
        for port, array in zip(sample.entry.inputs, sample.arrays, strict=True)
        if image_layout(port) and array.size and array.dtype.kind == "f"
    ]
    if not images:
        return None
    return min(float(each.min()) for each in images), max(float(each.max()) for each in images)


def check_normalizations(parts: Sequence[Part]) -> list[str]:
    """Different words are fine if the images end in one range, as files with flags and ready arrays do."""
    warnings: list[str] = []
    for first, second in combinations(parts, 2):
        own, other = (set(conventions_in(each.lines)) for each in (first, second))
        if first.normalization == second.normalization or own & other:
            continue
        if (own and other) or (first.extent and second.extent and _differ(first.extent, second.extent)):
            raise DataError(
                f"{first.origin} was normalized with {first.normalization}, but {second.origin} with "
                f"{second.normalization}, and the model can take only one of them: "
                "calibrate each with the --mean and --std that it needs"
            )
        if not (first.extent and second.extent):
            text = "the merged samples were normalized in different ways: check that this is meant"
            warnings = [Notice("mixed-normalizations", text)]
    return warnings


def _differ(first: tuple[float, float], second: tuple[float, float]) -> bool:
    apart = abs(first[0] - second[0]) + abs(first[1] - second[1])
    return apart > _OTHER_RANGE * max(first[1] - first[0], second[1] - second[0])
