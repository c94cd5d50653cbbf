"""Loading and saving."""

import os
from pathlib import Path

from quantizer._errors import ModelError
from quantizer._files import StrPath, format_named_by, write_atomically
from quantizer._formats import write_model
from quantizer._formats.bundles import as_file
from quantizer._pipeline import from_tensorflow
from quantizer._pipeline.loading import ModelFile


class Model:
    """A TFLite or Circle model. Get one from `load`."""

    def __init__(self, source: "ModelSource | ModelFile") -> None:
        self._file = source if isinstance(source, ModelFile) else open_model(source)

    def to_bytes(self) -> bytes:
        """In the format that it was loaded from."""
        return as_file(write_model(self._file.module), self._file.bundle, None)[:]

    def save(self, path: StrPath) -> None:
        """Write atomically, converting if the name ends in the other format's extension.

        Refuses to replace the file that the model was loaded from.
        """
        content = write_model(self._file.module, format_named_by(path))
        write_atomically(path, as_file(content, self._file.bundle, path), self._file.sources)


ModelSource = StrPath | bytes | bytearray | memoryview | Model | from_tensorflow.TensorFlowModel


def load(model: ModelSource) -> Model:
    """Read a .tflite, .circle or bundle file from a path or from its bytes, or convert TensorFlow's."""
    return model if isinstance(model, Model) else Model(model)


def open_model(model: ModelSource) -> ModelFile:
    if isinstance(model, Model):
        return model._file
    path = Path(model) if isinstance(model, str | os.PathLike) else None
    if from_tensorflow.is_from_tensorflow(model):
        return ModelFile(from_tensorflow.convert(model), path)
    if isinstance(model, bytes | bytearray | memoryview):
        return ModelFile(bytes(model))
    if path is None:
        raise ModelError(
            f"a model comes as a path, as bytes or as a Keras model, not as {type(model).__name__}"
        )
    return ModelFile.read(path)
