"""Many runs of one model: over a data set, or against the clock."""

import io
import statistics
import time
import zipfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from quantizer._data import DataOptions, SampleStream
from quantizer._data.sequences import OwnState
from quantizer._errors import DataError
from quantizer._evaluation.runner import encoded, real_values
from quantizer._graph import EntryPoint, Tensor
from quantizer._numerics import Array
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.progress import with_progress
from quantizer._pipeline.samples import open_samples
from quantizer._runtime.shapes import stored_shape

Run = Callable[..., dict[str, Array]]  # `Runtime.run`.
_TIMED_SECONDS = 1.0
_FEWEST_RUNS = 5


def run_all(run: Run, stream: SampleStream) -> tuple[int, dict[str, Array]]:
    """The number of samples, and each output with the sample as axis 0 in place of the batch axis."""
    rows: dict[str, list[Array]] = defaultdict(list)
    count, state = 0, OwnState()
    for sample in with_progress(stream, "Running"):
        count += sample.count
        batch = sample.arrays[0].shape[:1] if sample.is_batch else (1,)
        inputs = [
            encoded(a, p.tensor) for a, p in zip(state.inputs(sample), sample.entry.inputs, strict=True)
        ]
        outputs = run(inputs, signature=sample.entry.key)
        if sample.moment:
            state.keep(sample, [real_values(outputs[p.name], p.tensor) for p in sample.entry.outputs])
        for name, value in outputs.items():
            rows[name] += list(value[: sample.count]) if value.shape[:1] == batch else [value]
    arrays = {}
    for name, values in rows.items():
        if len({value.shape for value in values}) == 1:
            arrays[name] = np.stack(values)
        else:  # Shapes that differ do not stack, so each sample gets an array of its own.
            arrays |= {f"{name}/{index}": value for index, value in enumerate(values)}
    return count, arrays


def as_npz(arrays: dict[str, Array]) -> bytes:
    """numpy.savez would take an output that is named "file" for its own argument."""
    content = io.BytesIO()
    with zipfile.ZipFile(content, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array, allow_pickle=False)
    return content.getvalue()


@dataclass(frozen=True)
class Timing:
    first_ms: float
    median_ms: float
    best_ms: float
    runs: int


def time_runs(run: Run, inputs: list[Array], signature: str | None) -> Timing:
    def milliseconds() -> float:
        start = time.perf_counter()
        run(inputs, signature=signature)
        return 1e3 * (time.perf_counter() - start)

    first, times = milliseconds(), list[float]()
    deadline = time.perf_counter() + _TIMED_SECONDS
    while len(times) < _FEWEST_RUNS or time.perf_counter() < deadline:
        times.append(milliseconds())
    return Timing(first, statistics.median(times), min(times), len(times))


def sample_inputs(
    model: ModelFile, entry: EntryPoint, data: Path | None, reading: DataOptions
) -> list[Array]:
    """The first sample, or else random values in the stored shapes."""
    if data:
        stream = open_samples(model.module, data, model.reading(reading), entries=[entry], runs_model=False)
        return next(iter(stream)).arrays
    for port in entry.inputs:
        if -1 in port.tensor.dimensions[1:]:
            shape = list(port.tensor.dimensions)
            raise DataError(f"input {port.name!r} has the dynamic shape {shape}: give a sample with --data")
    generator = np.random.default_rng(0)
    return [_random_input(port.tensor, generator) for port in entry.inputs]


def _random_input(tensor: Tensor, generator: np.random.Generator) -> Array:
    shape = stored_shape(tensor)
    if tensor.is_quantized:
        return np.asarray(generator.integers(*tensor.dtype.limits, shape, tensor.dtype.numpy, endpoint=True))
    if tensor.dtype.numpy.kind == "f":
        return generator.random(shape).astype(tensor.dtype.numpy)
    return np.zeros(shape, tensor.dtype.numpy)  # Integers are often indices, and 0 is a safe one.
