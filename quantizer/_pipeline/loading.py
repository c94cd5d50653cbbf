"""A model as it was read."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from quantizer._errors import ModelError
from quantizer._formats import Content, format_of, read_model, write_model
from quantizer._formats.bundles import is_bundle, open_bundle
from quantizer._formats.content import read_content
from quantizer._passes import mark_dequantization, prepare_as_reference

if TYPE_CHECKING:
    from quantizer._data import DataOptions
    from quantizer._evaluation import Runner
    from quantizer._evaluation.detection.naming import TaskChoice


class ModelFile:
    """Nothing edits `module`. Each action works on a copy."""

    def __init__(self, content: Content, path: Path | None = None) -> None:
        self.name = path.name if path else None
        self.sources = [path.absolute()] if path else []  # No output may replace them.
        try:
            self.bundle = open_bundle(content) if is_bundle(content[:8]) else None
            self.content = self.bundle.model() if self.bundle else content
            self.module = read_model(self.content)
        except ModelError as error:
            raise ModelError(f"cannot load {path or 'the model'}: {error}") from error

    @classmethod
    def read(cls, path: Path) -> ModelFile:
        try:
            content = read_content(path, lambda start: is_bundle(start) or format_of(start))
        except ModelError as error:
            raise ModelError(f"cannot load {path}: {error}") from error
        except OSError as error:
            raise ModelError(f"cannot load {path}: {error.strerror or error}") from error
        return cls(content, path)

    def reading(self, options: DataOptions) -> DataOptions:
        """With the bundle's tokenizer, unless the user names another."""
        if self.bundle and options.tokenizer is None:
            return replace(options, tokenizer=self.bundle.tokenizer())
        return options


def reference_runner(model: ModelFile, device: str = "litert", task: TaskChoice | None = None) -> Runner:
    """The float model as the yardstick for quantized ones."""
    from quantizer._evaluation import Runner  # Only running a model does not need it, and starts sooner.

    module = model.module.copy()
    content = write_model(module) if prepare_as_reference(module) else model.content
    mark_dequantization(module)
    return Runner(module, content, device, task)
