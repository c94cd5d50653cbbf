"""Marks that keep compressed weights compressed. One pass runs before folding, the other after it.

    constant -> layout* -> DEQUANTIZE
    constant -> layout* -> CAST -> [SUB zero point] -> MUL scale
       |                    |            |               |
  KEEP_PRECISION         NO_FOLD      DEQUANTIZATION  DEQUANTIZATION

The same pattern on an activation gets DEQUANTIZATION alone.
"""

from quantizer._graph import Graph, Mark, Node, Tensor
from quantizer._numerics import DType
from quantizer._ops import Trait, has_trait

_COMPRESSED = (DType.INT2, DType.INT4, DType.UINT4, DType.INT8, DType.UINT8, DType.INT16, DType.FLOAT16)


def constant_derived(graph: Graph) -> set[Tensor]:
    """The tensors that are constants, or are computed from constants alone."""
    derived = {tensor for tensor in graph.tensors if tensor.is_constant}
    for node in graph.nodes:
        if is_pure(node) and node.present_inputs and derived.issuperset(node.present_inputs):
            derived.update(node.outputs)
    return derived


def is_pure(node: Node) -> bool:
    """Whether the outputs depend on the inputs alone, and are all that the node does."""
    operands = (*node.present_inputs, *node.outputs)
    return not (
        node.op.startswith(("CUSTOM", "BUILTIN", "RANDOM", "MULTINOMIAL", "STABLEHLO_RNG"))
        or node.bodies
        or not node.outputs
        or any(tensor.is_variable or tensor.dtype is DType.RESOURCE for tensor in operands)
    )


def mark_conversions(graph: Graph) -> bool:
    derived = constant_derived(graph)
    for node in graph.nodes:
        node.marks -= {Mark.NO_FOLD, Mark.DEQUANTIZATION}
    for node in graph.nodes:
        if node.op == "DENSIFY":
            node.marks.add(Mark.NO_FOLD)
        if not _is_conversion(node):
            continue
        if node.input(0) in derived:
            node.marks.add(Mark.NO_FOLD)
        if node.op == "DEQUANTIZE":
            node.marks.add(Mark.DEQUANTIZATION)
        else:
            for step in _rescaling_steps(node, derived):
                step.marks.add(Mark.DEQUANTIZATION)
    return False


def mark_constants(graph: Graph) -> bool:
    for tensor in graph.tensors:
        tensor.marks.clear()
    for node in graph.nodes:
        if Mark.NO_FOLD in node.marks:
            source = node.input(0)
            while source.producer and has_trait(
                source.producer, Trait.LAYOUT
            ):  # Those that could not be folded.
                source = source.producer.input(0)
            if source.is_constant:
                source.marks.add(Mark.KEEP_PRECISION)
    return False


def _is_conversion(node: Node) -> bool:
    if node.op == "DEQUANTIZE":
        return True
    return node.op == "CAST" and node.input(0).dtype in _COMPRESSED and node.output.dtype.numpy.kind == "f"


def _rescaling_steps(cast: Node, derived: set[Tensor]) -> list[Node]:
    """Each MUL by a scale that the cast reaches, with the SUB of a zero point on the way to it."""

    def scalings(codes: Tensor) -> list[Node]:
        return [
            node for node, position in codes.uses if node.op == "MUL" and node.input(1 - position) in derived
        ]

    steps = scalings(cast.output)
    for node, position in cast.output.uses:
        if node.op == "SUB" and position == 0 and node.input(1) in derived and scalings(node.output):
            steps += [node, *scalings(node.output)]
    return steps
