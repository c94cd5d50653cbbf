"""Fits the layers in graph order, so that each makes up for the errors of those in front of it."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np

from quantizer._algorithms.bias_correction import mean_result
from quantizer._algorithms.candidate import Candidate, set_constant
from quantizer._algorithms.context import Caution, Context
from quantizer._algorithms.gptq import gptq
from quantizer._algorithms.least_squares import gather_moments, refit
from quantizer._data import Sample
from quantizer._graph import Graph, Node, Tensor, Use
from quantizer._interpreter.floats import blanks, by_graph, trace, variables
from quantizer._interpreter.streams import Stream
from quantizer._numerics import Array, QParams
from quantizer._ops import Weights, definition_of
from quantizer._ops.control import ACCESSES
from quantizer._passes.editing import is_plain_float
from quantizer._runtime.constants import expands_constant

_MOST_FEATURES = 4608  # A layer's covariance grows with the square of this.
_MOST_VALUES = 64_000_000  # Held at once, at five bytes each. Large tensors leave room for fewer samples.


@dataclass(frozen=True)
class Fit:
    biases: bool = False
    refit: bool = False
    rounding: bool = False


def fit_layers(
    candidate: Candidate, context: Context, fit: Fit, most_samples: int | None = None
) -> Candidate:
    if fit == Fit():
        return candidate
    fitted = candidate.copy()
    with (
        ThreadPoolExecutor(1, initializer=np.seterr, initargs=("ignore",)) as helper,
        np.errstate(all="ignore"),
    ):
        sweep = _Sweep(fitted, fit, context.caution, helper)
        for graph, samples in by_graph(fitted.model, context.samples).items():
            room = max(_MOST_VALUES // _widest_point(graph, samples[0]), 1)
            sweep.run(graph, samples[:most_samples][:room])
    return fitted


def _widest_point(graph: Graph, sample: Sample) -> int:
    """The most values that are alive at once. Stored shapes may be placeholders, for smaller inputs."""
    last_readers = {tensor: node for node in graph.nodes for tensor in variables(node)}
    stored = alive = widest = sum(math.prod(tensor.shape) for tensor in graph.inputs)
    for node in graph.nodes:
        alive += sum(math.prod(tensor.shape) for tensor in node.outputs if not expands_constant(node))
        alive -= sum(math.prod(tensor.shape) for tensor in variables(node) if last_readers[tensor] is node)
        widest = max(widest, alive)
    return max(widest * sum(array.size for array in sample.arrays) // max(stored, 1), 1)


def _is_replayed(node: Node) -> bool:
    """These cannot run apart from the rest, so both streams take their results from the float model."""
    return bool(node.bodies) or node.op in (*ACCESSES, "VAR_HANDLE")


class _Sweep:
    def __init__(self, candidate: Candidate, fit: Fit, caution: Caution, helper: ThreadPoolExecutor) -> None:
        self._candidate, self._fit, self._caution, self._helper = candidate, fit, caution, helper
        self._plan, self._private = candidate.solved(), candidate.private_constants()

    def run(self, graph: Graph, samples: Sequence[Sample]) -> None:
        self._graph, self._count = graph, len(samples)
        self._exact, self._quantized = Stream(graph), Stream(graph, self._plan)
        given = {tensor: [s.arrays[at] for s in samples] for at, tensor in enumerate(graph.inputs)}
        given |= {tensor: [array] * len(samples) for tensor, array in blanks(graph).items()}
        replayed = [
            t for node in graph.nodes if _is_replayed(node) for t in node.outputs if t.dtype.has_numpy
        ]
        if replayed:
            traced = list(trace(self._candidate.model, samples, replayed))
            given |= {tensor: [values[tensor] for values in traced] for tensor in replayed}
        for tensor, arrays in given.items():
            self._exact.put(tensor, arrays)
            self._quantized.put(tensor, arrays)

        for node in graph.nodes:
            if _is_replayed(node) or expands_constant(node):
                continue
            original = node.clone()
            if (roles := definition_of(node).weights) and self._can_fit(node, roles):
                self._fit_layer(node, roles)
            in_float = self._helper.submit(self._exact.run, original, self._count)
            self._quantized.run(node, self._count)
            in_float.result()

    def _can_fit(self, node: Node, roles: Weights) -> bool:
        bias = node.optional_input(roles.bias_position)
        return (
            Use(node, roles.position) in self._plan.reads
            and is_plain_float(node.input(roles.position))
            and (bias is None or is_plain_float(bias))
            and len(variables(node)) == 1
        )

    def _fit_layer(self, node: Node, roles: Weights) -> None:
        (source,), old = variables(node), node.input(roles.position)
        weights, params = old.value, self._plan.reads[Use(node, roles.position)].params
        is_own = old in self._private and params.dtype.is_integer
        if is_own and definition_of(node).as_matmul and (self._fit.refit or self._fit.rounding):
            weights, params = self._new_weights(node, source, params)
        weights = params.dequantize(params.quantize(weights))

        def mean_in(stream: Stream, weights: Array) -> Array:
            return mean_result(
                node, roles, weights, (stream.read(node, source, at) for at in range(self._count))
            )

        wanted = self._helper.submit(mean_in, self._exact, old.value)
        correction = -mean_in(self._quantized, weights) + wanted.result()
        if not np.isfinite(correction).all():
            return
        if is_own:
            set_constant(self._graph, node, roles.position, weights)
            self._candidate.plan.weight_params[node] = params
            del self._plan.reads[Use(node, roles.position)]  # The stream need not round them again.
        if self._fit.biases:
            bias = node.optional_input(roles.bias_position)
            corrected = correction + (bias.value.ravel() if bias else 0)
            set_constant(self._graph, node, roles.bias_position, corrected)
            node.version = node.version if bias else None

    def _new_weights(self, node: Node, source: Tensor, params: QParams) -> tuple[Array, QParams]:
        def pair_in(sample: int) -> tuple[Array, Array]:
            return self._exact.read(node, source, sample), self._quantized.read(node, source, sample)

        shapes, old = self._exact.shapes(source), node.input(1).value
        as_matmul = definition_of(node).as_matmul
        assert as_matmul
        layer = as_matmul(node, shapes[0])
        matrices = layer.matrices(old)
        moments = (
            None
            if matrices.shape[1] > _MOST_FEATURES
            else gather_moments(layer, shapes, pair_in, self._helper)
        )
        if moments is None or not np.isfinite(moments.inputs.sum() + moments.errors.sum()):
            return old, params
        covariance = moments.damped(self._caution.damping)
        if self._fit.refit:
            matrices = refit(matrices, covariance, moments.errors)
            params = _stretched(params, old, layer.weights(matrices))
        if self._fit.rounding:
            steps, zero_points = map(layer.matrices, params.grid(old.shape))
            lowest, highest = (limit - zero_points for limit in params.code_limits)
            matrices = gptq(matrices, covariance, steps, lowest, highest)
        return layer.weights(matrices).astype(np.float32), params


def _stretched(params: QParams, old: Array, new: Array) -> QParams:
    """A channel whose weights have grown gets a wider scale."""
    if len(params.scales) != old.shape[params.axis]:
        return params
    others = tuple(axis for axis in range(old.ndim) if axis != params.axis)
    before, after = (np.abs(weights).max(others) for weights in (old, new))
    factors = np.maximum(after / np.where(before > 0, before, np.inf), 1)
    return replace(params, scales=tuple((params.scales * factors).astype(np.float32).tolist()))
