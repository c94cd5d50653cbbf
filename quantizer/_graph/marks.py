"""What an analysis found out about a node or a tensor. Clones never inherit marks: analyses are rerun."""

from enum import Enum


class Mark(Enum):
    NO_FOLD = "no-fold"  # A conversion that would blow a compressed constant up to float.
    DEQUANTIZATION = "dequantization"  # A step from stored codes to real values.
    KEEP_PRECISION = "keep-precision"  # A constant that stays in its compressed type.
    OTHER_KERNEL = "other-kernel"  # A reference kernel gets it wrong, but the target will not run it there.
