"""A Jupyter notebook, read as one program: its code cells from top to bottom."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher

from pipe_adapter.migrate.documents import decode, split_lines, unified_diff
from pipe_adapter.migrate.magics import hidden_names, mask_magics
from pipe_adapter.migrate.references import names_old_library
from pipe_adapter.migrate.report import Remark, Unreadable

_DECODER = json.JSONDecoder()
_PUNCTUATION = re.compile(r"[\s,:]*")


@dataclass
class _Cell:
    number: int
    #: Where its ``source`` stands in the JSON text.
    span: tuple[int, int]
    #: Where its lines start among the notebook's, counted from 0.
    offset: int
    source: list[str]
    #: The source as Python, line for line.
    code: list[str]

    def rewritten(self, lines: Sequence[str]) -> str:
        mine = lines[self.offset : self.offset + len(self.code)]
        triples = zip(self.source, self.code, mine, strict=True)
        text = "".join(source if new == old else new for source, old, new in triples)
        ends_bare = self.source and not self.source[-1].endswith(("\n", "\r"))
        return re.sub(r"\r?\n\Z", "", text) if ends_bare else text


class Notebook:
    """Only the sources that change are written anew, so the JSON keeps its layout."""

    def __init__(self, data: bytes) -> None:
        self._mark, self._text = decode(data, "utf-8", "Save it as UTF-8, as Jupyter does.")
        self.lines: list[str] = []
        self.remarks: list[Remark] = []
        self.hidden_names: frozenset[str] = frozenset()
        self._cells: list[_Cell] = []
        try:
            cells = list(_code_cells(self._text))
        except RecursionError:
            raise Unreadable("its JSON is nested too deeply to read. Clear its outputs.") from None
        for number, span, source in cells:
            cell = _Cell(number, span, len(self.lines), source, mask_magics(source))
            self._cells.append(cell)
            self.lines += cell.code
            self._note_magics(cell)

    def _note_magics(self, cell: _Cell) -> None:
        self.hidden_names |= hidden_names(cell.source, cell.code)
        for line, (source, code) in enumerate(zip(cell.source, cell.code, strict=True), 1):
            if source.rstrip() != code.rstrip() and names_old_library(source):
                message = "an old Pipe is named inside a magic. Move that code to a plain cell."
                self.remarks.append(Remark(cell.offset + line, message, todo=True))

    def place(self, line: int) -> str:
        cell = next(cell for cell in reversed(self._cells) if cell.offset < line)
        return f"cell {cell.number}:{line - cell.offset}"

    def encode(self, lines: Sequence[str]) -> bytes:
        text = self._text
        for cell in reversed(self._cells):
            if (source := cell.rewritten(lines)) != "".join(cell.source):
                start, end = cell.span
                text = text[:start] + _dump_like(text[start:end], source) + text[end:]
        return (self._mark + text).encode()

    def diff(self, lines: Sequence[str], name: str) -> Iterator[str]:
        for cell in self._cells:
            before, after = "".join(cell.source), cell.rewritten(lines)
            yield from unified_diff(f"{before}\n", f"{after}\n", f"{name}:cell {cell.number}")


def _code_cells(text: str) -> Iterator[tuple[int, tuple[int, int], list[str]]]:
    """Yield each code cell's number among all cells, the span of its source, and its lines."""
    try:
        notebook = json.loads(text)
    except json.JSONDecodeError as error:
        raise Unreadable(f"it is not valid JSON: {error.msg}. Mend it.", error.lineno) from None
    if not isinstance(notebook, dict) or not isinstance(notebook.get("cells"), list):
        raise Unreadable("it is no notebook of format 4. Open and save it in Jupyter.")
    if not _is_python(notebook.get("metadata")):
        return
    cells_at, _ = _members(text, text.index("{"))["cells"]
    spans = _spans(text, cells_at)
    for number, (cell, (start, _)) in enumerate(zip(notebook["cells"], spans, strict=True), 1):
        if isinstance(cell, dict) and cell.get("cell_type") == "code":
            source = cell.get("source")
            if not isinstance(source, str | list) or not all(isinstance(s, str) for s in source):
                raise Unreadable(f"the source of cell {number} is no text. Mend it.")
            yield number, _members(text, start)["source"], split_lines("".join(source))


def _is_python(metadata: object) -> bool:
    match metadata:
        case {"kernelspec": {"language": str(name)}} | {"language_info": {"name": str(name)}}:
            return "python" in name.lower()
    return True


def _spans(text: str, start: int) -> list[tuple[int, int]]:
    """Where each item of a JSON array stands, or each key and value of an object."""
    spans: list[tuple[int, int]] = []
    end = start + 1
    while True:
        gap = _PUNCTUATION.match(text, end)
        start = gap.end() if gap else end
        if text[start] in "]}":
            return spans
        _, end = _DECODER.raw_decode(text, start)
        spans.append((start, end))


def _members(text: str, start: int) -> dict[str, tuple[int, int]]:
    spans = _spans(text, start)
    keys = [json.loads(text[left:right]) for left, right in spans[::2]]
    return dict(zip(keys, spans[1::2], strict=True))


def _dump_like(old: str, source: str) -> str:
    """Write a cell's source as JSON, in the layout that its old source has."""
    if old.startswith('"'):
        return json.dumps(source, ensure_ascii=old.isascii())
    spans = _spans(old, 0)
    spelled = {json.loads(old[start:end]): old[start:end] for start, end in spans}
    items = [
        spelled.get(line) or json.dumps(line, ensure_ascii=old.isascii())
        for line in _cut_like([json.loads(old[start:end]) for start, end in spans], source)
    ]
    opening, closing = old[: spans[0][0]], old[spans[-1][1] :]
    comma = old[spans[0][1] : spans[1][0]] if len(spans) > 1 else f",{opening[1:]}"
    return opening + comma.join(items) + closing if items else "[]"


def _cut_like(old: list[str], source: str) -> list[str]:
    """Jupyter makes an item of each line. Other tools put several in one, or all."""
    sizes = [len(split_lines(item)) for item in old]
    lines = split_lines(source)
    if max(sizes) <= 1:
        return lines
    # Each line that stays is in its old item, and a new one is with the line before it.
    homes = [number for number, size in enumerate(sizes) for _ in range(size)]
    items = [""] * len(old)
    changes = SequenceMatcher(None, split_lines("".join(old)), lines).get_opcodes()
    for _, start, stop, first, last in changes:
        for at, line in enumerate(lines[first:last], start):
            items[homes[max(min(at, stop - 1), 0)]] += line
    return list(filter(None, items))
