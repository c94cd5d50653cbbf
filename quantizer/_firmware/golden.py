"""The inputs of the self-test, and what the runtime's NumPy kernels make of them."""

import math
from dataclasses import dataclass

import numpy as np

from quantizer._formats import Content
from quantizer._graph import Model, Node, Tensor, entry_points
from quantizer._numerics import Array, DType
from quantizer._ops import Trait, has_trait
from quantizer._runtime import open_engine

_PERIOD = 251  # A prime, so that rows and channels all get other values.
_RUNS_WITH_STATE = 3
_TOLERANCE = 0.01  # Of an output's range.


@dataclass(frozen=True)
class Golden:
    patterns: list[Array]  # Each is repeated to fill an input.
    runs: int
    outputs: list[Array]  # Of the last run.
    tolerances: list[float]


def golden_run(model: Model, content: Content) -> Golden:
    entry = entry_points(model := model.copy())[0]
    graph, rng = entry.graph, np.random.default_rng(0)
    patterns = [_pattern(rng, tensor) for tensor in graph.inputs]
    inputs = [
        np.resize(pattern, tensor.shape) for pattern, tensor in zip(patterns, graph.inputs, strict=True)
    ]
    has_state = any(
        node.op == "ASSIGN_VARIABLE" or any(tensor.is_variable for tensor in node.present_inputs)
        for node in model.nodes()
    )
    is_exact = not any(map(_rounds_floats, model.nodes()))
    run = open_engine(model, content, "reference", threads=1, strict=False, rounding="micro").runner(entry)
    runs = _RUNS_WITH_STATE if has_state else 1
    outputs = [list(run(inputs)) for _ in range(runs)][-1]
    tolerances = [0.0 if is_exact else _tolerance(*pair) for pair in zip(graph.outputs, outputs, strict=True)]
    return Golden(patterns, runs, outputs, tolerances)


def _pattern(rng: np.random.Generator, tensor: Tensor) -> Array:
    count = min(math.prod(tensor.shape), _PERIOD)
    if tensor.is_quantized:
        return rng.integers(*tensor.dtype.limits, count, endpoint=True).astype(tensor.dtype.numpy)
    if tensor.dtype is not DType.FLOAT32:
        return np.zeros(count, tensor.dtype.numpy)  # An index that is in any range.
    spans = (node.output.params.span for node in tensor.consumers if node.op == "QUANTIZE")
    low, high = next(spans, (0, 1))
    return rng.uniform(low, high, count).astype(np.float32)


def _rounds_floats(node: Node) -> bool:
    is_exact = node.op in ("DEQUANTIZE", "CAST") or node.bodies or has_trait(node, Trait.MOVES_DATA)
    return not is_exact and any(tensor.dtype is DType.FLOAT32 for tensor in node.outputs)


def _tolerance(tensor: Tensor, values: Array) -> float:
    if tensor.is_quantized:
        return _TOLERANCE * 2.0**tensor.dtype.bits
    return (
        _TOLERANCE * float(np.abs(values[np.isfinite(values)]).max(initial=1e-6)) * (values.dtype.kind == "f")
    )
