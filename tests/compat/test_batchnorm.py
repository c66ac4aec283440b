import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pipe_adapter.compat import DeferredBatchNorm, GPipe
from tests.compat.libraries import Apply


def deferring(*layers, **options):
    return GPipe(nn.Sequential(*layers), [1] * len(layers), deferred_batch_norm=True, **options)


def assert_holds_statistics_of(norm, x, updates=1):
    assert norm.num_batches_tracked == updates
    assert_close(norm.running_mean, x.mean((0, 2)))
    assert_close(norm.running_var, x.var((0, 2), unbiased=False))


@pytest.mark.parametrize("rows", [1, 3, 6, 8])
@pytest.mark.parametrize("checkpoint", ["always", "except_last", "never"])
def test_one_update_for_each_batch_however_few_micro_batches_it_gives(rows, checkpoint):
    pipe = deferring(nn.BatchNorm1d(3, momentum=1.0), chunks=4, checkpoint=checkpoint)
    for updates in (1, 2):
        x = torch.randn(rows, 3, 5)
        pipe(x).square().sum().backward()
        assert_holds_statistics_of(pipe[0], x, updates)


def test_undeferred_batch_norm_updates_once_for_each_micro_batch():
    pipe = GPipe(nn.Sequential(nn.BatchNorm1d(3)), [1], chunks=4)
    pipe(torch.randn(8, 3)).square().sum().backward()
    assert pipe[0].num_batches_tracked == 4


@pytest.mark.parametrize("step", [False, True], ids=["call", "train_step"])
def test_a_failed_batch_leaves_nothing_behind(step):
    fragile = Apply(lambda x: x if x.isfinite().all() else 1 / 0)
    pipe = deferring(nn.BatchNorm1d(3, momentum=1.0), fragile, chunks=4)
    x = torch.randn(8, 3, 5)
    with pytest.raises(ZeroDivisionError):
        pipe.train_step(x / 0, target=x, loss_fn=nn.MSELoss()) if step else pipe(x / 0)
    pipe(x)
    assert_holds_statistics_of(pipe[0], x)


def test_outside_a_pipe_it_counts_to_chunks():
    norm, x = DeferredBatchNorm(3, momentum=1.0, chunks=4), torch.randn(8, 3, 5)
    for piece in x.chunk(4):
        assert norm.num_batches_tracked == 0
        norm(piece)
    assert_holds_statistics_of(norm, x)


def test_statistics_keep_their_precision_under_autocast():
    norm, x = DeferredBatchNorm(3, momentum=1.0), torch.randn(8, 3, 5).bfloat16()
    with torch.autocast("cpu"):
        norm(x)
    assert_holds_statistics_of(norm, x.float())


def test_conversion_shares_tensors_and_keeps_a_frozen_layer_frozen():
    frozen, untracked = nn.BatchNorm1d(3).eval(), nn.BatchNorm1d(3, track_running_stats=False)
    pipe = deferring(nn.Sequential(frozen), untracked, chunks=2)
    pipe(torch.randn(4, 3))
    assert type(pipe[0][0]) is DeferredBatchNorm
    assert pipe[0][0].weight is frozen.weight
    assert pipe[0][0].running_var is frozen.running_var
    assert frozen.num_batches_tracked == 0
    assert pipe[1] is untracked


def test_a_subclass_that_loses_its_forward_is_warned_of():
    class NormThenReLU(nn.BatchNorm1d):
        def forward(self, x):
            return super().forward(x).relu()

    with pytest.warns(UserWarning, match="NormThenReLU has a forward of its own"):
        deferring(NormThenReLU(3))
