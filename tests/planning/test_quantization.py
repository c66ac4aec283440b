"""Plans for 4-bit and 8-bit weights, against real models of bitsandbytes and peft."""

import gc
from itertools import accumulate

import pytest
import torch
from torch import nn

from pipe_adapter import apply_pipeline, plan
from tests.planning.marks import needs_plan
from tests.planning.quantized import (
    SETTINGS,
    held_bytes,
    load_quantized,
    save_model,
    settings_of,
    with_lora,
)

pytestmark = needs_plan

TOKENS = torch.arange(128).view(2, 64)
BATCH = {"input_ids": TOKENS, "labels": TOKENS}


def empty_model(folder, auto="AutoModelForCausalLM"):
    transformers = pytest.importorskip("transformers")
    with torch.device("meta"):
        return getattr(transformers, auto).from_config(
            transformers.AutoConfig.from_pretrained(folder)
        )


def allocated(function):
    """The bytes that ``function()`` has added after each allocation, up to its result."""
    function()
    gc.collect()
    with torch.profiler.profile(profile_memory=True) as profile:
        result = function()  # noqa: F841
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    return list(accumulate(e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())))


@pytest.mark.parametrize("name", SETTINGS)
def test_an_empty_and_a_loaded_model_cost_what_the_real_one_does(tmp_path, name):
    real = with_lora(load_quantized(save_model(tmp_path), name))
    modules = list(real.modules())
    loaded = plan(real, **BATCH, stages=1)
    empty = plan(with_lora(empty_model(tmp_path)), **BATCH, stages=1, quantization=name)
    assert list(real.modules()) == modules
    trained, count = real.get_nb_trainable_parameters()
    kept = allocated(lambda: real(**BATCH, use_cache=False).loss)[-1]
    for planned in (loaded, empty):
        (stage,) = planned.stages
        assert (stage.parameter_count, stage.memory.parameters) == (count, held_bytes(real))
        assert (stage.memory.gradients, stage.memory.optimizer) == (4 * trained, 8 * trained)
        assert stage.memory.activations == pytest.approx(kept, rel=0.03)
        assert f"{name[0]}-bit + float32 + bfloat16 weights" in str(planned)


@pytest.mark.parametrize(
    ("kind", "auto", "changes", "skipped"),
    [
        ("llama", "AutoModelForCausalLM", {"tie_word_embeddings": True}, None),
        ("llama", "AutoModelForCausalLM", {}, ["down_proj", "model.layers.1"]),
        ("llama", "AutoModelForSequenceClassification", {}, None),
        ("gpt2", "AutoModelForCausalLM", {}, None),
        ("mixtral", "AutoModelForCausalLM", {"num_key_value_heads": 2}, None),
        ("bert", "AutoModelForMaskedLM", {}, None),
    ],
)
def test_the_same_layers_are_quantized(tmp_path, kind, auto, changes, skipped):
    save_model(tmp_path, kind, auto, **changes)
    real = load_quantized(tmp_path, "4bit", auto, llm_int8_skip_modules=skipped)
    settings = settings_of("4bit", llm_int8_skip_modules=skipped)
    options = {"stages": 1, "schedule": "inference", "quantization": settings}
    planned = plan(empty_model(tmp_path, auto), TOKENS, **options)
    assert planned.stages[0].memory.parameters == held_bytes(real)


@pytest.mark.parametrize("name", ["4bit", "8bit"])
def test_the_peak_of_a_step(tmp_path, name):
    real = with_lora(load_quantized(save_model(tmp_path, vocab_size=2048), name))

    def step():
        real(**BATCH, use_cache=False).loss.backward()
        real.zero_grad()

    (stage,) = plan(real, **BATCH, stages=1, optimizer="sgd").stages
    assert stage.memory.peak == pytest.approx(held_bytes(real) + max(allocated(step)), rel=0.05)


def test_adapters_on_experts_are_not_quantized(tmp_path):
    save_model(tmp_path, "mixtral", num_key_value_heads=2)
    real, empty = load_quantized(tmp_path, "4bit"), empty_model(tmp_path)
    planned = plan(with_lora(empty), **BATCH, stages=1, quantization="4bit")
    assert planned.stages[0].memory.parameters == held_bytes(with_lora(real))


def test_recomputation_does_not_free_the_inputs_of_8_bit_layers(tmp_path):
    real = with_lora(load_quantized(save_model(tmp_path), "8bit"))
    usual = plan(real, **BATCH, stages=1, chunks=1).stages[0].memory
    limit = usual.peak - usual.activations // 3
    planned = plan(real, **BATCH, stages=1, chunks=1, memory_limit=limit)
    assert planned.checkpoint
    apply_pipeline(real, planned.balance, devices=["cpu"], chunks=1, checkpoint=planned.checkpoint)
    kept = allocated(lambda: real(**BATCH, use_cache=False).loss)[-1]
    assert planned.stages[0].memory.activations == pytest.approx(kept, rel=0.05)


def test_the_device_map_names_the_modules_that_from_pretrained_loads(tmp_path):
    options = BATCH | {"stages": 2, "chunks": 1}
    plain = plan(empty_model(save_model(tmp_path)), **options)
    adapted = plan(with_lora(empty_model(tmp_path)), **options, quantization="4bit")
    assert adapted.device_map == plain.device_map


@pytest.mark.parametrize("measure", [False, True])
def test_a_sequential_with_trained_biases(measure):
    model, x = nn.Sequential(*(nn.Linear(64, 64) for _ in range(2))), torch.ones(8, 64)
    layers = list(model)
    planned = plan(model, x, stages=2, quantization="8bit", measure=measure)
    assert list(model) == layers
    assert (planned.layers[1].parameters, planned.layers[1].gradients) == (64 * 72, 64 * 4)


@pytest.mark.parametrize("value", ["3bit", 4, {"quant_method": "awq"}])
def test_bad_quantization(value):
    with pytest.raises(ValueError, match="quantization must be one of '8bit'"):
        plan(nn.Sequential(nn.Linear(2, 2)), torch.ones(2, 2), stages=1, quantization=value)


def test_an_error_leaves_the_layers_in_place():
    model = nn.Sequential(layer := nn.Linear(2, 2))
    with pytest.raises(ValueError, match="does not fit"):
        plan(model, torch.ones(2, 2), stages=1, memory_limit=1, quantization="4bit")
    assert model[0] is layer
