import pytest
import torch
from torch import nn

from pipe_adapter import NotSplitWarning, Pipe
from tests.support import (
    WORKER_EACH,
    assert_same_bits,
    assert_same_gradients,
    assert_trains_alike,
    layouts,
    pair,
)


def test_tied_gradients_have_the_same_bits_whatever_the_workers_did_before():
    model = nn.Sequential(*(nn.Linear(8, 8) for _ in range(12)))
    for layer in model:
        layer.weight = model[0].weight
    # Uneven stages make the workers' node counters drift apart from call to call.
    pipe = Pipe(model, [1, 8, 3], devices=WORKER_EACH, chunks=4, checkpoint="never")
    x = torch.randn(8, 8)
    first, *others = (torch.autograd.grad(pipe(x).sum(), model[0].weight) for _ in range(6))
    assert_same_bits(others, [first] * 5)


@pytest.mark.parametrize("fused", [False, True])
def test_a_sparse_embedding_tied_to_a_dense_layer(fused):
    model = nn.Sequential(nn.Embedding(5, 4, sparse=True), nn.Linear(4, 5))
    model[1].weight = model[0].weight
    pipe, plain = pair(model, [1, 1], devices=WORKER_EACH, chunks=2)
    x, loss_fn = torch.arange(4), nn.CrossEntropyLoss()
    pipe.train_step(x, target=x, loss_fn=loss_fn) if fused else loss_fn(pipe(x), x).backward()
    loss_fn(plain(x), x).backward()
    assert_same_gradients(pipe, plain)


@layouts
def test_unchecked_a_batch_norm_in_two_stages_is_refused_and_left_as_it_was(devices):
    norm = nn.BatchNorm1d(4)
    pipe = Pipe(nn.Sequential(norm, norm), [1, 1], devices=devices, chunks=2, exact=False)
    with pytest.raises(RuntimeError, match=r"BatchNorm1d\.running_mean.*\n.*one stage"):
        pipe(torch.randn(8, 4))
    assert_same_bits(list(norm.buffers()), list(nn.BatchNorm1d(4).buffers()))
    assert pipe.eval()(torch.randn(8, 4)).shape == (8, 4)


def test_unchecked_a_forward_that_writes_to_a_tied_weight_is_refused():
    model = nn.Sequential(nn.Embedding(5, 4, max_norm=0.1), nn.Linear(4, 5))
    model[1].weight = model[0].weight
    pipe = Pipe(model, [1, 1], devices=WORKER_EACH, chunks=2, checkpoint="never", exact=False)
    with pytest.raises(RuntimeError, match="changes the weight"):
        pipe(torch.arange(4))


def test_a_batch_norm_in_two_stages_runs_whole():
    norm = nn.BatchNorm1d(4)
    pipe, plain = pair(nn.Sequential(norm, norm), [1, 1], devices=WORKER_EACH, chunks=2)
    with pytest.warns(NotSplitWarning, match="BatchNorm1d"):
        assert_trains_alike(pipe, plain, torch.randn(8, 4))


def test_a_forward_that_writes_to_a_tied_weight_runs_whole():
    model = nn.Sequential(nn.Embedding(5, 4, max_norm=0.1), nn.Linear(4, 5))
    model[1].weight = model[0].weight
    pipe, plain = pair(model, [1, 1], devices=WORKER_EACH, chunks=2, checkpoint="never")
    with pytest.warns(NotSplitWarning, match="weight"):
        assert_trains_alike(pipe, plain, torch.arange(4))
    assert_same_bits(model[0].weight, plain[0].weight)
