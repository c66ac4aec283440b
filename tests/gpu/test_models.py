"""``apply_pipeline`` on a Llama: its numbers, the check in bfloat16, and its speed."""

import copy
import statistics
import time

import pytest
import torch
from torch.testing import assert_close

from pipe_adapter import apply_pipeline, explain, train_step
from tests.gpu.machine import COUNT, KIND, SIMULATED, layouts, synchronize

transformers = pytest.importorskip("transformers")
FIRST = torch.device(KIND, 0)
DEVICES = [torch.device(KIND, index) for index in range(min(COUNT, 4))]
several_layouts = layouts([0, 0], [0, 1])


def llama(width=32, layers=4, vocabulary=64, tied=False):
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=max(2, width // 128),
        tie_word_embeddings=tied,
        pad_token_id=0,
    )
    with FIRST:
        return transformers.LlamaForCausalLM(config)


def text(length=8):
    ids = torch.randint(3, 64, (8, length), device=FIRST)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def call(model, batch):
    loss = model(**batch, labels=batch["input_ids"], use_cache=False).loss
    loss.backward()
    return loss


def step(model, batch):
    return train_step(model, **batch, labels=batch["input_ids"], use_cache=False)


def generate(model, batch):
    return model.generate(**batch, min_new_tokens=4, max_new_tokens=4, do_sample=False)


@pytest.mark.parametrize("chunks", [None, 4])
@several_layouts
def test_the_plain_models_numbers(devices, chunks):
    plain, batch = llama(tied=True), text()
    model = apply_pipeline(copy.deepcopy(plain), devices=devices, chunks=chunks)
    for run in (call, step):
        found = run(model, batch), [weight.grad for weight in model.parameters()]
        expected = call(plain, batch), [weight.grad for weight in plain.parameters()]
        assert_close(found, expected, check_device=False, rtol=1e-4, atol=1e-4)
    assert torch.equal(generate(model.eval(), batch), generate(plain.eval(), batch))


@pytest.mark.parametrize("autocast", [False, True], ids=["weights", "autocast"])
def test_the_check_raises_no_false_alarm_in_bfloat16(autocast):
    if KIND == "cuda" and not torch.cuda.is_bf16_supported():
        pytest.skip("this GPU has no bfloat16")
    model = llama(32 if SIMULATED else 1024).to(torch.float32 if autocast else torch.bfloat16)
    apply_pipeline(model, devices=DEVICES, chunks=4)
    for run in (call, step):
        with torch.autocast(KIND, torch.bfloat16, enabled=autocast):
            run(model, text(8 if SIMULATED else 256))
        assert (explain(model).reason, explain(model).chunks) == (None, 4)


def seconds(run, model, batch):
    times = []
    for _ in range(1 if SIMULATED else 5):
        synchronize()
        start = time.perf_counter()
        run(model, batch)
        synchronize()
        times.append(time.perf_counter() - start)
        model.zero_grad()
    return statistics.median(times)


@pytest.mark.skipif(COUNT < 2, reason="needs 2 GPUs")
def test_times_against_device_map(capsys):
    """The times are printed. Only the numbers can fail."""
    accelerate = pytest.importorskip("accelerate")
    layers, lengths = (4, [8]) if SIMULATED else (16, [64, 256, 1024])
    model = llama(32, layers) if SIMULATED else llama(2048, layers, vocabulary=32000).half()
    names = [str(device) if SIMULATED else device.index for device in DEVICES]
    device_map = {f"model.layers.{i}": names[i * len(names) // layers] for i in range(layers)}
    device_map |= dict.fromkeys(["model.norm", "model.rotary_emb", "lm_head"], names[-1])
    device_map["model.embed_tokens"] = names[0]
    accelerate.dispatch_model(model, device_map, skip_keys="past_key_values")
    batches = [text(length) for length in lengths]
    expected = call(model, batches[0])
    baselines = [{run: seconds(run, model, b) for run in (call, generate)} for b in batches]

    apply_pipeline(model)
    assert_close(step(model, batches[0]), expected, rtol=1e-2, atol=0)
    for batch, baseline in zip(batches, baselines, strict=True):
        for run in (call, step, generate):
            speedup = baseline.get(run, baseline[call]) / seconds(run, model, batch)
            with capsys.disabled():
                print(
                    f"\n{run.__name__} of {tuple(batch['input_ids'].shape)}: {speedup:.2f}x "
                    f"device_map's speed, with chunks={explain(model).chunks}",
                    end="",
                )
