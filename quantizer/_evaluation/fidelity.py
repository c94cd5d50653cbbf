"""The signal-to-quantization-noise ratio of each output, on a few of the calibration samples."""

import math
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from quantizer._data import Sample
from quantizer._graph import EntryPoint, Model, Tensor, entry_points
from quantizer._numerics import Array, DType
from quantizer._runtime import LiteRTEngine

MAX_SQNR_DB = 200.0  # Stands for "no difference", since JSON has no infinity.
_KEPT_SAMPLES = 32
_KEPT_BYTES = 2**27


class SampleKeeper:
    """Keeps a few samples from a stream that can be read only once.

    It picks by content, so that the order does not matter. A model with state gets the first few.
    """

    def __init__(self, *, in_order: bool) -> None:
        self._in_order = in_order
        self._kept: dict[EntryPoint, list[tuple[int, Sample]]] = defaultdict(list)
        self.seen = 0

    def watch(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for sample in samples:
            self.seen += sample.count
            kept = self._kept[sample.entry]
            kept.append((self.seen if self._in_order else _checksum(sample), sample))
            kept.sort(key=lambda pair: pair[0])
            size = sum(array.nbytes for array in sample.arrays)
            del kept[max(min(_KEPT_SAMPLES, _KEPT_BYTES // max(size, 1)), 1) :]
            yield sample

    @property
    def samples(self) -> list[Sample]:
        pairs = [pair for kept in self._kept.values() for pair in kept]
        return [sample for _, sample in sorted(pairs, key=lambda pair: pair[0])]


def _checksum(sample: Sample) -> int:
    checksum = 0
    for array in sample.arrays:
        checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum


def measure_sqnr(
    reference: tuple[Model, bytes], candidate: tuple[Model, bytes], samples: Iterable[Sample]
) -> dict[tuple[str | None, str], float]:
    """In dB, by signature and output name. Both files run in LiteRT, as most users will run them."""
    expected, actual = _Runner(*reference), _Runner(*candidate)
    sums: dict[tuple[str | None, str], Array] = {
        (entry.key, port.name): np.zeros(2) for entry in entry_points(reference[0]) for port in entry.outputs
    }
    measured = set()
    for sample in samples:
        for port, wanted, got in zip(
            sample.entry.outputs, expected.run(sample), actual.run(sample), strict=True
        ):
            if wanted.dtype.kind == "f":
                sums[sample.entry.key, port.name] += _energies(wanted, got)
                measured.add((sample.entry.key, port.name))
    return {key: _decibels(*energies) for key, energies in sums.items() if key in measured}


def _energies(wanted: Array, got: Array) -> tuple[float, float]:
    """Of signal and noise. A result of the wrong shape, or one that is not finite, counts as missing."""
    usable = np.isfinite(wanted)
    signal = wanted[usable].astype(np.float64)
    result = got[usable] if got.shape == wanted.shape else np.zeros_like(signal)
    noise = np.where(np.isfinite(result), signal - result, signal)
    return float(signal @ signal), float(noise @ noise)


def _decibels(signal: float, noise: float) -> float:
    if noise == 0 or signal == 0:
        return MAX_SQNR_DB if noise == 0 else -MAX_SQNR_DB
    return min(10 * math.log10(signal / noise), MAX_SQNR_DB)


class _Runner:
    """Real values in and out, whatever the types of the interface."""

    def __init__(self, model: Model, content: bytes) -> None:
        self._engine = LiteRTEngine(model, content)
        self._entries = {entry.key: entry for entry in entry_points(model)}

    def run(self, sample: Sample) -> list[Array]:
        entry = self._entries[sample.entry.key]
        inputs = [
            _encoded(array, port.tensor) for array, port in zip(sample.arrays, entry.inputs, strict=True)
        ]
        outputs = zip(self._engine.runner(entry)(inputs), entry.outputs, strict=True)
        return [
            port.tensor.params.dequantize(array) if port.tensor.is_quantized else array
            for array, port in outputs
        ]


def _encoded(array: Array, tensor: Tensor) -> Array:
    return (
        tensor.params.quantize(array) if tensor.is_quantized and array.dtype == DType.FLOAT32.numpy else array
    )
