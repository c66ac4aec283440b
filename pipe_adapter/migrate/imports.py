"""Point imports and dotted names at the stand-ins, and drop the imports that this leaves idle."""

import builtins
from collections import defaultdict
from collections.abc import Collection, Sequence

import libcst as cst

from pipe_adapter.compat.names import NAMES, Refused, Served, is_replaced
from pipe_adapter.migrate.editor import Editor
from pipe_adapter.migrate.flow import Flow
from pipe_adapter.migrate.program import Node, root_of
from pipe_adapter.migrate.references import Reference, is_old_module, look_up, refusal
from pipe_adapter.migrate.report import Remark

NATIVE = Served("pipe_adapter", "Pipe")


def _spell(name: str, local: str) -> str:
    return name if name == local else f"{name} as {local}"


def _local_name(alias: cst.ImportAlias) -> str:
    return alias.evaluated_alias or alias.evaluated_name.partition(".")[0]


class ImportRewriter:
    """Runs after every other change, since those decide which imports are still needed."""

    def __init__(self, flow: Flow, editor: Editor, native: Collection[Served]) -> None:
        self.flow, self.program, self.editor = flow, flow.program, editor
        self._native = native
        self._remarks: list[Remark] = []
        #: For an import statement, the modules that rewritten dotted names need beside it.
        self._needs: dict[Node, set[str]] = defaultdict(set)

    def rewrite(self, references: Sequence[Reference]) -> list[Remark]:
        for reference in references:
            if isinstance(reference.node, cst.Attribute):
                self._rewrite_dotted(reference)
        for alias in self.program.find(cst.ImportAlias):
            path = self.flow.imported_path(alias)
            if isinstance(target := look_up(path), Refused):
                self._todo(alias, refusal(path, target))
        for plain in self.program.find(cst.Import):
            self._rewrite_import(plain)
        for statement in self.program.find(cst.ImportFrom):
            if isinstance(statement.names, cst.ImportStar):
                self._rewrite_star(statement)
            else:
                self._rewrite_from(statement, statement.names)
        return self._remarks

    def _target(self, served: Served) -> Served:
        return NATIVE if served in self._native else served

    def _todo(self, node: Node, message: str) -> None:
        self._remarks.append(Remark(self.program.line(node), message, todo=True))

    def _rewrite_dotted(self, reference: Reference) -> None:
        [served] = reference.targets
        module, name = self._target(served)
        self.editor.replace(reference.node, f"{module}.{name}")
        for alias in self.program.bindings(root_of(reference.node)):
            self._needs[self.program.parent(alias)].add(module)

    def _rewrite_import(self, statement: cst.Import) -> None:
        before = [self.program.text(alias) for alias in statement.names]
        after = []
        for alias, text in zip(statement.names, before, strict=True):
            path = alias.evaluated_name
            if alias.asname is None and is_old_module(path) and not self._needs_old_module(alias):
                after += self._parent_import(alias)
            elif not self._is_idle(alias):
                after.append(text)
        kept = [f"import {', '.join(dict.fromkeys(after))}"] if after else []
        self._finish(statement, None if after == before else kept)

    def _needs_old_module(self, alias: cst.ImportAlias) -> bool:
        """Whether a name that was not rewritten still goes through ``import a.b.c``."""
        for name in self._readers(alias):
            paths = self.flow.paths(self.flow.outermost(name))
            if self.editor.survives(name) and any(map(is_replaced, paths)):
                return True
        return is_replaced(_local_name(alias)) and _local_name(alias) in self.program.pinned

    def _parent_import(self, alias: cst.ImportAlias) -> list[str]:
        """``import torch.distributed.pipeline`` also binds ``torch``, which may be in use."""
        path, local = alias.evaluated_name, _local_name(alias)
        while is_replaced(path):
            path = path.rpartition(".")[0]
        line = self.program.parent(self.program.parent(alias))
        imported_above = any(
            isinstance(other, cst.ImportAlias)
            and other.evaluated_name == local
            and self.program.start(other) < self.program.start(alias)
            and self.program.parent(self.program.parent(self.program.parent(other)))
            is self.program.parent(line)
            for other in self.program.all_bindings(local, alias)
        )
        return [path] if path and self._is_used(alias) and not imported_above else []

    def _rewrite_from(self, statement: cst.ImportFrom, aliases: Sequence[cst.ImportAlias]) -> None:
        source = self.flow.source_module(statement)
        groups: dict[str, list[str]] = defaultdict(list)
        for alias in aliases:
            path = self.flow.imported_path(alias)
            target = look_up(path)
            if isinstance(target, Served):
                module, name = self._target(target)
                groups[module].append(_spell(name, _local_name(alias)))
            elif not self._is_idle(alias):
                groups[source].append(_spell(alias.evaluated_name, _local_name(alias)))
        if len(groups.get(source, ())) == len(aliases):
            self._finish(statement, None)
        elif [len(names) for names in groups.values()] == [len(aliases)] and statement.module:
            # All go to one module, so the statement can keep its layout.
            [(module, names)] = groups.items()
            self.editor.replace(statement.module, module)
            for alias, name in zip(aliases, names, strict=True):
                self.editor.replace(alias, name)
            self._finish(statement, None)
        else:
            self._finish(statement, _from_imports(groups, last=source))

    def _rewrite_star(self, statement: cst.ImportFrom) -> None:
        source = self.flow.source_module(statement)
        if source not in NAMES:
            if isinstance(target := look_up(source), Refused):
                self._todo(statement, refusal(source, target))
            return
        free = {name.value for name in self.program.reads() if not self.program.bindings(name)}
        free -= {*dir(builtins), "__file__"}
        wanted = NAMES[source].keys() if self.program.outside.sees_all else self.program.pinned
        groups: dict[str, list[str]] = defaultdict(list)
        for local, served in NAMES[source].items():
            exported = local in wanted and not self.program.all_bindings(local, statement)
            if isinstance(served, Served) and (local in free or exported) and local[0] != "_":
                module, name = self._target(served)
                groups[module].append(_spell(name, local))
                free.discard(local)
        # The star stays if the file may take a name from it that has no stand-in.
        if is_old_module(source):
            needed = not free.isdisjoint(NAMES[source])
        else:
            needed = bool(free) or self.program.outside.sees_all
        if groups or (is_old_module(source) and not needed):
            self._finish(statement, [self.program.text(statement)] * needed + _from_imports(groups))

    def _finish(self, statement: Node, replacement: list[str] | None) -> None:
        """Replace the statement, or keep it for None, and add the imports that go beside it."""
        needs = [f"import {module}" for module in sorted(self._needs[statement])]
        if replacement is None:
            self.editor.insert_statements(statement, needs)
        else:
            self.editor.replace_statement(statement, needs + replacement)

    def _readers(self, alias: cst.ImportAlias) -> list[cst.Name]:
        """All reads of the variable: ``import a.b`` and ``import a.c`` both serve every ``a``."""
        local = _local_name(alias)
        names = [name for name in self.program.reads() if name.value == local]
        return [name for name in names if alias in self.program.all_bindings(local, name)]

    def _is_used(self, alias: cst.ImportAlias) -> bool:
        pinned = _local_name(alias) in self.program.pinned
        return pinned or any(map(self.editor.survives, self._readers(alias)))

    def _is_idle(self, alias: cst.ImportAlias) -> bool:
        """Whether an import can go. One that was idle before stays, unless it is an old module."""
        path = self.flow.imported_path(alias)
        if isinstance(look_up(path), Refused):
            return False
        if not self._is_used(alias):
            return is_replaced(path) or bool(self._readers(alias))
        if is_replaced(path) and _local_name(alias) in self.program.pinned:
            advice = "Import the names in it from pipe_adapter or pipe_adapter.compat there."
            self._todo(alias, f"the module {path} is used from elsewhere. {advice}")
        return False


def _from_imports(groups: dict[str, list[str]], last: str = "") -> list[str]:
    """The old module's statement comes last, where a trailing comment stays with it."""
    modules = sorted(groups, key=lambda module: (module == last, module))
    return [f"from {module} import {', '.join(groups[module])}" for module in modules]
