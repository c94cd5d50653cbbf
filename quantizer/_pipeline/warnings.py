"""The warnings about a finished file that no step has given on the way."""

from collections.abc import Iterator

from quantizer._algorithms.candidate import Built
from quantizer._notices import Notice
from quantizer._numerics import DType
from quantizer._pipeline.gathering import (
    unused_data_options,
)
from quantizer._pipeline.request import Inputs, Request
from quantizer._planning import Settings
from quantizer._reporting.report import Goal


def warnings_on(request: Request, inputs: Inputs, file: Built) -> Iterator[str]:
    if inputs.eval:
        yield from (Notice(each.code, f"in the evaluation data: {each}") for each in inputs.eval.warnings())
    elif not inputs.calib:
        yield from unused_data_options(request.reading)
    if request.ranges and not file.plan.needs_data:
        yield Notice(
            "unused-option", "--ranges has no effect, since this scheme leaves the activations in float"
        )
    if others := ", ".join(inputs.other_models):
        yield Notice("bundle-models-left", f"the bundle's other models were left as they are: {others}")
    yield from file.plan.warnings
    if (target := request.settings.target).is_accelerator:
        from quantizer._pipeline.simulate import fallbacks_of  # Only these targets need the simulator.

        yield from (
            Notice("left-to-cpu", f"left to the CPU: {line}") for line in fallbacks_of(file.model, target)
        )


def missed_goal(goal: Goal | None, settings: Settings) -> list[Notice]:
    if goal is None or goal.is_met:
        return []
    message = f"the goal was not reached, and this is the best model found: {goal}"
    if settings.widest is not DType.FLOAT32:
        message += f"; the fallback allows nothing above {settings.widest}"
    if 8 in (settings.input_type.bits, settings.output_type.bits):
        message += "; 8-bit inputs and outputs add noise of their own (see --io-type)"
    return [Notice("goal-missed", message)]
