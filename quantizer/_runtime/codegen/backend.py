"""The backend that compiles each region for the shapes that it meets."""

from collections.abc import Sequence
from functools import cache, lru_cache

import numpy as np

from quantizer._errors import ModelError
from quantizer._graph import Node, Tensor
from quantizer._numerics import DType, QParams, Shape
from quantizer._runtime.codegen.isa import Isa, host_isa
from quantizer._runtime.codegen.launcher import Team
from quantizer._runtime.codegen.program import Program
from quantizer._runtime.partition import Region, Step, StepByShape
from quantizer._runtime.reference import numpy_kernel, run_in_turn
from quantizer._runtime.schedule import infer_shapes, refusal, schedule
from quantizer._runtime.schedule.calls import inline_calls
from quantizer._runtime.schedule.support import Kind, data_positions, kind_of

_SHAPES_KEPT = 8  # Compiled programs for each region, for models whose input shapes vary.


class GeneratedBackend:
    name = "generated"
    returns_copies = True

    def __init__(self, threads: int = 1, isa: Isa | None = None, *, fuse: bool = True) -> None:
        self.isa = isa or trusted(host_isa())
        self._team, self._fuse = Team(threads), fuse

    def refusal(self, node: Node) -> str | None:
        return refusal(node)

    def program(self, region: Region, input_shapes: Sequence[Shape]) -> Program | None:
        """None if a tensor is empty: every generated loop runs at least once."""
        shapes = infer_shapes(region, input_shapes)
        if any(0 in shape for node in region.nodes for shape in _data_shapes(node, shapes)):
            return None
        return Program(schedule(region, shapes, fuse=self._fuse), self.isa, self._team)

    def compile(self, region: Region) -> Step:
        @lru_cache(_SHAPES_KEPT)
        def step_for(*shapes: Shape) -> Step:
            if program := self.program(region, shapes):
                return program.as_step()
            in_numpy = run_in_turn(region, numpy_kernel)
            return lambda inputs: [value.copy() for value in in_numpy(inputs)]

        return StepByShape(step_for)

    def compile_with_calls(self, region: Region, stepping: Step) -> Step:
        @lru_cache(_SHAPES_KEPT)
        def step_for(*shapes: Shape) -> Step:
            try:
                program = self.program(inline_calls(region), shapes)
            except (
                ModelError
            ):  # Shapes vary, or a branch does not fit them. If that is a fault, stepping meets it.
                return stepping
            return program.as_step() if program else stepping

        return StepByShape(step_for)


def _data_shapes(node: Node, shapes: dict[Tensor, Shape]) -> list[Shape]:
    data = node.present_inputs if kind_of(node) is Kind.CONTROL else map(node.input, data_positions(node))
    return [shapes[tensor] for tensor in (*data, *node.outputs)]


@cache
def trusted(isa: Isa) -> Isa:
    """Arm's dot products have not run on real hardware in our tests, so they first prove themselves."""
    if not isa.has("dotprod"):
        return isa
    generator = np.random.default_rng(0)
    codes = generator.integers(-128, 128, (1, 5, 5, 19), np.int8)
    source = Tensor("source", DType.INT8, codes.shape, qparams=QParams.of(DType.INT8, 1, -7))
    weights = generator.integers(-127, 128, (21, 3, 3, 19))
    operands = source, Tensor.constant("weights", weights, DType.INT8, QParams.of(DType.INT8, 1)), None
    target = Tensor("target", DType.INT8, (1, 5, 5, 21), qparams=QParams.of(DType.INT8, 1500, 3))
    region = Region(
        [Node("CONV_2D", operands, (target,), {"padding": 0, "stride_h": 1, "stride_w": 1})],
        [source],
        [target],
    )
    try:
        (actual,) = GeneratedBackend(isa=isa).compile(region)([codes])
    except RuntimeError:  # This LLVM does not know the instruction in the form that we use.
        return isa.without_dot_products()
    (expected,) = run_in_turn(region, numpy_kernel)([codes])
    return isa if np.array_equal(actual, expected) else isa.without_dot_products()
