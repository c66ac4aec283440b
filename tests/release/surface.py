"""Describe the public names and the commands as plain data."""

import argparse
import inspect
import io
import runpy
import sys
from contextlib import redirect_stdout
from pkgutil import resolve_name
from unittest import mock

MODULES = ["pipe_adapter", "pipe_adapter.compat", "pipe_adapter.skip"]
METHODS = [
    "pipe_adapter:Pipe.forward",
    "pipe_adapter:Pipe.train_step",
    "pipe_adapter:Pipe.trace",
    "pipe_adapter:DistributedPipe.forward",
    "pipe_adapter:DistributedPipe.train_step",
    "pipe_adapter:DistributedPipe.clip_grad_norm_",
    "pipe_adapter:DistributedPipe.register_comm_hook",
    "pipe_adapter:DistributedPipe.load_state_dict",
    "pipe_adapter.compat:FairscalePipe.forward",
    "pipe_adapter.compat:GPipe.forward",
    "pipe_adapter.compat:TorchPipe.forward",
    "pipe_adapter.compat:DeferredBatchNorm.convert_deferred_batch_norm",
    "pipe_adapter.compat:Skippable.isolate",
]
# Programs call these with no arguments, or with those of a base class.
UNSIGNED = ["skip", "TORCHGPIPE_VERSION", "BalanceError", "Namespace", "PipeSequential"]
COMMANDS = ["run", "migrate", "convert", "plan", "bench"]
PLAN = ["plan", "tests.release.models:named", "--input", "64x4", "--chunks", "2"]
PLAN += ["--balance", "1,3", "--memory", "1MiB", "--json"]


def parameters(name):
    """Each parameter as ``[name, kind]``, with the ``repr`` of its default if it has one."""
    return [
        [p.name, p.kind.name, *([] if p.default is p.empty else [repr(p.default)])]
        for p in inspect.signature(resolve_name(name)).parameters.values()
    ]


def command(*words):
    """Run ``pipe-adapter`` in this process, and return what it prints."""
    with (
        mock.patch.object(sys, "argv", ["pipe-adapter", *map(str, words)]),
        redirect_stdout(io.StringIO()) as printed,
    ):
        try:
            runpy.run_module("pipe_adapter", run_name="__main__")
        except SystemExit as stop:
            assert not stop.code, printed.getvalue()
    return printed.getvalue()


def flags(name):
    """The command's arguments by flag, or by position."""
    with mock.patch.object(argparse.ArgumentParser, "print_help", autospec=True) as print_help:
        command(name, "--help")
    positions = map(str, range(100))
    return {
        flag: {
            "nargs": action.nargs,
            "required": action.required,
            "choices": action.choices and list(action.choices),
        }
        for action in print_help.call_args.args[0]._actions
        for flag in action.option_strings or [next(positions)]
    }
