"""Tell from the source whether a model's layers run the same in the native ``Pipe``.

torch's Pipe unpacked a tuple into the next layer's arguments, and the native one does not. The two
agree if no layer returns a tuple, which is shown by induction: given a tensor, each returns one.
"""

from collections.abc import Callable

import libcst as cst

from pipe_adapter.migrate import torch_facts as facts
from pipe_adapter.migrate.flow import Flow, method_name, receiver
from pipe_adapter.migrate.parts import Parts, Unknown, is_slice
from pipe_adapter.migrate.program import Node

_DECIDE_THE_CALL = ("forward", "__call__", "__iter__")


class _Proof:
    """Runs a check that may lead back to its own node, as ``x = layer(x)`` in a loop does."""

    def __init__(self, check: Callable[[Node], bool]) -> None:
        self._check = check
        self._assumed: list[Node] = []
        self._failed: set[Node] = set()

    def __call__(self, node: Node) -> bool:
        if node not in self._failed and node not in self._assumed:
            mark = len(self._assumed)
            self._assumed.append(node)
            if not self._check(node):
                self._failed.add(node)
                del self._assumed[mark:]  # What was shown meanwhile may rest on this node.
        return node not in self._failed


class Layers:
    def __init__(self, flow: Flow) -> None:
        self.flow, self.program, self.parts = flow, flow.program, Parts(flow)
        self._is_plain_sequential = _Proof(self._check_plain_sequential)
        self._gives_tensor = _Proof(self._check_layer)
        self._is_tensor = _Proof(self._check_value)

    def own_forward(self, module: Node) -> Node | None:
        """Return an origin of ``module`` that may not run ``nn.Sequential``'s own ``forward``."""
        return next(
            (made for made in self.parts.made_at(module) if not self._is_plain_sequential(made)),
            None,
        )

    def leaves(self, module: Node) -> list[Node]:
        """Where each layer of ``module`` is made, at any depth. Raises :class:`Unknown`."""
        leaves, queue = [], self.parts.made_at(module)
        for made in queue:
            if self.parts.callee(made) == facts.SEQUENTIAL or is_slice(made):
                for item in self.parts.items(made):
                    queue += [other for other in self.parts.made_at(item) if other not in queue]
            else:
                leaves.append(made)
        return leaves

    def tuple_source(self, module: Node) -> Node | None:
        """Return the layer of ``module`` that may return something besides one tensor."""
        try:
            return next(
                (leaf for leaf in self.leaves(module) if not self._gives_tensor(leaf)), None
            )
        except Unknown as unknown:
            return unknown.node

    def _class(self, node: Node) -> cst.ClassDef | None:
        match self.program.bindings(node):
            case [cst.ClassDef(bases=[_], keywords=[]) as found]:
                decorators = {self.parts.callee(item.decorator) for item in found.decorators}
                return found if decorators <= {"skippable"} else None
        return None

    def _forwards(self, owner: cst.ClassDef) -> list[Node]:
        """Whatever in a class may decide what calling it does."""
        names = self.program.find(cst.Name, owner)
        return [self.program.parent(name) for name in names if name.value in _DECIDE_THE_CALL]

    def _check_plain_sequential(self, made: Node) -> bool:
        if isinstance(made, cst.Subscript) and is_slice(made):
            return self.own_forward(made.value) is None
        if not isinstance(made, cst.Call):
            return False
        kind: Node = made.func
        lineage = []
        while (owner := self._class(kind)) and owner not in lineage:
            lineage.append(owner)
            kind = owner.bases[0].value
        return self.parts.path(kind) == facts.SEQUENTIAL and not any(map(self._forwards, lineage))

    def _check_layer(self, made: Node) -> bool:
        if not isinstance(made, cst.Call):
            return False
        path = self.parts.callee(made)
        if path in facts.POOLS:
            keywords = [arg.keyword.value for arg in made.args if arg.keyword]
            few = len(made.args) - len(keywords) <= facts.POOLS[path]
            return few and "return_indices" not in keywords and not any(a.star for a in made.args)
        if owner := self._class(made.func):
            match self._forwards(owner):
                case [cst.FunctionDef() as forward] if self.flow.is_plain(forward):
                    # torch's Pipe skipped the forward of a nested Sequential subclass.
                    plain = self.parts.path(owner.bases[0].value) == "torch.nn.Module"
                    results = self.flow.results(forward)
                    return plain and bool(results) and all(map(self._is_tensor, results))
        return path in facts.TENSOR_LAYERS or path == "torch.nn.Identity"

    def _check_value(self, node: Node) -> bool:
        origins = self.flow.origins(node)
        if origins != [node]:
            return all(map(self._is_tensor, origins))
        parent = self.program.parent(node)
        match node:
            case cst.Param() if isinstance(parent, cst.Parameters):
                function = self.program.parent(parent)
                name = function.name.value if isinstance(function, cst.FunctionDef) else None
                return name == "forward" and node in parent.params[1:2]
            case cst.Name() if isinstance(parent, cst.AugAssign) and parent.target is node:
                # `pair += tensor` would fail, and `pair *= tensor` makes no sense.
                return self._is_tensor(parent.value)
            case cst.BinaryOperation():
                return self._is_tensor(node.left) or self._is_tensor(node.right)
            case cst.UnaryOperation(operator=cst.Minus()):
                return self._is_tensor(node.expression)
            case cst.Subscript(slice=[cst.SubscriptElement(cst.Index(cst.Integer("0")))]):
                return self._is_pair(node.value) or self._is_tensor(node.value)
            case cst.Subscript():
                return self._is_tensor(node.value)
            case cst.Call():
                return self._call_gives_tensor(node)
        return False

    def _call_gives_tensor(self, call: cst.Call) -> bool:
        if self.parts.callee(call) in facts.TENSOR_FUNCTIONS:
            return True
        if method_name(call) in facts.TENSOR_METHODS and self._is_tensor(receiver(call)):
            return True
        if self._calls_one_of(call, facts.TENSOR_LAYERS):
            return True
        return self._takes_tensor(call) and self.tuple_source(call.func) is None

    def _is_pair(self, node: Node) -> bool:
        return (
            isinstance(node, cst.Call)
            and self._calls_one_of(node, facts.PAIR_LAYERS)
            and self._takes_tensor(node)
        )

    def _calls_one_of(self, call: cst.Call, layers: frozenset[str]) -> bool:
        kinds = {self.parts.callee(made) for made in self.parts.made_at(call.func)}
        return bool(kinds) and kinds <= layers

    def _takes_tensor(self, call: cst.Call) -> bool:
        first = call.args[0] if call.args else None
        return bool(first and not first.star and not first.keyword and self._is_tensor(first.value))
