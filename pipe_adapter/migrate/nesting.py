"""Estimate how deep a source's syntax tree is, without the recursion that parsing it takes.

LibCST nests each ``elif``, and each link of a chain such as ``a or b or c``, in the one before. Its
parser has no limit, so a long enough chain overflows the stack and ends the process.
"""

import io
import tokenize
from contextlib import suppress

from pipe_adapter.migrate.report import Unreadable

#: Far below what crashes LibCST's parser, and above what Python's recursion limit lets it visit.
_MAX_DEPTH = 2000


def check_depth(text: str) -> None:
    """Raise :class:`Unreadable` if ``text`` is not safe to hand to LibCST's parser."""
    if _deepest(text)[0] > _MAX_DEPTH:
        raise too_deep(text)


def too_deep(text: str) -> Unreadable:
    """Return the error for a source that is nested too deeply, at its deepest line."""
    return Unreadable(
        "it is nested too deeply to read. Shorten the elif chain or the expression here.",
        _deepest(text)[1],
    )


def _deepest(text: str) -> tuple[int, int]:
    """Return an upper estimate of the depth, and the line that reaches it."""
    # For each open block, the length of its current elif chain. For the statement and each of its
    # open brackets, the number of tokens since the last comma.
    elifs, tokens = [0], [0]
    deepest = (0, 1)
    with suppress(tokenize.TokenError, SyntaxError):  # LibCST parses nothing of such a file.
        for kind, word, (line, _), _, _ in tokenize.generate_tokens(io.StringIO(text).readline):
            if kind == tokenize.INDENT:
                elifs.append(0)
            elif kind == tokenize.DEDENT:
                elifs.pop()
            elif kind == tokenize.NEWLINE or word == ";":
                tokens = [0]
            elif word == ",":
                tokens[-1] = 1
            elif word in (")", "]", "}") and len(tokens) > 1:
                tokens.pop()
            elif kind not in (tokenize.NL, tokenize.COMMENT):
                if tokens == [0] and word != "else":
                    elifs[-1] = elifs[-1] + 1 if word == "elif" else 0
                tokens[-1] += 1
                if word in ("(", "[", "{"):
                    tokens.append(0)
                if (depth := sum(elifs) + sum(tokens)) > deepest[0]:
                    deepest = depth, line
                if depth > _MAX_DEPTH:
                    break
    return deepest
