"""Which stored shapes can be relied on."""

from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import Shape
from quantizer._ops.layout import requested_shape


class KnownShapes:
    """A stored 1 may stand for any size, and some tools forget the signature that says so."""

    def __init__(self, graph: Graph) -> None:
        self._doubtful: set[Tensor] = set()
        for node in graph.nodes:
            if not self._gives_static_shapes(node):
                self._doubtful.update(tensor for tensor in node.outputs if -1 not in tensor.dimensions)

    def dimensions(self, tensor: Tensor) -> Shape | None:
        """With -1 where a size varies. None if not even that is known."""
        return None if tensor in self._doubtful else tensor.dimensions

    def static(self, tensor: Tensor) -> Shape | None:
        return None if -1 in tensor.dimensions else self.dimensions(tensor)

    def as_reshape_operand(self, tensor: Tensor) -> Shape | None:
        """The dimensions, if a RESHAPE can work them out: it infers one size at most."""
        dimensions = self.dimensions(tensor)
        return None if dimensions is None or dimensions.count(-1) > 1 or 0 in dimensions else dimensions

    def _gives_static_shapes(self, node: Node) -> bool:
        if node.op == "RESHAPE":
            requested = requested_shape(node)
            if requested is not None and -1 not in requested:
                return requested == node.output.shape
        if node.op.startswith(("CUSTOM", "BUILTIN")) or node.bodies:
            return False
        return all(self.static(tensor) is not None for tensor in node.present_inputs)
