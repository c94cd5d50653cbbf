"""A scheduled region, compiled and laid out in memory, that runs in one native call."""

import ctypes
import time
from collections.abc import Sequence

import numpy as np

from quantizer._errors import ModelError
from quantizer._graph import Node, Tensor
from quantizer._numerics import Array
from quantizer._runtime.codegen.ir import Kernel
from quantizer._runtime.codegen.isa import Isa
from quantizer._runtime.codegen.jit import Library
from quantizer._runtime.codegen.kernels import kernels_for
from quantizer._runtime.codegen.launcher import Team
from quantizer._runtime.control import endless
from quantizer._runtime.partition import Step
from quantizer._runtime.schedule import Group, Schedule
from quantizer._runtime.schedule.arena import aligned_zeros
from quantizer._runtime.schedule.lowering import origin_of

_FALSE = np.zeros(1, np.bool_)


def _reference(job: Array) -> object:
    return ctypes.byref(ctypes.c_char.from_address(job.ctypes.data))


class Program:
    def __init__(self, schedule: Schedule, isa: Isa, team: Team) -> None:
        self.schedule, self._team = schedule, team
        self._arena = aligned_zeros(schedule.arena.size)
        self._memory: list[Array] = []  # What the steps point to.
        self._groups: list[Group] = []  # One for each step.
        self._faults: list[tuple[Group, Array]] = []

        steps: list[
            tuple[Kernel | Node, int]
        ] = []  # Kernels and jumps, each with the address of its operands.
        labels: dict[Node, int] = {}
        for group in schedule.groups:
            node = group.nodes[0]
            if node.op == "LABEL":
                labels[node] = len(steps)
            elif node.op == "JUMP":
                steps.append((node, (self._view(node.input(0)) if node.inputs else _FALSE).ctypes.data))
                self._groups.append(group)
            else:
                steps += [(k, self._bind(group, k)) for k in kernels_for(group, schedule, isa, team.threads)]
        kernels = [kernel for kernel, _ in steps if isinstance(kernel, Kernel)]
        scratch_bytes = max((kernel.scratch_bytes for kernel in kernels), default=0)
        self._library = Library({kernel.name: kernel.source for kernel in kernels}, isa)
        self._steps = np.array(
            [
                (self._library.address(step.name), address, step.tasks, step.tasks > 1 < team.threads)
                if isinstance(step, Kernel)
                else (0, address, labels[step.options["label"]], False)
                for step, address in steps
            ],
            np.uint64,
        ).reshape(-1, 4)
        self._is_shared = bool(self._steps[:, 3].any())
        self._scratch = aligned_zeros(scratch_bytes * team.threads)
        self._job = team.job(self._steps, self._scratch)
        self._job_address = _reference(self._job)
        self._inputs = [self._view(tensor) for tensor in schedule.region.inputs]
        self._outputs = [self._view(tensor) for tensor in schedule.region.outputs]

    def _view(self, tensor: Tensor) -> Array:
        schedule = self.schedule
        return np.ndarray(
            schedule.shapes[tensor], tensor.dtype.numpy, self._arena, schedule.arena.offsets[tensor]
        )

    def _bind(self, group: Group, kernel: Kernel) -> int:
        """The address of the kernel's table of operands."""
        arrays = [self._view(each) if isinstance(each, Tensor) else each for each in kernel.operands]
        if kernel.fault is not None:
            self._faults.append((group, kernel.fault))
        table = np.array([array.ctypes.data for array in arrays], np.uint64)
        self._memory += [*arrays, table]
        self._groups.append(group)
        return table.ctypes.data

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        if self._is_shared:
            self._team.wake()
        for position, slot in enumerate(self._inputs):
            slot[...] = inputs[position]
        self._team.run(self._job_address)
        if self._faults:
            self._raise_any_fault()
        return [output.copy() for output in self._outputs]

    def as_step(self) -> Step:
        if self._is_shared or self._faults or (len(self._inputs), len(self._outputs)) != (1, 1):
            return self.run
        (slot,), copy, run, job = self._inputs, self._outputs[0].copy, self._team.run, self._job_address

        def step(inputs: Sequence[Array], keep_alive: Program = self) -> list[Array]:
            """The same with less Python, which in a small model would take as long as the kernels."""
            slot[...] = inputs[0]
            run(job)
            return [copy()]

        return step

    def _raise_any_fault(self) -> None:
        failed = [group for group, fault in self._faults if fault[0]]
        for _, fault in self._faults:
            fault[0] = 0
        if misreading := [group.nodes[0] for group in failed if group.nodes[0].op != "COUNT"]:
            raise ModelError(f"{misreading[0]} cannot run: an index is out of range")
        if failed:
            raise endless(origin_of(failed[0].nodes[0]))

    def time_groups(self, inputs: Sequence[Array], repeats: int) -> dict[Group, float]:
        """The best time of each group in seconds. They run in their order, so caches are as they will be."""
        jobs = [self._team.job(self._steps[at : at + 1], self._scratch) for at in range(len(self._steps))]
        addresses, best = [_reference(job) for job in jobs], [float("inf")] * len(jobs)
        for _ in range(repeats):
            self.run(inputs)
            for slot, value in zip(self._inputs, inputs, strict=True):
                slot[...] = value
            for at, address in enumerate(addresses):
                start = time.perf_counter()
                self._team.run(address)
                best[at] = min(best[at], time.perf_counter() - start)
        seconds = dict.fromkeys(self._groups, 0.0)
        for group, time_taken in zip(self._groups, best, strict=True):
            seconds[group] += time_taken
        return seconds
