"""One definition for each operator, grouped by family."""

from quantizer._graph import Node
from quantizer._ops import (
    activations,
    arithmetic,
    circle,
    comparisons,
    control,
    conversions,
    curves,
    float_only,
    indexing,
    joins,
    layout,
    pooling,
    recurrent,
    reductions,
    softmax,
    weighted,
)
from quantizer._ops.definition import Constraint, Operator, UnsupportedError, Weights
from quantizer._ops.traits import Trait

_FAMILIES = (
    activations,
    arithmetic,
    circle,
    comparisons,
    control,
    conversions,
    curves,
    float_only,
    indexing,
    joins,
    layout,
    pooling,
    recurrent,
    reductions,
    softmax,
    weighted,
)
OPERATORS: dict[str, Operator] = {
    operator.name: operator for family in _FAMILIES for operator in family.OPERATORS
}


def definition_of(node: Node) -> Operator:
    """An operator without a definition is passed through in float."""
    if known := OPERATORS.get(node.op):
        return known
    if node.op.startswith("CUSTOM:"):
        return Operator(node.op, stays_float="it is a custom operator")
    return Operator(node.op)


def has_trait(node: Node, traits: Trait) -> bool:
    """Any of these."""
    return (known := OPERATORS.get(node.op)) is not None and known.has(traits)


def operators_with(traits: Trait) -> frozenset[str]:
    """The names of those that have any of these."""
    return frozenset(name for name, operator in OPERATORS.items() if operator.has(traits))


__all__ = [
    "OPERATORS",
    "Constraint",
    "Operator",
    "Trait",
    "UnsupportedError",
    "Weights",
    "definition_of",
    "has_trait",
    "operators_with",
]
