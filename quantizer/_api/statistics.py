"""Calibrating once, for every later choice of range method, scheme, target and fallback."""

from concurrent.futures import Executor
from numbers import Integral
from typing import Any

from numpy.typing import ArrayLike

from quantizer import _graph
from quantizer._api.building import refuse_if_quantized
from quantizer._api.calibration import KEPT_SAMPLES, earlier_conventions, gather, unused_data_options
from quantizer._api.data import open_samples
from quantizer._api.forms import prepared_forms
from quantizer._api.model import ModelSource, load
from quantizer._api.saved import Statistics, StatisticsSource, lasting_names, open_statistics
from quantizer._api.settings import profile_files
from quantizer._api.workers import Workers
from quantizer._calibration import EVERY_METHOD, watched_tensors
from quantizer._calibration.fingerprint import fingerprint
from quantizer._calibration.summary import Form, KeptSample, Summary
from quantizer._data import Column, Columns, DataOptions, Preprocess, script_files
from quantizer._errors import DataError, OptionError
from quantizer._files import StrPath


def calibrate(
    model: ModelSource,
    calib: Any = None,
    *,
    stats: StatisticsSource | None = None,
    keep: int = KEPT_SAMPLES["default"],
    target: StrPath | None = None,
    mean: ArrayLike | None = None,
    std: ArrayLike | None = None,
    samples: int | None = None,
    resize: str | None = None,
    bgr: bool = False,
    preprocess: Preprocess | None = None,
    sample_rate: int | None = None,
    columns: Columns | None = None,
    label_column: Column | None = None,
    white_level: float | None = None,
    jobs: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    progress: bool = False,
) -> Statistics:
    """Run a float model on samples, and gather what `quantize(model, stats=...)` needs in place of them.

    The result holds up to `keep` of the samples themselves, for the accuracy methods. Pass `keep=0` if
    the data must not be passed on. Earlier `stats` are merged in. The result serves every target.
    `target` names the one target or profile whose rewrites are to be measured on all samples.
    """
    workers = Workers(jobs, executor, scheduler)
    if not isinstance(keep, Integral) or keep < 0:
        raise OptionError(f"keep must be a whole number of at least 0, not {keep!r}")
    loaded = load(model)
    original = loaded._graphs
    refuse_if_quantized(original)
    saved = open_statistics(stats, original)
    if calib is None and not saved:
        raise DataError("give some typical inputs with --calib (calib= in Python), or statistics to merge")
    reading = DataOptions(
        mean, std, samples, resize, bgr, preprocess, sample_rate, columns, label_column, white_level
    )
    earlier = earlier_conventions(saved)
    stream = (
        None
        if calib is None
        else open_samples(original, calib, reading, skip_nonfinite=True, earlier=earlier)
    )

    forms, left_out = prepared_forms(loaded, target)
    methods = {form: [EVERY_METHOD] * len(watched_tensors(form)) for form in forms.values()}
    observers, data = gather(original, methods, stream, saved, int(keep), workers, progress)
    keys = [entry.key for entry in _graph.entry_points(original)]
    summary = Summary(
        fingerprint(original),
        {
            key: Form(_names(form, original), own)
            for (key, form), own in zip(forms.items(), observers, strict=True)
        },
        [KeptSample(s.label, keys.index(s.entry.key), s.arrays, s.is_batch, s.count) for s in data.samples],
        min([int(keep), *(each.summary.keep for each in saved if each.summary.lacks_samples(keep))]),
        data.seen,
        data.ignored_files,
        data.normalization,
        data.warnings,
    )
    inputs = [*loaded._sources, *(stream.files if stream else ()), *(f for each in saved for f in each.files)]
    statistics = Statistics(summary, [*inputs, *profile_files(target), *script_files(preprocess)])
    statistics.warnings += [] if stream else unused_data_options(reading)
    if left_out and statistics.kept_samples < statistics.samples:
        statistics.warnings.append(
            f"this model is too large to measure for every target at once. For {', '.join(left_out)}, "
            "give --target to have all of their tensors measured on all samples"
        )
    return statistics


def _names(form: _graph.Model, original: _graph.Model) -> list[str]:
    """Only the original's names are sure to mean the same values in every form."""
    known = set(lasting_names([tensor for graph in original.graphs for tensor in graph.tensors]))
    return [name if name in known else "" for name in lasting_names(watched_tensors(form))]
