"""The errors that users see. Each message names its cause and can be shown as it is."""

from importlib import import_module
from typing import Any


class QuantizerError(Exception):
    """The base of every error that this package raises on purpose."""


class ModelError(QuantizerError):
    """A model cannot be read, run or quantized."""


class DataError(QuantizerError):
    """Samples cannot be read, or do not fit the model."""


class OptionError(QuantizerError, ValueError):
    """An option has a value that is not offered."""


class AccuracyError(QuantizerError):
    """The quantized model does not do its job, or nothing shows that it does. `result` is the best found."""

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


def import_extra(module: str, extra: str, purpose: str) -> Any:
    """A library that only one of the package's extras installs."""
    try:
        return import_module(module)
    except ImportError as error:
        package = module.partition(".")[0].replace("_", "-")
        raise QuantizerError(
            f"{purpose} needs the library {package}: pip install 'tflite-quantizer[{extra}]'"
        ) from error


def check_choice(option: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise OptionError(f"{option} must be one of {', '.join(choices)}, not {value!r}")
