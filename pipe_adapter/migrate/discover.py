"""Find the user's own source files, and read one."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path

from pipe_adapter.migrate.documents import Document, Script
from pipe_adapter.migrate.notebook import Notebook

_SUFFIXES = (".py", ".pyi", ".pyw", ".ipynb")
_FOREIGN_NAMES = ("__pycache__", "dist-packages", "node_modules", "site-packages")
#: What a virtual environment, a conda environment or a copy of an old library has in it.
_FOREIGN_MARKS = ("pyvenv.cfg", "conda-meta", "bin/activate", "Scripts/activate")
_OLD_LIBRARIES = {"fairscale": "nn/pipe/pipe.py", "torchgpipe": "gpipe.py"}


def is_source(path: Path) -> bool:
    return (
        path.suffix.lower() in _SUFFIXES and not path.name.startswith(".") and os.path.isfile(path)
    )


def _is_foreign(folder: Path) -> bool:
    marks = [*_FOREIGN_MARKS, *filter(None, [_OLD_LIBRARIES.get(folder.name)])]
    hidden = folder.name.startswith(".") or folder.name in _FOREIGN_NAMES
    return hidden or any(os.path.exists(folder / mark) for mark in marks)


def sources_in(folder: Path, on_error: Callable[[OSError], None] | None = None) -> Iterator[Path]:
    """Yield the source files under a folder, in order. Links to folders are not followed."""
    for parent, folders, files in os.walk(folder, onerror=on_error):
        folders[:] = sorted(name for name in folders if not _is_foreign(Path(parent, name)))
        yield from filter(is_source, (Path(parent, name) for name in sorted(files)))


def load(path: Path, data: bytes) -> Document:
    """Read a file's content. Raises :class:`Unreadable`."""
    return Notebook(data) if path.suffix.lower() == ".ipynb" else Script(data)
