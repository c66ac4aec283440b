"""``apply_pipeline``, and the functions that go with it."""

import inspect
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from torch import Tensor, nn

from pipe_adapter import huggingface, schedules
from pipe_adapter._utils import torch_compat
from pipe_adapter.batch.loss import LossFn, LossOptions, LossWeight
from pipe_adapter.blocks.assignment import Placement
from pipe_adapter.blocks.attachment import Attachment
from pipe_adapter.blocks.finding import Blocks, parse_blocks
from pipe_adapter.blocks.layout import choose_layout, offloading_layout
from pipe_adapter.blocks.offload.weights import check_can_offload
from pipe_adapter.blocks.pipeline import ATTRIBUTE, BlockPipeline, pipeline_of
from pipe_adapter.blocks.plan import Block
from pipe_adapter.exact.explanation import Explanation
from pipe_adapter.huggingface.dispatch import offloaded_modules
from pipe_adapter.model import options
from pipe_adapter.model.balance import Balance, cut
from pipe_adapter.model.devices import Devices
from pipe_adapter.model.layers import Pipeline
from pipe_adapter.runtime.trace import Trace

M = TypeVar("M", bound=nn.Module)


def apply_pipeline(
    model: M,
    balance: Balance | None = None,
    *,
    devices: Devices | None = None,
    chunks: int | None = None,
    checkpoint: options.Checkpoint = "never",
    blocks: Blocks | None = None,
    placement: Placement | None = None,
    schedule: str = "1f1b",
    rng: str = "stage",
    exact: bool = True,
    offload: bool = False,
) -> M:
    """Make ``model`` run as a pipeline over several devices, in place, and return it.

    It keeps its class, keys, signature and outputs::

        model = AutoModelForCausalLM.from_pretrained(name, device_map="auto")
        apply_pipeline(model)
        model(**batch).loss.backward()

    Args:
        model: Any module whose forward runs a series of blocks, with the batch on dimension 0.
        balance: The number of blocks in each stage. None keeps a placement that the model has
            on several devices, and otherwise gives each of ``devices`` about the same time. With
            ``schedule="interleaved"``, None deals the blocks out to the devices in rounds.
        devices: Each stage's device. None takes the GPUs in order, or the CPU if there is none.
        chunks: The number of micro-batches that a batch is split into, and the most for
            ``generate``. None chooses it for each shape and kind of work; on the CPU it is twice
            the stages.
        checkpoint: Which blocks to recompute in backward: all, on ``"always"`` every micro-batch,
            on all ``"except_last"``, or ``"never"``; or a list of blocks' names.
        blocks: The blocks' names in the order in which they run, if not ``find_blocks(model)``.
        placement: A stage for modules outside the blocks, by name, such as ``{"norm": -1}``.
        schedule: The order of ``train_step``: ``"1f1b"``, ``"gpipe"`` or ``"interleaved"``.
        rng: ``"layer"`` makes random numbers the same whatever the balance and the schedule.
        exact: Check what may be split, and run the rest on the whole batch. With False there is
            no check, and the model sees one micro-batch at a time.
        offload: Keep the blocks' frozen weights in pinned host memory, and copy each block's to a
            GPU ahead of its turn. A model that accelerate offloads to the CPU always gets this.
    """
    _check_is_plain(model)
    names = parse_blocks(model, blocks)
    base = huggingface.base_model(model)
    inside = set(base.modules()) - {base}
    if outside := [name for name in names if model.get_submodule(name) not in inside]:
        raise ValueError(f"The block {outside[0]!r} is no part of the {type(base).__name__}.")
    if options.parse_flag(offload, "offload") or offloaded_modules(base):
        layout = offloading_layout(model, names, balance, devices, placement)
    else:
        layout = choose_layout(model, names, balance, devices, placement, schedule)
    devices_in_turn = tuple(layout.devices)
    if layout.offloaded:
        check_can_offload(base, list(map(model.get_submodule, layout.offloaded)), layout.devices)
        devices_in_turn = tuple(dict.fromkeys(layout.devices))
    stages = len(devices_in_turn)
    if schedule in schedules.SPLIT_BACKWARD:
        raise ValueError(
            f"schedule={schedule!r} splits each stage's backward in two, for which the model must "
            "be an nn.Sequential in a Pipe.\nUse schedule='1f1b', or shorten the idle time with "
            "schedule='interleaved' and devices such as [0, 1, 0, 1]."
        )
    schedules.check(schedule, devices_in_turn)
    pipeline = BlockPipeline(
        base,
        layout,
        [
            Block(name, model.get_submodule(name), stage)
            for stage, run in enumerate(cut(names, layout.balance))
            for name in run
        ],
        options.parse_count(
            (2 * stages if stages > 1 else 1) if chunks is None else chunks, "chunks"
        ),
        options.parse_checkpoint(checkpoint, names),
        schedules.BREADTH_FIRST if layout.offloaded else schedule,
        options.parse_rng(rng),
        options.parse_flag(exact, "exact"),
        chooses_chunks=chunks is None,
    )
    pipeline.attachment = Attachment(pipeline, model)
    return model


def _check_is_plain(model: Any) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module, but it is a {type(model).__name__}.")
    for name, module in model.named_modules():
        if ATTRIBUTE in vars(module) or isinstance(module, Pipeline):
            fix = "Call remove_pipeline on it first" if ATTRIBUTE in vars(module) else "Use that"
            raise ValueError(f"{name or 'The model'} is a pipeline already. {fix}.")


def remove_pipeline(model: nn.Module) -> None:
    """Undo :func:`apply_pipeline`. The modules go back to the devices that they were on."""
    pipeline = _pipeline(model, "remove_pipeline")
    if pipeline.streamer is not None:
        pipeline.streamer.release()  # A backward that raised has not.
    pipeline.attachment.remove(model)


def train_step(
    model: nn.Module,
    /,
    *inputs: Any,
    target: Any = None,
    loss_fn: LossFn | None = None,
    loss_weight: LossWeight | None = None,
    loss_reduction: str | None = None,
    loss_scale: Any = 1.0,
    **kwargs: Any,
) -> Tensor:
    """Do what ``model(*inputs, **kwargs).loss.backward()`` does, in less memory.

    A micro-batch's backward starts as soon as its forward is through. Returns the loss, detached.
    ``model`` has had :func:`apply_pipeline`, or is any pipe. The loss is
    ``loss_fn(output, target)``, or else the model's own; the rest is as in ``Pipe.train_step``.
    """
    loss = LossOptions(loss_fn, loss_weight, loss_reduction, loss_scale)
    if isinstance(model, Pipeline):
        pipe: Any = model
        return pipe.train_step(*inputs, target=target, **loss._asdict(), **kwargs)
    pipeline = _pipeline(model, "train_step")
    options.check_can_train(model)
    parameters = inspect.signature(pipeline.model.forward).parameters
    if loss_fn is None and target is not None and "target" in parameters:
        kwargs, target = {**kwargs, "target": target}, None
    options.check_not_shadowed(model, loss_reduction, loss_scale)
    step = torch_compat.never_compiled(pipeline.train_step)
    return step(model, inputs, kwargs, target, loss)


def trace(model: nn.Module) -> AbstractContextManager[Trace]:
    """Record every task of a pipelined model or any pipe: ``with trace(model) as t: ...``."""
    if isinstance(model, Pipeline):
        pipe: Any = model
        return pipe.trace()
    return _pipeline(model, "trace").engine.tracing()


def explain(model: nn.Module) -> Explanation:
    """Say what the latest call, step or ``generate`` of a pipelined model or any pipe has split.

    The result has ``chunks``, ``split`` and ``reason``, and prints as a few lines for a person.
    """
    pipe: Any = model
    latest = (
        pipe._checker if hasattr(type(model), "_checker") else _pipeline(model, "explain").checker
    ).latest
    if latest is None:
        raise RuntimeError(
            "There is nothing to explain yet, as the check runs on the first batch.\n"
            "Call the model, or train_step, first."
        )
    return latest


def _pipeline(model: Any, function: str) -> BlockPipeline:
    pipeline = pipeline_of(model) if isinstance(model, nn.Module) else None
    if pipeline is None:
        raise TypeError(
            f"{function} needs a pipelined model, but this {type(model).__name__} is none.\n"
            "Call apply_pipeline(model) first, or pass the submodule that you called it on."
        )
    return pipeline
