"""Progress goes to the logger "quantizer": steps at INFO, and counts of samples or layers at DEBUG."""

import logging
import sys
import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager

from quantizer._data import Sample, SampleStream
from quantizer._text import counted, printable

_log = logging.getLogger(__name__)
_SECONDS_BETWEEN_LINES = 10


def with_progress(stream: SampleStream, title: str) -> Generator[Sample, None, None]:
    fed = 0
    for sample in stream:
        yield sample
        fed += sample.count
        done, total = fed - stream.repeats, stream.expected
        bar = title, done, total, "samples"
        _log.debug("%s: %d of %s samples", title, done, total or "?", extra={"bar": bar})
    _log.info("%s: %s done", title, counted(fed - stream.repeats, "sample"), extra={"is_milestone": True})


@contextmanager
def showing_progress(shown: bool) -> Iterator[None]:
    """On stderr. Warnings are left to the caller, who finds them in the result."""
    if not shown:
        yield
        return
    logger = logging.getLogger("quantizer")
    level, propagates = logger.level, logger.propagate
    with closing(_Terminal() if sys.stderr.isatty() else _Lines()) as handler:
        handler.addFilter(lambda record: record.levelno < logging.WARNING)
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
        logger.propagate = False
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagates


class _Terminal(logging.Handler):
    """One line that changes: a bar, or the step at work."""

    def __init__(self) -> None:
        from tqdm import tqdm

        super().__init__()
        self._line = tqdm(bar_format="{desc}", leave=False)

    def emit(self, record: logging.LogRecord) -> None:
        line = self._line
        if bar := getattr(record, "bar", None):
            if line.bar_format:
                line.reset()
            line.desc, done, line.total, unit = bar
            line.bar_format, line.unit = None, f" {unit}"
            line.update(done - line.n)
        else:
            line.bar_format = "{desc}"
            line.set_description_str(printable(record.getMessage()))

    def close(self) -> None:
        self._line.close()
        super().close()


class _Lines(logging.Handler):
    """Where stderr is no terminal, a line now and then."""

    def __init__(self) -> None:
        super().__init__()
        self._last_line = self._last_step = time.monotonic()

    def emit(self, record: logging.LogRecord) -> None:
        now, (_, done, total, _) = time.monotonic(), getattr(record, "bar", (None, 0, 0, None))
        self._last_step = self._last_step if done else now
        if hasattr(record, "is_milestone") or now > self._last_line + _SECONDS_BETWEEN_LINES:
            # The first two may have waited for a model to load, or for the end of their sequence.
            left = done > 2 and total and round((now - self._last_step) / done * max(total - done, 0))
            print(printable(record.getMessage()) + f", about {left} s left" * bool(left), file=sys.stderr)
            self._last_line = now
