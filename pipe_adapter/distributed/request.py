"""What a pipe asks of this rank in one call, and the check that all ranks were asked the same."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from pipe_adapter.batch.loss import LossFn, LossWeight
from pipe_adapter.batch.microbatch import Split
from pipe_adapter.distributed.agreement import checksum, fingerprint
from pipe_adapter.distributed.share import Share
from pipe_adapter.distributed.team import Team
from pipe_adapter.distributed.ties import local_part
from pipe_adapter.stage import keywords
from pipe_adapter.stage.thread_state import ThreadState


@dataclass
class Request:
    batch: Split
    """Each piece is (positional inputs, keywords, target)."""
    chunks: int
    batch_dim: int
    schedule: str
    state: ThreadState
    checkpoint: str | Sequence[frozenset[int]] = "never"
    """A mode, or for each stage the positions of the layers to recompute."""
    loss_fn: LossFn | None = None
    loss_weight: LossWeight | None = None
    weight: float | None = None
    """What the batch counts for beside the other replicas'; None if losses add up."""

    def keywords_of(self, index: int, stage: nn.Module) -> set[str]:
        inputs, kwargs, _ = self.batch.pieces[0]
        return keywords.taken(stage, kwargs, 1 if index else len(inputs)) if kwargs else set()


class Summary(NamedTuple):
    """What a rank tells the others before the schedule starts."""

    batch: int
    chunks: int
    keywords: set[str]
    weight: float | None
    trained: int
    ties: dict[str, int]

    @classmethod
    def of(cls, request: Request, share: Share) -> "Summary":
        tied = {tie.names[0]: tie.held_by(share.layers) for tie in share.ties}
        return cls(
            fingerprint(request.batch.pieces),
            request.chunks,
            {name for item in share.stages.items() for name in request.keywords_of(*item)},
            request.weight,
            checksum([(p.requires_grad, p.dtype) for p in share.layers.parameters()]),
            {
                name: fingerprint((local_part(p.detach()), p.requires_grad, p.grad is None))
                for name, p in tied.items()
                if isinstance(p, nn.Parameter)
            },
        )


def check_summaries(summaries: Mapping[int, Summary], team: Team, request: Request) -> None:
    """Raise if ranks differ where they must not. All have the same summaries, so all raise."""
    seen: dict[tuple[object, ...], tuple[int, object]] = {}
    for rank, summary in summaries.items():
        replica, position = divmod(rank, team.layout.width)
        claims = [
            (replica, summary.chunks, "chunks.\nSet pipe.chunks alike on every rank."),
            (replica, summary.batch, _OTHER_BATCH),
            (position, summary.trained, _OTHER_PARAMETERS),
            *((replica, value, _OTHER_COPY.format(name)) for name, value in summary.ties.items()),
        ]
        for among, value, complaint in claims:
            first, expected = seen.setdefault((among, complaint), (rank, value))
            if value != expected:
                raise ValueError(
                    f"The ranks disagree: {team.describe(first)} and {team.describe(rank)} have "
                    f"different {complaint}"
                )
    taken = {name for summary in summaries.values() for name in summary.keywords}
    keywords.check_all_taken(request.batch.pieces[0][1], taken)


def gradient_scale(summaries: Mapping[int, Summary], team: Team) -> float:
    """The factor that makes the replicas' average the gradient of all their batches together."""
    weights = [summaries[row[-1]].weight for row in team.layout.rows()]
    own = weights[team.replica]
    if own is None:
        return len(weights)
    total = math.fsum(filter(None, weights))
    return len(weights) * own / total if total else 1.0


_OTHER_BATCH = (
    "batches.\nEvery rank of a replica passes the same inputs, keywords and target. Seed the data "
    "loaders alike, and share out the data by pipe.replica, not by rank."
)
_OTHER_PARAMETERS = (
    "dtypes or frozen parameters.\nCast and freeze the same parameters in every replica."
)
_OTHER_COPY = (
    "copies of the tied weight {}.\nTreat it alike under each of its names: freeze it and group "
    "it in the optimizer the same way, and clip with pipe.clip_grad_norm_."
)
