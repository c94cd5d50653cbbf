"""Warnings that a script can filter, however they are worded."""

import logging
from collections.abc import Iterable

_log = logging.getLogger("quantizer")
_log.addHandler(logging.NullHandler())  # Nothing is printed unless the application asks for it.


class Notice(str):
    """The text of a warning, with a stable code in kebab case. Reports hold it as the string that it is."""

    code: str

    def __new__(cls, code: str, text: str) -> "Notice":
        notice = super().__new__(cls, text)
        notice.code = code
        return notice

    def __reduce__(self) -> tuple[type["Notice"], tuple[str, str]]:
        return Notice, (self.code, str(self))


def logged(notices: Iterable[str]) -> list[str]:
    """Also sends them to the logger, where each record has the attribute `code`."""
    notices = list(notices)
    for notice in notices:
        _log.warning("%s", notice, extra={"code": code_of(notice)})
    return notices


def code_of(warning: str) -> str:
    """Statistics hold only the text of their warnings."""
    return warning.code if isinstance(warning, Notice) else "saved-warning"
