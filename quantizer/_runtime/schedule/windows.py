"""Parts of a tensor that have a fixed size, and a place that is only known at run time."""

from collections.abc import Mapping

from quantizer._graph import Node, Tensor
from quantizer._numerics import Shape
from quantizer._runtime.constants import is_static, static_value

START_POSITIONS = {"SLICE": 1, "STRIDED_SLICE": 1, "DYNAMIC_UPDATE_SLICE": 2}


def is_window(node: Node) -> bool:
    return node.op == "DYNAMIC_UPDATE_SLICE" or (node.op in START_POSITIONS and not is_static(node.input(1)))


def is_set(node: Node, mask: str, axis: int) -> bool:
    return bool(node.options.get(f"{mask}_mask", 0) >> axis & 1)


def has_fixed_size(node: Node) -> bool:
    if node.op == "DYNAMIC_UPDATE_SLICE":
        return True
    if node.op == "SLICE":
        return is_static(node.input(2)) and bool((static_value(node.input(2)) >= 0).all())
    if not is_static(node.input(3)) or any(
        map(node.options.get, ("ellipsis_mask", "new_axis_mask", "offset"))
    ):
        return False
    return all(  # As in x[:, i].
        step == 1
        and is_set(node, "begin", axis) == is_set(node, "end", axis) != is_set(node, "shrink_axis", axis)
        for axis, step in enumerate(static_value(node.input(3)).reshape(-1))
    )


def window_size(node: Node, shapes: Mapping[Tensor, Shape]) -> Shape:
    """Along each axis of the whole."""
    whole, starts = shapes[node.input(0)], shapes[node.input(START_POSITIONS[node.op])]
    count = len(whole)
    if node.op == "STRIDED_SLICE":
        count = static_value(node.input(3)).size
        size = tuple(1 if at < count and is_set(node, "shrink_axis", at) else n for at, n in enumerate(whole))
    else:
        size = tuple(static_value(node.input(2)).tolist()) if node.op == "SLICE" else shapes[node.input(1)]
    if starts != (count,) or count > len(whole) or any(n > m for n, m in zip(size, whole, strict=True)):
        raise ValueError(f"a part of {list(size)} from {list(starts)} indices does not fit {list(whole)}")
    return size


def window_result(node: Node, shapes: Mapping[Tensor, Shape]) -> Shape:
    size = window_size(node, shapes)
    if node.op == "DYNAMIC_UPDATE_SLICE":
        return shapes[node.input(0)]
    (count,) = shapes[node.input(1)]
    return tuple(n for axis, n in enumerate(size) if axis >= count or not is_set(node, "shrink_axis", axis))
