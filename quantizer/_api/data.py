"""Opening a source of samples for a model."""

import sys
from collections.abc import Generator, Sequence
from typing import Any

from numpy.typing import ArrayLike

from quantizer._data import Normalizer, Sample, SampleStream
from quantizer._formats import input_normalizations
from quantizer._graph import EntryPoint, Model, entry_points


def open_samples(
    model: Model,
    source: Any,
    mean: ArrayLike | None,
    std: ArrayLike | None,
    limit: int | None,
    *,
    entries: Sequence[EntryPoint] | None = None,
    skip_nonfinite: bool = False,
) -> SampleStream:
    inputs = model.graphs[0].inputs
    stated = {inputs[at]: normalization for at, normalization in input_normalizations(model).items() if at < len(inputs)}
    normalizer = Normalizer(mean, std, stated)
    return SampleStream(source, entries or entry_points(model), normalizer, limit, skip_nonfinite=skip_nonfinite)


def with_progress(stream: SampleStream, title: str, *, shown: bool) -> Generator[Sample, None, None]:
    if not shown:
        yield from stream
        return
    from tqdm import tqdm

    samples = iter(stream)
    sample = next(samples, None)  # Data that cannot be used fails here, before any bar is drawn.
    # A log file gets a line now and then, and not one for every redraw.
    is_terminal = sys.stderr.isatty()
    with tqdm(desc=title, total=stream.expected, unit=" samples", mininterval=0.1 if is_terminal else 10, leave=not is_terminal) as bar:
        while sample:
            yield sample
            bar.update(sample.count)
            sample = next(samples, None)
