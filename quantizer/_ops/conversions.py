"""Operators that change the type of a tensor."""

import numpy as np

from quantizer._graph import Node
from quantizer._numerics import Array, DType
from quantizer._numerics.fixed_point import Multiplier
from quantizer._ops.definition import Compute, Operator, UnsupportedError, Versions, same_shape
from quantizer._ops.floating import quietly
from quantizer._ops.integer import centred, per_tensor_params, to_codes
from quantizer._ops.traits import Trait

CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
CODE_TYPES = (DType.INT8, DType.UINT8, DType.INT16)


def _quantize(node: Node) -> Compute:
    source_type, target_type = node.input(0).dtype, node.output.dtype
    if source_type not in (DType.FLOAT32, *CODE_TYPES) or target_type not in CODE_TYPES:
        raise UnsupportedError(f"no kernel from {source_type} to {target_type}")
    (target,) = per_tensor_params(node.output)
    if source_type is DType.FLOAT32:
        return target.quantize
    (source,) = per_tensor_params(node.input(0))
    multiplier = Multiplier.of(source.scale / target.scale)
    return lambda codes: to_codes(multiplier.apply(centred(codes, source)), target)


def _dequantize(node: Node) -> Compute:
    source = node.input(0)
    if node.output.dtype is DType.FLOAT32:
        if source.dtype is DType.FLOAT16:
            return lambda values: values.astype(np.float32)
        if source.dtype.is_integer and source.qparams:
            return source.qparams.dequantize
    raise UnsupportedError(f"no kernel from {source.dtype} to {node.output.dtype}")


def _cast(node: Node) -> Compute:
    source, target = node.input(0).dtype, node.output.dtype
    if source.numpy.kind not in "biuf" or target.numpy.kind not in "biuf" or target.bits < 8:
        raise UnsupportedError(f"no kernel from {source} to {target}")

    def saturate(values: Array) -> Array:
        """What a float outside the type's range becomes would otherwise depend on the CPU."""
        (lowest, highest), wide = target.limits, np.nan_to_num(values.astype(np.float64))
        inside = np.maximum(wide, lowest).astype(target.numpy)
        return np.where(wide >= highest, target.numpy.type(highest), inside)

    if source.numpy.kind == "f" and target.is_integer:
        return quietly(saturate)
    return quietly(lambda values: values.astype(target.numpy))


def _cast_version(node: Node) -> int | None:
    return 3 if DType.INT8 in (node.input(0).dtype, node.output.dtype) else None


def _quantize_version(node: Node) -> int | None:
    return 2 if node.output.dtype is DType.INT16 else None


def _dequantize_version(node: Node) -> int | None:
    source = node.input(0)
    if source.dtype is DType.INT8:
        return 5 if source.qparams and source.qparams.is_per_axis else 2
    return {DType.INT16: 3, DType.FLOAT16: 3, DType.INT4: 6, DType.INT2: 7, DType.UINT4: 8}.get(source.dtype)


OPERATORS = [
    Operator(
        "QUANTIZE",
        versions=Versions(by_feature=_quantize_version, runtimes={2: "1.15.0"}),
        kernel=_quantize,
        shape=same_shape,
    ),
    Operator(
        "DEQUANTIZE",
        versions=Versions(
            by_feature=_dequantize_version,
            runtimes={3: "1.15.0", 5: "2.7.0", 6: "2.18.0", 7: "2.21.0", 8: "2.22.0"},
        ),
        kernel=_dequantize,
        shape=same_shape,
    ),
    Operator(
        "CAST",
        versions=Versions(by_feature=_cast_version, runtimes={3: "2.8.0"}),
        kernel=_cast,
        shape=same_shape,
        stays_float="it converts real values, and ignores scales",
        traits=Trait.KEEPS_LEVEL,
    ),
]
