"""The usual ways of turning pixels from 0 to 255 into a model's input."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from quantizer._numerics import Array


def listed(numbers: Iterable[float]) -> str:
    return ",".join(f"{number:g}" for number in numbers)


@dataclass(frozen=True)
class Convention:
    """(x - mean) / std, with one number or with one for each channel in RGB order. Usual ones have names."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    bgr: bool = False
    name: str = ""

    def __str__(self) -> str:
        return f"mean {listed(self.mean)}, std {listed(self.std)}{', BGR' * self.bgr}"

    @property
    def flags(self) -> str:
        return f"--mean {listed(self.mean)} --std {listed(self.std)}{' --bgr' * self.bgr}"

    @property
    def span(self) -> tuple[float, float]:
        """The lowest and the highest value that pixels can become."""
        ends = (np.array([[0], [255]]) - self.mean) / self.std
        return float(ends.min()), float(ends.max())

    @property
    def width(self) -> float:
        return self.span[1] - self.span[0]

    def is_near(self, other: "Convention") -> bool:
        """Whether eight bits can serve both, where 0..1 and 0..255 are far apart."""
        return 1 / 8 < self.width / other.width < 8

    def distance_to(self, low: float, high: float) -> float:
        """How far the ends of a range are from those of the span, as a share of the wider of the two."""
        least, most = self.span
        return (abs(low - least) + abs(high - most)) / max(most - least, high - low)

    def after(self, done: "Convention") -> "Convention":
        """What gives this one's result from values that have been through another."""
        mean, std = np.subtract(self.mean, done.mean) / done.std, np.divide(self.std, done.std)
        return Convention(tuple(mean.tolist()), tuple(std.tolist()))


UNIT = Convention((0,), (255,), name="0..1")
SIGNED = Convention((127.5,), (127.5,), name="-1..1")
RAW = Convention((0,), (1,), name="0..255")
TORCHVISION = Convention((123.675, 116.28, 103.53), (58.395, 57.12, 57.375), name="torchvision")
CAFFE = Convention((123.68, 116.779, 103.939), (1,), bgr=True, name="Caffe")
MNIST = Convention((33.3285,), (78.5655,), name="PyTorch's MNIST")  # 0.1307 and 0.3081 of 255.
CONVENTIONS = (UNIT, SIGNED, RAW, TORCHVISION, CAFFE, MNIST)


def conventions_for(channels: int) -> list[Convention]:
    return [UNIT, SIGNED, RAW, *{1: [MNIST], 3: [TORCHVISION, CAFFE]}.get(channels, [])]


@dataclass(frozen=True)
class Choice:
    """How one input's pixels are read. Calibration also feeds them in each of the `rivals`."""

    best: Convention
    reason: str
    rivals: tuple[Convention, ...] = ()

    def __str__(self) -> str:
        name = f"{self.best.name}: " if self.best.name else ""
        rivals = " and ".join(f"{rival} ({rival.name})" for rival in self.rivals)
        also = f"; calibrated also for {rivals}, which the model may take instead" if rivals else ""
        return f"{self.best} ({name}{self.reason}){also}"


def conventions_in(lines: Sequence[str]) -> list[Convention]:
    """Those that choices name, best first. Statistics hold a choice only in words."""
    text = "\n".join(lines)
    places = {each: text.find(f"{each} ({each.name}") for each in CONVENTIONS}
    return sorted((each for each, at in places.items() if at >= 0), key=places.__getitem__)


def may_be_pixels(values: Array) -> bool:
    """Nothing in this sample speaks against pixels from 0 to 255. No convention but RAW gives such values."""
    finite = values[np.isfinite(values)]
    low, high = finite.min(initial=0), finite.max(initial=0)
    return bool(low >= 0 and high <= 255 and (high > 3 or (np.rint(finite) == finite).all()))


def are_pixels(samples: Sequence[Array]) -> bool:
    """Small counts and masks are not."""
    return all(map(may_be_pixels, samples)) and any(values.max(initial=0) >= 64 for values in samples)
