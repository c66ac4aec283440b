"""Predicted memory against each simulated GPU's own peak, under every schedule."""

import gc

import pytest
import torch
from torch import nn

from pipe_adapter import Pipe, apply_pipeline, plan, train_step
from pipe_adapter.schedules import SCHEDULES, SPLIT_BACKWARD
from tests import simgpu
from tests.planning.quantized import save_model, with_lora

WIDTH = 64
ROWS = 12  # A micro-batch has as many as the first step's check.


def block():
    wide = nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
    return nn.Sequential(nn.LayerNorm(WIDTH), *wide)


def peaks(planned):
    by_device = dict(zip(planned.devices, planned.stages, strict=True))
    return [stage.memory.peak for stage in by_device.values()]


def real_peaks(build, step):
    """What ``build()`` and two rounds of ``step(built)`` add to each device at the most."""
    gc.collect()
    before = [torch.accelerator.memory_allocated(index) for index in range(4)]
    built = build()
    for index in range(4):
        torch.accelerator.reset_peak_memory_stats(index)
    for _ in range(2):
        step(built)
        built.zero_grad()
    return [torch.accelerator.max_memory_allocated(index) - before[index] for index in range(4)]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_peaks_of_a_pipe(schedule):
    model = nn.Sequential(*(block() for _ in range(8)))
    x, y = torch.randn(1024, WIDTH), torch.randint(WIDTH, (1024,))
    options = {"stages": 4, "chunks": 4, "schedule": schedule, "optimizer": "sgd"}
    p = plan(model, x, **options)
    if schedule not in SPLIT_BACKWARD:
        p = plan(model, x, memory_limit=[peaks(p)[0] * 0.9, *["1GiB"] * 3], **options)
        assert p.checkpoint

    def build():
        devices = [simgpu.DEVICES[index] for index in p.devices]
        chosen = {"chunks": p.chunks, "checkpoint": p.checkpoint, "schedule": p.schedule}
        return Pipe(model, p.balance, devices=devices, **chosen)

    def step(pipe):
        inputs, loss_fn = x.to("sim:0"), nn.CrossEntropyLoss()
        if schedule == "gpipe":
            output = pipe(inputs)
            loss_fn(output, y.to(output.device)).backward()
        else:
            pipe.train_step(inputs, target=y, loss_fn=loss_fn)

    assert peaks(p) == pytest.approx(real_peaks(build, step), rel=0.1)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "inference"])
def test_peaks_of_a_language_model(schedule):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 4}
    config = transformers.LlamaConfig(
        vocab_size=512, num_hidden_layers=8, attn_implementation="eager", **sizes
    )
    model, tokens = transformers.LlamaForCausalLM(config), torch.randint(512, (ROWS, 64))
    trains = schedule != "inference"
    options = {"stages": 4, "chunks": 4, "schedule": schedule, "optimizer": "sgd"}
    options |= {"labels": tokens} if trains else {"logits_to_keep": 1}
    p = plan(model, tokens, **options)
    if schedule == "1f1b":
        p = plan(model, tokens, memory_limit=[peaks(p)[0] * 0.9, *["1GiB"] * 3], **options)
        assert p.checkpoint

    def build():
        chosen = {"chunks": p.chunks, "checkpoint": p.checkpoint}
        chosen |= {"schedule": schedule} if trains else {}
        devices = [simgpu.DEVICES[index] for index in p.devices]
        return apply_pipeline(model.train(trains), p.balance, devices=devices, **chosen)

    def step(model):
        inputs = tokens.to("sim:0")
        if not trains:
            model.generate(inputs[:, :-1], max_new_tokens=1, do_sample=False, pad_token_id=0)
        elif schedule == "gpipe":
            model(inputs, labels=inputs).loss.backward()
        else:
            train_step(model, inputs, labels=inputs)

    # In inference, the peak depends on how far each stage gets ahead of the next.
    assert peaks(p) == pytest.approx(real_peaks(build, step), rel=0.1 if trains else 0.15)


def test_peaks_with_lora(tmp_path):
    transformers = pytest.importorskip("transformers")
    save_model(tmp_path, vocab_size=2048, num_hidden_layers=8)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).train()
    model.set_attn_implementation("eager")
    model, tokens = with_lora(model), torch.randint(2048, (ROWS, 64))
    p = plan(model, tokens, labels=tokens, stages=4, chunks=4, optimizer="sgd")

    def build():
        chosen = {"chunks": p.chunks, "checkpoint": p.checkpoint}
        return apply_pipeline(model, p.balance, devices=simgpu.DEVICES, **chosen)

    def step(model):
        inputs = tokens.to("sim:0")
        train_step(model, inputs, labels=inputs)

    assert peaks(p) == pytest.approx(real_peaks(build, step), rel=0.1)


@pytest.mark.parametrize("schedule", ["1f1b", "gpipe", "inference"])
def test_peaks_with_offloading(schedule, tmp_path):
    transformers = pytest.importorskip("transformers")
    save_model(tmp_path, hidden_size=128, intermediate_size=512, num_hidden_layers=12)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    model.set_attn_implementation("eager")
    trains, tokens = schedule != "inference", torch.randint(128, (ROWS, 16))
    model = with_lora(model.train(trains), targets=["v_proj"])
    model = model if trains else model.requires_grad_(False)
    inputs = {"labels": tokens} if trains else {"logits_to_keep": 1}
    options = {"stages": 4, "chunks": 4, "schedule": schedule, "optimizer": "sgd"}
    p = plan(model, tokens, offload=True, **options, **inputs)
    if schedule == "1f1b":
        p = plan(model, tokens, offload=True, memory_limit=0.8 * peaks(p)[0], **options, **inputs)
        assert p.checkpoint

    def build():
        chosen = {"chunks": p.chunks, "checkpoint": p.checkpoint, "offload": p.offload}
        devices = [simgpu.DEVICES[index] for index in p.devices]
        return apply_pipeline(model, p.balance, devices=devices, **chosen)

    def step(model):
        inputs = tokens.to("sim:0")
        if not trains:
            model.generate(inputs[:, :-1], max_new_tokens=1, do_sample=False, pad_token_id=0)
        elif schedule == "gpipe":
            model(inputs, labels=inputs, use_cache=False).loss.backward()
        else:
            train_step(model, inputs, labels=inputs, use_cache=False)

    assert peaks(p) == pytest.approx(real_peaks(build, step), rel=0.1)
    assert p.host_memory == sum(weight.nbytes for weight in model.parameters() if weight.is_cpu)
