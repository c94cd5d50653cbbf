"""The arena that tflite-micro needs for a model, worked out as its allocator does.

    | head: tensors and scratch buffers, which share by lifetime | tail: records, multipliers, variables |

While the model loads, the head's place holds the allocator's own work, which can be the larger.
"""

from collections import defaultdict
from collections.abc import Iterable

from quantizer._graph import Graph, Model, Node, Tensor
from quantizer._runtime.micro.kernel_memory import Kernels, Request, record_of, request_of, size_of

_ALIGNMENT = 16
# In pointers.
_ALLOCATOR, _TENSOR, _NODE, _GRAPH, _VARIABLE, _LIFETIME = 64, 3, 8, 4, 6, 4
_RECORD, _QUANTIZED_RECORD = 8, 14  # The full description of a tensor, which inputs and outputs keep.
# In bytes.
_PLANNER_ENTRY, _SCRATCH_REQUEST, _SPARE_REQUESTS = 40, 16, 12
_MARGIN = 128  # For an arena that is not aligned, and for records that grow between versions.


def arena_bytes(model: Model) -> int:
    """Enough for the reference kernels on any processor, and for CMSIS-NN on a core without Helium."""
    return max(arena_bytes_with(model, Kernels.REFERENCE), arena_bytes_with(model, Kernels.DSP))


def arena_bytes_with(model: Model, kernels: Kernels) -> int:
    """The reference kernels are counted with 64-bit pointers, as in tflite-micro's Python package."""
    pointer = 8 if kernels is Kernels.REFERENCE else 4
    requests = {node: request_of(node, kernels) for node in model.nodes()}
    tensors = [tensor for graph in model.graphs for tensor in graph.tensors]
    blocks = _blocks(model, tensors, requests)
    scratches = sum(len(request.scratch) for request in requests.values())

    tail = pointer * (_ALLOCATOR + _GRAPH * len(model.graphs) + _TENSOR * len(tensors) + scratches)
    for node, request in requests.items():
        tail += pointer * _NODE + record_of(node) + sum(map(_aligned, request.kept))
    tail += sum(_aligned(size_of(tensor)) for tensor in tensors if tensor.is_variable)
    tail += sum(pointer * _VARIABLE + _aligned(size) for size in _resource_variables(model))
    ports = pointer * _QUANTIZED_RECORD * (len(model.graphs[0].inputs) + len(model.graphs[0].outputs))

    preparing = max((_described(node, pointer) for node in requests), default=0)
    planning = pointer * _LIFETIME * (len(tensors) + scratches) + _PLANNER_ENTRY * len(blocks)
    loading = _SCRATCH_REQUEST * (scratches + _SPARE_REQUESTS) + max(preparing, planning)
    return _aligned(tail + max(_head(blocks) + ports, loading) + _MARGIN)


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT


def _described(node: Node, pointer: int) -> int:
    """A kernel that prepares is lent a record of each operand, with its zero points. Layers ask twice."""
    operands = [*node.present_inputs, *node.outputs]
    zero_points = sum(len(tensor.qparams.scales) for tensor in operands if tensor.qparams)
    records = sum(_QUANTIZED_RECORD if tensor.qparams else _RECORD for tensor in operands)
    return (2 if "CONV" in node.op else 1) * (pointer * records + 4 * zero_points)


def _resource_variables(model: Model) -> Iterable[int]:
    sizes: dict[object, int] = {}
    for node in model.nodes():
        if node.op == "ASSIGN_VARIABLE":
            handle = node.input(0).producer
            name = (handle.options.get("container"), handle.options.get("shared_name")) if handle else node
            sizes[name] = max(sizes.get(name, 0), size_of(node.input(1)))
    return sizes.values()


def _blocks(model: Model, tensors: list[Tensor], requests: dict[Node, Request]) -> list[tuple[int, range]]:
    """The size of each thing in the head, and the steps during which it is needed."""
    first: dict[Tensor | Node, int] = {}
    last: dict[Tensor | Node, int] = {}
    step = 0

    def need(things: Iterable[Tensor | Node]) -> None:
        for thing in things:
            first.setdefault(thing, step)
            last[thing] = step

    def walk(graph: Graph) -> None:
        nonlocal step
        need(graph.inputs)
        for node in graph.nodes:
            step += 1
            need([node, *node.outputs])
            for body in node.called_graphs():
                step += 1
                walk(body)
            need([node, *node.present_inputs, *node.outputs])
        need(graph.outputs)

    walk(model.graphs[0])
    sizes: list[tuple[Tensor | Node, int]] = [
        (tensor, size_of(tensor)) for tensor in tensors if not (tensor.is_constant or tensor.is_variable)
    ]
    sizes += [(node, size) for node, request in requests.items() for size in request.scratch]
    return [
        (_aligned(size), range(first.get(owner, -1), last.get(owner, -1) + 1))
        for owner, size in sizes
        if size
    ]


def _head(blocks: list[tuple[int, range]]) -> int:
    """The largest block goes first, and the later of two equals. Each takes the lowest gap that fits."""
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)  # By step.
    head = 0
    for size, steps in sorted(blocks, key=lambda block: block[0])[::-1]:
        offset = 0
        for start, end in sorted({extent for step in steps for extent in taken[step]}):
            if start - offset >= size:
                break
            offset = max(offset, end)
        for step in steps:
            taken[step].append((offset, offset + size))
        head = max(head, offset + size)
    return head
