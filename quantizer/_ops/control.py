"""Control flow and resource variables."""

from quantizer._graph import Node
from quantizer._ops.definition import Operator


def variable_name(handle: Node) -> str:
    """Two VAR_HANDLE operators mean the same variable when this is equal."""
    return repr([handle.options.get(option) or b"" for option in ("container", "shared_name")])


OPERATORS = [
    *(Operator(name, stays_float="it calls a subgraph") for name in ("WHILE", "IF", "STABLEHLO_COMPOSITE")),
    *(Operator(name, stays_float="variables are kept in float") for name in ("READ_VARIABLE", "ASSIGN_VARIABLE")),
]
