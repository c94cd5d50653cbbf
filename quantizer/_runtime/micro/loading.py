"""The files that tflite-micro does not load, or loads and gets wrong. The simulated device refuses both."""

from quantizer._errors import ModelError
from quantizer._graph import Model
from quantizer._passes.targeting import misshapen
from quantizer._runtime.shapes import observe_shapes
from quantizer._targets import Target, violation_of

# The other rules guard against faults of the optimized kernels. The device has the reference ones.
_NO_KERNEL = ("operators", "types", "output_types", "weight_types", "index_types", "hybrid")


def check_loadable(model: Model, target: Target) -> None:
    for node in model.nodes():
        violation = violation_of(target, node)
        if violation and violation.rule in _NO_KERNEL and not node.op.startswith("CUSTOM"):
            raise ModelError(f"{target.name} cannot run {node}: {violation}; {violation.remedy}")
    for node, violation in misshapen(model.copy(), observe_shapes).items():
        raise ModelError(
            f"{target.name} gives wrong results from {node} on, since {violation}; {violation.remedy}"
        )
