"""Opening a source of samples for a model."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from quantizer._data import DataOptions, Normalizer, SampleStream
from quantizer._data.conventions import Convention
from quantizer._data.text.stream import TextStream
from quantizer._data.text.texts import refuse_text, texts_in
from quantizer._data.text_inputs import text_inputs
from quantizer._formats import input_normalizations, input_sample_rate
from quantizer._formats.archive import class_names
from quantizer._graph import EntryPoint, Model, entry_points
from quantizer._graph.state import StatePairs
from quantizer._pipeline.batch_axis import keeps_rows_apart
from quantizer._pipeline.feedback import Feedback
from quantizer._pipeline.normalization import choose_normalization
from quantizer._pipeline.state import Pairing
from quantizer._pipeline.views import Views


def open_samples(
    model: Model,
    source: Any,
    options: DataOptions | None = None,
    *,
    entries: Sequence[EntryPoint] | None = None,
    skip_nonfinite: bool = False,
    with_labels: bool = False,
    earlier: Sequence[Convention] = (),
    pairs: StatePairs | None = None,
    runs_model: bool = True,
) -> SampleStream:
    """With `skip_nonfinite` and without labels, the samples are checked as calibration data.

    `earlier` are the conventions that were worked out for this model on other data, which then hold here too.
    So do the `pairs` of its state. Without `runs_model`, the caller hands that state on itself.
    """
    options = (options or DataOptions()).with_stated_rate(input_sample_rate(model))
    entries, by_position = entries or entry_points(model), input_normalizations(model)
    main = [entry.inputs for entry in entries if entry.key == entry_points(model)[0].key]
    stated = {
        port.tensor: Convention(tuple(by_position[at][0]), tuple(by_position[at][1]))
        for ports in main
        for at, port in enumerate(ports)
        if at in by_position and _is_usable(*by_position[at])
    }
    normalizer = Normalizer(options, stated, partial(choose_normalization, model, earlier))
    classes = class_names(model.archive) if with_labels else None
    batch_test = partial(keeps_rows_apart, model)
    pairing = Pairing(model, options.state_names, pairs)
    texts, source = (None, source) if options.tokenizer is None else texts_in(source)
    # Text is scored in whole sequences, in which each model has its own cache.
    state = Feedback(model, entries, pairing, runs_model=runs_model and not (texts and with_labels))
    parts = entries, normalizer, options, batch_test, Views(entries, pairing), state
    if texts:
        return TextStream(texts, *parts, skip_nonfinite=skip_nonfinite, class_names=classes)
    if any(map(text_inputs, entries)) and options.preprocess is None:
        refuse_text(source)
    return SampleStream(source, *parts, skip_nonfinite=skip_nonfinite, class_names=classes)


def _is_usable(mean: Sequence[float], std: Sequence[float]) -> bool:
    """Metadata may hold placeholders."""
    return all(std) and all(map(math.isfinite, (*mean, *std))) and len({len(mean), len(std), 1}) <= 2
