"""From samples and saved statistics to all that quantizing needs to know about the data."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from quantizer import _graph
from quantizer._api.data import with_progress
from quantizer._api.merging import Part, check_normalizations, extent_of
from quantizer._api.normalization import record_in
from quantizer._api.observing import merge_observers, observe, why_serial
from quantizer._api.saved import Saved
from quantizer._api.workers import Workers
from quantizer._calibration import Observer, choose_ranges, observer_for, watched_tensors
from quantizer._data import DataOptions, Sample, SampleStream, is_remark
from quantizer._data.conventions import Convention, conventions_in
from quantizer._evaluation import SampleKeeper
from quantizer._numerics.statistics import Observed
from quantizer._runtime.control import has_state

KEPT_SAMPLES = {"fast": 32, "default": 128, "max": 512}  # By effort.


@dataclass(frozen=True)
class SeenData:
    samples: list[Sample]  # By the hash of their content. For a model with state, the first ones.
    seen: int
    ignored_files: int
    normalization: list[str]
    warnings: list[str]


@dataclass(frozen=True)
class Calibration(SeenData):
    observed: dict[_graph.Tensor, Observed]


def calibration_for(
    graphs: _graph.Model,
    stream: SampleStream | None,
    saved: Sequence[Saved],
    *,
    ranges: str,
    keep: int,
    progress: bool,
    ranges_by_tensor: Mapping[_graph.Tensor, str],
    workers: Workers,
    needs_ranges: bool,
) -> Calibration:
    """`graphs` are prepared for quantizing. At most `keep` samples are kept for each signature.

    Without `needs_ranges`, as for the weight schemes, the model is not run and nothing is observed.
    """
    methods = [ranges_by_tensor.get(tensor, ranges) for tensor in watched_tensors(graphs)]
    forms = {graphs: methods} if needs_ranges else {}
    observers, data = gather(graphs, forms, stream, saved, keep, workers, progress)
    if len(parts := [part for each in data.samples for part in each.cut_for([graphs])]) > len(data.samples):
        keeper = SampleKeeper.restored(parts, data.seen, in_order=has_state(graphs), limit=keep)
        data = replace(data, samples=keeper.samples)
    if worked_out := conventions_in(data.normalization):
        record_in(graphs, worked_out[0])
    if saved and not data.samples:
        data.warnings.append(
            "the statistics hold no samples, so the accuracy methods and the final check could not run"
        )
    else:
        data.warnings.extend(
            f"{each.origin}: {len(each.samples)} samples were kept, where this effort would use {keep}. "
            f"`quantize calibrate --keep {keep}` keeps enough"
            for each in saved
            if each.summary.lacks_samples(keep)
        )
    return Calibration(observed=choose_ranges(graphs, observers[0], methods) if forms else {}, **vars(data))


def earlier_conventions(saved: Sequence[Saved], stream: SampleStream | None = None) -> list[Convention]:
    """Those that were worked out for the calibration data, best first. Further data is read alike."""
    lines = [line for each in saved for line in each.summary.normalization]
    return conventions_in([*lines, *(stream.settled() if stream else ())])


def unused_data_options(reading: DataOptions) -> list[str]:
    """The warning, if any, for a run that reads no data."""
    given = [
        f"--{name.replace('_', '-')}"
        for name, value in vars(reading).items()
        if value is not None and value is not False
    ]
    return [f"{', '.join(given)} had no effect, since no data was read"] if given else []


def gather(
    model: _graph.Model,
    forms: Mapping[_graph.Model, Sequence[str]],
    stream: SampleStream | None,
    saved: Sequence[Saved],
    keep: int,
    workers: Workers,
    progress: bool,
) -> tuple[list[list[Observer]], SeenData]:
    """Observers for some prepared forms of `model`, each with a range method for each watched tensor.

    The samples behind the statistics count as coming first, in their order, and then those of the stream.
    """
    totals = [[observer_for(method) for method in own] for own in forms.values()]
    in_order = has_state(model)
    keeper = SampleKeeper(in_order=in_order, limit=keep)
    ignored_files, repeats, parts, warnings = 0, 0, [], []
    for each in saved:
        merge_observers(totals, [each.observers(form, methods) for form, methods in forms.items()])
        keeper.merge(SampleKeeper.restored(each.samples, each.summary.seen, in_order=in_order, limit=keep))
        ignored_files += each.summary.ignored_files
        parts.append(Part(each.origin, each.summary.normalization, extent_of(each.samples)))
        # What was said of a part, such as that it has too few samples, may not hold of the whole.
        prefix = f"{each.origin}: " if len(saved) + (stream is not None) > 1 else ""
        warnings += [*(prefix + warning for warning in each.summary.warnings), *each.warnings]
    if stream is not None:
        with closing(with_progress(stream, "Calibrating", shown=progress)) as feed:
            merge_observers(totals, observe(forms, keeper.watch(feed), workers))
        ignored_files += stream.ignored_files
        parts.append(Part("the data", stream.preparation, stream.extent))
        repeats = stream.repeats
        warnings += stream.warnings()
        if workers.are_asked_for and (reason := why_serial(forms)):
            warnings.append(f"calibration ran in one thread, since {reason}")
    warnings += check_normalizations(parts)
    used = sorted({line for part in parts for line in part.lines}, key=lambda line: (is_remark(line), line))
    seen = keeper.seen - repeats
    return totals, SeenData(keeper.samples, seen, ignored_files, used, list(dict.fromkeys(warnings)))
