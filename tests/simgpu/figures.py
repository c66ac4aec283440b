"""Print the simulated figures of docs/performance.md: ``python -m tests.simgpu.figures``."""

import gc
import threading
from dataclasses import dataclass

import torch
from torch import nn

from pipe_adapter.schedules import SCHEDULES, layout
from tests import simgpu
from tests.simgpu.steps import CALLS, CHUNKS, Training

ACTIVATION_BYTES = 1 << 16


@dataclass(frozen=True)
class Row:
    features: tuple[str, ...]
    checkpoint: str
    ideal: tuple[int, int]  # In pipe(x) and in train_step, with copies that take no time.

    def measure(self, call):
        """The worst of four steps, in each of which the host falls behind in another stage."""
        each = (Training(*self.features, slow=s, checkpoint=self.checkpoint) for s in range(4))
        return max((training.measure(call) for training in each), key=_makespan)


def _makespan(report):
    return report.makespan


# With no recomputation, a step is 8 + 4 - 1 forwards and as many backwards. A stage that
# recomputes while it waits for its gradient adds one forward for each micro-batch, and no more.
# train_step never recomputes its last stage, whose backward follows at once.
ROWS = {
    "plain layers": Row((), "never", (33, 33)),
    "a tied weight": Row(("tie",), "never", (33, 33)),
    "a mask as a keyword": Row(("mask",), "never", (33, 33)),
    "a keyword with a gradient": Row(("learned keyword",), "never", (33, 33)),
    "a skip": Row(("skip",), "never", (33, 33)),
    '`checkpoint="except_last"`': Row((), "except_last", (40, 38)),
    '`checkpoint="always"`': Row((), "always", (41, 39)),
    'tie, mask, skip and `"except_last"`': Row(("tie", "mask", "skip"), "except_last", (40, 38)),
}


def fairscale_step(**options):
    """The real fairscale's best step, with plain layers. Its time depends on its threads' luck."""
    import fairscale.nn

    with simgpu.as_cuda("fairscale"):
        training = Training(pipe_class=fairscale.nn.Pipe, **options)
        report = min((training.measure("pipe(x)") for _ in range(20)), key=_makespan)
        del training
        # Its workers end with the pipe, and must do so while they still see CUDA.
        gc.collect()
        for thread in threading.enumerate():
            if thread.name.endswith("(worker)"):
                thread.join()
    return report


class HalfStage(nn.Module):
    """Its forward, its input's gradient and its weight's gradient take half a unit each."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.rand(()) + 0.5)
        self.on_weight, self.on_input = simgpu.Cost(0, 0.5), simgpu.Cost(0.5, 0.5)

    def forward(self, x):
        # The weight's gradient needs this, so it is held for as long as a real activation is.
        activation = x.new_ones(ACTIVATION_BYTES // x.element_size())
        return self.on_input(x * self.on_weight(self.weight * activation[0]))


def scheduled(schedule, **options):
    """Eight half stages on four GPUs, laid out as the schedule wants them."""
    stages_each = 2 if schedule in ("interleaved", "zero_bubble_v") else 1
    layers = nn.Sequential(*(HalfStage() for _ in range(8))), [2 // stages_each] * 4 * stages_each
    devices = layout(schedule, simgpu.DEVICES, stages_each)
    options = {"checkpoint": "never"} | options
    return Training(layers=layers, devices=devices, schedule=schedule, **options)


def peak_microbatches(training):
    """For each GPU, how many micro-batches' activations a ``train_step`` holds at most."""
    training.step("train_step")  # The first also runs the check, which holds two parts at once.
    before = [torch.accelerator.memory_allocated(device) for device in range(4)]
    for device in range(4):
        torch.accelerator.reset_peak_memory_stats(device)
    training.step("train_step")
    peaks = [torch.accelerator.max_memory_allocated(device) - before[device] for device in range(4)]
    return [peak // ACTIVATION_BYTES / 2 for peak in peaks]


def _print_table(heading, rows):
    for cells in (heading, ["---"] * len(heading), *rows):
        print(f"| {' | '.join(cells)} |")
    print()


def _step_cells(name, row):
    reports = [row.measure(call) for call in CALLS]
    times = [f"{r.makespan:.1f} ({ideal})" for r, ideal in zip(reports, row.ideal, strict=True)]
    return [name, *times, str(sum(len(report.syncs) for report in reports))]


def _schedule_cells(schedule, rival):
    training = scheduled(schedule)
    time = training.measure("train_step").makespan
    peak = max(peak_microbatches(training))
    return [
        f'`"{schedule}"`',
        f"{time:.1f}",
        f"{rival / time:.2f}\N{MULTIPLICATION SIGN}",
        f"{peak:g}",
    ]


def main():
    simgpu.install()
    print(f"Simulated: 4 GPUs and {CHUNKS} micro-batches.\n")
    default, never = fairscale_step(), fairscale_step(checkpoint="never")
    rows = [_step_cells(name, row) for name, row in ROWS.items()]
    for name, report in ("fairscale's default", default), ('fairscale, `"never"`', never):
        rows.append([name, f"{report.makespan:.1f}", "", str(len(report.syncs))])
    _print_table(["Step", "`pipe(x)` (ideal)", "`train_step` (ideal)", "Host waits"], rows)
    _print_table(
        ["`schedule`", "`train_step`", "Against fairscale's default", "Peak micro-batches"],
        [_schedule_cells(schedule, default.makespan) for schedule in SCHEDULES],
    )


if __name__ == "__main__":
    main()
