import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint as torch_checkpoint

from pipe_adapter import Pipe
from pipe_adapter.runtime.task import current, is_recomputing
from tests.support import (
    ONE_WORKER,
    PATIENCE,
    WORKER_EACH,
    Do,
    assert_same_bits,
    layouts,
    modes,
    needs_torch,
)

DRAWS = {
    "dropout": lambda x: functional.dropout(x),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "rand": lambda x: x * torch.rand(x.shape),
    "randn_like": lambda x: x * torch.randn_like(x),
    "randint": lambda x: x * torch.randint(1, 99, x.shape),
    "randperm": lambda x: x * torch.randperm(x.shape[1]),
    "normal": lambda x: x * torch.normal(x.detach(), 1.0),
    "poisson": lambda x: x * torch.poisson(torch.full_like(x, 9)),
    "multinomial": lambda x: x * torch.multinomial(torch.ones_like(x), x.shape[1]),
}


def assert_backward_saw_forwards_draws(pipe):
    """For layers that multiply by noise, the gradient at ones is the output."""
    x = torch.ones(8, 32, requires_grad=True)
    output = pipe(x)
    assert_close(torch.autograd.grad(output.sum(), x)[0], output.cpu())
    return output


@pytest.mark.parametrize("name", DRAWS)
def test_draws_do_not_depend_on_which_worker_is_first(name):
    def run(first):
        turn = threading.Event()

        def draw(x):
            task = current.task
            racing = task.stage.index + task.index == 1 and not is_recomputing()
            if racing and task.stage.index != first:
                assert turn.wait(PATIENCE)
            output = DRAWS[name](x)
            if racing:
                turn.set()
            return output

        torch.manual_seed(0)
        pipe = Pipe(
            nn.Sequential(Do(draw), Do(draw)), [1, 1], devices=WORKER_EACH, chunks=4, exact=False
        )
        return assert_backward_saw_forwards_draws(pipe)

    assert_same_bits(run(first=0), run(first=1))


@pytest.mark.parametrize("p", [0.1, 0.75])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_large_dropout_masks_are_fair_and_replay(p, dtype):
    model = nn.Sequential(nn.Dropout(p), nn.Identity())
    pipe = Pipe(model, [1, 1], devices=WORKER_EACH, chunks=2, checkpoint="always")
    x = torch.ones(2, 301, 333, dtype=dtype).transpose(1, 2).requires_grad_()
    output = pipe(x)
    assert_same_bits(torch.autograd.grad(output.sum(), x)[0], output)
    dropped = (output == 0).flatten()
    # Both bounds are more than five standard deviations wide.
    assert dropped.double().mean() == pytest.approx(p, abs=0.005)
    assert (dropped[1:] & dropped[:-1]).double().mean() == pytest.approx(p * p, abs=0.008)


def test_every_task_and_call_draws_other_numbers():
    drawn = []
    layers = (Do(lambda x: drawn.extend(torch.rand(2).tolist()) or x) for _ in range(2))
    pipe = Pipe(nn.Sequential(*layers), [1, 1], devices=WORKER_EACH, chunks=3, exact=False)
    pipe(torch.ones(3)), pipe(torch.ones(3))
    assert len(set(drawn)) == 24


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_model_that_draws_nothing_leaves_the_generator_alone(mode):
    attention = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)
    model = nn.Sequential(Do(torch.tanh), nn.Dropout(), attention).eval()
    pipe, x = Pipe(model, [3], devices=WORKER_EACH), torch.ones(2, 3, 4)
    pipe = Pipe(nn.Sequential(pipe, nn.Identity()), [1, 1], devices=WORKER_EACH, chunks=2)
    before = torch.get_rng_state()
    with mode():
        pipe(x)
    assert torch.equal(before, torch.get_rng_state())


@modes
def test_one_worker_draws_in_the_old_clock_order(checkpoint):
    model = nn.Sequential(nn.Dropout(), nn.Dropout())
    pipe = Pipe(model, [1, 1], devices=ONE_WORKER, chunks=2, checkpoint=checkpoint)
    output, after = assert_backward_saw_forwards_draws(pipe), torch.rand(1)

    torch.manual_seed(0)
    first, second = model[0](torch.ones(4, 32)), model[0](torch.ones(4, 32))
    assert_same_bits(
        (output, after), (torch.cat([model[1](first), model[1](second)]), torch.rand(1))
    )


@layouts
def test_threads_that_call_one_pipe_each_replay_their_own_draws(devices):
    pipe = Pipe(nn.Sequential(nn.Dropout(), nn.Dropout()), [1, 1], devices=devices, chunks=4)

    def call(_):
        torch.rand(100)
        return tuple(assert_backward_saw_forwards_draws(pipe).flatten().tolist())

    with ThreadPoolExecutor(4) as threads:
        assert len(set(threads.map(call, range(40)))) == 40


@modes
def test_nested_pipes(checkpoint):
    options = {"devices": WORKER_EACH, "chunks": 2, "checkpoint": checkpoint}
    inner = Pipe(nn.Sequential(nn.Dropout(0.2), nn.Dropout(0.2)), [1, 1], **options)
    pipe = Pipe(nn.Sequential(inner, copy.deepcopy(inner)), [1, 1], **options)
    assert len(assert_backward_saw_forwards_draws(pipe).unique(dim=0)) == 8


@modes
def test_a_layer_that_uses_torchs_checkpoint(checkpoint):
    class Thrifty(nn.Dropout):
        def forward(self, x):
            return torch.utils.checkpoint.checkpoint(super().forward, x, use_reentrant=False)

    model = nn.Sequential(Thrifty(), Thrifty())
    pipe = Pipe(model, [1, 1], devices=WORKER_EACH, chunks=2, checkpoint=checkpoint)
    assert assert_backward_saw_forwards_draws(pipe).unique().tolist() == [0, 4]


@modes
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("fused", [False, True])
def test_torchs_checkpoint_replays_a_tasks_own_numbers(checkpoint, reentrant, fused):
    outputs = []

    def drop(x):
        return torch_checkpoint(functional.dropout, x, use_reentrant=reentrant)

    def total(output, _=None):
        outputs.append(output.detach())
        return output.sum()

    model = nn.Sequential(Do(drop), Do(drop))
    pipe = Pipe(model, [1, 1], devices=WORKER_EACH, chunks=4, checkpoint=checkpoint, exact=False)
    x = torch.ones(4, 8192, requires_grad=True)  # Large enough for our own dropout mask.
    with pipe.trace() as trace:
        if fused:
            pipe.train_step(x, target=None, loss_fn=total, loss_reduction="sum")
        else:
            total(pipe(x)).backward()
    assert_close(x.grad, torch.cat(outputs))
    assert "took turns" not in trace.summary()
    assert torch.random.default_generator is torch.default_generator


def test_a_layer_that_seeds_the_generator_gets_the_plain_models_numbers():
    def seeded(x):
        with torch.random.fork_rng([]):
            torch.manual_seed(5)
            return x * torch.rand(x.shape[1])

    model, x = nn.Sequential(Do(seeded), Do(seeded)), torch.ones(8, 3)
    assert_same_bits(Pipe(model, [1, 1], devices=WORKER_EACH, chunks=8, exact=False)(x), model(x))


def test_saving_the_generators_state_takes_no_seed():
    thrifty = Do(lambda x: torch_checkpoint(torch.tanh, x, use_reentrant=False))
    pipe = Pipe(nn.Sequential(thrifty, nn.Tanh()), [1, 1], devices=WORKER_EACH, chunks=2)
    before = torch.get_rng_state()
    pipe(torch.ones(2, requires_grad=True)).sum().backward()
    assert torch.equal(before, torch.get_rng_state())


def test_numbers_drawn_in_backward_do_not_depend_on_which_worker_is_first():
    def run(first):
        turn = threading.Event()

        def noisy(x):
            stage, racing = current.task.stage.index, current.task.stage.index == current.task.index

            def add_noise(gradient):
                if racing and stage != first:
                    assert turn.wait(PATIENCE)
                noise = torch.rand(gradient.shape)
                if racing:
                    turn.set()
                return gradient + noise

            (y := x * 1).register_hook(add_noise)
            return y

        torch.manual_seed(0)
        options = {"devices": WORKER_EACH, "chunks": 2, "checkpoint": "never", "exact": False}
        x = torch.ones(2, 4, requires_grad=True)
        pipe = Pipe(nn.Sequential(Do(noisy), Do(noisy)), [1, 1], **options)
        pipe.train_step(x, target=x.detach(), loss_fn=nn.MSELoss())
        return x.grad

    assert_same_bits(run(first=0), run(first=1))


@pytest.mark.slow
@needs_torch(2, 10)
def test_compiled_dropout_repeats_and_replays():
    layers = [torch.compile(nn.Dropout(), backend="aot_eager") for _ in range(2)]
    pipe = Pipe(nn.Sequential(*layers), [1, 1], devices=WORKER_EACH, chunks=4)
    outputs = []
    for _ in range(2):
        torch.manual_seed(0)
        outputs.append(assert_backward_saw_forwards_draws(pipe))
    assert_same_bits(*outputs)


@pytest.mark.slow
@needs_torch(2, 10)
def test_the_compiler_leaves_the_redirection_alone_after_a_graph_break():
    def frames_compiled(devices):
        torch._dynamo.reset()
        torch._dynamo.utils.counters.clear()
        broken = torch.compile(lambda x: x.sin() * len(x.nonzero().tolist()), backend="eager")
        Pipe(nn.Sequential(Do(broken), nn.Tanh()), [1, 1], devices=devices)(torch.ones(2))
        return torch._dynamo.utils.counters["frames"]["total"]

    assert frames_compiled(WORKER_EACH) == frames_compiled(ONE_WORKER) > 0
