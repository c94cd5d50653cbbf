"""Finds the regions that 8 bits would break.

Each region grows from a seed, through cheap operators only and for a bounded number of steps, so
that a residual stream is never drawn in. An analysis: it changes nothing, and is rerun when needed.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property

from quantizer._graph import Graph, Model, Node, Tensor
from quantizer._numerics import Array, DType, Range
from quantizer._numerics.statistics import Observed
from quantizer._ops import Trait, definition_of, has_trait
from quantizer._ops.softmax import row_length
from quantizer._passes.dequantization import constant_derived
from quantizer._passes.editing import is_plain_float
from quantizer._passes.legalization import is_square
from quantizer._reasons import Cause, Reason

_REACH = 8  # Steps from a seed, in either direction.
_WIDEST_ANGLE = 32  # Beyond this, an int8 step is more than an eighth of a radian.
_FEWEST_STEPS = 8  # For the smallest of values that matter by their ratio: sizes and energies.
_LOWEST_LOG_PROBABILITY = -16.0
_RULED_OUT = 1e-9  # A probability.
_DECODING = Trait.MOVES_DATA | Trait.CLAMPS | Trait.ARITHMETIC  # Of positions and sizes into coordinates.
# What ends in a logarithm by these alone has no learned non-linearity.
_SIGNAL_PROCESSING = Trait.MOVES_DATA | Trait.MULTIPLIES_MATRICES | Trait.KEEPS_LEVEL


def find_sensitive(model: Model, extremes: Mapping[Tensor, Range] | None = None) -> dict[Node, Reason]:
    """The reason for each node in a region. Denominators are only judged where `extremes` are known."""
    reasons: dict[Node, Reason] = {}
    for graph in model.graphs:
        for reason, region in _Finder(graph, extremes or {}).regions():
            for node in region:
                if any(tensor.dtype is DType.FLOAT32 for tensor in (*node.present_inputs, *node.outputs)):
                    reasons.setdefault(node, reason)
    return reasons


def misfit_of_fixed_range(node: Node, observed: Mapping[Tensor, Observed]) -> Reason | None:
    """Why the range that an 8-bit kernel dictates does not suit what calibration saw."""
    seen = observed.get(node.output) if node.op in ("SOFTMAX", "LOG_SOFTMAX") else None
    if seen is None:
        return None
    if node.op == "LOG_SOFTMAX":
        span = seen.ordinary if seen.mask_sign and seen.ordinary else seen.extremes  # A mask may saturate.
        is_cut = span.low < _LOWEST_LOG_PROBABILITY
        return Reason(Cause.LOW_LOG_PROBABILITIES) if is_cut else None
    low, high = seen.extremes
    # Among many classes, one likely winner says little. A confident model also rules some classes out.
    is_flat = high < 1 / 2 or low > _RULED_OUT if 256 <= row_length(node) < math.inf else high < 1 / 16
    return Reason(Cause.SMALL_PROBABILITIES) if is_flat else None


def _upstream(
    tensor: Tensor, passes: Callable[[Node], bool], reach: int = _REACH
) -> tuple[list[Node], list[Node]]:
    """The producers for which `passes` holds, nearest first, and those at which the walk stopped."""
    inside: dict[Node, None] = {}
    border: dict[Node, None] = {}
    frontier = [tensor]
    for _ in range(reach):
        producers = dict.fromkeys(t.producer for t in frontier if t.producer and t.producer not in inside)
        entered = [node for node in producers if passes(node)]
        border |= dict.fromkeys(node for node in producers if node not in entered)
        inside |= dict.fromkeys(entered)
        frontier = [t for node in entered for t in node.present_inputs if t.dtype is DType.FLOAT32]
    return list(inside), list(border)


class _Finder:
    def __init__(self, graph: Graph, extremes: Mapping[Tensor, Range]) -> None:
        self._graph, self._extremes = graph, extremes
        self._constants = constant_derived(graph)
        self._order = {node: index for index, node in enumerate(graph.nodes)}
        # Computed from reductions and constants alone: a mean, a variance, a norm.
        self._statistics: set[Tensor] = set()
        for node in graph.nodes:
            sources = self._variables(node)
            if has_trait(node, Trait.REDUCES) or (
                _is_cheap(node) and sources and self._statistics.issuperset(sources)
            ):
                self._statistics.add(node.output)

    def regions(self) -> Iterator[tuple[Reason, list[Node]]]:
        nodes = self._graph.nodes
        sizes = [node.output for node in nodes if has_trait(node, Trait.READS_SHAPE)]
        yield Reason(Cause.SHAPE_ARITHMETIC), self._arithmetic_on(sizes)
        yield Reason(Cause.INDEX_ARITHMETIC), self._index_arithmetic()
        for node in nodes:
            if front_end := self._front_end(node):
                yield Reason(Cause.FRONT_END), front_end
        for node in nodes:
            if has_trait(node, Trait.SUMS) and (exponential := self._exponential_before(node)):
                yield Reason(Cause.EXPONENTIALS), [*exponential, node, *self._application(node)]
            elif (operand := _singular_operand(node)) and operand not in self._constants:
                if variance := self._variance(operand):
                    yield Reason(Cause.NORMALIZATION), [*variance, node, *self._application(node)]
                elif self._can_round_to_zero(operand):
                    reason = Reason(Cause.NEAR_POLE, node.op)
                    yield reason, [*self._computation_of(operand), node, *self._application(node)]
            elif node.op == "CAST" and node.input(0).dtype is DType.FLOAT32 and node.output.dtype.is_integer:
                yield Reason(Cause.BECOMES_INDEX), self._exact_chain(node.input(0))
            elif (
                has_trait(node, Trait.PERIODIC)
                and self._extremes.get(node.input(0), Range(0, 0)).width > _WIDEST_ANGLE
            ):
                yield Reason(Cause.WIDE_ANGLES), self._computation_of(node.input(0))
            elif node.op == "WHILE":
                yield Reason(Cause.LOOP_CONTROL), _loop_control(node)
        for node in nodes:
            if decoding := self._size_decoding(node):
                yield Reason(Cause.SIZE_DECODING), decoding

    def _variables(self, node: Node) -> list[Tensor]:
        return [t for t in node.present_inputs if t not in self._constants and t.dtype is DType.FLOAT32]

    def _variance(self, operand: Tensor) -> list[Node]:
        """square -> MEAN -> ADD(epsilon) -> SQRT -> operand. Empty if there is no such square."""
        if operand not in self._statistics:
            return []
        steps, border = _upstream(operand, lambda node: _is_cheap(node) and node.output in self._statistics)
        reductions, squaring = [node for node in border if has_trait(node, Trait.REDUCES)], []
        for reduction in reductions:
            layout, sources = _upstream(reduction.input(0), lambda node: has_trait(node, Trait.LAYOUT))
            squares = [node for node in sources if is_square(node) or node.op == "SQUARED_DIFFERENCE"]
            squaring += [*layout, *squares] if squares else []
        return squaring and [*steps, *reductions, *squaring]

    def _exponential_before(self, reduction: Node) -> list[Node]:
        """EXP, with any change of layout or masking between it and the sum."""
        between, border = _upstream(
            reduction.input(0), lambda node: has_trait(node, Trait.LAYOUT) or node.op == "MUL", reach=3
        )
        exponentials = [node for node in border if node.op == "EXP"]
        return exponentials and [*exponentials, *between]

    def _can_round_to_zero(self, operand: Tensor) -> bool:
        span = self._extremes.get(operand)
        return span is not None and max(span.low, -span.high) <= span.width / 255

    def _computation_of(self, operand: Tensor) -> list[Node]:
        """Back to the first operator that sums, or that stretches its input. An epsilon would not save it."""

        def passes(node: Node) -> bool:
            return (
                (_is_cheap(node) or has_trait(node, Trait.MOVES_DATA))
                and node.op != "EXP"
                and len(set(self._variables(node))) == 1
            )

        steps, border = _upstream(operand, passes, reach=4)
        computing = Trait.REDUCES | Trait.MULTIPLIES_MATRICES | Trait.ELEMENTWISE
        return [*steps, *(node for node in border if has_trait(node, computing) or node.op == "SOFTMAX")]

    def _application(self, seed: Node) -> list[Node]:
        """From a factor, such as 1 / sigma, to where it has been multiplied into the data.

        The factor differs by orders of magnitude between rows. Its product with the data does not.
        """
        divides_data = seed.op == "DIV" and not (
            seed.input(0) in self._constants or seed.input(0) in self._statistics
        )
        if divides_data or seed.op == "LOG":
            return []
        factors, products, region = {seed.output}, set[Tensor](), list[Node]()
        frontier = set(seed.output.consumers)
        while frontier and len(region) < 2 * _REACH:
            node = min(frontier, key=self._order.__getitem__)
            frontier.remove(node)
            sources = set(self._variables(node))
            if not _is_cheap(node) or sources.isdisjoint(factors):
                continue
            if sources - self._statistics <= factors and node.op != "LOG":
                factors.add(node.output)
                frontier.update(node.output.consumers)
            elif node.op in ("MUL", "DIV", "LOG") or sources <= factors | products:
                products.add(node.output)
            else:
                continue
            region.append(node)
        return region

    def _exact_chain(self, tensor: Tensor) -> list[Node]:
        return _upstream(tensor, lambda node: has_trait(node, Trait.ELEMENTWISE | Trait.MOVES_DATA))[0]

    def _arithmetic_on(self, integers: list[Tensor]) -> list[Node]:
        """Integers that are cast to float: they are exact, and differ from those seen in calibration."""
        sizes, region = set(integers), []
        for node in self._graph.nodes:
            sources = [tensor for tensor in node.present_inputs if tensor not in self._constants]
            if not has_trait(node, Trait.READS_SHAPE) and sources and sizes.issuperset(sources):
                # Not FILL or GATHER of real data, which only take their shape or position from a size.
                is_float = node.outputs and node.output.dtype is DType.FLOAT32
                if not is_float or node.op in ("CAST", "RANGE") or self._variables(node):
                    sizes.update(node.outputs)
                    region.append(node)
        return region

    def _index_arithmetic(self) -> list[Node]:
        """ARG_MAX -> CAST -> row and column, and on to the output if offsets are added to these."""
        indices: set[Tensor] = set()
        for node in self._graph.nodes:
            if (at := definition_of(node).index_output) is not None:
                indices.update(node.outputs[at : at + 1])
            elif not has_trait(node, Trait.READS_SHAPE) and not indices.isdisjoint(node.present_inputs):
                indices.update(t for t in node.outputs if t.dtype in (DType.INT32, DType.INT64))
        exact = self._arithmetic_on(list(indices))
        floats = [tensor for node in exact for tensor in node.outputs if tensor.dtype is DType.FLOAT32]
        return [*exact, *self._way_out(floats)]

    def _size_decoding(self, node: Node) -> list[Node]:
        """layer -> EXP -> MUL(anchors) -> output, where the sizes differ by orders of magnitude."""
        if not _stretches(node):
            return []
        after = self._way_out([node.output])
        if not after and not self._leaves(node.output):
            return []
        sizes = [node.output, *(each.output for each in after if each.op in ("MUL", "DIV"))]
        if not any(self._has_tiny_values(tensor) for tensor in sizes):
            return []
        source = next(iter(self._variables(node)), node.input(0))
        before, border = _upstream(source, lambda each: _is_cheap(each) or has_trait(each, Trait.MOVES_DATA))
        if not any(has_trait(each, Trait.MULTIPLIES_MATRICES) for each in border):
            return []
        # The operators that only cut the layer's result up lose nothing.
        arithmetic = _upstream(source, lambda each: each in before and has_trait(each, Trait.ELEMENTWISE))[0]
        return [*arithmetic, node, *after]

    def _has_tiny_values(self, tensor: Tensor, steps: int = 255) -> bool:
        span = self._extremes.get(tensor)
        return span is not None and 0 <= span.low < _FEWEST_STEPS * span.high / steps

    def _way_out(self, tensors: list[Tensor]) -> list[Node]:
        """The decoding steps by which these values leave the graph, without passing a layer."""
        reached: dict[Node, None] = {}
        for _ in range(2 * _REACH):
            readers = (node for tensor in tensors for node in tensor.consumers if has_trait(node, _DECODING))
            entered = dict.fromkeys(node for node in readers if node not in reached)
            reached |= entered
            tensors = [t for node in entered for t in node.outputs if t.dtype is DType.FLOAT32]
        kept: set[Node] = set()
        for node in sorted(reached, key=self._order.__getitem__, reverse=True):
            if any(self._leaves(t) or not kept.isdisjoint(t.consumers) for t in node.outputs):
                kept.add(node)
        return [node for node in reached if node in kept]

    def _leaves(self, tensor: Tensor) -> bool:
        """As an output, or into a detector's post-processing."""
        ends = ("CUSTOM", "NON_MAX_SUPPRESSION")
        return tensor in self._graph.outputs or any(node.op.startswith(ends) for node in tensor.consumers)

    def _front_end(self, node: Node) -> list[Node]:
        """waveform -> transform -> magnitude -> filter bank -> LOG. Quiet recordings stay small."""
        if not _compresses(node) or node.input(0) not in self._signals:
            return []
        if not self._has_tiny_values(node.input(0)):
            return []
        region, pending = {node: None}, [node]
        while pending:
            sources = (t.producer for t in pending.pop().present_inputs if t not in self._constants)
            found = dict.fromkeys(each for each in sources if each and each not in region)
            region |= found
            pending += found
        ops = {"SQUARE" if is_square(each) else each.op for each in region}
        # A filter bank on a spectrum that comes ready keeps its int8 weights, as long as int16 will do.
        is_wide = "SQUARE" in ops or "ABS" in ops or self._has_tiny_values(node.input(0), steps=2**15)
        has_filters = any(has_trait(each, Trait.MULTIPLIES_MATRICES) for each in region)
        return list(region) if "RFFT2D" in ops or (is_wide and has_filters) else []

    @cached_property
    def _signals(self) -> set[Tensor]:
        """The tensors that follow from the inputs by signal processing alone."""
        signals = set(self._graph.inputs)
        for node in self._graph.nodes:
            sources = [
                t for t in node.present_inputs if t not in self._constants and t.dtype.numpy.kind in "fc"
            ]
            if signals.issuperset(sources) and _keeps_level(node):
                signals.update(node.outputs)
        return signals


def _is_cheap(node: Node) -> bool:
    return has_trait(node, Trait.ELEMENTWISE | Trait.LAYOUT) or node.op == "BROADCAST_TO"


def _keeps_level(node: Node) -> bool:
    """A RELU behind a filter bank, whose weights are never negative, is only a safeguard."""
    if has_trait(node, Trait.MULTIPLIES_MATRICES) and node.options.get("fused_activation_function"):
        return is_plain_float(node.input(1)) and node.input(1).value.min(initial=0) >= 0
    if node.op == "RELU":
        return not (
            (before := node.input(0).producer)
            and (has_trait(before, Trait.MULTIPLIES_MATRICES) or before.op == "ADD")
        )
    return has_trait(node, _SIGNAL_PROCESSING) or node.op.startswith("CUSTOM")


def _exponents(node: Node) -> Array | None:
    return node.input(1).value if node.op == "POW" and is_plain_float(node.input(1)) else None


def _stretches(node: Node) -> bool:
    """EXP, a square, a higher power, or a constant to a power."""
    if node.op == "POW":
        return (exponents := _exponents(node)) is None or bool((exponents > 1).any())
    return node.op == "EXP" or is_square(node)


def _compresses(node: Node) -> bool:
    """LOG, or the root that stands in for it."""
    exponents = _exponents(node)
    return node.op == "LOG" or (exponents is not None and bool((exponents < 0.5).all()))


def _singular_operand(node: Node) -> Tensor | None:
    """The input at whose zero the result is infinite."""
    if node.op == "POW" and is_plain_float(node.input(1)) and (node.input(1).value < 0).any():
        return node.input(0)
    position = definition_of(node).pole
    return None if position is None or node.output.dtype is not DType.FLOAT32 else node.input(position)


def _loop_control(loop: Node) -> list[Node]:
    """A float counter whose step rounds to zero would never reach its limit."""
    condition, body = loop.body("cond_subgraph_index"), loop.body("body_subgraph_index")
    region = [node for node in condition.nodes if not has_trait(node, Trait.MULTIPLIES_MATRICES)]
    for tested, updated in zip(condition.inputs, body.outputs, strict=True):
        if tested.dtype is DType.FLOAT32 and any(node.op != "SHAPE" for node in tested.consumers):
            region += _upstream(updated, _is_cheap)[0]
    return region
