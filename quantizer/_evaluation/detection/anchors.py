"""How the four numbers that a head gives for an anchor become a box."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from quantizer._evaluation.detection.boxes import corners_of
from quantizer._numerics import Array

Size = tuple[int, int]  # Width and height.

_LARGEST_EXPONENT = 20.0
_SSD_SCALES = (10.0, 10.0, 5.0, 5.0)  # Those of TensorFlow's Object Detection API.
_SSD_ANCHORS_PER_CELL = [3, 6, 6, 6, 6, 6]


class Level(NamedTuple):
    """One feature map of a head. Its anchors are listed row by row, with those of a cell together."""

    width: int
    height: int
    anchors_per_cell: int = 1

    def cells(self) -> Array:
        """The top left corner of each anchor's cell, and the cell's size."""
        y, x, _ = np.indices((self.height, self.width, self.anchors_per_cell)).reshape(3, -1)
        return np.asarray(np.stack([x, y, x * 0 + 1, y * 0 + 1], 1) / ([self.width, self.height] * 2))


@dataclass(frozen=True)
class Decoded:
    """The model has decoded its boxes itself, to pixels or to fractions of its input."""

    size: Size
    gives_corners: bool = False  # Or else a centre and a size.

    def unit(self, numbers: Array) -> Array:
        """Exports differ in this. The anchors cover the whole image, so any sample tells."""
        used = numbers[numbers.any(1)]
        return np.asarray(self.size if len(used) and np.median(used.max(1)) > 3 else (1, 1))

    def __call__(self, numbers: Array) -> Array:
        scaled = numbers / np.tile(self.unit(numbers), 2)
        return scaled if self.gives_corners else corners_of(scaled[:, :2], scaled[:, 2:])


@dataclass(frozen=True, eq=False)
class Anchored:
    """Offsets from an anchor, in units of its size."""

    anchors: Array  # The x and y of the origin, the width and the height.
    scales: tuple[float, ...] = (1.0, 1.0, 1.0, 1.0)  # The numbers are divided by these, x first.
    is_y_first: bool = False
    has_log_sizes: bool = True
    is_guessed: bool = False  # The boxes then serve to compare two models, but do not fit labels.

    def __call__(self, numbers: Array) -> Array:
        offsets = (numbers[:, [1, 0, 3, 2]] if self.is_y_first else numbers) / self.scales
        origins, units = self.anchors[:, :2], self.anchors[:, 2:]
        sizes = (
            np.exp(np.minimum(offsets[:, 2:], _LARGEST_EXPONENT)) if self.has_log_sizes else offsets[:, 2:]
        )
        return corners_of(origins + offsets[:, :2] * units, sizes * units)


def yolox_anchors(levels: Sequence[Level]) -> Anchored:
    return Anchored(np.concatenate([level.cells() for level in levels]))


def blazeface_anchors(levels: Sequence[Level], size: Size) -> Anchored:
    """MediaPipe's face, palm and pose detectors give pixels from the middle of a cell."""
    centres = _centres(levels)
    return Anchored(np.c_[centres, np.ones_like(centres)], size * 2, has_log_sizes=False)


def ssd_anchors(levels: Sequence[Level]) -> Anchored:
    """The file does not hold them. Those of SSD MobileNet are known by their number in each cell."""
    is_known = [level.anchors_per_cell for level in levels] == _SSD_ANCHORS_PER_CELL
    if is_known:
        cells = [level.width * level.height for level in levels]
        sizes = np.concatenate([np.tile(_ssd_sizes(at), (count, 1)) for at, count in enumerate(cells)])
    else:
        sizes = np.minimum(4 * np.concatenate([level.cells()[:, 2:] for level in levels]), 1)
    return Anchored(np.c_[_centres(levels), sizes], _SSD_SCALES, is_y_first=True, is_guessed=not is_known)


def _centres(levels: Sequence[Level]) -> Array:
    cells = np.concatenate([level.cells() for level in levels])
    return np.asarray(cells[:, :2] + cells[:, 2:] / 2)


def _ssd_sizes(level: int) -> Array:
    """Liu et al. (2016), with scales from 0.2 to 0.95 and three small anchors on the finest map."""
    own, following = [*np.linspace(0.2, 0.95, 6), 1.0][level : level + 2]
    shapes = [(own, ratio) for ratio in (1, 2, 1 / 2, 3, 1 / 3)] + [((own * following) ** 0.5, 1)]
    shapes = shapes if level else [(0.1, 1), *shapes[1:3]]
    return np.array([(scale * ratio**0.5, scale / ratio**0.5) for scale, ratio in shapes])
