"""The signal-to-quantization-noise ratio of each output, on a few of the calibration samples."""

import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator

from quantizer._data import Sample
from quantizer._evaluation.errors import Energy
from quantizer._evaluation.runner import Runner
from quantizer._graph import EntryPoint, entry_points

_KEPT_BYTES = 2**27


class SampleKeeper:
    """Keeps a few samples from a stream that can be read only once.

    It picks by content, so that the order does not matter. A model with state gets the first few.
    """

    def __init__(self, *, in_order: bool, limit: int = 32) -> None:
        self._in_order, self._limit = in_order, limit
        self._kept: dict[EntryPoint, list[tuple[int, Sample]]] = defaultdict(list)
        self.seen = 0

    def watch(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        for sample in samples:
            self.seen += sample.count
            kept = self._kept[sample.entry]
            kept.append((self.seen if self._in_order else _checksum(sample), sample))
            kept.sort(key=lambda pair: pair[0])
            size = sum(array.nbytes for array in sample.arrays)
            del kept[max(min(self._limit, _KEPT_BYTES // max(size, 1)), 1) :]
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
    reference: Runner, candidate: Runner, samples: Iterable[Sample]
) -> dict[tuple[str | None, str], float]:
    """In dB, by signature and output name."""
    energies: dict[tuple[str | None, str], Energy] = defaultdict(Energy)
    for sample in samples:
        for port, wanted, got in zip(
            sample.entry.outputs, reference.run(sample), candidate.run(sample), strict=True
        ):
            if wanted.dtype.kind == "f":
                energies[sample.entry.key, port.name].add(wanted, got)
    keys = [(entry.key, port.name) for entry in entry_points(reference.model) for port in entry.outputs]
    return {key: energies[key].sqnr_db for key in keys if key in energies}
