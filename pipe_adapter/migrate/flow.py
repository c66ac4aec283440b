"""Follow a value through one file: back to where it is made, and on to where it is used.

Both directions see through variables, the file's own functions, and methods that return ``self``.
They stop at anything else, and the caller treats a stop that it does not know as a doubt.
"""

from collections.abc import Callable, Sequence

import libcst as cst

from pipe_adapter.migrate.program import Node, Program, root_of
from pipe_adapter.migrate.torch_facts import RETURNS_SELF, TRANSPARENT_DECORATORS


def method_name(node: Node) -> str | None:
    """Return ``"f"`` for ``x.f(...)``."""
    if isinstance(node, cst.Call) and isinstance(node.func, cst.Attribute):
        return node.func.attr.value
    return None


def receiver(call: Node) -> cst.BaseExpression:
    """Return ``x`` for ``x.f(...)``."""
    return cst.ensure_type(cst.ensure_type(call, cst.Call).func, cst.Attribute).value


def match_arguments(call: cst.Call, names: Sequence[str]) -> dict[str, cst.Arg] | None:
    """Name each argument, given the positional parameters. None means ``*``, ``**`` or too many."""
    positional = [arg for arg in call.args if arg.keyword is None]
    if any(arg.star for arg in call.args) or len(positional) > len(names):
        return None
    keywords = {arg.keyword.value: arg for arg in call.args if arg.keyword}
    return dict(zip(names, positional, strict=False)) | keywords


def _ends(start: Node, step: Callable[[Node], Sequence[Node] | None]) -> list[Node]:
    """Take every step from ``start``, and list the nodes from which there is none."""
    ends, queue, seen = [], [start], {start}
    for node in queue:
        following = step(node)
        if following is None:
            ends.append(node)
        for other in following or ():
            if other not in seen:
                seen.add(other)
                queue.append(other)
    return ends


class Flow:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._stars = [
            self.source_module(statement)
            for statement in program.find(cst.ImportFrom)
            if isinstance(statement.names, cst.ImportStar)
        ]

    def source_module(self, statement: cst.ImportFrom) -> str:
        name = "" if statement.module is None else self._spelling(statement.module)
        return "." * len(statement.relative) + name

    def imported_path(self, alias: cst.ImportAlias) -> str:
        """The dotted path that an import names."""
        statement = self.program.parent(alias)
        if isinstance(statement, cst.ImportFrom):
            return f"{self.source_module(statement)}.{alias.evaluated_name}"
        return alias.evaluated_name

    def paths(self, node: Node) -> set[str]:
        """The imported things that an expression may be, such as ``{"torch.nn.Linear"}``."""
        suffix = ""
        while isinstance(node, cst.Attribute):
            suffix = f".{node.attr.value}{suffix}"
            node = node.value
        if not isinstance(node, cst.Name):
            return set()
        if not self.program.bindings(node):
            return {f"{module}.{node.value}{suffix}" for module in self._stars}
        aliases = [b for b in self.program.bindings(node) if isinstance(b, cst.ImportAlias)]
        return {self._bound_path(alias) + suffix for alias in aliases}

    def path(self, node: Node) -> str:
        """The one imported or builtin thing that an expression surely is, or else ``""``."""
        bindings = self.program.bindings(root_of(node))
        if isinstance(node, cst.Name) and not bindings:
            return "" if self.program.all_bindings(node.value, node) else node.value
        paths = self.paths(node)
        sure = len(paths) == 1 and all(isinstance(b, cst.ImportAlias) for b in bindings)
        return paths.pop() if sure else ""

    def callee(self, node: Node) -> str:
        return self.path(node.func) if isinstance(node, cst.Call) else ""

    def call_of(self, node: Node) -> cst.Call | None:
        """Return ``node(...)`` if ``node`` is being called."""
        parent = self.program.parent(node)
        return parent if isinstance(parent, cst.Call) and parent.func is node else None

    def attribute_of(self, node: Node) -> cst.Attribute | None:
        """Return ``node.name`` if an attribute of ``node`` is being taken."""
        parent = self.program.parent(node)
        return parent if isinstance(parent, cst.Attribute) and parent.value is node else None

    def outermost(self, node: Node) -> Node:
        """Return ``a.b.c`` for its ``a``."""
        while attribute := self.attribute_of(node):
            node = attribute
        return node

    def method_call(self, node: Node) -> cst.Call | None:
        """Return ``node.name(...)`` if a method of ``node`` is being called."""
        attribute = self.attribute_of(node)
        return self.call_of(attribute) if attribute else None

    def passed_to(self, node: Node) -> str:
        """The imported or builtin function that ``node`` is an argument of, or else ``""``."""
        parent = self.program.parent(node)
        return self.callee(self.program.parent(parent)) if isinstance(parent, cst.Arg) else ""

    def origins(self, node: Node) -> list[Node]:
        """The nodes at which the value of ``node`` is made, or beyond which it is unknown."""
        return _ends(node, self._step_back)

    def uses(self, node: Node) -> list[Node]:
        """The nodes at which the value of ``node`` is consumed, or beyond which it is lost."""
        return _ends(node, self._step_on)

    def own(self, kind: type[Node], function: cst.FunctionDef) -> list[Node]:
        """The nodes of one kind in a function, leaving out those of the functions inside it."""
        nodes = self.program.find(kind, function.body)
        return [n for n in nodes if self.program.enclosing(n, cst.FunctionDef) is function]

    def results(self, function: cst.FunctionDef) -> list[Node]:
        """What a function returns. A bare ``return`` stands for itself."""
        returns = self.own(cst.Return, function)
        return [getattr(statement, "value", None) or statement for statement in returns]

    def is_plain(self, function: cst.FunctionDef) -> bool:
        """Whether a call runs the body with the call's arguments, and gives what it returns."""
        decorators = [item.decorator for item in function.decorators]
        return function.asynchronous is None and all(
            (self.callee(item) or self.path(item)) in TRANSPARENT_DECORATORS for item in decorators
        )

    def _spelling(self, node: cst.Attribute | cst.Name) -> str:
        return "".join(self.program.text(node).replace("\\\n", "").split())

    def _bound_path(self, alias: cst.ImportAlias) -> str:
        path = self.imported_path(alias)
        binds_root = isinstance(self.program.parent(alias), cst.Import) and alias.asname is None
        return path.partition(".")[0] if binds_root else path

    def _step_back(self, node: Node) -> Sequence[Node] | None:
        if bindings := self.program.bindings(node):
            return None if any(isinstance(b, cst.ImportAlias) for b in bindings) else bindings
        parent = self.program.parent(node)
        if isinstance(parent, cst.AssignTarget):
            return [cst.ensure_type(self.program.parent(parent), cst.Assign).value]
        if isinstance(parent, cst.AnnAssign) and parent.target is node:
            return [parent.value] if parent.value else []
        if isinstance(node, cst.Param):
            return self._arguments(node)
        if isinstance(node, cst.IfExp):
            return [node.body, node.orelse]
        if method_name(node) in RETURNS_SELF:
            return [receiver(node)]
        if isinstance(node, cst.Call) and (function := self._function(node)):
            return self.results(function) or None
        return None

    def _step_on(self, node: Node) -> Sequence[Node] | None:
        parent = self.program.parent(node)
        if isinstance(parent, cst.Assign):
            return self._readers([target.target for target in parent.targets])
        if isinstance(parent, cst.AnnAssign) and parent.value is node:
            return self._readers([parent.target])
        if isinstance(parent, cst.IfExp) and parent.test is not node:
            return [parent]
        if isinstance(parent, cst.Arg):
            parameter = self._parameter(parent)
            return self.program.readers(parameter) if parameter else None
        if isinstance(parent, cst.Return):
            return self._callers(self.program.enclosing(parent, cst.FunctionDef))
        call = self.method_call(node)
        return [call] if call and method_name(call) in RETURNS_SELF else None

    def _readers(self, targets: Sequence[Node]) -> list[cst.Name] | None:
        if all(isinstance(t, cst.Name) and not self.program.is_exposed(t) for t in targets):
            return [name for target in targets for name in self.program.readers(target)]
        return None

    def _function(self, call: Node) -> cst.FunctionDef | None:
        """The function of this file that a call surely runs."""
        match self.program.bindings(call.func) if isinstance(call, cst.Call) else None:
            case [cst.FunctionDef() as function] if self.is_plain(function):
                return None if self.own(cst.Yield, function) else function
        return None

    def _callers(self, function: Node | None) -> list[cst.Call] | None:
        """Every call of a function, if all are known."""
        if not isinstance(function, cst.FunctionDef) or self.program.is_exposed(function.name):
            return None
        calls = [self.call_of(name) for name in self.program.readers(function)]
        known = [call for call in calls if call and self._function(call) is function]
        # A function that this file never calls is there for some other file.
        return known if known and len(known) == len(calls) else None

    def _parameter(self, arg: cst.Arg) -> cst.Param | None:
        call = self.program.parent(arg)
        function = self._function(call)
        passed = self._passed(cst.ensure_type(call, cst.Call), function) if function else None
        return next((param for param, value in (passed or {}).items() if value is arg.value), None)

    def _arguments(self, parameter: cst.Param) -> list[Node] | None:
        function = self.program.parent(self.program.parent(parameter))
        values = [
            self._passed(call, cst.ensure_type(function, cst.FunctionDef)).get(parameter)
            for call in self._callers(function) or ()
        ]
        known = [value for value in values if value is not None]
        return known if known and len(known) == len(values) else None

    def _passed(self, call: cst.Call, function: cst.FunctionDef) -> dict[cst.Param, Node | None]:
        positional = [*function.params.posonly_params, *function.params.params]
        args = match_arguments(call, [param.name.value for param in positional])
        if args is None:
            return {}
        return {
            param: args[param.name.value].value if param.name.value in args else param.default
            for param in (*positional, *function.params.kwonly_params)
        }
