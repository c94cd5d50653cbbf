"""Placing a model on a target, and estimating what it costs there."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from quantizer import _graph
from quantizer._errors import ModelError
from quantizer._files import StrPath
from quantizer._graph import Graph, Node, Tensor
from quantizer._notices import Notice
from quantizer._numerics import Shape
from quantizer._ops import definition_of
from quantizer._passes import mark_dequantization
from quantizer._passes.targeting import merge_as_compiler, misshapen
from quantizer._pipeline.loading import ModelFile
from quantizer._reporting.simulation import SimulatedOperator, SimulatedPartition, Simulation
from quantizer._runtime.accelerator import Assignment, Device, assign
from quantizer._runtime.accelerator.costs import CostModel, Estimate
from quantizer._runtime.constants import expands_constant
from quantizer._runtime.micro.arena import arena_bytes, arena_bytes_with
from quantizer._runtime.micro.kernel_memory import Kernels
from quantizer._runtime.micro.resolver import resolver_calls
from quantizer._runtime.partition import region_of
from quantizer._runtime.shapes import observe_shapes, stored_shape
from quantizer._targets import Target, TargetViolation, host_violation, load_target
from quantizer._text import shorten, size_text

_NO_VIOLATION = TargetViolation("", "", "")
_OVER_CAPACITY = {
    "weights": ("the weights take", "the rest is fetched on every run"),
    "activations": ("the activations take", "the target's compiler must split layers or use slower memory"),
    "arena": ("the tensor arena takes", "the model will not load"),
}


def simulate(loaded: ModelFile, target: StrPath | Target) -> Simulation:
    profile = load_target(target)
    module = loaded.module.copy()
    is_open = any(-1 in tensor.dimensions[1:] for graph in module.graphs for tensor in graph.tensors)
    return _simulate(module, profile, observe_shapes(module) if is_open else {}, loaded.name or "the model")


def fallbacks_of(module: _graph.Model, target: StrPath | Target) -> list[str]:
    """What the target leaves to the CPU, or cannot run: a line for each kind of operator and rule."""
    return _simulate(module.copy(), load_target(target), {}, "").fallback_lines()


def _simulate(module: _graph.Model, target: Target, shapes: Mapping[Tensor, Shape], name: str) -> Simulation:
    mark_dequantization(module)
    partitions: list[SimulatedPartition] = []
    operators: list[SimulatedOperator] = []
    on_cpu: list[Node] = []
    wrong_shapes = misshapen(module, observe_shapes) if target.memory.holds == "arena" else {}
    for number, graph in enumerate(module.graphs):
        listed = graph.nodes
        heirs = merge_as_compiler(graph, target)
        assignment = assign(graph, Device(target))
        assignment = replace(assignment, violations=wrong_shapes | assignment.violations)
        on_cpu += assignment.violations
        try:
            described = _describe(number, graph, assignment, CostModel(target, graph, shapes), partitions)
        except (ArithmeticError, IndexError, TypeError, ValueError) as error:
            raise ModelError(
                f"the operands in subgraph {number} do not fit their operators: {error}"
            ) from error
        operators += [described.get(node) or _merged(node, heirs[node], described) for node in listed]
    cycles = sum(partition.cycles for partition in partitions)
    cpu_cycles = sum(operator.cycles for operator in operators if operator.placement == "cpu")
    peaks = [partition.peak_bytes for partition in partitions]
    peak = sum(peaks) if target.memory.holds == "weights" else max(peaks, default=0)
    helium, to_register = 0, []
    if target.memory.holds == "arena":
        peak, helium = arena_bytes(module), arena_bytes_with(module, Kernels.HELIUM)
        to_register = sorted({node.op for node in module.nodes()})
    return Simulation(
        model=name,
        target=target.name,
        has_accelerator=target.is_accelerator,
        cycles=cycles,
        cpu_cycles=cpu_cycles,
        milliseconds=cycles / target.costs.clock_mhz / 1e3,
        cpu_milliseconds=cpu_cycles / target.costs.clock_mhz / 1e3,
        peak_bytes=peak,
        helium_peak_bytes=helium if helium > peak else None,
        operators_to_register=to_register,
        resolver_calls=resolver_calls(to_register),
        capacity_bytes=int(target.memory.capacity) if target.memory.capacity else None,
        unverified=list(target.unverified),
        partitions=partitions,
        operators=operators,
        warnings=[*_warnings(module, target, peak), *_beyond_the_host(target, on_cpu)],
    )


def _describe(
    number: int,
    graph: Graph,
    assignment: Assignment,
    costs: CostModel,
    partitions: list[SimulatedPartition],
) -> dict[Node, SimulatedOperator]:
    """One graph's operators. Its partitions are added to the list."""
    operators = {}
    homes: dict[Node, int] = {}
    estimates: dict[Node, Estimate] = {}
    stages = dict(assignment.stages)
    for nodes in assignment.partitions:
        region = region_of(graph, nodes)
        homes |= dict.fromkeys(nodes, len(partitions))
        estimates |= costs.estimate(nodes)
        partitions.append(
            SimulatedPartition(
                subgraph=number,
                operators=len(nodes),
                bytes_in=sum(map(costs.size, region.inputs)),
                bytes_out=sum(map(costs.size, region.outputs)),
                peak_bytes=costs.peak_bytes(region),
                cycles=sum(estimates[node].cycles for node in nodes),
            )
        )
    for node in reversed(graph.nodes):  # Weights that are expanded while compiling go with their reader.
        is_folded = expands_constant(node) and node not in assignment.violations
        if is_folded and (reader := next((each for each in node.output.consumers if each in homes), None)):
            homes[node], stages[node], estimates[node] = homes[reader], stages[reader], Estimate(0, "")
    for node in graph.nodes:
        violation = assignment.violations.get(node, _NO_VIOLATION)
        estimate = estimates.get(node) or Estimate(
            0 if expands_constant(node) else costs.cpu_cycles(node), ""
        )
        operators[node] = SimulatedOperator(
            subgraph=number,
            operator=node.op,
            output=node.name,
            placement="accelerator" if node in homes else "cpu",
            partition=homes.get(node),
            stage=stages[node],
            rule=violation.rule,
            reason=violation.problem,
            remedy=violation.remedy,
            multiply_adds=costs.multiply_adds(node),
            cycles=estimate.cycles,
            bound=estimate.bound,
        )
    return operators


def _merged(node: Node, heir: Node, described: Mapping[Node, SimulatedOperator]) -> SimulatedOperator:
    """An operator that the target's compiler made part of another. A layer keeps the cost."""
    operator = replace(described[heir], operator=node.op, output=node.name)
    is_layer = node.op == heir.op and definition_of(node).weights
    return operator if is_layer else replace(operator, multiply_adds=0, cycles=0, bound="")


def _warnings(module: _graph.Model, target: Target, peak: int) -> Iterator[str]:
    if module.format != target.format:
        yield Notice(
            "other-format",
            f"{target.name} reads .{target.format} files, and this is not one: use `quantize convert` first",
        )
    if target.memory.capacity and peak > target.memory.capacity:
        what, outcome = _OVER_CAPACITY[target.memory.holds]
        sizes = f"an estimated {size_text(peak)}, and the chip has {size_text(int(target.memory.capacity))}"
        yield Notice("over-capacity", f"{what} {sizes}: {outcome}")
    if len(module.graphs) > 1:
        yield Notice(
            "subgraphs-counted-once",
            f"the estimates count each of the {len(module.graphs)} subgraphs once, however often it runs",
        )
    for tensor in module.graphs[0].inputs:
        if -1 in tensor.dimensions[1:]:
            shape = list(stored_shape(tensor))
            yield Notice(
                "open-sizes", f"input {shorten(tensor.name)!r} has open sizes: the estimates are for {shape}"
            )


def _beyond_the_host(target: Target, on_cpu: list[Node]) -> Iterator[str]:
    stranded = [
        (node, violation) for node in on_cpu if target.host and (violation := host_violation(target, node))
    ]
    if stranded:
        (node, violation), more = stranded[0], len(stranded) - 1
        yield Notice(
            "runs-nowhere",
            f"the CPU runtime cannot run {node}{f' and {more} more' * bool(more)} either: {violation}",
        )
