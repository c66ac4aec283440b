"""Real models that mix rows, keep state or set themselves up, against the unsplit model."""

import copy

import pytest
import torch
from torch.testing import assert_close

from pipe_adapter import NotSplitWarning, apply_pipeline, explain, train_step
from tests.blocks import models
from tests.exact.harness import is_split, quietly
from tests.support import WORKER_EACH, assert_same_gradients

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")


def pipelined(model):
    return apply_pipeline(model, devices=WORKER_EACH[:2], chunks=4)


def both(model):
    return pipelined(copy.deepcopy(model)), model


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def trained(model, attribute):
    values = (getattr(p, attribute) for p in model.parameters() if p.requires_grad)
    return torch.cat([value.flatten() for value in values])


def test_clip_keeps_its_towers_split():
    tower = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 2}
    config = transformers.CLIPConfig(
        text_config=tower | {"num_hidden_layers": 2, "vocab_size": 40, "eos_token_id": 2},
        vision_config=tower | {"num_hidden_layers": 2, "image_size": 8, "patch_size": 4},
    )
    plain = transformers.CLIPModel(config)
    model = apply_pipeline(copy.deepcopy(plain), [1] * 4, devices=WORKER_EACH[:4], chunks=4)
    batch = {"input_ids": torch.randint(40, (8, 5)), "pixel_values": torch.randn(8, 3, 8, 8)}
    found, expected = (each(**batch, return_loss=True) for each in (model, plain))
    (found.loss + expected.loss).backward()
    assert_close(found.logits_per_image, expected.logits_per_image)
    assert_same_gradients(model, plain, rtol=1e-3, atol=1e-4)
    assert sorted(explain(model).split) == ["text_model", "vision_model"]


def test_a_balancing_loss_keeps_the_blocks_split():
    model, plain = both(models.mixtral())
    batch = models.text_batch(rows=8) | {"output_router_logits": True}
    (expected := plain(**batch).loss).backward()
    with pytest.warns(NotSplitWarning):
        assert_close(train_step(model, **batch), expected)
    assert_same_gradients(model, plain)
    assert explain(model).split == ["model"]


@pytest.mark.parametrize("limit", [4, 8], ids=["in the prompt", "while decoding"])
def test_generate_with_a_rotary_table_that_follows_the_longest_row(limit):
    rope = {"rope_type": "dynamic", "factor": 50.0, "rope_theta": 2.0}
    model, plain = both(models.llama(rope_parameters=rope, max_position_embeddings=limit).eval())
    batch = models.text_batch(left=True, rows=8)
    prompt = {name: batch[name][[0, 3, 1, 4]] for name in ("input_ids", "attention_mask")}
    with pytest.warns(NotSplitWarning):
        found, expected = (each.generate(**prompt, max_new_tokens=8) for each in (model, plain))
    assert torch.equal(found, expected)


@pytest.mark.slow
@torch.no_grad()
def test_a_scale_that_forward_sets_on_lora_layers_and_takes_back():
    plain = pytest.importorskip("diffusers").UNet2DConditionModel(
        block_out_channels=[8, 8],
        down_block_types=["CrossAttnDownBlock2D"] * 2,
        up_block_types=["CrossAttnUpBlock2D"] * 2,
        layers_per_block=1,
        norm_num_groups=2,
        attention_head_dim=4,
        cross_attention_dim=6,
    )
    plain.add_adapter(peft.LoraConfig(target_modules=["to_k"], init_lora_weights=False))
    inputs = torch.randn(4, 4, 4, 4), 3, torch.randn(4, 2, 6)
    with quietly():
        outputs = [each(*inputs, cross_attention_kwargs={"scale": 0.3}) for each in both(plain)]
    assert_close(outputs[0].sample, outputs[1].sample)


def quantized(name, bits):
    pytest.importorskip("bitsandbytes")
    config = transformers.BitsAndBytesConfig(**{f"load_in_{bits}bit": True})
    return transformers.AutoModelForCausalLM.from_pretrained(
        name, quantization_config=config, device_map="cpu", dtype=torch.float32
    )


@pytest.mark.slow
@pytest.mark.parametrize("bits", [4, 8])
@torch.no_grad()
def test_quantized_layers_set_themselves_up_once(bits, tmp_path):
    models.llama(hidden_size=64, intermediate_size=64).save_pretrained(tmp_path)
    model, plain = pipelined(quantized(tmp_path, bits)), quantized(tmp_path, bits)
    ids = torch.randint(40, (8, 5))
    for _ in range(2):
        with quietly():
            assert error(model(ids).logits, plain(ids).logits) < 0.02


@pytest.mark.slow
def test_an_8_bit_model_is_fine_tuned_saved_and_loaded(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    texts = [f"The capital of {country} is" for country in ("Italy", "New Zealand", "Peru", "Chad")]
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)

    def with_lora():
        torch.manual_seed(0)
        return peft.get_peft_model(quantized(name, 8), peft.LoraConfig(task_type="CAUSAL_LM"))

    def continued(model):
        return model.eval().generate(**batch, max_new_tokens=2, do_sample=False)

    model, plain = pipelined(with_lora().train()), with_lora().train()
    (expected := plain(**batch, labels=labels).loss).backward()
    with quietly():
        assert_close(train_step(model, **batch, labels=labels), expected, rtol=0.01, atol=0)
        assert is_split(explain(model))
        assert error(trained(model, "grad"), trained(plain, "grad")) < 0.05
        for each in (model, plain):
            torch.optim.SGD(each.parameters(), 0.1).step()
        tokens = continued(plain)
        assert torch.equal(continued(model), tokens)

        model.save_pretrained(tmp_path / "adapter")
        model.unload().save_pretrained(tmp_path / "base")
        base = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "base", device_map="cpu"
        )
        loaded = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
        assert torch.equal(continued(loaded), tokens)
