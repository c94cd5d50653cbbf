"""Opening a source of samples for a model."""

import sys
from collections.abc import Generator, Sequence
from functools import partial
from typing import Any

from quantizer._api.batch_axis import keeps_rows_apart
from quantizer._api.status import Log
from quantizer._data import DataOptions, Normalizer, Sample, SampleStream
from quantizer._formats import input_normalizations, input_sample_rate
from quantizer._formats.archive import class_names
from quantizer._graph import EntryPoint, Model, entry_points
from quantizer._text import counted


def open_samples(
    model: Model,
    source: Any,
    options: DataOptions | None = None,
    *,
    entries: Sequence[EntryPoint] | None = None,
    skip_nonfinite: bool = False,
    with_labels: bool = False,
) -> SampleStream:
    """With `skip_nonfinite` and without labels, the samples are checked as calibration data."""
    options = (options or DataOptions()).with_stated_rate(input_sample_rate(model))
    entries, by_position = entries or entry_points(model), input_normalizations(model)
    main = [entry.inputs for entry in entries if entry.key == entry_points(model)[0].key]
    stated = {
        port.tensor: by_position[at] for ports in main for at, port in enumerate(ports) if at in by_position
    }
    normalizer = Normalizer(options.mean, options.std, stated)
    classes = class_names(model.archive) if with_labels else None
    batch_test = partial(keeps_rows_apart, model)
    return SampleStream(
        source, entries, normalizer, options, batch_test, skip_nonfinite=skip_nonfinite, class_names=classes
    )


def with_progress(stream: SampleStream, title: str, *, shown: bool) -> Generator[Sample, None, None]:
    """A bar on a terminal. A log gets a line now and then, and none if the data is refused at once."""
    from tqdm import tqdm

    log, done = Log(shown=shown), 0
    with tqdm(desc=title, unit=" samples", leave=False, disable=log.is_on or not shown) as bar:
        for sample in stream:
            yield sample
            done += sample.count
            bar.total = stream.expected
            bar.update(sample.count)
            log.now_and_then(f"{title}: {done} of {stream.expected or '?'} samples")
    if log.is_on:
        print(f"{title}: {counted(done, 'sample')} done", file=sys.stderr)
