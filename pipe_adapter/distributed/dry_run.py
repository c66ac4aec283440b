"""Take a few inputs through the stages one after another, for a check that leaves no trace."""

from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.undo import Undo, undoing
from pipe_adapter.batch.microbatch import Split
from pipe_adapter.distributed.executor import LocalStages
from pipe_adapter.distributed.message import Message
from pipe_adapter.distributed.part import ModelPart
from pipe_adapter.exact.runs import Subject
from pipe_adapter.runtime.engine import Engine
from pipe_adapter.runtime.runner import StageOptions
from pipe_adapter.runtime.step import ProbeHooks, Step

T = TypeVar("T")


def through_stages(part: ModelPart, work: Callable[[int, Any], tuple[T, Any]]) -> list[T]:
    """Call ``work(stage, received)`` for each stage, on its rank. All ranks of a replica call this.

    ``work`` returns a report for all ranks, and a value for the next stage; None there stops it.
    """
    comm, reports = part.comm, []
    handed: Any = None

    def attempt(stage: int) -> tuple[T, bool] | None:
        nonlocal handed
        if stage not in part.stages:
            return None
        report, handed = work(stage, handed)
        return report, handed is not None

    for stage in range(comm.layout.stages):
        found: Any = comm.gather("the check", partial(attempt, stage), everywhere=False)
        report, goes_on = found[sender := comm.rank_of(stage)]
        reports.append(report)
        if not goes_on or stage + 1 == comm.layout.stages:
            break
        receiver = comm.rank_of(stage + 1)
        with comm.communicating():
            if comm.rank == sender != receiver:
                comm.send(handed, receiver)
            elif comm.rank == receiver != sender:
                handed = comm.recv(sender)
    return reports


def stage_subject(
    part: ModelPart,
    stage: int,
    receive: Callable[[Split], Any],
    send: Callable[[Split, Message, list[int]], None],
) -> Subject:
    """One stage as the subject of a check. Before the last, its output is the tensors it sends.

    Those that one call in a replayed forward made are a group, which may have an item for each row.

    Args:
        receive: Gives what the stage before has sent for a micro-batch.
        send: Is shown what this stage sends for it, and the sizes of the groups of its tensors.
    """
    comm = part.comm
    engine, traits = Engine([part.device] * comm.layout.stages), part.traits()

    def run(undo: Undo, batch: Split, hooks: ProbeHooks) -> Any:
        if part.replayed:
            undo.set(part.replayed.state, "after_block", hooks.at_block)
        stages = LocalStages(Step(engine, batch, traits, probe=hooks), part, StageOptions())
        output = stages.forward(stage, 0, receive(batch) if stage else None)
        if stages.runners[stage].is_last:
            return output
        with torch_compat.unobserved():
            message = Message(output, comm.device)
            makers = output[0].makers() if part.replayed else {}
            runs = groupby(message.tensors, lambda tensor: makers.get(id(tensor), id(tensor)))
            groups = [list(group) for _, group in runs]
            send(batch, message, list(map(len, groups)))
        return dict(enumerate(groups))

    return Subject(stage, part.roots(stage), [comm.device], partial(undoing, run))
