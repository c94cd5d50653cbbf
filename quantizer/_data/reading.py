"""The content of a record, read for the inputs of one entry point."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from quantizer._data import hdf5
from quantizer._data.audio import as_windows, check_unstated_rate, load_recording
from quantizer._data.files import Kind, kind_of
from quantizer._data.fitting import bind
from quantizer._data.images import Layout, decode_image, resize_pixels
from quantizer._data.labels import column_labels
from quantizer._data.options import DataOptions
from quantizer._data.photos import Photo, Placement
from quantizer._data.raw import from_bytes, load_raw
from quantizer._data.sources import File, Parts, naming
from quantizer._data.stored import load_numpy
from quantizer._data.tables import fit_table, load_table
from quantizer._data.white_level import WhiteLevels, as_8_bits
from quantizer._errors import DataError
from quantizer._graph import Port
from quantizer._notices import Notice
from quantizer._numerics import Array
from quantizer._text import counted

_TOPICS = ("columns: ", "recordings: ", "images: ", "state: ", "text: ")


def is_remark(line: str) -> bool:
    """Whether a line of a report's `normalization` only tells how some files were read."""
    return line.startswith(_TOPICS)


@dataclass(frozen=True)
class Content:
    item: Any  # In any form that an item of an iterable can have.
    is_stack: bool | None = None  # Whether axis 0 is the sample, if the format says so.


@dataclass
class Reader:
    """Reads the files of one source alike, and keeps what the user should be told."""

    options: DataOptions
    class_names: Sequence[str] | None  # None if labels are not wanted.
    _notes: dict[str, str] = field(default_factory=dict)  # Each with the first file that it applies to.
    _remarks: dict[str, None] = field(default_factory=dict)  # Each starts with one of _TOPICS.
    _first_rate: tuple[int, Path] | None = None
    _first_table: tuple[list[str | None], Path] | None = None
    _sibling_labels: list[str] | None = None

    def __post_init__(self) -> None:
        self._white_levels = WhiteLevels(self.options.white_level)

    @property
    def has_preprocess(self) -> bool:
        """If so, a file need not fit the model."""
        return self.options.preprocess is not None

    @property
    def remarks(self) -> list[str]:
        """For the summary."""
        return sorted(self._remarks)

    def warnings(self) -> list[Notice]:
        return [
            Notice("file-read-loosely", f"{note} (the first is {path})") for note, path in self._notes.items()
        ]

    def image(self, file: File, layout: Layout) -> tuple[Array, Photo]:
        """Upright pixels from 0 to 255, with the channels last."""
        image = decode_image(file.path, layout.channels)
        pixels = image.pixels
        if pixels.dtype != np.uint8:
            white = self._white_levels.of(image, file.siblings)
            self._remarks[f"images: 0..{white:g} brought to 0..255 before normalization"] = None
            pixels = as_8_bits(image, white, layout.channels)
        method = self.options.resize or "stretch"
        resized = resize_pixels(pixels, layout, method)
        before, after = ((each.shape[1], each.shape[0]) for each in (pixels, resized))
        is_placed = method != "none" or (layout.width in (-1, after[0]) and layout.height in (-1, after[1]))
        placement = Placement.of(before, after, method) if is_placed else None
        return resized, Photo(file.path, before, method, placement)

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
            case Kind.AUDIO:
                return self._recording(content, ports)
            case Kind.TABLE:
                return self._table(content, ports)
        return self._raw(content, ports)

    def _note(self, note: str | None, file: File) -> None:
        if note:
            self._notes.setdefault(note, str(file.path))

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

    def _recording(self, file: File, ports: Sequence[Port]) -> Content:
        wanted = self.options.sample_rate
        frames, rate = load_recording(file.path, wanted)
        if self.has_preprocess:
            content = Content(frames[:, 0] if frames.shape[1] == 1 else frames, is_stack=False)
        else:
            content = Content(as_windows(frames, ports), is_stack=True)
        if wanted is None:
            first_rate, first = self._first_rate = self._first_rate or (rate, file.path)
            if rate != first_rate:
                raise DataError(
                    f"{file.path} was recorded at {rate} Hz and {first} at {first_rate} Hz: "
                    "give the model's rate with --sample-rate, and they are resampled"
                )
            check_unstated_rate(rate, len(frames), ports)
        fate = "taken to be the model's rate" if wanted is None else "the model's rate"
        fate = fate if wanted in (None, rate) else f"resampled to {wanted} Hz"
        self._remarks[f"recordings: {rate} Hz, {fate}"] = None
        return content

    def _table(self, file: File, ports: Sequence[Port]) -> Content:
        table = load_table(file.path, ports, self.options)
        self._note(table.warning, file)
        try:
            stacks = fit_table(table, ports)
        except DataError:
            if not self.has_preprocess:
                raise
            stacks = {"x": table.values}
        names, first = self._first_table = self._first_table or (table.names, file.path)
        if table.names != names and set(table.names) == set(names) != {None}:
            raise DataError(
                f"{file.path} has its columns in another order than {first}: "
                "name them in the model's order with --columns"
            )
        self._remarks[f"columns: {table.description}"] = None
        rows = len(next(iter(stacks.values())))
        if self.class_names is None or table.labels is None or len(table.labels) != rows:
            return Content(stacks, is_stack=True)
        every = partial(self._labels_beside, file, ports)
        return Content((stacks, column_labels(table.labels, every, self.class_names)), is_stack=True)

    def _labels_beside(self, file: File, ports: Sequence[Port]) -> list[str]:
        """Those of every table of the source, since each may hold only some of the classes."""
        if self._sibling_labels is None:
            self._sibling_labels = []
            for path in file.siblings if len(file.siblings) > 1 else ():
                with naming(str(path)):
                    if kind_of(path) is Kind.TABLE:
                        self._sibling_labels += set(load_table(path, ports, self.options).labels or ())
        return self._sibling_labels

    def _raw(self, file: File, ports: Sequence[Port]) -> Content:
        try:
            stacks, warning = load_raw(file.path, ports)
        except DataError:
            if not self.has_preprocess:
                raise
            return Content(np.fromfile(file.path, np.uint8), is_stack=False)
        self._note(warning, file)
        return Content({port.name: stack for port, stack in zip(ports, stacks, strict=True)}, is_stack=True)
