"""Decides what goes to the accelerator, in which partitions, and runs the rest on the CPU."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

from quantizer._graph import EntryPoint, Graph, Model, Node
from quantizer._numerics import Array, DType
from quantizer._ops.control import ACCESSES
from quantizer._passes import mark_dequantization
from quantizer._passes.targeting import merge_as_compiler, sized_while_running
from quantizer._runtime.accelerator.driver import Compilation, Device, Execution
from quantizer._runtime.accelerator.lowering import lower
from quantizer._runtime.accelerator.results import DriverError
from quantizer._runtime.constants import expands_constant
from quantizer._runtime.executor import Executor
from quantizer._runtime.litert import LiteRTBackend, model_of
from quantizer._runtime.partition import Backend, Placement, Region, Step, region_of
from quantizer._targets import Target, TargetViolation, host_violation, violation_of
from quantizer._text import counted

ACCELERATOR = "accelerator"


@dataclass(frozen=True)
class Assignment:
    """Of one graph. An operator that only expands weights is in no partition, and may have no violation."""

    stages: dict[Node, int]  # Sorted by these, the nodes can still run, and each partition's are in a row.
    partitions: list[list[Node]]
    violations: dict[Node, TargetViolation]


def assign(graph: Graph, device: Device) -> Assignment:
    """For a graph whose dequantization is marked."""
    target, nodes = device.capabilities, graph.nodes
    if not target.is_accelerator:
        return Assignment(
            dict.fromkeys(nodes, 0),
            [],
            {n: violation for n in nodes if (violation := violation_of(target, n))},
        )
    if not target.partitions.dynamic_graphs and (culprits := sized_while_running(graph)):
        problem = f"the size of the result of {culprits[0]} is only known while running"
        violation = TargetViolation(
            "partitions.dynamic_graphs", problem, "give that operator a constant shape"
        )
        return Assignment(dict.fromkeys(nodes, 0), [], dict.fromkeys(nodes, violation))

    violations = {node: violation for node in nodes if (violation := _ask(device, graph, node))}
    stages = _stages(nodes, lambda node: node not in violations and not expands_constant(node))
    in_order = sorted(nodes, key=stages.__getitem__)
    partitions = [list(run) for stage, run in groupby(in_order, stages.__getitem__) if stage % 2]
    kept, dropped = _within_limit(partitions, target)
    for partition in dropped:
        violations |= dict.fromkeys(partition, _too_many(target, len(partitions)))
    return Assignment(stages, kept, violations)


def _ask(device: Device, graph: Graph, node: Node) -> TargetViolation | None:
    """The delegate's own checks, of what a driver's model cannot express, and then the driver's answer."""
    target = device.capabilities
    if expands_constant(node):
        is_folded = node.op == "DENSIFY" or node.input(0).dtype is DType.FLOAT16
        return None if is_folded and "fp16" in target.schemes else violation_of(target, node)
    if target.rules(node.op) is None:
        return violation_of(target, node)
    if _has_effects(node) or any(
        tensor.scale_tensors or tensor.is_external for tensor in node.present_inputs
    ):
        problem = "it has control flow, variables, or weights that are blockwise or in another file"
        return TargetViolation("operators", problem, "export the model without them")
    try:
        return device.supported_operations(lower(region_of(graph, [node])))[0]
    except DriverError as error:
        return TargetViolation(
            "operands", f"the driver refuses it: {error}", "quantize the float model again"
        )


def _has_effects(node: Node) -> bool:
    return bool(node.bodies) or node.op in ACCESSES or not node.outputs


def _stages(nodes: list[Node], is_supported: Callable[[Node], bool]) -> dict[Node, int]:
    """The CPU takes the even stages and the accelerator the odd ones. Each node takes the first that it can.

    No edge leads back to an earlier stage, so partitions form no cycle, and there are as few as possible.
    """
    stages: dict[Node, int] = {}
    last_effect = None
    for node in nodes:
        sources = [tensor.producer for tensor in node.present_inputs]
        if (
            _has_effects(node)
            or node.op.startswith("CUSTOM")
            or any(t.is_variable for t in node.present_inputs)
        ):
            sources, last_effect = [*sources, last_effect], node
        earliest = max((stages[source] for source in sources if source), default=0)
        stages[node] = earliest + (earliest % 2 != is_supported(node))
    return stages


def _within_limit(partitions: list[list[Node]], target: Target) -> tuple[list[list[Node]], list[list[Node]]]:
    """Those that stay, in their order, and the others."""
    limit = target.partitions.limit
    if limit is None or len(partitions) <= limit:
        return partitions, []
    ranked = sorted(partitions, key=len, reverse=True) if target.partitions.keep == "largest" else partitions
    return sorted(ranked[: int(limit)], key=partitions.index), ranked[int(limit) :]


def _too_many(target: Target, count: int) -> TargetViolation:
    limit = counted(int(target.partitions.limit or 0), "partition")
    problem = f"{target.name} takes only the {target.partitions.keep} {limit} of {count}"
    return TargetViolation("partitions.limit", problem, "mend the operators that split the model")


class Delegation:
    """The engine for a target. `backends` are the CPU's, which also take a partition whose driver fails."""

    name = ACCELERATOR
    returns_copies = True

    def __init__(self, model: Model, device: Device, backends: Sequence[Backend]) -> None:
        self._device, self._backends = device, backends
        self._supported: set[Node] = set()
        self._reasons: dict[Node, str] = {}
        self._fallen: dict[Node, Placement] = {}
        self.kernel_placements: list[Placement] = []  # Whose code runs, within the driver too.
        mark_dequantization(model)
        for graph in model.graphs:
            merge_as_compiler(graph, device.capabilities)
            assignment = assign(graph, device)
            self._supported.update(node for partition in assignment.partitions for node in partition)
            for node, violation in assignment.violations.items():
                is_stranded = host_violation(device.capabilities, node)
                self._reasons[node] = violation.problem + " (the real target cannot run it at all)" * bool(
                    is_stranded
                )
            # The executor takes neighbours on one backend as a region.
            for node in sorted(graph.nodes, key=assignment.stages.__getitem__):
                graph.remove(node)
                graph.add(node)
        self._executor = Executor(model, [self, *backends])
        self.kernel_placements += self._executor.placements

    @property
    def placements(self) -> list[Placement]:
        return [self._fallen.get(each.node) or self._explained(each) for each in self._executor.placements]

    def _explained(self, placement: Placement) -> Placement:
        """Which of our CPU kernels stands in for the target's matters only if it is LiteRT's."""
        own_reason = placement.reason if placement.backend == LiteRTBackend.name else ""
        return replace(placement, reason=self._reasons.get(placement.node, own_reason))

    def runner(self, entry: EntryPoint) -> Step:
        return self._executor.runner(entry)

    def refusal(self, node: Node) -> str | None:
        return None if node in self._supported else ""

    def compile(self, region: Region) -> Step:
        on_cpu: Step | None = None
        try:
            compilation = Compilation(self._device, lower(region), self._driver_kernels)
            compilation.finish()
        except DriverError as error:
            return self._fall_back(region, error)

        def step(inputs: Sequence[Array]) -> Sequence[Array]:
            nonlocal on_cpu
            if on_cpu is None:
                try:
                    return _execute(compilation, inputs, len(region.outputs))
                except DriverError as error:
                    on_cpu = self._fall_back(region, error)
            return on_cpu(inputs)

        return step

    def _driver_kernels(self, graph: Graph) -> Step:
        executor = Executor(Model([graph]), self._backends)
        self.kernel_placements += executor.placements
        return lambda inputs: [value.copy() for value in executor.call(graph, inputs)]

    def _fall_back(self, region: Region, error: DriverError) -> Step:
        model = model_of(region, [tensor.shape for tensor in region.inputs])
        executor = Executor(model, self._backends)
        self.kernel_placements += executor.placements
        for node, placement in zip(region.nodes, executor.placements, strict=True):
            self._fallen[node] = Placement(node, placement.backend, f"it fell back after {error}")
        return lambda inputs: [value.copy() for value in executor.call(model.graphs[0], inputs)]


def _execute(compilation: Compilation, inputs: Sequence[Array], count: int) -> list[Array]:
    execution = Execution(compilation)
    for position, value in enumerate(inputs):
        execution.set_input(position, value)
    for position in range(len(compilation.model.outputs)):
        execution.set_output(position)
    execution.compute()
    return [execution.output(position) for position in range(count)]
