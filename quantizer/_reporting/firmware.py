"""The files of a compiled model, and what they take of a chip."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from quantizer._errors import QuantizerError
from quantizer._files import StrPath, check_destination, write_atomically
from quantizer._text import printable, shorten, table

_SHOWN = 3  # Of the largest layers by each measure.


@dataclass(frozen=True, kw_only=True)
class FirmwareLayer:
    operators: list[str]
    """Several, if they run together on strips of the image."""
    output: str
    ram_bytes: int
    """Of the arena, in use while it runs."""
    constant_bytes: int
    multiply_adds: int


@dataclass(frozen=True, kw_only=True)
class Firmware:
    """What `compile` returns. `files` maps each file's name to its content."""

    name: str
    format: str
    cpu: str | None
    arena_bytes: int
    stack_bytes: int | None
    """None for tflite-micro, whose stack and code depend on how it is built."""
    flash_bytes: int
    """Code and constants, without the self-test. For tflite-micro, the model alone."""
    layers: list[FirmwareLayer]
    files: dict[str, bytes] = field(repr=False)
    _sources: Sequence[Path] = field(repr=False, compare=False)

    @property
    def ram_bytes(self) -> int:
        return self.arena_bytes + (self.stack_bytes or 0)

    def save(self, folder: StrPath) -> None:
        """Writes the files into a folder, which is made if need be. Other files there stay."""
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror or error
            raise QuantizerError(f"cannot write into {folder}: {cause}") from error
        for name in self.files:
            check_destination(Path(folder, name), self._sources)
        for name, content in self.files.items():
            write_atomically(Path(folder, name), content)

    def to_dict(self) -> dict[str, Any]:
        fields = {key: value for key, value in asdict(self).items() if not key.startswith("_")}
        return {"version": 1, **fields, "ram_bytes": self.ram_bytes, "files": list(self.files)}

    def __str__(self) -> str:
        if self.stack_bytes is None:
            rows = [
                ("Tensor arena", f"{self.arena_bytes:,} bytes"),
                ("Flash", f"{self.flash_bytes:,} bytes, and tflite-micro's code"),
            ]
            return "\n".join(table(rows))
        parts = f"{self.arena_bytes:,} of arena and {self.stack_bytes:,} of stack"
        rows = [
            ("CPU", str(self.cpu)),
            ("RAM", f"{self.ram_bytes:,} bytes: {parts}"),
            ("Flash", f"{self.flash_bytes:,} bytes"),
        ]
        return "\n".join([*table(rows), "", *table(self._largest_rows())])

    def _largest_rows(self) -> list[tuple[str, ...]]:
        measures = [(layer.ram_bytes, layer.constant_bytes, layer.multiply_adds) for layer in self.layers]
        largest = {
            at
            for column in zip(*measures, strict=True)
            for at in sorted(range(len(column)), key=lambda at: -column[at])[:_SHOWN]
        }
        rows: list[tuple[str, ...]] = [("Largest layers", "Output", "RAM", "Constants", "Multiply-adds")]
        for at in sorted(largest):
            first, *others = self.layers[at].operators
            operators = f"{first} and {len(others)} more, in strips" if others else first
            output = printable(shorten(self.layers[at].output))
            rows.append((operators, output, *(f"{count:,}" for count in measures[at])))
        return rows
