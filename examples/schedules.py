"""Trace one ``train_step`` under each schedule, and draw the five side by side.

The stages only wait, as a thread does for its GPU, so the picture shows the schedules alone.
"""

import argparse
import time

import torch
from matplotlib import rcParams
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from torch import nn

from pipe_adapter import Pipe

CHUNKS = 8
LAYERS = 8
DEVICES = {
    "gpipe": [0, 1, 2, 3],
    "1f1b": [0, 1, 2, 3],
    "interleaved": [0, 1, 2, 3, 0, 1, 2, 3],
    "zero_bubble": [0, 1, 2, 3],
    "zero_bubble_v": [0, 1, 2, 3, 3, 2, 1, 0],
}
COLOURS = {"forward": "#0072B2", "backward": "#D55E00", "weights": "#009E73"}


class Waiting(nn.Module):
    """Its forward, its input's gradient and its weight's gradient each take ``seconds``."""

    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds
        self.weight = nn.Parameter(torch.ones(()))

    def forward(self, x):
        self.wait()
        x, weight = x.clone(), self.weight.clone()
        x.register_hook(self.wait)
        weight.register_hook(self.wait)
        return x * weight

    def wait(self, gradient=None):
        time.sleep(self.seconds)


def traced_step(schedule, seconds, rounds):
    """The spans of the median step."""
    devices = [f"cpu:{index}" for index in DEVICES[schedule]]
    model = nn.Sequential(*(Waiting(seconds) for _ in range(LAYERS)))
    balance = [LAYERS // len(devices)] * len(devices)
    pipe = Pipe(
        model, balance, devices=devices, chunks=CHUNKS, checkpoint="never", schedule=schedule
    )
    x = torch.ones(CHUNKS, 1, requires_grad=True)
    steps = []
    for _ in range(1 + rounds):
        with pipe.trace() as trace:
            pipe.train_step(x, target=x.detach(), loss_fn=nn.MSELoss())
        steps.append(trace.spans)
    return sorted(steps[1:], key=length)[rounds // 2]  # The first step starts the workers.


def length(spans):
    return max(span.end for span in spans)


def draw(axes, devices, spans):
    for span in spans:
        row, start, width = devices[span.stage], 1e3 * span.start, 1e3 * (span.end - span.start)
        shade = 1 if span.stage < 4 else 0.6  # A device's second stage is paler.
        axes.barh(row, width, 0.85, start, color=COLOURS[span.kind], alpha=shade, edgecolor="white")
        axes.text(start + width / 2, row, span.microbatch, ha="center", va="center", color="white")
    axes.set_yticks(range(4), [f"device {index}" for index in range(4)])
    axes.invert_yaxis()
    axes.spines[["top", "right", "left"]].set_visible(False)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path", help="the picture, such as schedules.svg")
    parser.add_argument("--ms", type=float, default=20, help="each wait of each layer")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()

    steps = {name: traced_step(name, args.ms / 1e3, args.rounds) for name in DEVICES}
    rcParams.update({"font.size": 8, "svg.fonttype": "none"})
    figure = Figure(figsize=(10, 7.5), layout="constrained")
    for axes, (name, spans) in zip(figure.subplots(5, sharex=True), steps.items(), strict=True):
        idle = 1 - sum(span.end - span.start for span in spans) / (4 * length(spans))
        speed = length(steps["1f1b"]) / length(spans)
        title = (
            f"{name}: {1e3 * length(spans):.0f} ms, {idle:.0%} idle, {speed:.2f}x the speed of 1f1b"
        )
        print(title)
        axes.set_title(title, loc="left", fontweight="bold")
        draw(axes, DEVICES[name], spans)
    axes.set_xlabel(
        "Milliseconds. Numbers are micro-batches, and a device's second stage is paler."
    )
    labels = ("forward", "backward, or its inputs' half", "the weights' half")
    legend = [Patch(color=colour) for colour in COLOURS.values()]
    figure.legend(legend, labels, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(args.path)


if __name__ == "__main__":
    main()
