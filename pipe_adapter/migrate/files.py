"""Work out one file's migration, without writing anything."""

from dataclasses import dataclass, replace
from pathlib import Path

from pipe_adapter.migrate.discover import load
from pipe_adapter.migrate.documents import Document
from pipe_adapter.migrate.nesting import too_deep
from pipe_adapter.migrate.program import parse, quick_parse
from pipe_adapter.migrate.project import Project
from pipe_adapter.migrate.references import mentions_old_pipe
from pipe_adapter.migrate.report import Remark, Unreadable
from pipe_adapter.migrate.rewrite import joined, rewrite


@dataclass(frozen=True)
class Migration:
    path: Path
    before: bytes
    after: bytes
    diff: str
    #: Each remark, after its place in the file.
    remarks: list[tuple[str, Remark]]


def migrate_file(path: Path, project: Project) -> Migration:
    """Raises ``OSError`` only. A file that cannot be rewritten comes back with a remark."""
    data = path.read_bytes()
    document = None
    try:
        document = load(path, data)
        lines, remarks = _rewrite(document, path, project)
    except Unreadable as error:
        mentions = mentions_old_pipe(data.replace(b"\0", b"").decode("latin-1"))
        place = document.place(error.line) if document else str(error.line)
        remark = Remark(error.line, f"left alone: {error}", todo=mentions)
        return Migration(path, data, data, "", [(place, remark)])
    placed = [(document.place(r.line), r) for r in sorted(remarks + document.remarks)]
    if lines == document.lines:
        return Migration(path, data, data, "", placed)
    diff = "".join(document.diff(lines, path.as_posix()))
    return Migration(path, data, document.encode(lines), diff, placed)


def _rewrite(document: Document, path: Path, project: Project) -> tuple[list[str], list[Remark]]:
    text = joined(document.lines)
    try:
        if not mentions_old_pipe(text):
            if quick_parse(text) is None:
                parse(text)  # LibCST also knows the syntax of newer Pythons than this one.
            return document.lines, []
        outside = project.outside(path)
        return rewrite(
            document.lines, replace(outside, names=outside.names | document.hidden_names)
        )
    except RecursionError:
        raise too_deep(text) from None
