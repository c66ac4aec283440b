import copy
import gc
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close

from pipe_adapter import DistributedPipe, Pipe
from pipe_adapter.runtime.task import is_recomputing
from tests.distributed.models import (
    SCHEDULES,
    Apply,
    With,
    assert_same_gradients,
    assert_same_state,
    batch,
    both,
    check_step,
    language_model,
    mlp,
    token_loss,
    tokens,
    two_rank_balance,
)
from tests.distributed.ranks import on_ranks

each_schedule = pytest.mark.parametrize("schedule", SCHEDULES)


@each_schedule
@pytest.mark.parametrize("checkpoint", ["never", "except_last", "always", ["1", "3"]], ids=str)
@on_ranks(2)
def test_steps_add_up_to_the_plain_gradients(schedule, checkpoint):
    options = {"chunks": 4, "schedule": schedule, "checkpoint": checkpoint}
    pipe, plain = both(mlp(), two_rank_balance(schedule), **options)
    for rows in (8, 8, 7, 3, 1, 13):
        check_step(pipe, plain, *batch(rows))


@each_schedule
@pytest.mark.parametrize("chunks", [1, 3, 9])
@on_ranks(4)
def test_any_number_of_chunks_on_four_ranks(schedule, chunks):
    balance = [2] * 4 if schedule in ("gpipe", "1f1b") else [1] * 8
    pipe, plain = both(mlp(8), balance, chunks=chunks, schedule=schedule, checkpoint="never")
    x, y = batch(9)
    assert_close(pipe(x), plain(x))
    for _ in range(2):
        check_step(pipe, plain, x, y)


@on_ranks(2)
def test_zero_bubble_with_one_stage_on_each_rank():
    pipe, plain = both(mlp(), [2, 2], chunks=5, schedule="zero_bubble", checkpoint="never")
    check_step(pipe, plain, *batch(10))


@pytest.mark.parametrize(
    ("schedule", "expected"),
    [("gpipe", "FFFFBBBB"), ("1f1b", "FFBFBFBB")],
)
@on_ranks(2)
def test_the_schedule_is_the_one_named(schedule, expected):
    events = []

    def watch(x):
        events.append("F")
        x.register_hook(lambda _: events.append("B"))
        return x

    model = nn.Sequential(nn.Linear(4, 4), Apply(watch), nn.Linear(4, 4))
    options = {"schedule": schedule, "checkpoint": "never", "exact": False}
    pipe = DistributedPipe(model, [2, 1], chunks=4, **options)
    x, y = batch()
    pipe.train_step(x, target=y, loss_fn=F.mse_loss)
    assert "".join(events) == ("" if dist.get_rank() else expected)


@on_ranks(2)
def test_zero_bubble_passes_a_gradient_on_before_the_weights_get_theirs():
    early = []

    def watch(linear, x):
        x.register_hook(lambda _: early.append(linear.weight.grad is None))
        return linear(x)

    model = nn.Sequential(*mlp(3), With(watch))
    pipe, _ = both(
        model, [1] * 4, chunks=4, schedule="zero_bubble", checkpoint="never", exact=False
    )
    x, y = batch()
    pipe.train_step(x, target=y, loss_fn=F.mse_loss)
    assert early[:2] == ([True, True] if dist.get_rank() else [])


@pytest.mark.parametrize(
    ("checkpoint", "expected"),
    [("never", [0, 0]), ("except_last", [3, 0]), ("always", [4, 0]), (["1"], [0, 4])],
    ids=str,
)
@on_ranks(2)
def test_checkpoint_decides_what_runs_again(checkpoint, expected):
    again = []
    layers = [With(lambda f, x: again.append(is_recomputing()) or f(x).tanh()) for _ in range(2)]
    pipe = DistributedPipe(
        nn.Sequential(*layers), [1, 1], chunks=4, checkpoint=checkpoint, exact=False
    )
    x, y = batch()
    pipe.train_step(x, target=y, loss_fn=F.mse_loss)
    assert (len(again) - sum(again), sum(again)) == (4, expected[dist.get_rank()])


@each_schedule
@on_ranks(2)
def test_tied_weights_train_as_one(schedule):
    pipe, plain = both(language_model(), two_rank_balance(schedule), chunks=3, schedule=schedule)
    optimizers = [torch.optim.SGD(m.parameters(), 0.1, momentum=0.9) for m in (pipe, plain)]
    for length in (3, 5, 2):
        for _ in range(2):
            check_step(pipe, plain, *tokens(7, length), token_loss)
        assert_close(pipe.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(plain.parameters(), 0.1))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert_same_state(pipe, plain)


@on_ranks(4)
def test_a_layer_used_by_three_ranks():
    shared = nn.Linear(4, 4)
    pipe, plain = both(nn.Sequential(shared, shared, nn.Tanh(), shared), [1] * 4, chunks=4)
    check_step(pipe, plain, *batch())
    for norm in (1, 2, float("inf")):
        expected = nn.utils.clip_grad_norm_(plain.parameters(), 0.01, norm)
        assert_close(pipe.clip_grad_norm_(0.01, norm), expected)


@on_ranks(2)
def test_a_rank_without_parameters_runs_the_same_script():
    for model in (nn.Sequential(nn.Tanh(), *mlp(1)), nn.Sequential(*mlp(1), nn.Tanh())):
        pipe, plain = both(model, [1, 1], chunks=2)
        optimizer = torch.optim.AdamW(p for p in pipe.parameters() if p.requires_grad)
        check_step(pipe, plain, *batch())
        assert_close(pipe.clip_grad_norm_(1), nn.utils.clip_grad_norm_(plain.parameters(), 1))
        optimizer.step()
        assert set(pipe.state_dict()) <= set(plain.state_dict())


@each_schedule
@on_ranks(2)
def test_frozen_unused_and_detached_parameters_get_no_gradient(schedule):
    model = nn.Sequential(
        nn.Linear(4, 4).requires_grad_(False),
        With(lambda linear, x: (x, linear(x))),
        With(lambda linear, pair: linear(pair[0] + pair[1].detach())),
        With(lambda linear, x: x * 2),
    )
    pipe, plain = both(model, two_rank_balance(schedule), chunks=2, schedule=schedule)
    check_step(pipe, plain, *batch())
    assert [name for name, p in plain.named_parameters() if p.grad is not None] == [
        "2.linear.weight",
        "2.linear.bias",
    ]


@on_ranks(2)
def test_a_gradient_hook_sees_the_whole_gradient_once():
    pipe, plain = both(mlp(), [1] * 4, chunks=4, schedule="zero_bubble", checkpoint="never")
    for parameter in (*pipe.parameters(), *plain.parameters()):
        parameter.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    check_step(pipe, plain, *batch())


@on_ranks(2)
def test_losses_count_by_their_targets():
    pipe, plain = both(mlp(), [2, 2], chunks=4)
    x, y = torch.randn(8, 4), torch.tensor([0, 1, 2, -100, 3, 3, -100, -100])
    check_step(pipe, plain, x, y, nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3, 4])))
    check_step(pipe, plain, x, y, nn.CrossEntropyLoss(reduction="sum"))
    F.cross_entropy(plain(x), y).backward()
    counted = {"loss_weight": lambda target: (target != -100).sum()}
    pipe.train_step(x, target=y, loss_fn=lambda *pair: F.cross_entropy(*pair), **counted)
    assert_same_gradients(pipe, plain)


@on_ranks(2)
def test_without_the_check_batch_norm_is_updated_once_for_each_micro_batch():
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.BatchNorm1d(4))
    pipe, plain = both(model, [2, 1], chunks=4, schedule="gpipe", exact=False)
    x, y = batch(16)
    pipe.train_step(x, target=y, loss_fn=F.mse_loss)
    F.mse_loss(torch.cat([plain(rows) for rows in x.chunk(4)]), y).backward()
    assert_same_gradients(pipe, plain)
    assert_same_state(pipe, plain)


@on_ranks(2)
def test_dropout_differs_between_ranks_and_leaves_their_generators_in_step():
    def gradients(checkpoint):
        torch.manual_seed(1)
        model = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.Dropout(), nn.Dropout(0.1))
        pipe = DistributedPipe(model, [2, 2], chunks=2, checkpoint=checkpoint, schedule="gpipe")
        for _ in range(2):  # The second batch would differ between ranks, and be refused.
            x, y = batch()
            pipe.train_step(x, target=y, loss_fn=F.mse_loss)
        return [p.grad for p in pipe.parameters()]

    assert_close(gradients("always"), gradients("never"), rtol=0, atol=0)
    pipe = DistributedPipe(nn.Sequential(nn.Dropout(), nn.Dropout()), [1, 1])
    first, second = pipe(torch.ones(4000)), pipe(torch.ones(4000))
    assert 0.2 < (first != 0).float().mean() < 0.3
    assert not torch.equal(first, second)


@on_ranks(2)
def test_autocast_casts_and_anomaly_detection():
    pipe, plain = both(mlp(), [2, 2])
    x, y = batch(300)
    with torch.autocast("cpu"):
        expected = F.mse_loss(plain(x), y)
        assert_close(pipe.train_step(x, target=y, loss_fn=F.mse_loss), expected.detach())
        assert_close(pipe(x), plain(x))
    expected.backward()
    assert_same_gradients(pipe, plain)
    with torch.autograd.set_detect_anomaly(True):
        for _ in range(3):
            check_step(pipe.double(), plain.double(), x.double(), y.double())


@each_schedule
@on_ranks(2)
def test_evaluation_and_training_in_any_order(schedule):
    pipe, plain = both(mlp(), two_rank_balance(schedule), chunks=3, schedule=schedule)
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad, torch.inference_mode):
        x, y = batch(7)
        with mode():
            assert_close(pipe(x), plain(x))
        check_step(pipe, plain, x, y)


def live_bytes():
    gc.collect()
    tensors = [t for t in gc.get_objects() if type(t) is torch.Tensor and not t.is_meta]
    return sum(tensor.untyped_storage().nbytes() for tensor in tensors), len(gc.get_objects())


@on_ranks(2)
def test_memory_stays_flat_over_200_shapes():
    pipe, plain = both(mlp(2), [1, 1], chunks=2)
    used = []
    for step, length in enumerate((torch.randperm(200) + 1).tolist()):
        pipe.zero_grad(), plain.zero_grad()
        check_step(pipe, plain, *batch(3 + step % 2, length))
        if step in (19, 199):
            for _ in range(2):
                check_step(pipe, plain, *batch(4, 200))
            used.append(live_bytes())
    (early_bytes, early_objects), (late_bytes, late_objects) = used
    assert late_bytes <= early_bytes + 4096
    assert late_objects <= early_objects + 150


@on_ranks(2)
def test_a_rank_keeps_only_its_own_layers_under_their_names():
    model = mlp()
    plain, layers = copy.deepcopy(model), [weakref.ref(layer) for layer in model]
    pipe = DistributedPipe(model, [1, 1, 1, 1], schedule="interleaved")
    del model
    gc.collect()
    own = [index % 2 == dist.get_rank() for index in range(4)]
    assert [layer() is not None for layer in layers] == own
    assert list(pipe.state_dict()) == [key for key in plain.state_dict() if own[int(key[0])]]
    assert (pipe.replica, pipe.devices) == (0, [torch.device("cpu")] * 4)


@on_ranks(2)
def test_the_sharded_scaler_skips_a_step_on_all_ranks_when_one_overflows():
    from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler

    (pipe, plain), (x, y) = both(mlp(), [2, 2], chunks=2), batch()
    optimizer, scaler = torch.optim.SGD(pipe.parameters(), 0.1), ShardedGradScaler("cpu")
    scaler.scale(torch.ones(()))
    for overflows in (True, False):
        optimizer.zero_grad()
        pipe.train_step(x, target=y, loss_fn=lambda *pair: scaler.scale(F.mse_loss(*pair)))
        if overflows and dist.get_rank() == 0:
            next(pipe.parameters()).grad[0] = torch.inf
        scaler.step(optimizer)
        scaler.update()
    F.mse_loss(plain(x), y).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    assert_same_state(pipe, plain)


def noisy():
    torch.manual_seed(0)
    noise = Apply(lambda x: x + torch.rand_like(x))
    return nn.Sequential(*mlp(1), nn.Dropout(), noise, *mlp(1), nn.Dropout())


@each_schedule
@on_ranks(2)
def test_random_numbers_by_layer_are_those_of_a_pipe(schedule):
    balance = [2, 3] if schedule in ("gpipe", "1f1b") else [1, 2, 1, 1]
    local = Pipe(noisy(), [4, 1], devices=["cpu"] * 2, chunks=3, checkpoint="never", rng="layer")
    pipe = DistributedPipe(noisy(), balance, chunks=3, schedule=schedule, rng="layer")
    (x, y), found = batch(), []
    for model, seed in ((local, 5), (pipe, 5 + dist.get_rank())):
        torch.manual_seed(seed)
        losses = [model.train_step(x, target=y, loss_fn=F.mse_loss) for _ in range(2)]
        found.append([*losses, model(x), torch.rand(1) * (seed == 5 and dist.get_rank() == 0)])
    assert_close(*found)
    assert_same_gradients(pipe, local)


@on_ranks(2)
def test_replicas_have_random_numbers_of_their_own():
    pipe, outputs = DistributedPipe(noisy(), [5], data_parallel=2, rng="layer"), [None] * 2
    dist.all_gather_object(outputs, pipe(batch()[0]).tolist())
    assert outputs[0] != outputs[1]


@on_ranks(2)
def test_the_v_puts_the_last_stage_on_the_first_rank():
    pipe = DistributedPipe(mlp(), schedule="zero_bubble_v")
    layers = {name[0] for name, _ in pipe.named_parameters()}
    assert layers == ({"1", "2"} if dist.get_rank() else {"0", "3"})
    pipe.schedule = "interleaved"
    with pytest.raises(ValueError, match="Build the pipe again"):
        pipe(batch()[0])
