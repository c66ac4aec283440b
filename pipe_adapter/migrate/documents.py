"""A file as lines of Python, and the way from changed lines back to its bytes."""

import codecs
import difflib
import io
import re
import tokenize
from collections.abc import Iterator, Sequence
from typing import Protocol

from pipe_adapter.migrate.report import Remark, Unreadable

_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)


class Document(Protocol):
    #: The code, with its line ends.
    lines: list[str]
    #: Names that are used where ``lines`` does not show it.
    hidden_names: frozenset[str]
    remarks: list[Remark]

    def place(self, line: int) -> str:
        """Where the user finds a line."""

    def encode(self, lines: Sequence[str]) -> bytes:
        """The file's content, given what becomes of each line."""

    def diff(self, lines: Sequence[str], name: str) -> Iterator[str]:
        """The change, as a unified diff."""


def split_lines(text: str) -> list[str]:
    """Split as Python does. ``str.splitlines`` also breaks at form feeds and the like."""
    return re.findall(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+", text)


def unified_diff(before: str, after: str, name: str) -> Iterator[str]:
    for line in difflib.unified_diff(split_lines(before), split_lines(after), name, name):
        if line.endswith("\n"):
            yield line
        else:
            yield f"{line}\n" if line.endswith("\r") else f"{line}\n\\ No newline at end of file\n"


def decode(data: bytes, encoding: str, fix: str) -> tuple[str, str]:
    """Return a file's byte-order mark, or ``""``, and the text after it."""
    if data.startswith(_WIDE_MARKS) or b"\0" in data:
        raise Unreadable("it is UTF-16, UTF-32 or no text at all. Save it as UTF-8.")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Unreadable(f"it is not valid {encoding}. {fix}", line) from None
    if text.encode(encoding) != data:
        raise Unreadable(f"{encoding} would not write all of it back the same. Save it as UTF-8.")
    body = text.removeprefix("\ufeff")
    return text[: len(text) - len(body)], body


class Script:
    """A Python source file."""

    hidden_names: frozenset[str] = frozenset()

    def __init__(self, data: bytes) -> None:
        self._encoding = _declared_encoding(data)
        fix = "Save it as UTF-8, or declare its encoding in a `# coding:` comment."
        self._mark, text = decode(data, self._encoding, fix)
        self.lines = split_lines(text)
        self.remarks: list[Remark] = []

    def place(self, line: int) -> str:
        return str(line)

    def encode(self, lines: Sequence[str]) -> bytes:
        return (self._mark + "".join(lines)).encode(self._encoding)

    def diff(self, lines: Sequence[str], name: str) -> Iterator[str]:
        return unified_diff(self._mark + "".join(self.lines), self._mark + "".join(lines), name)


def _declared_encoding(data: bytes) -> str:
    # Only the declaration matters here: `decode` says better than `tokenize` what else is wrong.
    head = b"".join(line.rstrip() + b"\n" for line in data.splitlines()[:2])
    try:
        encoding, _ = tokenize.detect_encoding(
            io.BytesIO(head.decode("ascii", "ignore").encode()).readline
        )
        "".encode(encoding)
    except (SyntaxError, LookupError):
        raise Unreadable("its `# coding:` comment names no text encoding. Mend it.") from None
    return "utf-8" if data.startswith(codecs.BOM_UTF8) else encoding
