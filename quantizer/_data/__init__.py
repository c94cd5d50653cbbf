"""From files, arrays and iterables to samples that fit a model's inputs."""

from quantizer._data.normalization import Normalizer
from quantizer._data.samples import Sample, SampleStream

__all__ = ["Normalizer", "Sample", "SampleStream"]
