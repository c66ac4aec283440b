"""``pipe-adapter run``: become the target, with the shims on in every Python that it starts."""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
from pathlib import Path

from pipe_adapter import compat
from pipe_adapter.cli.main import CommandError

STARTUP = str(Path(compat.__file__).with_name("startup"))
_DEVICES = "PIPE_ADAPTER_CPU_DEVICES"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-h] [--cpu] [--verify] (SCRIPT | -m MODULE | COMMAND) [ARGS ...]"
    parser.epilog = "example: pipe-adapter run --cpu train.py --epochs 1"
    parser.add_argument(
        "--cpu",
        action="store_true",
        help=f"try a GPU script without a GPU: pretend that there are 4, or ${_DEVICES}",
    )
    parser.add_argument(
        "--verify",
        action="store_true",
        help="compare each pipe with the plain model on its first batch, and stop if they differ",
    )
    parser.add_argument(
        "-m", dest="module", action="store_true", help="the target is a module, as in python -m"
    )
    parser.add_argument(
        "target",
        nargs=argparse.REMAINDER,
        metavar="TARGET ARGS",
        help="a script, a module or an installed command such as torchrun, then its own arguments",
    )


def main(args: argparse.Namespace) -> int:
    words = args.target[1:] if args.target[:1] == ["--"] else args.target
    if not words:
        raise CommandError("name what to run, for example: pipe-adapter run train.py --epochs 3")
    program = [sys.executable, "-m", words[0]] if args.module else _program(words[0])
    try:
        return _become([*program, *words[1:]], _environment(args.cpu, args.verify))
    except OSError as error:
        raise CommandError(
            f"cannot start {words[0]}: {error.strerror}.\n"
            "If it is a script, check its #! line, or name its interpreter before it."
        ) from None


def _program(target: str) -> list[str]:
    """The start of the command line that runs ``target``."""
    if not target.endswith(".py"):
        # This environment's commands come first, even if it has not been activated.
        path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
        if command := shutil.which(target, path=path):
            return [command]
        if local := shutil.which(os.path.join(os.curdir, target)):
            return [local]
    if target == "-" or os.path.exists(target):
        return [sys.executable, "--", target]
    raise CommandError(
        f"{target} is neither a file nor an installed command.\n"
        "Check its path. For a module, use: pipe-adapter run -m MODULE"
    )


def _environment(cpu: bool, verify: bool) -> dict[str, str]:
    environment = dict(os.environ)
    # An empty entry would put the working directory on the path.
    inherited = environment.get("PYTHONPATH")
    environment["PYTHONPATH"] = STARTUP + os.pathsep + inherited if inherited else STARTUP
    if cpu:
        count = environment.get(_DEVICES) or "4"
        if not count.isdecimal() or int(count) < 1:
            raise CommandError(f"{_DEVICES} must be a number of GPUs, such as 8, not {count!r}.")
        environment |= {"PIPE_ADAPTER_CPU": "1", _DEVICES: count}
        notice = f"pretending that there are {count} GPU(s). Each is a CPU worker."
        print(f"pipe-adapter run: {notice}", file=sys.stderr, flush=True)
    if verify:
        environment["PIPE_ADAPTER_VERIFY"] = "1"
    return environment


def _become(command: list[str], environment: dict[str, str]) -> int:
    """Replace this process, so that input, signals and the exit status need no forwarding."""
    if sys.platform == "win32":
        # There, exec returns to the shell at once. The console sends Ctrl-C to the child itself.
        signal.signal(signal.SIGINT, lambda number, frame: None)
        return subprocess.call(command, env=environment)
    # Python ignores these two, and the target would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    os.execve(command[0], command, environment)
