"""``pipe-adapter plan``: build a model on the meta device, and print its plan."""

import argparse
import json
import os
import re
import runpy
import sys
import warnings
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
from pipe_adapter.batch.markers import Chunk, NoChunk
from pipe_adapter.cli.main import CommandError
from pipe_adapter.huggingface import configuration, is_pretrained
from pipe_adapter.huggingface.quantization import QUANTIZATIONS, bitsandbytes_settings, quantized
from pipe_adapter.model.balance import PLAN_HINT, parse_balance
from pipe_adapter.model.devices import parse_devices
from pipe_adapter.model.layers import is_plain_sequential
from pipe_adapter.planning import Plan, report
from pipe_adapter.planning.api import check_torch, profiler_for
from pipe_adapter.planning.planner import MOST_CHUNKS, PLANNED, Planner
from pipe_adapter.planning.profiling.profiler import LayerError
from pipe_adapter.planning.workload import INFERENCE, OPTIMIZERS, stage_devices

_EXAMPLE = "example: pipe-adapter plan openai-community/gpt2 --input 32x1024 --memory 8GiB"
_HOW_TO_NAME_CODE = "Write MODULE:NAME or FILE.py:NAME for a function, such as my_module:build."
_PICTURES = (".png", ".svg", ".pdf")
_HOW_TO_SPLIT = (
    "Give every --input the same size on the batch's dimension, which --batch-dim sets. Write "
    "--whole-input for one that each micro-batch gets whole."
)
# The library's messages advise its keywords and functions. These are the command's words for them.
_TRANSLATIONS: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"\nName the modules .* blocks=\[\]\.": "",
    r"\b(balance|blocks)=\[([^\]]*)\]": lambda m: f"--{m[1]} {_bare(m[2])}",
    r"\b(schedule|chunks)='?(\w+)'?": r"--\1 \2",
    r"\bbatch_dim=": "--batch-dim ",
    r"\b(measure|offload)=True": r"--\1",
    r"Leave quantization out": "Leave --quantization out",
    r"Leave it out to use find_blocks\(model\)": "Leave --blocks out to have them found",
    r"Wrap a tensor that every micro-batch needs whole.*": _HOW_TO_SPLIT,
    r"For example: plan\(module.*": "Give its first input with no name, as in --input 32x512.",
    f" {re.escape(PLAN_HINT)}": "",
}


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
    add(
        "--whole-input",
        action="append",
        default=[],
        metavar="NAME=SHAPE[:DTYPE]",
        help="a keyword that each micro-batch gets whole, such as a mask; may repeat",
    )
    add("--stages", type=int, help="the number of devices (default: the fewest that fit --memory)")
    add("--memory", metavar="SIZE", help="such as 24GiB, or one for each device: 16GiB,24GiB")
    add("--chunks", type=int, help=f"micro-batches, up to {MOST_CHUNKS} (default: chosen for you)")
    add("--schedule", choices=PLANNED, default="1f1b", help="default: 1f1b; pipe(x) is gpipe")
    add(
        "--blocks", metavar="NAMES", help="a list of blocks, or blocks such as a,b (default: found)"
    )
    add("--dtype", choices=["float32", "bfloat16", "float16"], help="convert the weights to this")
    add("--quantization", choices=list(QUANTIZATIONS), help="as bitsandbytes loads the weights")
    add("--lora", type=int, metavar="RANK", help="train only LoRA adapters of this rank")
    add("--lora-targets", metavar="NAMES", help="such as q_proj,v_proj (default: all-linear)")
    add(
        "--cublas-workspace", metavar="SIZE", help="for each thread (default: this GPU's, or 32MiB)"
    )
    add("--offload", action="store_true", help="keep the blocks' frozen weights in host memory")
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
    _check_lora(args)
    with _reported(ValueError, TypeError, LayerError), _translating_warnings():
        stages = _stage_count(args)
        inputs = list(map(_parse_input, args.input))
        inputs += [_parse_input(text, whole=True) for text in args.whole_input]
        # What the user's code prints must not end up in the JSON.
        with redirect_stdout(sys.stderr), _importing_nearby(args.model):
            module = _model(args)
            sample = _sample(inputs, module, args)
            if args.lora is not None:
                module = _with_lora(module, args.lora, args.lora_targets or "all-linear")
            with quantized(module, args.quantization):
                ours, theirs = _plans(module, sample, stages, args)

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
    blocks = _names(args.blocks) if "," in (args.blocks or "") else args.blocks
    profiler = profiler_for(
        module, inputs, kwargs, blocks, args.measure, args.schedule, args.offload
    )
    planner = Planner(profiler, args.schedule, args.optimizer, args.cublas_workspace, args.offload)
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
        raise CommandError(_translated(str(error))) from error


@contextmanager
def _translating_warnings() -> Iterator[None]:
    def show(message: Any, *details: Any) -> None:
        print(f"Warning: {_translated(str(message))}", file=sys.stderr)

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def _translated(message: str) -> str:
    for pattern, replacement in _TRANSLATIONS.items():
        message = re.sub(pattern, replacement, message)
    return message


def _bare(items: str) -> str:
    return items.replace("'", "").replace(" ", "")


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _stage_count(args: argparse.Namespace) -> int | None:
    if args.balance is None:
        if args.stages is None and args.memory is None:
            raise CommandError(
                "say how many stages there are, as in --stages 4, or how much memory each has, "
                "as in --memory 24GiB."
            )
        return args.stages
    if args.offload:
        raise CommandError("--offload deals the blocks out by itself. Leave --balance out.")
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
    whole: bool


def _parse_input(text: str, whole: bool = False) -> _InputSpec:
    keyword, _, form = text.strip().rpartition("=")
    given = f"--whole-input {text!r}" if whole else f"--input {text!r}"
    if whole and not keyword:
        raise CommandError(f"{given} has no name. Write it like mask=512x512.")
    shape, _, name = form.partition(":")
    dtype = vars(torch).get(name.removeprefix("torch."))
    sizes = re.split("[xX,\N{MULTIPLICATION SIGN}]", shape)
    if not all(re.fullmatch(r"\s*[1-9]\d{0,17}\s*", size) for size in sizes):
        raise CommandError(f"{given} is no shape. Write it like 32x512 or 32x512:int64.")
    if name and not isinstance(dtype, torch.dtype):
        raise CommandError(f"{given} names no dtype. Use one such as float32 or int64.")
    return _InputSpec(keyword.strip(), [int(size) for size in sizes], dtype, whole)


def _sample(specs: list[_InputSpec], module: Any, args: argparse.Namespace) -> dict[int | str, Any]:
    """The inputs by position or by keyword."""
    weights = module.parameters() if isinstance(module, nn.Module) else ()
    floating = next((weight.dtype for weight in weights if weight.is_floating_point()), None)
    sample: dict[int | str, Any] = {}
    for position, (name, shape, dtype, whole) in enumerate(specs):
        if is_pretrained(module):
            name = name or ("" if position else module.main_input_name)
            dtype = dtype or configuration.dtype_of(name)
        with _reported(RuntimeError):  # More elements than torch can count.
            blank = torch.empty(shape, dtype=dtype or floating, device="meta")
        sample[name or position] = NoChunk(blank) if whole else Chunk(blank, args.batch_dim)
    if is_pretrained(module):
        return configuration.usual_keywords(module, sample, args.schedule == INFERENCE) | sample
    return sample


def _model(args: argparse.Namespace) -> Any:
    spec, dtype = args.model, args.dtype and getattr(torch, args.dtype)
    if _names_code(spec):
        module = _build(spec, args.measure)
        return module.to(dtype) if dtype and isinstance(module, nn.Module) else module
    try:
        config = configuration.read_configuration(spec)
    except configuration.UnknownModelError as error:
        advice = f"Name a Hugging Face model or its folder. {_HOW_TO_NAME_CODE}"
        raise CommandError(f"{error}\n{advice}") from error
    if saved := getattr(config, "quantization_config", None):
        if dtype or args.quantization:
            del config.quantization_config
        elif bitsandbytes_settings(saved) is None:
            raise CommandError(
                f"the weights of {spec!r} are quantized, and not by bitsandbytes. Pass --dtype to "
                "plan for plain weights, or --quantization for those of bitsandbytes."
            )
    is_quantized = args.quantization or getattr(config, "quantization_config", None)
    if is_quantized and args.lora is None and args.schedule != INFERENCE:
        raise CommandError(
            "quantized weights cannot be trained. Add adapters, as in --lora 16, or pass "
            "--schedule inference."
        )
    return _calling(lambda: configuration.from_configuration(config, dtype), f"building {spec!r}")


def _check_lora(args: argparse.Namespace) -> None:
    if args.lora is None:
        if args.lora_targets is not None:
            raise CommandError("--lora-targets needs the adapters' rank, as in --lora 16.")
    elif args.lora < 1:
        raise CommandError(f"--lora takes a rank of 1 or more, such as 16, but it is {args.lora}.")
    elif find_spec("peft") is None:
        raise CommandError("--lora needs peft: pip install peft")


def _with_lora(module: Any, rank: int, targets: str) -> nn.Module:
    modules = targets if targets == "all-linear" else _names(targets)
    wraps = not is_plain_sequential(module)  # An nn.Sequential must stay one, for Pipe.
    return _calling(
        lambda: configuration.with_lora(module, rank, modules, wraps=wraps),
        "adding LoRA",
        "\nName the model's linear layers with --lora-targets, such as q_proj,v_proj.",
    )


def _is_script(name: str) -> bool:
    return name.lower().endswith(".py")


def _names_code(spec: str) -> bool:
    if os.path.exists(spec) and not _is_script(spec):
        return False
    return ":" in spec or _is_script(spec) or os.path.exists(f"{spec}.py")


@contextmanager
def _importing_nearby(spec: str) -> Iterator[None]:
    """Find modules as ``python -m MODULE`` or ``python FILE.py`` would."""
    source = spec.rpartition(":")[0]
    folder = str(Path(source).resolve().parent) if _is_script(source) else os.getcwd()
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
        if _is_script(source):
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
