"""A model that takes and gives real values, whatever the types of its interface."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from quantizer._data import Sample
from quantizer._data.sequences import OwnState
from quantizer._data.text_inputs import TextInputs, text_inputs
from quantizer._errors import ModelError, OptionError
from quantizer._evaluation.detection.detectors import Detector
from quantizer._evaluation.detection.naming import TaskChoice, choose_detector
from quantizer._evaluation.heads import inner_tensors, with_inner_outputs
from quantizer._evaluation.language import TokenScorer
from quantizer._evaluation.made_up import made_up_sample
from quantizer._formats import Content, write_model
from quantizer._graph import EntryPoint, Model, Port, Tensor, entry_points
from quantizer._numerics import Array
from quantizer._runtime import open_engine
from quantizer._runtime.control import has_state

_TIMED_RUNS, _TIMED_SECONDS = 9, 2.0


def real_values(array: Array, tensor: Tensor) -> Array:
    return tensor.params.dequantize(array) if tensor.is_quantized else array


def encoded(array: Array, tensor: Tensor) -> Array:
    if not tensor.is_quantized or array.dtype.kind != "f":
        return array
    # With ties to even, as an application's own numpy.round does it.
    codes = np.round(array / np.float32(tensor.params.scale)) + tensor.params.zero_point
    return np.asarray(np.clip(codes, *tensor.dtype.limits), tensor.dtype.numpy)


def counterparts(wanted: Sequence[Port], own: Sequence[Port]) -> list[int]:
    """For each of the float model's ports, the position of this model's. By name, or else by position."""
    if len(wanted) != len(own):
        raise ModelError(f"the models differ in their inputs or outputs: {len(wanted)} against {len(own)}")
    positions = {port.name: position for position, port in enumerate(own)}
    found = [positions[port.name] for port in wanted if port.name in positions]
    return found if len(found) == len(own) else list(range(len(own)))


def single_samples(sample: Sample, outputs: Sequence[Array]) -> list[list[Array]]:
    """The outputs for each image of a batch, without those that only fill it."""
    rows = len(sample.arrays[0]) if sample.arrays[0].ndim == 4 else 1
    if rows == 1 or any(each.shape[:1] != (rows,) for each in outputs):
        return [list(outputs)]
    return [
        [each[at : at + 1] for each in outputs] for at in range(sample.count if sample.is_batch else rows)
    ]


def have_same_shapes(sample: Sample, one: Sequence[Array], other: Sequence[Array]) -> bool:
    """Of two models' outputs, but for axes of length 1."""
    pairs = zip(sample.entry.outputs, one, other, strict=False)
    return all(np.squeeze(ours).shape == np.squeeze(theirs).shape for _, ours, theirs in pairs)


class Runner:
    """Inputs and outputs are in the order of the model that the samples were read for.

    A fused recurrent layer starts each sample from zero, as in calibration. A state that the caller
    hands on is this model's own, as long as the samples are consecutive steps.
    """

    def __init__(
        self, model: Model, content: Content, device: str = "litert", task: TaskChoice | None = None
    ) -> None:
        self.task = task or TaskChoice()  # What the user says that the model is for.
        self.model, self._state = model, OwnState()
        self._entries = {entry.key: entry for entry in entry_points(model)}
        self._inner = {entry: inner_tensors(entry.graph) for entry in self._entries.values()}
        running = with_inner_outputs(model)
        content = content if running is model else write_model(running)
        engine = open_engine(
            running, content, device, threads=1, strict=False, forgetful=True, stands_in=True
        )
        self._steps = {self._entries[entry.key]: engine.runner(entry) for entry in entry_points(running)}

    @cached_property
    def detector(self) -> Detector | None:
        return choose_detector(self.model, self.task)

    @cached_property
    def language(self) -> dict[str | None, TextInputs]:
        """The inputs of each signature that gives a language model's logits."""
        name, entries = self.task.name, self._entries.values()
        if name not in (None, "language") or self.task.decoder:
            return {}
        found = {entry.key: text_inputs(entry, is_language=bool(name)) for entry in entries}
        with_logits = {key: each for key, each in found.items() if each and each.logits is not None}
        if name and not with_logits:
            raise OptionError("--task language needs an input of tokens, and an output of logits for them")
        return with_logits

    def token_scorer(self) -> TokenScorer:
        """Against this float model, which must not be running at the first call."""
        return TokenScorer(self.language, is_causal=self._is_causal)

    @cached_property
    def _is_causal(self) -> bool:
        """A masked language model, such as BERT, sees the next token and so has no perplexity."""
        key, inputs = next(iter(self.language.items()))
        entry = self._entries[key]
        is_stepwise = entry.inputs[inputs.tokens].tensor.dimensions[-1] == 1 or has_state(self.model)
        if is_stepwise or inputs.causal_mask is not None:
            return True
        sample = made_up_sample(entry, np.random.default_rng(0))
        tokens = sample.arrays[inputs.tokens]
        arrays = list(sample.arrays)
        arrays[inputs.tokens] = tokens.copy()
        arrays[inputs.tokens][..., 1:] = (tokens[..., 1:] + 1) % inputs.vocabulary
        try:
            one, other = (
                self.run(each)[inputs.logits or 0] for each in (sample, replace(sample, arrays=arrays))
            )
        except ModelError:  # Its other inputs must fit each other, as those of a cache do.
            return True
        return one.shape[-2] == 1 or np.allclose(one[..., 0, :], other[..., 0, :], 1e-3, 1e-3, equal_nan=True)

    def pairs_inside_with(self, other: "Runner") -> bool:
        """Another tool may have rewritten a selection, and then only the outputs can be compared."""
        ours, theirs = (
            [[math.prod(tensor.shape) for tensor in tensors] for tensors in runner._inner.values()]
            for runner in (self, other)
        )
        return ours == theirs

    def entry_for(self, sample: Sample) -> EntryPoint:
        """Tools add and rename the signature of a model that has only one."""
        entry = (
            next(iter(self._entries.values()))
            if len(self._entries) == 1
            else self._entries.get(sample.entry.key)
        )
        if entry is None:
            raise ModelError(f"a quantized model lacks the signature {sample.entry.key!r}")
        return entry

    def inputs_for(self, sample: Sample) -> list[Array]:
        ports = self.entry_for(sample).inputs
        by_position = dict(
            zip(counterparts(sample.entry.inputs, ports), self._state.inputs(sample), strict=True)
        )
        for position, port in enumerate(ports):
            if by_position[position].shape != port.tensor.shape and not port.accepts(
                by_position[position].shape
            ):
                shapes = list(by_position[position].shape), list(port.tensor.dimensions)
                raise ModelError(
                    f"the models differ in the shape of input {port.name!r}: {shapes[0]} against {shapes[1]}"
                )
        return [encoded(by_position[position], port.tensor) for position, port in enumerate(ports)]

    def run(self, sample: Sample) -> list[Array]:
        return self.run_to_judge(sample)[: len(sample.entry.outputs)]

    def run_to_judge(self, sample: Sample) -> list[Array]:
        """The outputs, and then the inner tensors that the judge needs."""
        results = self.results(sample)
        outputs = [results[at] for at in counterparts(sample.entry.outputs, self.entry_for(sample).outputs)]
        return outputs + results[len(outputs) :]

    def results(self, sample: Sample) -> list[Array]:
        """In this model's own order."""
        entry = self.entry_for(sample)
        tensors = [*entry.graph.outputs, *self._inner[entry]]
        results = list(map(real_values, self._steps[entry](self.inputs_for(sample)), tensors))
        if sample.moment:
            own = entry.outputs[: len(sample.entry.outputs)]  # A trial adds further ones.
            self._state.keep(sample, [results[at] for at in counterparts(sample.entry.outputs, own)])
        return results

    def latency_ms(self, sample: Sample) -> float:
        step, inputs, times = self._steps[self.entry_for(sample)], self.inputs_for(sample), []
        for _ in range(_TIMED_RUNS):
            start = time.perf_counter()
            step(inputs)
            times.append(time.perf_counter() - start)
            if sum(times) > _TIMED_SECONDS:
                break
        return round(1e3 * statistics.median(times), 4)
