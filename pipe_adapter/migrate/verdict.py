"""Decide whether the native ``Pipe`` can stand in for an old one in a file.

It can only if every use of the class, of each pipe, and of each result is of a kind that is known
to be the same in both. The first use of any other kind is the reason for keeping the dialect.
"""

import re
from collections.abc import Sequence, Set
from typing import NamedTuple, NoReturn

import libcst as cst

from pipe_adapter.compat.names import Served
from pipe_adapter.migrate.flow import Flow, match_arguments, method_name
from pipe_adapter.migrate.layers import Layers
from pipe_adapter.migrate.program import Node
from pipe_adapter.migrate.references import Reference
from pipe_adapter.migrate.staging import Staging
from pipe_adapter.migrate.torch_facts import TENSOR_LAYERS

TORCH_PIPE = "TorchPipe"
#: Each dialect's positional parameters.
POSITIONAL = {
    "FairscalePipe": ("module", "balance"),
    "GPipe": ("module", "balance"),
    TORCH_PIPE: ("module", "chunks", "checkpoint", "deferred_batch_norm"),
}

#: Old names that only a dialect acts on.
_NEED_A_DIALECT = (
    *("BalanceError", "DeferredBatchNorm", "PipeSequential", "WithDevice"),
    *("is_checkpointing", "is_recomputing"),
)
_REFLECTION = ("eval", "exec", "globals", "locals")
_HOOK = re.compile(r"register_(full_)?(forward|backward)_(pre_)?hook")
#: What the native Pipe has and an ``nn.Sequential`` lacks. A layer cannot go by these names.
NATIVE_ATTRIBUTES = (
    *("balance", "batch_dim", "checkpoint", "chunks", "deferred_batch_norm", "devices"),
    *("clip_grad_norm_", "exact", "partitions", "rng", "schedule", "trace", "train_step"),
)
_SAME_ATTRIBUTES = (
    *("buffers", "load_state_dict", "parameters", "zero_grad"),
    *("balance", "checkpoint", "chunks", "devices"),
)
_SHOW_KEYS = ("state_dict", "named_buffers", "named_children", "named_modules", "named_parameters")
_ARITHMETIC = (cst.BinaryOperation, cst.Float, cst.List, cst.ListComp, cst.Tuple)
_SEQUENCE_FUNCTIONS = ("enumerate", "iter", "len", "list", "tuple")


class Doubt(Exception):
    """Why the native ``Pipe`` may not compute the same."""

    def __init__(self, line: int, reason: str) -> None:
        super().__init__(reason)
        self.line = line


class Findings(NamedTuple):
    """What has to change for the native ``Pipe``."""

    constructors: list[cst.Call]
    #: The ``.local_value()`` and ``.to_here()`` calls on the pipes' results.
    unwraps: list[cst.Call]


def constructors(flow: Flow, dialect: Served, references: Sequence[Reference]) -> list[cst.Call]:
    """The calls that surely build this dialect."""
    classes = dict.fromkeys(node for node, targets in references if targets == {dialect})
    uses = dict.fromkeys(use for node in classes for use in flow.uses(node))
    calls = filter(None, map(flow.call_of, uses))
    return [call for call in calls if set(flow.origins(call.func)) <= classes.keys()]


class Judge:
    def __init__(self, flow: Flow, dialect: Served, references: Sequence[Reference]) -> None:
        self.flow, self.program = flow, flow.program
        self._dialect, self._references = dialect, references
        self._is_torch = dialect.name == TORCH_PIPE
        self._layers = Layers(flow)
        self._staging = Staging(self._layers)

    def clear(self) -> Findings:
        """Check every use, and raise :class:`Doubt` at the first that may differ."""
        built = constructors(self.flow, self._dialect, self._references)
        self._check_file()
        self._check_class(set(built))
        for constructor in built:
            self._check_constructor(constructor)
        uses = dict.fromkeys(use for pipe in built for use in self._pipe_uses(pipe))
        calls = list(filter(None, map(self._check_use, uses)))
        return Findings(built, self._unwraps(calls, set(built)) if self._is_torch else [])

    def _doubt(self, node: Node, reason: str) -> NoReturn:
        text = " ".join(self.program.text(node).split())
        quoted = f"`{text}`" if len(text) <= 50 else f"`{text[:47]}...`"
        raise Doubt(self.program.line(node), reason.format(quoted))

    def _check_file(self) -> None:
        for node, targets in self._references:
            if any(target.name in _NEED_A_DIALECT for target in targets):
                self._doubt(node, "{} belongs to the old Pipes")
        for name in self.program.reads():
            if name.value in _REFLECTION and not self.program.bindings(name):
                self._doubt(name, "{} hides what the code does with the pipe")
        for attribute in self.program.find(cst.Attribute):
            self._check_patch(attribute)
        for node in (*self.program.find(cst.SimpleString), *self.program.find(cst.Arg)):
            if self._layer_name(node) in NATIVE_ATTRIBUTES:
                self._doubt(node, "{} may name a layer, and the native Pipe needs that name")

    def _check_patch(self, attribute: cst.Attribute) -> None:
        """The old Pipes skipped a Sequential's hooks, and torch's those of nested ones too."""
        name, parts = attribute.attr.value, self._layers.parts
        assigned = isinstance(self.program.parent(attribute), cst.AssignTarget)
        if (name == "forward" and assigned) or _HOOK.fullmatch(name):
            kinds = set(map(parts.callee, parts.made_at(attribute.value)))
            if self._is_torch or not kinds <= TENSOR_LAYERS:
                self._doubt(attribute, "{} may change a Sequential, which the old Pipe ignored")

    def _layer_name(self, node: Node) -> str | None:
        call = self.program.enclosing(node, cst.Call)
        names_layers = call and (
            method_name(call) == "add_module" or self.flow.callee(call) == "collections.OrderedDict"
        )
        match node:
            case cst.Arg(keyword=cst.Name(name)) if names_layers:
                return name
            case cst.SimpleString() if names_layers:
                return node.raw_value
        return None

    def _check_class(self, built: Set[cst.Call]) -> None:
        for node, targets in self._references:
            if self._dialect not in targets:
                continue
            if isinstance(node, cst.Name) and self.program.is_exposed(node):
                self._doubt(node, "{} may be used from outside this code")
            for use in self.flow.uses(node):
                if self.flow.call_of(use) in built or self.program.enclosing(use, cst.Annotation):
                    continue
                if len(targets) > 1 or self.flow.call_of(use):
                    self._doubt(use, "{} may be one of several classes")
                if isinstance(self.program.parent(self.program.parent(use)), cst.ClassDef):
                    self._doubt(use, "{} has a subclass")
                self._doubt(self._context(use), "{} uses the class itself")

    def _check_constructor(self, call: cst.Call) -> None:
        args = match_arguments(call, POSITIONAL[self._dialect.name])
        required = {"module"} if self._is_torch else {"module", "balance"}
        allowed = {*required, *POSITIONAL[TORCH_PIPE], *([] if self._is_torch else ["devices"])}
        if args is None or not required <= args.keys() <= allowed:
            self._doubt(call, "the arguments of {} cannot be matched to the native Pipe's")
        if deferred := args.get("deferred_batch_norm"):
            values = {self.flow.path(origin) for origin in self.flow.origins(deferred.value)}
            if values != {"False"}:
                self._doubt(
                    call, "deferred_batch_norm keeps a biased variance here, and extra buffers"
                )
        if self.program.all_bindings("int", call) or self.program.all_bindings("str", call):
            self._doubt(call, "`int` or `str` is redefined, so the arguments cannot be converted")
        module = args["module"].value
        if self._is_torch and (layer := self._layers.tuple_source(module)):
            self._doubt(layer, "{} may give a tuple, which torch's Pipe unpacks for the next layer")
        if origin := self._layers.own_forward(module):
            self._doubt(origin, "{} may have a forward of its own, which the native Pipe refuses")
        if self._is_torch:
            self._check_stages(module)
        else:
            self._check_balance(args["balance"].value)

    def _check_stages(self, module: Node) -> None:
        if call := self._staging.random_source(module):
            self._doubt(call, "{} may draw random numbers, and other stages would draw others")
        if layer := self._staging.stray_layer(module):
            self._doubt(layer, "{} may have no parameters, and torch's Pipe ran those on the CPU")

    def _check_balance(self, balance: Node) -> None:
        queue = [balance]
        for node in queue:
            if any(isinstance(n, cst.Float | cst.Divide) for n in self.program.inside(node)):
                self._doubt(balance, "{} may hold floats, which the native Pipe refuses")
            for name in filter(self.program.bindings, self.program.find(cst.Name, node)):
                origins = [o for o in self.flow.origins(name) if isinstance(o, _ARITHMETIC)]
                queue += [origin for origin in origins if origin not in queue]

    def _pipe_uses(self, pipe: cst.Call) -> list[Node]:
        """The uses of a pipe, and of what ``pipe.apply(...)`` returns, which is the pipe."""
        uses = self.flow.uses(pipe)
        for use in uses:
            if (call := self.flow.method_call(use)) and method_name(call) == "apply":
                uses += [other for other in self.flow.uses(call) if other not in uses]
        return uses

    def _check_use(self, use: Node) -> cst.Call | None:
        """Check one use of a pipe. If it runs the pipe, return the call."""
        parent = self.program.parent(use)
        method = self.flow.method_call(use)
        forward = method if method and method_name(method) == "forward" else None
        if call := self.flow.call_of(use) or forward:
            if len(call.args) != 1 or call.args[0].star or call.args[0].keyword:
                self._doubt(call, "{} does not pass one plain input, and others split differently")
            inputs = self.flow.origins(call.args[0].value)
            if any(isinstance(value, cst.Tuple | cst.List) for value in inputs):
                self._doubt(call, "{} passes several tensors, whose lengths may differ")
            return call
        if attribute := self.flow.attribute_of(use):
            self._check_attribute(attribute)
        elif self._is_sequence_use(use):
            if self._is_torch:
                self._doubt(self._context(use), "{} counts layers as torch's Pipe did")
        elif not (isinstance(parent, cst.Expr | cst.Del) or self.flow.passed_to(use) == "print"):
            self._lost(use, "the pipe")
        return None

    def _check_attribute(self, attribute: cst.Attribute) -> None:
        name = attribute.attr.value
        if name in _SHOW_KEYS:
            self._doubt(attribute, "{} gives `partitions.*` keys, and the native Pipe plain ones")
        if isinstance(self.program.parent(attribute), cst.AssignTarget | cst.AugAssign):
            self._doubt(attribute, "{} is assigned to")
        if name == "partitions" and not self._is_torch and self._is_sequence_use(attribute):
            return
        if name not in (*_SAME_ATTRIBUTES, "apply") or (name == "devices" and self._is_torch):
            self._doubt(attribute, "{} may differ on the native Pipe")

    def _is_sequence_use(self, use: Node) -> bool:
        match self.program.parent(use):
            case cst.Subscript(value=value, slice=[cst.SubscriptElement(cst.Index())]) as item:
                return value is use and not isinstance(self.program.parent(item), cst.AssignTarget)
            case cst.For(iter=iterable) | cst.CompFor(iter=iterable):
                return iterable is use
        return self.flow.passed_to(use) in _SEQUENCE_FUNCTIONS

    def _unwraps(self, calls: Sequence[cst.Call], pipes: Set[cst.Call]) -> list[cst.Call]:
        """The native ``Pipe`` returns no RRef, so each has to be unwrapped in plain sight."""
        unwraps, results = [], set(calls)
        for use in dict.fromkeys(use for call in calls for use in self.flow.uses(call)):
            if isinstance(self.program.parent(use), cst.Expr):
                continue
            unwrap = self.flow.method_call(use)
            if not unwrap or unwrap.args or method_name(unwrap) not in ("local_value", "to_here"):
                self._lost(use, "the RRef that the pipe returns")
            if not all(self._is_result(made, results, pipes) for made in self.flow.origins(use)):
                self._doubt(unwrap, "{} may also meet something that is no pipe's result")
            unwraps.append(unwrap)
        return unwraps

    def _is_result(self, made: Node, calls: Set[cst.Call], pipes: Set[cst.Call]) -> bool:
        if not isinstance(made, cst.Call) or made not in calls:
            return False
        func = made.func
        called = func.value if isinstance(func, cst.Attribute) else func
        return all(origin in pipes for origin in self.flow.origins(called))

    def _lost(self, use: Node, what: str) -> NoReturn:
        parent = self.program.parent(use)
        if isinstance(parent, cst.Assign) and isinstance(parent.targets[0].target, cst.Name):
            self._doubt(parent.targets[0].target, f"{what} may be used from elsewhere, as {{}}")
        self._doubt(self._context(use), f"{what} cannot be followed through {{}}")

    def _context(self, use: Node) -> Node:
        parent = self.program.parent(use)
        inner = isinstance(parent, cst.Arg | cst.BaseElement | cst.ComparisonTarget)
        return self.program.parent(parent) if inner else parent
