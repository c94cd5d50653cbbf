"""What `model_run` does, in order."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from quantizer._firmware.routine import Operand, Overlap, Routine
from quantizer._graph import Node, Tensor


@dataclass(frozen=True)
class Call:
    """`numbers` holds an offset in bytes for each operand and then, in strips, the rows."""

    routine: Routine
    operands: list[Operand]
    numbers: list[int]

    @classmethod
    def of(cls, routine: Routine) -> "Call":
        return cls(routine, routine.operands, [0] * len(routine.operands))


@dataclass(frozen=True)
class Phase:
    """Calls that are repeated. Each turn adds `strides` to their numbers."""

    calls: list[Call]
    turns: int = 1
    strides: list[list[int]] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class Step:
    """One operator, or several that take turns on strips of their images."""

    nodes: list[Node]
    phases: list[Phase]
    reads: list[Tensor]
    writes: list[Tensor]
    scratch_bytes: int = 0
    overlaps: dict[Tensor, Overlap] = field(default_factory=dict)  # Of the last write, with each input.

    @property
    def routines(self) -> Iterator[Routine]:
        return (call.routine for phase in self.phases for call in phase.calls)

    @property
    def constant_bytes(self) -> int:
        tables = {id(each): each for routine in self.routines for each in routine.operands}
        return sum(table.nbytes for table in tables.values() if isinstance(table, np.ndarray))


def step_of(node: Node, routine: Routine | None) -> Step:
    reads = [tensor for tensor in node.present_inputs if not tensor.is_constant]
    if routine is None:
        return Step([node], [], reads, list(node.outputs))
    phases = [Phase([Call.of(routine)])]
    return Step([node], phases, reads, list(node.outputs), routine.scratch_bytes, routine.overlaps)
