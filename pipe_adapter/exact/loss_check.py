"""Check ``loss_fn`` alone, for a pipe that does not check its model or a batch that is pre-cut."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from pipe_adapter.batch import microbatch, tree
from pipe_adapter.batch.loss import LossOptions, LossRule, NeedsWholeBatch
from pipe_adapter.batch.microbatch import Batch, Guess, Split
from pipe_adapter.exact import rounding
from pipe_adapter.exact.runs import Runs, Subject
from pipe_adapter.exact.verdict import judge
from pipe_adapter.runtime.step import ProbeHooks


def check_loss(
    options: LossOptions,
    devices: Sequence[torch.device],
    output: Any,
    target: Any,
    rows: int,
    batch_dim: int,
    ragged_dim: int | None,
    *,
    running: Sequence[nn.Module] = (),
) -> LossRule:
    """The rule of the loss, from one micro-batch. Raises ``NeedsWholeBatch`` if it has none.

    Args:
        ragged_dim: Where the micro-batches' targets differ in length, if they do.
        running: The model's modules, if other threads are running them.
    """
    value = microbatch.map_inputs(_detached, ((output,), {}, target))
    if rows < 3:
        repeated = Batch(value, batch_dim, Guess.FLATTENED, rows).take([[0, 1 % rows, 0]])
        (output,), _, target = repeated.pieces[0]
        target = microbatch.with_dims(
            target, () if repeated.has_lists else repeated.dims_in(target, batch_dim)
        )
        value, rows = ((tree.map_tensors(_varied, output),), {}, target), 3
    weights = {"the model's weights": [p for m in running for p in m.parameters(recurse=False)]}
    subject = Subject("loss_fn", weights, devices, _output, running=running)
    subject.is_ragged = ragged_dim is not None
    batch, groups = Batch(value, batch_dim, Guess.BATCH_DIM, rows), [[0], [rows // 2, rows - 1]]
    verdict = judge(subject, batch, groups, options, most=Guess.FLATTENED, otherwise="loss_fn")
    if verdict.findings is None:
        raise NeedsWholeBatch(f"{verdict.reason}.", verdict.reason, is_certain=verdict.is_certain)
    rule = verdict.findings.loss
    if ragged_dim is None or not rule.by_elements:
        return rule._replace(by_elements=False)
    (output,), _, target = microbatch.split(value, 1, batch_dim).pieces[0]
    probe = Runs(subject, value, options)
    return rule._replace(
        by_elements=probe.isolated(lambda: _ignores_length(options, output, target, ragged_dim))
    )


def _output(batch: Split, hooks: ProbeHooks) -> Any:
    return batch.pieces[0][0][0]


def _detached(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)


def _varied(tensor: Tensor) -> Tensor:
    """Copies of a row must differ, or mixing them would not show. A probability stays one."""
    if not tensor.is_floating_point() or not tensor.dim():
        return tensor
    varied = tensor.detach().clone()
    for dim, size in enumerate(tensor.shape):
        factors = 1 - torch.arange(size, device=tensor.device).add(dim).sin().square() / 4
        varied.movedim(dim, -1).mul_(factors.to(tensor.dtype))
    return varied.requires_grad_(tensor.requires_grad)


def _ignores_length(options: LossOptions, output: Any, target: Any, dim: int) -> bool:
    """Whether the loss is a mean along the rows' length, and not a sum: repeat them to see."""
    length = next(t for t in tree.tensors((target, output)) if t.dim() > dim).size(dim)

    def repeated(tensor: Tensor) -> Tensor:
        dims = [
            d
            for d in (dim, *range(tensor.dim() - 1, 0, -1))
            if tensor.shape[d : d + 1] == (length,)
        ]
        return torch.cat([tensor, tensor], dims[0]) if dims else tensor

    once = options.loss_of(output, target).detach()
    twice = options.loss_of(*tree.map_tensors(repeated, (output, target))).detach()
    allowed = (
        rounding.tolerance(rounding.least_precise([once.dtype, torch.float32], ())) * once.abs()
    )
    for factor in (1, 2) if once else ():
        if (twice - factor * once).abs() <= allowed:
            return factor == 1
    raise NeedsWholeBatch("loss_fn is neither a sum nor a mean along the rows' length.")
