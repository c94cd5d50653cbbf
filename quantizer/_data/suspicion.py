"""Data that fits the model and is probably wrong all the same. Memory does not grow with the data.

Where a finding is sure, and calibration would give a wrong file, it is a fault. The rest are warnings.
"""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from quantizer._data.conventions import Convention, conventions_for, may_be_pixels
from quantizer._data.images import Layout, image_layout
from quantizer._data.options import DataOptions
from quantizer._graph import EntryPoint, Port, Tensor
from quantizer._notices import Notice
from quantizer._numerics import Array
from quantizer._text import counted

FEWEST_SAMPLES = 10
_FEWEST_VALUES = 16  # Smaller samples are constant or equal by chance.
_REMEMBERED = 20_000  # Later samples are compared with these, but not with each other.
_SCALE_GAP = 6  # Powers of two with no sample in them. Pixels in 0..1 and in 0..255 leave 7.
_LAYOUT_TRIALS = 16
_SAME_RANGE = 0.15  # As a distance between ranges. Those of 0..1 and -1..1 have 0.5.


class Finding(NamedTuple):
    text: str
    is_sure: bool


class Mentions:
    """A count, and the first few by name."""

    def __init__(self, most: int = 3) -> None:
        self.count, self._most = 0, most
        self.first: list[str] = []

    def add(self, label: str) -> None:
        self.count += 1
        if len(self.first) < self._most:
            self.first.append(label)

    def __str__(self) -> str:
        return ", ".join(self.first) + ", ..." * (self.count > len(self.first))


@dataclass
class _InputWatch:
    """What one float input has been fed."""

    port: Port
    stated: Convention | None  # By the model's metadata.
    options: DataOptions
    count: int = 0
    low: float = math.inf
    high: float = -math.inf
    magnitudes: Counter[int] = field(default_factory=Counter)  # Samples by the exponent of their peak.
    examples: dict[int, tuple[str, float]] = field(default_factory=dict)
    outside: Mentions = field(default_factory=Mentions)
    scrambled: Mentions = field(default_factory=Mentions)
    first: str = ""
    arrays: int = 0  # Samples that are no image files.
    in_bytes: Mentions = field(default_factory=Mentions)  # Arrays that look like pixels from 0 to 255,
    in_units: Mentions = field(default_factory=Mentions)  # and like normalized ones.

    def __post_init__(self) -> None:
        self.layout = image_layout(self.port)
        self._expected = self.stated.span if self.stated and self.layout else None

    def see(self, label: str, values: Array, low: float, high: float, *, is_image_file: bool) -> None:
        self.count, self.first = self.count + 1, self.first or label
        self.low, self.high = min(self.low, low), max(self.high, high)
        if low < high:
            peak = max(-low, high)
            self.magnitudes[exponent := math.frexp(peak)[1]] += 1
            self.examples.setdefault(exponent, (label, peak))
        if self._expected:
            least, most = self._expected
            if max(least - low, high - most) > (most - least) / 4:
                self.outside.add(label)
        if not self.layout:
            return
        if high >= 64 and may_be_pixels(values) and _are_whole(values):
            self.in_bytes.add(label)
        elif low < high and 0.5 <= max(-low, high) <= 3 and not _are_whole(values):
            self.in_units.add(label)
        self.arrays += not is_image_file
        if not is_image_file and self.arrays <= _LAYOUT_TRIALS and _is_scrambled(values, self.layout):
            self.scrambled.add(label)

    def findings(self) -> Iterator[Finding]:
        name = f"input {self.port.name!r}"
        yield from self._scrambled_layout(name)
        yield from list(self._against_metadata(name)) or self._mixed_scales(name)

    def _scrambled_layout(self, name: str) -> Iterator[Finding]:
        if self.layout and self.scrambled.count > min(self.arrays, _LAYOUT_TRIALS) * 3 / 4:
            taken, given = ("last", "first") if self.layout.channel_axis == -1 else ("first", "last")
            is_sure = self.options.resize is None
            yield Finding(
                f"{name} takes the channels {taken}, but the values look like images with the "
                f"channels {given} that were reshaped and not transposed: {self.scrambled}"
                + ". Transpose them, or give --resize none if the model was trained on them as they are"
                * is_sure,
                is_sure,
            )

    def _against_metadata(self, name: str) -> Iterator[Finding]:
        if not (self._expected and self.stated and self.layout and self.low < self.high):
            return
        least, most = self._expected
        span = most - least
        is_narrow = self.high - self.low < span / 10 or self.low > least + span * 0.45
        seeming = min(conventions_for(self.layout.channels), key=lambda c: c.distance_to(self.low, self.high))
        is_another = is_narrow and seeming.distance_to(self.low, self.high) < _SAME_RANGE
        if not (self.outside.count or is_another or (is_narrow and self.count >= FEWEST_SAMPLES)):
            return
        found = (
            f"{name} gets values from {self.low:.4g} to {self.high:.4g}, where the model's metadata expects "
            f"{least:.4g} to {most:.4g} (see {self.outside if self.outside.count else self.first})"
        )
        # Flags overrule the metadata, and photos may all be dark or bright.
        is_told = self.options.mean is not None or self.options.std is not None
        if is_told or not self.arrays or not (self.outside.count or is_another):
            yield Finding(f"{found}: pixels from 0 to 255 need {self.stated.flags}", is_sure=False)
        else:
            yield Finding(
                f"{found}: if they are images in the form {seeming.name}, "
                f"give {self.stated.after(seeming).flags}. "
                "If they are right as they are, give --mean 0 --std 1",
                is_sure=True,
            )

    def _mixed_scales(self, name: str) -> Iterator[Finding]:
        exponents = sorted(self.magnitudes)
        if math.prod(size for size in self.port.tensor.shape) < _FEWEST_VALUES:
            return
        if self.in_bytes.count and self.in_units.count:
            yield Finding(
                f"{name} gets samples on different scales: pixels from 0 to 255 in {self.in_bytes}, "
                f"and normalized ones in {self.in_units}. Bring them all to one scale",
                is_sure=True,
            )
            return
        for below, above in pairwise(exponents):
            larger = sum(count for exponent, count in self.magnitudes.items() if exponent >= above)
            # Faint samples, such as pauses in a recording, do no harm if they are few, or if all fit -1..1.
            is_faint = larger >= self.magnitudes.total() * 0.9 or max(-self.low, self.high) <= 1
            if above - below > _SCALE_GAP and not is_faint:
                (small, small_peak), (large, large_peak) = self.examples[below], self.examples[above]
                yield Finding(
                    f"{name} gets samples on different scales: {large} reaches {large_peak:.4g}, "
                    f"and {small} only {small_peak:.4g}",
                    is_sure=False,
                )
                return


def _are_whole(values: Array) -> bool:
    return bool((np.rint(values) == values).all())


def _is_scrambled(values: Array, layout: Layout) -> bool:
    """Whether the same numbers make a far smoother picture with the channels at the other end."""
    if layout.channels == 1 or values.ndim < 3:
        return False
    image = values.reshape(-1, *values.shape[-3:])[0].astype(np.float64)
    planes = np.moveaxis(image, layout.channel_axis, 0)
    channels, height, width = planes.shape
    if min(height, width) < 8:
        return False
    if layout.channel_axis == -1:
        other = image.reshape(channels, height, width)
    else:
        other = np.moveaxis(image.reshape(height, width, channels), -1, 0)
    return all(
        np.abs(np.diff(other, axis=axis)).mean() < 0.8 * np.abs(np.diff(planes, axis=axis)).mean()
        for axis in (1, 2)
    )


class Suspicions:
    def __init__(
        self, stated: Mapping[Tensor, Convention], options: DataOptions, *, is_calibration: bool
    ) -> None:
        self._stated, self._options, self._is_calibration = stated, options, is_calibration
        self._inputs: dict[Tensor, _InputWatch] = {}
        self._counts: Counter[EntryPoint] = Counter()
        self._digests: dict[EntryPoint, dict[bytes, str]] = defaultdict(dict)
        self._constant, self._repeated, self._nonfinite = Mentions(), Mentions(), Mentions()

    def see(self, label: str, entry: EntryPoint, arrays: Sequence[Array], *, is_image_file: bool) -> None:
        """The arrays are as the model gets them."""
        present = [(port, a) for port, a in zip(entry.inputs, arrays, strict=True) if a.size]
        ranges = [(float(array.min()), float(array.max())) for _, array in present]
        if not np.isfinite(ranges).all():
            self._nonfinite.add(label)
            return
        self._counts[entry] += samples_in(entry, arrays)
        for (port, array), (low, high) in zip(present, ranges, strict=True):
            if array.dtype.kind == "f":
                if port.tensor not in self._inputs:
                    self._inputs[port.tensor] = _InputWatch(
                        port, self._stated.get(port.tensor), self._options
                    )
                self._inputs[port.tensor].see(label, array, low, high, is_image_file=is_image_file)

        is_large = sum(array.size for array in arrays) >= _FEWEST_VALUES
        if is_large and all(
            _is_flat(a, port, *ends) for (port, a), ends in zip(present, ranges, strict=True)
        ):
            self._constant.add(label)
            return
        digest = hashlib.sha1(b"".join(map(np.ndarray.tobytes, arrays)), usedforsecurity=False).digest()
        seen = self._digests[entry]
        if is_large and digest in seen:
            self._repeated.add(f"{label} repeats {seen[digest]}")
        elif len(seen) < _REMEMBERED:
            seen.setdefault(digest, label)

    @property
    def extent(self) -> tuple[float, float] | None:
        ranges = [(watch.low, watch.high) for watch in self._inputs.values() if watch.layout]
        return (min(low for low, _ in ranges), max(high for _, high in ranges)) if ranges else None

    def fault(self) -> str | None:
        """Why calibration must not go on."""
        return next((each.text for each in self._findings() if each.is_sure and self._is_calibration), None)

    def _findings(self) -> Iterator[Finding]:
        for watch in self._inputs.values():
            yield from watch.findings()

    def warnings(self) -> Iterator[Notice]:
        # Public test sets have a few, which hardly move an accuracy.
        repeats_matter = self._is_calibration or self._repeated.count > self._counts.total() / 20
        for mentions, code, finding in (
            (self._nonfinite, "non-finite-samples", "with NaN or infinity"),
            (self._constant, "constant-samples", "with one value throughout"),
            (self._repeated if repeats_matter else Mentions(), "repeated-samples", "given more than once"),
        ):
            if mentions.count:
                yield Notice(code, f"the data has {counted(mentions.count, 'sample')} {finding}: {mentions}")
        yield from (Notice("suspicious-values", finding.text) for finding in self._findings())
        if self._is_calibration:
            for entry, count in self._counts.items():
                yield from self._too_little(entry, count)

    def _too_little(self, entry: EntryPoint, count: int) -> Iterator[Notice]:
        whose = f" of signature {entry.key!r}" if len(self._counts) > 1 else ""
        if count < FEWEST_SAMPLES:
            yield Notice(
                "few-samples",
                f"calibration{whose} had only {counted(count, 'sample')}, so other inputs may fare worse: "
                "give 100 or more",
            )
        elif len(seen := self._digests[entry]) == 1 and not (self._repeated.count or self._constant.count):
            yield Notice(
                "repeated-samples", f"all {count} samples{whose} are the same as {next(iter(seen.values()))}"
            )


def _is_flat(values: Array, port: Port, low: float, high: float) -> bool:
    """A blank picture has one value for each channel."""
    layout = image_layout(port)
    if low == high or not layout or values.ndim < 3:
        return low == high
    pixels = np.moveaxis(values, layout.channel_axis, -1)
    corner = pixels[(0,) * (pixels.ndim - 1)]
    return bool((pixels[..., -1, :] == corner).all() and (pixels == corner).all())


def samples_in(entry: EntryPoint, arrays: Sequence[Array]) -> int:
    """An item that fits the model as it is may be a whole batch."""
    is_batch = arrays and arrays[0].ndim > 1 and entry.inputs[0].tensor.dimensions[0] == -1
    return len(arrays[0]) if is_batch else 1
