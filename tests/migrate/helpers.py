from textwrap import dedent
from typing import NamedTuple

from pipe_adapter.migrate.documents import split_lines
from pipe_adapter.migrate.program import Outside
from pipe_adapter.migrate.references import mentions_old_pipe
from pipe_adapter.migrate.rewrite import rewrite

TORCH = "torch.distributed.pipeline.sync"


class Result(NamedTuple):
    code: str
    notes: list[str]
    todos: list[tuple[int, str]]


def clean(source):
    return dedent(source).lstrip("\n")


def migrated(source):
    """Migrate some code, and check that a second run changes nothing."""
    lines, remarks = rewrite(split_lines(clean(source)), Outside())
    code = "".join(lines)
    assert mentions_old_pipe(source) or (code, remarks) == (clean(source), [])
    if mentions_old_pipe(code):
        assert "".join(rewrite(split_lines(code), Outside()).lines) == code
    return Result(
        code,
        [remark.message for remark in remarks if not remark.todo],
        [(remark.line, remark.message) for remark in remarks if remark.todo],
    )
