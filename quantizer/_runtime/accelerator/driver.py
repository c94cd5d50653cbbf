"""A device, and the compilations and executions on it, with NNAPI's states and result codes.

DriverModel -finish-> Compilation -finish-> Execution: set_input, set_output ... compute -> output
"""

from collections.abc import Callable, Sequence

from quantizer._errors import ModelError
from quantizer._graph import Graph
from quantizer._graph.interface import shape_fits
from quantizer._numerics import Array
from quantizer._runtime.accelerator.model import DriverModel
from quantizer._runtime.accelerator.results import DriverError, ResultCode, require
from quantizer._runtime.partition import Step
from quantizer._targets import Target, TargetViolation, violation_of

_BAD_DATA, _BAD_STATE = ResultCode.BAD_DATA, ResultCode.BAD_STATE


class Device:
    """Its capabilities are a target's profile."""

    def __init__(self, target: Target) -> None:
        self.capabilities = target

    def supported_operations(self, model: DriverModel) -> list[TargetViolation | None]:
        """For each operation, None if the device runs it."""
        require(model.is_finished, _BAD_STATE, "the model is not finished")
        return [violation_of(self.capabilities, node) for node in model.as_graph().nodes]


class Compilation:
    """`kernels` turns the driver's own graph into code. The simulator shares the CPU runtime's."""

    def __init__(self, device: Device, model: DriverModel, kernels: Callable[[Graph], Step]) -> None:
        require(model.is_finished, _BAD_STATE, "the model is not finished")
        self.device, self.model = device, model
        self._kernels = kernels
        self._is_finished = False
        self.program: Step | None = None

    def finish(self) -> None:
        require(not self._is_finished, _BAD_STATE, "the compilation is finished")
        self._is_finished = True  # As in NNAPI, one that failed cannot be tried again.
        violation = next(filter(None, self.device.supported_operations(self.model)), None)
        require(not violation, _BAD_DATA, f"the device does not run every operation: {violation}")
        graph = self.model.as_graph()
        for node, operation in zip(graph.nodes, self.model.operations, strict=True):
            node.rounding = operation.rounding or self.device.capabilities.rounding
        try:
            self.program = self._kernels(graph)
        except ModelError as error:
            raise DriverError(ResultCode.OP_FAILED, str(error)) from error


class Execution:
    """One inference."""

    def __init__(self, compilation: Compilation) -> None:
        if compilation.program is None:
            raise DriverError(_BAD_STATE, "the compilation has not been finished with success")
        self._model, self._program = compilation.model, compilation.program
        self._inputs: dict[int, Array] = {}
        self._wanted: set[int] = set()
        self._outputs: Sequence[Array] | None = None
        self._has_started = False

    def set_input(self, position: int, value: Array | None) -> None:
        """The array is read when the execution computes, and not copied."""
        self._check_preparing()
        if value is None:
            raise DriverError(ResultCode.UNEXPECTED_NULL, f"input {position} is None")
        require(0 <= position < len(self._model.inputs), _BAD_DATA, f"there is no input {position}")
        kind = self._model.operands[self._model.inputs[position]]
        if value.dtype != kind.dtype.numpy or not shape_fits(value.shape, kind.dimensions):
            wanted, given = f"{kind.dtype}{list(kind.dimensions)}", f"{value.dtype}{list(value.shape)}"
            raise DriverError(_BAD_DATA, f"input {position} takes {wanted}, not {given}")
        self._inputs[position] = value

    def set_output(self, position: int) -> None:
        """Asks for a result."""
        self._check_preparing()
        require(0 <= position < len(self._model.outputs), _BAD_DATA, f"there is no output {position}")
        self._wanted.add(position)

    def compute(self) -> None:
        require(not self._has_started, _BAD_STATE, "the execution has already run")
        require(len(self._inputs) == len(self._model.inputs), _BAD_DATA, "an input is not set")
        require(len(self._wanted) == len(self._model.outputs), _BAD_DATA, "an output is not set")
        self._has_started = True
        try:
            self._outputs = self._program([self._inputs[at] for at in range(len(self._inputs))])
        except ModelError as error:
            raise DriverError(ResultCode.OP_FAILED, str(error)) from error

    def output(self, position: int) -> Array:
        if self._outputs is None:
            raise DriverError(_BAD_STATE, "the execution has not completed")
        require(0 <= position < len(self._outputs), _BAD_DATA, f"there is no output {position}")
        return self._outputs[position]

    def _check_preparing(self) -> None:
        require(not self._has_started, _BAD_STATE, "the execution has started")
