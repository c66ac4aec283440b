"""The simulator's own rules, each with a program that keeps it and one that breaks it."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests import simgpu

GPU = torch.device("sim:0")
carefully = pytest.mark.parametrize("careful", [True, False])


@carefully
def test_a_read_on_another_stream_needs_an_event(careful):
    side = torch.Stream(GPU)
    with simgpu.measure() as report:
        x = torch.ones(3, device=GPU)
        if careful:
            side.wait_stream(torch.accelerator.current_stream(GPU))
        with side:
            x.sum()
        x.record_stream(side)
    assert bool(report.races) != careful


@carefully
def test_memory_in_use_on_another_stream_needs_record_stream(careful):
    side, x = torch.Stream(GPU), torch.ones(3, device=GPU)
    with simgpu.measure() as report:
        with side:
            x.sum()
        if careful:
            x.record_stream(side)
        del x
    assert bool(report.races) != careful


def test_devices_overlap_until_a_copy_joins_them():
    x = torch.ones(3, device=GPU)
    with simgpu.measure(copy_time=0.5) as report:
        simgpu.spend(GPU, 2)
        simgpu.spend(torch.device("sim:2"), 3)
        simgpu.Cost(1)(x.to("sim:2"))
    assert (report.makespan, report.touched, report.syncs) == (4.5, {0, 2}, [])


@pytest.mark.parametrize(
    "wait", [torch.Tensor.item, torch.Tensor.cpu, torch.nonzero, lambda x: x.equal(x)]
)
def test_a_host_wait_is_reported_with_its_line(wait):
    x = torch.ones(1, device=GPU)
    with simgpu.measure() as report:
        wait(x)
    assert len(report.syncs) == 1
    assert "test_simulator.py" in report.syncs[0]


@carefully
def test_only_a_copy_from_pinned_memory_leaves_the_host_free(careful):
    x = torch.ones(3, pin_memory=careful)
    with simgpu.measure(host_copy_time=2) as report:
        y = x.to(GPU, non_blocking=True)
    assert (x.is_pinned(), bool(report.syncs), report.makespan) == (careful, not careful, 2)
    assert y.tolist() == [1, 1, 1]


def test_the_host_sees_a_non_blocking_copy_only_once_it_has_waited():
    x = torch.ones(3, device=GPU).to("cpu", non_blocking=True)
    assert x.is_pinned()
    assert x.isnan().all()
    torch.Stream(GPU).synchronize()
    assert x.isnan().all()
    torch.accelerator.current_stream(GPU).synchronize()
    assert x.tolist() == [1, 1, 1]


@carefully
def test_the_host_must_not_change_pinned_memory_during_a_copy(careful):
    x = torch.ones(3).pin_memory()
    with simgpu.measure() as report:
        x.to(GPU, non_blocking=True)
        if careful:
            torch.accelerator.synchronize(GPU)
        x.zero_()
    assert bool(report.races) != careful


def test_each_generator_is_apart_from_the_others():
    states = [torch.get_rng_state(), torch.sim.get_rng_state(0)]
    torch.rand(3, device="sim:1")
    own = [torch.Generator(GPU).manual_seed(5) for _ in range(2)]
    assert_close(*(torch.rand(3, device=GPU, generator=generator) for generator in own))
    assert_close([torch.get_rng_state(), torch.sim.get_rng_state(0)], states)
    with pytest.raises(RuntimeError, match="device type for generator"):
        torch.rand(3, device=GPU, generator=torch.Generator())


def test_autocast_and_a_scaler_that_skips_an_overflow():
    layer, scaler = nn.Linear(4, 4, device=GPU), torch.amp.GradScaler("sim", init_scale=2.0**40)
    weight, optimizer = layer.weight.clone(), torch.optim.SGD(layer.parameters())
    with torch.autocast("sim"):
        y = layer(torch.ones(2, 4, device=GPU))
        loss = y.sum()
    assert (y.dtype, loss.dtype) == (torch.float16, torch.float32)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    assert scaler.get_scale() == 2.0**39
    assert_close(layer.weight, weight)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers_give_the_cpus_numbers(kind):
    plain, x = kind(4, 4, num_layers=2), torch.randn(3, 2, 4)
    moved = copy.deepcopy(plain).to(GPU)
    actual, expected = moved(x.to(GPU))[0], plain(x)[0]
    actual.sum().backward()
    expected.sum().backward()
    assert_close(actual.cpu(), expected)
    assert_close(moved.weight_ih_l0.grad.cpu(), plain.weight_ih_l0.grad)


@carefully
def test_recurrent_dropout_repeats_only_if_the_generator_was_set_before_each_run(careful):
    layer, x = nn.LSTM(8, 8, num_layers=2, dropout=0.5, device=GPU), torch.ones(3, 2, 8, device=GPU)
    layer(x)
    state = torch.sim.get_rng_state(GPU)
    if careful:
        torch.sim.set_rng_state(state, GPU)
    first, _ = layer(x)
    torch.sim.set_rng_state(state, GPU)
    assert first.equal(layer(x)[0]) == careful


def test_tensors_are_copied_and_saved_with_their_device():
    x, file = torch.arange(6.0, device="sim:2")[2:], io.BytesIO()
    torch.save(x, file)
    file.seek(0)
    assert_close([torch.load(file), copy.deepcopy(x)], [x, x])
