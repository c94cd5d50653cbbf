"""Gives each sample of a stream its state, by running the float model along the sequence."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from quantizer._data import Sample
from quantizer._data.fitting import sample_shape
from quantizer._data.sequences import Moment
from quantizer._data.text_inputs import text_inputs
from quantizer._errors import DataError, ModelError
from quantizer._evaluation.runner import encoded, real_values
from quantizer._formats import write_model
from quantizer._graph import EntryPoint, Model, Port, entry_points
from quantizer._graph.interface import shape_fits
from quantizer._graph.state import StatePairs
from quantizer._notices import Notice
from quantizer._numerics import Array
from quantizer._passes import prepare_as_reference
from quantizer._passes.state_pairs import can_feed
from quantizer._pipeline.state import Pairing, in_words, names_of
from quantizer._runtime import Engine, Executor, LiteRTBackend, LiteRTEngine
from quantizer._runtime.partition import Step

_SAMPLES_SEARCHED = 4  # For pairs that only the data shows.


@dataclass
class _Sequence:
    number: int
    first_key: str | None  # Of the signature that began it.
    last_key: str | None
    last_place: tuple[int, int]
    step: int = 0
    state: dict[str, Array] = field(default_factory=dict)  # Real values, by the state's name.


class Feedback:
    """Serves one stream."""

    def __init__(
        self, model: Model, entries: Sequence[EntryPoint], pairing: Pairing, *, runs_model: bool = True
    ) -> None:
        """Without `runs_model`, for a caller that hands on a state of its own, all steps hold zeros."""
        self._model, self.pairing, self._runs_model = model, pairing, runs_model
        self._entries = {entry.key: entry for entry in entries}
        self._sequences: dict[str, _Sequence] = {}  # By the name of each state in them.
        self._last_outputs: dict[str | None, list[Array]] = {}
        self._zeros: dict[Port, Array] = {}
        self._seen: Counter[str | None] = Counter()
        self._begun = self._steps = 0
        self._is_fed = self._has_long_records = self._holds_values = False

    @property
    def pairs(self) -> StatePairs:
        return self.pairing.pairs

    def completed(self, sample: Sample, place: tuple[int, int], *, is_last: bool = False) -> Sample:
        """`sample` is of a view. `place` is its index among the steps of its record, and their number.

        With `is_last`, it is known to end its sequence.
        """
        entry = self._entries[sample.entry.key]
        given = {port.tensor: array for port, array in zip(sample.entry.inputs, sample.arrays, strict=True)}
        if self.pairing.is_declared:  # The user asks for feedback, and data often holds zeros in its place.
            state = {entry.inputs[at].tensor for at in self.pairing.inputs(entry)}
            given = {tensor: array for tensor, array in given.items() if tensor not in state}
        is_whole = all(port.tensor in given for port in entry.inputs)
        if is_whole and not (self._runs_model and all(map(_is_one_step, sample.arrays, entry.inputs))):
            return sample
        if is_whole:
            self._search_data(entry, sample)
        if not (pairs := self.pairing.of(entry)):
            return sample

        sequence = self._sequences.get(pairs[0].name)
        names = {entry.inputs[at].tensor: name for name, _, at in pairs if at is not None}
        held = {names[t]: real_values(array, t) for t, array in given.items() if t in names}
        self._has_long_records |= place[1] > 1 and len(held) < len(names)
        self._holds_values |= any(array.any() for array in held.values())
        if is_whole and held:
            follows = sequence and all(_is_same(array, sequence.state.get(n)) for n, array in held.items())
        else:
            follows, self._is_fed = sequence and self._follows(sequence, entry, place), True
        if not (sequence and follows):
            number = zlib.crc32(b"".join(array.tobytes() for array in sample.arrays)) + (self._begun << 32)
            sequence, self._begun = _Sequence(number, entry.key, entry.key, place), self._begun + 1
        arrays = [
            given[port.tensor]
            if port.tensor in given
            else self._state_for(port, sequence.state.get(names[port.tensor]))
            for port in entry.inputs
        ]
        sample = replace(
            sample, entry=entry, arrays=arrays, moment=Moment(sequence.number, sequence.step, pairs)
        )
        self._steps += 1
        if is_last:
            self._sequences.clear()
        else:
            self._advance(sequence, sample, place)
        return sample

    def _state_for(self, port: Port, values: Array | None) -> Array:
        if values is None and port not in self._zeros:
            self._zeros[port] = state_for(port)
        return self._zeros[port] if values is None else state_for(port, values)

    def _follows(self, sequence: _Sequence, entry: EntryPoint, place: tuple[int, int]) -> bool:
        # A decode goes on from a prefill, and the next prefill starts anew.
        if entry.key != sequence.last_key:
            return entry.key != sequence.first_key
        # Files or items of one step each, like the frames of a video, can only be meant as one sequence.
        return place[0] > sequence.last_place[0] or not self._has_long_records

    def _advance(self, sequence: _Sequence, sample: Sample, place: tuple[int, int]) -> None:
        pairs = self.pairing.of(sample.entry)
        sequence.step, sequence.last_key, sequence.last_place = sequence.step + 1, sample.entry.key, place
        self._sequences |= {pair.name: sequence for pair in pairs}
        if self._runs_model:
            outputs = self._run(sample)
            sequence.state |= {name: outputs[out] for name, out, _ in pairs if out is not None}

    def _search_data(self, entry: EntryPoint, sample: Sample) -> None:
        """An input that holds what an output gave one sample earlier is state, whatever its name."""
        self._seen[entry.key] += 1
        if self.pairing.is_declared or len(entry.inputs) < 2 or self._seen[entry.key] > _SAMPLES_SEARCHED:
            return
        options = [
            (at, out)
            for at, port in enumerate(entry.inputs)
            for out, other in enumerate(entry.outputs)
            if at not in self.pairing.inputs(entry)
            and out not in self.pairing.outputs(entry)
            and can_feed(other.tensor, port.tensor)
            and port.tensor.dtype.numpy.kind == "f"
        ]
        if options:
            before, outputs = self._last_outputs.get(entry.key), self._run(sample)
            self._last_outputs[entry.key] = outputs
            for at, out in options if before else ():
                values = sample.arrays[at]
                is_new = out not in self.pairing.outputs(entry) and not _is_same(values, outputs[out])
                if before and is_new and values.any() and _is_same(values, before[out]):
                    self.pairing.add(entry, {at: out})

    @cached_property
    def _steps_of(self) -> dict[str | None, Step]:
        prepare_as_reference(copy := self._model.copy())
        # An interpreter for each region between composites would take gigabytes for a language model.
        engine: Engine = (
            LiteRTEngine(copy, write_model(copy), forgetful=True)
            if any(map(text_inputs, self._entries.values()))
            else Executor(copy, [LiteRTBackend(forgetful=True)])
        )
        return {entry.key: engine.runner(entry) for entry in entry_points(copy)}

    def close(self) -> None:
        """Frees the float model, once all data is read."""
        vars(self).pop("_steps_of", None)

    def _run(self, sample: Sample) -> list[Array]:
        entry = self._entries[sample.entry.key]
        try:
            outputs = self._steps_of[entry.key](sample.arrays)
        except ModelError as error:
            raise ModelError(f"{error} (on {sample.label})") from error
        return [real_values(array, port.tensor) for array, port in zip(outputs, entry.outputs, strict=True)]

    @property
    def remarks(self) -> list[str]:
        if not self._steps:
            return []
        origin = "as given" if self.pairing.is_declared else "worked out"
        use = "fed back" if self._is_fed else "held by the data"
        return [f"state: {in_words(names_of(self._model, self.pairing.pairs))} ({origin}), {use}"]

    def warnings(self) -> Iterator[Notice]:
        if self._steps > 1 and not (self._is_fed or self._holds_values):
            flags = " ".join(f"--state {out}={at}" for out, at in names_of(self._model, self.pairing.pairs))
            text = (
                f"the data holds a state that is always zero. Leave it out, or have it fed back with {flags}"
            )
            yield Notice("state-always-zero", text)


def _is_one_step(array: Array, port: Port) -> bool:
    """Rows that are yet to fill a fixed batch are not, nor is a batch that may yet be cut up."""
    return shape_fits(array.shape, sample_shape(port))


def state_for(port: Port, values: Array | None = None) -> Array:
    if values is None:
        if -1 in (shape := sample_shape(port)):
            raise DataError(
                f"the state {port.name!r} has the open shape {list(port.tensor.dimensions)}, so it cannot "
                "start at zero: put it into the data, or export the model with a fixed shape"
            )
        values = np.zeros(shape, np.float32 if port.tensor.is_quantized else port.tensor.dtype.numpy)
    return encoded(values, port.tensor)


def _is_same(given: Array, computed: Array | None) -> bool:
    """The data may come from another runtime, whose sums differ in their last bits."""
    if computed is None or computed.shape != given.shape:
        return False
    return bool(np.abs(given - computed).max(initial=0) <= 1e-3 * np.abs(computed).max(initial=0))
