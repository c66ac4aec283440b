"""Read the JSON files of the benchmark, however an editor or a shell has saved them."""

import difflib
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any


class BadInput(ValueError):
    """A setting or a file that the user can put right."""


def unknown(what: str, name: Any, choices: Iterable[str]) -> BadInput:
    choices = list(choices)
    close = difflib.get_close_matches(str(name), choices, n=1)
    guess = f" Did you mean {close[0]!r}?" if close else ""
    return BadInput(f"unknown {what} {name!r}.{guess}\nChoose from: {', '.join(choices)}.")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"the key {key!r} is there twice")
        found[key] = value
    return found


def read_document(path: Path, version: int) -> dict[str, Any]:
    """Return the file's object, less its ``version``, which must be the given one if present."""
    try:
        # Given bytes, json detects UTF-8, UTF-16 and UTF-32, with a byte order mark or without.
        document = json.loads(path.read_bytes(), object_pairs_hook=_object)
    except OSError as error:
        raise BadInput(f"cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise BadInput(f"{path} is not UTF-8 text ({error}).\nSave it as UTF-8.") from None
    except json.JSONDecodeError as error:
        there = error.doc[error.pos :].partition("\n")[0][:30]
        raise BadInput(
            f"{path} is not valid JSON: {error}, at {repr(there) if there else 'the end'}.\n"
            "JSON has double quotes, no comments and no comma after a last item."
        ) from None
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise BadInput(f"{path} must hold one JSON object, in braces.")
    found = document.pop("version", version)
    if isinstance(found, bool) or found != version:
        raise BadInput(
            f"{path} has version {found!r}, but this pipe-adapter reads version {version}.\n"
            f'Write "version": {version}, or upgrade if a later pipe-adapter wrote the file.'
        )
    return document
