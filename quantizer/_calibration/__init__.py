"""One streaming pass over the samples, which finds the range of every float tensor."""

from quantizer._calibration.calibrate import calibrate
from quantizer._calibration.observers import RANGE_METHODS

__all__ = ["RANGE_METHODS", "calibrate"]
