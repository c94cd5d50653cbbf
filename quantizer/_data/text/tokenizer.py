"""Tokenizers, through the libraries of their makers."""

import json
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from quantizer._data.options import tokenizer_files
from quantizer._errors import DataError, OptionError, QuantizerError, import_extra
from quantizer._text import read_text, shorten

_MOST_BYTES = 256_000_000
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>")


class Tokens(NamedTuple):
    ids: list[int]
    types: list[int]
    is_cut: bool


class Tokenizer(ABC):
    name: str
    size: int
    pad: int
    longest: int | None = None  # To which it cuts texts by itself.

    @abstractmethod
    def encode(self, parts: tuple[str, ...], length: int) -> Tokens:
        """One text or a pair, with the special tokens, and cut to the length."""

    @abstractmethod
    def plain(self, text: str) -> list[int]:
        """Without special tokens."""

    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens in front of a text, and those behind it."""
        word, framed = self.plain("a"), self.encode(("a",), 64).ids
        start = next((at for at in range(len(framed)) if framed[at : at + len(word)] == word), 0)
        return framed[:start], framed[start + len(word) :]


def open_tokenizer(source: Any) -> Tokenizer:
    """From a name on Hugging Face's hub, a file, its folder, a bundle's bytes or a tokenizer object."""
    if isinstance(source, bytes):
        name = "the bundle's tokenizer"
        return _HuggingFace(source, name) if source.lstrip()[:1] == b"{" else _SentencePiece(source, name)
    if not isinstance(source, str | os.PathLike):
        inner = getattr(source, "backend_tokenizer", source)  # As the library transformers wraps it.
        if not hasattr(inner, "to_str"):
            raise OptionError(
                f"a tokenizer comes as a name, a path or a Tokenizer, not as {type(source).__name__}"
            )
        return _HuggingFace(inner.to_str(), "the given tokenizer")
    if files := tokenizer_files(source):
        (path,) = files
        if path.suffix.lower() in (".model", ".spm", ".spiece"):
            with _loading(path.name):
                return _SentencePiece(path.read_bytes(), path.name)
        return _HuggingFace(read_text(path, DataError, _MOST_BYTES), path.name)
    name = os.fspath(source)
    if Path(name).is_dir():
        raise DataError(f"the folder {name} holds no tokenizer.json, which `save_pretrained` writes")
    # A mistyped path must not go to the hub as a name.
    if (
        name.endswith((".json", ".model", ".txt", "/"))
        or name.startswith((".", "/", "~"))
        or name.count("/") > 1
    ):
        raise DataError(f"the tokenizer {name} does not exist")
    library = import_extra("tokenizers", "text", "a tokenizer")
    with _loading(f"{name!r}, which is no file, from Hugging Face's hub"):
        return _HuggingFace(library.Tokenizer.from_pretrained(name).to_str(), name)


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except (QuantizerError, MemoryError):
        raise
    except Exception as error:  # The libraries raise nothing more specific.
        cause = shorten(next(iter(str(error).strip().splitlines()), type(error).__name__), 160)
        raise DataError(f"cannot load the tokenizer {name}: {cause}") from error


class _HuggingFace(Tokenizer):
    """Settings go through the JSON, which is the same before and since version 1 of the library."""

    def __init__(self, text: str | bytes, name: str) -> None:
        self.name, self._library = name, import_extra("tokenizers", "text", "a tokenizer")
        self._by_length: dict[int | None, Any] = {}
        with _loading(f"{name} as a tokenizer.json"):
            self._settings = settings = json.loads(text)
            self.size = self._cutting_to(None).get_vocab_size()
            pads = (each["id"] for each in settings.get("added_tokens", ()) if each["content"] in _PAD_TOKENS)
            self.pad = settings["padding"]["pad_id"] if settings.get("padding") else next(pads, 0)
            self.longest = (settings.get("truncation") or {}).get("max_length")

    def _cutting_to(self, length: int | None) -> Any:
        if length not in self._by_length:
            cut = {"direction": "Right", "max_length": length, "strategy": "LongestFirst", "stride": 0}
            settings = self._settings | {"padding": None, "truncation": cut if length else None}
            made = self._library.Tokenizer.from_str(json.dumps(settings))
            self._by_length[length] = made.compile() if hasattr(made, "compile") else made
        return self._by_length[length]

    def encode(self, parts: tuple[str, ...], length: int) -> Tokens:
        item = parts if len(parts) > 1 else parts[0]
        (found,) = self._cutting_to(None).encode_batch([item])
        if is_cut := len(found.ids) > length:
            (found,) = self._cutting_to(length).encode_batch([item])
        return Tokens(found.ids[:length], found.type_ids[:length], is_cut)

    def plain(self, text: str) -> list[int]:
        return list(self._cutting_to(None).encode(text, add_special_tokens=False).ids)


class _SentencePiece(Tokenizer):
    """As Gemma and Llama 2 have it. Each text begins with the start token."""

    def __init__(self, content: bytes, name: str) -> None:
        library = import_extra("sentencepiece", "text", "a SentencePiece tokenizer")
        with _loading(name):
            self._processor = library.SentencePieceProcessor(model_proto=content)
            self.name, self.size, self.pad = name, len(self._processor), max(self._processor.pad_id(), 0)

    def encode(self, parts: tuple[str, ...], length: int) -> Tokens:
        start = self._processor.bos_id()
        ids = [start] * (start >= 0) + self.plain(" ".join(parts))
        return Tokens(ids[:length], [], len(ids) > length)

    def plain(self, text: str) -> list[int]:
        return list(self._processor.encode(text))
