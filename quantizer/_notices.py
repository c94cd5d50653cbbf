"""Warnings that a script can filter, however they are worded."""


class Notice(str):
    """The text of a warning, with a stable code in kebab case. Reports hold it as the string that it is."""

    code: str

    def __new__(cls, code: str, text: str) -> "Notice":
        notice = super().__new__(cls, text)
        notice.code = code
        return notice

    def __reduce__(self) -> tuple[type["Notice"], tuple[str, str]]:
        return Notice, (self.code, str(self))
