"""What a file takes on its target. Nothing is timed, so the figures are the same on any machine."""

import math
from collections import Counter
from dataclasses import replace
from typing import NamedTuple

from quantizer._graph import Graph, Model, Node
from quantizer._numerics import DType
from quantizer._ops import Trait, has_trait
from quantizer._passes import mark_dequantization
from quantizer._passes.targeting import merge_as_compiler
from quantizer._runtime.accelerator import Device, assign
from quantizer._runtime.accelerator.costs import CostModel
from quantizer._runtime.constants import expands_constant, is_static
from quantizer._runtime.micro.arena import arena_bytes
from quantizer._runtime.partition import region_of
from quantizer._targets import Target
from quantizer._targets.profile import Cpu, Memory, TypeName
from quantizer._targets.xnnpack import is_delegated


class Footprint(NamedTuple):
    flash: int  # The file's bytes.
    ram: int  # tflite-micro's arena, or else the activations that are alive together.
    milliseconds: float | None  # With each subgraph counted once. None where the profile has no rates.
    slow_layers: Counter[str]  # Those that the delegate leaves to far slower kernels, by operator.


def footprint(model: Model, file_bytes: int, target: Target) -> Footprint:
    """For the shapes that the file stores."""
    if target.is_accelerator:
        model = model.copy()
        mark_dequantization(model)
    measuring = replace(target, memory=Memory())
    ram, nanoseconds, slow = 0, 0.0, Counter[str]()
    for graph in model.graphs:
        if target.is_accelerator:
            nanoseconds += 1e3 * _cycles(graph, target) / target.costs.clock_mhz
        costs = CostModel(measuring, graph, {})
        nodes = [node for node in graph.nodes if not expands_constant(node)]
        ram = max(ram, costs.peak_bytes(region_of(graph, nodes)))
        for node in nodes if not target.is_accelerator else ():
            is_slow = target.uses_xnnpack and not is_delegated(node)
            nanoseconds += _nanoseconds(node, costs, target.cpu, is_slow=is_slow)
            slow[node.op] += is_slow and costs.multiply_adds(node) > 0
    if target.memory.holds == "arena":
        ram = arena_bytes(model)
    is_timed = target.is_accelerator or bool(target.cpu.name)
    return Footprint(file_bytes, ram, nanoseconds / 1e6 if is_timed else None, +slow)


def timed_on(target: Target) -> str:
    return f"{target.name} at {target.costs.clock_mhz:g} MHz" if target.is_accelerator else target.cpu.name


def _cycles(graph: Graph, target: Target) -> int:
    merge_as_compiler(graph, target)
    assignment, costs = assign(graph, Device(target)), CostModel(target, graph, {})
    on_cpu = (node for node in assignment.violations if not expands_constant(node))
    placed = (each for nodes in assignment.partitions for each in costs.estimate(nodes).values())
    return sum(map(costs.cpu_cycles, on_cpu)) + sum(each.cycles for each in placed)


def _nanoseconds(node: Node, costs: CostModel, cpu: Cpu, *, is_slow: bool) -> float:
    reals = [tensor for tensor in (*node.present_inputs, *node.outputs) if not is_static(tensor)]
    types = {tensor.dtype for tensor in reals if not tensor.is_variable}  # An int8 LSTM has an int16 cell.
    kind: TypeName = "int8" if types & {DType.INT8, DType.UINT8} else "float32"
    kind = "int16" if DType.INT16 in types else kind
    values = [abs(math.prod(tensor.shape)) for tensor in reals] or [0]
    if has_trait(node, Trait.RESHAPES | Trait.READS_SHAPE) or not node.outputs:
        return cpu.operator
    if not (products := costs.multiply_adds(node)):
        if has_trait(node, Trait.MOVES_DATA) and not has_trait(node, Trait.REDUCES):
            return cpu.operator + cpu.moved_byte * sum(map(costs.size, node.outputs))
        return cpu.operator + max(values) * (cpu.slow_value if is_slow else cpu.value).get(kind, 0)

    weights, time = node.present_inputs[1], cpu.operator
    if kind == "float32" and weights.dtype.is_integer:  # A hybrid kernel, which first quantizes its input.
        kind, time = "int8", time + values[0] * cpu.result.get("int8", 0)
    rates = cpu.depthwise_product if node.op == "DEPTHWISE_CONV_2D" else cpu.product
    arithmetic = products * rates.get(kind, 0) + values[-1] * cpu.result.get(kind, 0)
    slowdown = cpu.slow_layer.get(kind, 1) if is_slow else 1
    return time + max(arithmetic * slowdown, costs.size(weights) * cpu.weight_byte)
