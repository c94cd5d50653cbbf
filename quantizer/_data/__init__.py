"""From files, arrays and iterables to samples that fit a model's inputs."""

from quantizer._data.normalization import Normalizer
from quantizer._data.options import (
    Column,
    Columns,
    DataOptions,
    Preprocess,
    State,
    TokenizerSource,
    script_files,
    tokenizer_files,
)
from quantizer._data.reading import is_remark
from quantizer._data.samples import Sample, SampleStream

__all__ = [
    "Column",
    "Columns",
    "DataOptions",
    "Normalizer",
    "Preprocess",
    "Sample",
    "SampleStream",
    "State",
    "TokenizerSource",
    "is_remark",
    "script_files",
    "tokenizer_files",
]
