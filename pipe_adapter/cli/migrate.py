"""``pipe-adapter migrate``: the diff goes to standard output, and everything else to stderr."""

import argparse
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from pipe_adapter._utils.files import replacing
from pipe_adapter.cli.main import CommandError
from pipe_adapter.migrate.discover import sources_in
from pipe_adapter.migrate.files import Migration, migrate_file
from pipe_adapter.migrate.project import Project


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example: pipe-adapter migrate --write src/ train.ipynb"
    parser.add_argument(
        "paths", nargs="+", type=Path, metavar="PATH", help="a Python file, a notebook or a folder"
    )
    parser.add_argument("--write", action="store_true", help="apply the diff to the files")
    parser.add_argument(
        "--check", action="store_true", help="exit 1 if anything is left to migrate"
    )


def main(args: argparse.Namespace) -> int:
    failures: list[str] = []
    paths = _find(args.paths, failures)
    project = Project(paths)
    # Each decision looks at the other files, so none is written until all are decided.
    migrations = []
    for path in paths:
        try:
            migrations.append(migrate_file(path, project))
        except OSError as error:
            failures.append(f"cannot read {path}: {error.strerror}")

    changes = [migration for migration in migrations if migration.after != migration.before]
    written = [change for change in changes if args.write and _write(change, failures)]
    for migration in migrations:
        _show(migration)
    todos = sum(remark.todo for migration in migrations for _, remark in migration.remarks)
    print(_summary(len(migrations), len(changes), len(written), todos, args.write), file=sys.stderr)
    if failures:
        raise CommandError("\n".join(failures))
    return int(args.check and (todos > 0 or len(written) < len(changes)))


def _find(paths: Sequence[Path], failures: list[str]) -> list[Path]:
    def unreadable(error: OSError) -> None:
        failures.append(f"cannot read {error.filename}: {error.strerror}")

    found: dict[Path, Path] = {}
    for path in paths:
        if not os.path.isdir(path) and not os.path.isfile(path):
            raise CommandError(f"there is no file or folder {path}. Nothing was changed.")
        for file in sources_in(path, unreadable) if path.is_dir() else [path]:
            found.setdefault(file.resolve(), file)
    return list(found.values())


def _write(migration: Migration, failures: list[str]) -> bool:
    try:
        if migration.path.read_bytes() != migration.before:
            failures.append(f"{migration.path} changed meanwhile, and was left alone. Run again.")
            return False
        with replacing(migration.path) as draft:
            draft.write_bytes(migration.after)
    except OSError as error:
        failures.append(f"cannot write {migration.path}: {error.strerror}. It is as it was.")
        return False
    return True


def _show(migration: Migration) -> None:
    encoding = sys.stdout.encoding or "utf-8"  # The user's text may not fit the terminal's.
    print(migration.diff.encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)
    for place, remark in migration.remarks:
        kind = "todo" if remark.todo else "note"
        print(f"{migration.path}:{place}: {kind}: {remark.message}", file=sys.stderr)


def _summary(read: int, changes: int, written: int, todos: int, write: bool) -> str:
    if not changes and not todos:
        return f"Nothing to migrate in {read} file(s)."
    if write:
        summary = f"Rewrote {written} of {read} file(s)."
    else:
        summary = f"Would rewrite {changes} of {read} file(s){'; --write does' * bool(changes)}."
    return f"{summary} {todos} place(s) left to migrate by hand." if todos else summary
