"""The plain model and our own pipes in one process, each set up as a job."""

from collections.abc import Callable, Sequence
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

import pipe_adapter
from pipe_adapter.bench.case import Case, Job, Trial, Unavailable
from pipe_adapter.bench.workloads import WORKLOADS


def model_of(case: Case, skip: ModuleType | None = None) -> Any:
    return WORKLOADS[case.model].make_model(case.sizes, skip)


def data_of(case: Case, devices: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """The input on the first device, and the target on the last."""
    x, target = WORKLOADS[case.model].make_data(case.batch, case.sizes)
    return x.to(devices[0]), target.to(devices[-1])


def loop(case: Case, model: nn.Module, call: Callable[..., Any], devices: Sequence[str]) -> Job:
    """The step that users write, whichever Pipe they call."""
    x, target = data_of(case, devices)
    loss_of = WORKLOADS[case.model].loss_of

    def step() -> Tensor:
        loss = loss_of(call, x, target)
        if case.backward:
            loss.backward()
        return loss

    return Job(step, model)


def plain(trial: Trial) -> Job:
    case = trial.case
    model = model_of(case).to(case.devices[0])
    return loop(case, model, model, case.devices[:1])


def plain_chunks(trial: Trial) -> Job:
    case = trial.case
    model = model_of(case).to(case.devices[0])
    x, target = data_of(case, case.devices[:1])
    loss_of = WORKLOADS[case.model].loss_of

    def accumulate(rows: Tensor, wanted: Tensor) -> Tensor:
        loss = loss_of(model, rows, wanted) * (len(rows) / case.batch)
        if case.backward:
            loss.backward()
        return loss.detach()

    def step() -> Tensor:
        losses = map(accumulate, x.chunk(case.chunks), target.chunk(case.chunks))
        return torch.stack(list(losses)).sum()

    return Job(step, model)


def pipe_options(case: Case) -> dict[str, Any]:
    return {key: getattr(case, key) for key in ("chunks", "checkpoint", "schedule", "rng")}


def our_pipe(case: Case, model: nn.Module, serial: bool) -> tuple[Any, list[str]]:
    """``model`` with a pipeline, and its stages' devices."""
    workload, (balance, places) = WORKLOADS[case.model], case.stages()
    devices = [case.devices[0 if serial else place] for place in places]
    split: Any = pipe_adapter.Pipe if workload.sequential else pipe_adapter.apply_pipeline
    # By default batch norm would run on the whole batch, while every other pipeline splits it.
    exact = not workload.batch_norm
    return split(model, balance, devices=devices, exact=exact, **pipe_options(case)), devices


def our_loop(trial: Trial, serial: bool = False) -> Job:
    model = model_of(trial.case)
    return loop(trial.case, model, *our_pipe(trial.case, model, serial))


def our_train_step(trial: Trial, serial: bool = False) -> Job:
    case = trial.case
    if not case.backward:
        raise Unavailable("it has no forward-only form")
    model = model_of(case)
    pipe, devices = our_pipe(case, model, serial)
    x, target = data_of(case, devices)
    keywords = WORKLOADS[case.model].step_keywords(target)
    return Job(partial(pipe_adapter.train_step, pipe, x, **keywords), model)
