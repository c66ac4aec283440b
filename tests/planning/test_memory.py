"""Predicted memory against the allocator's own record of a real pipe."""

import runpy
from pathlib import Path

import pytest
import torch
from torch import nn

from pipe_adapter import plan
from pipe_adapter.bench import models
from tests.planning.marks import needs_plan

pytestmark = [
    needs_plan,
    pytest.mark.skipif(not torch.autograd.kineto_available(), reason="needs torch's full profiler"),
]

_BENCHMARK = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "plan_memory.py"))
real_memory, recomputing_all = _BENCHMARK["real_memory"], _BENCHMARK["recomputing_all"]


def transformer():
    tokens = torch.randint(512, (6, 48))
    return models.transformer(1, 64, 2, 256, vocab=512, length=48), tokens, tokens


def tied():
    embed, head = nn.Embedding(4096, 64), nn.Linear(64, 4096, bias=False)
    head.weight = embed.weight
    tokens = torch.randint(4096, (9, 32))  # A micro-batch has as many rows as the check.
    return nn.Sequential(embed, nn.Linear(64, 64), nn.GELU(), head), tokens, tokens


def resnet():
    return models.resnet((1,), 16, 10), torch.randn(6, 3, 64, 64), torch.randint(10, (6,))


def unet():
    return models.unet(1, 16), torch.randn(6, 3, 48, 48), torch.randint(2, (6, 48, 48))


def check(case, planned, autocast=False):
    for stage, real in zip(planned.stages, real_memory(case, planned, autocast), strict=True):
        assert stage.memory.peak == pytest.approx(real.peak, rel=0.1)
        # The first loss fetches the whole target, which the record takes for a weight's copy.
        target = case[2].nbytes * (stage is planned.stages[-1] and planned.schedule == "1f1b")
        assert stage.memory.parameters == pytest.approx(
            real.parameters, rel=0.02, abs=8192 + target
        )
        # The plan counts a copy of the input, which a pipe makes only if a layer may write to it.
        slack = 16384 + case[1].nbytes * (stage is planned.stages[0])
        assert stage.memory.activations == pytest.approx(real.activations, rel=0.02, abs=slack)


@pytest.mark.parametrize(
    ("build", "stages", "schedule", "recompute"),
    [
        (transformer, 2, "1f1b", False),
        (transformer, 2, "gpipe", True),
        (tied, 2, "1f1b", False),
        (tied, 1, "1f1b", False),
        (tied, 2, "gpipe", False),
        (resnet, 2, "1f1b", True),
        (unet, 2, "1f1b", True),
        (unet, 2, "gpipe", False),
    ],
)
def test_against_the_allocator(build, stages, schedule, recompute):
    case = build()
    planned = plan(*case[:2], stages=stages, chunks=3, schedule=schedule)
    check(case, recomputing_all(case, planned) if recompute else planned)


def test_autocast_against_the_allocator():
    case = transformer()
    with torch.autocast("cpu"):
        planned = plan(*case[:2], stages=2, chunks=3)
    check(case, planned, autocast=True)
