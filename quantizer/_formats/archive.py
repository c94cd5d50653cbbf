"""The ZIP archive of labels and vocabularies that may follow a model in its file."""

import io
import zipfile
import zlib

from quantizer._errors import ModelError

_END_RECORD = b"PK\x05\x06"
_END_RECORD_SIZE = 22


def extract_archive(content: bytes) -> bytes:
    """The appended archive as a ZIP file of its own, or nothing."""
    # Weights can hold the end record's four bytes by chance. A real record ends where the file does.
    end = content.rfind(_END_RECORD, max(len(content) - 2**16 - _END_RECORD_SIZE, 0))
    comment_size = int.from_bytes(content[end + 20 : end + _END_RECORD_SIZE], "little")
    if end < 0 or content[end + _END_RECORD_SIZE + comment_size :].strip(b"\0"):
        return b""
    try:
        return _copy_members(content, onto=b"")
    except (zipfile.BadZipFile, zlib.error, NotImplementedError, RuntimeError, EOFError) as error:
        raise ModelError(f"the ZIP archive at its end cannot be read: {error}") from error


def append_archive(content: bytes, archive: bytes) -> bytes:
    return _copy_members(archive, onto=content) if archive else content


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


def _copy_members(source: bytes, onto: bytes) -> bytes:
    """An archive's offsets count from the start of its file, so it cannot be moved as bytes."""
    output = io.BytesIO(onto)
    output.seek(0, io.SEEK_END)
    with zipfile.ZipFile(io.BytesIO(source)) as old, zipfile.ZipFile(output, "w") as new:
        new.comment = old.comment
        for member in old.infolist():
            new.writestr(member, old.read(member))
    return output.getvalue()
