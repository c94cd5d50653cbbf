"""The content of a record, read for the inputs of one entry point."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from quantizer._data import hdf5
from quantizer._data.audio import as_windows, load_wav
from quantizer._data.files import Kind
from quantizer._data.fitting import bind
from quantizer._data.labels import class_numbers, one_spelling
from quantizer._data.options import DataOptions
from quantizer._data.raw import from_bytes, load_raw
from quantizer._data.sources import File, Parts
from quantizer._data.stored import load_numpy
from quantizer._data.tables import fit_table, load_table
from quantizer._errors import DataError
from quantizer._graph import Port
from quantizer._text import counted

_TOPICS = ("columns: ", "recordings: ", "images: ")


def is_remark(line: str) -> bool:
    """Whether a line of a report's `normalization` only tells how some files were read."""
    return line.startswith(_TOPICS)


@dataclass(frozen=True)
class Content:
    item: Any  # In any form that an item of an iterable can have.
    is_stack: bool | None = None  # Whether axis 0 is the sample, if the format says so.


@dataclass
class Reader:
    """Everything but images. It keeps what the user should be told."""

    options: DataOptions
    class_names: Sequence[str]
    remarks: list[str] = field(default_factory=list)  # For the summary. Each starts with one of _TOPICS.
    notes: dict[str, str] = field(default_factory=dict)  # Each with the first file that it applies to.
    _rates: dict[int, str] = field(default_factory=dict)

    @property
    def has_preprocess(self) -> bool:
        """If so, a file need not fit the model."""
        return self.options.preprocess is not None

    def warnings(self) -> list[str]:
        found = [f"{note} (the first is {path})" for note, path in self.notes.items()]
        if len(self._rates) > 1:
            listed = ", ".join(f"{rate} Hz in {path}" for rate, path in list(self._rates.items())[:3])
            found.append(f"the recordings differ in their sample rate, and are not resampled: {listed}")
        return found

    def read(self, content: Any, ports: Sequence[Port]) -> Content:
        if isinstance(content, Parts):
            if len(content.parts) != len(ports):
                given = counted(len(content.parts), "part")
                raise DataError(f"it has {given}, and the model has {counted(len(ports), 'input')}")
            pairs = zip(content.parts, ports, strict=True)
            return Content({port.name: self._part(part, port) for part, port in pairs})
        if not isinstance(content, File):
            return Content(content)
        match content.kind:
            case Kind.NUMPY:
                return Content(load_numpy(content.path))
            case Kind.HDF5:
                return Content(hdf5.load_datasets(content.path))
            case Kind.WAV:
                return self._wav(content, ports)
            case Kind.TABLE:
                return self._table(content, ports)
        return self._raw(content, ports)

    def _note(self, note: str | None, file: File) -> None:
        if note:
            self.notes.setdefault(note, str(file.path))

    def _part(self, part: Any, port: Port) -> Any:
        if isinstance(part, File) and part.kind is Kind.RAW:
            return from_bytes(part.path.read_bytes(), port)
        if isinstance(part, File) and part.kind is Kind.IMAGE:
            raise DataError("an image cannot feed a model with several inputs: use an .npz file")
        return (
            from_bytes(part, port)
            if isinstance(part, bytes)
            else bind(self.read(part, [port]).item, [port])[0]
        )

    def _wav(self, file: File, ports: Sequence[Port]) -> Content:
        frames, rate = load_wav(file.path)
        self._rates.setdefault(rate, str(file.path))
        if self.has_preprocess:
            return Content(frames[:, 0] if frames.shape[1] == 1 else frames, is_stack=False)
        return Content(as_windows(frames, ports), is_stack=True)

    def _table(self, file: File, ports: Sequence[Port]) -> Content:
        table = load_table(file.path, ports)
        self._note(table.warning, file)
        try:
            stacks = fit_table(table, ports)
        except DataError:
            if not self.has_preprocess:
                raise
            stacks = {"x": table.values}
        if table.labels is None or len(table.labels) != len(next(iter(stacks.values()))):
            return Content(stacks, is_stack=True)
        labels = one_spelling(table.labels)
        numbers = class_numbers(labels, self.class_names)
        return Content((stacks, [numbers[label] for label in labels]), is_stack=True)

    def _raw(self, file: File, ports: Sequence[Port]) -> Content:
        try:
            stacks, warning = load_raw(file.path, ports)
        except DataError:
            if not self.has_preprocess:
                raise
            return Content(np.fromfile(file.path, np.uint8), is_stack=False)
        self._note(warning, file)
        return Content({port.name: stack for port, stack in zip(ports, stacks, strict=True)}, is_stack=True)
