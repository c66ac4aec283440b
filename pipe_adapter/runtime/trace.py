"""A timeline of a pipe's tasks."""

import json
import math
import os
import threading
from collections.abc import Sequence
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

from pipe_adapter._utils import accelerator
from pipe_adapter._utils.files import replacing
from pipe_adapter._utils.graph import nodes_behind
from pipe_adapter.batch import tree
from pipe_adapter.runtime.task import Task
from pipe_adapter.runtime.timeline import Span, chrome_trace, svg
from pipe_adapter.runtime.workers import Perform
from pipe_adapter.schedules import Action


class Trace:
    """What ``with pipe.trace() as t:`` records."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        self._devices = list(devices)
        self._spans: list[Span] = []
        self._thread = threading.local()
        self._open = True
        self.obstacle = ""
        """Why the latest call's stages took turns, if they could have overlapped."""

    @property
    def spans(self) -> list[Span]:
        """Each task's ``kind``, ``stage``, ``microbatch``, ``start`` and ``end``, in seconds."""
        origin = min((span.start for span in self._spans), default=0)
        return [
            Span(span.kind, span.stage, span.microbatch, span.start - origin, span.end - origin)
            for span in sorted(self._spans, key=lambda span: span.start)
        ]

    def summary(self) -> str:
        """Each stage's busy share of the time from the first task to the last."""
        spans = self.spans
        if not spans:
            return "No task ran. Call the pipe inside `with pipe.trace():`."
        total = max(span.end for span in spans)
        busy = [0.0] * len(self._devices)
        for span in spans:
            busy[span.stage] += span.end - span.start
        lines = [f"{len(spans)} tasks in {total * 1e3:.1f} ms"]
        lines += [
            f"{label}: busy {seconds / total:.0%} ({seconds * 1e3:.1f} ms)"
            for label, seconds in zip(self._labels(), busy, strict=True)
        ]
        lines.append(f"bottleneck: stage {busy.index(max(busy))}")
        if self.obstacle:
            lines.append(f"The stages took turns, because {self.obstacle}.")
        return "\n".join(lines)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace for Perfetto (``.json``) or a picture (``.svg``)."""
        suffix = Path(path).suffix.lower()
        if suffix == ".json":
            text = json.dumps(chrome_trace(self.spans, self._labels()))
        elif suffix == ".svg":
            text = svg(self.spans, self._labels())
        else:
            raise ValueError(f"Cannot tell what to write to {path}. End it in .json or .svg.")
        with replacing(path) as draft:
            draft.write_text(text, encoding="utf-8")

    def _labels(self) -> list[str]:
        return [f"stage {index} on {device}" for index, device in enumerate(self._devices)]

    # The engine's side.

    def now(self, stage: int) -> float:
        device = self._devices[stage]
        if accelerator.has_streams(device):  # Kernels run later than they are launched.
            accelerator.current_stream(device).synchronize()
        return perf_counter()

    def record(self, action: Action, start: float) -> None:
        """``action`` has just ended."""
        self._spans.append(Span(*action, start, self.now(action.stage)))

    def close(self) -> None:
        self._open = False

    def timing(self, perform: Perform, prepare: Perform | None) -> tuple[Perform, Perform | None]:
        """Record a span for each action. Its preparation counts, but not the wait after that."""
        head_starts: dict[Action, float] = {}
        starts: dict[Action, float] = {}

        def timed_prepare(action: Action) -> None:
            assert prepare is not None
            start = self.now(action.stage)
            prepare(action)
            head_starts[action] = self.now(action.stage) - start

        def timed_perform(action: Action) -> None:
            start = self.now(action.stage)
            if head_start := head_starts.pop(action, 0):
                # Spans still begin in the order in which a micro-batch passes the stages.
                earliest = math.nextafter(starts.get(action.needs, -math.inf), math.inf)
                start = max(start - head_start, earliest)
            starts[action] = start
            try:
                perform(action)
            finally:
                self._thread.inputs = ()
            self.record(action, start)

        return timed_perform, prepare and timed_prepare

    def note_inputs(self, inputs: Any) -> None:
        self._thread.inputs = [tensor.grad_fn for tensor in tree.tensors(inputs, objects=False)]

    def follow_backward(self, task: Task, outputs: Any) -> None:
        """Time the part of the user's ``backward()`` that belongs to ``task``."""
        stage, microbatch = task.stage.index, task.index
        spans: list[Span] = []

        def tick(*_: Any) -> None:
            if not self._open:
                return
            now = self.now(stage)
            if not spans:
                spans.append(Span("backward", stage, microbatch, now, now))
                self._spans += spans
            # Autograd may run other tasks' nodes in between, and their time is not this one's.
            ticked, then = getattr(self._thread, "tick", (None, now))
            if ticked is spans:
                spans[0].end += now - then
            self._thread.tick = spans, now

        for node in nodes_behind(tree.tensors(outputs), getattr(self._thread, "inputs", ())):
            if not hasattr(node, "variable"):  # A parameter's node serves every micro-batch.
                node.register_prehook(tick)
                node.register_hook(tick)
