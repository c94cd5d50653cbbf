"""The backend that runs each operator's NumPy kernel."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from quantizer._errors import ModelError
from quantizer._graph import Node
from quantizer._numerics import Array
from quantizer._ops import Trait, UnsupportedError, definition_of, has_trait
from quantizer._ops.definition import Compute
from quantizer._ops.recurrent.operands import zero_state
from quantizer._runtime.constants import is_static, static_value
from quantizer._runtime.partition import Region, Step


class ReferenceBackend:
    """With `forgetful`, fused recurrent operators start each run from zero, unless their model streams."""

    name = "numpy"
    returns_copies = False

    def __init__(self, *, forgetful: bool = False) -> None:
        self._forgetful = forgetful
        self._kernels: dict[Node, Compute] = {}

    def refusal(self, node: Node) -> str | None:
        try:
            self._kernels[node] = numpy_kernel(node)
        except UnsupportedError as error:
            return str(error)
        return None

    def compile(self, region: Region) -> Step:
        return run_in_turn(region, self.kernel_of, resets=self._forgetful and not region.is_streaming)

    def kernel_of(self, node: Node) -> Compute:
        return self._kernels[node]


def numpy_kernel(node: Node) -> Compute:
    build = definition_of(node).kernel
    if build is None:
        raise UnsupportedError("no kernel for this operator")
    keeps_state = has_trait(node, Trait.RECURRENT)
    if any((t.is_variable and not keeps_state) or not t.dtype.has_numpy for t in node.present_inputs):
        raise UnsupportedError("it reads a variable tensor or a type that NumPy lacks")
    with blamed_on(node):
        return build(node)


def run_in_turn(region: Region, kernel_of: Callable[[Node], Compute], *, resets: bool = False) -> Step:
    kernels = [(node, kernel_of(node)) for node in region.nodes]
    constants = {t: static_value(t) for node in region.nodes for t in node.present_inputs if is_static(t)}
    # Kernels update these in place.
    states = {t: zero_state(t) for node in region.nodes for t in node.present_inputs if t.is_variable}

    def step(inputs: Sequence[Array]) -> list[Array]:
        if resets:
            states.update({tensor: zero_state(tensor) for tensor in states})
        values = constants | states | dict(zip(region.inputs, inputs, strict=True))
        for node, kernel in kernels:
            with blamed_on(node):
                result = kernel(*(tensor and values[tensor] for tensor in node.inputs))
                results = result if isinstance(result, list) else [result]
                values.update(zip(node.outputs, map(np.asarray, results), strict=True))
        return [values[tensor] for tensor in region.outputs]

    return step


@contextmanager
def blamed_on(node: Node) -> Iterator[None]:
    """Operands that do not fit an operator surface as NumPy's own errors. Name the operator."""
    try:
        yield
    except (ValueError, IndexError, TypeError, ZeroDivisionError) as error:
        raise ModelError(f"{node} cannot run: {error}") from error
