"""Refuse layers that pass a value to another stage through a Python object, a global or a closure.

Each process has its own copy of that object, so the value would not arrive. In a dry run, every
stage reports what it writes. Each stage then runs again with a placeholder wherever another one
has written; if its result changes, it reads that place.
"""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipe_adapter._utils.undo import Undo, undoing
from pipe_adapter.batch import microbatch, tree
from pipe_adapter.batch.loss import LossOptions
from pipe_adapter.batch.microbatch import Split
from pipe_adapter.blocks.replay.placeholder import Placeholder
from pipe_adapter.blocks.replay.places import Place, changed_places, put
from pipe_adapter.distributed.dry_run import stage_subject, through_stages
from pipe_adapter.distributed.frames import Received
from pipe_adapter.distributed.message import Message, TensorSpec, unpack
from pipe_adapter.distributed.part import ModelPart
from pipe_adapter.exact import rounding
from pipe_adapter.exact.module_state import ModuleState, has_memory
from pipe_adapter.exact.outputs import Outline
from pipe_adapter.exact.reach import Reach
from pipe_adapter.exact.runs import Runs
from pipe_adapter.exact.verdict import as_leaves


class _Write(NamedTuple):
    stage: int
    place: Place
    is_set_up: bool
    """Whether a second forward leaves the place alone, as it does a cache."""
    is_side_loss: bool


def refuse_side_channels(part: ModelPart, batch: Split, options: LossOptions | None) -> None:
    """Raise on all ranks of the replica if a stage reads what another one writes."""
    first = batch.only(0)
    first.pieces = as_leaves(microbatch.map_inputs(lambda t: t.to(part.comm.device), first.pieces))
    runs: list[_StageRuns] = []

    def report(stage: int, received: Received | None) -> tuple[list[_Write], Received | None]:
        runs.append(own := _StageRuns(part, stage, first, received, options))
        return own.isolated(own.find_writes), own.sent

    writes = [write for found in through_stages(part, report) for write in found]

    def check() -> None:
        for own in runs:
            # Stages on one rank share their objects, but micro-batches take turns between them.
            apart = [own.stage] if batch.pieces[1:] else part.stages
            if foreign := [write for write in writes if write.stage not in apart]:
                own.isolated(partial(own.refuse_reads, foreign))

    if writes:
        part.comm.gather("the check", check, everywhere=False)


class _StageRuns(Runs):
    """One stage's runs on the first micro-batch."""

    sent: Received | None = None
    """What the first of them has for the next stage."""

    def __init__(
        self,
        part: ModelPart,
        stage: int,
        batch: Split,
        received: Received | None,
        options: LossOptions | None,
    ) -> None:
        def take(view: Tensor, spec: TensorSpec) -> Tensor:
            return view.clone().requires_grad_(spec.requires_grad).clone()

        def send(_: Split, message: Message, __: list[int]) -> None:
            self.sent = self.sent or (message.header, message.payload())

        subject = stage_subject(part, stage, lambda _: received and unpack(*received, take), send)
        is_last = stage + 1 == part.comm.layout.stages
        super().__init__(
            subject, None, LossOptions(options.loss_fn) if options and is_last else None
        )
        self.stage = stage
        self._part, self._batch = part, batch
        self._own: set[Place] = set()
        self._dtypes: set[torch.dtype] = set()

    def find_writes(self) -> list[_Write]:
        self._run([self._state])
        first = dict(self._changes(self._state))
        if not first:
            return []
        self._own, settled = set(first), ModuleState(self._roots, with_process=False)
        self._run([self._state, settled])
        again = dict(self._changes(settled))
        return [
            _Write(self.stage, place, place not in again, _is_side_loss(value))
            for place, value in first.items()
        ]

    def refuse_reads(self, writes: Sequence[_Write]) -> None:
        holders: dict[str, list[Any]] = {}
        for path, holder in self._part.holder_names.of(self._state.reach):
            holders.setdefault(path, []).append(holder)
        self._refuse_side_losses([write for write in writes if write.place.path not in holders])
        suspects = [
            write
            for write in writes
            if write.place.path in holders and not (write.is_set_up and write.place in self._own)
        ]
        if not suspects:
            return
        usual = undoing(self._run_with_placeholders, [], holders)
        if self._agree(usual, undoing(self._run_with_placeholders, suspects, holders)):
            return
        for write in suspects:
            if not self._agree(usual, undoing(self._run_with_placeholders, [write], holders)):
                break
        reader = f"stage {self.stage}" + " or loss_fn" * bool(self._options)
        raise RuntimeError(
            f"Stage {write.stage} leaves a value in {write.place}, and {reader} reads it. Each "
            "rank has its own copy of what several stages share, and micro-batches take turns, so "
            f"it would not arrive.\n{_PASS_IT_ALONG}"
        )

    def _refuse_side_losses(self, writes: Sequence[_Write]) -> None:
        """A loss that collects terms from the pipe's modules finds only those of its own rank."""
        losses = [write for write in writes if write.is_side_loss]
        if not losses or self._options is None:
            return
        reached = Reach({"loss_fn": self._options.loss_fn}, with_process=False).modules
        if not reached.keys().isdisjoint(self._part.module.modules()):
            raise RuntimeError(
                f"Stage {losses[0].stage} leaves a scalar that needs a gradient in "
                f"{losses[0].place}. loss_fn looks at the pipe's layers, but it runs on another "
                f"rank, where it would not find that.\n{_PASS_IT_ALONG} Or else detach it."
            )

    def _changes(self, state: ModuleState) -> Iterator[tuple[Place, Any]]:
        names = {id(holder): path for path, holder in self._part.holder_names.of(state.reach)}
        for holder, place, value in changed_places(state):
            yield place._replace(path=names.get(id(holder), place.path)), value

    def _run(self, states: list[ModuleState]) -> Outline | str:
        """The stage's result, or its error. If the model is at fault, the step raises it too."""
        observer = self._observer(states=states)
        observer.is_strict = False
        try:
            return Outline(self._forward(self._batch, 0, self._loss(self._batch), observer))
        except Exception as error:
            return repr(error)
        finally:
            self._dtypes |= observer.dtypes

    def _run_with_placeholders(
        self, undo: Undo, writes: Sequence[_Write], holders: dict[str, list[Any]]
    ) -> Outline | str:
        undo.later(self._state.restore)
        for _, place, _, _ in writes:
            found = holders[place.path]
            if place.key is not None:
                put(undo, found, place.key, Placeholder.for_value(f"the value in {place}"))
            for tensor in found if place.key is None else ():
                if isinstance(tensor, Tensor) and has_memory(tensor):
                    self._state.preserve(tensor)
                    tensor.detach().copy_(tensor.detach() == 0)
        return self._run([self._state])

    def _agree(self, usual: Outline | str, other: Outline | str) -> bool:
        if isinstance(usual, str) or isinstance(other, str):
            return usual == other
        dtype = rounding.least_precise(self._dtypes, self._subject.devices)
        return not rounding.differences(dtype, usual.samples, other.samples)


_PASS_IT_ALONG = (
    "Pass it along with the layers' outputs or with pipe_adapter.skip, or keep those layers in one "
    "stage."
)


def _is_side_loss(value: Any) -> bool:
    return any(t.grad_fn is not None and t.numel() == 1 for t in tree.tensors(value))
