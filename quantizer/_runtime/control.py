"""Control flow and resource variables, stepped through in Python where generated code cannot take them in."""

from collections.abc import Callable, Sequence

import numpy as np

from quantizer._errors import ModelError
from quantizer._graph import Graph, Model, Node
from quantizer._numerics import Array, DType
from quantizer._ops.control import ACCESSES, CALLS, variable_name
from quantizer._ops.definition import Compute
from quantizer._ops.recurrent import takes_one_step
from quantizer._runtime.partition import Region, Step
from quantizer._runtime.reference import run_in_turn

_OPERATORS = (*CALLS, *ACCESSES, "CALL_ONCE", "VAR_HANDLE")
MAX_ITERATIONS = 100_000  # Of one run of a loop, with those of the loops within it.


def endless(loop: Node) -> ModelError:
    return ModelError(f"{loop} did not end within the limit of {MAX_ITERATIONS:,} iterations")


def obstacle_to_stepping(model: Model) -> str:
    """Some values cannot leave a LiteRT interpreter. Their model has to run in a single one."""
    for node in model.nodes():
        for tensor in (*node.present_inputs, *node.outputs):
            is_variable_handle = tensor.dtype is DType.RESOURCE and node.op in _OPERATORS
            if not (tensor.dtype.has_numpy or is_variable_handle or tensor.is_constant):
                return f"the model passes {tensor.dtype} tensors between operators"
            if tensor.is_variable and node.op in _OPERATORS:
                return f"{node} has a variable tensor as an operand"
    return ""


def has_state(model: Model) -> bool:
    """Whether one call depends on the last. A fused operator that takes whole sequences starts anew."""
    return any(node.op == "ASSIGN_VARIABLE" or takes_one_step(node) for node in model.nodes())


class ControlBackend:
    name = "control"
    returns_copies = False

    def __init__(self, call: Callable[[Graph, Sequence[Array]], list[Array]]) -> None:
        self._call = call
        self._variables: dict[str, Array] = {}
        self._initialized: set[Graph] = set()
        self._open_loops = self._iterations = 0

    def refusal(self, node: Node) -> str | None:
        return None if node.op in _OPERATORS else ""

    def compile(self, region: Region) -> Step:
        return run_in_turn(region, self._kernel)

    def _kernel(self, node: Node) -> Compute:
        return lambda *values: self._run(node, list(values))

    def _loop(self, node: Node, values: list[Array]) -> list[Array]:
        if not self._open_loops:
            self._iterations = 0
        self._open_loops += 1
        try:
            while self._call(node.body("cond_subgraph_index"), values)[0].item():
                self._iterations += 1
                if self._iterations > MAX_ITERATIONS:
                    raise endless(node)
                values = self._call(node.body("body_subgraph_index"), values)
        finally:
            self._open_loops -= 1
        return values

    def _run(self, node: Node, values: list[Array]) -> list[Array]:
        match node.op:
            case "WHILE":
                return self._loop(node, values)
            case "IF":
                branch = "then_subgraph_index" if values[0].item() else "else_subgraph_index"
                return self._call(node.body(branch), values[1:])
            case "STABLEHLO_COMPOSITE":
                return self._call(node.body("decomposition_subgraph_index"), values)
            case "CALL_ONCE":
                if (body := node.body("init_subgraph_index")) not in self._initialized:
                    self._initialized.add(body)
                    self._call(body, [])
                return []
            case "VAR_HANDLE":
                return [np.array(variable_name(node))]
            case "ASSIGN_VARIABLE":
                self._variables[values[0].item()] = values[1].copy()
                return []
            case _:
                if values[0].item() not in self._variables:
                    raise ModelError(f"{node} reads a variable that has no value yet")
                return [self._variables[values[0].item()]]
