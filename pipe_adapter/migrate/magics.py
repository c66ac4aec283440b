"""Stand plain Python in for IPython's magics and shell escapes, line for line."""

import io
import re
import tokenize
from collections.abc import Sequence

#: Cell magics whose body is Python that runs in the notebook's own namespace.
_PYTHON_BODY = re.compile(r"\s*%%(time|timeit|capture|prun|debug)\b")
_COMMANDS = r"(?:cat|cd|conda|cp|ls|mkdir|mv|pip|rm|run) +(?!(?:and|if|in|is|or)\b)[\w~/$.\"']"
_MAGIC = re.compile(rf"(\s*)(?:([\w.,\s]+=\s*)[%!]|[%!?]|{_COMMANDS}|[\w.*]+\?+\s*$)")
_RUNS_CODE = re.compile(
    r"\s*(?:[\w.,\s]+=\s*)?%+(?:time|timeit|prun|debug|memit|lprun|store)\b(.*)"
)


def mask_magics(source: Sequence[str]) -> list[str]:
    """Return a cell's lines as Python, each with a line end."""
    code = [line if line.endswith(("\n", "\r")) else f"{line}\n" for line in source]
    first = next((line for line in code if line.strip()), "")
    if first.lstrip().startswith("%%") and not _PYTHON_BODY.match(first):
        return ["\n"] * len(code)
    continued = False
    for index, line in enumerate(source):
        magic = _MAGIC.match(line)
        if continued:
            code[index] = "\n"
        elif magic and _is_complete(code[:index]):
            code[index] = f"{magic[1]}{magic[2] or ''}...\n"
        else:
            continue
        continued = line.rstrip().endswith("\\")
    return code


def _is_complete(lines: Sequence[str]) -> bool:
    """Whether a new statement starts next, and not more of a string or a long expression."""
    try:
        list(tokenize.generate_tokens(io.StringIO("".join(lines), newline=None).readline))
    except (tokenize.TokenError, SyntaxError):
        return False
    return True


def hidden_names(source: Sequence[str], code: Sequence[str]) -> set[str]:
    """The names that a cell's magics may use, as in ``%timeit model(x)``."""
    masked = [old for old, new in zip(source, code, strict=True) if old.rstrip() != new.rstrip()]
    statements = [match[1] for match in map(_RUNS_CODE.match, masked) if match]
    statements += [field for line in masked for field in re.findall(r"\{(.*?)\}", line)]
    return {name for text in statements for name in re.findall(r"(?<![\w.])\w+", text)}
