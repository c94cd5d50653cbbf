"""Layers that take turns on strips of an image, so that only a few rows between them are ever stored.

    conv -> [48 rows] -> pool    =>    for each row of the pool: conv -> [2 rows] -> pool

Nothing is computed twice. The rows that the next strip still needs move to the front of their buffer.
"""

from collections.abc import Callable, Container, Iterator, Sequence
from functools import cache

from quantizer._firmware.geometry import size_of
from quantizer._firmware.isa import Isa
from quantizer._firmware.kernels import routine_for
from quantizer._firmware.kernels.copying import shift_routine
from quantizer._firmware.memory import ALIGNMENT, Lifetimes
from quantizer._firmware.routine import Operand, Overlap, Routine, Scratch
from quantizer._firmware.steps import Call, Phase, Step
from quantizer._graph import Node, Tensor
from quantizer._ops import definition_of
from quantizer._runtime.schedule.arena import round_up

_LONGEST_CHAIN = 16


def _pitch(tensor: Tensor) -> int:
    return size_of(tensor) // tensor.shape[1]


class Chains:
    """All the ways to run neighbouring steps in strips, each with the memory that it needs."""

    def __init__(self, steps: Sequence[Step], lives: Lifetimes, isa: Isa, compact: Container[Node]) -> None:
        self._steps, self._lives = steps, lives
        self._routine: Callable[[Node], Routine] = cache(
            lambda node: routine_for(node, isa, is_compact=node in compact, in_strips=True)
        )
        self._shift: Callable[[int, int], Routine] = cache(lambda *sizes: shift_routine(isa, *sizes))
        self._options: dict[tuple[int, int], tuple[Step, int]] = {}

    def least_bytes(self, *, across_layers: bool) -> int:
        """Without `across_layers`, a layer is only joined by the pools and elementwise operators after it."""
        peaks = [0]
        for end in range(len(self._steps)):
            best = max(peaks[end], self._option(end, end)[1])
            for start in self._starts(end, across_layers):
                if peaks[start] < best:
                    best = min(best, max(peaks[start], self._option(start, end)[1]))
            peaks.append(best)
        return peaks[-1]

    def within(self, limit: int, *, across_layers: bool) -> list[Step]:
        """The steps with the fewest in strips, of which none needs more than `limit`. There must be such."""
        best: dict[int, tuple[int, list[Step]]] = {0: (0, [])}
        for end in range(len(self._steps)):
            for start in (end, *self._starts(end, across_layers)):
                if start not in best:
                    continue
                joined = best[start][0] + (end - start + 1) * (end > start)
                if end + 1 not in best or joined < best[end + 1][0]:
                    step, needed = self._option(start, end)
                    if needed <= limit:
                        best[end + 1] = joined, [*best[start][1], step]
        return best[len(self._steps)][1]

    def _starts(self, end: int, across_layers: bool) -> Iterator[int]:
        """Of the chains that end here. A view counts as no part of one."""
        for start in range(end - 1, max(end - _LONGEST_CHAIN, -1), -1):
            step, following = self._steps[start], self._steps[start + 1]
            if not all(any(routine.row_axes for routine in each.routines) for each in (step, following)):
                return
            if not across_layers and definition_of(following.nodes[0]).weights:
                return
            yield start

    def _option(self, start: int, end: int) -> tuple[Step, int]:
        if (start, end) not in self._options:
            step = self._steps[start]
            if end > start:
                nodes = [each.nodes[0] for each in self._steps[start : end + 1]]
                kept = [n.output for n in nodes if self._lives.last[n.output] > end or n is nodes[-1]]
                step = _Chain({node: self._routine(node) for node in nodes}, kept, self._shift).step()
            self._options[start, end] = step, self._lives.bytes_during(step, start, end)
        return self._options[start, end]


class _Chain:
    def __init__(
        self, routines: dict[Node, Routine], kept: list[Tensor], shift: Callable[[int, int], Routine]
    ) -> None:
        self._routines, self._kept, self._shift = routines, kept, shift
        made = [node.output for node in routines]
        read = dict.fromkeys(t for node in routines for t in node.present_inputs if not t.is_constant)
        self._inputs = [tensor for tensor in read if tensor not in made]
        self._buffered = [tensor for tensor in made if tensor not in kept]
        self._result = made[-1]

    def _first_needed(self, tensor: Tensor, done: dict[Tensor, int]) -> int:
        """The first of its rows that the chain has yet to read."""
        firsts = (
            routine.row_axes[tensor].cells(done[node.output], done[node.output] + 1).start
            for node, routine in self._routines.items()
            if tensor in routine.row_axes and done[node.output] < node.output.shape[1]
        )
        return min(firsts, default=tensor.shape[1])

    def _strips(self) -> Iterator[tuple[dict[Tensor, int], dict[Tensor, int]]]:
        """For each row of the result: the rows of each output that are done before, and after."""
        done, height = {node.output: 0 for node in self._routines}, self._result.shape[1]
        for stop in range(1, height + 1):
            wanted = done | {tensor: tensor.shape[1] * stop // height for tensor in self._kept}
            for node, routine in reversed(self._routines.items()):
                wanted[node.output] = rows = max(wanted[node.output], done[node.output])
                for tensor, axis in routine.row_axes.items():
                    if tensor in wanted and rows:
                        wanted[tensor] = max(wanted[tensor], axis.cells(0, rows).stop)
            yield done, wanted
            done = wanted

    def step(self) -> Step:
        strips = [
            (done, wanted, {t: min(self._first_needed(t, done), done[t]) for t in self._buffered})
            for done, wanted in self._strips()
        ]
        places, size = {}, max(routine.scratch_bytes for routine in self._routines.values())
        for tensor in self._buffered:
            places[tensor] = round_up(size, ALIGNMENT)
            size = places[tensor] + _pitch(tensor) * max(to[tensor] - top[tensor] for _, to, top in strips)

        turns, previous = [], dict.fromkeys(self._buffered, 0)
        for done, wanted, tops in strips:
            calls = [
                self._move(places[t], (top - previous[t]) * _pitch(t), (done[t] - top) * _pitch(t), _pitch(t))
                for t, top in tops.items()
                if previous[t] < top < done[t]
            ]
            origins = {t: places[t] - top * _pitch(t) for t, top in tops.items()}  # Where row 0 would be.
            calls += [
                _call(routine, origins, done[node.output], wanted[node.output])
                for node, routine in self._routines.items()
                if wanted[node.output] > done[node.output]
            ]
            turns.append(calls)
            previous = tops
        return Step(list(self._routines), _phases(turns), self._inputs, self._kept, size, self._overlaps())

    def _move(self, place: int, distance: int, count: int, pitch: int) -> Call:
        return Call(self._shift(count, pitch), [Scratch(), Scratch()], [place, place + distance])

    def _overlaps(self) -> dict[Tensor, Overlap]:
        """The last operator runs last in each strip, so the others are done with the strip by then."""
        result, overlaps = self._result, {}
        for tensor in self._inputs:
            users = [r for node, r in self._routines.items() if tensor in node.present_inputs]
            if all(tensor in routine.row_axes for routine in users):
                leads = (
                    wanted[result] * _pitch(result)
                    - self._first_needed(tensor, wanted | {result: done[result]}) * _pitch(tensor)
                    for done, wanted in self._strips()
                )
                overlaps[tensor] = Overlap(max(0, *leads))
        return overlaps


def _call(routine: Routine, origins: dict[Tensor, int], first: int, stop: int) -> Call:
    places: list[tuple[Operand, int]] = [
        (Scratch(), origins[each]) if isinstance(each, Tensor) and each in origins else (each, 0)
        for each in routine.operands
    ]
    return Call(routine, [operand for operand, _ in places], [*(offset for _, offset in places), first, stop])


def _phases(turns: list[list[Call]]) -> list[Phase]:
    """Away from the top and the bottom, all strips make the same calls at even distances."""
    phases: list[Phase] = []
    for before, calls in zip([[], *turns], turns, strict=False):
        if len(before) == len(calls) and all(
            a.routine is b.routine for a, b in zip(before, calls, strict=True)
        ):
            strides = [
                [new - old for old, new in zip(a.numbers, b.numbers, strict=True)]
                for a, b in zip(before, calls, strict=True)
            ]
            if phases[-1].turns == 1 or phases[-1].strides == strides:
                phases[-1] = Phase(phases[-1].calls, phases[-1].turns + 1, strides)
                continue
        phases.append(Phase(calls))
    return phases
