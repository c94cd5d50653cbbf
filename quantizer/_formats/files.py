"""A model as a file of either format."""

from quantizer._formats.content import Content, MappedFile
from quantizer._formats.conversion import convert_model, needs_conversion
from quantizer._formats.flatbuffer.reader import format_of, read_model
from quantizer._formats.flatbuffer.writer import write_content
from quantizer._graph import Model


def write_model(model: Model, format: str | None = None) -> Content:
    """By default in the model's own format. The model stays as it is."""
    if needs_conversion(model, format := format or model.format):
        convert_model(model := model.copy(), format)
    return write_content(model)


def in_format(content: Content, format: str | None) -> Content:
    return content if format in (None, format_of(content)) else write_model(read_model(content), format)


def for_litert(content: Content) -> dict[str, object]:
    """The keyword with which LiteRT's interpreter opens this file, or its equal in TFLite."""
    if format_of(content) != "tflite":
        convert_model(model := read_model(content), "tflite", to_run=True)
        content = write_content(model)
    if not (isinstance(content, MappedFile) and content.path):
        return {"model_content": content[:]}
    # The path is the mapping itself, so that a converted file lasts until the interpreter has opened it.
    return {"model_path": content}
