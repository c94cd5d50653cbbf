"""Runs a float model and its quantized models on a stream of samples, and gives the outputs in order."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any

from quantizer import _graph
from quantizer._data import Sample
from quantizer._evaluation import Runner
from quantizer._evaluation.detection.naming import TaskChoice
from quantizer._formats import Content
from quantizer._numerics import Array
from quantizer._parallel.shards import run_shards
from quantizer._parallel.workers import Workers
from quantizer._pipeline.loading import ModelFile, reference_runner
from quantizer._runtime import DEVICES
from quantizer._runtime.control import has_state

Outputs = list[list[Array]]  # Of each model for one sample, with the inner tensors that the judge needs.

_SAMPLES_IN_FLIGHT = 4
_BYTES_IN_FLIGHT = 2**26  # Of each model's outputs. The logits of one sample may be more.


def open_runners(models: Sequence[ModelFile], device: str, task: TaskChoice | None = None) -> list[Runner]:
    """The float model comes first."""
    others = (Runner(each.module.copy(), each.content, device) for each in models[1:])
    # Only the quantized models go to a simulated target.
    return [reference_runner(models[0], device if device in DEVICES else "cpu", task), *others]


def run_models(
    models: Sequence[ModelFile],
    runners: Sequence[Runner],
    device: str,
    samples: Iterable[Sample],
    workers: Workers,
) -> Iterator[tuple[Sample, Outputs]]:
    rest = iter(samples)
    first = list(islice(rest, 2))  # The data may show a state only in its second sample.
    samples, is_in_order = chain(first, rest), any(sample.moment for sample in first)
    if workers.jobs == 1 and not workers.are_asked_for:
        yield from ((sample, [runner.run_to_judge(sample) for runner in runners]) for sample in samples)
    elif not workers.are_asked_for or is_in_order or any(has_state(runner.model) for runner in runners):
        yield from _side_by_side(runners, samples)
    else:
        with workers.pool(default_jobs=1) as pool:
            assert pool is not None
            for shard, results in run_shards(_Running(models, device, [runners]), samples, pool):
                yield from zip(shard, results, strict=True)


@dataclass
class _Running:
    models: Sequence[ModelFile]
    device: str
    opened: list[Sequence[Runner]] = field(default_factory=list)  # Ready for a thread of this process.

    @property
    def model(self) -> _graph.Model:
        return self.models[0].module

    def start(self) -> Callable[[Sequence[Sample]], list[Outputs]]:
        try:
            runners = self.opened.pop()
        except IndexError:
            runners = open_runners(self.models, self.device)
        return lambda samples: [[runner.run_to_judge(sample) for runner in runners] for sample in samples]

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_files, ([model.content for model in self.models], self.device)


def _from_files(files: list[Content], device: str) -> _Running:
    return _Running([ModelFile(content) for content in files], device)


def _side_by_side(runners: Sequence[Runner], samples: Iterable[Sample]) -> Iterator[tuple[Sample, Outputs]]:
    """Each model has one thread, which keeps the order of its samples, while this one reads ahead."""
    with ExitStack() as stack:
        threads = [stack.enter_context(ThreadPoolExecutor(1)) for _ in runners]
        pending: deque[tuple[Sample, list[Future[list[Array]]]]] = deque()
        for sample in samples:
            futures = [
                thread.submit(each.run_to_judge, sample)
                for thread, each in zip(threads, runners, strict=True)
            ]
            pending.append((sample, futures))
            while len(pending) > min(_SAMPLES_IN_FLIGHT, _BYTES_IN_FLIGHT // max(sample.output_bytes, 1)):
                done, futures = pending.popleft()
                yield done, [future.result() for future in futures]
        for done, futures in pending:
            yield done, [future.result() for future in futures]
