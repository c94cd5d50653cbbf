"""Operators for which we have no kernel and which we never quantize, but whose traits matter."""

from quantizer._ops.definition import Operator
from quantizer._ops.traits import Trait

_SPECTRAL = ("RFFT2D", "COMPLEX_ABS", "REAL", "IMAG")

OPERATORS = [
    Operator("SIGN", traits=Trait.UNARY),
    *(Operator(name, traits=Trait.KEEPS_LEVEL) for name in ("ADD_N", *_SPECTRAL)),
    *(
        Operator(name, index_output=0)
        for name in ("WHERE", "NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
    ),
]
