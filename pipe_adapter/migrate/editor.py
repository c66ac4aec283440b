"""Collect changes to a program, and apply them to its lines.

Changes are spans of text at the tree's positions. Every other character stays as it was, even
where line ends are mixed, and a notebook's lines can go back to their cells.
"""

import sys
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import libcst as cst

from pipe_adapter.migrate.program import Node, Point, Program
from pipe_adapter.migrate.report import Unreadable


class Edit(NamedTuple):
    start: Point
    end: Point
    text: str


class Editor:
    def __init__(self, program: Program) -> None:
        self.program = program
        self._edits: list[Edit] = []
        self._removed: list[Node] = []
        #: The expressions and statements that the result no longer has.
        self._gone: set[Node] = set()

    def splice(self, start: Point, end: Point, text: str = "") -> None:
        self._edits.append(Edit(start, end, text))

    def insert(self, point: Point, text: str) -> None:
        self.splice(point, point, text)

    def replace(self, node: Node, text: str) -> None:
        self._gone.add(node)
        self.splice(self.program.start(node), self.program.end(node), text)

    def survives(self, node: Node) -> bool:
        return self._gone.isdisjoint([node, *self.program.ancestors(node)])

    def insert_statements(self, before: Node, statements: Sequence[str]) -> None:
        separator = self._separator(before)
        self.insert(self.program.start(before), "".join(s + separator for s in statements))

    def replace_statement(self, statement: Node, statements: Sequence[str]) -> None:
        """Put any number of simple statements in the place of one.

        The comments inside it stay, unless it is removed.
        """
        if not statements:
            self._gone.add(statement)
            self._removed.append(statement)
            return
        comments = self._comments(statement) if self._is_alone(statement) else []
        self.replace(statement, self._separator(statement).join([*comments, *statements]))

    def apply(self, lines: Sequence[str]) -> list[str]:
        """Return what becomes of each line: it may turn into none, or into several."""
        result = list(lines)
        printed = self.program.module.code.split("\n")
        edits = sorted([*self._edits, *self._removals()], key=lambda edit: (edit.start, edit.end))
        for (first, left), (last, right), text in reversed(edits):
            if printed[first - 1 : last] != self.program.lines[first - 1 : last]:
                raise Unreadable("LibCST cannot keep this line's spacing. Reformat it.", first)
            head, tail = result[first - 1][:left], result[last - 1][right:]
            text = text.replace("\n", _line_end(lines, first))
            result[first - 1 : last] = [head + text + tail] + [""] * (last - first)
        return result

    def _removals(self) -> list[Edit]:
        by_line: dict[Node, list[Node]] = defaultdict(list)
        for statement in self._removed:
            by_line[self.program.parent(statement)].append(statement)
        emptied = {line for line, gone in by_line.items() if len(gone) == len(_body(line))}
        edits = []
        for line in by_line:
            if line not in emptied:
                edits += self._thin_out(_body(line))
                continue
            block = self.program.parent(line)
            needs_pass = isinstance(line, cst.SimpleStatementSuite) or (
                isinstance(block, cst.IndentedBlock)
                and line is block.body[0]
                and all(other in emptied for other in block.body)
            )
            edits.append(self._empty(line, needs_pass))
        return edits

    def _thin_out(self, statements: Sequence[Node]) -> list[Edit]:
        """Remove some of the statements in ``a; b; c``, with their semicolons."""
        start, end = self.program.start, self.program.end
        last = max(i for i, statement in enumerate(statements) if statement not in self._removed)
        edits = [
            Edit(start(statements[i]), start(statements[i + 1]), "")
            for i in range(last)
            if statements[i] in self._removed
        ]
        return [*edits, Edit(end(statements[last]), end(statements[-1]), "")]

    def _empty(self, line: Node, needs_pass: bool) -> Edit:
        first, last = _body(line)[0], _body(line)[-1]
        start, end = self.program.start(first), self.program.end(last)
        if isinstance(line, cst.SimpleStatementSuite):
            return Edit(start, end, "pass")
        trailing = cst.ensure_type(line, cst.SimpleStatementLine).trailing_whitespace
        kept = self._comments(trailing) + ["pass"] * needs_pass
        text = "".join(f"{self._indent(first)}{item}\n" for item in kept)
        return Edit((start[0], 0), (end[0], sys.maxsize), text)

    def _comments(self, node: Node) -> list[str]:
        return [comment.value for comment in self.program.find(cst.Comment, node)]

    def _indent(self, statement: Node) -> str:
        line, column = self.program.start(statement)
        return self.program.lines[line - 1][:column]

    def _is_alone(self, statement: Node) -> bool:
        line = self.program.parent(statement)
        return isinstance(line, cst.SimpleStatementLine) and len(line.body) == 1

    def _separator(self, statement: Node) -> str:
        return f"\n{self._indent(statement)}" if self._is_alone(statement) else "; "


def _body(line: Node) -> Sequence[Node]:
    assert isinstance(line, cst.SimpleStatementLine | cst.SimpleStatementSuite)
    return line.body


def _line_end(lines: Sequence[str], number: int) -> str:
    """The end of this line, or of the nearest one above that has an end."""
    ends = (lines[at][len(lines[at].rstrip("\r\n")) :] for at in reversed(range(number)))
    return next(filter(None, ends), "\n")
