"""One parsed file: its tree, its positions, and what each name may be bound to."""

import ast
import math
import re
import symtable
import sys
import warnings
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import libcst as cst
from libcst import metadata

from pipe_adapter.migrate.nesting import check_depth, too_deep
from pipe_adapter.migrate.report import Unreadable
from pipe_adapter.migrate.scopes import LinearScopeProvider

Node = cst.CSTNode
N = TypeVar("N", bound=Node)
#: A line counted from 1, and a column counted from 0.
Point = tuple[int, int]

_ASSIGNMENTS = (cst.Assign, cst.AnnAssign, cst.AugAssign)
_RUNS_LATER = (cst.FunctionDef, cst.Lambda, cst.GeneratorExp)
_LOOPS = (cst.For, cst.While, cst.BaseComp)


@dataclass(frozen=True)
class Outside:
    """What code that is not in this tree does with it."""

    #: The global names that it uses.
    names: frozenset[str] = frozenset()
    #: Whether it may use any other as well.
    sees_all: bool = False
    #: Why it may need RPC, if it may.
    rpc_doubt: str | None = None


def parse(text: str) -> cst.Module:
    try:
        check_depth(text)
        _python_tree(text)  # Python allows fewer brackets than that check does.
        return cst.parse_module(text)
    except cst.ParserSyntaxError as error:
        line = min(error.raw_line, text.rstrip().count("\n") + 1)
        raise Unreadable("it does not parse as Python 3. Mend the syntax.", line) from None
    except cst.CSTValidationError as error:
        raise Unreadable(f"it does not parse as Python 3: {error} Mend the syntax.") from None


def quick_parse(text: str) -> ast.Module | None:
    """Parse with Python's own parser, which is many times faster than LibCST."""
    with suppress(Unreadable):
        return _python_tree(text)
    return None


def _python_tree(text: str) -> ast.Module | None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            if sys.version_info < (3, 11):  # There `ast.parse` checks no depth, and may crash.
                with suppress(SyntaxError):
                    symtable.symtable(text, "<source>", "exec")
            return ast.parse(text)
        except (MemoryError, RecursionError):
            raise too_deep(text) from None
        except (SyntaxError, ValueError) as error:
            if "too many" in str(error):  # Brackets, or levels of indentation.
                raise too_deep(text) from None
            return None


class _Index(cst.CSTVisitor):
    """Lists the nodes in source order, so that those inside any one of them are a slice."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.parents: dict[Node, Node] = {}
        self.slices: dict[Node, slice] = {}
        self.by_kind: dict[type, list[Any]] = defaultdict(list)
        self._open: list[int] = []

    def on_visit(self, node: Node) -> bool:
        if self._open:
            self.parents[node] = self.nodes[self._open[-1]]
        self._open.append(len(self.nodes))
        self.nodes.append(node)
        self.by_kind[type(node)].append(node)
        return True

    def on_leave(self, original_node: Node) -> None:
        self.slices[original_node] = slice(self._open.pop(), len(self.nodes))


@dataclass
class _Variable:
    """One name in one scope. Each list of bindings is in the order in which they take effect."""

    assignments: list[metadata.Assignment]
    bindings: list[Node]
    local: list[Node] = field(default_factory=list)
    #: A binding under ``global`` or ``nonlocal`` may run at any time.
    remote: list[Node] = field(default_factory=list)
    #: The local ones, by the block whose later statements cannot run without them.
    sure: dict[Node | None, list[Node]] = field(default_factory=dict)


def root_of(node: Node) -> Node:
    """Return ``a`` for ``a.b.c``."""
    while isinstance(node, cst.Attribute):
        node = node.value
    return node


class Program:
    """A *binding* is the node that gives a name a value: a target, parameter, def or import."""

    def __init__(self, text: str, outside: Outside) -> None:
        self.module = parse(text)
        self.lines = text.split("\n")
        self.outside = outside
        # This visit comes first because it recurses deeper than the one for positions, which
        # would turn a RecursionError into a KeyError.
        self._index = _Index()
        self.module.visit(self._index)
        wrapper = metadata.MetadataWrapper(self.module, unsafe_skip_copy=True)
        self._spans = wrapper.resolve(metadata.PositionProvider)
        self._scopes = wrapper.resolve(LinearScopeProvider)
        self._variables: dict[tuple[metadata.Scope, str], _Variable] = {}

        scopes = {scope for scope in self._scopes.values() if scope is not None}
        accesses = {root_of(a.node): a.scope for scope in scopes for a in scope.accesses}
        self._reads = {name: accesses[name] for name in self.find(cst.Name) if name in accesses}
        self._bindings = {name: self._reaching(name) for name in self._reads}
        self._readers: dict[Node, list[cst.Name]] = defaultdict(list)
        for name, bindings in self._bindings.items():
            for binding in bindings:
                self._readers[binding].append(name)

        for update in self.find(cst.AugAssign):  # `layers += more` reads before it binds.
            if isinstance(update.target, cst.Name):
                for binding in self._reaching(update.target):
                    self._readers[binding].append(update.target)

        quoted: list[Node] = [text for text in accesses if isinstance(text, cst.BaseString)]
        quoted += [
            statement
            for statement in (*self.find(cst.Assign), *self.find(cst.AugAssign))
            if self.text(statement).startswith("__all__")
        ]
        #: Names that are used where no rewrite reaches: other files, ``__all__``, quoted types.
        self.pinned = outside.names.union(*(re.findall(r"\w+", self.text(q)) for q in quoted))

    def inside(self, node: Node) -> list[Node]:
        """A node and everything in it, in source order."""
        return self._index.nodes[self._index.slices[node]]

    def find(self, kind: type[N], within: Node | None = None) -> list[N]:
        if within is not None:
            return [node for node in self.inside(within) if type(node) is kind]
        return list(self._index.by_kind[kind])

    def parent(self, node: Node) -> Node:
        return self._index.parents[node]

    def ancestors(self, node: Node) -> Iterator[Node]:
        while node is not self.module:
            node = self.parent(node)
            yield node

    def enclosing(self, node: Node, kind: type[N]) -> N | None:
        return next((outer for outer in self.ancestors(node) if isinstance(outer, kind)), None)

    def start(self, node: Node) -> Point:
        position = self._spans[node].start
        return position.line, position.column

    def end(self, node: Node) -> Point:
        position = self._spans[node].end
        return position.line, position.column

    def line(self, node: Node) -> int:
        return self.start(node)[0]

    def between(self, start: Point, end: Point) -> str:
        *whole, last = self.lines[start[0] - 1 : end[0]]
        return "\n".join([*whole, last[: end[1]]])[start[1] :]

    def text(self, node: Node) -> str:
        return self.between(self.start(node), self.end(node))

    def reads(self) -> list[cst.Name]:
        """Every name that is looked up, in source order."""
        return list(self._reads)

    def bindings(self, name: Node) -> list[Node]:
        """The bindings whose value ``name`` may read. A builtin has none."""
        return self._bindings.get(name, []) if isinstance(name, cst.Name) else []

    def readers(self, binding: Node) -> list[cst.Name]:
        """The names that may read the value of ``binding``."""
        return self._readers.get(binding, [])

    def all_bindings(self, name: str, at: Node) -> list[Node]:
        """Every binding of the variable that ``name`` means at a node, reaching or not."""
        return self._variable(name, at).bindings

    def is_exposed(self, name: cst.Name) -> bool:
        """Whether this variable may be read by code that cannot be followed."""
        for assignment in self._variable(name.value, name).assignments:
            if isinstance(assignment.scope, metadata.ClassScope):
                return True
            if isinstance(assignment.scope, metadata.GlobalScope):
                return self.outside.sees_all or name.value in self.pinned
        return False

    def _variable(self, name: str, at: Node) -> _Variable:
        scopes = (self._scopes.get(node) for node in (at, *self.ancestors(at)))
        scope = next(scope for scope in scopes if scope is not None)
        if (scope, name) not in self._variables:
            self._variables[scope, name] = self._new_variable(scope, name)
        return self._variables[scope, name]

    def _new_variable(self, scope: metadata.Scope, name: str) -> _Variable:
        # Until a class binds a name, it sees the outer one.
        seen = scope[name] | (
            scope.parent[name] if isinstance(scope, metadata.ClassScope) else set()
        )
        found = [item for item in seen if isinstance(item, metadata.Assignment)]
        found.sort(key=lambda assignment: self.start(self._binding(assignment)))
        variable = _Variable(found, list(map(self._binding, found)))
        for assignment in sorted(found, key=lambda a: self._time(self._binding(a))):
            binding = self._binding(assignment)
            if self._scopes.get(assignment.node) is assignment.scope:
                variable.local.append(binding)
                variable.sure.setdefault(self._block(binding), []).append(binding)
            else:
                variable.remote.append(binding)
        return variable

    def _binding(self, assignment: metadata.Assignment) -> Node:
        if isinstance(assignment, metadata.ImportAssignment):
            return self.enclosing(assignment.as_name, cst.ImportAlias) or assignment.node
        return assignment.node

    def _reaching(self, name: cst.Name) -> list[Node]:
        """Drop the bindings that are surely overwritten before ``name`` is read, or come after.

        Old scripts say ``model = Pipe(model)``, so one variable holds two kinds of value.
        """
        variable = self._variable(name.value, name)
        if len(variable.bindings) < 2:
            return variable.bindings
        path, sure = list(self.ancestors(name)), []
        for block in path:
            bindings = variable.sure.get(block, [])
            if earlier := bisect_right(bindings, self.start(name), key=self._time):
                sure.append(bindings[earlier - 1])
        last = max(sure, key=self._time, default=None)
        if last is None:
            owner = getattr(variable.assignments[0].scope, "node", self.module)
            since, top = (0, 0), owner if owner in path else self.module
        else:
            since, top = self._time(last), self._block(last)
        until: tuple[float, float] = self.start(name)
        for outer in path[: path.index(top)]:
            if isinstance(outer, _RUNS_LATER):
                until = (math.inf, 0)
            elif isinstance(outer, _LOOPS):
                until = max(until, self.end(outer))
        if last is None and isinstance(top, cst.BaseComp):  # Its variables come after their use.
            until = self.end(top)
        first = bisect_left(variable.local, since, key=self._time)
        stop = bisect_right(variable.local, until, key=self._time)
        return variable.local[first:stop] + variable.remote

    def _statement(self, binding: Node) -> Node:
        parent = self.parent(binding)
        return self.parent(parent) if isinstance(parent, cst.AssignTarget) else parent

    def _time(self, binding: Node) -> Point:
        """The point from which a binding holds."""
        statement = self._statement(binding)
        late = isinstance(statement, (*_ASSIGNMENTS, cst.NamedExpr))
        return self.end(statement) if late else self.start(binding)

    def _block(self, binding: Node) -> Node | None:
        """The block whose later statements cannot run without this binding having run."""
        if isinstance(binding, cst.Param):
            return self.parent(self.parent(binding))
        statement = self._statement(binding)
        if isinstance(statement, cst.For):
            return statement.body
        if isinstance(statement, cst.AnnAssign) and statement.value is None:
            return None
        if isinstance(statement, (*_ASSIGNMENTS, cst.Import, cst.ImportFrom)):
            line = self.parent(statement)
            return self.parent(line) if isinstance(line, cst.SimpleStatementLine) else line
        return None
