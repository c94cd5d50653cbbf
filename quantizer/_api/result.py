"""What quantizing gives."""

from collections.abc import Iterable
from pathlib import Path

from quantizer._files import StrPath, format_named_by, write_atomically
from quantizer._formats import Content, in_format
from quantizer._formats.bundles import Bundle, as_file
from quantizer._reporting import Report


class Result:
    """A quantized model and the report on it. A large model waits in a temporary file, and not in memory."""

    def __init__(
        self, content: Content, report: Report, sources: Iterable[Path] = (), bundle: Bundle | None = None
    ) -> None:
        self._content, self._sources = content, [path.absolute() for path in sources]
        self._bundle, self.report = bundle, report

    def to_bytes(self) -> bytes:
        """In the target's format, which without a target is that of the float model or its bundle."""
        return as_file(self._content, self._bundle, None)[:]

    def save(self, path: StrPath) -> None:
        """Write atomically, converting if the name ends in the other format's extension.

        Refuses to replace any file that went into it.
        """
        content = in_format(self._content, format_named_by(path))
        write_atomically(path, as_file(content, self._bundle, path), self._sources)
