"""Our kernels for the fused recurrent operators, as a backend that stands in front of LiteRT's."""

from collections.abc import Callable, Mapping
from functools import partial

from quantizer._graph import Node, Tensor
from quantizer._numerics import Array, DType
from quantizer._ops import Trait, has_trait
from quantizer._ops.definition import Compute
from quantizer._ops.integer import Activation, fused_activation
from quantizer._runtime.reference import ReferenceBackend


def is_beyond_litert(node: Node) -> bool:
    """A form that tflite-micro has and LiteRT lacks."""
    if not (has_trait(node, Trait.RECURRENT) and node.outputs and node.output.is_quantized):
        return False
    if node.op == "SVDF":
        holds_bytes = any(t.is_variable and t.dtype is DType.INT8 for t in node.present_inputs)
        return holds_bytes or fused_activation(node) is not Activation.RELU
    return node.output.dtype is DType.INT16


class MicroOnlyBackend(ReferenceBackend):
    """With it, a file for tflite-micro can be judged in LiteRT."""

    def refusal(self, node: Node) -> str | None:
        return super().refusal(node) if is_beyond_litert(node) else ""


class ShowingBackend(ReferenceBackend):
    """For calibration. LiteRT shows neither a state between two steps nor an intermediate."""

    def __init__(self, observers: Mapping[Tensor, Callable[[Array], None]]) -> None:
        super().__init__(forgetful=True)
        self._observers = observers

    def refusal(self, node: Node) -> str | None:
        is_float = has_trait(node, Trait.RECURRENT) and node.outputs and node.output.dtype is DType.FLOAT32
        return super().refusal(node) if is_float else ""

    def kernel_of(self, node: Node) -> Compute:
        return partial(super().kernel_of(node), show=lambda tensor, values: self._observers[tensor](values))
