"""``plan``, and its choice between an ``nn.Sequential`` and any other model."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from pipe_adapter._utils import torch_compat
from pipe_adapter.blocks.finding import Blocks
from pipe_adapter.huggingface.quantization import quantized
from pipe_adapter.model.layers import Pipeline, is_plain_sequential
from pipe_adapter.model.options import parse_flag
from pipe_adapter.planning.planner import PLANNED, Planner, one_of
from pipe_adapter.planning.profiling.any_model import BlockProfiler
from pipe_adapter.planning.profiling.profiler import Profiler
from pipe_adapter.planning.profiling.sequential import SequentialProfiler
from pipe_adapter.planning.result import Plan
from pipe_adapter.planning.units import Size
from pipe_adapter.planning.workload import INFERENCE
from pipe_adapter.runtime import keywords


def plan(
    module: nn.Module,
    *sample: Any,
    stages: int | None = None,
    memory_limit: Size | Iterable[Size] | None = None,
    chunks: int | None = None,
    schedule: str = "1f1b",
    optimizer: str = "adam",
    measure: bool = False,
    blocks: Blocks | None = None,
    quantization: Any = None,
    cublas_workspace: Size | None = None,
    offload: bool = False,
    **kwargs: Any,
) -> Plan:
    """Find the ``balance``, ``chunks`` and ``checkpoint`` with the shortest step that fits.

    The layers run on meta tensors, and ``module`` stays as it was::

        p = plan(model, tokens, stages=4, memory_limit="24GiB")
        pipe = Pipe(model, p.balance, chunks=p.chunks, checkpoint=p.checkpoint)

    ``p.best`` is the plan under the fastest schedule that fits on the same devices.

    Args:
        module: An ``nn.Sequential`` for ``Pipe``, or any model for ``apply_pipeline``. It may be
            on the meta device.
        sample: One whole batch, as the pipe will get it. It may be on the meta device.
        stages: The number of devices. Each gets one stage, or two under ``"interleaved"`` and
            ``"zero_bubble_v"``. None finds the fewest that fit ``memory_limit``.
        memory_limit: Bytes or text such as ``"40GiB"``: one value, or one for each device.
        chunks: The number of micro-batches, at most 4096. None chooses it.
        schedule: One of ``train_step``'s; ``"gpipe"`` for ``pipe(x)`` and a backward; or
            ``"inference"`` for no gradients and a cache as long as the sample.
        optimizer: ``"adam"``, ``"adamw"``, ``"adagrad"``, ``"rmsprop"``, ``"sgd"``, or
            ``"momentum"`` for SGD with momentum.
        measure: Run and time the real layers, one at a time, instead of counting FLOPs.
        blocks: The modules that the balance counts, as in ``apply_pipeline``.
        quantization: Plan a plain model as bitsandbytes will load it: ``"8bit"``, ``"4bit"``,
            ``"4bit-double"`` or a ``BitsAndBytesConfig``. peft's adapters stay as they are. A
            model that is quantized already needs none.
        cublas_workspace: The bytes that cuBLAS takes on each GPU for each thread. None is what
            it takes on this machine's GPU; with no GPU, Hopper's 32 MiB under a ``memory_limit``
            of 1 GiB or more.
        offload: Plan for ``apply_pipeline(..., offload=True)``.
        kwargs: Keywords for the model or its layers, as the pipe will get them.

    Raises:
        ValueError: If nothing fits. It says by how much, how many stages would do, and whether
            ``offload=True`` would.
    """
    check_torch()
    with quantized(module, quantization):
        offload = parse_flag(offload, "offload")
        profiler = profiler_for(module, sample, kwargs, blocks, bool(measure), schedule, offload)
        planner = Planner(profiler, schedule, optimizer, cublas_workspace, offload)
        return planner.best(stages, memory_limit, chunks)


def profiler_for(
    module: Any,
    sample: tuple[Any, ...],
    kwargs: dict[str, Any],
    blocks: Blocks | None,
    measure: bool,
    schedule: str,
    offload: bool = False,
) -> Profiler:
    inference = one_of(PLANNED, schedule, "schedule") == INFERENCE
    is_sequential = is_plain_sequential(module)
    if is_sequential and blocks is not None and keywords.taken(module, ["blocks"], len(sample)):
        blocks, kwargs = None, kwargs | {"blocks": blocks}  # It is meant for a layer.
    if (is_sequential and blocks is None and not offload) or isinstance(module, Pipeline):
        return SequentialProfiler(module, (sample, kwargs), measure, inference)
    return BlockProfiler(module, blocks, (sample, kwargs), measure, inference)


def check_torch() -> None:
    if torch_compat.TORCH_VERSION < (2, 3):
        raise RuntimeError(
            f"plan needs torch 2.3 or later, but this is torch {torch.__version__}.\n"
            "Make the plan with a newer torch, on any machine. Its Pipe(...) line works here too."
        )
