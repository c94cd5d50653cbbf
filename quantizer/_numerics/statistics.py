"""What calibration learns about one tensor."""

from dataclasses import dataclass

from quantizer._numerics.qparams import Range


@dataclass(frozen=True)
class Observed:
    chosen: Range  # What the range method wants covered.
    extremes: Range  # Of all ordinary values.
    with_fills: Range  # Counting infinities and "the lowest float" too.
    saw_nan: bool = False

    @classmethod
    def spanning(cls, span: Range) -> "Observed":
        return cls(span, span, span)
