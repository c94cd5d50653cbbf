"""Nodes that run as one kernel."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from quantizer._graph import Node, Tensor
from quantizer._numerics import Shape
from quantizer._runtime.constants import is_static
from quantizer._runtime.schedule.moves import Copy, Matrices
from quantizer._runtime.schedule.shapes import matmul_operand_shapes
from quantizer._runtime.schedule.support import Kind, kind_of


@dataclass(eq=False)
class Group:
    """An operator with a kernel of its own, a loop of elementwise ones, or one and then the other."""

    nodes: list[Node]  # All of them, in order.
    head: Node | None = None
    loop: list[Node] = field(default_factory=list)
    result: Tensor | None = None  # What the head hands to the loop: its output, or that reshaped.
    shape: Shape = ()  # What the loop runs over.
    outputs: list[Tensor] = field(default_factory=list)  # What is needed outside the group.
    ended_because: str = ""

    pad: Node | None = None  # Folded into the convolution at the head.
    copies: list[Copy] = field(default_factory=list)  # For a head that moves data.

    # For matrix products. The tail is the second product of an attention, which reads the loop's rows.
    matrices: dict[tuple[Node, int], Matrices] = field(default_factory=dict)
    tail: Node | None = None
    tail_source: Tensor | None = None
    tail_target: Matrices | None = None

    @property
    def moves_data(self) -> bool:
        head = self.head
        return head is not None and (kind_of(head) in (Kind.MOVEMENT, Kind.RESHAPE) or head.op == "ASSIGN")

    @property
    def inputs(self) -> list[Tensor]:
        """What it reads from the arena."""
        made = {tensor for node in self.nodes for tensor in node.outputs}
        read = dict.fromkeys(tensor for node in self.nodes for tensor in node.present_inputs)
        return [tensor for tensor in read if tensor not in made and not is_static(tensor)]

    def multiplications(self, shapes: Mapping[Tensor, Shape]) -> int:
        count = 0
        for node in filter(None, (self.head, self.tail)):
            if node.op == "BATCH_MATMUL":
                count += math.prod(shapes[node.output]) * matmul_operand_shapes(node, shapes)[0][-1]
            elif node.op in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"):
                count += math.prod(shapes[node.output][:-1]) * math.prod(shapes[node.input(1)])
        return count
