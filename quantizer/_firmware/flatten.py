"""From a model to one list of operators with fixed shapes.

Bodies are inlined between labels and jumps, variables become tensors that are copied to and from, and
whatever does not depend on the inputs is computed now.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import count

import numpy as np

from quantizer._errors import ModelError
from quantizer._firmware.geometry import size_of
from quantizer._graph import Graph, Node, Tensor
from quantizer._numerics import Array, DType
from quantizer._ops import Trait, UnsupportedError, definition_of, has_trait
from quantizer._ops.control import call_passages, variable_name
from quantizer._ops.recurrent.operands import zero_state
from quantizer._runtime.reference import blamed_on, numpy_kernel

_DEEPEST_CALL = 32
_INDEX_POSITIONS = {
    **dict.fromkeys(("EMBEDDING_LOOKUP", "SELECT", "SELECT_V2"), 0),
    **dict.fromkeys(("GATHER", "GATHER_ND", "SLICE"), 1),
    "DYNAMIC_UPDATE_SLICE": 2,
}


@dataclass(frozen=True)
class Listing:
    """COPY, LABEL and JUMP occur beside the model's operators.

    A JUMP with `is_conditional` is taken if its first input is false. Its other inputs only stay alive.
    """

    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]
    state: dict[Tensor, Array]  # With the values after a reset.


@contextmanager
def refusing(node: Node) -> Iterator[None]:
    try:
        with blamed_on(node):
            yield
    except UnsupportedError as error:
        raise ModelError(f"cannot compile {node.extras.get('origin', node)}: {error}") from error


def check_size(count: int) -> None:
    """Offsets into the arena are int32."""
    if count >= 2**31:
        raise ModelError(f"cannot compile: the model needs {count:,} bytes of memory or more, over 2 GiB")


def flatten(graph: Graph) -> Listing:
    flattener = _Flattener()
    inputs = [_like(tensor) for tensor in graph.inputs]
    for tensor in graph.inputs:
        if -1 in tensor.dimensions[1:]:
            raise ModelError(
                f"cannot compile: the input {tensor.label} has the open sizes {list(tensor.dimensions)}. "
                "Export the model with fixed ones"
            )
        if not tensor.dtype.has_numpy or tensor.dtype.bits < 8:
            raise ModelError(f"cannot compile: the input {tensor.label} is of type {tensor.dtype}")
    check_size(sum(map(size_of, inputs)))
    results = flattener.inline(graph, inputs)
    outputs = [flattener.copied(tensor) if tensor.is_constant else tensor for tensor in results]
    return Listing(flattener.nodes, inputs, outputs, flattener.state)


def _like(tensor: Tensor, **changes: object) -> Tensor:
    return tensor.clone(
        **{"signature": None, "buffer": None, "sparsity": None, "is_variable": False} | changes
    )


def _example(tensor: Tensor) -> Array:
    return tensor.value if tensor.is_constant else np.zeros(tensor.shape, tensor.dtype.numpy)


def _check_fixed_shapes(node: Node) -> None:
    """Sizes, axes and paddings must be known now. Only indices may come later."""
    definition = definition_of(node)
    if definition.constraint is None or has_trait(node, Trait.ELEMENTWISE):
        return
    free = {*definition.data_positions(node), _INDEX_POSITIONS.get(node.op)}
    for position, tensor in enumerate(node.inputs):
        if tensor and position not in free and not (tensor.is_constant or tensor.is_variable):
            raise UnsupportedError(f"its operand {tensor.label} is computed at run time")
    if node.op == "SLICE" and not node.input(1).is_constant and -1 in node.input(2).value:
        raise UnsupportedError("its size depends on a start that is computed at run time")


class _Flattener:
    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.state: dict[Tensor, Array] = {}
        self._variables: dict[str | Tensor, Tensor] = {}
        self._labels, self._depth = count(), 0
        self._is_initializing = False

    def inline(self, graph: Graph, arguments: Sequence[Tensor]) -> list[Tensor]:
        self._depth += 1
        if self._depth > _DEEPEST_CALL:
            raise ModelError(f"cannot compile: subgraphs call each other more than {_DEEPEST_CALL} deep")
        known = dict(zip(graph.inputs, arguments, strict=True))
        for node in graph.nodes:
            with refusing(node):
                inputs = tuple(
                    tensor and (known.get(tensor) or self._given(tensor)) for tensor in node.inputs
                )
                known.update(zip(node.outputs, self._add(node, inputs), strict=True))
        self._depth -= 1
        return [known.get(tensor) or self._given(tensor) for tensor in graph.outputs]

    def _given(self, tensor: Tensor) -> Tensor:
        """What no operator computes."""
        if tensor.is_variable:
            if tensor not in self._variables:
                self._variables[tensor] = held = _like(tensor, is_variable=True)
                self.state[held] = zero_state(held)
            return self._variables[tensor]
        if not tensor.is_constant and 0 not in tensor.shape:
            cause = "its values are in another file" if tensor.is_external else "nothing computes it"
            raise ModelError(f"cannot compile: {tensor.label} is read, but {cause}")
        return tensor

    def _add(self, node: Node, inputs: tuple[Tensor | None, ...]) -> list[Tensor]:
        operands = [tensor for tensor in inputs if tensor]
        list(call_passages(node))  # Refuses bodies that do not fit the call.
        match node.op:
            case "STABLEHLO_COMPOSITE":
                return self.inline(node.body("decomposition_subgraph_index"), operands)
            case "IF":
                return self._branch(node, operands[0], operands[1:])
            case "WHILE":
                return self._loop(node, operands)
            case "CALL_ONCE":
                self._initialize(node.body("init_subgraph_index"))
                return []
            case "VAR_HANDLE":
                return [Tensor(variable_name(node), DType.RESOURCE, ())]
            case "READ_VARIABLE":
                return [self.copied(self._variable(operands[0], node.output), like=node.output)]
            case "ASSIGN_VARIABLE":
                self._assign(*operands)
                return []
        return self._operator(node.clone(inputs=inputs, rounding="micro"), node)

    def _operator(self, node: Node, original: Node) -> list[Tensor]:
        """Its NumPy kernel checks the operands, and gives the true shapes."""
        _check_fixed_shapes(node)
        # Only in its graph can a recurrent operator tell whether another shares its state.
        kernel = numpy_kernel(original if has_trait(node, Trait.RECURRENT) else node)
        result = kernel(*(tensor and _example(tensor) for tensor in node.inputs))
        values = [np.asarray(each) for each in (result if isinstance(result, list) else [result])]
        pairs = list(zip(node.outputs, values, strict=True))
        if has_trait(node, Trait.READS_SHAPE) or all(tensor.is_constant for tensor in node.present_inputs):
            return [Tensor.constant(old.name, value, old.dtype, old.qparams) for old, value in pairs]
        outputs = [_like(old, shape=value.shape) for old, value in pairs]
        if any(value.size for value in values):
            self.nodes.append(node.clone(outputs=tuple(outputs)))
        return outputs

    def copied(self, tensor: Tensor, like: Tensor | None = None) -> Tensor:
        copy = _like(like or tensor, shape=tensor.shape)
        self._copy(tensor, copy)
        return copy

    def _copy(self, source: Tensor, target: Tensor) -> None:
        if source.dtype is DType.RESOURCE:
            raise UnsupportedError("it chooses between variables at run time")
        if (source.dtype, source.shape) != (target.dtype, target.shape):
            raise UnsupportedError(f"{source!r} takes the place of {target!r}, and sizes must be fixed")
        self.nodes.append(Node("COPY", (source,), (target,)))

    def _variable(self, handle: Tensor, like: Tensor) -> Tensor:
        if handle.dtype is not DType.RESOURCE:
            raise UnsupportedError("its variable is not known when compiling")
        if handle.name not in self._variables:
            self._variables[handle.name] = held = _like(like)
            self.state[held] = _example(held)
        return self._variables[handle.name]

    def _assign(self, handle: Tensor, value: Tensor) -> None:
        held = self._variable(handle, value)
        if self._is_initializing and value.is_constant and value.shape == held.shape:
            self.state[held] = value.value
        else:
            self._copy(value, held)

    def _initialize(self, body: Graph) -> None:
        before, self._is_initializing = len(self.nodes), True
        self.inline(body, [])
        self._is_initializing = False
        if len(self.nodes) > before:
            raise UnsupportedError("it does more than give constants to variables")

    def _mark(self, op: str, label: int, *inputs: Tensor, is_conditional: bool = False) -> None:
        if is_conditional and (inputs[0].dtype is not DType.BOOL or _example(inputs[0]).size != 1):
            raise UnsupportedError("its condition is not one bool")
        self.nodes.append(Node(op, inputs, (), {"label": label, "is_conditional": is_conditional}))

    def _branch(self, node: Node, condition: Tensor, operands: list[Tensor]) -> list[Tensor]:
        then, otherwise = node.body("then_subgraph_index"), node.body("else_subgraph_index")
        if condition.is_constant:
            return self.inline(then if condition.value.item() else otherwise, operands)
        second, end = next(self._labels), next(self._labels)
        self._mark("JUMP", second, condition, is_conditional=True)
        results = [self.copied(tensor) for tensor in self.inline(then, operands)]
        self._mark("JUMP", end)
        self._mark("LABEL", second)
        for source, result in zip(self.inline(otherwise, operands), results, strict=True):
            self._copy(source, result)
        self._mark("LABEL", end)
        return results

    def _loop(self, node: Node, operands: list[Tensor]) -> list[Tensor]:
        body, top, end = node.body("body_subgraph_index"), next(self._labels), next(self._labels)
        changes = [given is not returned for given, returned in zip(body.inputs, body.outputs, strict=True)]
        carried = [self.copied(t) if changed else t for t, changed in zip(operands, changes, strict=True)]
        self._mark("LABEL", top)
        (condition,) = self.inline(node.body("cond_subgraph_index"), carried)
        self._mark("JUMP", end, self.copied(condition), is_conditional=True)
        # A result may be another carried value, or a view of one, so all are set aside first.
        updates = [
            (self.copied(result), target)
            for result, target, changed in zip(self.inline(body, carried), carried, changes, strict=True)
            if changed
        ]
        for result, target in updates:
            self._copy(result, target)
        self._mark("JUMP", top, *(tensor for tensor in carried if tensor.dtype is not DType.RESOURCE))
        self._mark("LABEL", end)
        return carried
