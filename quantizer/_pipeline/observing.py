"""One pass over the samples for several forms of a model, in as many threads or processes as there are."""

import gc
import math
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from quantizer._calibration import Calibrator, Observer, observer_for, watched_tensors
from quantizer._data import Sample
from quantizer._formats import Content, read_model, write_model
from quantizer._graph import Model
from quantizer._parallel.shards import run_shards
from quantizer._parallel.workers import Workers, usable_cores
from quantizer._runtime.control import has_state

BYTES_FOR_OBSERVING = 600_000_000  # Beyond it, no thread and no form is added unless the user asks.
_THREADS_BY_DEFAULT = 8
_WORTH_COLLECTING = 2**25  # Bytes. A collection can take longer than a small model's whole calibration.
_WORTH_A_THREAD = 1e6  # Bytes of activations. Below this the time goes to Python, which threads do not help.


@dataclass
class _Observing:
    forms: Sequence[Model]
    methods: Sequence[Sequence[str]]  # For each form's watched tensors.

    @property
    def model(self) -> Model:
        return self.forms[0]

    def start(self) -> Callable[[Iterable[Sample]], list[list[Observer]]]:
        # Copies, since running a model rewrites its marks.
        calibrators = [
            Calibrator(form.copy(), own) for form, own in zip(self.forms, self.methods, strict=True)
        ]

        def observe(samples: Iterable[Sample]) -> list[list[Observer]]:
            for sample in samples:
                for calibrator, form in zip(calibrators, self.forms, strict=True):
                    for part in sample.cut_for([form]):
                        calibrator.add(part)
            return [calibrator.take() for calibrator in calibrators]

        return observe

    @cached_property
    def _files(self) -> list[Content]:
        return [write_model(form) for form in self.forms]

    def __reduce__(self) -> tuple[Any, ...]:
        return _from_files, (self._files, self.methods)


def _from_files(files: list[Content], methods: Sequence[Sequence[str]]) -> _Observing:
    return _Observing([read_model(content) for content in files], methods)


def why_serial(forms: Mapping[Model, Sequence[str]]) -> str | None:
    if any(map(has_state, forms)):
        return "the model keeps state between samples"
    if any("moving-average" in methods for methods in forms.values()):
        return "a moving average depends on the order of the samples"
    return None


def observe(
    forms: Mapping[Model, Sequence[str]], samples: Iterable[Sample], workers: Workers
) -> list[list[Observer]]:
    """Reads all the samples, even if there is no form to run them on."""
    if not forms:
        deque(samples, maxlen=0)
        return []
    job = _Observing(list(forms), list(forms.values()))
    with (Workers(1) if why_serial(forms) else workers).pool(_default_jobs(job.forms)) as pool:
        if pool is None:
            totals = job.start()(samples)
        else:
            totals = [[observer_for(method) for method in own] for own in job.methods]
            for _, parts in run_shards(job, samples, pool):
                merge_observers(totals, parts)
    if bytes_to_observe(job.forms) > _WORTH_COLLECTING:
        gc.collect()  # The interpreters hang in cycles, and what follows needs their memory.
    return totals


def merge_observers(totals: list[list[Observer]], later: Sequence[Sequence[Observer]]) -> None:
    for observers, parts in zip(totals, later, strict=True):
        for observer, part in zip(observers, parts, strict=True):
            observer.merge(part)


def bytes_to_observe(forms: Collection[Model]) -> int:
    """In one thread, which holds the weights and every activation twice."""
    tensors = (tensor for form in forms for graph in form.graphs for tensor in graph.tensors)
    return 2 * (sum(t.buffer.bytes.size for t in tensors if t.buffer) + sum(map(_activation_bytes, forms)))


def _activation_bytes(form: Model) -> int:
    return sum(4 * math.prod(tensor.shape) for tensor in watched_tensors(form))


def _default_jobs(forms: Sequence[Model]) -> int:
    if _activation_bytes(forms[0]) < _WORTH_A_THREAD:
        return 1
    return max(min(usable_cores(), _THREADS_BY_DEFAULT, BYTES_FOR_OBSERVING // bytes_to_observe(forms)), 1)
