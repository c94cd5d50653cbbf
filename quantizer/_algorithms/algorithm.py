"""The interface of every accuracy method."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from quantizer._algorithms.candidate import Candidate
from quantizer._algorithms.context import Context
from quantizer._graph import Model, Node
from quantizer._graph.interface import entry_graphs
from quantizer._ops import definition_of
from quantizer._planning import Plan

WORTH_AN_OPERATOR_DB = 0.5  # A method that adds operators makes the model slower.


class Applied(NamedTuple):
    candidate: Candidate | None  # An edited copy, or None if there was nothing to do.
    skipped: Mapping[Node, str] = {}  # The layers that the method is meant for but left alone, and why.


def layers_in_bodies(model: Model, plan: Plan) -> dict[Node, str]:
    """The quantized layers that a method skips if it works on the graphs of the signatures alone."""
    entries = entry_graphs(model)
    nodes = (node for graph in model.graphs if graph not in entries for node in graph.nodes)
    layers = [node for node in nodes if node in plan.types and definition_of(node).weights]
    return dict.fromkeys(layers, "it is inside an IF, a WHILE or a composite")


@dataclass(frozen=True, eq=False)
class Algorithm:
    """`apply` checks beforehand what it cannot handle. An exception from it is a bug, and ends the run."""

    name: str
    apply: Callable[[Candidate, Context], Applied]
    min_gain_db: float = 0.0  # On held-out samples, for it to be kept.
    is_baseline: bool = False  # It is always kept, and the others are measured from it. These come first.
    prepares: Algorithm | None = None  # It only opens the way for that one, which then runs anew behind it.
    chooses_ranges: bool = False  # It gives way to a range method that the user chose.
    # For the greatest effort: fields of `Caution` that it reads, and the factors to try on each.
    strengths: Mapping[str, Sequence[float]] = field(default_factory=dict)
