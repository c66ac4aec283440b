import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn import functional as F
from torch.testing import assert_close

from pipe_adapter import DistributedPipe
from tests.distributed.models import (
    SCHEDULES,
    With,
    assert_same_gradients,
    assert_same_state,
    batch,
    both,
    check_replicated_step,
    language_model,
    mlp,
    token_loss,
    tokens,
    two_rank_balance,
    whole,
)
from tests.distributed.ranks import on_ranks

each_kind = pytest.mark.parametrize("shard", [False, True], ids=["ddp", "fsdp"])


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@each_kind
@pytest.mark.parametrize("schedule", SCHEDULES)
@on_ranks(4)
def test_two_by_two_trains_as_the_plain_model(schedule, shard):
    checkpoint = "never" if schedule == "zero_bubble" else "except_last"
    options = {"schedule": schedule, "shard": shard, "checkpoint": checkpoint}
    pipe, plain = both(
        language_model(), two_rank_balance(schedule), chunks=2, data_parallel=2, **options
    )
    assert pipe.replica == dist.get_rank() // 2
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (pipe, plain)]
    for length in (2, 5):
        check_replicated_step(pipe, plain, *tokens(8, length), token_loss)
        x, y = tokens(9, 20 * length)
        assert_close(pipe(x), plain(x))
        check_replicated_step(pipe, plain, x, y, token_loss, first=2)
        assert_close(pipe.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(pipe, plain)


@each_kind
@on_ranks(4)
def test_replicas_count_by_their_targets(shard):
    pipe, plain = both(mlp(), [2, 2], chunks=2, data_parallel=2, shard=shard)
    x = torch.randn(8, 4)
    for labels in ([0, 1, 2, 3, 1, -100, -100, -100], [0, 1, 2, 3, -100, -100, -100, -100]):
        for loss_fn in (nn.CrossEntropyLoss(), nn.CrossEntropyLoss(reduction="sum")):
            check_replicated_step(pipe, plain, x, torch.tensor(labels), loss_fn)


def only_large_rows(linear, x):
    large = x[:, :1] > 50
    return torch.where(large, linear(x), x) / 100 if large.any() else x / 100


@each_kind
@on_ranks(4)
def test_parameters_that_one_replica_uses_or_none(shard):
    model = nn.Sequential(With(only_large_rows), With(lambda _, x: x), *mlp(1))
    pipe, plain = both(model, [2, 1], chunks=2, data_parallel=2, shard=shard, exact=False)
    x, y = batch()
    check_replicated_step(pipe, plain, x, y)
    x[0, 0] = 100
    check_replicated_step(pipe, plain, x, y)
    check_replicated_step(pipe, plain, *batch())


@each_kind
@on_ranks(4)
def test_freezing_and_unfreezing_between_steps(shard):
    pipe, plain = both(mlp(), [2, 2], chunks=2, data_parallel=2, shard=shard)
    for frozen in ("01", "3", ""):
        for name, parameter in (*pipe.named_parameters(), *plain.named_parameters()):
            parameter.requires_grad_(name[0] not in frozen).grad = None
        check_replicated_step(pipe, plain, *batch())


@each_kind
@on_ranks(4)
def test_copies_start_equal_however_the_ranks_were_seeded(shard):
    first = language_model()
    torch.manual_seed(dist.get_rank())
    pipe = DistributedPipe(language_model(), [2, 2], data_parallel=2, shard=shard)
    states = from_all_ranks({key: whole(value) for key, value in pipe.state_dict().items()})
    assert_close(states[:2], states[2:], rtol=0, atol=0)
    assert torch.equal(states[0]["0.weight"], first[0].weight)
    assert torch.equal(states[1]["3.weight"], first[0].weight)


@each_kind
@on_ranks(4)
def test_buffers_follow_the_first_replica_beside_a_stage_without_parameters(shard):
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Tanh())
    pipe, plain = both(model, [1, 1], data_parallel=2, shard=shard)
    x, y = batch()
    pipe.train_step(x + pipe.replica, target=y, loss_fn=F.mse_loss)
    plain(x)
    assert_same_state(pipe, plain)


@on_ranks(4)
def test_each_rank_holds_half_of_a_sharded_stage():
    pipe = DistributedPipe(mlp(), [2, 2], data_parallel=2, shard=True)
    x, y = batch()
    pipe.train_step(x, target=y, loss_fn=F.mse_loss)
    pipe(x)
    for parameter in pipe.parameters():
        assert parameter.to_local().numel() == parameter.grad.to_local().numel()
        assert parameter.to_local().numel() * 2 == parameter.numel()


@each_kind
@on_ranks(2)
def test_replicas_of_a_single_stage(shard):
    pipe, plain = both(language_model(), [4], chunks=2, data_parallel=2, shard=shard)
    check_replicated_step(pipe, plain, *tokens(), token_loss)


@on_ranks(4)
def test_sparse_gradients_and_gradient_hooks():
    model = nn.Sequential(nn.Embedding(11, 4, sparse=True), nn.Linear(4, 11), With(lambda _, x: x))
    pipe, plain = both(model, [1, 2], chunks=2, data_parallel=2)
    for name, parameter in (*pipe.named_parameters(), *plain.named_parameters()):
        if "bias" in name:
            parameter.register_hook(lambda gradient: gradient * 2)
    x, y = tokens()
    token_loss(plain(x), y).backward()
    pipe.train_step(x.chunk(2)[pipe.replica], target=y.chunk(2)[pipe.replica], loss_fn=token_loss)
    assert_same_gradients(pipe, plain)


@pytest.mark.parametrize("use", ["both replicas", "one replica", "a tied head"])
@on_ranks(2)
def test_sparse_gradients_are_gathered_and_add_up(use):
    model = nn.Sequential(nn.Embedding(11, 4, sparse=True), nn.Linear(4, 11))
    if use == "a tied head":
        model[1].weight = model[0].weight
    pipe, plain = both(model, [2], chunks=2, data_parallel=2)
    for _ in range(2):
        x, y = tokens()
        if use == "one replica":
            x[3:], y[3:] = x[0], -100
        check_replicated_step(pipe, plain, x[:, 0], y[:, 0], nn.CrossEntropyLoss(), first=3)


@on_ranks(4)
def test_one_replica_may_evaluate_alone():
    pipe, plain = both(mlp(), [2, 2], chunks=2, data_parallel=2)
    x, y = batch()
    if pipe.replica == 1:
        assert_close(pipe(x), plain(x))
    check_replicated_step(pipe, plain, x, y)


@pytest.mark.parametrize("world", [False, True], ids=["state=None", "state=WORLD"])
@pytest.mark.parametrize("name", ["allreduce_hook", "fp16_compress_hook"])
@on_ranks(4)
def test_stock_hooks_average_over_the_replicas(name, world):
    pipe, plain = both(mlp(), [2, 2], chunks=2, data_parallel=2)
    pipe.register_comm_hook(dist.group.WORLD if world else None, getattr(default_hooks, name))
    x, y = batch()
    F.mse_loss(plain(x), y).backward()
    pipe.train_step(x.chunk(2)[pipe.replica], target=y.chunk(2)[pipe.replica], loss_fn=F.mse_loss)
    assert_same_gradients(pipe, plain, rtol=1e-2, atol=1e-3)


@on_ranks(4)
def test_a_hook_of_ones_own_runs_once_a_step():
    def average(calls, bucket):
        calls.append(bucket.index())
        bucket.set_buffer(bucket.buffer() / dist.get_world_size())
        work = dist.all_reduce(bucket.buffer(), async_op=True)
        return work.get_future().then(lambda done: done.value()[0])

    calls = []
    pipe, plain = both(mlp(), [2, 2], chunks=4, data_parallel=2)
    pipe.register_comm_hook(calls, average)
    for _ in range(3):
        check_replicated_step(pipe, plain, *batch())
    assert (calls, dist.get_world_size()) == ([0, 0, 0], 4)


@on_ranks(4)
def test_tied_copies_stay_equal_under_a_lossy_hook():
    pipe = DistributedPipe(language_model(), [2, 2], data_parallel=2)
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, min_compression_rate=0)
    pipe.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = torch.optim.SGD(pipe.parameters(), 0.1)
    torch.manual_seed(pipe.replica)
    for _ in range(4):
        x, y = tokens()
        pipe.train_step(x, target=y, loss_fn=token_loss)
        optimizer.step()
    first, *others = from_all_ranks(pipe.get_parameter(f"{dist.get_rank() % 2 * 3}.weight"))
    assert state.error_dict
    assert all(torch.equal(first, other) for other in others)
