"""Compiled code on disk. Whatever goes wrong here only costs a recompile."""

import contextlib
import hashlib
import os
import re
import secrets
from collections.abc import Callable
from pathlib import Path

import platformdirs

from quantizer._errors import OptionError

_DIGEST_SIZE = 32
_DEFAULT_MEGABYTES = 64  # The kernels of some two hundred models.
_OURS = re.compile(r"[0-9a-f]{64}\.(o|[0-9a-f]{16})")  # Entries and drafts. The folder may hold other files.
# Listing a full folder takes as long as compiling a kernel, so eviction makes room for many entries.
_room: dict[tuple[Path, int], float] = {}  # By folder and limit: the bytes that this process may still add.


def cache_folder() -> Path:
    return Path(os.environ.get("QUANTIZER_CACHE_DIR") or platformdirs.user_cache_dir("tflite-quantizer"))


def cache_limit() -> int:
    """In bytes."""
    given = os.environ.get("QUANTIZER_CACHE_MB") or str(_DEFAULT_MEGABYTES)
    if not re.fullmatch(r"\s*\d+(\.\d+)?\s*", given):
        raise OptionError(f"QUANTIZER_CACHE_MB must be a number of megabytes, such as 64, not {given!r}")
    return int(float(given) * 1e6)


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    name = hashlib.sha256(key.encode()).hexdigest()
    path, limit = cache_folder() / f"{name}.o", cache_limit()
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_SIZE] == _digest(name, stored[_DIGEST_SIZE:]):
            with contextlib.suppress(OSError):  # A folder that can only be read still serves.
                os.utime(path)
            return stored[_DIGEST_SIZE:]

    content = build()
    draft = path.with_suffix(f".{secrets.token_hex(8)}")  # Another process may be writing the same entry.
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            draft.write_bytes(_digest(name, content) + content)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
        place = path.parent, limit
        _room[place] = _room.get(place, 0) - _DIGEST_SIZE - len(content)
        if _room[place] < 0:
            _room[place] = min(_evict(*place), limit / 8)  # Other processes write too.
    return content


def _evict(folder: Path, limit: int) -> int:
    """Beyond the limit, delete the entries that were used longest ago. Gives the bytes that are free."""
    entries = []
    with os.scandir(folder) as listing:
        for entry in listing:
            if _OURS.fullmatch(entry.name):
                with contextlib.suppress(OSError):  # Another process may be evicting too.
                    entries.append((entry.stat().st_mtime_ns, entry.stat().st_size, entry.path))
    total = sum(size for _, size, _ in entries)
    for _, size, path in sorted(entries) if total > limit else ():
        if total <= limit * 7 / 8:
            break
        with contextlib.suppress(OSError):
            Path(path).unlink()
        total -= size
    return limit - total


def _digest(name: str, content: bytes) -> bytes:
    """The name is part of it, so that an entry in the wrong place counts as damaged too."""
    return hashlib.sha256(name.encode() + content).digest()
