"""How a region will run as generated code: its shapes, fused groups and memory. No LLVM is needed here."""

from dataclasses import dataclass

from quantizer._graph import Tensor
from quantizer._numerics import Shape
from quantizer._runtime.partition import Region
from quantizer._runtime.schedule.arena import Arena, plan_arena
from quantizer._runtime.schedule.fusion import fuse_nodes
from quantizer._runtime.schedule.group import Group
from quantizer._runtime.schedule.lowering import lower_all
from quantizer._runtime.schedule.shapes import infer_shapes
from quantizer._runtime.schedule.support import refusal

__all__ = ["Group", "Schedule", "infer_shapes", "refusal", "schedule"]


@dataclass(frozen=True)
class Schedule:
    region: Region
    shapes: dict[Tensor, Shape]
    groups: list[Group]
    arena: Arena


def schedule(region: Region, shapes: dict[Tensor, Shape], *, fuse: bool = True) -> Schedule:
    groups = fuse_nodes(lower_all(region.nodes, shapes), shapes, region.outputs, enabled=fuse)
    return Schedule(region, shapes, groups, plan_arena(region, groups, shapes))
