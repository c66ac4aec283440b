"""Find where a file names the old libraries, and look each name up in the table."""

import re
from typing import NamedTuple

import libcst as cst

from pipe_adapter.compat.names import (
    INTERNAL,
    MANY_PROCESSES,
    NAMES,
    ROOTS,
    Refused,
    Served,
    is_replaced,
)
from pipe_adapter.migrate.flow import Flow
from pipe_adapter.migrate.program import Node, root_of
from pipe_adapter.migrate.report import Remark

_MENTION = re.compile(
    r"torchgpipe|\._?pipeline\b|torch\.distributed\s+import\b[^)=]*\b_?pipeline\b"
)
_OLD_PIPE = re.compile(
    r"\b(?:from|import)\s+torchgpipe\b|torchgpipe\.\w*[A-Z]|distributed\._?pipeline\b"
    r"|fairscale\.nn(?:\.[Pp]ipe\b|\s+import\b.*[Pp]ipe\b)"
)
_IMPORT = re.compile(r"(?:^|;)[ \t]*(?:from [\w.]+ )?import .*", re.MULTILINE)
_REFUSED_STYLES = ("AsyncSchedule", "MultiProcess")
_SEE = "Import what you need from pipe_adapter or pipe_adapter.compat instead."
_LOOKS_UP = re.compile(r"import_module|__import__|find_spec|importorskip|\bpatch\b")


class Reference(NamedTuple):
    """An expression that is an old name: ``Pipe``, say, or ``fairscale.nn.Pipe``."""

    node: Node
    #: More than one if the name is imported in several ways, as in ``try`` and ``except``.
    targets: frozenset[Served]


def mentions_old_pipe(text: str) -> bool:
    """A quick test that spares most files the analysis. If it fails, nothing is to migrate."""
    if "fairscale" in text and any(name in text for name in ("pipe", *NAMES["fairscale.nn"])):
        return True
    return _MENTION.search(text) is not None


def names_old_library(text: str) -> bool:
    """For code that is not parsed, since it is in a magic or a string."""
    return _OLD_PIPE.search(_with_line_ends(text)) is not None


def _with_line_ends(text: str) -> str:
    return re.sub(r"\\[nr]", "\n", text)


def look_up(path: str) -> Served | Refused | None:
    """Return the stand-in or the advice for an old name, and None for any other path."""
    if _is_listed(path):
        module, _, name = path.rpartition(".")
        return NAMES[module][name]
    if is_replaced(path) and path not in NAMES:
        return Refused(INTERNAL)
    return None


def is_old_module(path: str) -> bool:
    return path in NAMES and is_replaced(path)


def refusal(path: str, refused: Refused) -> str:
    return f"{path} has no stand-in. {refused.advice}"


def find_references(flow: Flow) -> tuple[list[Reference], list[Remark]]:
    """List the expressions that can be rewritten, and explain the old names that cannot."""
    references, remarks = [], []
    for name in flow.program.reads():
        node = _old_name_at(flow, name)
        paths = flow.paths(node)
        if not flow.program.bindings(name):  # A star import gives only the names that exist.
            paths = set(filter(_is_listed, paths))
        if message := _obstacle(flow, node, paths):
            remarks.append(Remark(flow.program.line(node), message, todo=True))
        elif targets := frozenset(t for t in map(look_up, paths) if isinstance(t, Served)):
            references.append(Reference(node, targets))
            member = flow.attribute_of(node)
            if member and member.attr.value in _REFUSED_STYLES:
                message = refusal(flow.program.text(member), MANY_PROCESSES)
                remarks.append(Remark(flow.program.line(node), message, todo=True))
    return references, remarks + _quoted_paths(flow) + _quoted_imports(flow)


def _is_listed(path: str) -> bool:
    module, _, name = path.rpartition(".")
    return name in NAMES.get(module, ())


def _obstacle(flow: Flow, node: Node, paths: set[str]) -> str | None:
    """Say why an expression that may be any of ``paths`` cannot be rewritten."""
    if flow.program.bindings(node) and any(map(look_up, paths)):
        return None  # The name stays, and its import is rewritten or reported.
    targets = {look_up(path) for path in paths}
    for path in sorted(paths):
        target = look_up(path)
        if isinstance(target, Refused):
            return refusal(path, target)
        if target is None and _hides_old_names(flow, node, path):
            return f"the module {path} is used as a value, which cannot be followed. {_SEE}"
    if not isinstance(node, cst.Attribute) or not any(targets):
        return None
    bindings = flow.program.bindings(root_of(node))
    if len(targets) > 1 or not bindings or not all(_is_import(flow, b) for b in bindings):
        return f"{flow.program.text(node)} may mean several things. {_SEE}"
    if not all(_is_import(flow, b) for b in flow.program.all_bindings("pipe_adapter", node)):
        return "a variable named pipe_adapter hides the package. Rename it."
    return None


def _is_import(flow: Flow, binding: Node) -> bool:
    """Whether a binding is an import, or the ``name = None`` that follows a failed one."""
    values = [flow.path(origin) for origin in flow.origins(binding)]
    return isinstance(binding, cst.ImportAlias) or values == ["None"]


def _old_name_at(flow: Flow, node: Node) -> Node:
    """Go from ``a`` along ``a.b.c.d`` for as long as that is a module on the way to an old name."""
    while attribute := flow.attribute_of(node):
        paths = flow.paths(node)
        # `skip.skippable` is a function and also a module.
        inside = any(map(_is_listed, flow.paths(attribute)))
        if not inside and (not any(map(_leads_on, paths)) or any(map(look_up, paths))):
            break
        node = attribute
    return node


def _leads_on(path: str) -> bool:
    return path in NAMES or any(root.startswith(f"{path}.") for root in ROOTS)


def _hides_old_names(flow: Flow, node: Node, path: str) -> bool:
    if is_old_module(path):
        return True
    if not path.startswith("fairscale") or not _leads_on(path):
        return False
    # The rest of fairscale is none of our business, so look for a sign that Pipe is meant.
    attributes = filter(None, map(flow.attribute_of, flow.uses(node)))
    if any(attribute.attr.value in ("Pipe", "nn", "pipe") for attribute in attributes):
        return True
    call = flow.program.enclosing(node, cst.Call)
    return bool(call and flow.passed_to(node) == "getattr" and "Pipe" in flow.program.text(call))


def _quoted_paths(flow: Flow) -> list[Remark]:
    remarks = []
    for string in flow.program.find(cst.SimpleString):
        path = _with_line_ends(string.raw_value).strip()
        if not re.fullmatch(r"[\w.]+", path) or not (is_replaced(path) or look_up(path)):
            continue
        # A bare "torchgpipe" is more often a flag's value or a requirement than an import.
        call = flow.program.enclosing(string, cst.Call) or string
        if "." in path or _LOOKS_UP.search(flow.program.text(call).partition(path)[0]):
            message = f"a string names {path}, and strings are not rewritten. {_SEE}"
            remarks.append(Remark(flow.program.line(string), message, todo=True))
    return remarks


def _quoted_imports(flow: Flow) -> list[Remark]:
    """Old imports in code that is written out or run later. A docstring runs nowhere."""
    program = flow.program
    texts: dict[Node, str] = {s: s.raw_value for s in program.find(cst.SimpleString)}
    texts |= {part: part.value for part in program.find(cst.FormattedStringText)}
    message = f"a string holds an old import, and strings are not rewritten. {_SEE}"
    return [
        Remark(program.line(node), message, todo=True)
        for node, text in texts.items()
        if not isinstance(program.parent(node), cst.Expr)
        and any(map(names_old_library, _IMPORT.findall(_with_line_ends(text))))
    ]
