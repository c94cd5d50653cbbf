"""Where samples are run: in threads of our own, on the caller's executor, or on a Dask cluster."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from numbers import Integral
from typing import Any, NamedTuple

from quantizer._errors import OptionError, QuantizerError

_SECONDS_TO_CONNECT, _SECONDS_FOR_A_WORKER = 10, 60
# Small shards end together. Large ones make up for the journey to another process.
_NEARBY_SHARD, _DISTANT_SHARD = 4, 16

_Submit = Callable[..., Future[Any]]


class Pool(NamedTuple):
    submit: _Submit
    width: int  # How many shards it works on at once.
    shard_size: int


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@dataclass(frozen=True)
class Workers:
    """With an executor or a scheduler, `jobs` says how many of its workers to keep busy."""

    jobs: int | None = None
    executor: Executor | None = None
    scheduler: str | None = None

    def __post_init__(self) -> None:
        jobs: object = self.jobs
        if jobs is not None and not (isinstance(jobs, Integral) and int(jobs) >= 1):
            raise OptionError(f"jobs must be a whole number of at least 1, not {jobs!r}")
        if self.executor is not None and self.scheduler is not None:
            raise OptionError("give executor or scheduler, not both")
        if self.executor is not None and not hasattr(self.executor, "submit"):
            raise OptionError(f"executor must be a concurrent.futures executor, not {self.executor!r}")
        if self.scheduler is not None and not (isinstance(self.scheduler, str) and self.scheduler.strip()):
            raise OptionError(f"scheduler must be an address such as tcp://HOST:8786, not {self.scheduler!r}")

    @property
    def are_asked_for(self) -> bool:
        return (self.jobs or 1) > 1 or self.executor is not None or self.scheduler is not None

    @contextmanager
    def pool(self, default_jobs: int) -> Iterator[Pool | None]:
        """None stands for the caller's own thread."""
        if self.scheduler is not None:
            with _cluster(self.scheduler) as (submit, threads):
                yield Pool(submit, self.jobs or threads, _DISTANT_SHARD)
        elif self.executor is not None:
            # The standard executors tell their size in no public way.
            width = self.jobs or getattr(self.executor, "_max_workers", None) or usable_cores()
            yield Pool(self.executor.submit, width, _DISTANT_SHARD)
        elif (jobs := int(self.jobs or default_jobs)) > 1:
            with ThreadPoolExecutor(jobs) as executor:  # LiteRT, NumPy and our kernels release the GIL.
                yield Pool(executor.submit, jobs, _NEARBY_SHARD)
        else:
            yield None


@contextmanager
def _cluster(address: str) -> Iterator[tuple[_Submit, int]]:
    try:
        dask = import_module("distributed")
    except ImportError as error:
        raise QuantizerError("--scheduler needs Dask: pip install 'tflite-quantizer[dask]'") from error
    try:
        client = dask.Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except (OSError, ValueError) as error:
        raise QuantizerError(f"cannot reach the Dask scheduler at {address}: {error}") from error
    with client:
        try:
            client.wait_for_workers(1, timeout=_SECONDS_FOR_A_WORKER)
        except TimeoutError as error:
            raise QuantizerError(f"the Dask scheduler at {address} has no workers") from error
        # Not `get_executor()`, which fails if a worker dies just as its result is being fetched.
        yield partial(client.submit, pure=False), max(sum(client.nthreads().values()), 1)
