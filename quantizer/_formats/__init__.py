"""Model files in and out."""

from quantizer._formats.metadata import Normalization, input_normalizations
from quantizer._formats.tflite.reader import read_model
from quantizer._formats.tflite.writer import write_model

__all__ = ["Normalization", "input_normalizations", "read_model", "write_model"]
