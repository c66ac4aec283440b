"""Read the options that every pipe takes, and check how it is called."""

import functools
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from pipe_adapter._utils.errors import warn
from pipe_adapter._utils.torch_compat import has_hooks
from pipe_adapter.model.balance import cut, whole_number

CHECKPOINT_MODES = ("always", "except_last", "never")
RNG_MODES = ("stage", "layer")
Checkpoint = str | Iterable[str | int]


def parse_count(value: Any, name: str) -> int:
    count = whole_number(value)
    if count is None:
        raise TypeError(f"{name} must be a whole number, such as 4, but it is {value!r}.")
    if count < 1:
        raise ValueError(f"{name} must be at least 1, but it is {count}.")
    return count


def parse_batch_dim(value: Any) -> int:
    dim = whole_number(value)
    if dim is None:
        raise TypeError(f"batch_dim must be a whole number, such as 1, but it is {value!r}.")
    return dim


def parse_flag(value: Any, name: str) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, but it is {value!r}.")
    return value


def parse_rng(value: Any) -> str:
    if value not in RNG_MODES:
        raise ValueError(f"rng must be 'stage' or 'layer', but it is {value!r}.")
    return value


def parse_checkpoint(checkpoint: Any, names: Sequence[str]) -> str | list[str]:
    """Return one of the modes, or a list of some of the layers' ``names``."""
    if isinstance(checkpoint, str) and checkpoint in CHECKPOINT_MODES:
        return checkpoint
    if isinstance(checkpoint, str) or not isinstance(checkpoint, Iterable):
        raise ValueError(
            "checkpoint must be 'always', 'except_last', 'never' or a list of layer names, "
            f"but it is {checkpoint!r}."
        )
    chosen = [str(name) for name in checkpoint]
    if unknown := sorted(set(chosen).difference(names)):
        raise ValueError(
            f"checkpoint names {unknown}, but the module has no such layer.\n"
            f"Its layers are {list(dict.fromkeys(names))}."
        )
    return chosen


def microbatches_to_recompute(checkpoint: Any, count: int) -> int:
    """How many of ``count`` micro-batches, from the first on, recompute their whole stage."""
    return {"always": count, "except_last": count - 1}.get(str(checkpoint), 0)


def positions_to_recompute(
    checkpoint: Any, layers: Sequence[tuple[str, str]], balance: Sequence[int]
) -> list[frozenset[int]]:
    """For each stage, the positions of the layers that a ``checkpoint`` list names."""
    chosen = set(parse_checkpoint(checkpoint, [name for names in layers for name in names]))
    return [
        frozenset(i for i, names in enumerate(stage) if chosen.intersection(names))
        for stage in cut(layers, balance)
    ]


def check_can_train(pipe: nn.Module) -> None:
    if not torch.is_grad_enabled():
        raise RuntimeError(
            "train_step computes gradients, but they are switched off here.\n"
            "Call it outside torch.no_grad(), or use pipe(x) to evaluate."
        )
    if has_hooks(pipe):
        raise RuntimeError(
            "train_step never has the whole output, so the hooks on the pipe itself cannot run."
            "\nRegister them on a layer, or on a Pipe use loss_fn(pipe(x), y).backward()."
        )


def check_not_shadowed(model: nn.Module, loss_reduction: Any, loss_scale: Any) -> None:
    """Refuse an argument of ``train_step`` that the caller may have meant for a layer."""
    has_scale = not (isinstance(loss_scale, float) and loss_scale == 1)
    given = ["loss_reduction"] * (loss_reduction is not None) + ["loss_scale"] * has_scale
    for path, layer in model.named_modules() if given else ():
        kind: Any = type(layer)
        for name in given:
            if name in _forward_parameters(kind):
                raise TypeError(
                    f"{name} is an argument of train_step, so it cannot reach the layer {path!r}, "
                    "whose forward names it too.\nRename that layer's parameter, or use "
                    f"pipe(x, {name}=...)."
                )


@functools.lru_cache(maxsize=1024)
def _forward_parameters(kind: Any) -> frozenset[str]:
    forward = inspect.getattr_static(kind, "forward")
    return frozenset(inspect.signature(forward).parameters if inspect.isfunction(forward) else ())


def warn_if_time_is_split(module: nn.Module, chunks: int, batch_dim: int) -> None:
    if chunks > 1 and batch_dim == 0:
        warn_of_time_first(module.named_modules(), "pass batch_dim=1")


def warn_of_time_first(modules: Iterable[tuple[str, nn.Module]], advice: str) -> None:
    for name, layer in modules:
        if getattr(layer, "batch_first", None) is False:
            warn(
                f"Layer {name} has batch_first=False, but the pipe splits its inputs on dimension "
                f"0. If they are (time, batch, ...), that cuts up the sequences: {advice}."
            )
            return
