"""``pipe-adapter bench``: measure speed and memory against the plain model and the old Pipes."""

import argparse
import os
import sys
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from pipe_adapter.bench.case import Case
from pipe_adapter.bench.documents import BadInput
from pipe_adapter.bench.environment import describe_environment
from pipe_adapter.bench.labels import labels
from pipe_adapter.bench.measure import measure
from pipe_adapter.bench.options import OPTIONS, switch
from pipe_adapter.bench.plot import check_plot, save_plot
from pipe_adapter.bench.report import (
    format_comparison,
    format_environment,
    format_notes,
    format_outcome,
)
from pipe_adapter.bench.results import Outcome, Results, read_results, write_results
from pipe_adapter.bench.settings import Settings, make_cases, read_settings
from pipe_adapter.cli.main import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "example: pipe-adapter bench --model unet --rivals train-step:never,fairscale"
    parser.add_argument("settings", nargs="?", type=Path, help="a JSON file; flags override it")
    for key, option in OPTIONS.items():
        default = option.default[0] if isinstance(option.default, list) else option.default
        summary = option.help if default is None else f"{option.help} (default: {default})"
        if key == "sizes":
            parser.add_argument("--size", action="append", metavar="NAME=VALUE", help=summary)
        elif option.read is switch:
            parser.add_argument(f"--{key}", action=argparse.BooleanOptionalAction, help=summary)
        else:
            parser.add_argument(f"--{key}", help=summary)
    parser.add_argument("--output", type=Path, metavar="FILE", help="write the results as JSON")
    parser.add_argument(
        "--compare",
        type=Path,
        metavar="FILE",
        help="show what changed since these results; with no settings file or --model, rerun them",
    )
    parser.add_argument(
        "--plot", type=Path, metavar="FILE", help="draw speed and memory against chunks"
    )
    parser.add_argument("--list", action="store_true", help="list the cases, and measure nothing")


def main(args: argparse.Namespace) -> int:
    try:
        old = read_results(args.compare) if args.compare else None
        description, cases = _cases(args, old)
        _check_destinations(args, cases)
    except BadInput as error:
        raise CommandError(str(error)) from None
    if args.list:
        for case in cases:
            print(f"{case.title()}: {', '.join(labels(case))}")
        return 0

    created = datetime.now(timezone.utc).isoformat(timespec="seconds")
    results = Results(description, created, describe_environment())
    _show(format_environment(results))
    for case in cases:
        results.outcomes.append(_measure(case))
        _show(format_outcome(results.outcomes[-1]))
    _show(format_notes(results))
    if old:
        _show(format_comparison(old, results))
    _save(results, args)
    return 1 if any(outcome.failed for outcome in results.outcomes) else 0


def _flags(args: argparse.Namespace) -> dict[str, Any]:
    flags = {key: value for key in OPTIONS if (value := getattr(args, key, None)) is not None}
    for size in args.size or []:
        name, equals, value = size.partition("=")
        if not equals:
            raise BadInput(f"--size takes NAME=VALUE, such as layers=8, but it is {size!r}.")
        flags.setdefault("sizes", {})[name] = value
    return flags


def _cases(args: argparse.Namespace, old: Results | None) -> tuple[str, list[Case]]:
    each: list[Settings] = [{}]
    description = ""
    if args.settings:
        description, each = read_settings(args.settings)
    elif old and not args.model:
        description, each = old.description, [outcome.case.settings() for outcome in old.outcomes]
    cases = make_cases(each, _flags(args))
    if old and not any(o.case.work() == case.work() for o in old.outcomes for case in cases):
        raise BadInput(
            f"{args.compare} has no case in common with this run.\n"
            f"To run its cases again, use: pipe-adapter bench --compare {args.compare}"
        )
    return description, cases


def _check_destinations(args: argparse.Namespace, cases: Sequence[Case]) -> None:
    if args.plot:
        check_plot(args.plot, cases)
    taken = [args.settings.resolve()] if args.settings else []
    for path in filter(None, (args.output, args.plot)):
        target = path.resolve()
        if target in taken:
            raise BadInput(f"{path} is named twice, and would be overwritten.\nUse another name.")
        if target.exists() and not target.is_file():
            raise BadInput(f"cannot write {path}: it is not a plain file.")
        if not (target.parent.is_dir() and os.access(target.parent, os.W_OK)):
            raise BadInput(f"cannot write {path}: {target.parent} is no writable folder.")
        taken.append(target)


def _measure(case: Case) -> Outcome:
    try:
        return measure(case, _progress)
    finally:
        _progress("")


def _progress(message: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\x1b[K{message}", end="", file=sys.stderr, flush=True)


def _show(block: str) -> None:
    if block:
        # A description may hold characters that the terminal's encoding lacks.
        encoding = sys.stdout.encoding or "utf-8"
        print(block.encode(encoding, "replace").decode(encoding), end="\n\n", flush=True)


def _save(results: Results, args: argparse.Namespace) -> None:
    for path, write in (args.output, write_results), (args.plot, save_plot):
        try:
            if path:
                write(results, path)
        except OSError as error:
            raise CommandError(f"cannot write {path}: {error}") from None
