"""Steps that the float kernels share."""

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType
from quantizer._ops.definition import Compute, Kernel, UnsupportedError
from quantizer._ops.integer import Activation, fused_activation


def quietly(compute: Compute) -> Compute:
    """Infinities and NaN are results like any other, so NumPy is not to warn of them."""

    def quiet(*operands: Array | None) -> Array | list[Array]:
        with np.errstate(all="ignore"):
            return compute(*operands)

    return quiet


def activated(node: Node, compute: Compute) -> Compute:
    """Follow a computation on float32 or plain integers with the node's fused activation."""
    activation = fused_activation(node)
    if activation is None:
        raise UnsupportedError("its fused activation is not a clamp")
    if activation is Activation.NONE:
        return quietly(compute)
    low, high = activation.bounds
    return quietly(lambda *operands: np.clip(compute(*operands), low, None if high == np.inf else high))


def by_type(on_floats: Kernel, on_codes: Kernel | None = None, data: tuple[int, ...] = (0,)) -> Kernel:
    """One kernel for an operator, from those for float32 and for codes. `data` lists its real inputs."""

    def kernel(node: Node) -> Compute:
        types = {tensor.dtype for tensor in (node.output, *map(node.optional_input, data)) if tensor}
        if types == {DType.FLOAT32}:
            return activated(node, on_floats(node))
        if on_codes is None or DType.FLOAT32 in types:
            raise UnsupportedError(f"no kernel for {' with '.join(sorted(map(str, types)))}")
        return on_codes(node)

    return kernel
