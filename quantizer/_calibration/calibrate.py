"""Running the float model on every sample, with an observer on every float tensor."""

from collections.abc import Iterable

from quantizer._calibration.observers import RANGE_METHODS
from quantizer._data import Sample
from quantizer._errors import ModelError
from quantizer._graph import Model, Tensor, entry_points
from quantizer._numerics import DType
from quantizer._numerics.statistics import Observed
from quantizer._runtime import Executor, LiteRTBackend


def calibrate(model: Model, samples: Iterable[Sample], method: str) -> dict[Tensor, Observed]:
    """Tensors that no sample reached are left out. Resource variables carry over between samples."""
    observers = {
        tensor: RANGE_METHODS[method]()
        for graph in model.graphs
        for tensor in graph.tensors
        if tensor.dtype is DType.FLOAT32 and not tensor.is_constant
    }
    executor = Executor(
        model,
        [LiteRTBackend(forgetful=True)],
        {tensor: observer.observe for tensor, observer in observers.items()},
    )
    runners = {entry.key: executor.runner(entry) for entry in entry_points(model)}
    for sample in samples:
        try:
            runners[sample.entry.key](sample.arrays)
        except ModelError as error:
            raise ModelError(f"{error} (on {sample.label})") from error
        for observer in observers.values():
            observer.end_sample()
    return {tensor: result for tensor, observer in observers.items() if (result := observer.result())}
