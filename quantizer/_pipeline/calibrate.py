"""Calibrating once, for every later choice of range method, scheme, target and fallback."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from quantizer import _graph
from quantizer._calibration import EVERY_METHOD, watched_tensors
from quantizer._calibration.fingerprint import fingerprint
from quantizer._calibration.summary import Form, KeptSample, Summary
from quantizer._data import DataOptions, Sample, script_files
from quantizer._errors import DataError
from quantizer._evaluation.keeping import KEPT_BYTES
from quantizer._files import StrPath
from quantizer._notices import Notice, logged
from quantizer._parallel.workers import Workers
from quantizer._pipeline.forms import prepared_forms
from quantizer._pipeline.gathering import earlier_conventions, earlier_pairs, gather, unused_data_options
from quantizer._pipeline.loading import ModelFile
from quantizer._pipeline.samples import open_samples
from quantizer._pipeline.saved import Saved, lasting_names
from quantizer._pipeline.state import Pairing


def calibrate(
    model: ModelFile,
    calib: Any,
    saved: Sequence[Saved],
    reading: DataOptions,
    keep: int,
    target: StrPath | None,
    workers: Workers,
) -> tuple[Summary, list[Path], list[str]]:
    """Also gives the files that were read, and the warnings."""
    if calib is None and not saved:
        raise DataError("give some typical inputs with --calib (calib= in Python), or statistics to merge")
    original, earlier = model.module, earlier_conventions(saved)
    stream = (
        None
        if calib is None
        else open_samples(
            original,
            calib,
            model.reading(reading),
            skip_nonfinite=True,
            earlier=earlier,
            pairs=earlier_pairs(saved),
        )
    )

    forms, left_out = prepared_forms(model, target)
    methods = {form: [EVERY_METHOD] * len(watched_tensors(form)) for form in forms.values()}
    observers, data = gather(original, methods, stream, saved, keep, workers)
    data = replace(data, samples=_storable(data.samples))
    keys = [entry.key for entry in _graph.entry_points(original)]
    summary = Summary(
        fingerprint(original),
        {
            key: Form(_names(form, original), own)
            for (key, form), own in zip(forms.items(), observers, strict=True)
        },
        [
            KeptSample(s.label, keys.index(s.entry.key), s.arrays, s.is_batch, s.count, s.moment)
            for s in data.samples
        ],
        min([keep, *(each.summary.keep for each in saved if each.summary.lacks_samples(keep))]),
        data.seen,
        data.ignored_files,
        data.normalization,
        data.warnings,
        Pairing(original, reading.state_names, earlier_pairs(saved, stream)).pairs,
    )

    warnings = [*data.warnings, *(() if stream else unused_data_options(reading))]
    if left_out and sum(sample.count for sample in data.samples) < data.seen:
        text = (
            f"this model is too large to measure for every target at once. For {', '.join(left_out)}, "
            "give --target to have all of their tensors measured on all samples"
        )
        warnings.append(Notice("targets-left-out", text))
    files = [file for each in (*saved, stream) if each for file in each.files]
    return summary, [*model.sources, *files, *script_files(reading.preprocess)], logged(warnings)


def _names(form: _graph.Model, original: _graph.Model) -> list[str]:
    """Only the original's names are sure to mean the same values in every form."""
    known = set(lasting_names([tensor for graph in original.graphs for tensor in graph.tensors]))
    return [name if name in known else "" for name in lasting_names(watched_tensors(form))]


def _storable(samples: list[Sample]) -> list[Sample]:
    """In a file, each sample has a copy of the arrays that it shares with others."""
    taken, kept = Counter[object](), []
    for sample in samples:
        group = sample.entry.key, sample.moment and sample.moment.is_in_stretch
        if not sample.shared or taken[group] < KEPT_BYTES:
            kept.append(sample)
        taken[group] += sum(array.nbytes for array in sample.arrays)
    return kept
