"""Keeps NumPy's linear algebra to the calling thread.

We run two threads of our own. Beside those, the idle ones of BLAS spin and can double the time of a run.
Their number also changes the order of sums, and with it the bytes of the file.
"""

import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

from quantizer._graph import Model

_MOST_WEIGHTS = 2**24  # The matrices of a larger model are worth all cores.

_lock, _limit, _users = threading.Lock(), ExitStack(), list[object]()


@cache
def _libraries() -> Any:
    from threadpoolctl import ThreadpoolController

    return ThreadpoolController()


@contextmanager
def serial_blas(model: Model) -> Iterator[None]:
    """The setting is the whole process's. So of calls that overlap, the last one to end restores it."""
    if (
        sum(math.prod(t.shape) for graph in model.graphs for t in graph.tensors if t.is_constant)
        > _MOST_WEIGHTS
    ):
        yield
        return
    with _lock:
        if not _users:
            _limit.enter_context(_libraries().limit(limits=1, user_api="blas"))
        _users.append(model)
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            if not _users:
                _limit.close()
