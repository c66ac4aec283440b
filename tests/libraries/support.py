"""What the tests of the libraries share. Those on simulated GPUs use it too."""

import copy

import pytest
import torch
from torch.testing import assert_close

from pipe_adapter import apply_pipeline, explain

WORKERS = ["cpu:0", "cpu:1"]


def pipelined(model, devices=WORKERS, **options):
    return apply_pipeline(model, devices=devices, **{"chunks": 4} | options)


def with_plain_copy(model, devices=WORKERS, **options):
    plain = copy.deepcopy(model)
    return pipelined(model, devices, **options), plain


def assert_split(model, *names):
    """The latest call ran the modules with these ``names``, or else all, on micro-batches."""
    found = explain(model)
    assert found.chunks > 1 and set(found.split) >= set(names or [""]), str(found)


def assert_same_weights(model, plain):
    ours, theirs = model.state_dict(), plain.state_dict()
    assert_close(ours, theirs, check_device=False, rtol=1e-4, atol=1e-5)


def with_adapter(model, kind="Lora", **settings):
    peft = pytest.importorskip("peft")
    settings = {"task_type": "CAUSAL_LM"} | settings
    if kind == "Lora":
        settings["init_lora_weights"] = False
    torch.manual_seed(1)
    return peft.get_peft_model(model, getattr(peft, f"{kind}Config")(**settings))


def packed_batch(lengths=(5, 2, 9, 3, 4, 7, 6), **options):
    transformers = pytest.importorskip("transformers")
    documents = [{"input_ids": torch.randint(4, 39, (length,)).tolist()} for length in lengths]
    return transformers.DataCollatorWithFlattening(**options)(documents) | {"use_cache": False}
