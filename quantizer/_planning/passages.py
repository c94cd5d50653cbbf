"""Types for what has none of its own: values that cross graphs, and operators that only read a shape."""

from quantizer._graph import Node, Tensor, Use
from quantizer._numerics import DType
from quantizer._ops import Trait, has_trait
from quantizer._ops.control import ACCESSES, Passage
from quantizer._planning.plan import Plan
from quantizer._planning.support import were_seen
from quantizer._reasons import Cause, Reason


class Ends:
    """Gives a value that crosses graphs the narrowest type of the operators at its ends."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._types: dict[Use | Tensor, DType] = {}

    def decide(self, passage: Passage) -> None:
        plan, tensors = self._plan, [*passage.arrivals, *passage.departures]
        if any(tensor.dtype is not DType.FLOAT32 for tensor in tensors):
            return
        node = passage.nodes[0]
        if not were_seen(tensors, plan):
            plan.reasons.update(dict.fromkeys(passage.nodes, Reason(Cause.UNREACHED_PATH)))
            return
        found = self._neighbours(passage)
        if plan.settings.widest is not DType.FLOAT32:
            found = found or {plan.settings.scheme.activations}
        condition = node.body("cond_subgraph_index") if node.op == "WHILE" else None
        if condition and _is_tested(condition.inputs[passage.reads[0].position]):
            plan.reasons[node] = Reason(Cause.LOOP_VALUE)
        elif found:
            plan.passages[passage] = dtype = min(found, key=lambda dtype: (dtype.bits, dtype.name))
            self._types.update(dict.fromkeys([*passage.arrivals, *passage.reads], dtype))

    def follow_input(self, node: Node) -> None:
        """SHAPE takes any type, so it should never be the cause of a conversion."""
        source = node.input(0)
        others = [self._read_as(use) for use in source.uses if not has_trait(use.node, Trait.READS_SHAPE)]
        dtype = self._written_as(source) or next(filter(None, others), None)
        if dtype:
            self._plan.types[node] = dtype
        elif self._plan.settings.widest is DType.FLOAT32:
            del self._plan.types[node]
            self._plan.reasons[node] = Reason(Cause.READS_SHAPE)

    def _neighbours(self, passage: Passage) -> set[DType]:
        node = passage.nodes[0]
        # For a call only the bodies count: the caller converts once, and they would on every turn.
        arrivals = [tensor for tensor in passage.arrivals if node.op in ACCESSES or tensor.producer is None]
        departures = passage.departures[0 if node.op in ACCESSES else len(passage.reads) :]
        readers = (
            self._read_as(use)
            for t in arrivals
            for use in t.uses
            if not has_trait(use.node, Trait.READS_SHAPE)
        )
        found = set(filter(None, [*readers, *map(self._written_as, departures)]))
        return found or (self._converted_types(passage) if node.op in ACCESSES else set())

    def _converted_types(self, variable: Passage) -> set[DType]:
        """In a partly quantized model, a float variable may stand between conversions."""
        writers = [tensor.producer for tensor in variable.departures if tensor.producer]
        held = {node.input(0).dtype for node in writers if node.op == "DEQUANTIZE"}
        return held & {self._plan.settings.scheme.activations, DType.INT8}

    def _read_as(self, use: Use) -> DType | None:
        return self._types.get(use) or self._plan.types.get(use.node)

    def _written_as(self, tensor: Tensor) -> DType | None:
        return self._types.get(tensor) or (self._plan.types.get(tensor.producer) if tensor.producer else None)


def _is_tested(tensor: Tensor) -> bool:
    return any(not has_trait(node, Trait.READS_SHAPE) for node in tensor.consumers)
