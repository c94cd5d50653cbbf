"""How a region will run as generated code: its shapes, fused groups and memory. No LLVM is needed here."""

from collections import Counter
from dataclasses import dataclass
from itertools import groupby

from quantizer._graph import Tensor
from quantizer._numerics import Shape
from quantizer._runtime.partition import Region
from quantizer._runtime.schedule.arena import Arena, plan_arena
from quantizer._runtime.schedule.fusion import fuse_nodes
from quantizer._runtime.schedule.group import Group
from quantizer._runtime.schedule.lowering import lower_all
from quantizer._runtime.schedule.rows import keep_columns
from quantizer._runtime.schedule.shapes import infer_shapes
from quantizer._runtime.schedule.support import Kind, kind_of, refusal

__all__ = ["Group", "Schedule", "infer_shapes", "refusal", "schedule"]


@dataclass(frozen=True)
class Schedule:
    region: Region
    shapes: dict[Tensor, Shape]
    groups: list[Group]
    arena: Arena


def schedule(region: Region, shapes: dict[Tensor, Shape], *, fuse: bool = True) -> Schedule:
    readers = Counter(tensor for node in region.nodes for tensor in node.present_inputs)
    groups = []
    for is_control, run in groupby(region.nodes, lambda node: kind_of(node) is Kind.CONTROL):
        nodes = list(run)
        if is_control:
            groups += [Group([node], head=node, outputs=list(node.outputs)) for node in nodes]
            continue
        elsewhere = readers - Counter(tensor for node in nodes for tensor in node.present_inputs)
        nodes, outputs = lower_all(nodes, shapes), [*region.outputs, *elsewhere]
        groups += fuse_nodes(
            keep_columns(nodes, shapes, outputs) if fuse else nodes, shapes, outputs, enabled=fuse
        )
    return Schedule(region, shapes, groups, plan_arena(region, groups, shapes))
