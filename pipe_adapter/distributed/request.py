"""What a pipe asks of this rank in one call, and the check that all ranks were asked the same."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from pipe_adapter.batch.loss import LossFn, LossWeight
from pipe_adapter.batch.microbatch import Split
from pipe_adapter.distributed.agreement import checksum, fingerprint
from pipe_adapter.distributed.communicator import Communicator
from pipe_adapter.distributed.part import ModelPart
from pipe_adapter.distributed.ties import local_part
from pipe_adapter.stage import keywords
from pipe_adapter.stage.thread_state import ThreadState


class LossOptions(NamedTuple):
    loss_fn: LossFn | None
    loss_weight: LossWeight | None
    loss_reduction: str | None
    loss_scale: Any

    def outline(self) -> tuple[Any, ...]:
        """What must be equal on all ranks, though only the last one uses it."""
        scale = self.loss_scale
        factor = scale.get_scale() if hasattr(scale, "get_scale") else float(scale)
        return self.loss_fn is None, self.loss_reduction, factor


@dataclass
class Request:
    batch: Split | None
    """Each micro-batch is (positional inputs, keywords, target). None if the rank passed none."""
    chunks: int
    batch_dim: int
    schedule: str
    state: ThreadState
    seed: int | None
    """With ``rng="layer"``, what this rank drew for the call."""
    checkpoint: str | Sequence[frozenset[int]] = "never"
    """A mode, or for each stage the positions of the layers to recompute."""
    loss: LossOptions | None = None


class CallSummary(NamedTuple):
    """What a rank tells the others before the schedule starts."""

    batch: int | None
    """None if it came from the first rank."""
    settings: tuple[Any, ...]
    loss: tuple[Any, ...] | None
    seed: int | None
    keywords: set[str]
    trained: int
    ties: dict[str, int]

    @classmethod
    def of(cls, request: Request, batch: Split, part: ModelPart) -> "CallSummary":
        inputs, kwargs, _ = batch.pieces[0]
        taken = set(kwargs if part.replayed else ())
        for index, stage in part.stages.items() if kwargs and not part.replayed else ():
            taken |= keywords.taken(stage, kwargs, 1 if index else len(inputs))
        tied = {tie.names[0]: tie.held_by(part.module) for tie in part.ties}
        return cls(
            fingerprint(batch.pieces) if batch is request.batch else None,
            (request.chunks, request.schedule, request.seed is None),
            request.loss and request.loss.outline(),
            request.seed,
            taken,
            checksum([(p.requires_grad, p.dtype) for p in part.module.parameters()]),
            {
                name: fingerprint((local_part(p.detach()), p.requires_grad, p.grad is None))
                for name, p in tied.items()
                if isinstance(p, nn.Parameter)
            },
        )


def check_summaries(summaries: Mapping[int, CallSummary], comm: Communicator, batch: Split) -> None:
    """Raise if ranks differ where they must not. All have the same summaries, so all raise."""
    seen: dict[tuple[object, ...], tuple[int, object]] = {}
    for rank, summary in summaries.items():
        replica, position = divmod(rank, comm.layout.width)
        claims = [
            (replica, summary.settings, _OTHER_SETTINGS),
            (replica, summary.batch, _OTHER_BATCH),
            (replica, summary.loss, _OTHER_LOSS),
            (position, summary.trained, _OTHER_PARAMETERS),
            *((replica, value, _OTHER_COPY.format(name)) for name, value in summary.ties.items()),
        ]
        for among, value, complaint in claims:
            first, expected = seen.setdefault((among, complaint), (rank, value))
            if value not in (expected, None):
                raise ValueError(
                    f"The ranks disagree: {comm.describe(first)} and {comm.describe(rank)} have "
                    f"different {complaint}"
                )
    taken = {name for summary in summaries.values() for name in summary.keywords}
    keywords.check_all_taken(batch.pieces[0][1], taken)


_OTHER_SETTINGS = "chunks, schedule or rng.\nSet those attributes alike on every rank."
_OTHER_BATCH = (
    "batches.\nPass the inputs, keywords and target on a replica's first rank, and the same or "
    "none on its others. Seed the data loaders alike, and share out the data by pipe.replica, not "
    "by rank."
)
_OTHER_LOSS = (
    "losses.\nPass loss_fn, loss_reduction and loss_scale alike on every rank, also on those that "
    "pass no batch."
)
_OTHER_PARAMETERS = (
    "dtypes or frozen parameters.\nCast and freeze the same parameters in every replica."
)
_OTHER_COPY = (
    "copies of the tied weight {}.\nTreat it alike under each of its names: freeze it and group "
    "it in the optimizer the same way, and clip with pipe.clip_grad_norm_."
)
