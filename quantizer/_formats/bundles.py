"""Bundles, which hold a model beside its tokenizer and settings: LiteRT-LM's and MediaPipe's.

Only the main model is ever replaced. Every other part is copied byte for byte.
"""

import hashlib
import io
import mmap
import struct
import uuid
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from quantizer._errors import ModelError, OptionError, import_extra
from quantizer._files import StrPath, format_named_by
from quantizer._formats.content import Content, collect_content
from quantizer._formats.flatbuffer.reader import format_of

_MAIN = "tf_lite_prefill_decode"
_ZIP_ENTRY = b"PK\3\4"
_ZIP_ALIGNMENT = 64  # MediaPipe maps the parts where they lie, and needs a multiple of 4.
_CHUNK = 2**24
_MOST_TOKENIZER_BYTES = 2**28
_DAMAGE = (zipfile.BadZipFile, struct.error, zlib.error, IndexError, TypeError, ValueError, OverflowError)


def is_bundle(start: bytes) -> bool:
    """By a file's first eight bytes. MediaPipe aligns its first part by zeros in front of the ZIP."""
    return start == b"LITERTLM" or start.lstrip(b"\0").startswith(_ZIP_ENTRY)


def open_bundle(content: Content) -> "Bundle":
    with _undamaged():
        return _LiteRtLm(content) if content[:8] == b"LITERTLM" else _Task(content)


def bundle_to_write(bundle: "Bundle | None", path: StrPath | None, format: str) -> "Bundle | None":
    """The one that a model of this format goes back into. The name x.tflite asks for the model alone."""
    suffix = Path(path or "").suffix.lower()
    if suffix in (_LiteRtLm.suffix, _Task.suffix) and not (bundle and bundle.suffix == suffix):
        raise OptionError(f"cannot write {path}: a {suffix} file takes its other parts from a {suffix} input")
    if bundle is None or format_named_by(path):
        return None
    if format != "tflite":
        raise OptionError(f"a {bundle.suffix} file cannot hold a Circle model: end the name in .circle")
    return bundle


def as_file(model: Content, bundle: "Bundle | None", path: StrPath | None) -> Content:
    """What is written under this name, of a model that may have come from a bundle."""
    bundle = bundle_to_write(bundle, path, format_of(model))
    return bundle.with_model(model) if bundle else model


@contextmanager
def _undamaged() -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except (*_DAMAGE, AttributeError, NotImplementedError) as error:
        raise ModelError(f"the bundle is damaged or incomplete: {error}") from error


class Bundle(ABC):
    suffix: str
    _content: Content
    _names: list[str]  # Of the parts.
    _spans: list[range]

    def _choose_main(self) -> None:
        models = [at for at, span in enumerate(self._spans) if self._is_model(span)]
        named = [at for at in models if self._names[at].lower() == _MAIN]
        if any(span.stop > len(self._content) or span.start > span.stop for span in self._spans):
            raise ModelError("the bundle is damaged or incomplete: a part lies beyond its end")
        if len(named or models) != 1:
            names = ", ".join(self._names[at] for at in models)
            raise ModelError(
                f"the bundle holds several models ({names}), and none is the main one: "
                "unpack it, and quantize each with its own data"
                if models
                else "it holds no TFLite model. A ZIP archive may be a .keras or PyTorch file"
            )
        (self._main,) = named or models
        self.other_models = [self._names[at] for at in models if at != self._main]

    def _is_model(self, span: range) -> bool:
        return self._content[span.start + 4 : span.start + 8] == b"TFL3"

    def model(self) -> Content:
        span = self._spans[self._main]
        return collect_content(len(span), lambda file: _copy(self._content, span, file))

    def with_model(self, model: Content) -> Content:
        parts = [(self._content, span) for span in self._spans]
        parts[self._main] = model, range(len(model))
        return collect_content(sum(len(span) for _, span in parts), lambda file: self._write(parts, file))

    def _part(self, at: int) -> bytes:
        return self._content[self._spans[at].start : self._spans[at].stop]

    @abstractmethod
    def tokenizer(self) -> bytes | None:
        """A tokenizer.json, or a SentencePiece model."""

    @abstractmethod
    def _write(self, parts: list[tuple[Content, range]], file: IO[bytes]) -> None: ...


def _copy(content: Content, span: range, file: IO[bytes]) -> None:
    for start in span[::_CHUNK]:
        file.write(content[start : min(start + _CHUNK, span.stop)])
        if isinstance(content, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
            content.madvise(mmap.MADV_DONTNEED)  # What was read would count as memory in use.


class _LiteRtLm(Bundle):
    """The library reads the header, which is then patched.

    Its own `unpack` and `pack` would drop the sections and the fields that are newer than it.
    """

    suffix = ".litertlm"
    _BEGIN_FIELD, _END_FIELD = 6, 8  # In the vtable of a section.

    def __init__(self, content: Content) -> None:
        self._peek = peek = import_extra("litert_lm_builder.litertlm_peek", "litertlm", "a .litertlm file")
        self._content, core = content, peek.litertlm_core
        if (major := int.from_bytes(content[8:12], "little")) > core.LITERTLM_MAJOR_VERSION:
            raise ModelError(f"it is a .litertlm file of version {major}: upgrade litert-lm-builder")
        (end,) = struct.unpack_from("<Q", content, core.HEADER_END_LOCATION_BYTE_OFFSET)
        self._header = content[: min(end, _CHUNK)]
        root = peek.schema.LiteRTLMMetaData.GetRootAs(self._header, core.HEADER_BEGIN_BYTE_OFFSET)
        listed, system = root.SectionMetadata(), root.SystemMetadata()
        self._sections = list(map(listed.Objects, range(listed.ObjectsLength())))
        self._spans = [range(each.BeginOffset(), each.EndOffset()) for each in self._sections]
        self._names = [peek.get_model_type(each) or "" for each in self._sections]
        entries = (
            peek.kvp_to_dict(system.Entries(at)) for at in range(system.EntriesLength() if system else 0)
        )
        self._uuid = next((str(each["value"]).encode() for each in entries if each["key"] == "uuid"), b"")
        self._choose_main()

    def tokenizer(self) -> bytes | None:
        kinds = self._peek.schema.AnySectionDataType
        for at, section in enumerate(self._sections):
            kind = section.DataType() if self._names[at] in ("", self._names[self._main]) else None
            if kind == kinds.SP_Tokenizer:
                return self._part(at)
            if kind == kinds.HF_Tokenizer_Zlib:
                with _undamaged():  # Its size comes first.
                    return zlib.decompressobj().decompress(self._part(at)[8:], _MOST_TOKENIZER_BYTES)
        return None

    def _write(self, parts: list[tuple[Content, range]], file: IO[bytes]) -> None:
        # It is another model now, but the same one on every run.
        digest = hashlib.sha256(self._uuid)
        digest.update(parts[self._main][0])
        new = str(uuid.UUID(bytes=digest.digest()[:16], version=4)).encode()
        header = bytearray(
            self._header.replace(self._uuid, new) if len(new) == len(self._uuid) else self._header
        )
        end = len(header)
        for section, (content, span) in zip(self._sections, parts, strict=True):
            begin = file.seek(end + -end % self._peek.litertlm_core.BLOCK_SIZE)
            _copy(content, span, file)
            end, table = file.tell(), section._tab
            struct.pack_into("<Q", header, table.Pos + table.Offset(self._BEGIN_FIELD), begin)
            struct.pack_into("<Q", header, table.Pos + table.Offset(self._END_FIELD), end)
        file.seek(0)
        file.write(header)


class _Task(Bundle):
    """A ZIP file whose parts are not compressed."""

    suffix = ".task"

    def __init__(self, content: Content) -> None:
        self._content = content
        with zipfile.ZipFile(io.BytesIO(content) if isinstance(content, bytes) else content) as archive:
            self._entries: list[zipfile.ZipInfo] = archive.infolist()
        if any(entry.compress_type != zipfile.ZIP_STORED for entry in self._entries):
            raise ModelError(
                "it is a compressed ZIP archive, such as a .keras or PyTorch file, and no bundle"
            )
        self._names, self._spans = [entry.filename for entry in self._entries], []
        for entry in self._entries:
            start = (
                entry.header_offset + 30 + sum(struct.unpack_from("<HH", content, entry.header_offset + 26))
            )
            self._spans.append(range(start, start + entry.file_size))
        self._choose_main()

    def tokenizer(self) -> bytes | None:
        return self._part(self._names.index("TOKENIZER_MODEL")) if "TOKENIZER_MODEL" in self._names else None

    def _write(self, parts: list[tuple[Content, range]], file: IO[bytes]) -> None:
        file.write(self._content[: self._content.find(_ZIP_ENTRY, 0, 8)])
        with zipfile.ZipFile(file, "w") as archive:
            for old, (content, span) in zip(self._entries, parts, strict=True):
                entry = zipfile.ZipInfo(old.filename, old.date_time)
                entry.external_attr, entry.file_size, entry.CRC = old.external_attr, len(span), 0
                # An extra field of padding, as Android's zipalign writes it.
                padding = -(file.tell() + len(entry.FileHeader()) + 6) % _ZIP_ALIGNMENT
                entry.extra = struct.pack("<HHH", 0xD935, 2 + padding, _ZIP_ALIGNMENT) + bytes(padding)
                with archive.open(entry, "w") as part:
                    _copy(content, span, part)
