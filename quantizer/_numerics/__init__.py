"""Types, quantization parameters and integer arithmetic. Nothing here knows about graphs."""

from quantizer._numerics.dtypes import Array, DType, Shape
from quantizer._numerics.qparams import QParams, Range, round_half_away

__all__ = ["Array", "DType", "QParams", "Range", "Shape", "round_half_away"]
