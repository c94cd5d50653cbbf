"""What calibration learns about one tensor."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

from quantizer._numerics.qparams import Range

RangeMethod = Literal["minmax", "percentile", "sample-percentile", "moving-average"]
RANGE_METHODS: tuple[str, ...] = get_args(RangeMethod)

# From this magnitude on, a value that feeds a softmax or a maximum may be a mask.
MASK_MAGNITUDE = 500.0
_MASK_GAP = 4


@dataclass(frozen=True)
class Observed:
    chosen: Range  # What the range method wants covered.
    extremes: Range  # Of all values but fills.
    with_fills: Range  # Counting infinities and "the lowest float" too.
    saw_nan: bool = False
    ordinary: Range | None = None  # Of the values below MASK_MAGNITUDE.
    least_huge: float = math.inf  # The smallest magnitude among the rest.
    # The extremes of the few samples that went furthest, from the outside in.
    lowest: tuple[float, ...] = ()
    highest: tuple[float, ...] = ()

    @property
    def mask_sign(self) -> int:
        """The sign of the huge values, if they all have one and lie far apart from the others. Else 0."""
        low, high = self.with_fills
        stands_apart = self.ordinary is None or self.least_huge > _MASK_GAP * self.ordinary.magnitude
        return stands_apart * ((high >= MASK_MAGNITUDE) - (low <= -MASK_MAGNITUDE))

    @classmethod
    def spanning(cls, span: Range) -> "Observed":
        return cls(span, span, span)
