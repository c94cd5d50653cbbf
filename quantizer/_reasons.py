"""Why an operator does not have the scheme's type. Code tests the cause, and people read the text."""

from collections import defaultdict
from dataclasses import dataclass
from enum import Enum


class Cause(Enum):
    """Each value is the wording, in which the braces stand for a reason's detail."""

    UNSUPPORTED = "{objection}"  # What the operator's definition or the target's profile objects to.
    REQUESTED = "{request}"  # What an algorithm or the search for a goal says.
    RECIPE = "the recipe says so"
    UNREACHED = "calibration never saw it run"
    UNREACHED_PATH = "calibration never saw one of its paths run"
    READS_SHAPE = "it only reads the shape of a float tensor"
    FASTER_IN_FLOAT = "XNNPACK runs it faster in float"

    # The regions that 8 bits would break.
    SHAPE_ARITHMETIC = "it does arithmetic on shapes"
    INDEX_ARITHMETIC = "it does arithmetic on indices"
    BECOMES_INDEX = "its result becomes an index or a size"
    FRONT_END = "it is part of a spectral front end, whose weak bands would round to zero"
    EXPONENTIALS = "it is part of a sum of exponentials"
    NORMALIZATION = "it is part of a normalization"
    NEAR_POLE = "in int8, the smallest inputs of {operator} could round to zero"
    WIDE_ANGLES = "it computes angles of many turns"
    LOOP_CONTROL = "it decides when a loop ends"
    LOOP_VALUE = "it carries a value that decides when the loop ends"
    SIZE_DECODING = "it decodes sizes, of which the small ones would be lost beside the large"
    LOW_LOG_PROBABILITIES = "its results go below -16, where those of its 8-bit kernel end"
    SMALL_PROBABILITIES = "its probabilities are too small for the 8-bit kernel's steps of 1/256"
    UNEVEN_PARTS = "it holds parts of very different ranges"
    RAW_UNITS = "it scales raw inputs, which one integer scale cannot hold"


@dataclass(frozen=True)
class Reason:
    cause: Cause
    detail: str = ""

    def __str__(self) -> str:
        return self.cause.value.format_map(defaultdict(lambda: self.detail))
