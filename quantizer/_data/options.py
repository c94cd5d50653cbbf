"""How the user wants data to be read. Every function that reads data takes these as keywords."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from quantizer._errors import OptionError, check_choice

Preprocess = Callable[[Any], Any] | str  # A function, or "file.py:function".
Column = str | int  # A name in the header, or a number counted from 1.
Columns = Sequence[Column] | str  # A string holds them with commas between.
State = Mapping[str, str] | Sequence[str] | str  # From outputs to inputs, "OUTPUT=INPUT", or "none".
TokenizerSource = str | os.PathLike[str] | Any  # Or an object of the library tokenizers or transformers.

_SAMPLE_RATES = range(100, 1_000_001)
RESIZE_METHODS = ("stretch", "crop", "letterbox", "none")


@dataclass(frozen=True)
class DataOptions:
    mean: ArrayLike | None = None
    std: ArrayLike | None = None
    samples: int | None = None
    resize: str | None = None  # None stretches image files, and leaves arrays alone.
    bgr: bool = False
    preprocess: Preprocess | None = None
    sample_rate: int | None = None  # The model's, in Hz.
    columns: Columns | None = None
    label_column: Column | None = None
    white_level: float | None = None  # Of images with more than 8 bits.
    state: State | None = None
    tokenizer: TokenizerSource | None = None

    @property
    def state_names(self) -> list[tuple[str, str]] | None:
        """Each output with the input that it feeds. None leaves the pairs to be worked out."""
        if self.state is None or isinstance(self.state, Mapping):
            return None if self.state is None else list(self.state.items())
        texts = list(self.state) if isinstance(self.state, list | tuple) else [self.state]
        if texts == ["none"]:
            return []
        if odd := [text for text in texts if not isinstance(text, str) or "=" not in text.strip("=")]:
            raise OptionError(
                f"--state takes OUTPUT=INPUT or none (or a dictionary in Python), not {odd[0]!r}"
            )
        return [
            (output.strip(), input.strip()) for output, _, input in (str(t).partition("=") for t in texts)
        ]

    def __post_init__(self) -> None:
        if self.samples is not None and (not isinstance(self.samples, int | np.integer) or self.samples < 1):
            raise OptionError(f"samples must be a whole number of at least 1, not {self.samples!r}")
        if self.resize is not None:
            check_choice("resize", self.resize, RESIZE_METHODS)
        if self.sample_rate is not None and self.sample_rate not in _SAMPLE_RATES:
            raise OptionError(
                f"the sample rate must be a whole number of Hz, such as 16000, not {self.sample_rate!r}"
            )
        white = self.white_level
        if white is not None and not (isinstance(white, Real) and 0 < float(white) < np.inf):
            raise OptionError(f"the white level must be a number above 0, such as 4095, not {white!r}")

    def with_stated_rate(self, rate: int | None) -> "DataOptions":
        """With the sample rate of the model's metadata. Only a preprocess function may want another."""
        if rate is None or rate not in _SAMPLE_RATES:
            return self
        if self.sample_rate not in (None, rate) and self.preprocess is None:
            raise OptionError(
                f"the model's metadata says that it takes {rate} Hz, not {self.sample_rate}: "
                "leave out --sample-rate, and recordings at any rate are resampled"
            )
        return replace(self, sample_rate=self.sample_rate or rate)


def tokenizer_files(tokenizer: TokenizerSource | None) -> list[Path]:
    """The one that it is read from, if it names a file or a folder."""
    if not isinstance(tokenizer, str | os.PathLike):
        return []
    paths = (Path(tokenizer, name) for name in ("", "tokenizer.json", "tokenizer.model"))
    return list(filter(os.path.isfile, paths))[:1]


def script_files(preprocess: Preprocess | None) -> list[Path]:
    """The file of a preprocess function that is given by name, which no output may replace."""
    return [Path(preprocess.rpartition(":")[0])] if isinstance(preprocess, str) else []
