"""Rewrite the calls that build a pipe, and those that unwrap its result."""

import libcst as cst

from pipe_adapter.migrate.editor import Editor
from pipe_adapter.migrate.flow import Flow, match_arguments, method_name, receiver
from pipe_adapter.migrate.program import Node
from pipe_adapter.migrate.verdict import POSITIONAL, TORCH_PIPE


def name_arguments(editor: Editor, call: cst.Call) -> None:
    """torch's second argument is ``chunks``, and the native ``Pipe``'s is ``balance``."""
    for name, arg in (match_arguments(call, POSITIONAL[TORCH_PIPE]) or {}).items():
        if name != "module" and arg.keyword is None:
            bare_walrus = isinstance(arg.value, cst.NamedExpr) and not arg.value.lpar
            editor.insert(editor.program.start(arg), f"{name}={'(' * bare_walrus}")
            editor.insert(editor.program.end(arg.value), ")" * bare_walrus)


def convert_arguments(flow: Flow, editor: Editor, call: cst.Call, dialect: str) -> None:
    """The old Pipes took ``int(chunks)`` and ``str(checkpoint)``. The native one is strict."""
    args = match_arguments(call, POSITIONAL[dialect]) or {}
    for name, kind in (("chunks", "int"), ("checkpoint", "str")):
        if name in args:
            value = args[name].value
            if not all(_has_type(flow, origin, kind) for origin in flow.origins(value)):
                editor.insert(flow.program.start(value), f"{kind}(")
                editor.insert(flow.program.end(value), ")")


def pass_inexact(editor: Editor, call: cst.Call) -> None:
    """Add ``exact=False``, with which the model sees micro-batches as it did in the old Pipes."""
    program, last = editor.program, call.args[-1]
    line, column = program.start(last)
    indent, closing_line = program.lines[line - 1][:column], program.end(call)[0]
    comma_line = program.line(last.comma) if isinstance(last.comma, cst.Comma) else closing_line
    if indent.isspace() and comma_line < closing_line:  # Each argument has a line of its own.
        editor.insert((closing_line, 0), f"{indent}exact=False,\n")
    else:
        editor.insert(program.end(last), ", exact=False")


def _has_type(flow: Flow, node: Node, kind: str) -> bool:
    match node:
        case cst.Integer():
            return kind == "int"
        case cst.SimpleString():
            return kind == "str"
        case cst.Param(annotation=cst.Annotation(annotation)):
            return flow.path(annotation) == kind
        case cst.Attribute(value=namespace, attr=cst.Name(name)):
            parsed = {method_name(origin) for origin in flow.origins(namespace)} == {"parse_args"}
            return parsed and _flag_types(flow, name) == {kind}
    return flow.callee(node) in ({"int", "len"} if kind == "int" else {"str"})


def _flag_types(flow: Flow, name: str) -> set[str]:
    """The ``type=`` of each ``add_argument`` that declares ``--name``."""
    types = set()
    for call in flow.program.find(cst.Call):
        flags = [a.value.raw_value for a in call.args if isinstance(a.value, cst.SimpleString)]
        if method_name(call) == "add_argument" and name in [
            flag.lstrip("-").replace("-", "_") for flag in flags
        ]:
            keywords = {arg.keyword.value: arg.value for arg in call.args if arg.keyword}
            types.add(flow.path(keywords["type"]) if "type" in keywords else "str")
    return types


def drop_unwrap(editor: Editor, call: cst.Call) -> None:
    """Turn ``result.local_value()`` into ``result``."""
    program, value = editor.program, receiver(call)
    match program.parent(call), value:
        case cst.Assign(targets=[cst.AssignTarget(cst.Name(left))]) as statement, cst.Name(right):
            if left == right:
                editor.replace_statement(statement, [])
                return
    start, end = program.end(value.rpar[-1] if value.rpar else value), program.end(call)
    dropped = program.between(start, end)
    # Where a comment stands before the dot, it stays, and so does the line break after it.
    kept = dropped[: dropped.index("\n", dropped.rindex("#")) + 1] if "#" in dropped else ""
    editor.splice(start, end, kept)
