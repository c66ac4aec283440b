"""The simulator's own rules, each with a program that keeps it and one that breaks it."""

import copy
import io
import math
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

from tests import simgpu
from tests.simgpu import llama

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


def test_changed_sources_get_a_build_of_their_own(tmp_path, monkeypatch):
    library = import_module("tests.simgpu.backend.library")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(library, "SOURCES", shutil.copytree(library.SOURCES, tmp_path / "csrc"))
    monkeypatch.setattr("subprocess.run", lambda command, check: Path(command[-1]).touch())
    builds = [library._build(), library._build()]
    for source in library.SOURCES.iterdir():
        source.write_text(source.read_text() + "// Changed.\n")
        builds.append(library._build())
    assert builds[0] == builds[1]
    assert sorted(builds[1:]) == sorted((tmp_path / "simgpu").iterdir())


# Real costs. Each test switches on only those that it is about.

FREE = simgpu.Hardware(
    math.inf, math.inf, math.inf, kernel=0, copy_latency=0, host_forward=0, host_backward=0
)


def costs(**counted):
    return simgpu.use_hardware(replace(FREE, **counted))


def seconds(function, *args):
    with simgpu.measure() as report:
        function(*args)
    return pytest.approx(report.makespan)


def empty(*shape, **options):
    return torch.empty(shape, **{"device": GPU} | options)


def launch(count, x):
    for _ in range(count):
        x.neg()


@pytest.mark.parametrize(
    ("product", "shapes"),
    [
        (torch.mm, [(6, 4), (4, 5)]),
        (torch.addmm, [(5,), (6, 4), (4, 5)]),
        (torch.bmm, [(2, 3, 4), (2, 4, 5)]),
        (torch.baddbmm, [(5,), (2, 3, 4), (2, 4, 5)]),
    ],
)
def test_a_product_takes_the_flops_that_torch_counts(product, shapes):
    with FlopCounterMode(display=False) as counter:
        product(*map(torch.ones, shapes))
    with costs(flops=1e3):
        time = seconds(product, *(empty(*shape) for shape in shapes))
    assert time == counter.get_total_flops() / 1e3


def test_few_rows_pay_for_reading_the_weights_and_many_for_arithmetic():
    with costs(flops=1e12, bandwidth=1e10, kernel=1e-6):
        weight = empty(4096, 4096)
        assert seconds(torch.mm, empty(1, 4096), weight) == 1e-6 + 4 * 4096 * 4098 / 1e10
        assert seconds(torch.mm, empty(8192, 4096), weight) == 1e-6 + 2 * 8192 * 4096**2 / 1e12


def test_an_embedding_does_not_read_its_whole_table():
    with costs(bandwidth=1e3):
        tokens = torch.arange(5, device=GPU)
        assert seconds(nn.functional.embedding, tokens, empty(1000, 8)) == 5 * 8 * 4 / 1e3


def test_attention_is_one_fused_kernel_each_way():
    attend = partial(nn.functional.scaled_dot_product_attention, is_causal=True)
    product = 2 * (2 * 4 * 16 * 8) * 16 / 2  # Half of it is masked.
    with costs(flops=1e3 / 0.6, kernel=100):
        query = empty(2, 4, 16, 8, requires_grad=True)
        key, output = query.detach(), attend(query, query.detach(), query.detach())
        assert seconds(attend, query, key, key) == 100 + 2 * product / 1e3
        assert seconds(torch.autograd.grad, output, query, key) == 100 + 5 * product / 1e3


@pytest.mark.parametrize(("source", "target"), [(GPU, "sim:1"), (GPU, "cpu"), ("cpu", GPU)])
def test_a_copy_takes_its_bytes_over_the_link(source, target):
    with costs(link=1e3, copy_latency=0.25):
        assert seconds(empty(500, device=source).to, target) == 0.25 + 2


@pytest.mark.parametrize(("host", "kernel"), [(1e-4, 3e-4), (3e-4, 1e-4)])
def test_the_slower_of_host_and_gpu_sets_the_pace(host, kernel):
    with costs(host_forward=host, kernel=kernel):
        assert seconds(launch, 50, empty(3)) == 50 * 3e-4 + 1e-4


@pytest.mark.parametrize("count", [3, 50])
def test_threads_take_turns_in_forward(count):
    with costs(host_forward=1e-4), ThreadPoolExecutor(4) as pool:
        inputs = [empty(3, device=device) for device in simgpu.DEVICES]
        assert seconds(lambda: list(pool.map(launch, [count] * 4, inputs))) == 4 * count * 1e-4


def test_each_gpus_backward_runs_beside_the_others():
    def backward_on(devices):
        outputs = [empty(3, device=device, requires_grad=True) for device in devices]
        for _ in range(100):
            outputs = [output.neg() for output in outputs]
        with simgpu.measure() as report:
            torch.autograd.backward(outputs, [output.detach() for output in outputs])
        return report.makespan

    with costs(host_backward=1e-4):
        assert backward_on([GPU] * 4) == pytest.approx(400e-4, rel=0.05)
        assert backward_on(simgpu.DEVICES) == pytest.approx(100e-4, rel=0.05)


def test_a_host_wait_holds_up_whoever_waits_for_that_thread():
    def one_gpu_after_the_other():
        simgpu.spend(GPU, 2)
        pool.submit(torch.sim.synchronize, GPU).result()
        start.record(torch.sim.current_stream(1))
        simgpu.spend(torch.device("sim:1"), 3)
        end.record(torch.sim.current_stream(1))

    start, end = (torch.sim.Event(enable_timing=True) for _ in range(2))
    with costs(), ThreadPoolExecutor(1) as pool:
        assert seconds(one_gpu_after_the_other) == 5
        end.synchronize()
        assert start.elapsed_time(end) == pytest.approx(3000)


def test_only_integers_and_single_numbers_keep_their_values():
    with costs():
        assert (torch.ones(3, device=GPU) + 1).tolist() == [0, 0, 0]
        assert torch.ones(3).to(GPU).softmax(0).tolist() == [0, 0, 0]
        assert (torch.ones(3, device=GPU) == 0).tolist() == [True] * 3
        assert (torch.arange(3, device=GPU) + 1).tolist() == [1, 2, 3]
        assert (torch.ones((), device=GPU) + 1).item() == 2


def test_large_tensors_take_no_memory_of_the_machine():
    def peak_kib():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    before, size = peak_kib(), 2 << 30
    with costs(memory=3 << 30):
        x = empty(size // 4, device="cpu", pin_memory=True).to(GPU, non_blocking=True)
        assert torch.sim.mem_get_info(GPU) == ((3 << 30) - torch.sim.memory_allocated(GPU), 3 << 30)
        y = x.exp()
        assert torch.sim.mem_get_info(GPU)[0] == 0
        y.to("sim:1").to("cpu", non_blocking=True)
    assert peak_kib() - before < size / 4 / 1024


def test_races_are_still_found():
    with costs(), simgpu.measure() as report:
        x = torch.ones(3, device=GPU)
        with torch.Stream(GPU):
            x.neg()
    assert len(report.races) == 1


def test_the_costs_end_with_their_block_even_after_an_error():
    x = torch.ones(1, 1, 2, 2, device=GPU)
    with costs(kernel=1 / 3, host_forward=1e-4):
        with pytest.raises(KeyError), costs(kernel=5):
            assert seconds(x.neg) == 5
            raise KeyError
        assert seconds(x.neg) == 1 / 3 + 1e-4
        launch(3, x)
    with simgpu.measure() as report:
        y = nn.functional.scaled_dot_product_attention(x, x, simgpu.Cost(1.5)(x + 1))
    assert report.makespan == 1.5
    assert_close(y.cpu(), torch.full(x.shape, 2.0))


@pytest.mark.parametrize("wrong", [{"flops": 0}, {"link": math.nan}, {"kernel": -1}])
def test_impossible_hardware_is_refused(wrong):
    with pytest.raises(ValueError, match=f"{next(iter(wrong))} must be"):
        replace(FREE, **wrong)


# The Llama benchmark.


@pytest.mark.slow
def test_device_map_takes_about_the_arithmetic_of_one_gpu():
    pytest.importorskip("transformers")
    pytest.importorskip("accelerate")
    case = llama.Case(model="1B", work="forward", shape=(8, 1024), gpu="T4", chunks=4)
    result = llama.compare(case)
    arithmetic = 2 * llama.build(case).num_parameters() * 8 * 1024 / simgpu.GPUS["T4"].flops
    assert arithmetic < result.device_map.report.makespan < 1.4 * arithmetic
    assert 1 < result.speedup < 4
    assert result.pipeline.report.races == []


def test_flags_change_the_named_rows():
    assert llama.parse_cases([]) == list(llama.ROWS.values())
    assert llama.parse_cases(["--gpu", "T4"]) == [llama.Case(gpu="T4")]
    assert llama.parse_cases(["lora", "--shape", "2x64", "--chunks", "1", "2"]) == [
        replace(llama.ROWS["lora"], shape=(2, 64), chunks=chunks) for chunks in (1, 2)
    ]


@pytest.mark.parametrize("words", ["steps", "--shape 8", "--shape 0x8", "--chunks 0", "--gpus 5"])
def test_a_wrong_flag_is_refused(words):
    with pytest.raises(SystemExit, match="2"):
        llama.parse_cases(words.split())
