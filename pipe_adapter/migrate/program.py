"""One parsed file: its tree, its positions, and what each name may be bound to."""

import ast
import math
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

import libcst as cst
from libcst import metadata

from pipe_adapter.migrate.report import Unreadable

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
        return cst.parse_module(text)
    except cst.ParserSyntaxError as error:
        line = min(error.raw_line, text.rstrip().count("\n") + 1)
        raise Unreadable("it does not parse as Python 3. Mend the syntax.", line) from None
    except cst.CSTValidationError as error:
        raise Unreadable(f"it does not parse as Python 3: {error} Mend the syntax.") from None


def quick_parse(text: str) -> ast.Module | None:
    """Parse with Python's own parser, which is many times faster than LibCST."""
    with warnings.catch_warnings(), suppress(SyntaxError, ValueError, RecursionError):
        warnings.simplefilter("ignore")
        return ast.parse(text)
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
        wrapper = metadata.MetadataWrapper(self.module, unsafe_skip_copy=True)
        self._spans = wrapper.resolve(metadata.PositionProvider)
        self._scopes = wrapper.resolve(metadata.ScopeProvider)
        self._index = _Index()
        self.module.visit(self._index)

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
        return [self._binding(assignment) for assignment in self._assignments(name, at)]

    def is_exposed(self, name: cst.Name) -> bool:
        """Whether this variable may be read by code that cannot be followed."""
        for assignment in self._assignments(name.value, name):
            if isinstance(assignment.scope, metadata.ClassScope):
                return True
            if isinstance(assignment.scope, metadata.GlobalScope):
                return self.outside.sees_all or name.value in self.pinned
        return False

    def _assignments(self, name: str, at: Node) -> list[metadata.Assignment]:
        scopes = (self._scopes.get(node) for node in (at, *self.ancestors(at)))
        scope = next(scope for scope in scopes if scope is not None)
        found = [item for item in scope[name] if isinstance(item, metadata.Assignment)]
        if isinstance(scope, metadata.ClassScope):  # Until it binds a name, it sees the outer one.
            outer = scope.parent[name]
            found += [a for a in outer if isinstance(a, metadata.Assignment) and a not in found]
        return sorted(found, key=lambda assignment: self.start(self._binding(assignment)))

    def _binding(self, assignment: metadata.Assignment) -> Node:
        if isinstance(assignment, metadata.ImportAssignment):
            return self.enclosing(assignment.as_name, cst.ImportAlias) or assignment.node
        return assignment.node

    def _reaching(self, name: cst.Name) -> list[Node]:
        """Drop the bindings that are surely overwritten before ``name`` is read, or come after.

        Old scripts say ``model = Pipe(model)``, so one variable holds two kinds of value.
        """
        assignments = self._assignments(name.value, name)
        if len(assignments) < 2:
            return [self._binding(assignment) for assignment in assignments]
        # A binding under `global` or `nonlocal` may run at any time.
        local = [self._binding(a) for a in assignments if self._scopes.get(a.node) is a.scope]
        remote = [b for b in map(self._binding, assignments) if b not in local]
        path = list(self.ancestors(name))
        sure = [b for b in local if self._block(b) in path and self._time(b) <= self.start(name)]
        last = max(sure, key=self._time, default=None)
        if last is None:
            owner = getattr(assignments[0].scope, "node", self.module)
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
        return [b for b in local if since <= self._time(b) <= until] + remote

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
