"""Post-training quantization for TFLite models, and a runtime for the result.

The names in `__all__` are the whole public interface. Modules that start with an underscore are private.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from quantizer._errors import AccuracyError, DataError, ModelError, OptionError, QuantizerError

if _TYPE_CHECKING:
    from quantizer._api.comparison import compare
    from quantizer._api.firmware import compile
    from quantizer._api.model import Model, load
    from quantizer._api.quantization import quantize
    from quantizer._api.result import Result
    from quantizer._api.runtime import Runtime
    from quantizer._api.statistics import Statistics, calibrate
    from quantizer._reporting.comparison import Comparison
    from quantizer._reporting.firmware import Firmware
    from quantizer._reporting.report import Report

__all__ = [
    "AccuracyError",
    "Comparison",
    "DataError",
    "Firmware",
    "Model",
    "ModelError",
    "OptionError",
    "QuantizerError",
    "Report",
    "Result",
    "Runtime",
    "Statistics",
    "calibrate",
    "compare",
    "compile",
    "load",
    "quantize",
]

# Loaded on first use, so that `quantize --help` does not wait for NumPy and LiteRT.
_HOMES = {
    "Comparison": "_reporting.comparison",
    "compare": "_api.comparison",
    "Firmware": "_reporting.firmware",
    "compile": "_api.firmware",
    "Model": "_api.model",
    "load": "_api.model",
    "Result": "_api.result",
    "quantize": "_api.quantization",
    "Runtime": "_api.runtime",
    "Statistics": "_api.statistics",
    "calibrate": "_api.statistics",
    "Report": "_reporting.report",
}

if not _TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'quantizer' has no attribute {name!r}")
        return getattr(_import_module(f"quantizer.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
