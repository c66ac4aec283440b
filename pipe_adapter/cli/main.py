"""Find the subcommand and hand over to it.

A subcommand is the module ``pipe_adapter.cli.<name>``, with ``add_arguments(parser)`` and
``main(args) -> int``. It raises :class:`CommandError` for anything that the user can put right.
"""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module

from pipe_adapter import __version__

COMMANDS = {
    "run": "run a script, module or command with the old Pipe import paths served",
    "migrate": "rewrite source code so that it needs no shim",
    "convert": "convert a checkpoint between key layouts and balances",
    "plan": "choose a balance, and what to recompute, without running the model",
    "bench": "measure speed and memory against the plain model and the old Pipes",
}


class CommandError(Exception):
    """A failure that is shown as its message alone, with exit status 2."""


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(
        prog="pipe-adapter", epilog="example: pipe-adapter run train.py --epochs 3"
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, description=summary)
        # Most subcommands import torch, which takes seconds, so only the chosen one loads.
        if argv and argv[0] == name:
            command = import_module(f"pipe_adapter.cli.{name}")
            command.add_arguments(subparser)

    args = parser.parse_args(argv)
    try:
        return command.main(args)
    except CommandError as error:
        print(f"pipe-adapter {argv[0]}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
