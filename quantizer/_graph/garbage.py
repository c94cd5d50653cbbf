"""When to collect garbage: rarely in a graph of very many operators, and often beside large weights."""

import ctypes
import gc
import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from quantizer._graph.model import Model

_OPERATORS_PER_SKIPPED_COLLECTION = 20
_WORTH_FREEING = 8_000_000  # Weights.


@contextmanager
def restoring_collector() -> Iterator[None]:
    """Around a function that calls `collect_rarely`."""
    thresholds = gc.get_threshold()
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)


def collect_rarely(model: Model) -> None:
    """Makes the number of full collections about the same for a model of any size. Each walks all of it."""
    young, middle, full = gc.get_threshold()
    operators = sum(1 for _ in model.nodes())
    gc.set_threshold(young, middle, max(full, operators // _OPERATORS_PER_SKIPPED_COLLECTION))


def make_room_for(model: Model) -> None:
    """Before another copy of large weights is made.

    Nodes and tensors hang in cycles, so a dropped graph keeps its weights until a full collection.
    """
    constants = (tensor for graph in model.graphs for tensor in graph.tensors if tensor.is_constant)
    if sum(math.prod(tensor.shape) for tensor in constants) < _WORTH_FREEING:
        return
    gc.collect()
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)  # glibc keeps what was freed in the middle of its heaps.
