"""Which devices a pipe takes and touches, and its copies to and from the CPU."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pipe_adapter import Pipe, convert_to_balance
from tests import simgpu
from tests.simgpu.steps import CALLS, CHUNKS, FEATURES, WIDTH, Block, Training
from tests.support import Do, mlp, modes

calls = pytest.mark.parametrize("call", CALLS)


def device_names(model):
    return [str(parameter.device) for parameter in model.parameters()][::2]


@pytest.mark.parametrize("split", [Pipe, convert_to_balance])
@pytest.mark.parametrize(
    ("devices", "expected"),
    [(None, ["cpu", "cpu"]), ([2, 3], ["sim:2", "sim:3"]), ("1,cpu", ["sim:1", "cpu"])],
)
def test_a_number_names_the_accelerator_and_the_default_stays_on_the_cpu(split, devices, expected):
    assert device_names(split(mlp(), [2, 2], devices=devices)) == expected


def test_a_gpu_that_is_not_there_is_named():
    with pytest.raises(ValueError, match="names GPU 4, but torch sees 4"):
        Pipe(mlp(), [2, 2], devices=[0, 4])


@calls
@modes
def test_no_context_is_made_on_a_gpu_that_has_no_stage(checkpoint, call):
    torch.ones((), device="sim:2", requires_grad=True).backward()  # Starts autograd's threads.
    with simgpu.measure() as report:
        training = Training(
            *FEATURES, extra=nn.Dropout, devices=[2, 2, 3, 3], checkpoint=checkpoint
        )
        training.step(call)
    assert report.touched == {2, 3}
    assert torch.accelerator.current_device_index() == 0


@calls
@pytest.mark.parametrize("devices", [["sim:0", "cpu"], ["cpu", "sim:0"]], ids="-".join)
def test_copies_with_the_cpu_are_pinned_and_overlap_with_the_gpus_work(devices, call):
    layers = nn.Sequential(Block(), Block()), [1, 1]
    training = Training(layers=layers, devices=devices, checkpoint="never")
    report = training.measure(call, host_copy_time=0.25)
    assert [wait for wait in report.syncs if wait.startswith("copy")] == []
    assert report.races == []
    assert report.makespan <= 3 * CHUNKS + 4 * 0.25  # In turn, all 16 copies would add to it.
    training.assert_plain_numbers()


@calls
@pytest.mark.parametrize("pinned", [False, True], ids=["pageable", "pinned"])
def test_a_batch_on_the_cpu_is_sent_with_no_wait(pinned, call):
    training = Training("mask")
    place = torch.Tensor.pin_memory if pinned else torch.Tensor.clone
    training.x = place(training.x.cpu())
    training.keywords["mask"] = place(training.keywords["mask"].cpu())
    if call == "train_step":
        training.target = place(training.target.cpu())
    report = training.measure(call)
    assert (report.syncs, report.races) == ([], [])
    training.assert_plain_numbers()


class Force(nn.Module):
    """Takes a derivative in its forward, through the layers before it."""

    def forward(self, pair):
        x, energy = pair
        return torch.autograd.grad(energy.sum(), x, create_graph=True)[0]


class Energy(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x, self.linear(x).tanh()


@pytest.mark.timeout(60)
@calls
@pytest.mark.parametrize("where", ["layer", "loss"])
def test_autograd_grad_through_a_recomputed_layer_does_not_deadlock(where, call):
    last = Force() if where == "layer" else nn.Identity()
    layers = nn.Sequential(Block(), Energy(), last), [1, 2]
    training = Training(layers=layers, devices=[0, 1], checkpoint=["1"])
    if where == "loss":
        training.loss_fn = lambda pair, target: (Force()(pair) - target).square().mean()
    if (where, call) == ("loss", "pipe(x)"):
        training.pipe.chunks = 1  # Joining would part the input from the energy.
    assert training.measure(call).races == []
    training.assert_plain_numbers()


def test_layers_see_their_own_gpu_as_the_current_one():
    class Ones(nn.Module):
        def forward(self, x):
            return x + torch.ones(WIDTH, device="sim")

    pipe = Pipe(nn.Sequential(Ones(), Ones()), [1, 1], devices=[1, 3], chunks=2)
    assert_close(pipe(torch.zeros(2, WIDTH)).cpu(), torch.full((2, WIDTH), 2.0))


def test_a_derivative_through_another_device_is_an_error():
    def position_and_energy(x):
        return x.requires_grad_(), x.sin()

    def force(both):
        return torch.autograd.grad((both[0] * both[1]).sum(), both[0], create_graph=True)[0]

    model = nn.Sequential(Do(position_and_energy), Do(force))
    pipe = Pipe(model, [1, 1], devices=simgpu.DEVICES, chunks=2)
    with pytest.raises(RuntimeError, match="Put those layers in one stage"):
        pipe(torch.randn(4, 4))
