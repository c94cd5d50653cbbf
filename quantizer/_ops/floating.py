"""Steps that the float kernels share."""

from collections.abc import Callable

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType
from quantizer._ops.definition import Compute, Kernel, UnsupportedError
from quantizer._ops.integer import fused_activation

LARGEST_FLOAT = float(np.finfo(np.float32).max)


def quietly(compute: Compute) -> Compute:
    """Infinities and NaN are results like any other, so NumPy is not to warn of them."""

    def quiet(*operands: Array | None) -> Array | list[Array]:
        with np.errstate(all="ignore"):
            return compute(*operands)

    return quiet


def activated(node: Node, compute: Compute, *, fuses: bool = True) -> Compute:
    """Follow a computation on float32 or plain integers with the node's fused activation."""
    activation = fused_activation(node)
    if activation is None or (activation and not fuses):
        raise UnsupportedError("no kernel for its fused activation")
    if not fuses:
        return quietly(compute)
    dtype = node.output.dtype
    lowest, highest = dtype.limits if dtype.is_integer else (-LARGEST_FLOAT, LARGEST_FLOAT)
    low, high = max(activation.bounds.low, lowest), min(activation.bounds.high, highest)
    return quietly(lambda *operands: np.clip(compute(*operands), low, high))


def by_type(
    on_floats: Kernel,
    on_codes: Kernel | None = None,
    data: tuple[int, ...] = (0,),
    counts: bool = False,
    fuses: bool = False,
) -> Kernel:
    """One kernel for an operator, from those for float32 and for codes.

    `data` lists the inputs that carry real values. With `counts`, `on_floats` also takes int32 and int64.
    With `fuses`, the operator can have a fused activation, and clamps an infinity even without one.
    """

    def kernel(node: Node) -> Compute:
        types = {tensor.dtype for tensor in (node.output, *map(node.optional_input, data)) if tensor}
        if types == {DType.FLOAT32} or (counts and types in ({DType.INT32}, {DType.INT64})):
            return activated(node, on_floats(node), fuses=fuses)
        if on_codes is None or DType.FLOAT32 in types:
            raise UnsupportedError(f"no kernel for {' with '.join(sorted(map(str, types)))}")
        return on_codes(node)

    return kernel


def rounded_once(function: Callable[[float], float], values: Array) -> Array:
    """NumPy's float32 functions vary with the CPU in their last bit. This does not."""
    results = np.fromiter(map(function, values.reshape(-1).tolist()), np.float64, values.size)
    return results.astype(values.dtype).reshape(values.shape)
