"""Model files in and out."""

from quantizer._formats.content import Content
from quantizer._formats.conversion import conversion_warnings, convert_model
from quantizer._formats.files import for_litert, in_format, write_model
from quantizer._formats.flatbuffer.reader import format_of, read_model
from quantizer._formats.metadata import Normalization, input_normalizations, input_sample_rate

__all__ = [
    "Content",
    "Normalization",
    "conversion_warnings",
    "convert_model",
    "for_litert",
    "format_of",
    "in_format",
    "input_normalizations",
    "input_sample_rate",
    "read_model",
    "write_model",
]
