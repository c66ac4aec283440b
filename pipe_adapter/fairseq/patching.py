"""Put a fix around one of fairseq's functions, if that function is what the fix was written for."""

import ast
import functools
import inspect
import textwrap
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any

from pipe_adapter.compat.imports import replace

Original = Callable[..., Any]


class MismatchError(Exception):
    """fairseq's code is not what a fix expects. The message says how."""


@dataclass(frozen=True)
class Fix:
    """Calls to ``target`` go to ``function(original, *its_arguments)``.

    The parameters that ``function`` names must be the first ones of the original. A fix that takes
    the original's place must also know its body, so it gives that body's ``fingerprint``.
    """

    target: str  # As in "module:Class.method".
    function: Callable[..., Any]
    fingerprint: str | None = None

    def apply(self, undo: ExitStack) -> None:
        module, _, path = self.target.partition(":")
        holder, _, name = path.rpartition(".")
        try:
            owner = resolve_name(f"{module}:{holder}")
            found = inspect.getattr_static(owner, name)
        except (ImportError, AttributeError):
            raise MismatchError(f"{self.target} is missing") from None
        original = found.__func__ if isinstance(found, classmethod) else found
        self._check(original)

        @functools.wraps(original)
        def fixed(*args: Any, **kwargs: Any) -> Any:
            return self.function(original, *args, **kwargs)

        replace(owner, name, classmethod(fixed) if isinstance(found, classmethod) else fixed, undo)

    def _check(self, original: Original) -> None:
        wanted, actual = _named_parameters(self.function)[1:], _named_parameters(original)
        if actual[: len(wanted)] != wanted:
            raise MismatchError(
                f"{self.target} takes ({', '.join(actual)}), not ({', '.join(wanted)})"
            )
        if self.fingerprint is not None and fingerprint(original) != self.fingerprint:
            raise MismatchError(f"the code of {self.target} has been changed")


def fingerprint(function: Original) -> str | None:
    """A digest of the code, less its comments and layout. None if there is no source."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except OSError:
        return None
    words = [
        getattr(node, "id", None) or getattr(node, "attr", None) or type(node).__name__
        for node in ast.walk(tree)
    ]
    return f"{zlib.crc32(' '.join(words).encode()):08x}"


def _named_parameters(function: Original) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
