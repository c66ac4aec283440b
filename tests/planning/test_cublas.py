"""cuBLAS's workspaces, against the threads that multiply matrices in a real step."""

import threading

import pytest
import torch
from torch import nn

from pipe_adapter import Pipe, apply_pipeline, plan, train_step
from pipe_adapter.planning.cublas import default_workspace
from tests.planning.marks import needs_plan
from tests.planning.test_any_model import TOKENS, Model
from tests.planning.test_plan import blocks, peaks

pytestmark = needs_plan

MIB = 2**20


@pytest.mark.parametrize("chunks", [1, 4])
@pytest.mark.parametrize("is_pipe", [False, True])
def test_each_thread_has_one(is_pipe, chunks):
    model, x = (blocks(4), torch.ones(16, 16)) if is_pipe else (Model(), TOKENS)
    without, planned = (
        plan(model, x, stages=2, chunks=chunks, cublas_workspace=size) for size in (0, "1MiB")
    )
    threads = set()
    last = model[-1] if is_pipe else model.layers[-1]
    last.register_forward_hook(lambda *_: threads.add(threading.get_ident()))
    options = {"devices": ["cpu:0", "cpu:1"], "chunks": chunks}
    target = {"target": torch.zeros(16).long(), "loss_fn": nn.CrossEntropyLoss()}
    if is_pipe:
        Pipe(model, planned.balance, **options).train_step(x, **target)
    else:
        train_step(apply_pipeline(model, planned.balance, **options), x, **target)
    assert planned.workspaces == len(threads) * MIB
    assert peaks(planned) == [peak + planned.workspaces for peak in peaks(without)]


def test_a_plain_backward_adds_the_thread_of_autograd():
    options = {"stages": 2, "chunks": 4, "cublas_workspace": MIB}
    sizes = [
        plan(Model(), TOKENS, schedule=s, **options).workspaces for s in ("gpipe", "inference")
    ]
    assert sizes == [5 * MIB, 4 * MIB]


def test_fewer_chunks_are_chosen_where_the_workspaces_would_not_fit():
    model, tokens = Model(), TOKENS.repeat(64)
    options = {"labels": tokens, "cublas_workspace": MIB}
    limit = max(peaks(plan(model, tokens, stages=2, chunks=2, **options)))
    assert plan(model, tokens, stages=2, memory_limit=limit, **options).chunks == 2
    with pytest.raises(ValueError, match="another number of chunks"):
        plan(model, tokens, stages=2, chunks=8, memory_limit=limit, **options)


def test_the_fewest_devices_are_found_at_any_number_of_chunks():
    model, tokens = Model(), TOKENS.repeat(64)
    options = {"labels": tokens, "cublas_workspace": "32KiB"}
    limit = min(peaks(plan(model, tokens, stages=1, chunks=c, **options))[0] for c in (2, 4, 8))
    assert len(plan(model, tokens, memory_limit=limit, **options).stages) == 1


def test_a_machine_with_no_gpu_plans_for_hopper_under_a_gpus_limit(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("needs a machine with no GPU")

    def workspaces(limit):
        return plan(Model(), TOKENS, stages=2, chunks=4, memory_limit=limit).workspaces

    assert workspaces("80GiB") == 0  # The tests ask for the CPU.
    monkeypatch.delenv("PIPE_ADAPTER_CPU")
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    assert list(map(workspaces, ["80GiB", "1MiB", None])) == [4 * 32 * MIB, 0, 0]
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:2:16:8")
    assert workspaces("80GiB") == 4 * (8 * MIB + 128 * 1024)


@pytest.mark.parametrize(("capability", "size"), [((8, 0), 8.125), ((9, 0), 32), ((10, 0), 32)])
def test_a_torch_that_does_not_tell_the_size(monkeypatch, capability, size):
    monkeypatch.delenv("CUBLAS_WORKSPACE_CONFIG", raising=False)
    monkeypatch.delattr(torch.backends.cuda, "cublas_workspace_size", raising=False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    assert default_workspace(torch.device("cuda", 0), []) == size * MIB
