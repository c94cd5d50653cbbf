"""Runs a job on shards of the samples, and gives the results in order, with a bounded number in flight.

Models are large and slow to start. So a process keeps those of its latest jobs, and a shard travels
without them. If it arrives where they are not known, as after a worker's death, it is sent again with them.
"""

import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

from quantizer._data import Sample
from quantizer._errors import QuantizerError
from quantizer._graph import Model, entry_points
from quantizer._numerics import Array
from quantizer._parallel.workers import Pool

_SHARD_BYTES = 2**24
_SHARDS_PER_WORKER = 2  # One at work, and one waiting.
_JOBS_REMEMBERED = 2

_Result = TypeVar("_Result", covariant=True)
_Parcel = list[tuple[str, str | None, list[Array]]]  # Samples without their links into a graph.


class Job(Protocol[_Result]):
    """It can be pickled. Its results must not depend on which samples came before."""

    @property
    def model(self) -> Model:
        """Whose entry points the samples are for."""

    def start(self) -> Callable[[Sequence[Sample]], _Result]:
        """A function for one thread at a time."""


@dataclass
class _Running:
    job: Job[Any]
    idle: list[Callable[[Sequence[Sample]], Any]] = field(default_factory=list)


_own_jobs: dict[str, _Running] = {}  # Until they end.
_visiting_jobs: dict[str, _Running] = {}  # Of other processes, which cannot tell us when they end.


def run_shards(
    job: Job[_Result], samples: Iterable[Sample], pool: Pool
) -> Iterator[tuple[list[Sample], _Result]]:
    token = uuid.uuid4().hex
    pending: deque[tuple[list[Sample], Future[Any]]] = deque()

    def submit(shard: list[Sample], *, with_job: bool) -> Future[Any]:
        parcel = [(sample.label, sample.entry.key, sample.arrays) for sample in shard]
        try:
            return pool.submit(_work, token, job if with_job else None, parcel)
        except RuntimeError as error:
            raise _failure(error) from error

    def oldest() -> tuple[list[Sample], _Result]:
        shard, future = pending.popleft()
        if (result := _result_of(future)) is None:
            result = _result_of(submit(shard, with_job=True))
        return shard, result

    _own_jobs[token] = _Running(job)
    try:
        for count, shard in enumerate(_shards(samples, pool.shard_size)):
            pending.append((shard, submit(shard, with_job=count < pool.width)))
            if len(pending) >= _SHARDS_PER_WORKER * pool.width:
                yield oldest()
        while pending:
            yield oldest()
    finally:
        for _, future in pending:
            future.cancel()
        del _own_jobs[token]


def _shards(samples: Iterable[Sample], size: int) -> Iterator[list[Sample]]:
    shard: list[Sample] = []
    for sample in samples:
        shard.append(sample)
        if len(shard) >= size or sum(map(_bytes_of, shard)) >= _SHARD_BYTES:
            yield shard
            shard = []
    if shard:
        yield shard


def _bytes_of(sample: Sample) -> int:
    """What travels there or back. A few tokens give megabytes of logits."""
    return max(sum(array.nbytes for array in sample.arrays), sample.output_bytes)


def _result_of(future: Future[Any]) -> Any:
    try:
        return future.result()
    except (QuantizerError, MemoryError):
        raise
    except Exception as error:
        raise _failure(error) from error


def _failure(error: Exception) -> QuantizerError:
    if isinstance(error, BrokenExecutor):
        return QuantizerError(f"a worker died, and its executor cannot go on: {error}")
    return QuantizerError(f"a worker failed with {type(error).__name__}: {error}")


def _work(token: str, job: Job[Any] | None, parcel: _Parcel) -> Any:
    """Runs in the worker. None asks for the job."""
    running = _own_jobs.get(token) or _visiting_jobs.get(token)
    if running is None:
        if job is None:
            return None
        running = _visiting_jobs.setdefault(token, _Running(job))
        for old in list(_visiting_jobs)[:-_JOBS_REMEMBERED]:
            _visiting_jobs.pop(old, None)
    try:
        function = running.idle.pop()
    except IndexError:
        function = running.job.start()
    entries = {entry.key: entry for entry in entry_points(running.job.model)}
    result = function([Sample(label, entries[key], arrays) for label, key, arrays in parcel])
    running.idle.append(function)
    return result
