"""Remove the RPC start-up that only torch's Pipe needed."""

from collections.abc import Sequence

import libcst as cst

from pipe_adapter.compat.names import Refused
from pipe_adapter.migrate.editor import Editor
from pipe_adapter.migrate.flow import Flow, match_arguments, method_name
from pipe_adapter.migrate.program import Node
from pipe_adapter.migrate.references import look_up
from pipe_adapter.migrate.report import Remark

_RPC = "torch.distributed.rpc"
_INIT, _SHUTDOWN = f"{_RPC}.init_rpc", f"{_RPC}.shutdown"
_INIT_PARAMETERS = ("name", "backend", "rank", "world_size", "rpc_backend_options")
_OPTIONS = f"{_RPC}.TensorPipeRpcBackendOptions"
_BUILT_ON_RPC = (
    *(_RPC, "torch.distributed.autograd", "torch.distributed.nn", "torch.distributed.optim"),
    "fairscale.experimental",
)


def remove_rpc(flow: Flow, editor: Editor, left: Sequence[Remark]) -> list[Remark]:
    """Remove ``init_rpc`` and ``shutdown``, or say why they stay. ``left`` are the to-dos."""
    calls = [
        call for call in flow.program.find(cst.Call) if flow.callee(call) in (_INIT, _SHUTDOWN)
    ]
    inits = [call for call in calls if flow.callee(call) == _INIT]
    if not inits:
        return []
    statements = [flow.program.parent(call) for call in calls]
    statements += [statement for init in inits for statement in _option_statements(flow, init)]
    reason = (
        next(filter(None, (_has_peers(flow, init) for init in inits)), None)
        or _has_effects(flow, statements)
        or _other_use(flow, statements)
        or next((f"line {todo.line} is not migrated yet" for todo in left), None)
        or flow.program.outside.rpc_doubt
    )
    if reason:
        message = f"kept init_rpc, because {reason}. The migrated pipe does not need it."
        return [Remark(flow.program.line(inits[0]), message)]
    for statement in dict.fromkeys(statements):
        editor.replace_statement(statement, [])
    return []


def _has_peers(flow: Flow, init: cst.Call) -> str | None:
    size = (match_arguments(init, _INIT_PARAMETERS) or {}).get("world_size")
    if size and {flow.program.text(origin) for origin in flow.origins(size.value)} == {"1"}:
        return None
    return "world_size is not plainly 1, so other processes may wait for this one"


def _option_statements(flow: Flow, init: cst.Call) -> list[Node]:
    """Find ``options = TensorPipeRpcBackendOptions(...)`` where only ``init`` reads it."""
    statements: list[Node] = []
    for arg in init.args:
        for binding in flow.program.bindings(arg.value):
            statement = flow.program.enclosing(binding, cst.Assign)
            if (
                statement
                and flow.callee(statement.value) == _OPTIONS
                and flow.uses(statement.value) == [arg.value]
            ):
                statements.append(statement)
    return statements


def _has_effects(flow: Flow, statements: list[Node]) -> str | None:
    for statement in statements:
        calls = flow.program.find(cst.Call, statement)
        harmless = all(
            flow.callee(call) in (_INIT, _SHUTDOWN, _OPTIONS, "str", "int", "os.path.join")
            or flow.callee(call).startswith("tempfile.")
            or method_name(call) == "format"
            for call in calls
        )
        alone = isinstance(statement, cst.Expr) or flow.callee(calls[0]) == _OPTIONS
        if not harmless or not alone or flow.program.find(cst.NamedExpr, statement):
            return f"line {flow.program.line(statement)} does more than start or stop RPC"
    return None


def _needs_rpc(path: str) -> bool:
    built_on_it = any(f"{path}.".startswith(f"{root}.") for root in _BUILT_ON_RPC)
    return built_on_it or isinstance(look_up(path), Refused)


def _other_use(flow: Flow, statements: list[Node]) -> str | None:
    program = flow.program
    for name in program.reads():
        if any(outer in statements for outer in program.ancestors(name)):
            continue
        paths = flow.paths(flow.outermost(name)) if program.bindings(name) else set()
        if any(map(_needs_rpc, paths)):
            return f"line {program.line(name)} may use RPC too"
    for statement in program.find(cst.ImportFrom):
        star = isinstance(statement.names, cst.ImportStar)
        if star and _needs_rpc(flow.source_module(statement)):
            return f"line {program.line(statement)} imports all of RPC"
    return "other code may use RPC through this file" if "rpc" in program.pinned else None
