"""Each layer's error, and its effect on the outputs.

A layer's effect is found in the float model: its output alone is replaced by what quantizing makes
of it, and only the operators behind it run again, on activations that were computed once.
"""

import math
from collections import ChainMap
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from quantizer._data import Sample
from quantizer._evaluation.errors import Energy, decibels
from quantizer._evaluation.gains import Values, find_gains, scaled, unscaled
from quantizer._evaluation.isolation import IsolatedLayer, unconverted
from quantizer._evaluation.language import divergence
from quantizer._evaluation.matching import axis_order, match_tensors, variables
from quantizer._evaluation.results import Histogram, LayerErrors
from quantizer._evaluation.runner import Runner, counterparts, real_values
from quantizer._graph import EntryPoint, Graph, Model, Node, Tensor
from quantizer._interpreter.floats import blanks
from quantizer._interpreter.interpreter import Interpreter
from quantizer._numerics import Array, DType, QParams, Shape
from quantizer._ops import Constraint, Trait, definition_of, has_trait
from quantizer._runtime import Executor, LiteRTBackend
from quantizer._runtime.constants import expands_constant, is_static, static_value
from quantizer._runtime.partition import Backend
from quantizer._runtime.recurrent import MicroOnlyBackend
from quantizer._runtime.reference import ReferenceBackend

_BINS = 60
_MOST_SAMPLES, _FEWEST_SAMPLES = 16, 2
# Elements of activations and weights that the analysis may pass through. About 15 seconds' worth.
_WORK_BUDGET = 1.5e10
_WORK_OF_AN_OPERATOR = 30_000
_BYTES_HELD = 2**28  # Of the float model's activations, over all samples.


@dataclass(frozen=True)
class LayerAnalysis:
    layers: list[LayerErrors]
    unmatched: list[str]
    samples: int


class _Run(NamedTuple):
    """Both models on one sample."""

    floats: dict[Tensor, Array]  # By the float model's tensors.
    outputs: list[Array]
    outputs_with: Callable[[Tensor, Array], list[Array]]  # If the twin of an own tensor had other values.
    own: Values  # By the quantized model's.
    exact: Values  # The float model's values, by the quantized model's tensors and in their shapes.


class _Effect:
    """Each output counts alike, whatever its magnitude. In a language model, only the KL divergence does."""

    def __init__(self, logits: int | None) -> None:
        self._logits = logits
        self._outputs: dict[int, Energy] = {}

    def add(self, wanted: Sequence[Array], got: Sequence[Array]) -> None:
        if (at := self._logits) is not None:
            sums, energy = divergence(wanted[at], got[at]), self._outputs.setdefault(at, Energy())
            energy.signal, energy.noise = energy.signal + sums.places, energy.noise + sums.kl
            return
        for position, pair in enumerate(zip(wanted, got, strict=True)):
            self._outputs.setdefault(position, Energy()).add(*pair)

    @property
    def noise(self) -> float | None:
        shares = [each.noise / each.signal for each in self._outputs.values() if each.signal]
        return sum(shares) / len(shares) if shares else None


class _LayerTally:
    def __init__(
        self,
        node: Node,
        tensor: Tensor,
        twin: Tensor,
        isolated: IsolatedLayer | None,
        depth: int,
        logits: int | None,
    ) -> None:
        self.node, self.tensor, self.twin, self.depth = node, tensor, twin, depth
        self._params = tensor.qparams if tensor.is_quantized else None
        # Codes that are only moved are not rounded again.
        self._rounds = self._params is not None and not (
            has_trait(node, Trait.MOVES_DATA) and variables(node)
        )
        self._weighted = (
            isolated if isolated and isolated.has_lossy_constants and tensor is node.output else None
        )
        self._accumulated, self._own = Energy(), Energy()
        self._weights_effect, self._activation_effect = _Effect(logits), _Effect(logits)
        self._clipped = self._count = 0
        self._codes: set[int] = set()
        self._histogram = np.zeros(_BINS, np.int64)

    @property
    def injections(self) -> int:
        return self._rounds + (self._weighted is not None)

    def measure(self, runs: Sequence[_Run], gains: Values) -> None:
        for run in runs:
            self._add(run, gains)
        if self._weighted:
            self._weighted.release()

    def _add(self, run: _Run, gains: Values) -> None:
        """Errors are in the float model's units. The range and the histogram are in those of the file."""
        gain, own = gains.get(unconverted(self.tensor)), run.own[self.tensor]
        wanted = computed = run.exact[self.tensor]
        self._accumulated.add(wanted, unscaled(real_values(own, self.tensor), gain))
        if isolated := self._weighted:
            inputs = {source: scaled(run.exact[source], gains.get(source)) for source in isolated.sources}
            computed = unscaled(isolated(inputs)[self.tensor], gain)
            self._weights_effect.add(run.outputs, run.outputs_with(self.tensor, computed))
        if params := self._params:

            def round_off(values: Array) -> Array:
                return unscaled(params.dequantize(params.quantize(scaled(values, gain))), gain)

            if self._rounds:
                rounded = round_off(wanted)
                self._activation_effect.add(run.outputs, run.outputs_with(self.tensor, rounded))
                computed = round_off(computed) if self._weighted else rounded
            stored, (low, high), edges = scaled(wanted, gain), params.span, self._edges()
            self._clipped += int(
                np.count_nonzero((stored < low - params.scale) | (stored > high + params.scale))
            )
            self._count += stored.size
            self._codes.update(np.unique(own >> _bits_beyond_a_byte(params)).tolist())
            self._histogram += np.histogram(np.nan_to_num(stored).clip(*edges), _BINS, edges)[0]
        self._own.add(wanted, computed)

    def _edges(self) -> tuple[float, float]:
        low, high = self.tensor.params.span
        return low - (high - low) / 4, high + (high - low) / 4

    def result(self, reason: str) -> LayerErrors:
        def in_db(noise: float | None) -> float | None:
            return None if noise is None else round(decibels(1, noise), 2)

        weights, activation, params = self._weights_effect.noise, self._activation_effect.noise, self._params
        total = None if weights is None and activation is None else (weights or 0) + (activation or 0)
        edges = self._edges() if params else None
        return LayerErrors(
            name=self.tensor.name,
            float_name=self.twin.name,
            operator=self.node.op,
            type=str(self.tensor.dtype),
            depth=self.depth,
            reason=reason,
            accumulated_sqnr_db=round(self._accumulated.sqnr_db, 2),
            own_sqnr_db=round(self._own.sqnr_db, 2) if self.injections else None,
            effect_db=in_db(total),
            weights_effect_db=in_db(weights),
            activation_effect_db=in_db(activation),
            cause=None if not total else "weights" if (weights or 0) > (activation or 0) else "activation",
            clipped=round(100 * self._clipped / max(self._count, 1), 3) if params else None,
            codes_used=round(100 * len(self._codes) / 2 ** min(params.dtype.bits, 8), 1) if params else None,
            range=(params.span.low, params.span.high) if params else None,
            histogram=edges and Histogram(low=edges[0], high=edges[1], counts=self._histogram.tolist()),
        )


def analyse_layers(
    reference: Graph,
    runner: Runner,
    samples: Sequence[Sample],
    reasons: Mapping[str, str],
    logits: int | None = None,
) -> LayerAnalysis:
    """For the graph of one entry point. An operator with bodies counts as one layer.

    `logits` is the position of a language model's.
    """
    wanted, entry = samples[0].entry, runner.entry_for(samples[0])
    ends: dict[Tensor, Tensor] = {}
    for theirs, ours, tensors in (
        (wanted.outputs, entry.outputs, reference.outputs),
        (wanted.inputs, entry.inputs, reference.inputs),
    ):
        ends |= {
            ours[position].tensor: tensor
            for position, tensor in zip(counterparts(theirs, ours), tensors, strict=True)
        }
    matches = match_tensors(reference, entry.graph, ends)

    nodes = [Node("input", (), (tensor,)) for tensor in entry.graph.inputs if tensor.is_quantized]
    nodes += [node for node in entry.graph.nodes if not expands_constant(node) and node.op != "DEQUANTIZE"]
    shown = [
        (node, t) for node in nodes for t in node.outputs if t.dtype is DType.FLOAT32 or _has_one_scale(t)
    ]
    run_both, executor = _running_both(reference, runner, entry, matches)
    runs = [run_both(samples[0])]

    def analysed(fitting: Container[Tensor]) -> tuple[list[_LayerTally], list[IsolatedLayer]]:
        isolated_layers = {
            node: IsolatedLayer.of(node, fitting) for node in nodes if any(t in fitting for t in node.outputs)
        }
        layers = [
            _LayerTally(node, tensor, matches[tensor], isolated_layers[node], depth, logits)
            for depth, (node, tensor) in enumerate(shown)
            if tensor in fitting and matches[tensor].dtype is DType.FLOAT32
        ]
        return layers, list(filter(None, isolated_layers.values()))

    injections = sum(layer.injections for layer in analysed(runs[0].exact)[0])
    runs += map(run_both, samples[1 : _affordable(reference, runs[0].floats, injections)])
    executor.programs.clear()  # It holds a copy of the weights and of every activation.
    fitting = {tensor for tensor in matches if all(tensor in run.exact for run in runs)}
    layers, isolated_layers = analysed(fitting)
    gains = find_gains(entry.graph, isolated_layers, [{t: run.exact[t] for t in fitting} for run in runs])
    for layer in layers:
        layer.measure(runs, gains)

    found = {layer.tensor for layer in layers}
    results = [
        layer.result(
            reasons.get(layer.tensor.name)
            or reasons.get(layer.twin.name)
            or _reason(layer.node, layer.tensor)
        )
        for layer in layers
    ]
    results.sort(key=lambda layer: math.inf if layer.effect_db is None else layer.effect_db)
    return LayerAnalysis(results, [tensor.name for _, tensor in shown if tensor not in found], len(runs))


def _running_both(
    reference: Graph, runner: Runner, entry: EntryPoint, matches: Mapping[Tensor, Tensor]
) -> tuple[Callable[[Sample], _Run], Executor]:
    own: dict[Tensor, Array] = {}
    observers = {tensor: partial(own.__setitem__, tensor) for tensor in matches}
    executor = Executor(runner.model, _backends_for(runner.model), dict(observers))
    interpreter, nodes = Interpreter(), [node for node in reference.nodes if not expands_constant(node)]
    given = {tensor: static_value(tensor) for tensor in reference.outputs if is_static(tensor)}
    given |= blanks(reference)
    orders: dict[Tensor, Shape] = {}

    def outputs_with(floats: dict[Tensor, Array], tensor: Tensor, values: Array) -> list[Array]:
        twin, order = matches[tensor], orders[tensor]
        values = values.reshape(floats[twin].transpose(order).shape).transpose(np.argsort(order))
        changed = {twin: values.astype(np.float32, "C")}
        frame = ChainMap(changed, floats)
        interpreter.run((node for node in nodes if not changed.keys().isdisjoint(node.inputs)), frame)
        return [frame[output] for output in reference.outputs]

    def run(sample: Sample) -> _Run:
        floats = given | dict(zip(reference.inputs, sample.arrays, strict=True))
        interpreter.run(nodes, floats)
        executor.runner(entry)(runner.inputs_for(sample))
        pairs = ((t, real_values(floats[matches[t]], matches[t]), values) for t, values in own.items())
        exact = {}
        for tensor, twin, values in (pair for pair in pairs if pair[1].size == pair[2].size):
            if tensor not in orders:
                orders[tensor] = axis_order(twin, values)
            exact[tensor] = twin.transpose(orders[tensor]).reshape(values.shape)
        outputs = [floats[output] for output in reference.outputs]
        return _Run(floats, outputs, partial(outputs_with, floats), dict(own), exact)

    return run, executor


def _bits_beyond_a_byte(params: QParams) -> int:
    """A few samples could never use all codes of 16 bits, so those are counted in 256 groups."""
    return max(params.dtype.bits - 8, 0)


def _backends_for(model: Model) -> list[Backend]:
    """LiteRT refuses most of ONE's schemes, and computes some of them wrongly."""
    litert = LiteRTBackend(forgetful=True)
    return (
        [ReferenceBackend(), litert]
        if model.format == "circle"
        else [MicroOnlyBackend(forgetful=True), litert]
    )


def _has_one_scale(tensor: Tensor) -> bool:
    return (
        tensor.is_quantized
        and tensor.qparams is not None
        and len(tensor.qparams.scales) == 1
        and tensor.params.scale > 0
    )


def _affordable(graph: Graph, values: Mapping[Tensor, Array], injections: int) -> int:
    """By size and not by the clock, so that the result is the same on every run."""
    weights = sum(math.prod(tensor.shape) for tensor in graph.tensors if tensor.is_constant)
    work = weights + sum(value.size + _WORK_OF_AN_OPERATOR for value in values.values())
    held = max(sum(value.nbytes for value in values.values()), 1)
    most = min(_WORK_BUDGET / (work * max(injections, 1)), _BYTES_HELD / held, _MOST_SAMPLES)
    return max(int(most), _FEWEST_SAMPLES)


def _reason(node: Node, tensor: Tensor) -> str:
    """As far as a file shows it."""
    definition = definition_of(node)
    if not tensor.is_quantized:
        return definition.stays_float or "the tool left its activation in float"
    by_constraint = {Constraint.FIXED: "fixed by the kernel", Constraint.TIED: "shared with its input"}
    return by_constraint.get(definition.constraint or Constraint.FREE, "its own range")
