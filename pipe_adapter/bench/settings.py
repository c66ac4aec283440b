"""Turn a settings file and flags into cases. Whatever can be refused is refused here."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from pipe_adapter._utils import accelerator
from pipe_adapter._utils.torch_compat import TORCH_VERSION
from pipe_adapter.bench.case import MASK, PIPELINE_ONLY, Case
from pipe_adapter.bench.documents import BadInput, read_document, unknown
from pipe_adapter.bench.labels import full_label, labels, parse_label
from pipe_adapter.bench.options import OPTIONS, read_options, read_sizes, text
from pipe_adapter.bench.rivals import default_rivals, rivals_for
from pipe_adapter.bench.workloads import WORKLOADS
from pipe_adapter.blocks.finding import find_blocks
from pipe_adapter.model.balance import even_balance
from pipe_adapter.model.devices import parse_devices

VERSION = 1
Settings = Mapping[str, Any]


def read_settings(path: Path) -> tuple[str, list[Settings]]:
    """Return the file's description, and the settings of each of its cases."""
    shared = read_document(path, VERSION)
    if "format" in shared:
        raise BadInput(f"{path} holds results, not settings.\nRun them again with --compare {path}")
    cases = shared.pop("cases", [{}])
    try:
        if not (cases and isinstance(cases, list) and all(isinstance(c, dict) for c in cases)):
            raise BadInput('cases must be a list of objects, such as [{"stages": 4}].')
        description = text(shared.pop("description", ""), "description")
        shared = read_options(shared)
        return description, [_override(shared, read_options(case)) for case in cases]
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None


def make_cases(each: Sequence[Settings], flags: Settings) -> list[Case]:
    """Lay ``flags`` over each case's settings, and make a case for each number of chunks."""
    cases: list[Case] = []
    for settings in each:
        for case in _expand(_override(read_options(settings), read_options(flags))):
            if case not in cases:
                cases.append(case)
    return cases


def _override(below: Settings, above: Settings) -> dict[str, Any]:
    # stages and balance say the same thing, and a baseline goes with its rivals.
    replaced = {"stages": "balance", "balance": "stages", "rivals": "baseline"}
    dropped = {replaced.get(key) for key in above}
    kept = {key: value for key, value in below.items() if key not in dropped}
    return {**kept, **above, "sizes": below.get("sizes", {}) | above.get("sizes", {})}


def _expand(given: Settings) -> list[Case]:
    values = {key: option.default for key, option in OPTIONS.items()} | dict(given)
    model = values["model"]
    values["sizes"] = read_sizes(model, values["sizes"])
    values |= _mask_layout(given) if model == MASK else _layout(values, given)
    stages = values.pop("stages")
    values["devices"] = _devices(values["devices"], stages)
    values["threads"] = sorted(set(values["threads"] or _thread_counts(stages)))
    values["rivals"] = _rivals(model, values["rivals"])
    cases = [Case(**values | {"chunks": chunks}) for chunks in values["chunks"]]
    _check_baseline(cases[0])
    return cases


def _mask_layout(given: Settings) -> dict[str, Any]:
    for key in PIPELINE_ONLY:
        if key in given:
            raise BadInput(f"{key} means nothing for the mask.\nLeave it out.")
    return {"batch": 1, "stages": 1, "balance": [1], "chunks": [1]}


def _layout(values: Settings, given: Settings) -> dict[str, Any]:
    model, sizes = values["model"], values["sizes"]
    batch = values["batch"] or WORKLOADS[model].batch
    if max(values["chunks"]) > batch:
        raise BadInput(
            f"chunks is {max(values['chunks'])}, but batch is only {batch}.\n"
            "Use fewer chunks or a larger batch."
        )
    layers = _count_layers(model, sizes)
    balance = values["balance"] or even_balance(layers, values["stages"])
    if sum(balance) != layers:
        raise BadInput(
            f"balance {balance} covers {sum(balance)} layers, but this {model} has {layers}.\n"
            f"Make it add up to {layers}, for example {even_balance(layers, len(balance))}."
        )
    if given.get("stages", len(balance)) != len(balance):
        limit = f"balance is {balance}" if "balance" in given else f"there are {layers} layers"
        raise BadInput(f"stages is {given['stages']}, but {limit}.\nChange one of them.")
    return {"batch": batch, "stages": len(balance), "balance": balance}


def _count_layers(model: str, sizes: Settings) -> int:
    workload = WORKLOADS[model]
    try:
        # On the meta device, any width is quick. torch 1.13 cannot make it the default.
        with torch.device("meta") if TORCH_VERSION >= (2, 0) else nullcontext():
            built = workload.make_model(sizes)
    except ModuleNotFoundError as error:
        raise BadInput(f"{model} needs {error.name}.\nRun: pip install {error.name}") from None
    except Exception as error:  # Each library has its own way to refuse a size.
        raise BadInput(f"cannot build {model} with the sizes {sizes}: {error}") from None
    return len(built if workload.sequential else find_blocks(built))


def _devices(given: list[Any] | None, stages: int) -> list[str]:
    gpus = min(accelerator.default_count(), stages)
    default = [s * gpus // stages if gpus else f"cpu:{s}" for s in range(stages)]
    try:
        devices = parse_devices(given or default, stages)
    except (IndexError, TypeError, ValueError) as error:
        raise BadInput(f"bad devices: {error}") from None
    for device in devices:
        if device.type != "cpu" and not accelerator.has_streams(device):
            raise BadInput(f"devices names '{device}', but only the CPU and GPUs can be timed.")
    return [str(device) for device in devices]


def _thread_counts(stages: int) -> list[int]:
    most = torch.get_num_threads()
    return [max(1, most // share) for share in (most, stages, 2, 1)]


def _rivals(model: str, given: list[str] | None) -> list[str]:
    chosen = given or default_rivals(model)
    for label in chosen:
        parse_label(model, label)
    # The plain model's time belongs beside every figure.
    if model != MASK and not any(label.startswith("plain") for label in chosen):
        return ["plain", *chosen]
    return chosen


def _check_baseline(case: Case) -> None:
    if case.baseline is None:
        return
    known = case.baseline.partition(":")[0] in rivals_for(case.model)
    if not known or full_label(case, case.baseline) not in labels(case):
        raise unknown("baseline", case.baseline, labels(case))
