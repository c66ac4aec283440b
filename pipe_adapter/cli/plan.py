"""``pipe-adapter plan``: build a model on the meta device, and print its plan."""

import argparse
import json
import os
import re
import runpy
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import reduce
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import nn

from pipe_adapter._utils.files import replacing
from pipe_adapter.batch.microbatch import Chunk
from pipe_adapter.blocks.huggingface import is_pretrained
from pipe_adapter.cli.main import CommandError
from pipe_adapter.planning import Plan, pretrained, report
from pipe_adapter.planning.api import check_torch, profiler_for
from pipe_adapter.planning.planner import MOST_CHUNKS, PLANNED, Planner
from pipe_adapter.planning.profiling.profiler import LayerError
from pipe_adapter.planning.workload import INFERENCE, OPTIMIZERS, stage_devices
from pipe_adapter.split.balance import parse_balance
from pipe_adapter.split.devices import parse_devices

_EXAMPLE = "example: pipe-adapter plan openai-community/gpt2 --input 32x1024 --memory 8GiB"
_HOW_TO_NAME_CODE = "Write MODULE:NAME or FILE.py:NAME for a function, such as my_module:build."
_PICTURES = (".png", ".svg", ".pdf")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = _EXAMPLE
    add = parser.add_argument
    add(
        "model",
        help="a Hugging Face model's name or folder; or MODULE:NAME or FILE.py:NAME, a function "
        "that returns a model",
    )
    add(
        "--input",
        action="append",
        required=True,
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="the whole batch, such as 32x512:int64, or labels=32:int64 for a keyword; may repeat",
    )
    add("--stages", type=int, help="the number of devices (default: the fewest that fit --memory)")
    add("--memory", metavar="SIZE", help="such as 24GiB, or one for each device: 16GiB,24GiB")
    add("--chunks", type=int, help=f"micro-batches, up to {MOST_CHUNKS} (default: chosen for you)")
    add("--schedule", choices=PLANNED, default="1f1b", help="default: 1f1b; pipe(x) is gpipe")
    add("--blocks", metavar="NAME", help="the list of blocks to cut between (default: found)")
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="convert the weights to this")
    add("--optimizer", choices=list(OPTIMIZERS), default="adam", help="default: adam")
    add("--autocast", choices=["bfloat16", "float16"], help="plan for mixed precision")
    add("--batch-dim", type=int, default=0, metavar="DIM", help="where the inputs' batch is")
    add("--measure", action="store_true", help="time the real layers instead of counting FLOPs")
    add("--balance", help="your own split, such as 3,3,3,3, to judge beside the planned one")
    add("--json", action="store_true", help="print JSON instead of tables")
    add("--plot", nargs="?", const="plan.png", metavar="FILE", help="draw it (default: plan.png)")


def main(args: argparse.Namespace) -> int:
    with _reported(RuntimeError):
        check_torch()
    if args.plot is not None:
        _check_picture(Path(args.plot))
    with _reported(ValueError, TypeError, LayerError):
        stages = _stage_count(args)
        inputs = list(map(_parse_input, args.input))
        # What the user's code prints must not end up in the JSON.
        with redirect_stdout(sys.stderr), _importing_nearby(args.model):
            module = _model(args)
            ours, theirs = _plans(module, _sample(inputs, module, args), stages, args)

    if args.json:
        print(json.dumps(report.as_json(ours, theirs), indent=2))
    elif theirs is None:
        print(ours)
    else:
        print(f"Planned: {ours}\n\nYours: {theirs}\n\n{report.verdict(ours, theirs)}")
    if args.plot is not None:
        plans = {"Planned": ours} if theirs is None else {"Planned": ours, "Yours": theirs}
        _save_picture(plans, Path(args.plot))
    return 0


def _plans(
    module: Any, sample: dict[int | str, Any], stages: int | None, args: argparse.Namespace
) -> tuple[Plan, Plan | None]:
    inputs = tuple(value for key, value in sample.items() if isinstance(key, int))
    kwargs = {key: value for key, value in sample.items() if isinstance(key, str)}
    profiler = profiler_for(module, inputs, kwargs, args.blocks, args.measure, args.schedule)
    planner = Planner(profiler, args.schedule, args.optimizer)
    balance = args.balance and parse_balance(args.balance, len(profiler.layers))
    dtype = args.autocast and getattr(torch, args.autocast)
    with torch.autocast(parse_devices(None, 1)[0].type, dtype, enabled=dtype is not None):
        ours = planner.best(stages, args.memory, args.chunks)
        return ours, planner.judge(balance, ours) if balance else None


@contextmanager
def _reported(*kinds: type[Exception]) -> Iterator[None]:
    try:
        yield
    except kinds as error:
        raise CommandError(str(error)) from error


def _stage_count(args: argparse.Namespace) -> int | None:
    if args.balance is None:
        if args.stages is None and args.memory is None:
            raise CommandError(
                "say how many stages there are, as in --stages 4, or how much memory each has, "
                "as in --memory 24GiB."
            )
        return args.stages
    count, each = len(parse_balance(args.balance)), len(stage_devices(args.schedule, 1))
    if count % each:
        raise CommandError(f"{args.schedule} needs an even number of stages in --balance.")
    if args.stages not in (None, count // each):
        raise CommandError(
            f"--balance has {count} stage(s), but --stages is {args.stages}. Leave --stages out."
        )
    return count // each


class _InputSpec(NamedTuple):
    name: str
    shape: list[int]
    dtype: torch.dtype | None


def _parse_input(text: str) -> _InputSpec:
    keyword, _, form = text.strip().rpartition("=")
    shape, _, name = form.partition(":")
    dtype = vars(torch).get(name.removeprefix("torch."))
    sizes = re.split("[xX,\N{MULTIPLICATION SIGN}]", shape)
    if not all(re.fullmatch(r"\s*[1-9]\d{0,17}\s*", size) for size in sizes):
        raise CommandError(f"--input {text!r} is no shape. Write it like 32x512 or 32x512:int64.")
    if name and not isinstance(dtype, torch.dtype):
        raise CommandError(f"--input {text!r} names no dtype. Use one such as float32 or int64.")
    return _InputSpec(keyword.strip(), [int(size) for size in sizes], dtype)


def _sample(specs: list[_InputSpec], module: Any, args: argparse.Namespace) -> dict[int | str, Any]:
    """The inputs by position or by keyword."""
    weights = module.parameters() if isinstance(module, nn.Module) else ()
    floating = next((weight.dtype for weight in weights if weight.is_floating_point()), None)
    sample: dict[int | str, Any] = {}
    for position, (name, shape, dtype) in enumerate(specs):
        if is_pretrained(module):
            name = name or ("" if position else module.main_input_name)
            dtype = dtype or pretrained.dtype_of(name)
        with _reported(RuntimeError):  # More elements than torch can count.
            blank = torch.empty(shape, dtype=dtype or floating, device="meta")
        sample[name or position] = Chunk(blank, args.batch_dim)
    if is_pretrained(module):
        return pretrained.usual_keywords(module, sample, args.schedule == INFERENCE) | sample
    return sample


def _model(args: argparse.Namespace) -> Any:
    spec, dtype = args.model, args.dtype and getattr(torch, args.dtype)
    if _names_code(spec):
        module = _build(spec, args.measure)
    else:
        module = _calling(
            lambda: pretrained.from_configuration(spec, dtype),
            f"reading the configuration of {spec!r}",
            f"\nName a Hugging Face model or its folder. {_HOW_TO_NAME_CODE}",
        )
    return module.to(dtype) if dtype and isinstance(module, nn.Module) else module


def _names_code(spec: str) -> bool:
    if os.path.exists(spec) and not spec.endswith(".py"):
        return False
    return ":" in spec or spec.endswith(".py") or os.path.exists(f"{spec}.py")


@contextmanager
def _importing_nearby(spec: str) -> Iterator[None]:
    """Find modules as ``python -m MODULE`` or ``python FILE.py`` would."""
    source = spec.rpartition(":")[0]
    folder = str(Path(source).resolve().parent) if source.endswith(".py") else os.getcwd()
    sys.path.insert(0, folder)
    try:
        yield
    finally:
        sys.path.remove(folder)


def _build(spec: str, real: bool) -> nn.Module:
    source, _, name = spec.rpartition(":")
    if not source or not name:
        raise CommandError(
            f"{spec!r} does not say which function builds the model.\n{_HOW_TO_NAME_CODE}"
        )
    home = _calling(lambda: _load(source), f"importing {source}")
    try:
        found: Any = reduce(getattr, name.split("."), home)
    except AttributeError:
        raise CommandError(f"{source} has no {name!r}. Name a function in it.") from None
    if isinstance(found, nn.Module) or not callable(found):
        return found
    if real:
        return _calling(found, f"{spec}()")
    with torch.device("meta"):
        return _calling(
            found,
            f"{spec}() on the meta device",
            "\nIt must take no arguments. If it needs real tensors, pass --measure, or let it "
            'build inside `with torch.device("cpu"):`.',
        )


def _load(source: str) -> Any:
    argv, sys.argv = sys.argv, [source]  # A script that reads its flags must not see ours.
    try:
        if source.endswith(".py"):
            return SimpleNamespace(**runpy.run_path(source))
        return import_module(source)
    finally:
        sys.argv = argv


def _calling(function: Callable[[], Any], what: str, advice: str = "") -> Any:
    try:
        return function()
    except Exception as error:  # The user's code may raise anything.
        raise CommandError(f"{what} raised {type(error).__name__}: {error}{advice}") from error


def _check_picture(path: Path) -> None:
    if path.suffix.lower() not in _PICTURES:
        raise CommandError(f"--plot {path} must end in one of {', '.join(_PICTURES)}.")
    if not path.parent.is_dir():
        raise CommandError(f"cannot write {path}: there is no folder {path.parent}.")
    if find_spec("matplotlib") is None:
        raise CommandError("--plot needs matplotlib: pip install matplotlib")


def _save_picture(plans: dict[str, Plan], path: Path) -> None:
    from pipe_adapter.planning.picture import draw

    with _reported(OSError), replacing(path) as draft:
        draw(plans).savefig(draft, format=path.suffix[1:].lower(), dpi=150)
    print(f"Wrote {path}", file=sys.stderr)
