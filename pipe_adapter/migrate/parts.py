"""Tell from the source where a module is made, and which layers a container holds."""

from collections.abc import Sequence

import libcst as cst

from pipe_adapter.compat.names import Served
from pipe_adapter.migrate.flow import Flow, method_name, receiver
from pipe_adapter.migrate.program import Node
from pipe_adapter.migrate.references import look_up
from pipe_adapter.migrate.torch_facts import SEQUENTIAL

_ORDERED_DICT = "collections.OrderedDict"
_COPIES = ("copy.deepcopy", "partition_model", "pipe_adapter.convert_to_balance")
_CONTAINERS = ("list", "tuple", "dict", _ORDERED_DICT, SEQUENTIAL, "torch.nn.ModuleList")
_ADD_ONE = ("append", "insert", "add_module")
_ADD_MANY = ("extend", "update")
_ADD_NOTHING = (
    *_CONTAINERS,
    *_COPIES,
    *("enumerate", "len", "print", "balance_by_size", "balance_by_time", "verify_skippables"),
    *("torch_balance_by_size", "torch_balance_by_time", "FairscalePipe", "GPipe", "TorchPipe"),
)

#: Single items, and containers whose items are all taken.
_Contents = tuple[list[Node], list[Node]]


class Unknown(Exception):
    """The source does not show what a container holds."""

    def __init__(self, node: Node) -> None:
        self.node = node


def is_slice(node: Node) -> bool:
    return isinstance(node, cst.Subscript) and isinstance(node.slice[0].slice, cst.Slice)


def _field(node: Node) -> str | None:
    """Return ``"name"`` for ``self.name``."""
    match node:
        case cst.Attribute(value=cst.Name("self"), attr=cst.Name(name)):
            return name
    return None


def _is_owner(node: Node, parent: Node) -> bool:
    """Whether ``parent`` is ``node[...]`` or ``node.name``."""
    return isinstance(parent, cst.Subscript | cst.Attribute) and parent.value is node


def _without_name(item: Node) -> Node:
    """``OrderedDict`` takes pairs of a name and a layer."""
    match item:
        case cst.Tuple(elements=[_, layer]):
            return layer.value
    return item


class Parts:
    def __init__(self, flow: Flow) -> None:
        self.flow, self.program = flow, flow.program
        self._open: set[Node] = set()

    def path(self, node: Node) -> str:
        """Like ``Flow.path``, but through variables, and an old name goes by its stand-in's."""
        paths = set(map(self.flow.path, self.flow.origins(node)))
        path = paths.pop() if len(paths) == 1 else ""
        served = look_up(path)
        return served.name if isinstance(served, Served) else path

    def callee(self, node: Node) -> str:
        return self.path(node.func) if isinstance(node, cst.Call) else ""

    def made_at(self, node: Node) -> list[Node]:
        """The origins of a module, looking through copies, ``self.name`` and containers."""
        made, queue = [], self.flow.origins(node)
        for origin in queue:
            sources = self._sources(origin)
            if not sources:
                made.append(origin)
            for source in sources:
                queue += [other for other in self.flow.origins(source) if other not in queue]
        return made

    def items(self, container: Node) -> list[Node]:
        """Whatever a list, a dict or an ``nn.Sequential`` may hold. Raises :class:`Unknown`."""
        items: list[Node] = []
        queue = self.made_at(container)
        for node in queue:
            for single, merged in (self._contents(node), self._additions(node)):
                items += single
                for other in merged:
                    queue += [made for made in self.made_at(other) if made not in queue]
        return [_without_name(item) for item in items]

    def _sources(self, node: Node) -> Sequence[Node]:
        parent = self.program.parent(node)
        if isinstance(node, cst.Call) and self.callee(node) in _COPIES:
            return [arg.value for arg in node.args[:1] if not arg.star and not arg.keyword]
        if isinstance(parent, cst.For | cst.CompFor) and parent.target is node:
            return self._any_item(parent.iter)
        if isinstance(node, cst.Subscript) and not is_slice(node):
            return self._any_item(node.value)
        return self._field_values(node)

    def _any_item(self, container: Node) -> list[Node]:
        if container in self._open:
            return []
        self._open.add(container)
        try:
            return self.items(container)
        except Unknown:
            return []
        finally:
            self._open.remove(container)

    def _assigned(self, target: Node) -> Node | None:
        """Return ``value`` for the target of ``target = value``."""
        parent = self.program.parent(target)
        if isinstance(parent, cst.AssignTarget):
            return cst.ensure_type(self.program.parent(parent), cst.Assign).value
        return parent.value if isinstance(parent, cst.AnnAssign) else None

    def _attributes(self, name: str | None) -> list[cst.Attribute]:
        return [node for node in self.program.find(cst.Attribute) if node.attr.value == name]

    def _field_values(self, node: Node) -> list[Node]:
        """What ``self.name`` may be, if nothing outside a class assigns it."""
        if _field(node) is None:
            return []
        owner = self.program.enclosing(node, cst.ClassDef)
        values = []
        for other in self._attributes(_field(node)):
            if value := self._assigned(other):
                if _field(other) is None:
                    return []
                if self.program.enclosing(other, cst.ClassDef) is owner:
                    values.append(value)
        return values

    def _contents(self, node: Node) -> _Contents:
        """What a container starts with."""
        match node:
            case cst.List() | cst.Tuple() | cst.Dict():
                starred = cst.StarredElement | cst.StarredDictElement
                single: list[Node] = [e.value for e in node.elements if not isinstance(e, starred)]
                return single, [e.value for e in node.elements if isinstance(e, starred)]
            case cst.ListComp() | cst.GeneratorExp():
                return [node.elt], []
            case cst.DictComp():
                return [node.value], []
            case cst.BinaryOperation(operator=cst.Add()):
                return [], [node.left, node.right]
            case cst.Subscript() if is_slice(node):
                return [], [node.value]
            case cst.Call() if method_name(node) == "children":
                return [], [receiver(node)]
            case cst.Call() if self.callee(node) in _CONTAINERS:
                merged = [arg for arg in node.args if self._is_merged(arg, self.callee(node))]
                return [a.value for a in node.args if a not in merged], [a.value for a in merged]
            case cst.Name() if isinstance(parent := self.program.parent(node), cst.AugAssign):
                if parent.target is node and isinstance(parent.operator, cst.AddAssign):
                    return [], [parent.value, *self.program.all_bindings(node.value, node)]
        raise Unknown(node)

    def _is_merged(self, arg: cst.Arg, container: str) -> bool:
        if arg.star or container != SEQUENTIAL:
            return bool(arg.star) or arg.keyword is None
        return {self.callee(made) for made in self.made_at(arg.value)} == {_ORDERED_DICT}

    def _additions(self, container: Node) -> _Contents:
        """What is put into a container after it is made."""
        single: list[Node] = []
        merged: list[Node] = []
        mentions = self._mentions(container)
        # What goes into a nested container, as in `stages[0].append(layer)`, counts for this one.
        for use in self._with_inner(mentions):
            parent, call = self.program.parent(use), self.flow.method_call(use)
            if call and method_name(call) in _ADD_ONE:
                single += [arg.value for arg in call.args[-1:]]
            elif call and method_name(call) in _ADD_MANY:
                merged += [arg.value for arg in call.args]
            elif isinstance(parent, cst.AugAssign) and parent.target is use and use in mentions:
                merged.append(parent.value)
            elif isinstance(parent, cst.Subscript) or (use in mentions and _is_owner(use, parent)):
                single += filter(None, [self._assigned(parent)])
        for use in mentions:
            self._check_stays_here(use)
        return single, merged

    def _check_stays_here(self, use: Node) -> None:
        """A container that is handed on, or stored, may be added to out of sight."""
        parent = self.program.parent(use)
        if isinstance(parent, cst.Arg) and not parent.star:
            taker = self.program.parent(parent)
            adds_it = method_name(taker) in (*_ADD_ONE, *_ADD_MANY)
            if not adds_it and self.callee(taker) not in _ADD_NOTHING:
                raise Unknown(taker)
        elif isinstance(parent, cst.Assign) and not _field(parent.targets[0].target):
            raise Unknown(parent)

    def _with_inner(self, mentions: list[Node]) -> list[Node]:
        """Add the uses of whatever is taken out of a container, at any depth."""
        uses = list(mentions)
        for use in uses:
            parent = self.program.parent(use)
            taken: Sequence[Node] = []
            if _is_owner(use, parent):
                taken = [parent]
            elif isinstance(parent, cst.For | cst.CompFor) and parent.iter is use:
                taken = self.program.readers(parent.target)
            for item in taken:
                uses += [other for other in self.flow.uses(item) if other not in uses]
        return uses

    def _mentions(self, container: Node) -> list[Node]:
        """The uses of a container, among them those through ``self.name`` and after ``+=``."""
        starts = [container, *self.program.readers(container)]
        uses = [use for start in starts for use in self.flow.uses(start)]
        for use in list(uses):
            if isinstance(parent := self.program.parent(use), cst.Assign):
                uses += self._attributes(_field(parent.targets[0].target))
        return uses
