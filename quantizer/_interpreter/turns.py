"""Two threads that take turns with the samples, each with an interpreter of its own."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import starmap
from typing import TypeVar

import numpy as np

from quantizer._data import Sample

_Result = TypeVar("_Result")


def in_turns(
    workers: Sequence[Callable[[int, Sample], _Result]], samples: Sequence[Sample]
) -> Iterator[_Result]:
    """In the order of the samples. There are one or two workers, which also get the sample's number."""
    if len(workers) == 1:
        yield from starmap(workers[0], enumerate(samples))
        return
    with ThreadPoolExecutor(1, initializer=np.seterr, initargs=("ignore",)) as helper:
        later = [helper.submit(workers[1], 1, each) for each in samples[1:2]]
        for number in range(0, len(samples), 2):
            # The helper's next sample is already waiting, so that it need not wait for this thread.
            later += [
                helper.submit(workers[1], number + 3, each) for each in samples[number + 3 : number + 4]
            ]
            yield workers[0](number, samples[number])
            if later:
                yield later.pop(0).result()
