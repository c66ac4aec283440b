"""What a pipe asks of this rank in one call, and the check that all ranks were asked the same."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import nn

from pipe_adapter._utils.dtensor import local_part
from pipe_adapter.batch.loss import LossOptions
from pipe_adapter.batch.microbatch import Batch, Split
from pipe_adapter.distributed.agreement import checksum, fingerprint
from pipe_adapter.distributed.communicator import Communicator
from pipe_adapter.distributed.part import ModelPart
from pipe_adapter.runtime import keywords
from pipe_adapter.runtime.rng import Seed
from pipe_adapter.runtime.task import ThreadState


def _outline(loss: LossOptions) -> tuple[Any, ...]:
    """What must be equal on all ranks, though only the last one uses it."""
    scale = loss.loss_scale
    factor = scale.get_scale() if hasattr(scale, "get_scale") else float(scale)
    return loss.loss_fn is None, loss.loss_reduction, factor


@dataclass
class Request:
    batch: Batch | None
    """Its value is (positional inputs, keywords, target). None if the rank passed none."""
    chunks: int
    batch_dim: int
    schedule: str
    state: ThreadState
    rng: str
    exact: bool
    checkpoint: str | Sequence[frozenset[int]] = "never"
    """A mode, or for each stage the positions of the layers to recompute."""
    loss: LossOptions | None = None


class CallSummary(NamedTuple):
    """What a rank tells the others before the schedule starts."""

    batch: int | None
    """A checksum; None if the rank passed none."""
    microbatches: int
    """How many there are if the batch is split."""
    rows: int
    """0 if the caller has cut the batch."""
    kind: int
    settings: tuple[Any, ...]
    loss: tuple[Any, ...] | None
    seed: int
    trained: int
    ties: dict[str, int]

    @classmethod
    def of(cls, request: Request, part: ModelPart, kind: int) -> "CallSummary":
        batch = request.batch
        tied = {tie.names[0]: tie.held_by(part.module) for tie in part.ties}
        return cls(
            None if batch is None else fingerprint(batch.split(1).pieces),
            0 if batch is None else batch.count(request.chunks),
            0 if batch is None or batch.is_pre_chunked else batch.rows,
            kind,
            (request.chunks, request.schedule, request.rng, request.exact),
            request.loss and _outline(request.loss),
            Seed().get(take=False),
            checksum([(p.requires_grad, p.dtype) for p in part.module.parameters()]),
            {
                name: fingerprint((local_part(p.detach()), p.requires_grad, p.grad is None))
                for name, p in tied.items()
                if isinstance(p, nn.Parameter)
            },
        )


def keywords_taken(batch: Split, part: ModelPart) -> set[str]:
    """The call's keywords that this rank's stages take."""
    inputs, kwargs, _ = batch.pieces[0]
    taken = set(kwargs if part.replayed else ())
    for index, stage in part.stages.items() if kwargs and not part.replayed else ():
        taken |= keywords.taken(stage, kwargs, 1 if index else len(inputs))
    return taken


def check_summaries(summaries: Mapping[int, CallSummary], comm: Communicator) -> None:
    """Raise if ranks differ where they must not. All have the same summaries, so all raise."""
    seen: dict[tuple[object, ...], tuple[int, object]] = {}
    for rank, summary in summaries.items():
        replica, position = divmod(rank, comm.layout.width)
        claims = [
            (replica, summary.settings, _OTHER_SETTINGS),
            (None, summary.settings[-1], _OTHER_SETTINGS),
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


_OTHER_SETTINGS = "chunks, schedule, rng or exact.\nSet those attributes alike on every rank."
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
