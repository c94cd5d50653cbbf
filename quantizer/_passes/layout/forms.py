"""How an operator computes the same values on tensors whose axes are in another order."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantizer._graph import Buffer, Node, Tensor
from quantizer._numerics import Array, Shape
from quantizer._ops import Trait, operators_with
from quantizer._ops.reductions import reduced_axes
from quantizer._passes.shapes import KnownShapes

Order = tuple[int, ...]  # As TRANSPOSE takes it.

_SMALL = 1024  # Elements of a constant that may be stored a second time.


@dataclass
class Form:
    """An operator in another layout. Where a constant is read through a DEQUANTIZE, it is the stored one."""

    orders: dict[Tensor, Order]  # For all the activations that it reads and writes.
    constants: dict[int, Tensor] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class _Wish:
    """That a node should read or write one of its tensors in this order."""

    node: Node
    tensor: Tensor
    order: Order
    shapes: KnownShapes

    @property
    def is_for_output(self) -> bool:
        return self.tensor in self.node.outputs

    def for_all(self, *inputs: Tensor) -> dict[Tensor, Order]:
        return dict.fromkeys((*inputs, *self.node.outputs), self.order)

    def moved(self, axis: int) -> int:
        return self.order.index(axis % len(self.order))


def form_for(node: Node, tensor: Tensor, order: Order, shapes: KnownShapes) -> Form | None:
    """None if the node depends on the layout."""
    rule = _RULES.get(node.op)
    form = rule(_Wish(node, tensor, order, shapes)) if rule else None
    fits = form and form.orders.get(tensor) == order
    return form if form and fits and all(len(t.shape) == len(o) for t, o in form.orders.items()) else None


def permuted(items: Sequence[int], order: Order) -> Order:
    return tuple(items[axis] for axis in order)


def inverse(order: Order) -> Order:
    return tuple(map(order.index, range(len(order))))


def stored_constant(tensor: Tensor) -> Tensor | None:
    node = tensor.producer
    stored = node.input(0) if node and node.op == "DEQUANTIZE" else tensor
    return stored if stored.is_constant else None


def _like(constant: Tensor, values: Array | Sequence[int]) -> Tensor:
    return constant.clone(shape=np.shape(values), signature=None, buffer=Buffer.of(values, constant.dtype))


def _values(node: Node, position: int) -> Array | None:
    tensor = node.optional_input(position)
    return tensor.value if tensor and tensor.is_constant else None


def _permuted_constant(tensor: Tensor, order: Order, *, broadcasts: bool) -> Tensor | None:
    stored = stored_constant(tensor)
    if stored is None or stored.sparsity or stored.scale_tensors or len(stored.shape) > len(order):
        return None
    if (stored.qparams and stored.qparams.is_per_axis) or (stored.buffer and stored.buffer.trained):
        return None
    sizes = (1,) * (len(order) - len(stored.shape)) + stored.shape
    shape, long_axes = permuted(sizes, order), [axis for axis in order if sizes[axis] != 1]
    while broadcasts and shape[:1] == (1,):
        shape = shape[1:]
    if long_axes == sorted(long_axes):
        return stored.clone(shape=shape, signature=None)
    if math.prod(shape) > _SMALL and max(len(stored.uses), len(tensor.uses)) > 1:
        return None
    return _like(stored, stored.value.reshape(sizes).transpose(order).reshape(shape))


def _with_operands(wish: _Wish, *, broadcasts: bool) -> Form | None:
    form = Form(wish.for_all())
    for position, tensor in enumerate(wish.node.present_inputs):
        stored = stored_constant(tensor)
        sizes = stored.shape if stored else wish.shapes.static(tensor)
        if (
            broadcasts
            and sizes is not None
            and math.prod(sizes) == 1
            and (stored or len(sizes) < len(wish.order))
        ):
            continue
        if stored is None:
            form.orders[tensor] = wish.order
        elif constant := _permuted_constant(tensor, wish.order, broadcasts=broadcasts):
            form.constants[position] = constant
        else:
            return None
    return form if not form.orders.keys().isdisjoint(wish.node.inputs) else None


def _elementwise(wish: _Wish) -> Form | None:
    return _with_operands(wish, broadcasts=True)


def _prelu(wish: _Wish) -> Form | None:
    """Fast kernels take slopes only along the last axis."""
    form = _elementwise(wish)
    if form and (slopes := form.constants.get(1)):
        form.constants[1] = slopes.clone(shape=(1,) * (len(wish.order) - 2) + slopes.shape)
        return form if len(slopes.shape) == 1 else None
    return form


def _along_last_axis(wish: _Wish) -> Form | None:
    return Form(wish.for_all(wish.node.input(0))) if wish.order[-1] == len(wish.order) - 1 else None


def _concatenation(wish: _Wish) -> Form | None:
    if form := _with_operands(wish, broadcasts=False):
        form.options["axis"] = wish.moved(wish.node.options.get("axis", 0))
    return form


def _with_lists(*positions: int) -> Callable[[_Wish], Form | None]:
    """For operators whose operands at these positions have an entry for each axis."""

    def rule(wish: _Wish) -> Form | None:
        form = Form(wish.for_all(wish.node.input(0)))
        for position in positions:
            values = _values(wish.node, position)
            if values is None or values.shape[:1] != (len(wish.order),):
                return None
            form.constants[position] = _like(wish.node.input(position), values[list(wish.order)])
        return form

    return rule


def _with_axis(data: int, position: int) -> Callable[[_Wish], Form | None]:
    def rule(wish: _Wish) -> Form | None:
        axis = _values(wish.node, position)
        if axis is None or axis.size != 1:
            return None
        moved = _like(wish.node.input(position), np.full(axis.shape, wish.moved(axis.item())))
        return Form(wish.for_all(wish.node.input(data)), {position: moved})

    return rule


def _gather(wish: _Wish) -> Form | None:
    node = wish.node
    if len(node.input(1).shape) != 1 or node.options.get("batch_dims"):
        return None
    return Form(wish.for_all(node.input(0)), options={"axis": wish.moved(node.options.get("axis", 0))})


def _with_and_without(order: Order, dropped: Sequence[int], *, is_without: bool) -> tuple[Order, Order]:
    """The orders of a tensor, and of one that lacks some of its axes, from either of them."""
    rank = len(order) + len(dropped) * is_without
    kept = [axis for axis in range(rank) if axis not in dropped]
    if not is_without:
        return order, tuple(kept.index(axis) for axis in order if axis in kept)
    moved = iter(permuted(kept, order))
    return tuple(axis if axis in dropped else next(moved) for axis in range(rank)), order


def _dropping(wish: _Wish, axes: Iterable[int]) -> tuple[_Wish, Form] | None:
    """For an operator whose outputs lack these axes. Also gives the same wish for its input."""
    source, dropped = wish.node.input(0), list(axes)
    if len(wish.order) + len(dropped) * wish.is_for_output != len(source.shape):
        return None
    full, short = _with_and_without(wish.order, dropped, is_without=wish.is_for_output)
    form = Form({source: full} | dict.fromkeys(wish.node.outputs, short))
    return _Wish(wish.node, source, full, wish.shapes), form


def _reduction(wish: _Wish) -> Form | None:
    node, listed = wish.node, _values(wish.node, 1)
    if listed is None or not listed.size:
        return None
    axes = reduced_axes(listed, len(node.input(0).shape))
    if not (found := _dropping(wish, () if node.options.get("keep_dims") else axes)):
        return None
    at_input, form = found
    moved = np.array(sorted(map(at_input.moved, axes)))
    form.constants[1] = _like(node.input(1), moved if listed.ndim else moved.reshape(()))
    return form


def _unpack(wish: _Wish) -> Form | None:
    axis = wish.node.options.get("axis", 0) % max(len(wish.node.input(0).shape), 1)
    if not (found := _dropping(wish, [axis])):
        return None
    at_input, form = found
    form.options["axis"] = at_input.moved(axis)
    return form


def _pack(wish: _Wish) -> Form | None:
    node = wish.node
    if any(map(stored_constant, node.present_inputs)):
        return None
    axis = node.options.get("axis", 0) % (len(wish.order) + (not wish.is_for_output))
    full, short = _with_and_without(wish.order, [axis], is_without=not wish.is_for_output)
    return Form(
        dict.fromkeys(node.present_inputs, short) | {node.output: full}, {}, {"axis": full.index(axis)}
    )


def _strided_slice(wish: _Wish) -> Form | None:
    options, rank = wish.node.options, len(wish.node.input(0).shape)
    if options.get("ellipsis_mask") or options.get("new_axis_mask"):
        return None
    found = _dropping(wish, (axis for axis in range(rank) if options.get("shrink_axis_mask", 0) >> axis & 1))
    if not found or not (lists := _with_lists(1, 2, 3)(found[0])):
        return None
    masks = {
        mask: sum((options.get(mask, 0) >> axis & 1) << at for at, axis in enumerate(found[0].order))
        for mask in ("begin_mask", "end_mask", "shrink_axis_mask")
    }
    return Form(found[1].orders, lists.constants, masks)


def _reshape(wish: _Wish) -> Form | None:
    """The axes that it merges or splits must stay side by side."""
    source, result = wish.node.input(0), wish.node.output
    other = source if wish.is_for_output else result
    given, wanted = wish.shapes.dimensions(wish.tensor), wish.shapes.as_reshape_operand(other)
    if (
        given is None
        or wanted is None
        or len(given) != len(wish.order)
        or given.count(-1) != wanted.count(-1)
    ):
        return None
    groups = _groups(given, wanted)
    sequence = [axis for axis in wish.order if given[axis] != 1]
    groups.sort(key=lambda group: sequence.index(group[0][0]))
    if 0 in given or not groups or [axis for own, _ in groups for axis in own] != sequence:
        return None
    # Leading axes of 1 stay in front. The others go with the next long axis, or else with the last.
    long_axes = [axis for _, theirs in groups for axis in theirs]

    def place(axis: int) -> tuple[int, int]:
        anchor = min((each for each in long_axes if each >= axis), default=max(long_axes))
        return -1 if axis < min(long_axes) else long_axes.index(anchor), axis

    orders = {wish.tensor: wish.order, other: tuple(sorted(range(len(wanted)), key=place))}
    shape = permuted(result.dimensions, orders[result])
    operand = wish.node.optional_input(1)
    if wish.node.op == "RESHAPE" and operand and operand.is_constant:
        options = {"new_shape": np.array(shape, np.int32)} if "new_shape" in wish.node.options else {}
        return Form(orders, {1: _like(operand, shape)}, options)
    return None


def _groups(one: Shape, other: Shape) -> list[tuple[list[int], list[int]]]:
    """The runs of long axes that hold the same values in two shapes. Empty if an open size hides them."""
    sides = [[axis for axis, size in enumerate(shape) if size != 1] for shape in (one, other)]
    groups: list[tuple[list[int], list[int]]] = []
    while all(sides):
        groups.append(group := ([sides[0].pop(0)], [sides[1].pop(0)]))
        while True:
            sizes = [
                math.prod(shape[a] for a in axes) for shape, axes in zip((one, other), group, strict=True)
            ]
            if sizes[0] == sizes[1]:
                break
            smaller = int(sizes[1] < sizes[0])
            if min(sizes) < 0 or not sides[smaller]:
                return []
            group[smaller].append(sides[smaller].pop(0))
    return [] if any(sides) else groups


def _unit_axes(wish: _Wish) -> Form | None:
    """SQUEEZE and EXPAND_DIMS of a listed axis."""
    node, rank = wish.node, max(len(wish.node.input(0).shape), len(wish.node.output.shape))
    listed = node.options.get("squeeze_dims") if node.op == "SQUEEZE" else _values(node, 1)
    if listed is None or np.size(listed) != 1:
        return None
    axis = int(np.ravel(listed)[0]) % rank
    longer, shorter = (node.input(0), node.output)[:: 1 if node.op == "SQUEEZE" else -1]
    full, short = _with_and_without(wish.order, [axis], is_without=wish.tensor is shorter)
    if wish.tensor is shorter and axis:  # It goes with its neighbour, as a Conv1D's height does.
        others = [each for each in full if each != axis]
        at = others.index(axis + 1) if axis + 1 < rank else others.index(axis - 1) + 1
        full = (*others[:at], axis, *others[at:])
    form, moved = Form({longer: full, shorter: short}), np.full(np.shape(listed), full.index(axis), np.int32)
    if node.op == "SQUEEZE":
        form.options["squeeze_dims"] = moved
    else:
        form.constants[1] = _like(node.input(1), moved)
    return form


_VALUE_BY_VALUE = ("QUANTIZE", "DEQUANTIZE", "CAST", "FAKE_QUANT", "SELECT_V2")
_RULES: dict[str, Callable[[_Wish], Form | None]] = {
    **dict.fromkeys((*operators_with(Trait.ELEMENTWISE | Trait.COMPARES), *_VALUE_BY_VALUE), _elementwise),
    **dict.fromkeys(("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT"), _elementwise),
    **dict.fromkeys((*operators_with(Trait.REDUCES), "ARG_MAX", "ARG_MIN"), _reduction),
    **dict.fromkeys(("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION"), _along_last_axis),
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD", "TILE"), _with_lists(1)),
    **dict.fromkeys(("SQUEEZE", "EXPAND_DIMS"), _unit_axes),
    "ADD_N": lambda wish: _with_operands(wish, broadcasts=False),
    "PRELU": _prelu,
    "CONCATENATION": _concatenation,
    "PACK": _pack,
    "UNPACK": _unpack,
    "SPLIT": _with_axis(data=1, position=0),
    "SPLIT_V": _with_axis(data=0, position=2),
    "REVERSE_V2": _with_axis(data=0, position=1),
    "SLICE": _with_lists(1, 2),
    "STRIDED_SLICE": _strided_slice,
    "GATHER": _gather,
    "RESHAPE": _reshape,
}
