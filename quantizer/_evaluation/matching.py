"""Which tensor of the float graph each tensor of a quantized graph stands for."""

from collections import Counter, defaultdict
from itertools import permutations

import numpy as np

from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import Array, Shape
from quantizer._ops.conversions import CONVERSIONS
from quantizer._ops.integer import Activation, fused_activation
from quantizer._passes.expansion import real_values
from quantizer._passes.names import short_name
from quantizer._passes.rotation import ROTATED
from quantizer._runtime.constants import expands_constant, is_static, static_value

_FOLDED = ("MUL", "ADD", "SUB")
_MAX_RANK, _CLEARLY_BETTER, _VALUES_COMPARED = 5, 0.2, 4096


def real_constant(tensor: Tensor) -> Array:
    if tensor.scale_tensors and tensor.is_constant and (blocks := real_values(tensor)) is not None:
        return blocks
    values = static_value(tensor)
    return tensor.params.dequantize(values) if tensor.is_quantized and tensor.qparams else values


def variables(node: Node) -> list[Tensor]:
    """A fused recurrent operator's own state is none of them."""
    return [t for t in node.present_inputs if not is_static(t) and (t.producer or not t.is_variable)]


def match_tensors(reference: Graph, graph: Graph, ends: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """`ends` pairs the inputs and outputs. The rest goes by name, and by structure where that fails."""
    nodes = [node for node in graph.nodes if not expands_constant(node)]
    # Conversions do not change what a tensor stands for, and tools give the old name to either side.
    roots = {tensor: tensor for tensor in graph.inputs}
    for node in nodes:
        roots |= {t: roots.get(node.input(0), t) if node.op in CONVERSIONS else t for t in node.outputs}
    forms = defaultdict(list)
    for tensor, root in roots.items():
        forms[root].append(tensor)

    computed = [tensor for node in reference.nodes if not expands_constant(node) for tensor in node.outputs]
    counts = Counter(tensor.name for tensor in computed)
    by_name = {tensor.name: tensor for tensor in computed if tensor.name and counts[tensor.name] == 1}
    by_name |= {short_name(name): tensor for name, tensor in by_name.items()}
    matches = {roots[own]: other for own, other in ends.items() if own in roots}
    for root, tensors in forms.items():
        named = next((by_name[tensor.name] for tensor in tensors if tensor.name in by_name), None)
        if named and root not in matches and root.producer and _could_be(root, named):
            matches[root] = _after_fusion(root.producer, named)

    taken = set(matches.values())
    for node in nodes:
        if node.name.endswith(ROTATED):
            continue
        if node.outputs and roots[node.output] not in matches and node.op not in CONVERSIONS:
            sources = [matches.get(roots.get(tensor, tensor)) for tensor in variables(node)]
            if twins := _by_structure(node, sources, taken):
                matches |= dict(zip(node.outputs, twins, strict=True))
                taken.update(twins)
            elif (
                (named := by_name.get(node.name)) and named not in taken and _is_same_size(node.output, named)
            ):
                matches[node.output] = named  # An operator of another kind has taken its place.
                taken.add(named)
    return {tensor: matches[root] for tensor, root in roots.items() if root in matches}


def axis_order(twin: Array, values: Array) -> Shape:
    """How to transpose the float model's tensor, if the other model computes it in another layout."""
    same, sizes = tuple(range(twin.ndim)), [size for size in values.shape if size != 1]
    others = [
        order
        for order in (permutations(same) if twin.ndim <= _MAX_RANK else ())
        if [twin.shape[axis] for axis in order if twin.shape[axis] != 1] == sizes
    ]
    if others in ([], [same]) or not values.size:
        return same
    drawn = np.random.default_rng(0).integers(values.size, size=_VALUES_COMPARED)

    def likeness(order: Shape) -> float:
        with np.errstate(all="ignore"):
            correlation = np.corrcoef(twin.transpose(order).flat[drawn], values.flat[drawn])[0, 1]
        return float(np.nan_to_num(correlation)) + _CLEARLY_BETTER * (order == same and same in others)

    return max([same, *others], key=likeness)


def _could_be(tensor: Tensor, named: Tensor) -> bool:
    """Converters number their names anew, so a name alone can lead to a neighbour."""
    assert tensor.producer and named.producer
    is_fused = named.producer.op in (*_FOLDED, *Activation.__members__, "RESHAPE", "SQUEEZE", "EXPAND_DIMS")
    return _is_same_size(tensor, named) and (is_fused or named.producer.op == tensor.producer.op)


def _is_same_size(one: Tensor, other: Tensor) -> bool:
    return -1 in one.dimensions + other.dimensions or bool(np.prod(one.shape) == np.prod(other.shape))


def _by_structure(node: Node, sources: list[Tensor | None], taken: set[Tensor]) -> list[Tensor]:
    if not sources or sources[0] is None:
        return []
    candidates = [
        other
        for other in sources[0].consumers
        if other.op == node.op and variables(other) == sources and len(other.outputs) == len(node.outputs)
    ]
    for other in sorted(candidates, key=lambda other: _distance(node, other)):
        twins = [_after_fusion(node, other.output), *other.outputs[1:]]
        if twins[0] not in taken:
            return twins
    return []


def _distance(node: Node, other: Node) -> float:
    """Tells siblings apart by their constants, such as the three projections of an attention."""
    ours, theirs = ([t for t in each.present_inputs if is_static(t)][:1] for each in (node, other))
    if not ours or [t.shape for t in ours] != [t.shape for t in theirs]:
        return 0.0 if ours == theirs else np.inf
    one, two = (real_constant(tensors[0]).astype(np.float64) for tensors in (ours, theirs))
    return float(np.square(one - two).sum() / (np.square(two).sum() + 1e-30))


def _after_fusion(node: Node, twin: Tensor) -> Tensor:
    """If the quantized operator has taken in an activation, it stands for that activation's output."""
    activation, tensor = fused_activation(node), twin
    if activation and twin.producer and twin.producer.op == node.op and not fused_activation(twin.producer):
        while len(readers := tensor.consumers) == 1 and len(variables(readers[0])) == 1:
            tensor = readers[0].output
            if readers[0].op == activation.name or fused_activation(readers[0]) == activation:
                return tensor
            if readers[0].op not in _FOLDED:
                break
    return twin
