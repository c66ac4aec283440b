"""What the files around one file do with it.

A module is known by the last part of its name alone, since ``sys.path`` is unknown. That may find
too many importers, which errs on the safe side.
"""

import ast
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from pipe_adapter.migrate.discover import is_source, load, sources_in
from pipe_adapter.migrate.program import Outside, quick_parse
from pipe_adapter.migrate.report import Unreadable
from pipe_adapter.migrate.rewrite import joined

_ALL = "*"
_IMPORT = re.compile(
    r"import[ \t]*\((?:#.*|[^)#])*|from[ \t.][\w. \t]*?(?=\bimport\b)|import[ \t].*"
)
_LOADER = re.compile(r"(?:import_module|__import__|run_path|run_module|%run)\b\(?\s*.*")
_RPC = re.compile(r"\brpc\b|RRef|RemoteModule|DistributedOptimizer|distributed\.autograd")
_NEEDS_NO_RPC = sys.stdlib_module_names | {
    *("fairscale", "pipe_adapter", "torch", "torchaudio", "torchgpipe", "torchtext", "torchvision"),
    *("IPython", "PIL", "click", "datasets", "einops", "matplotlib", "numpy", "pandas", "pytest"),
    *("scipy", "sklearn", "tensorboard", "timm", "tqdm", "transformers", "wandb", "yaml"),
}


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


class _File:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.name = path.parent.name if path.stem == "__init__" else path.stem

    @cached_property
    def _data(self) -> bytes:
        try:
            return self.path.read_bytes()
        except OSError:
            return b""

    @cached_property
    def text(self) -> str:
        try:
            return joined(load(self.path, self._data).lines)
        except Unreadable:
            return self._data.decode("latin-1")

    @cached_property
    def nodes(self) -> list[ast.AST] | None:
        tree = quick_parse(self.text)
        return list(ast.walk(tree)) if tree else None

    @cached_property
    def imports(self) -> list[tuple[str, str]]:
        """The dotted path and the local name of each import. A relative path starts with a dot."""
        found = []
        for node in self.nodes or ():
            if isinstance(node, ast.Import):
                found += [(a.name, a.asname or a.name.rpartition(".")[2]) for a in node.names]
            elif isinstance(node, ast.ImportFrom):
                source = "." * node.level + (node.module or "")
                found += [(f"{source}.{a.name}", a.asname or a.name) for a in node.names]
        return found

    @cached_property
    def _maybe_imported(self) -> set[str]:
        """A quick superset of the modules that it imports, which spares parsing most files."""
        return _words(" ".join(_IMPORT.findall(self.text.replace("\\\n", " "))))

    @cached_property
    def _loaded_by_name(self) -> set[str]:
        return _words(" ".join(_LOADER.findall(self._data.decode(errors="replace"))))

    def takes_from(self, module: str) -> set[str] | None:
        """The global names of a module that this file may use, or None if it does not load it."""
        if module not in self._maybe_imported and module not in self._loaded_by_name:
            return None
        if module in self._loaded_by_name or self.nodes is None:
            return _words(self.text) | {_ALL}
        names, loads = set(), False
        for path, local in self.imports:
            *packages, last = path.split(".")
            loads |= module in (*packages, last)
            if packages[-1:] == [module]:
                own = {name for _, name in self.imports}
                names |= {last} | (_words(self.text) - own if last == _ALL else set())
            if module in (*packages, last):
                names |= self._attributes(local if last == module else module)
        return names if loads else None

    def _attributes(self, local: str) -> set[str]:
        """The attributes taken of a variable. If it is passed around, that may be any name."""
        nodes = self.nodes or []
        taken = [
            node
            for node in nodes
            if isinstance(node, ast.Attribute)
            and local in (getattr(node.value, "id", None), getattr(node.value, "attr", None))
        ]
        bound = any(name == local for _, name in self.imports)
        reads = {node for node in nodes if isinstance(node, ast.Name) and node.id == local}
        if bound and not reads <= {node.value for node in taken}:
            return {_ALL}
        return {node.attr for node in taken}


class Project:
    """The files to migrate, with those that lie beside them or in the same package."""

    def __init__(self, paths: Iterable[Path]) -> None:
        given = dict.fromkeys(path.resolve() for path in paths)
        tops = dict.fromkeys(map(_top_package, dict.fromkeys(path.parent for path in given)))
        near = [path for top in tops for path in _neighbours(top)]
        self._files = {path: _File(path) for path in (*given, *near)}

    def outside(self, path: Path) -> Outside:
        file = self._files[path.resolve()]
        names = frozenset().union(*self._importers(file).values())
        # An `__init__` is there to be imported, also by code that is not at hand.
        return Outside(names, _ALL in names or path.stem == "__init__", self._rpc_doubt(file))

    def _importers(self, file: _File) -> dict[_File, set[str]]:
        others = (other for other in self._files.values() if other is not file)
        taken = {other: other.takes_from(file.name) for other in others}
        return {other: names for other, names in taken.items() if names is not None}

    def _imported(self, file: _File) -> list[_File]:
        theirs = [path for path, _ in file.imports if path.partition(".")[0] not in _NEEDS_NO_RPC]
        parts = {part for path in theirs for part in path.split(".")}
        return [other for other in self._files.values() if other.name in parts]

    def _rpc_doubt(self, file: _File) -> str | None:
        """Look at all the code that may run in one process with this file."""
        if "init_rpc" not in file.text:
            return None
        together = [file]
        for member in together:
            together += [other for other in self._importers(member) if other not in together]
        for member in together:
            together += [other for other in self._imported(member) if other not in together]
        local = {name for f in self._files.values() for name in (f.name, f.path.parent.name)}
        for member in together:
            if member is not file and _RPC.search(member.text):
                return f"{member.path.name} may use RPC too"
            if member.nodes is None:
                return f"what {member.path.name} imports cannot be told"
            for path, _ in member.imports:
                package = path.partition(".")[0]
                if package and package not in _NEEDS_NO_RPC and package not in local:
                    return f"it cannot be told whether {package} uses RPC"
        return None


def _is_package(folder: Path) -> bool:
    return is_source(folder / "__init__.py")


def _top_package(folder: Path) -> Path:
    while _is_package(folder) and folder != folder.parent and _is_package(folder.parent):
        folder = folder.parent
    return folder


def _neighbours(folder: Path) -> Iterator[Path]:
    """The files in a folder. For a package, also those below it and the scripts beside it."""
    if _is_package(folder):
        yield from sources_in(folder)
        folder = folder.parent
    with suppress(OSError):
        yield from filter(is_source, sorted(folder.iterdir()))
