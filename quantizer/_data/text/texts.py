"""The texts of a source: the lines of a .txt file, the records of a .jsonl file, or Python's strings."""

import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

from quantizer._data.delimited import MOST_BYTES
from quantizer._data.files import TEXT_SUFFIXES, read_list, text_files
from quantizer._data.labels import column_labels, file_labels
from quantizer._data.options import DataOptions
from quantizer._data.preprocess import load_function
from quantizer._data.sources import naming
from quantizer._errors import DataError
from quantizer._text import read_text, shorten

_CHATS = ("messages", "conversations")
_NO_TEXT = ("label", "labels", "label_text", "id", "idx", "_id")


@dataclass(frozen=True)
class Text:
    label: str
    parts: tuple[str, ...]  # One text, or a pair.
    truth: Any = None


@dataclass(frozen=True)
class Texts:
    """Either of files or of items."""

    files: list[Path] = field(default_factory=list)
    folder: Path | None = None
    ignored_files: int = 0
    items: Iterable[Any] = ()

    def read(
        self, options: DataOptions, class_names: Sequence[str] | None, *, by_line: bool
    ) -> Iterator[Text]:
        """Without `by_line`, a .txt file is one text. Labels are read only if there are `class_names`."""
        function = None if options.preprocess is None else load_function(options.preprocess)
        found = self._texts(options, function, class_names, by_line)
        if class_names is None or not self.files or not by_line:
            return found
        texts = list(found)  # Words are numbered among all labels.
        if not any(isinstance(text.truth, str) for text in texts):
            return iter(texts)
        cells = ["" if text.truth is None else str(text.truth) for text in texts]
        truths = column_labels(cells, lambda: cells, class_names)
        return (replace(text, truth=truth) for text, truth in zip(texts, truths, strict=True))

    def _texts(
        self,
        options: DataOptions,
        function: Callable[[Any], Any] | None,
        class_names: Sequence[str] | None,
        by_line: bool,
    ) -> Iterator[Text]:
        has_classes = self.folder and class_names is not None and by_line
        classes = (
            file_labels(self.folder, self.files, class_names or ()) if self.folder and has_classes else {}
        )
        of_files = ((*each, classes.get(path)) for path in self.files for each in _records(path, by_line))
        of_items = ((f"item {at}", item, None) for at, item in enumerate(self.items))
        for label, record, truth in chain(of_files, of_items):
            with naming(label):
                if isinstance(record, Mapping):
                    truth = record.get(options.label_column or "label", truth)
                parts = _parts(function(record) if function else record, options)
            if any(part.strip() for part in parts):
                yield Text(label, parts, int(truth) if isinstance(truth, bool) else truth)


def texts_in(source: Any) -> tuple[Texts | None, Any]:
    """None if the source holds something else. It comes back too, since a look may use up its first item."""
    if isinstance(source, str | os.PathLike):
        with naming(str(path := Path(source))):
            files, ignored = text_files(path)
        return Texts(files, path if path.is_dir() else None, ignored) if files else None, source
    source = source() if callable(source) and not isinstance(source, Iterable) else source
    is_of_numbers = getattr(getattr(source, "dtype", None), "kind", "O") not in "OU"
    if isinstance(source, Mapping | bytes) or is_of_numbers or not isinstance(source, Iterable):
        return None, source
    first = next(iter(source), None)
    if isinstance(source, Iterator) and first is not None:
        source = chain([first], source)
    if isinstance(first, os.PathLike) or (isinstance(first, str) and os.path.isfile(first)):  # noqa: PTH113
        is_text = Path(first).suffix.lower() in TEXT_SUFFIXES
        return Texts(list(map(Path, source))) if is_text else None, source
    return Texts(items=source) if _is_text(first) else None, source


def _is_text(item: Any) -> bool:
    if isinstance(item, Mapping):
        return bool(_text_fields(item)) and not any(hasattr(each, "shape") for each in item.values())
    return isinstance(item, str) or _are_strings(item)


def refuse_text(source: Any) -> None:
    """For want of a tokenizer. A .txt file may also list files, or hold a table of tokens."""
    texts = texts_in(source)[0] if isinstance(source, str | os.PathLike | list | tuple) else None
    if texts is None:
        return
    cause = ""
    if texts.files and texts.files[0].suffix.lower() == ".txt" and not texts.folder:
        try:
            if read_list(texts.files[0]) is not None or not _has_sentences(texts.files[0]):
                return
        except DataError as error:
            cause = f". It is no list of files either: {error}"
    raise DataError(
        f"text needs the model's tokenizer: give --tokenizer NAME_OR_FILE (tokenizer= in Python){cause}"
    )


def _has_sentences(path: Path) -> bool:
    content = read_text(path, DataError, MOST_BYTES)[-10_000:]
    return sum(map(str.isalpha, content)) > sum(map(str.isdigit, content))


def _records(path: Path, by_line: bool) -> Iterator[tuple[str, Any]]:
    content = read_text(path, DataError, MOST_BYTES).removesuffix("\x1a")
    is_plain = path.suffix.lower() == ".txt"
    if is_plain and not by_line:
        yield str(path), content
        return
    if not is_plain and (records := _as_array(content)):
        yield from ((f"record {number} of {path}", each) for number, each in enumerate(records, 1))
        return
    for number, line in enumerate(content.split("\n"), 1):
        if line := line.strip().removeprefix("\ufeff"):  # Files that were joined have several of those.
            label = f"line {number} of {path}"
            try:
                yield label, line if is_plain else json.loads(line)
            except (ValueError, RecursionError) as error:
                raise DataError(
                    f"{label} is not valid JSON ({error}): each line must hold one whole record"
                ) from error


def _as_array(content: str) -> list[Any] | None:
    """The records of a file that is one JSON array. Two strings on one line are a pair of texts."""
    try:
        found = json.loads(content) if content.lstrip().startswith("[") else None
    except (ValueError, RecursionError):
        return None
    return None if _are_strings(found) and len(found or ()) == 2 and "\n" not in content.strip() else found


def _are_strings(record: Any) -> bool:
    return isinstance(record, list | tuple) and bool(record) and all(isinstance(each, str) for each in record)


def _text_fields(record: Mapping[Any, Any]) -> list[Any]:
    return [
        name
        for name, value in record.items()
        if (isinstance(value, str) and name not in _NO_TEXT) or (name in _CHATS and isinstance(value, list))
    ]


def _parts(record: Any, options: DataOptions) -> tuple[str, ...]:
    if isinstance(record, Mapping):
        record = [_joined(record[name]) for name in _fields(record, options)]
    parts = [record] if isinstance(record, str) else record
    if not _are_strings(parts) or len(parts) > 2:
        raise DataError(f"it is no text and no pair of texts: {shorten(repr(record), 60)}")
    # JSON can hold half of a surrogate pair, as of an emoji that was cut off, and no tokenizer takes that.
    return tuple(part.encode(errors="ignore").decode() for part in parts)


def _fields(record: Mapping[Any, Any], options: DataOptions) -> list[Any]:
    found = [name for name in _text_fields(record) if name != options.label_column]
    listed = ", ".join(map(str, record))
    if (columns := options.columns) is not None:
        names = [each.strip() for each in columns.split(",")] if isinstance(columns, str) else list(columns)
        if lacking := [name for name in names if name not in record]:
            raise DataError(f"it has no field {lacking[0]!r}: its fields are {listed}")
        return list(names)
    if "text" in record:
        return ["text", *["text_pair"] * ("text_pair" in found)]
    if chats := [name for name in found if name in _CHATS]:
        return chats[:1]
    if len(found) != 1:
        raise DataError(
            f"it has the fields {listed}: name the one with the text by --columns FIELD, "
            "or a pair by --columns FIRST,SECOND"
        )
    return found


def _joined(value: Any) -> Any:
    """A chat gives what was said, a line for each turn. A null is an empty text."""
    if isinstance(value, list) and all(isinstance(turn, Mapping) for turn in value):
        said = [turn.get("content", turn.get("value")) or "" for turn in value]
        return "\n".join(said) if _are_strings(said) else value
    return "" if value is None else value
