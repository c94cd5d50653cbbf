"""Saved statistics, checked against a model and tied to its tensors again."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from quantizer import _graph
from quantizer._calibration import EVERY_METHOD, Observer, observer_for, watched_tensors
from quantizer._calibration.fingerprint import fingerprint
from quantizer._calibration.summary import Summary
from quantizer._data import Sample
from quantizer._errors import DataError
from quantizer._graph.state import StatePair
from quantizer._notices import Notice
from quantizer._numerics import Array
from quantizer._ops.recurrent import inner_tensors
from quantizer._parallel.workers import Workers
from quantizer._pipeline.observing import observe
from quantizer._text import counted, printable


class Saved:
    """One source of statistics that is known to be of this model."""

    def __init__(self, summary: Summary, origin: str, files: Sequence[Path], original: _graph.Model) -> None:
        self.summary, self.origin, self.files = summary, origin, files
        theirs, ours = self.summary.model, fingerprint(original)
        if theirs != ours:
            other = "another graph" if theirs.structure != ours.structure else "this graph with other weights"
            raise DataError(f"{self.origin}: made for {other}. Run `quantize calibrate` on this model")
        self.samples = self._tied_samples(_graph.entry_points(original))
        self.warnings: list[str] = []

    def observers(self, form: _graph.Model, methods: Sequence[str]) -> list[Observer]:
        """For the watched tensors of the model as it is prepared now."""
        known = self.summary.forms.get(fingerprint(form))
        if known and len(known.observers) == len(methods):
            return known.observers
        # It was prepared otherwise, for a target that was not measured or by another release.
        kept = sum(sample.count for sample in self.samples)
        if kept == self.summary.seen and {"moving-average", EVERY_METHOD}.isdisjoint(methods):
            return observe({form: methods}, self.samples, Workers())[0]
        found = self._by_name(form)
        if all(found):
            return list(filter(None, found))
        missing = f"{counted(found.count(None), 'tensor')} that these settings add to the model"
        remedy = "`quantize calibrate` with the same --target measures them on all samples"
        if not kept:
            inner = {tensor for node in form.nodes() for tensor in inner_tensors(node)}
            if all(saved or t in inner for saved, t in zip(found, watched_tensors(form), strict=True)):
                text = (
                    f"{self.origin} has no ranges for the state of fused recurrent layers, so they stay float"
                )
                self.warnings.append(Notice("no-kept-samples", f"{text}. Run `quantize calibrate` again"))
                return [saved or observer_for(method) for saved, method in zip(found, methods, strict=True)]
            raise DataError(f"{self.origin}: no statistics for {missing}, and no samples either. {remedy}")
        text = f"{self.origin}: {missing} were measured on the {kept} kept samples. {remedy}"
        self.warnings.append(Notice("measured-on-kept-samples", text))
        (fresh,) = observe({form: methods}, self.samples, Workers())
        return [saved or new for saved, new in zip(found, fresh, strict=True)]

    def _by_name(self, form: _graph.Model) -> list[Observer | None]:
        """A name keeps standing for the same values through every rewrite."""
        by_name = {
            name: observer
            for each in reversed(self.summary.forms.values())
            for name, observer in zip(each.names, each.observers, strict=True)
            if name
        }
        return [by_name.get(name) for name in lasting_names(watched_tensors(form))]

    def _tied_samples(self, entries: list[_graph.EntryPoint]) -> list[Sample]:
        by_key = {entry.key: entry for entry in entries}
        states = [(by_key.get(key), pairs) for key, pairs in self.summary.states.items()]
        states += [
            (e, s.moment.pairs) for s in self.summary.samples if s.moment for e in entries[s.entry :][:1]
        ]
        if not all(entry and _has_ends(entry, pair) for entry, pairs in states for pair in pairs):
            raise DataError(f"{self.origin} is damaged: a state in it does not fit the model")
        samples = []
        for kept in self.summary.samples:
            ports = entries[kept.entry].inputs if kept.entry < len(entries) else None
            if ports is None or len(ports) != len(kept.arrays) or not all(map(_fits, ports, kept.arrays)):
                raise DataError(f"{self.origin} is damaged: a sample in it does not fit the model")
            samples.append(
                Sample(
                    kept.label, entries[kept.entry], kept.arrays, kept.is_batch, kept.size, moment=kept.moment
                )
            )
        return samples


def _has_ends(entry: _graph.EntryPoint, pair: StatePair) -> bool:
    return pair.input in (None, *range(len(entry.inputs))) and pair.output in (
        None,
        *range(len(entry.outputs)),
    )


def _fits(port: _graph.Port, values: Array) -> bool:
    return port.accepts(values.shape) and values.dtype == port.tensor.dtype.numpy


def lasting_names(tensors: Sequence[_graph.Tensor]) -> list[str]:
    """As a file can hold them. Empty where a name is not unique."""
    names = [printable(tensor.name) for tensor in tensors]
    counts = Counter(names)
    return [name if counts[name] == 1 else "" for name in names]
