"""Compare the memory that ``plan`` predicts for each stage with what the allocator hands out.

    python benchmarks/plan_memory.py [transformer resnet50 unet]

The real figures come from the profiler's record of every allocation and free in two training
steps with Adam, so they include what kernels use inside. Nothing here uses the planner's tracker.
"""

import argparse
import json
import math
import re
import tempfile
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from itertools import accumulate, chain
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile, record_function

from pipe_adapter import Pipe, Plan, plan
from pipe_adapter.bench import models
from pipe_adapter.planning.api import profiler_for
from pipe_adapter.planning.planner import Planner
from pipe_adapter.runtime.transport import Transfer, Transport

Case = tuple[nn.Sequential, Tensor, Tensor]


class Real(NamedTuple):
    peak: int
    parameters: int
    activations: int


class Span(NamedTuple):
    """A stretch of time whose allocations belong to one stage."""

    start: float
    stage: int
    kind: str
    microbatch: int


class Allocation(NamedTuple):
    span: Span
    start: float
    end: float
    size: int


def cross_entropy(scores: Tensor, target: Tensor) -> Tensor:
    if scores.dim() == 3:
        scores, target = scores.flatten(0, 1), target.flatten()
    return nn.functional.cross_entropy(scores, target)


class _Across(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.clone()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return _returned(gradients[0])


def _returned(gradient: Tensor) -> Tensor:
    with record_function("pipe stage 0 returned 0"):  # It goes to the stage that frees it.
        return gradient.clone()


@contextmanager
def _copying(weights: set[torch.Size]) -> Iterator[None]:
    """CPU stages hand each other their tensors as they are. Make them copy, as GPUs must."""

    def receive(self: Transfer) -> Tensor:
        if self._result is None:
            self._result = _Across.apply(self.tensor) if self._target.index else self.tensor
        return self._result

    def send(self: Any, tensor: Tensor, target: torch.device, *_: Any, **__: Any) -> Transfer:
        # Only a gradient on its way back goes to plain "cpu". A tied weight's may be home.
        is_gradient = target.index is None and tensor.shape not in weights
        return Transfer(self, _returned(tensor) if is_gradient else tensor, target)

    with (
        mock.patch("pipe_adapter.runtime.engine.physical", lambda device: device),
        mock.patch.object(Transport, "send", send),
        mock.patch.object(Transfer, "receive", receive),
    ):
        yield


def real_memory(case: Case, planned: Plan, autocast: bool = False) -> list[Real]:
    """Train as ``planned``, and return what each stage's device would have held."""
    model, x, y = case
    devices = [f"cpu:{index}" for index in range(len(planned.balance))]
    options = {"chunks": planned.chunks, "checkpoint": planned.checkpoint}
    has_batch_norm = any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    copying = _copying({parameter.shape for parameter in model.parameters()})
    with copying, profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        pipe = Pipe(model, planned.balance, devices=devices, exact=not has_batch_norm, **options)
        optimizers = _reallocate(pipe)
        with record_function("pipe stage 0 batch 0"):
            x = x.clone()
        for _ in range(2):
            _step(pipe, x, y, planned.schedule, autocast)
            for stage, optimizer in optimizers.items():
                with record_function(f"pipe stage {stage} update 0"):
                    optimizer.step()
            pipe.zero_grad()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(path := f"{folder}/trace.json")
        events = json.loads(Path(path).read_text())["traceEvents"]
    events = sorted((e for e in events if "ts" in e), key=lambda event: float(event["ts"]))
    spans = list(_spans(events))
    allocations = list(_allocations(events, spans))
    return [_summary(allocations, spans, stage) for stage in range(len(devices))]


def _reallocate(pipe: Pipe) -> dict[int, torch.optim.Optimizer]:
    """Let the profiler see each stage's weights arrive, and give each stage an optimizer."""
    seen: set[Tensor] = set()
    optimizers = {}
    for index, stage in enumerate(pipe.partitions):
        own = [t for t in chain(stage.parameters(), stage.buffers()) if t not in seen]
        seen.update(own)
        with record_function(f"pipe stage {index} weights 0"), torch.no_grad():
            for tensor in own:
                tensor.set_(tensor.clone())
        if trained := [tensor for tensor in own if tensor.requires_grad]:
            optimizers[index] = torch.optim.Adam(trained)
    return optimizers


def _step(pipe: Pipe, x: Tensor, y: Tensor, schedule: str, autocast: bool) -> None:
    with torch.autocast("cpu", enabled=autocast):
        if schedule == "1f1b":
            pipe.train_step(x, target=y, loss_fn=cross_entropy)
            return
        with record_function("pipe stage 0 batch 0"):
            pass  # What the call makes before its first task belongs to the first stage.
        output = pipe(x)
        with record_function(f"pipe stage {len(pipe.balance) - 1} loss 0"):
            loss = cross_entropy(output, y)
    loss.backward()


def _spans(events: list[Any]) -> Iterator[Span]:
    """The engine names its tasks. A node of ``pipe(x)``'s graph goes with the task that made it."""
    makers: dict[int, Span] = {}
    span, end = Span(0, 0, "", 0), 0.0
    for event in events:
        number = event.get("args", {}).get("Sequence number")
        if named := re.fullmatch(r"pipe stage (\d+) (\w+) (\d+)", event["name"]):
            span = Span(event["ts"], int(named[1]), named[2], int(named[3]))
            end = event["ts"] + event["dur"]
            yield span
            yield span._replace(start=end, kind="after")
        elif event["name"].startswith("autograd::engine::evaluate_function"):
            if event["ts"] > end and number in makers:
                yield makers[number]._replace(start=event["ts"], kind="backward")
        elif number is not None and not event["args"].get("Fwd thread id"):
            makers[number] = span


def _allocations(events: list[Any], spans: list[Span]) -> Iterator[Allocation]:
    starts = [span.start for span in spans]
    alive: dict[int, Allocation] = {}
    for event in (event for event in events if event["name"] == "[memory]"):
        time, address, size = event["ts"], event["args"]["Addr"], event["args"]["Bytes"]
        span = spans[bisect_right(starts, time) - 1]
        if size > 0:
            alive[address] = Allocation(span, time, math.inf, size)
        elif (made := alive.pop(address, None)) is not None:
            yield made._replace(end=time, span=span if made.span.kind == "returned" else made.span)
    yield from alive.values()


def _summary(allocations: list[Allocation], spans: list[Span], stage: int) -> Real:
    own = [made for made in allocations if made.span.stage == stage]
    changes = sorted(change for a in own for change in ((a.start, a.size), (a.end, -a.size)))
    # The peak includes the first step's check, and the parts are those of the second step.
    update = next(span.start for span in spans if span.kind == "update")
    later = (span for span in spans if span.start > update)
    backwards = [span for span in later if (span.stage, span.kind) == (stage, "backward")]

    def alive(at: Span, kind: str, microbatch: int | None = None) -> int:
        found = (a for a in own if a.span.kind == kind and a.start < at.start < a.end)
        return sum(a.size for a in found if microbatch in (None, a.span.microbatch))

    # The first forward also makes what all micro-batches share, such as a tied weight's copy.
    first, second = backwards[0], next(span for span in backwards if span.microbatch == 1)
    shared = alive(first, "forward", 0) - alive(second, "forward", 1)
    return Real(
        peak=max(accumulate(size for _, size in changes)),
        parameters=alive(first, "weights") + shared,
        activations=alive(first, "forward") - shared,
    )


def transformer() -> Case:
    tokens = torch.randint(8192, (8, 128))
    return models.transformer(8, 256, 4, 1024, vocab=8192, length=128), tokens, tokens


def resnet50() -> Case:
    return models.resnet(), torch.randn(8, 3, 224, 224), torch.randint(1000, (8,))


def unet() -> Case:
    return models.unet(4, 16), torch.randn(8, 3, 128, 128), torch.randint(2, (8, 128, 128))


CASES: dict[str, Callable[[], Case]] = {
    case.__name__: case for case in (transformer, resnet50, unet)
}


def recomputing_all(case: Case, planned: Plan) -> Plan:
    """The same split with every layer recomputed, which few limits would force."""
    profiler = profiler_for(case[0], (case[1],), {}, None, False, planned.schedule)
    problem = Planner(profiler, planned.schedule, "adam").problem(planned.chunks)
    count = max(planned.devices) + 1
    devices = map(
        problem.device, problem.spans(planned.balance, count), problem.workload.moments(count)
    )
    memories = [d.memory([i for i, c in enumerate(d.costs) if c.recomputable]) for d in devices]
    stages = [
        replace(stage, memory=memories[device], checkpoint=stage.layers)
        for stage, device in zip(planned.stages, planned.devices, strict=True)
    ]
    return replace(planned, stages=stages, checkpoint=profiler.names)


def tightened(case: Case, planned: Plan) -> Plan | None:
    """The plan under limits halfway between keeping everything and recomputing everything."""
    pairs = zip(planned.stages, recomputing_all(case, planned).stages, strict=True)
    limits = [min(a.memory.peak, (a.memory.peak + b.memory.peak) // 2) for a, b in pairs]
    options = {"chunks": planned.chunks, "schedule": planned.schedule}
    tight = plan(*case[:2], stages=len(limits), memory_limit=limits, **options)
    return tight if tight.checkpoint else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--stages", type=int, default=3)
    parser.add_argument("--chunks", type=int, default=4)
    parser.add_argument("--schedule", nargs="+", default=["1f1b", "gpipe"])
    parser.add_argument("--autocast", action="store_true")
    args = parser.parse_args()
    print("model        schedule recomputed stage  real MiB    peak  params   saved")
    for name in args.models:
        case = CASES[name]()
        for schedule in args.schedule:
            with torch.autocast("cpu", enabled=args.autocast):
                free = plan(*case[:2], stages=args.stages, chunks=args.chunks, schedule=schedule)
                plans = [free, tightened(case, free), recomputing_all(case, free)]
            for planned in filter(None, plans):
                reals = real_memory(case, planned, args.autocast)
                for index, (stage, real) in enumerate(zip(planned.stages, reals, strict=True)):
                    errors = (getattr(stage.memory, k) / v - 1 for k, v in real._asdict().items())
                    print(
                        f"{name:12} {schedule:8} {len(stage.checkpoint):4} of {len(stage.layers):2}"
                        f" {index:5} {real.peak / 2**20:9.1f}",
                        *(f"{error:+7.1%}" for error in errors),
                        flush=True,
                    )


if __name__ == "__main__":
    main()
