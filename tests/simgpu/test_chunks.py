"""``chunks=None``: what is chosen on simulated GPUs with real costs, and how fast that is."""

import gc
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from pipe_adapter import apply_pipeline, explain, train_step
from pipe_adapter.blocks.speeds import look_up, speeds_of
from tests import simgpu
from tests.blocks import models
from tests.simgpu import llama, offload

DEVICES = list(map(torch.device, simgpu.DEVICES))
A100 = simgpu.GPUS["A100"]
WIDTH = 4096


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Linear(WIDTH, WIDTH, device=device, dtype=torch.bfloat16) for device in DEVICES
        )

    def forward(self, x):
        for block in self.blocks:
            x = block(x).relu()
        return x.mean()


def batch(tokens, rows=8):
    return torch.zeros(rows, tokens, WIDTH, device=DEVICES[0], dtype=torch.bfloat16)


def wide(**options):
    return apply_pipeline(Wide(), exact=False, **options)


def chosen(model, x):
    model(x)
    return explain(model).chunks


def test_each_shape_gets_its_own_number_whatever_came_before():
    with simgpu.use_hardware(A100):
        for lengths in ([1, 2048], [2048, 1]):
            model = wide()
            assert {n: chosen(model, batch(n)) for n in lengths} == {1: 1, 2048: 8}
        assert "chunks=None chose 1, because" in str(explain(model))
        assert chosen(wide(chunks=4), batch(1)) == 4


def test_later_steps_do_not_wait_even_at_another_length():
    with simgpu.use_hardware(A100):
        model = wide()
        model(batch(2048))
        model.eval()(batch(2048))
        model.train()
        with simgpu.measure() as report:
            assert chosen(model, batch(1500, rows=16)) > 1
    assert (report.syncs, report.races) == ([], [])


def test_a_step_takes_more_micro_batches_if_fewer_do_not_fit():
    def peak_and_explanation(memory):
        # These GPUs are so fast that a split hardly pays.
        with simgpu.use_hardware(replace(A100, flops=1e19, bandwidth=1e16, memory=memory)):
            gc.collect()
            model, x = wide(), batch(512, rows=64)
            torch.sim.reset_peak_memory_stats(DEVICES[1])
            train_step(model, x)
            return torch.sim.max_memory_allocated(DEVICES[1]), explain(model)

    peak, explanation = peak_and_explanation(80 << 30)
    assert explanation.chunks <= 2
    smaller, explanation = peak_and_explanation(0.7 * peak)
    assert smaller < 0.7 * peak
    assert "memory" in str(explanation)


@pytest.mark.filterwarnings("ignore::pipe_adapter.NotSplitWarning")
def test_counting_leaves_no_trace():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)) for _ in DEVICES))
    model, plain = models.pipelined(model, DEVICES, chunks=None)
    x = torch.randn(8, 4)
    models.assert_near(model(x.to(DEVICES[0])), plain(x))
    models.assert_near(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("devices", [["cpu"] * 4, DEVICES], ids=["the CPU", "GPUs with no clock"])
def test_with_no_gpu_to_model_there_are_twice_the_stages(devices):
    model, _ = models.pipelined(models.Stack(), devices, chunks=None)
    model(**models.text_batch(rows=16))
    assert explain(model).chunks == 8


@pytest.mark.parametrize("name", simgpu.GPUS)
def test_timing_finds_a_gpus_speeds(name):
    gpu = simgpu.GPUS[name]
    with simgpu.use_hardware(gpu):
        found = speeds_of(*DEVICES[:2], torch.bfloat16)
    assert found == pytest.approx((gpu.flops, gpu.bandwidth, gpu.link), rel=0.3)


@pytest.mark.parametrize(
    ("name", "major", "minor", "count"),
    [("H100", 9, 0, 132), ("A100", 8, 0, 108), ("4090", 8, 9, 128), ("T4", 7, 5, 40)],
)
def test_nvidias_gpus_are_known_without_timing(name, major, minor, count):
    properties = SimpleNamespace(name=name, major=major, minor=minor, multi_processor_count=count)
    gpu, found = simgpu.GPUS[name], look_up(properties, torch.float16)
    assert found == pytest.approx((gpu.flops, gpu.bandwidth, gpu.link), rel=0.5)
    assert look_up(properties, torch.float32).flops < found.flops


@pytest.mark.slow
@pytest.mark.parametrize(
    ("row", "shrink", "least"),
    [
        ("step", 4, 2.3),
        ("call", 4, 1.75),
        ("short-call", 4, 1.1),
        ("lora", 4, 1.45),
        ("generate", 4, 0.98),
        ("tied", 2, 1.15),
        ("interleaved-call", 2, 2.05),
    ],
)
def test_against_device_map(row, shrink, least):
    """With fewer layers the stages are less even, so these are below the full models' figures."""
    pytest.importorskip("peft")
    assert llama.compare(replace(llama.ROWS[row], shrink=shrink)).speedup >= least


@pytest.mark.parametrize(("gpus", "least"), [(1, 0.9), (4, 2.5)])
def test_offloading_against_a_resident_model(gpus, least):
    pytest.importorskip("transformers")
    case = replace(offload.FORWARD, shrink=2)
    with simgpu.use_hardware(simgpu.GPUS[case.gpu]):
        baseline = offload.run_plain(offload.resident(case), case)
        run, _ = offload.run_offloaded(case, gpus)
    assert baseline.report.makespan / run.report.makespan >= least and not run.report.races
