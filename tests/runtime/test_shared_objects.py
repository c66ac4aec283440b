"""Layers that share a Python object get the plain model's result."""

import warnings

import pytest
import torch
from torch import nn

from pipe_adapter import NotSplitWarning, explain
from tests.runtime.talkers import CACHES, KEEPERS, TALKERS, Collect, sharing
from tests.support import (
    WORKER_EACH,
    assert_all_split,
    assert_same_gradients,
    assert_trains_alike,
    layouts,
    modes,
    on_microbatches,
    pair,
)

pytestmark = pytest.mark.filterwarnings("ignore::pipe_adapter.NotSplitWarning")


@layouts
@pytest.mark.parametrize("chunks", [1, 4])
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("place", TALKERS)
def test_a_tensor_handed_over_in_a_shared_object(place, training, chunks, devices):
    pipe, plain = pair(TALKERS[place]().train(training), [1, 1], devices=devices, chunks=chunks)
    for x in torch.randn(2, 8, 4):
        assert_trains_alike(pipe, plain, x)
        assert explain(pipe).chunks == 1


@pytest.mark.parametrize("place", TALKERS)
def test_train_step_runs_it_whole_too_and_names_the_object(place):
    pipe, plain = pair(TALKERS[place](), [1, 1], devices=WORKER_EACH, chunks=4)
    x, loss_fn = torch.randn(8, 4), nn.MSELoss()
    with pytest.warns(NotSplitWarning, match=place.rpartition(".")[2]):
        pipe.train_step(x, target=x, loss_fn=loss_fn)
    loss_fn(plain(x), x).backward()
    assert_same_gradients(pipe, plain)


@pytest.mark.parametrize("place", ["Push.shared", "SetMask.shared.mask", "Keep.kept"])
@pytest.mark.parametrize(("balance", "chunks"), [([2], 4), ([1, 1], 1)])
def test_unchecked_it_works_in_one_stage_or_with_one_microbatch(place, balance, chunks):
    options = {"devices": ["cpu", "cpu"], "chunks": chunks, "checkpoint": "never", "exact": False}
    assert_trains_alike(*pair(TALKERS[place](), balance, **options), torch.randn(8, 4))


@layouts
@pytest.mark.parametrize("exact", [False, True])
def test_a_shared_list_may_collect_side_losses(exact, devices):
    model = sharing([], Collect, Collect)
    pipe, plain = pair(model, [1, 1], devices=devices, chunks=4, checkpoint="never", exact=exact)
    x = torch.randn(8, 4)
    (pipe(x).sum() + sum(model[0].shared)).backward()
    (on_microbatches(plain, x, 1 if exact else 4).sum() + sum(plain[0].shared)).backward()
    assert_same_gradients(pipe, plain)


@layouts
@modes
@pytest.mark.parametrize("case", CACHES)
def test_a_cache_that_is_filled_once_stays_split(case, checkpoint, devices):
    pipe, plain = pair(CACHES[case](), [1, 1], devices=devices, chunks=4, checkpoint=checkpoint)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for x in torch.randn(2, 8, 4):
            assert_trains_alike(pipe, plain, x)
            assert_all_split(pipe)


@layouts
@modes
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("case", KEEPERS)
def test_a_kept_tensor_that_no_other_stage_reads(case, exact, checkpoint, devices):
    options = {"devices": devices, "chunks": 4, "checkpoint": checkpoint, "exact": exact}
    pipe, plain = pair(KEEPERS[case](), [1, 1], **options)
    for x in torch.randn(2, 8, 4):
        assert_trains_alike(pipe, plain, x)
    assert explain(pipe).chunks == (1 if exact else 4)
