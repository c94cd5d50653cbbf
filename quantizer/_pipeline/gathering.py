"""From samples and saved statistics to all that quantizing needs to know about the data."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from quantizer import _graph
from quantizer._calibration import Observer, choose_ranges, observer_for, watched_tensors
from quantizer._data import DataOptions, Sample, SampleStream, is_remark
from quantizer._data.conventions import Convention, conventions_in
from quantizer._evaluation import SampleKeeper
from quantizer._evaluation.stretches import StretchKeeper
from quantizer._graph.state import StatePairs
from quantizer._notices import Notice, code_of
from quantizer._numerics.statistics import Observed
from quantizer._parallel.workers import Workers
from quantizer._pipeline.merging import Part, check_normalizations, extent_of
from quantizer._pipeline.normalization import record_in
from quantizer._pipeline.observing import merge_observers, observe, why_serial
from quantizer._pipeline.progress import with_progress
from quantizer._pipeline.saved import Saved
from quantizer._runtime.control import has_state

KEPT_SAMPLES = {"fast": 32, "default": 128, "max": 512}  # By effort.


@dataclass(frozen=True)
class SeenData:
    samples: list[Sample]  # Those that were kept.
    seen: int
    ignored_files: int
    normalization: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class Calibration(SeenData):
    observed: dict[_graph.Tensor, Observed]


def calibration_for(
    module: _graph.Model,
    stream: SampleStream | None,
    saved: Sequence[Saved],
    *,
    ranges: str,
    keep: int,
    ranges_by_tensor: Mapping[_graph.Tensor, str],
    workers: Workers,
    needs_ranges: bool,
) -> Calibration:
    """`module` is prepared for quantizing. At most `keep` samples are kept for each signature.

    Without `needs_ranges`, as for the weight schemes, the model is not run and nothing is observed.
    """
    methods = [ranges_by_tensor.get(tensor, ranges) for tensor in watched_tensors(module)]
    forms = {module: methods} if needs_ranges else {}
    observers, data = gather(module, forms, stream, saved, keep, workers)
    if len(parts := [part for each in data.samples for part in each.cut_for([module])]) > len(data.samples):
        keeper = SampleKeeper.restored(parts, data.seen, in_order=has_state(module), limit=keep)
        data = replace(data, samples=keeper.samples)
    if worked_out := conventions_in(data.normalization):
        record_in(module, worked_out[0])
    if saved and not data.samples:
        text = "the statistics hold no samples, so the accuracy methods and the final check could not run"
        data.warnings.append(Notice("no-kept-samples", text))
    else:
        data.warnings.extend(
            Notice(
                "few-kept-samples",
                f"{each.origin}: {len(each.samples)} samples were kept, where this effort would use {keep}. "
                f"`quantize calibrate --keep {keep}` keeps enough",
            )
            for each in saved
            if each.summary.lacks_samples(keep)
        )
    return Calibration(observed=choose_ranges(module, observers[0], methods) if forms else {}, **vars(data))


def earlier_conventions(saved: Sequence[Saved], stream: SampleStream | None = None) -> list[Convention]:
    """Those that were worked out for the calibration data, best first. Further data is read alike."""
    lines = [line for each in saved for line in each.summary.normalization]
    return conventions_in([*lines, *(stream.settled() if stream else ())])


def earlier_pairs(saved: Sequence[Saved], stream: SampleStream | None = None) -> StatePairs:
    """Those of the model's state, as far as the calibration data has shown them."""
    return stream.state.pairs if stream else next(filter(None, (each.summary.states for each in saved)), {})


def unused_data_options(reading: DataOptions) -> list[Notice]:
    """The warning, if any, for a run that reads no data."""
    given = [
        f"--{name.replace('_', '-')}"
        for name, value in vars(reading).items()
        if value is not None and value is not False and name != "state"
    ]
    return (
        [Notice("unused-option", f"{', '.join(given)} had no effect, since no data was read")]
        if given
        else []
    )


def gather(
    model: _graph.Model,
    forms: Mapping[_graph.Model, Sequence[str]],
    stream: SampleStream | None,
    saved: Sequence[Saved],
    keep: int,
    workers: Workers,
) -> tuple[list[list[Observer]], SeenData]:
    """Observers for some prepared forms of `model`, each with a range method for each watched tensor.

    The samples behind the statistics count as coming first, in their order, and then those of the stream.
    """
    totals = [[observer_for(method) for method in own] for own in forms.values()]
    in_order = has_state(model)
    keeper = SampleKeeper(in_order=in_order, limit=keep)
    stretches = StretchKeeper(0 if in_order else keep)
    ignored_files, repeats, parts, warnings = 0, 0, [], []
    for each in saved:
        merge_observers(totals, [each.observers(form, methods) for form, methods in forms.items()])
        keeper.merge(SampleKeeper.restored(each.samples, each.summary.seen, in_order=in_order, limit=keep))
        for sample in each.samples:
            if sample.moment and sample.moment.is_in_stretch:
                stretches.add(sample)
        ignored_files += each.summary.ignored_files
        parts.append(Part(each.origin, each.summary.normalization, extent_of(each.samples)))
        # What was said of a part, such as that it has too few samples, may not hold of the whole.
        prefix = f"{each.origin}: " if len(saved) + (stream is not None) > 1 else ""
        warnings += [
            *(Notice(code_of(warning), prefix + warning) for warning in each.summary.warnings),
            *each.warnings,
        ]
    if stream is not None:
        with closing(with_progress(stream, "Calibrating")) as feed:
            merge_observers(totals, observe(forms, stretches.watch(keeper.watch(feed)), workers))
        ignored_files += stream.ignored_files
        parts.append(Part("the data", stream.preparation, stream.extent))
        repeats = stream.repeats
        warnings += stream.warnings()
        if workers.are_asked_for and (reason := why_serial(forms)):
            warnings.append(Notice("ran-in-one-thread", f"calibration ran in one thread, since {reason}"))
    warnings += check_normalizations(parts)
    used = sorted({line for part in parts for line in part.lines}, key=lambda line: (is_remark(line), line))
    seen = keeper.seen - repeats
    samples = stretches.after(keeper.samples, seen)
    return totals, SeenData(samples, seen, ignored_files, used, list(dict.fromkeys(warnings)))
