"""peft's adapters that depend on the row, and its virtual tokens."""

import copy

import pytest
import torch

from tests.blocks import models
from tests.libraries.support import (
    WORKERS,
    assert_split,
    pipelined,
    with_adapter,
    with_plain_copy,
)

peft = pytest.importorskip("peft")

NAMES = ["default", "other", "__base__", "other", "other", "__base__", "default"]
INVOCATION = 39
PROMPTS = ["PromptTuning", "PrefixTuning", "PromptEncoder"]
WHEN = ["before", "after"]


def adapted_pair(base, when, devices=WORKERS, **settings):
    """A model with an adapter and a pipeline that came ``when``, and its plain copy."""
    plain = with_adapter(copy.deepcopy(base), **settings)
    if when == "after":
        return pipelined(copy.deepcopy(plain), devices), plain
    model = with_adapter(pipelined(base, devices), **settings)
    model.load_state_dict(plain.state_dict())
    return model, plain


def two_adapters(name, devices=WORKERS):
    settings = {"task_type": "SEQ_2_SEQ_LM"}
    if name == "llama":
        settings = {"task_type": "CAUSAL_LM", "target_modules": ["q_proj", "v_proj", "lm_head"]}
    model = with_adapter(getattr(models, name)(), **settings)
    model.add_adapter("other", peft.LoraConfig(**settings, init_lora_weights=False))
    return with_plain_copy(model.eval(), devices)


def assert_generates_alike(model, plain, device="cpu", **settings):
    batch = models.text_batch(left=True)
    del batch["labels"]
    settings |= {"max_new_tokens": 4}
    found = model.generate(**models.to(device, batch), **settings)
    assert torch.equal(found.cpu(), plain.generate(**batch, **settings))


def invoking(positions):
    batch = models.text_batch()
    batch["input_ids"][range(models.ROWS), positions] = INVOCATION
    return batch


@torch.no_grad()
def test_an_adapter_for_each_row():
    model, plain = two_adapters("llama")
    for names in (["default"] * models.ROWS, NAMES, NAMES[::-1]):
        batch = models.text_batch() | {"adapter_names": names}
        models.assert_near(model(**batch).logits, plain(**batch).logits)
        assert_split(model)
    assert not any(module._forward_pre_hooks for module in model.modules())


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("name", ["llama", "t5"])
def test_an_adapter_for_each_row_in_generate(name, beams):
    assert_generates_alike(*two_adapters(name), adapter_names=NAMES, num_beams=beams)


def test_too_few_adapter_names():
    model, _ = two_adapters("llama")
    with pytest.raises(ValueError, match="Length of `adapter_names`"):
        model(**models.text_batch(), adapter_names=NAMES[:3])


@pytest.mark.filterwarnings("ignore::pipe_adapter.NotSplitWarning")
@pytest.mark.parametrize("checkpoint", ["never", "always"])
def test_activated_lora_follows_each_batchs_own_offsets(checkpoint):
    base = with_adapter(models.llama(), alora_invocation_tokens=[INVOCATION])
    model, plain = with_plain_copy(base, checkpoint=checkpoint)
    for positions in ([1] * models.ROWS, [4, 0, 2, 3, 1, 2, 0]):
        models.assert_trains_alike(model, plain, invoking(positions))
        assert_split(model)


@pytest.mark.parametrize("when", WHEN)
def test_activated_lora_generates(when):
    model, plain = adapted_pair(models.llama(), when, alora_invocation_tokens=[INVOCATION])
    settings = {"input_ids": invoking([4, 0, 2, 3, 1, 2, 0])["input_ids"], "max_new_tokens": 4}
    assert torch.equal(model.eval().generate(**settings), plain.eval().generate(**settings))


def assert_learns_prompts(kind, when, devices=WORKERS, device="cpu"):
    model, plain = adapted_pair(models.llama(), when, devices, kind=kind, num_virtual_tokens=3)
    models.assert_trains_alike(model, plain, models.text_batch(), device)
    assert_split(model)
    model(**models.to(device, models.text_batch()))
    assert_split(model)
    assert_generates_alike(model.eval(), plain.eval(), device)


@pytest.mark.parametrize("when", WHEN)
@pytest.mark.parametrize("kind", PROMPTS)
def test_prompt_learning(kind, when):
    assert_learns_prompts(kind, when)
