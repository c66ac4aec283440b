"""Bad arguments and layers that raise: an error on every rank, and no hang."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from pipe_adapter import DistributedPipe, NoChunk
from pipe_adapter._utils.torch_compat import TORCH_VERSION
from tests.distributed.models import (
    SCHEDULES,
    Apply,
    With,
    batch,
    both,
    check_replicated_step,
    check_step,
    language_model,
    mlp,
    token_loss,
    tokens,
    two_rank_balance,
)
from tests.distributed.ranks import needs_pipelining, on_ranks, run_on


def step(pipe, **kwargs):
    x, y = batch()
    return pipe.train_step(x, **{"target": y, "loss_fn": F.mse_loss, **kwargs})


def test_without_torchrun_or_on_an_old_torch(monkeypatch):
    monkeypatch.delenv("RANK", raising=False)
    advice = "torch 2.10 or later" if TORCH_VERSION < (2, 10) else "Start the script with torchrun"
    with pytest.raises(RuntimeError, match=advice):
        DistributedPipe(mlp(), [2, 2])


def meta_buffer():
    model = mlp()
    model[0].register_buffer("cache", torch.ones(2, device="meta"), persistent=False)
    return model


def sharded(layer):
    return {"module": nn.Sequential(layer), "balance": [1], "data_parallel": 2, "shard": True}


# The arguments on a rank, and part of the error.
BAD_ARGUMENTS = [
    (lambda r: {"balance": [2 + r, 2 - r]}, "disagree on balance: rank 0 has [2, 2], but rank 1"),
    (lambda r: {"balance": [2, 2 + r]}, "disagree on balance"),
    (lambda r: {"chunks": 2 + r}, "disagree on chunks"),
    (lambda r: {"schedule": SCHEDULES[r]}, "disagree on schedule"),
    (lambda r: {"data_parallel": 1 + r}, "disagree on data_parallel"),
    (lambda r: {"module": mlp().to([torch.float32, torch.float64][r])}, "disagree on module"),
    (lambda _: {"balance": [2, 3]}, "covers 5 layers"),
    (lambda _: {"balance": [1, 1, 2]}, "start 3 processes, or use for example balance=[2, 2]"),
    (lambda _: {"balance": [1] * 4}, "pass schedule='interleaved'"),
    (lambda _: {"balance": [4]}, "pass data_parallel=2"),
    (lambda _: {"data_parallel": 3}, "start 6 processes"),
    (lambda _: {"schedule": "1F1B"}, "schedule must be one of"),
    (lambda _: {"checkpoint": ["9"]}, "no such layer"),
    (lambda _: {"checkpoint": ["0"], "blocks": list("0123")}, "only the layers of an nn.Seq"),
    (lambda r: {"rng": ["stage", "layer"][r]}, "disagree on rng"),
    (lambda _: {"devices": ["cpu"]}, "runs on 2 ranks"),
    (lambda _: {"devices": ["cpu", "meta"]}, "one kind of GPU alone or on CPUs alone"),
    (lambda _: {"devices": ["meta", "meta"]}, "no backend that sends meta tensors"),
    (lambda _: {"schedule": "zero_bubble_v"}, "pass data_parallel=2, or pass schedule="),
    (lambda _: sharded(nn.Embedding(4, 4, sparse=True)), "cannot shard sparse"),
    (lambda _: sharded(nn.ParameterList([torch.ones(())])), "has no dimensions"),
    (lambda _: sharded(nn.ParameterList([torch.ones(2, 3).t()])), "not contiguous"),
    (lambda _: {"module": meta_buffer()}, "no checkpoint will fill it"),
    (lambda _: {"module": nn.Sequential(*mlp(3), nn.LazyLinear(4))}, "Run the model once"),
    (lambda _: {"module": nn.Sequential(*mlp(3), nn.SyncBatchNorm(4))}, "process_group"),
]


def build_badly():
    errors = []
    for arguments, _ in BAD_ARGUMENTS:
        with pytest.raises((ValueError, IndexError)) as caught:
            DistributedPipe(**{"module": mlp(), "balance": [2, 2], **arguments(dist.get_rank())})
        errors.append(str(caught.value))
    return errors


@needs_pipelining
@pytest.mark.slow
def test_bad_arguments_give_the_same_error_on_all_ranks():
    first, second = run_on(2, build_badly)
    assert first == second
    for error, (_, expected) in zip(first, BAD_ARGUMENTS, strict=True):
        assert expected in error


@on_ranks(2)
def test_a_device_that_one_rank_lacks():
    with pytest.raises(ValueError, match="names GPU 99"):
        DistributedPipe(mlp(), [2, 2], devices=["cpu", 99])


@on_ranks(2)
def test_bad_calls_leave_the_pipe_usable():
    rank, (pipe, plain) = dist.get_rank(), both(mlp(), [2, 2], chunks=2)
    x, y = batch()
    with pytest.raises(ValueError, match="different batches"):
        pipe.train_step(x + rank, target=y, loss_fn=F.mse_loss)
    with pytest.raises(RuntimeError, match=r"out of step.*train_step.*pipe\(\.\.\.\)"):
        pipe(x) if rank else pipe.train_step(x, target=y, loss_fn=F.mse_loss)
    with pytest.raises(ValueError, match="different batches"):
        pipe.train_step(x, target=y[rank:], loss_fn=F.mse_loss)
    with pytest.raises(TypeError, match="No layer takes the keyword 'mask'"):
        pipe(x, mask=None)
    with pytest.raises(ValueError, match="one element"):
        step(pipe, loss_fn=lambda output, _: output)
    with pytest.raises(RuntimeError, match="switched off"), torch.no_grad():
        step(pipe)
    with pytest.raises(RuntimeError, match=r"Train with pipe\.train_step"):
        pipe(x).sum().backward()
    with pytest.raises(RuntimeError, match="no DDP"):
        pipe.register_comm_hook(None, print)
    with pytest.raises(TypeError, match="save_checkpoint"):
        copy.deepcopy(pipe)
    check_step(pipe, plain, x, y)


class Counts(nn.Module):
    def __init__(self, update):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.update = update

    def forward(self, x):
        self.calls = self.update(self.calls)
        return x * self.calls


class WritesKeyword(nn.Module):
    def forward(self, x, scale):
        return x * scale.mul_(2)


@on_ranks(2)
def test_what_separate_processes_would_get_wrong_is_refused():
    def refused(error, match, *layers, **kwargs):
        pipe = DistributedPipe(nn.Sequential(*mlp(1), *layers), [2, len(layers) - 1])
        with pytest.raises(error, match=match):
            step(pipe, **kwargs)

    views = Apply(lambda x: (x * 1, None)), Apply(lambda v: (v[0], v[0][:, :1]))
    write = Apply(lambda v: v[0].relu_() * v[1])
    refused(RuntimeError, "shares memory", nn.Sequential(*views), write)
    refused(
        RuntimeError, "keyword 'scale'", WritesKeyword(), nn.Tanh(), scale=NoChunk(torch.ones(4))
    )
    refused(RuntimeError, "several stages share", *[Counts(lambda n: n.add_(1))] * 2)
    refused(RuntimeError, "several stages share", *[Counts(lambda n: n + 1)] * 2)
    refused(TypeError, "cannot be pickled", Apply(lambda x: lambda: x), Apply(lambda f: f()))
    refused(TypeError, "Only dense", Apply(torch.Tensor.to_sparse), Apply(torch.Tensor.to_dense))
    far = nn.Linear(4, 4)
    penalised = {"loss_fn": lambda *pair: F.mse_loss(*pair) + far.weight.sum()}
    refused(RuntimeError, "neither a parameter of this rank", far, nn.Tanh(), **penalised)


class Balanced(nn.Linear):
    """Keeps a side loss, as a mixture of experts does."""

    def forward(self, x):
        x = super().forward(x)
        self.penalty = x.square().mean()
        return x


@on_ranks(2)
def test_a_side_loss_that_cannot_reach_the_last_rank_is_refused():
    pipe = DistributedPipe(nn.Sequential(Balanced(4, 4), Balanced(4, 4)), [1, 1])

    def collecting(output, target):
        return F.mse_loss(output, target) + sum(layer.penalty for layer in pipe.children())

    with pytest.raises(RuntimeError, match=r"needs a gradient in 0\.penalty"):
        step(pipe, loss_fn=collecting)
    step(pipe)


@on_ranks(2)
def test_tied_copies_that_drift_apart_are_noticed():
    pipe, (x, y) = DistributedPipe(language_model(), [2, 2]), tokens()
    optimizer = torch.optim.SGD(pipe.parameters(), 0.1, weight_decay=dist.get_rank())
    pipe.train_step(x, target=y, loss_fn=token_loss)
    optimizer.step()
    with pytest.raises(ValueError, match=r"copies of the tied weight 0\.weight"):
        pipe.train_step(x, target=y, loss_fn=token_loss)


class Trap:
    """A layer's function that goes off on its third micro-batch, once."""

    def __init__(self, action, backward=False):
        self.action, self.backward, self.calls = action, backward, 0

    def __call__(self, linear, x):
        x, self.calls = linear(x), self.calls + 1
        if self.calls == 3:
            x.register_hook(
                lambda gradient: gradient + 0 * self.action()
            ) if self.backward else self.action()
        return x


def assert_names(caught, stage):
    assert f"stage {stage}" in "\n".join(
        [str(caught.value), *getattr(caught.value, "__notes__", ())]
    )


@pytest.mark.parametrize("schedule", SCHEDULES)
@on_ranks(2)
def test_a_layers_exception_reaches_every_rank_and_the_pipe_goes_on(schedule):
    balance = two_rank_balance(schedule)
    for layer, backward in ((0, False), (3, False), (2, True)):
        model = mlp()
        model[layer] = With(Trap(lambda: 1 / 0, backward))
        pipe, plain = both(
            model, balance, chunks=4, schedule=schedule, checkpoint="never", exact=False
        )
        with pytest.raises(ZeroDivisionError) as caught:
            step(pipe)
        assert_names(caught, layer // balance[0])
        check_step(pipe, plain, *batch())


@pytest.mark.parametrize("shard", [False, True])
@on_ranks(4)
def test_an_exception_in_one_replica_reaches_the_other(shard):
    model = nn.Sequential(*mlp(1), With(Trap(lambda: 1 / (dist.get_rank() - 3), backward=True)))
    plain = copy.deepcopy(model)
    plain[1].function.calls = 3
    pipe = DistributedPipe(model, [1, 1], chunks=4, data_parallel=2, shard=shard, exact=False)
    with pytest.raises(ZeroDivisionError) as caught:
        step(pipe)
    assert_names(caught, 1)
    check_replicated_step(pipe, plain, *batch())
