"""Turning what TensorFlow holds into a float TFLite model. Nothing else imports TensorFlow."""

import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout, suppress
from dataclasses import replace
from io import StringIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Protocol

from quantizer._errors import ModelError
from quantizer._formats import read_model, write_model
from quantizer._graph import Tensor
from quantizer._text import shorten

_PACKAGES = ("tensorflow", "keras", "tf_keras")
_Keys = tuple[tuple[str, int], ...]  # A signature's names, with their positions.


class _Callable(Protocol):
    def __call__(self, *args: Any, **kwargs: Any) -> Any: ...


class _SavedModel(Protocol):
    signatures: Any


class _Converter(Protocol):
    def convert(self) -> Any: ...


TensorFlowModel = _Callable | _SavedModel | _Converter  # As near as it can be said without TensorFlow.


def is_from_tensorflow(model: object) -> bool:
    if isinstance(model, str | os.PathLike):
        with suppress(OSError):
            return Path(model, "saved_model.pb").is_file() or _is_keras_file(Path(model))
        return False
    return any(kind.__module__.partition(".")[0] in _PACKAGES for kind in type(model).__mro__)


def _is_keras_file(path: Path) -> bool:
    return path.suffix.lower() == ".keras" and path.is_file()


def convert(model: Any) -> bytes:
    """A Keras model or file, a SavedModel or its folder, a concrete function, or a converter."""
    name = str(model) if isinstance(model, str | os.PathLike) else f"the {type(model).__name__}"
    with _silence():
        try:
            import tensorflow as tf
        except ImportError as error:
            raise ModelError(
                f"{name} needs TensorFlow: pip install 'tflite-quantizer[tensorflow]'"
            ) from error
        try:
            return _convert(model, tf)
        except ModelError:
            raise
        except Exception as error:
            raise ModelError(f"TensorFlow cannot convert {name}: {_cause(error)}") from error


def _convert(model: Any, tf: Any) -> bytes:
    converters = tf.lite.TFLiteConverter
    if isinstance(model, str | os.PathLike):
        if not _is_keras_file(Path(model)):
            return bytes(converters.from_saved_model(os.fspath(model)).convert())
        model = tf.keras.models.load_model(model, compile=False, safe_mode=True)
    if hasattr(model, "layers"):
        return _convert_keras(model, tf)
    if hasattr(model, "representative_dataset"):
        if model.optimizations:
            raise ModelError("the converter would quantize the model itself: leave its `optimizations` empty")
        return bytes(model.convert())
    if hasattr(model, "signatures"):
        with TemporaryDirectory() as folder:  # The only way to keep several signatures, with their keys.
            tf.saved_model.save(model, folder, signatures=dict(model.signatures))
            return bytes(converters.from_saved_model(folder).convert())
    if isinstance(model, tf.types.experimental.ConcreteFunction):
        return bytes(converters.from_concrete_functions([model]).convert())
    raise ModelError(
        f"the {type(model).__name__} is not a whole model: "
        "give a Keras model, a SavedModel or a concrete function"
    )


def _convert_keras(model: Any, tf: Any) -> bytes:
    if not model.built:
        raise ModelError("the Keras model has no input shape yet: call it once, or start it with keras.Input")
    inputs = getattr(model, "inputs", None) or []
    try:
        content = tf.lite.TFLiteConverter.from_keras_model(model).convert()
    except Exception:
        if not any(each.shape[0] is None for each in inputs):
            raise
        # Recurrent layers convert only with a fixed batch.
        fixed = [tf.keras.Input(each.shape[1:], 1, dtype=each.dtype, name=each.name) for each in inputs]
        outputs = model(tf.nest.pack_sequence_as(model.input, fixed) if len(fixed) > 1 else fixed[0])
        content = tf.lite.TFLiteConverter.from_keras_model(tf.keras.Model(fixed, outputs)).convert()
    return _in_keras_order(bytes(content), [each.name for each in inputs])


def _in_keras_order(content: bytes, input_names: Sequence[str]) -> bytes:
    """The converter shuffles both ends: a list would feed the wrong inputs, and labels the wrong output."""
    model = read_model(content)
    if len(model.signatures) != 1:
        return content
    (signature,), graph = model.signatures, model.signatures[0].graph
    before = [*graph.inputs, *graph.outputs]
    output_names = [f"output_{at}" for at in range(len(graph.outputs))]
    graph.inputs, inputs = _ordered(graph.inputs, signature.inputs, input_names)
    graph.outputs, outputs = _ordered(graph.outputs, signature.outputs, output_names)
    model.signatures = [replace(signature, inputs=inputs, outputs=outputs)]
    return content if before == [*graph.inputs, *graph.outputs] else write_model(model)[:]


def _ordered(tensors: list[Tensor], keys: _Keys, names: Sequence[str]) -> tuple[list[Tensor], _Keys]:
    """As they are, unless the signature has just these names."""
    positions = dict(keys)
    if positions.keys() != set(names) or len(names) != len(tensors):
        return tensors, keys
    return [tensors[positions[name]] for name in names], tuple((name, at) for at, name in enumerate(names))


def _cause(error: Exception) -> str:
    """The converter's own message runs to pages. It stays attached as the cause."""
    if missing := sorted(set(re.findall(r"'tf\.(\w+)' op is neither a custom op nor a flex op", str(error)))):
        return f"TFLite has no builtin operator for {', '.join(missing)}"
    return shorten(str(error).strip().partition("\n")[0] or type(error).__name__, 300)


@contextmanager
def _silence() -> Iterator[None]:
    """The converter prints from Python and from C++, and has no switch for either."""
    import logging  # Slow to load, and every other model does without it.

    with ExitStack() as stack:
        sink = stack.enter_context(Path(os.devnull).open("w"))
        for descriptor, stream in ((1, sys.stdout), (2, sys.stderr)):
            stream.flush()
            saved = os.dup(descriptor)
            stack.callback(os.close, saved)
            stack.callback(os.dup2, saved, descriptor)
            os.dup2(sink.fileno(), descriptor)
        stack.enter_context(redirect_stdout(StringIO()))
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        yield
