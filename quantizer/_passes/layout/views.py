"""A tensor and its transposes are views of the same values."""

import math
from typing import NamedTuple

from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import DType
from quantizer._passes.dequantization import constant_derived
from quantizer._passes.editing import same_encoding
from quantizer._passes.layout.forms import Order, permuted
from quantizer._passes.shapes import KnownShapes

_TYPES = (DType.FLOAT32, DType.INT8, DType.UINT8, DType.INT16, DType.INT32, DType.INT64, DType.BOOL)


class View(NamedTuple):
    """Axes of 1 stand in their own order, since it makes no difference which of them goes where."""

    root: Tensor
    order: Order


class Views:
    def __init__(self, graph: Graph) -> None:
        self.shapes, self._constants = KnownShapes(graph), constant_derived(graph)
        self.movers: dict[Node, None] = {}  # The TRANSPOSEs, and the RESHAPEs that only move axes of 1.
        self._orders: dict[Tensor, tuple[Tensor, Order]] = {}
        self._aliases: dict[Tensor, list[Tensor]] = {}
        for node in graph.nodes:
            if (order := self._order_of(node)) is not None:
                root, earlier = self.origin(node.input(0))
                self.movers[node] = None
                self._orders[node.output] = root, permuted(earlier, order)
                self._aliases.setdefault(root, [root]).append(node.output)

    def origin(self, tensor: Tensor) -> tuple[Tensor, Order]:
        return self._orders.get(tensor) or (tensor, tuple(range(len(tensor.shape))))

    def aliases(self, root: Tensor) -> list[Tensor]:
        return self._aliases.get(root, [root])

    def of(self, tensor: Tensor, order: Order | None = None) -> View:
        """What the tensor holds, or would hold if it were transposed."""
        root, own = self.origin(tensor)
        whole, units = permuted(own, order) if order else own, self._unit_axes(root)
        in_turn = iter(units)
        return View(root, tuple(next(in_turn) if axis in units else axis for axis in whole))

    def can_transpose(self, tensor: Tensor) -> bool:
        has_one_scale = not (tensor.scale_tensors or (tensor.qparams and tensor.qparams.is_per_axis))
        is_plain = not tensor.is_variable and tensor not in self._constants and 0 not in tensor.shape
        return is_plain and has_one_scale and tensor.dtype in _TYPES

    def moved_bytes(self, one: View, other: View) -> int:
        """Zero where a RESHAPE leads from one to the other."""
        root, units = one.root, self._unit_axes(one.root)
        ours, theirs = ([axis for axis in view.order if axis not in units] for view in (one, other))
        is_reshape = ours == theirs and self.shapes.as_reshape_operand(root) is not None
        return 0 if is_reshape else math.prod(root.shape) * root.dtype.numpy.itemsize

    def _unit_axes(self, tensor: Tensor) -> list[int]:
        return [axis for axis, size in enumerate(self.shapes.dimensions(tensor) or ()) if size == 1]

    def _order_of(self, node: Node) -> Order | None:
        if node.op not in ("TRANSPOSE", "RESHAPE") or not same_encoding(node.input(0), node.output):
            return None
        rank = len(node.input(0).shape)
        if not rank or rank != len(node.output.shape) or not self.can_transpose(node.input(0)):
            return None
        if node.op == "TRANSPOSE":
            order = tuple((node.input(1).value.ravel() % rank).tolist()) if node.input(1).is_constant else ()
            return order if sorted(order) == list(range(rank)) else None
        before, after = self.shapes.as_reshape_operand(node.input(0)), self.shapes.dimensions(node.output)
        if before is None or after is None or [n for n in before if n != 1] != [n for n in after if n != 1]:
            return None
        axes = {
            is_unit: [a for a, n in enumerate(before) if (n == 1) is is_unit] for is_unit in (False, True)
        }
        return tuple(axes[size == 1].pop(0) for size in after)
