"""Migrate the code of one file."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import libcst as cst

from pipe_adapter.compat.names import Served
from pipe_adapter.migrate import calls
from pipe_adapter.migrate.editor import Editor
from pipe_adapter.migrate.flow import Flow
from pipe_adapter.migrate.imports import ImportRewriter
from pipe_adapter.migrate.program import Outside, Program, parse
from pipe_adapter.migrate.references import Reference, find_references, look_up
from pipe_adapter.migrate.report import Remark, Unreadable
from pipe_adapter.migrate.rpc import remove_rpc
from pipe_adapter.migrate.verdict import POSITIONAL, TORCH_PIPE, Doubt, Judge, constructors


class Rewritten(NamedTuple):
    #: What becomes of each line. It may be no line, or several.
    lines: list[str]
    remarks: list[Remark]


def joined(lines: Sequence[str]) -> str:
    """The text with one kind of line end, so that LibCST numbers the lines as Python does."""
    return "".join(re.sub(r"\r\n?", "\n", line) for line in lines)


def rewrite(lines: Sequence[str], outside: Outside) -> Rewritten:
    """Rewrite source lines, given with their ends. Raises :class:`Unreadable`."""
    program = Program(joined(lines), outside)
    flow, editor = Flow(program), Editor(program)
    references, left = find_references(flow)

    native, remarks = [], list(left)
    for dialect, line in _dialects(flow, references).items():
        if dialect.name == TORCH_PIPE:
            for call in constructors(flow, dialect, references):
                calls.name_arguments(editor, call)
            remarks += remove_rpc(flow, editor, left)
        try:
            if left:
                raise Doubt(line, f"line {left[0].line} is not migrated yet")
            _go_native(flow, editor, dialect, references, line)
            native.append(dialect)
        except Doubt as doubt:
            message = f"uses {dialect.module}.{dialect.name}, not the native Pipe: {doubt}."
            remarks.append(Remark(doubt.line, message))
    remarks += ImportRewriter(flow, editor, native).rewrite(references)

    result = editor.apply(lines)
    if result != list(lines):
        _check_parses(result)
    return Rewritten(result, sorted(set(remarks)))


def _go_native(
    flow: Flow, editor: Editor, dialect: Served, references: Sequence[Reference], line: int
) -> None:
    """Make the changes that the native ``Pipe`` needs, or raise :class:`Doubt` and make none."""
    findings = Judge(flow, dialect, references).clear()
    if not findings.constructors:
        raise Doubt(line, "this file builds no pipe, so those that it meets come from elsewhere")
    for call in findings.constructors:
        calls.convert_arguments(flow, editor, call, dialect.name)
        calls.pass_inexact(editor, call)
    for call in findings.unwraps:
        calls.drop_unwrap(editor, call)


def _dialects(flow: Flow, references: Sequence[Reference]) -> dict[Served, int]:
    """The old Pipes that a file imports or names, each with the first line that does."""
    program = flow.program
    named = [(program.line(node), target) for node, targets in references for target in targets]
    for alias in program.find(cst.ImportAlias):
        if isinstance(target := look_up(flow.imported_path(alias)), Served):
            named.append((program.line(alias), target))
    return {t: line for line, t in sorted(named, reverse=True) if t.name in POSITIONAL}


def _check_parses(lines: Sequence[str]) -> None:
    try:
        parse(joined(lines))
    except Unreadable as error:
        message = "the rewritten code would not parse, which is a fault of pipe-adapter's."
        raise Unreadable(message, error.line) from error
