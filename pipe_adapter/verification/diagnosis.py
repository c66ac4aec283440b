"""Find where a pipe first departs from the plain model, and put the cause and the fix in words."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter._utils import torch_compat
from pipe_adapter.batch import microbatch
from pipe_adapter.verification.comparison import Difference, Expected, flattened
from pipe_adapter.verification.runs import Runs

_Record = Mapping[int, list[dict[str, Tensor]]]
"""For each layer's position, the output of each of its calls."""

_MIXES_ROWS = (
    "Its result for a row depends on the other rows, or on how many there are, and in a pipe it "
    "sees one micro-batch at a time. If the batch is not on dimension {dim} there, or a value that "
    "it needs whole was split, use batch_dim, Chunk or NoChunk. Otherwise compute that part before "
    "or after the pipe, or use chunks=1."
)
_BATCH_NORM = (
    "The cause is batch norm, which normalises each micro-batch by its own statistics. That often "
    "trains well enough. For the plain model's numbers, use GroupNorm or LayerNorm, put batch norm "
    "in eval mode, or use chunks=1."
)
_SHARED_STATE = (
    "It is right if the micro-batches run one after the other, so it reads something that another "
    "micro-batch has overwritten meanwhile: a global, a closure or a shared object. Pass that "
    "value along with the outputs, as a keyword or as a skip connection."
)


def of_error(error: Exception) -> str:
    notes = [note for note in getattr(error, "__notes__", ()) if note not in str(error)]
    return "\n".join(
        [
            f"The plain model runs this batch, but the pipe raises {type(error).__name__}: {error}",
            *notes,
        ]
    )


def of_outputs(runs: Runs, found: Sequence[Difference], dtype: torch.dtype) -> str:
    subject = runs.subject
    fact = f"The pipe's {found[0].name} differs from the plain model's {found[0].text}."

    def plain(split: Callable[..., microbatch.Split]) -> Callable[..., Any]:
        return lambda *batch: runs.in_turn(split(*batch))

    whole = _record(runs, plain(lambda *batch: microbatch.split(batch, 1, subject.batch_dim)))
    in_turn = _first_to_differ(whole, _record(runs, plain(subject.split)), dtype)
    if in_turn is not None:
        name, layer = subject.layers[in_turn]
        cause = _BATCH_NORM if _uses_batch(layer) else _MIXES_ROWS.format(dim=subject.batch_dim)
        return f"{fact} {_first(subject.noun, name, layer)}\n{cause}"

    piped = _record(runs, lambda inputs, kwargs, _: subject.call_overlapping(inputs, kwargs))
    if (position := _first_to_differ(whole, piped, dtype)) is not None:
        return f"{fact} {_first(subject.noun, *subject.layers[position])}\n{_SHARED_STATE}"
    if _uses_batch(subject.model):
        return f"{fact}\n{_BATCH_NORM}"
    return (
        f"{fact} No {subject.noun}'s output does.\nEither code after the last one depends on the "
        "other rows of the batch, or this output has its batch on another dimension than "
        f"{subject.batch_dim}, or none, and was joined wrongly. Compute it after the pipe."
    )


def of_reduction(found: Mapping[str, Sequence[Difference]], reduction: str) -> str:
    kind = "a sum" if reduction == "sum" else "a mean"
    first = next(iter(found.values()))[0]
    what = "loss" if "loss" in found else f"gradient of {first.name}"
    return (
        f"The outputs agree, but train_step's {what} differs from the plain model's {first.text}.\n"
        f'The loss is {kind} over the micro-batches. Pass loss_reduction="{reduction}".'
    )


def of_loss(difference: Difference) -> str:
    return (
        f"The outputs agree, but train_step's loss differs from the plain model's {difference.text}"
        ".\nThe loss sees one micro-batch at a time. If it is a mean over something other than "
        "rows, such as tokens that are not padding, pass loss_weight to count those. If it "
        "compares rows with each other, as a contrastive, preference or balancing loss does, keep "
        "such rows in one micro-batch with PreChunked, or compute it from a call's output."
    )


def of_gradients(runs: Runs, found: Sequence[Difference], by_recomputation: bool) -> str:
    """Backward runs from the last layer, so the last that differs is nearest to the cause."""
    subject, differing = runs.subject, {difference.name: difference for difference in found}
    names = {id(parameter): name for name, parameter in runs.parameters.items()}
    blamed, where = found[0], ""
    for name, layer in subject.layers:
        for parameter in layer.parameters():
            if names.get(id(parameter)) in differing:
                blamed = differing[names[id(parameter)]]
                where = " " + _first(subject.noun, name, layer, "first to differ in backward")
    if by_recomputation:
        cause = (
            "It is right without recomputation, so a forward reads something that has changed by "
            "the time it runs again, such as a global or a closure. Pass that value along with the "
            'outputs, or use checkpoint="never".'
        )
    else:
        cause = (
            "There or just after it, a backward or a gradient hook depends on the whole batch, as "
            "clipping does, or a tensor goes through a global or a closure. Clip after the step, "
            "and pass tensors along with the outputs."
        )
    fact = f"The outputs agree, but the gradient of {blamed.name} differs {blamed.text}."
    return f"{fact}{where}\n{cause}"


def _first(noun: str, name: str, layer: nn.Module, which: str = "first to differ") -> str:
    return f"The {which} is {noun} {name} ({type(layer).__name__})."


def _uses_batch(layer: nn.Module) -> bool:
    return any(
        isinstance(module, torch_compat.BatchNorm)
        and (module.training or not module.track_running_stats)
        for module in layer.modules()
    )


def _record(runs: Runs, run: Callable[..., Any]) -> _Record:
    batch, record = runs.start(), defaultdict(list)

    def keep(position: int, module: nn.Module, inputs: Any, output: Any) -> None:
        found = flattened(output, "").items()
        record[position].append({key: t.detach().to("cpu", copy=True) for key, t in found})

    layers = [layer for _, layer in runs.subject.layers]
    for position, layer in enumerate(layers):
        if sum(layer is other for other in layers) == 1:  # Or its calls cannot be told apart.
            nn.Module.register_forward_hook(layer, partial(keep, position))  # The reset removes it.
    run(*batch)
    return record


def _first_to_differ(whole: _Record, parts: _Record, dtype: torch.dtype) -> int | None:
    """A layer that only lays the batch out in some other way is followed by one that agrees."""
    first = None
    for position in sorted(whole.keys() & parts.keys()):
        expected, calls = whole[position], parts[position]
        if len(expected) == len(calls):
            verdicts = [_agree(a, [b], dtype) for a, b in zip(expected, calls, strict=True)]
        else:
            verdicts = [_agree(expected[0], calls, dtype)] if len(expected) == 1 else []
        if not all(verdicts):
            first = position if first is None else first
        elif verdicts:
            first = None
    return first


def _agree(whole: dict[str, Tensor], calls: list[dict[str, Tensor]], dtype: torch.dtype) -> bool:
    """Whether each tensor is its parts joined on some dimension, or the same in all of them."""
    for key, tensor in whole.items():
        parts = [call[key] for call in calls if key in call]
        expected = Expected({key: tensor}, dtype)

        def fits(value: Tensor, key: str = key, expected: Expected = expected) -> bool:
            return not expected.differences(expected.errors({key: value}))

        if tensor.dim() and not (all(map(fits, parts)) or any(map(fits, _joins(parts)))):
            return False
    return True


def _joins(parts: list[Tensor]) -> list[Tensor]:
    return [
        torch.cat(parts, dim)
        for dim in range(parts[0].dim())
        if len({(part.shape[:dim], part.shape[dim + 1 :]) for part in parts}) == 1
    ]
