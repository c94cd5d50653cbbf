"""What each input of a text model is for, and which output predicts its tokens.

The graph tells most of it, since an export from positional arguments has only names like `args_0`.
"""

import re
from dataclasses import dataclass

from quantizer._graph import EntryPoint, Port, Tensor
from quantizer._ops import Trait, has_trait
from quantizer._ops.conversions import CONVERSIONS

# Each lookup with the operand that holds its table.
_LOOKUPS = {"GATHER": 0, "GATHER_ND": 0, "EMBEDDING_LOOKUP": 1}
_KEEP_INDICES = ("CAST", "ADD", "SELECT", "SELECT_V2", "MINIMUM", "MAXIMUM")  # As around a negative index.
_MOST_TYPES = 16  # A larger table is not one of token types.
_NAMES = {"mask": "mask", "types": "type|segment", "positions": r"(?<![a-z])pos(?![a-z])|position"}


@dataclass(frozen=True)
class TextInputs:
    """Positions among the inputs of one entry point."""

    tokens: int
    vocabulary: int  # The rows of the table that the tokens look up.
    mask: int | None = None  # Of the tokens' shape, with 0 for padding.
    types: int | None = None
    positions: int | None = None
    causal_mask: int | None = None  # A row for each token, and a column for each place in the KV cache.
    logits: int | None = None  # Among the outputs: a score for each word of the vocabulary, at each place.


def text_inputs(entry: EntryPoint, *, is_language: bool = False) -> TextInputs | None:
    """None unless an input holds tokens. With `is_language`, any output that may be their logits is."""
    tables = {at: table_of(port.tensor) for at, port in enumerate(entry.inputs)}
    named = {at: _named_role(port) for at, port in enumerate(entry.inputs)}
    candidates = [
        (table[0], "decoder" in entry.inputs[at].name.lower(), -at, table)
        for at, table in tables.items()
        if table and not named[at] and len(entry.inputs[at].tensor.shape) in (1, 2)
    ]
    if not candidates:
        return None
    *_, place, table = max(candidates)
    tokens, roles = entry.inputs[-place].tensor, dict[str, int]()
    for at, port in enumerate(entry.inputs):
        if port.tensor is not tokens and (role := _role(port.tensor, named[at], tables[at], tokens, table)):
            roles.setdefault(role, at)
    outputs = enumerate(entry.outputs)
    logits = next((at for at, port in outputs if _are_logits(port.tensor, tokens, table, is_language)), None)
    return TextInputs(-place, table[0], logits=logits, **roles)


def table_of(indices: Tensor) -> tuple[int, int] | None:
    """The rows and the width of the largest table of real numbers that these are looked up in."""
    found, pending, seen = [], [indices], {indices}
    while pending:
        for node, position in (tensor := pending.pop()).uses:
            following = []
            if node.op in _LOOKUPS:
                table = node.input(_LOOKUPS[node.op])
                is_real = table.is_quantized or table.dtype.numpy.kind == "f"
                if table is not tensor and is_real and len(table.shape) == 2 and not node.options.get("axis"):
                    found.append((table.shape[0], table.shape[1]))
            elif node.op == "STABLEHLO_COMPOSITE":
                following = [body.inputs[position] for body in node.called_graphs()]
            elif has_trait(node, Trait.MOVES_DATA) or node.op in _KEEP_INDICES:
                # Keras takes tokens as floats. Only a cast makes indices of those.
                following = [each for each in node.outputs if each.dtype.is_integer and not each.is_quantized]
            pending += [each for each in following if each not in seen]
            seen.update(following)
    return max(found, default=None)


def _named_role(port: Port) -> str | None:
    return next((role for role, pattern in _NAMES.items() if re.search(pattern, port.name.lower())), None)


def _role(
    tensor: Tensor, named: str | None, own: tuple[int, int] | None, tokens: Tensor, table: tuple[int, int]
) -> str | None:
    shape, wanted = tensor.dimensions, tokens.dimensions
    if len(shape) == 4:
        return "causal_mask" if named == "mask" and shape[2] == wanted[-1] else None
    if named and shape in (wanted, wanted[-1:]):
        return named if shape == wanted or named == "positions" else None
    if shape != wanted or own == table or (tensor.dtype.numpy.kind == "f" and not own):
        return None
    return "mask" if not own else "types" if own[0] <= _MOST_TYPES else "positions"


def _are_logits(output: Tensor, tokens: Tensor, table: tuple[int, int], is_language: bool) -> bool:
    """They may be of the last place alone. A table may be padded with a few rows that no token has."""
    shape, (rows, width) = output.dimensions, table
    if len(shape) != len(tokens.shape) + 1 or shape[-2] not in (1, -1, tokens.dimensions[-1]):
        return False
    node = output.producer
    while node and (has_trait(node, Trait.LAYOUT) or node.op in CONVERSIONS):
        node = node.input(0).producer
    is_real = output.is_quantized or output.dtype.numpy.kind == "f"
    if not is_real or (node and node.op in ("SOFTMAX", "LOGISTIC")):
        return False
    return is_language or (0.98 * rows <= shape[-1] <= rows and shape[-1] != width and rows > _MOST_TYPES)
