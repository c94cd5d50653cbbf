"""Works out which output of an entry point is the next value of which input.

Names come first. Exporters often lose them, so the graph is asked next, from the closest link to the loosest:

    moved      buffer -> CONCATENATION -> SLICE -> buffer'      a convolution's buffer, or a KV cache
    blended    c -> MUL(gate) -> ADD -> c'                      an LSTM's cell state, or a GRU's state
    computed   h -> FULLY_CONNECTED -> ... -> h'                anything else
"""

import re
from collections.abc import Callable, Collection, Iterable

from quantizer._graph import EntryPoint, Node, Port, Tensor
from quantizer._ops import Trait, has_trait
from quantizer._ops.conversions import CONVERSIONS
from quantizer._passes.cells import find_cells
from quantizer._passes.paths import anything, blends, downstream, is_pointwise, moves_values, unreshaped

Positions = dict[int, int]  # From inputs to outputs.

_DIRECTIONS = {"in", "input", "inputs", "out", "output", "outputs", "new", "next", "prev", "previous", "old"}
_DIRECTIONS |= {"past", "present", "updated", "initial", "init", "final", "last"}
_STATE_WORDS = {
    "state",
    "states",
    "cache",
    "caches",
    "kv",
    "hidden",
    "cell",
    "buffer",
    "buf",
    "memory",
    "mem",
}
_STATE_WORDS |= {"h", "c", "past"}
_ALIASES = {"h0": "h", "hn": "h", "c0": "c", "cn": "c"}  # As PyTorch's documentation names them.


def _words(name: str) -> list[str]:
    name = re.sub(r"([a-z])([A-Z])", r"\1_\2", re.sub(r"^serving_default_|:\d+$", "", name)).lower()
    return re.findall(r"[a-z]+|\d+", _ALIASES.get(name, name).replace("past_key_values", "past"))


def stem(entry: EntryPoint, port: Port) -> str:
    """Its name, without the signature's and the words that tell an input from an output. Often empty."""
    words = [word for word in _words(port.name.removeprefix(f"{entry.key}_")) if word not in _DIRECTIONS]
    return "_".join(words) if any(map(str.isalpha, words)) else ""


def is_named_as_state(port: Port) -> bool:
    return not _STATE_WORDS.isdisjoint(_words(port.name))


def can_feed(output: Tensor, input: Tensor) -> bool:
    sizes = output.dimensions, input.dimensions
    is_real = [tensor.is_quantized or tensor.dtype.numpy.kind == "f" for tensor in (output, input)]
    return (
        (all(is_real) or output.dtype is input.dtype)
        and len(sizes[0]) == len(sizes[1])
        and all(one == other or -1 in (one, other) for one, other in zip(*sizes, strict=True))
    )


def pair_up(entry: EntryPoint, inputs: Collection[int], taken: Collection[int] = ()) -> Positions:
    """For those of these inputs that leave one answer, among the outputs that are not taken."""
    return _pair_up(entry, inputs, taken, (_named, _moved, _blended, _computed))


def likely_pairs(entry: EntryPoint, inputs: Collection[int]) -> Positions:
    """A guess for a message: where several outputs fit, the order decides."""
    pairs = pair_up(entry, inputs)
    for at in (at for at in inputs if at not in pairs):
        fitting = [out for out in _fitting(entry, at) if out not in pairs.values()]
        left = sum(
            other not in pairs and bool(set(fitting) & set(_fitting(entry, other))) for other in inputs
        )
        if fitting:  # States tend to come after the result.
            pairs[at] = fitting[-min(left, len(fitting))]
    return pairs


def evident_pairs(entry: EntryPoint) -> Positions:
    """Those that the model alone shows to be state. A shape and a path would fit many other inputs too."""
    every = range(len(entry.inputs))
    if len(every) < 2 or not any(_fitting(entry, at) for at in every):
        return {}
    pairs = _pair_up(entry, every, (), (_named_as_state, _updated, _gated, _looped))
    # An LSTM's other state is multiplied into the gates of its cell, as its data is.
    behind = downstream((entry.outputs[out].tensor for out in pairs.values()), is_pointwise)
    outputs = {at for at, port in enumerate(entry.outputs) if port.tensor not in behind}
    others = [at for at in every if at not in pairs]
    pairs |= _pair_up(entry, others, {*pairs.values(), *outputs}, (_moved, _recurs))
    return pairs if len(pairs) < len(every) else {}


_Link = Callable[[EntryPoint, int], list[int]]  # The outputs that an input may be paired with.


def _pair_up(
    entry: EntryPoint, inputs: Collection[int], taken: Collection[int], links: Iterable[_Link]
) -> Positions:
    pairs: Positions = {}
    options = [{at: link(entry, at) for at in inputs} for link in links]
    ends = {at: unreshaped(port.tensor) for at, port in enumerate(entry.outputs)}
    wanted = {out for each in options for outs in each.values() for out in outs}
    behind = {out: downstream([ends[out]], anything) for out in wanted}

    def first_of(outs: list[int]) -> int | None:
        """The one from which the others are computed, as a later layer's state or the result is."""
        used = {ends[out] for out in pairs.values()}
        outs = [out for out in outs if out not in taken and ends[out] not in used]
        firsts = [out for out in outs if all(ends[other] in behind[out] for other in outs)]
        return firsts[-1] if firsts else None  # If there are several, they hold the same values.

    def settled(among: dict[int, list[int]]) -> Positions:
        claims: dict[int, list[int]] = {}
        for at, outs in among.items():
            if at not in pairs and (out := first_of(outs)) is not None:
                claims.setdefault(out, []).append(at)
        named = {
            out: [at for at in ats if is_named_as_state(entry.inputs[at])] for out, ats in claims.items()
        }
        return {own[0]: out for out, ats in claims.items() if len(own := named[out] or ats) == 1}

    while found := next(filter(None, map(settled, options)), None):
        pairs |= found
    return dict(sorted(pairs.items()))


def _fitting(entry: EntryPoint, at: int, among: Collection[Tensor] | None = None) -> list[int]:
    return [
        out
        for out, port in enumerate(entry.outputs)
        if can_feed(port.tensor, entry.inputs[at].tensor) and (among is None or port.tensor in among)
    ]


def _named(entry: EntryPoint, at: int) -> list[int]:
    own = stem(entry, entry.inputs[at])
    return [out for out in _fitting(entry, at) if own and stem(entry, entry.outputs[out]) == own]


def _named_as_state(entry: EntryPoint, at: int) -> list[int]:
    return _named(entry, at) if is_named_as_state(entry.inputs[at]) else []


def _moved(entry: EntryPoint, at: int) -> list[int]:
    """A buffer of one step is not read for its next value. That is what the buffer is joined with."""
    source = entry.inputs[at].tensor
    if found := _fitting(entry, at, downstream([source], moves_values)):
        return found
    joins = (node for tensor in downstream([source], _lays_out) for node in tensor.consumers)
    beside = {unreshaped(t) for node in joins if node.op == "CONCATENATION" for t in node.present_inputs}
    return [out for out in _fitting(entry, at) if unreshaped(entry.outputs[out].tensor) in beside]


def _updated(entry: EntryPoint, at: int) -> list[int]:
    """Some of its values stay, and others are new."""
    source = entry.inputs[at].tensor
    kept = downstream([source], moves_values)
    joins = (node for tensor in kept for node in tensor.consumers)
    joined = [
        node.output
        for node in joins
        if (node.op == "DYNAMIC_UPDATE_SLICE" and node.input(0) in kept)
        or (node.op == "CONCATENATION" and node.input(0) in kept and not kept.issuperset(node.present_inputs))
    ]
    return _fitting(entry, at, downstream(joined, moves_values))


def _blended(entry: EntryPoint, at: int) -> list[int]:
    return _fitting(entry, at, downstream([entry.inputs[at].tensor], blends))


def _gated(entry: EntryPoint, at: int) -> list[int]:
    """It is the memory of a recurrent cell."""
    source = entry.inputs[at].tensor
    kept = downstream([source], moves_values)
    updated = [cell.new for cell in find_cells(entry.graph) if cell.old in kept]
    return _fitting(entry, at, downstream(updated, moves_values))


def _looped(entry: EntryPoint, at: int) -> list[int]:
    """A loop around a recurrent cell starts from it, and changes it."""
    results = [
        node.outputs[place]
        for tensor in downstream([entry.inputs[at].tensor], _lays_out)
        for node, place in tensor.uses
        if node.op == "WHILE" and any(find_cells(body := node.body("body_subgraph_index")))
        if body.outputs[place] is not body.inputs[place]
    ]
    return _fitting(entry, at, downstream(results, moves_values))


def _computed(entry: EntryPoint, at: int) -> list[int]:
    return _fitting(entry, at, downstream([entry.inputs[at].tensor], anything))


def _recurs(entry: EntryPoint, at: int) -> list[int]:
    """An output that a weighted sum of this input gives, with no other matrix product between."""
    moved = downstream([entry.inputs[at].tensor], moves_values)
    products = [n.output for t in moved for n in t.consumers if has_trait(n, Trait.MULTIPLIES_MATRICES)]
    return _fitting(entry, at, downstream(products, is_pointwise))


def _lays_out(node: Node) -> bool:
    return has_trait(node, Trait.LAYOUT) or node.op in CONVERSIONS
