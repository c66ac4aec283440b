"""The balance that ``apply_pipeline`` chooses."""

import itertools
import random

import pytest
import torch
from torch import nn

from pipe_adapter import apply_pipeline, find_blocks
from pipe_adapter.blocks.assignment import default_balance
from pipe_adapter.blocks.pipeline import pipeline_of
from pipe_adapter.model.balance import cut
from tests.blocks import models

WORKERS = [torch.device("cpu", index) for index in range(2)]


@pytest.mark.parametrize("tied", [False, True])
def test_the_head_counts_and_the_embedding_does_not(tied):
    # Each of the two is two blocks' worth.
    model = models.llama(num_hidden_layers=14, vocab_size=250, tie_word_embeddings=tied)
    assert default_balance(model, find_blocks(model), 4) == [4, 4, 4, 2]


@pytest.mark.parametrize("seed", range(20))
def test_no_cut_has_a_faster_slowest_stage(seed):
    generator = random.Random(seed)
    sizes = [generator.choice([1, 2, 3, 30]) for _ in range(8)]
    stages = generator.randint(1, 8)
    model = nn.Sequential(*(nn.Linear(100, size, bias=False) for size in sizes))
    balance = default_balance(model, list(map(str, range(8))), stages)
    best = min(
        max(sum(sizes[start:stop]) for start, stop in itertools.pairwise([0, *cuts, 8]))
        for cuts in itertools.combinations(range(1, 8), stages - 1)
    )
    assert (len(balance), sum(balance), min(balance) > 0) == (stages, 8, True)
    assert max(map(sum, cut(sizes, balance))) == best


@pytest.mark.parametrize(
    ("blocks", "options", "stages"),
    [
        (8, {"devices": WORKERS}, 8),
        (8, {"devices": WORKERS * 2}, 4),
        (8, {"devices": WORKERS, "balance": [4, 4]}, 2),
        (3, {"devices": WORKERS}, 2),
    ],
)
def test_interleaving_deals_out_what_the_caller_has_left_open(blocks, options, stages):
    model = nn.Sequential(*(nn.Linear(4, 4) for _ in range(blocks)))
    apply_pipeline(model, schedule="interleaved", **options)
    assert pipeline_of(model).devices == WORKERS * (stages // 2)
