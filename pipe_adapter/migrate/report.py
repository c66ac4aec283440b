"""What ``migrate`` has to say about a file."""

from typing import NamedTuple


class Remark(NamedTuple):
    """A message about one line. It is a ``todo`` if the user has something left to migrate."""

    line: int
    message: str
    todo: bool = False


class Unreadable(Exception):
    """A file that cannot be rewritten safely, and so is left alone."""

    def __init__(self, message: str, line: int = 1) -> None:
        super().__init__(message)
        self.line = line
