"""Compiled code on disk. Whatever goes wrong here only costs a recompile."""

import contextlib
import hashlib
import os
import secrets
from collections.abc import Callable
from pathlib import Path

import platformdirs

_DIGEST_SIZE = 32


def cache_folder() -> Path:
    return Path(os.environ.get("QUANTIZER_CACHE_DIR") or platformdirs.user_cache_dir("tflite-quantizer"))


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    name = hashlib.sha256(key.encode()).hexdigest()
    path = cache_folder() / f"{name}.o"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_SIZE] == _digest(name, stored[_DIGEST_SIZE:]):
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
    return content


def _digest(name: str, content: bytes) -> bytes:
    """The name is part of it, so that an entry in the wrong place counts as damaged too."""
    return hashlib.sha256(name.encode() + content).digest()
