"""The ZIP archive of labels and vocabularies that may follow a model in its file."""

import io
import json
import lzma
import zipfile
import zlib
from typing import IO, Any

from quantizer._errors import ModelError
from quantizer._formats.content import Content
from quantizer._text import size_text

_END_RECORD = b"PK\x05\x06"
_END_RECORD_SIZE = 22
MAX_GROWTH = 64_000_000  # Unpacked, the archive may be this much larger than the whole file.
_DAMAGE = (zipfile.BadZipFile, zlib.error, lzma.LZMAError, RuntimeError, EOFError, OSError, ValueError)


class _Reading(io.RawIOBase):
    """BytesIO would copy a mapped file."""

    def __init__(self, content: Content) -> None:
        self._content, self._position = content, 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        position = (0, self._position, len(self._content))[whence] + offset
        if position < 0:
            raise OSError("an offset lies before the start of the file")
        self._position = position
        return position

    def read(self, size: int = -1) -> bytes:
        part = self._content[self._position : None if size < 0 else self._position + size]
        self._position += len(part)
        return part


def extract_archive(content: Content) -> bytes:
    """The appended archive as a ZIP file of its own, or nothing."""
    # Weights can hold the end record's four bytes by chance. A real record ends where the file does.
    end = content.rfind(_END_RECORD, max(len(content) - 2**16 - _END_RECORD_SIZE, 0))
    comment_size = int.from_bytes(content[end + 20 : end + _END_RECORD_SIZE], "little")
    if end < 0 or content[end + _END_RECORD_SIZE + comment_size :].strip(b"\0"):
        return b""
    archive = io.BytesIO()
    try:
        with zipfile.ZipFile(_Reading(content)) as members:
            size = sum(member.file_size for member in members.infolist())
            if size > len(content) + MAX_GROWTH:
                raise ModelError(
                    f"the ZIP archive at its end unpacks to {size_text(size)}, "
                    f"and the limit is {size_text(MAX_GROWTH)} more than the file"
                )
            _copy_members(members, archive)
    except _DAMAGE as error:
        raise ModelError(f"the ZIP archive at its end cannot be read: {error}") from error
    return archive.getvalue()


def append_archive(file: IO[bytes], archive: bytes) -> None:
    if archive:
        with zipfile.ZipFile(io.BytesIO(archive)) as members:
            _copy_members(members, file)


def class_names(archive: bytes) -> list[str]:
    """The lines of the first file of labels, if there is one."""
    if not archive:
        return []
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        names = [name for name in files.namelist() if "label" in name.lower()]
        return (
            [line.strip() for line in files.read(names[0]).decode("utf-8-sig", "replace").splitlines()]
            if names
            else []
        )


def export_metadata(archive: bytes) -> dict[str, Any]:
    """What Ultralytics appends to its exports, such as `task` and `names`. Empty for any other file."""
    if not archive:
        return {}
    with zipfile.ZipFile(io.BytesIO(archive)) as files:
        content = files.read("metadata.json") if "metadata.json" in files.namelist() else b"{}"
    try:
        found = json.loads(content)
    except (ValueError, RecursionError):  # Anybody may append a file of that name.
        return {}
    names = found.get("names") if isinstance(found, dict) else None
    return found if isinstance(names, dict) and all(isinstance(each, str) for each in names.values()) else {}


def _copy_members(old: zipfile.ZipFile, file: IO[bytes]) -> None:
    """An archive's offsets count from the start of its file, so it cannot be moved as bytes."""
    with zipfile.ZipFile(file, "w") as new:
        new.comment = old.comment
        for member in old.infolist():
            with old.open(member) as source:
                new.writestr(member, source.read(member.file_size + 1))
