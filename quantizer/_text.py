"""Text on its way in, from users' files, and on its way out, in messages."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from quantizer._errors import OptionError

_BYTE_UNITS = {"": 1, "b": 1, "kb": 10**3, "mb": 10**6, "kib": 2**10, "mib": 2**20}
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def read_text(path: str | os.PathLike[str], error: type[Exception], limit: int = 16_000_000) -> str:
    """A text file however it was saved, with "\\n" for line ends. Raises `error`, also past `limit` bytes."""
    from charset_normalizer import from_bytes

    try:
        with Path(path).open("rb") as file:
            content = file.read(limit + 1)
    except OSError as cause:
        raise error(f"cannot read {path}: {cause.strerror or cause}") from cause
    if len(content) > limit:
        raise error(f"cannot read {path}: it is larger than the limit of {size_text(limit)}")
    # The first encoding that fits is wanted. Scored as prose, "±" in UTF-8 would lose to "Â±".
    match = from_bytes(
        content, steps=1, chunk_size=1, threshold=100, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if match is None or "\0" in (text := str(match)):
        raise error(f"cannot read {path}: it is not a text file in UTF-8, UTF-16 or Windows-1252")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def printable(text: str) -> str:
    """Names come from files. Their control characters must not reach the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def shorten(name: str, width: int = 40) -> str:
    """Converters join the names of fused operators, which can make one hundreds of characters long."""
    name = printable(name).replace("\n", "\\n")
    tail = (width - 3) // 2
    return name if len(name) <= width else f"{name[: width - 3 - tail]}...{name[-tail:]}"


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def size_text(count: int) -> str:
    if count < 1000:
        return f"{count} B"
    return f"{count / 1e3:.1f} kB" if count < 1e6 else f"{count / 1e6:.2f} MB"


def parse_bytes(option: str, value: int | str) -> int:
    """Such as 65536, "64 KiB" or "0.5MB". A bare "k" is refused, since people mean 1,000 or 1,024 by it."""
    found = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?([a-z]*)", str(value).strip().lower())
    if not found or found[2] not in _BYTE_UNITS or float(found[1]) * _BYTE_UNITS[found[2]] < 1:
        raise OptionError(f"{option} must be a size such as 65536, 64KiB, 200kB or 1MiB, not {value!r}")
    return int(float(found[1]) * _BYTE_UNITS[found[2]])


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
