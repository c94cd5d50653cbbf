"""MSE clipping: narrows ranges to what the readers can tell apart, and then to the least squared error."""

import math
from dataclasses import replace

import numpy as np

from quantizer._algorithms.algorithm import Algorithm, Applied, layers_in_bodies
from quantizer._algorithms.analysis.visibility import is_channel_scaling, softmax_behind, visible_bounds
from quantizer._algorithms.candidate import Candidate
from quantizer._algorithms.context import Context
from quantizer._graph import Graph, Tensor
from quantizer._interpreter.floats import by_graph, is_activation, look_at
from quantizer._numerics import Array, DType, QParams, Range
from quantizer._ops import Trait, has_trait
from quantizer._ops.definition import EVERYTHING
from quantizer._planning import Plan
from quantizer._planning.support import fixed_params

_BINS = 4096
_MOST_VALUES = 2**21  # In one histogram. Of a larger tensor, only some pixels are counted.
_SHARES = np.geomspace(1, 0.25, 28)  # Of each end of the range, to try.
_MARGIN = 2.0  # For samples whose best score is lower than any that was seen.


def clip_ranges(candidate: Candidate, context: Context) -> Applied:
    candidate = candidate.copy()
    plan = candidate.solved()
    choosers: dict[Tensor, _Histogram | _Scores] = {}
    origins: dict[Tensor, Tensor] = {}  # A change of layout gives the same values again.
    for graph in by_graph(candidate.model, context.samples):
        of_head = context.boxes.visible_ranges(graph, plan) if context.boxes else {}
        for tensor in (tensor for tensor, bits in adjustable_tensors(graph, plan).items() if bits == 8):
            source = (
                tensor.producer.input(0)
                if tensor.producer and has_trait(tensor.producer, Trait.LAYOUT)
                else None
            )
            if _is_settled(graph, tensor, plan):
                continue
            if source in origins and source and graph.consumer_count(source) == 1:
                origins[tensor] = origins[source]
            else:
                low, high = of_head.get(tensor, EVERYTHING)
                span = Range(*(min(max(end, low), high) for end in plan.range_of(tensor)))
                span = span if span.low < span.high else plan.range_of(tensor)
                origins[tensor], choosers[tensor] = tensor, _chooser(graph, tensor, span)
    skipped = layers_in_bodies(candidate.model, plan)
    if not choosers:
        return Applied(None, skipped)

    def look(tensor: Tensor, values: Array, number: int) -> Array | None:
        return choosers[tensor].summary(values, number, len(context.samples)) if values.size else None

    for tensor, summary in look_at(candidate.model, context.samples, choosers, look):
        if summary is not None:
            choosers[tensor].add(summary)
    spans = {tensor: chooser.choose(context) for tensor, chooser in choosers.items()}
    for tensor, origin in origins.items():
        candidate.plan.observed[tensor] = replace(plan.observed[tensor], chosen=spans[origin])
    return Applied(candidate, skipped)


def _is_settled(graph: Graph, tensor: Tensor, plan: Plan) -> bool:
    """The two tensors of a swish's gate: its LOGISTIC fixes one, and has set the range of the other."""
    node = tensor.producer
    if node and node in plan.types and plan.types[node].bits == 8 and fixed_params(node, plan):
        return True
    (low, high), span = visible_bounds(graph, tensor), plan.range_of(tensor)
    return (
        node is not None
        and is_channel_scaling(node)
        and -np.inf < np.min(low) <= span.low < span.high <= np.max(high) < np.inf
    )


def adjustable_tensors(graph: Graph, plan: Plan) -> dict[Tensor, int]:
    """In graph order, each with the fewest bits that it is held in."""
    given, found = _given_as_codes(graph, plan), {}
    for tensor in [*graph.inputs, *(tensor for node in graph.nodes for tensor in node.outputs)]:
        if is_activation(tensor) and tensor in plan.observed and not plan.is_pinned(tensor):
            choices = filter(None, [plan.stored.get(tensor), *map(plan.reads.get, tensor.uses)])
            bits, span = [choice.params.dtype.bits for choice in choices], plan.range_of(tensor)
            if bits and span.low < span.high and tensor not in given:
                found[tensor] = min(bits)
    return found


def _given_as_codes(graph: Graph, plan: Plan) -> set[Tensor]:
    """Firmware often writes `pixel - 128` into an integer input, trusting that it spans the data."""
    given = {tensor for tensor in graph.inputs if tensor in plan.stored}
    for node in graph.nodes:
        if has_trait(node, Trait.MOVES_DATA) and not given.isdisjoint(node.inputs):
            given.update(node.outputs)
    return given


def _chooser(graph: Graph, tensor: Tensor, span: Range) -> "_Histogram | _Scores":
    if (softmax := softmax_behind(graph, tensor)) and softmax.options.get("beta", 1.0) > 0:
        return _Scores(span, softmax.options.get("beta", 1.0))
    low, high = visible_bounds(graph, tensor)
    visible = Range(max(span.low, float(np.min(low))), min(span.high, float(np.max(high))))
    return _Histogram(visible if visible.low < visible.high else span, low)


class _Scores:
    """In front of a SOFTMAX, the scores far below the best of their row all give zero."""

    def __init__(self, span: Range, beta: float) -> None:
        self._span, self._beta, self._floor = span, beta, math.inf

    def summary(self, values: Array, number: int, samples: int) -> Array:
        # Even if all the other scores are raised to the floor, together they stay under half a code.
        reach = (math.log(values.shape[-1] * 2**9) + _MARGIN) / self._beta
        return np.array(float(values.max(-1).min()) - reach)

    def add(self, floor: Array) -> None:
        self._floor = min(self._floor, float(floor))

    def choose(self, context: Context) -> Range:
        low, high = self._span
        floor = self._floor - (context.reach - 1) * (high - self._floor)
        return Range(floor if low < floor < high else low, high)


class _Histogram:
    def __init__(self, span: Range, floor: Array | float) -> None:
        """`floor` may have an entry for each channel, below which nothing is told apart."""
        self._span, self._floor = span, floor
        self._step = span.width / _BINS
        self._first = math.floor(min(span.low, 0) / self._step)  # Zero is the middle of a bin.
        # Calibration saw these, if perhaps in other samples.
        self._ends = self._count(np.array(span, np.float32))
        self._counts = self._ends.copy()

    def summary(self, values: Array, number: int, samples: int) -> Array:
        if (share := _MOST_VALUES / samples / values.size) < 1 / 2 and values.ndim > 1:
            rows, generator = values.reshape(-1, values.shape[-1]), np.random.default_rng(number)
            values = rows.take(generator.integers(len(rows), size=math.ceil(share * len(rows))), 0)
        return self._count(
            np.maximum(values, self._floor, dtype=np.float32) if np.ndim(self._floor) else values
        )

    def add(self, counts: Array) -> None:
        self._counts += counts

    def _count(self, values: Array) -> Array:
        with np.errstate(all="ignore"):
            bins = values.reshape(-1) * np.float32(1 / self._step)
            bins += np.float32(0.5 - self._first)
        np.fmin(np.fmax(bins, 0, out=bins), _BINS + 1, out=bins)
        return np.bincount(bins.astype(np.intp), minlength=_BINS + 2)

    def choose(self, context: Context) -> Range:
        used = np.flatnonzero(self._counts)
        values, counts = ((used + self._first) * self._step).astype(np.float32), self._counts[used]
        further = np.clip(values * context.reach, *self._span)

        def least_error(spans: list[Range]) -> Range:
            """All at once, with a row for each span."""
            grids = [QParams.covering(span, DType.INT8) for span in spans]
            steps, zeros = np.array([(each.scale, each.zero_point) for each in grids], np.float32).T[
                ..., None
            ]
            lows, highs = np.array(spans, np.float32).T[..., None]
            lowest, highest = (limit - zeros for limit in DType.INT8.limits)
            squares = np.square(
                np.minimum(np.maximum(np.rint(values / steps), lowest), highest) * steps - values
            )
            clipped = np.square(np.minimum(np.maximum(further, lows), highs) - further)
            return spans[np.argmin((squares + context.caution.clipping * clipped) @ counts)]

        # An end that only other samples came near stays, since nothing here tells what it is worth.
        shown = (np.flatnonzero(self._counts - self._ends) + self._first) * self._step
        reach, best = context.far_beyond * context.room, self._span
        for _ in range(2 if best.low < 0 < best.high else 1):
            if 0 < self._span.high < reach * shown.max(initial=0):
                best = least_error([Range(best.low, self._span.high * share) for share in _SHARES])
            if 0 > self._span.low > reach * shown.min(initial=0):
                best = least_error([Range(self._span.low * share, best.high) for share in _SHARES])
        return best if best.low < best.high else self._span


MSE_CLIPPING = Algorithm(
    "MSE clipping", clip_ranges, chooses_ranges=True, strengths={"clipping": (0.125, 8.0)}
)
