"""Loading and saving."""

import os
from pathlib import Path

from quantizer import _graph
from quantizer._errors import ModelError
from quantizer._files import StrPath, write_atomically
from quantizer._formats import read_model, write_model


class Model:
    """A TFLite model in memory. Get one from `load`."""

    def __init__(self, content: bytes, path: Path | None = None) -> None:
        self._content = content
        self._name = path.name if path else None
        self._sources = [path.absolute()] if path else []
        try:
            self._graphs = read_model(content)
        except ModelError as error:
            raise ModelError(f"cannot load {path or 'the model'}: {error}") from error

    def to_bytes(self) -> bytes:
        return write_model(self._graphs)

    def save(self, path: StrPath) -> None:
        """Write atomically. Refuses to replace the file that the model was loaded from."""
        write_atomically(path, self.to_bytes(), self._sources)

    def _editable(self) -> _graph.Model:
        return self._graphs.copy()


ModelSource = StrPath | bytes | bytearray | memoryview | Model


def load(model: ModelSource) -> Model:
    """Read a model from a path or from the bytes of a .tflite file."""
    if isinstance(model, Model):
        return model
    if isinstance(model, bytes | bytearray | memoryview):
        return Model(bytes(model))
    if not isinstance(model, str | os.PathLike):
        raise ModelError(
            f"a model comes as a path or as the bytes of a .tflite file, not as {type(model).__name__}"
        )
    try:
        content = Path(model).read_bytes()
    except OSError as error:
        raise ModelError(f"cannot load {model}: {error.strerror or error}") from error
    return Model(content, Path(model))
