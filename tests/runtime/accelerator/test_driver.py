"""The driver's life cycle, used directly. The codes are those of NNAPI's NeuralNetworksTypes.h."""

from contextlib import contextmanager

import numpy as np
import pytest

from quantizer._graph import Buffer, Model
from quantizer._numerics import DType, QParams
from quantizer._runtime import Executor
from quantizer._runtime.accelerator.driver import Compilation, Device, Execution
from quantizer._runtime.accelerator.model import DriverModel, OperandType, Operation
from quantizer._runtime.accelerator.results import DriverError
from quantizer._runtime.litert import LiteRTBackend
from quantizer._runtime.reference import ReferenceBackend
from quantizer._targets import load_target

UNEXPECTED_NULL, BAD_DATA, OP_FAILED, BAD_STATE = 3, 4, 5, 6
CODES = OperandType(DType.UINT8, (3,), QParams.of(DType.UINT8, 0.5, 10))
X = np.array([10, 20, 250], np.uint8)


@contextmanager
def fails_with(code):
    with pytest.raises(DriverError) as caught:
        yield
    assert caught.value.code == code


def kernels(graph):
    executor = Executor(Model([graph]), [ReferenceBackend(), LiteRTBackend()])
    return lambda inputs: executor.call(graph, inputs)


def building(op="ADD"):
    model = DriverModel()
    x, constant, y = (model.add_operand(CODES) for _ in range(3))
    model.set_operand_value(constant, Buffer.of([11, 12, 30], DType.UINT8))
    model.add_operation(Operation(op, (x, constant), (y,)))
    model.identify_inputs_and_outputs([x], [y])
    return model


def finished(op="ADD"):
    model = building(op)
    model.finish()
    return model


def device(level=30):
    return Device(load_target(f"nnapi-{level}"))


def prepared():
    compilation = Compilation(device(), finished(), kernels)
    compilation.finish()
    execution = Execution(compilation)
    execution.set_input(0, X)
    execution.set_output(0)
    return execution


def test_it_computes_from_its_own_model():
    execution = prepared()
    execution.compute()
    assert execution.output(0).tolist() == [11, 22, 255]


def test_the_supported_operations_follow_the_level():
    (refusal,), (acceptance,) = (device(level).supported_operations(finished("SUB")) for level in (28, 29))
    assert (refusal.rule, acceptance) == ("types", None)
    with fails_with(BAD_DATA):
        Compilation(device(28), finished("SUB"), kernels).finish()


EDITS = [
    lambda model: model.add_operand(CODES),
    lambda model: model.set_operand_value(1, Buffer(bytes(3))),
    lambda model: model.add_operation(Operation("RELU", (0,), (2,))),
    lambda model: model.identify_inputs_and_outputs([0], [2]),
    lambda model: model.finish(),
]


@pytest.mark.parametrize("edit", EDITS)
def test_a_finished_model_cannot_change(edit):
    with fails_with(BAD_STATE):
        edit(finished())


@pytest.mark.parametrize(
    "spoil",
    [
        lambda model: model.add_operand(OperandType(DType.STRING, ())),
        lambda model: model.add_operand(OperandType(DType.INT8, (-2,))),
        lambda model: model.add_operand(OperandType(DType.INT8, (), QParams.of(DType.INT8, -1))),
        lambda model: model.add_operand(OperandType(DType.INT8, (), QParams.of(DType.INT8, 1, 128))),
        lambda model: model.set_operand_value(1, Buffer(bytes(2))),
        lambda model: model.set_operand_value(0, Buffer(bytes(3))),
        lambda model: model.add_operation(Operation("RELU", (7,), (2,))),
        lambda model: model.add_operation(Operation("RELU", (0,), (2,))),
        lambda model: model.identify_inputs_and_outputs([], [2]),
        lambda model: model.identify_inputs_and_outputs([0], []),
        lambda model: model.identify_inputs_and_outputs([0], [model.add_operand(CODES)]),
    ],
)
def test_an_invalid_model_is_bad_data(spoil):
    model = building()
    with fails_with(BAD_DATA):
        spoil(model)
        model.finish()


def test_each_step_needs_the_one_before_it():
    with fails_with(BAD_STATE):
        device().supported_operations(building())
    with fails_with(BAD_STATE):
        Compilation(device(), building(), kernels)
    compilation = Compilation(device(), finished(), kernels)
    with fails_with(BAD_STATE):
        Execution(compilation)
    compilation.finish()
    with fails_with(BAD_STATE):
        compilation.finish()
    for setter in (lambda each: each.set_input(0, X), lambda each: each.set_output(0)):
        setter(execution := Execution(compilation))
        with fails_with(BAD_DATA):
            execution.compute()
    with fails_with(BAD_STATE):
        prepared().output(0)


@pytest.mark.parametrize(
    ("code", "misuse"),
    [
        (UNEXPECTED_NULL, lambda execution: execution.set_input(0, None)),
        (BAD_DATA, lambda execution: execution.set_input(1, X)),
        (BAD_DATA, lambda execution: execution.set_input(0, X[:2])),
        (BAD_DATA, lambda execution: execution.set_input(0, X.view(np.int8))),
        (BAD_DATA, lambda execution: execution.set_output(1)),
    ],
)
def test_a_misused_execution_says_how(code, misuse):
    execution = prepared()
    with fails_with(code):
        misuse(execution)
        execution.compute()


def test_an_execution_runs_once():
    once = prepared()
    once.compute()
    for again in (once.compute, lambda: once.set_input(0, X)):
        with fails_with(BAD_STATE):
            again()
