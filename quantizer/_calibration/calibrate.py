"""Running the float model on samples, with an observer on every float tensor."""

from collections.abc import Sequence
from functools import partial

from quantizer._calibration.methods import choose_range, observer_for
from quantizer._calibration.observers import Observer
from quantizer._data import Sample
from quantizer._errors import ModelError
from quantizer._graph import Model, Tensor, entry_points
from quantizer._numerics import Array, DType
from quantizer._numerics.statistics import Observed
from quantizer._ops.recurrent import inner_tensors
from quantizer._passes import mark_dequantization
from quantizer._runtime import Executor
from quantizer._runtime.constants import is_static, static_value
from quantizer._runtime.litert import lending_backend
from quantizer._runtime.recurrent import ShowingBackend


def _floats(model: Model) -> list[Tensor]:
    """In an order that survives writing the model and reading it again."""
    mark_dequantization(model)
    tensors = [tensor for graph in model.graphs for tensor in graph.inputs]
    tensors += [tensor for node in model.nodes() for tensor in node.outputs]
    tensors += [tensor for node in model.nodes() for tensor in inner_tensors(node)]
    return [t for t in dict.fromkeys(tensors) if t.dtype is DType.FLOAT32 and not t.is_constant]


def watched_tensors(model: Model) -> list[Tensor]:
    """Those that depend on the samples. Lists of observers and of methods are in this order."""
    return [tensor for tensor in _floats(model) if not is_static(tensor)]


class Calibrator:
    """For one thread at a time. Resource variables carry over between samples, and between calls."""

    def __init__(self, model: Model, methods: Sequence[str]) -> None:
        self._methods = methods
        self._observers = [observer_for(method) for method in methods]
        watchers = {tensor: partial(self._show, at) for at, tensor in enumerate(watched_tensors(model))}
        executor = Executor(model, [ShowingBackend(watchers), lending_backend(model)], dict(watchers))
        self._runners = {entry.key: executor.runner(entry) for entry in entry_points(model)}

    def add(self, sample: Sample) -> None:
        try:
            self._runners[sample.entry.key](sample.arrays)
        except ModelError as error:
            raise ModelError(f"{error} (on {sample.label})") from error
        for observer in self._observers:
            observer.end_sample()

    def take(self) -> list[Observer]:
        """What was observed since the last call."""
        taken, self._observers = self._observers, [observer_for(method) for method in self._methods]
        for histogram in filter(None, (observer.histogram for observer in taken)):
            histogram.settle()
        return taken

    def _show(self, at: int, values: Array) -> None:
        self._observers[at].observe(values)


def choose_ranges(
    model: Model, observers: Sequence[Observer], methods: Sequence[str]
) -> dict[Tensor, Observed]:
    """Tensors that no sample reached are left out."""
    observed = {
        tensor: choose_range(observer, method)
        for tensor, observer, method in zip(watched_tensors(model), observers, methods, strict=True)
        if observer.is_reached
    }
    for tensor in filter(is_static, _floats(model)):
        observer = Observer()
        observer.observe(static_value(tensor))
        observer.end_sample()
        observed[tensor] = choose_range(observer, "minmax")
    return observed
