"""The steps of compiling a graph."""

from dataclasses import dataclass
from itertools import accumulate

from quantizer._firmware.flatten import Listing, check_size, flatten
from quantizer._firmware.geometry import multiply_adds, size_of
from quantizer._firmware.isa import Isa
from quantizer._firmware.kernels import routine_for
from quantizer._firmware.memory import Layout, Lifetimes, plan_memory
from quantizer._firmware.module import module_source
from quantizer._firmware.objects import Object, compile_object
from quantizer._firmware.rewrites import is_view, rewrite
from quantizer._firmware.steps import Step, step_of
from quantizer._firmware.strips import Chains
from quantizer._graph import Graph, Node, Tensor

_LIMITS_TRIED = 8
_COMPACT_SHARES = (0.01, 0.2, 1.0)  # Of the work, in operators that are not unrolled. Each is tried in turn.
_WORK_OF_A_BYTE = 8  # Of an output, in multiply-adds.


@dataclass(frozen=True)
class Program:
    listing: Listing
    steps: list[Step]
    layout: Layout
    object: Object

    @property
    def ram_bytes(self) -> int:
        return self.layout.size + self.object.stack_bytes


def compile_graph(graph: Graph, isa: Isa, name: str, max_ram: int | None, max_flash: int) -> Program:
    """With tflite-micro's rounding. If nothing is within the limits, this is the smallest that was found."""
    listing = rewrite(flatten(graph))
    for share in _COMPACT_SHARES:
        program = _compile(listing, isa, name, max_ram, _lightest(listing.nodes, share))
        if program.object.flash_bytes <= max_flash:
            break
    return program


def _lightest(nodes: list[Node], share: float) -> set[Node]:
    """The operators that together do no more than this share of the work."""
    work = {node: multiply_adds(node) + _WORK_OF_A_BYTE * sum(map(size_of, node.outputs)) for node in nodes}
    ordered, allowed = sorted(nodes, key=work.__getitem__), share * sum(work.values())
    return {
        node
        for node, total in zip(ordered, accumulate(map(work.__getitem__, ordered)), strict=True)
        if total <= allowed
    }


def _compile(listing: Listing, isa: Isa, name: str, max_ram: int | None, compact: set[Node]) -> Program:
    plain = [_step(node, isa, is_compact=node in compact) for node in listing.nodes]
    reset = [
        _step(Node("COPY", (Tensor.constant("", values, held.dtype),), (held,)), isa, is_compact=True)
        for held, values in listing.state.items()
    ]
    chains = Chains(plain, Lifetimes(listing, plain), isa, compact)

    def build(most_arena: int | None) -> Program:
        steps, layout = _schedule(listing, plain, chains, most_arena)
        check_size(layout.size)
        source = module_source(name, listing, steps, reset, layout)
        return Program(listing, steps, layout, compile_object(source, isa))

    program = build(max_ram)
    for _ in range(2):  # The stack is known only once the code is.
        if max_ram is not None and program.layout.size <= max_ram < program.ram_bytes:
            program = build(max_ram - program.object.stack_bytes)
    return program


def _step(node: Node, isa: Isa, *, is_compact: bool) -> Step:
    has_code = node.op not in ("LABEL", "JUMP") and not is_view(node)
    return step_of(node, routine_for(node, isa, is_compact=is_compact) if has_code else None)


def _schedule(
    listing: Listing, plain: list[Step], chains: Chains, most_arena: int | None
) -> tuple[list[Step], Layout]:
    """Layers run in strips only as far as it takes to fit."""
    plans = [(plain, plan_memory(listing, plain))]
    fused = chains.within(chains.least_bytes(across_layers=False), across_layers=False)
    if len(fused) < len(plain):
        plans.append((fused, plan_memory(listing, fused)))
    if most_arena is not None and all(layout.size > most_arena for _, layout in plans):
        # Blocks never pack perfectly, so ask for less and less.
        least = chains.least_bytes(across_layers=True)
        room = max(most_arena - least, 0)
        for limit in dict.fromkeys(
            least + room * part // _LIMITS_TRIED for part in range(_LIMITS_TRIED, -1, -1)
        ):
            steps = chains.within(limit, across_layers=True)
            plans.append((steps, plan_memory(listing, steps)))
            if plans[-1][1].size <= most_arena:
                break
    return min(plans, key=lambda plan: plan[1].size)
