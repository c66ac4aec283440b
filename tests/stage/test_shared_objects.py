"""Layers that share a Python object: the plain model's result, or an error."""

import logging
import warnings

import pytest
import torch
from torch import nn

from pipe_adapter import Pipe
from pipe_adapter.compat import FairscalePipe
from pipe_adapter.stage.shared_objects import find_shared_objects
from tests.stage.talkers import HARMLESS, TALKERS, Collect, sharing
from tests.support import (
    WORKER_EACH,
    assert_same_gradients,
    assert_trains_alike,
    layouts,
    modes,
    on_microbatches,
    pair,
)


@layouts
@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("place", TALKERS)
def test_a_tensor_handed_over_in_a_shared_object_is_refused(place, training, devices):
    pipe = Pipe(TALKERS[place](), [1, 1], devices=devices, chunks=4).train(training)
    message = f"Stage 0 leaves a tensor in \\S*{place}, which stage 1 .*\n.*pipe_adapter.skip"
    with torch.set_grad_enabled(training), pytest.raises(RuntimeError, match=message):
        pipe(torch.randn(8, 4))


@layouts
def test_train_step_refuses_it_too_and_leaves_no_gradient(devices):
    model = TALKERS["SetMask.shared.mask"]()
    pipe, x = Pipe(model, [1, 1], devices=devices, chunks=4, checkpoint="never"), torch.randn(8, 4)
    with pytest.raises(RuntimeError, match="leaves a tensor"):
        pipe.train_step(x, target=x, loss_fn=nn.MSELoss())
    assert all(parameter.grad is None for parameter in pipe.parameters())


@pytest.mark.parametrize("place", ["Push.shared", "SetMask.shared.mask", "Keep.kept"])
@pytest.mark.parametrize(("balance", "chunks"), [([2], 4), ([1, 1], 1)])
def test_it_works_in_one_stage_or_with_one_microbatch(place, balance, chunks):
    options = {"devices": ["cpu", "cpu"], "chunks": chunks, "checkpoint": "never"}
    assert_trains_alike(*pair(TALKERS[place](), balance, **options), torch.randn(8, 4))


@pytest.mark.parametrize("training", [True, False])
def test_a_replica_misses_the_write_even_with_one_microbatch(training):
    pipe = Pipe(TALKERS["Keep.kept"](), [1, 1], devices=WORKER_EACH)
    with torch.set_grad_enabled(training), pytest.raises(RuntimeError, match=r"Keep\.kept"):
        pipe(torch.randn(8, 4))


def test_an_old_dialect_only_warns():
    pipe = FairscalePipe(TALKERS["Push.shared"](), [1, 1], devices=["cpu", "cpu"], chunks=2)
    with pytest.warns(UserWarning, match=r"leaves a tensor in Push\.shared"):
        assert pipe(torch.randn(8, 4)).shape == (8, 4)


@layouts
def test_a_shared_list_may_collect_side_losses(devices):
    model = sharing([], Collect, Collect)
    pipe, plain = pair(model, [1, 1], devices=devices, chunks=4, checkpoint="never")
    x = torch.randn(8, 4)
    (pipe(x).sum() + sum(model[0].shared)).backward()
    (on_microbatches(plain, x, 4).sum() + sum(plain[0].shared)).backward()
    assert_same_gradients(pipe, plain)


@layouts
@modes
@pytest.mark.parametrize("case", HARMLESS)
def test_other_shared_objects_are_left_alone(case, checkpoint, devices):
    pipe, plain = pair(HARMLESS[case](), [1, 1], devices=devices, chunks=4, checkpoint=checkpoint)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for _ in range(2):
            assert_trains_alike(pipe, plain, torch.randn(8, 4))


def test_a_logger_is_not_searched():
    model = sharing([logging.getLogger(__name__)], Collect, Collect)
    found = find_shared_objects([list(layer.modules()) for layer in model])
    assert [shared.name for shared in found if "." in shared.name] == ["Collect.shared"]
