"""Tiny models with padded batches, and the comparison with the plain model."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from pipe_adapter import NotSplitWarning, apply_pipeline, explain, train_step
from pipe_adapter.batch import tree

VOCABULARY, WIDTH, ROWS, LENGTH = 40, 16, 7, 6
_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": WIDTH,
    "intermediate_size": 24,
    "num_hidden_layers": 4,
    "num_attention_heads": 2,
    "pad_token_id": 1,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
_DECODER = {**_TEXT, "num_key_value_heads": 1, "initializer_range": 0.2}
_VISION = {
    "hidden_size": WIDTH,
    "intermediate_size": 24,
    "num_attention_heads": 2,
    "image_size": 8,
    "patch_size": 4,
}
_IMAGE_TOKEN = VOCABULARY - 1


def text_batch(left=False, rows=ROWS):
    """Rows of different lengths. The last has no label at all."""
    lengths = torch.tensor([6, 2, 5, 6, 3, 4, 3, 5] * rows)[:rows]
    mask = (torch.arange(LENGTH) < lengths[:, None]).long()
    mask = mask.flip(1) if left else mask
    ids = torch.randint(4, _IMAGE_TOKEN, (rows, LENGTH)).masked_fill(mask == 0, 1)
    labels = ids.masked_fill(mask == 0, -100)
    labels[-1] = -100
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def _build(name, config, **settings):
    transformers = pytest.importorskip("transformers")
    return getattr(transformers, name)(getattr(transformers, config)(**settings)).train()


def llama(**settings):
    return _build("LlamaForCausalLM", "LlamaConfig", **_DECODER | settings)


def qwen():
    return _build("Qwen2ForCausalLM", "Qwen2Config", **_DECODER, tie_word_embeddings=True)


def gpt2(dropout=0.0):
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    settings = {name: value for name, value in _TEXT.items() if name != "intermediate_size"}
    return _build("GPT2LMHeadModel", "GPT2Config", **settings, **rates, initializer_range=0.2)


def mixtral():
    experts = {"num_local_experts": 3, "experts_implementation": "eager"}
    return _build("MixtralForCausalLM", "MixtralConfig", **_DECODER, **experts)


def bert():
    rates = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    return _build("BertForMaskedLM", "BertConfig", **_TEXT, **rates)


def t5():
    sizes = {"d_model": WIDTH, "d_kv": 8, "d_ff": 24, "num_layers": 3, "num_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "decoder_start_token_id": 0, "eos_token_id": 3}
    return _build("T5ForConditionalGeneration", "T5Config", **sizes, **tokens, dropout_rate=0.0)


def vit():
    return _build("ViTForImageClassification", "ViTConfig", **_VISION, num_hidden_layers=4)


def llava():
    return _build(
        "LlavaForConditionalGeneration",
        "LlavaConfig",
        vision_config={"model_type": "clip_vision_model", "num_hidden_layers": 3, **_VISION},
        text_config={"model_type": "llama", **_DECODER},
        image_token_id=_IMAGE_TOKEN,
    )


def images():
    return {"pixel_values": torch.randn(ROWS, 3, 8, 8), "labels": torch.randint(2, (ROWS,))}


def images_and_text(left=False):
    image = {"input_ids": _IMAGE_TOKEN, "attention_mask": 1, "labels": -100}
    batch = {
        name: functional.pad(value, (4, 0), value=image[name])
        for name, value in text_batch(left).items()
    }
    return batch | {"pixel_values": torch.randn(ROWS, 3, 8, 8)}


class Residual(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.linear, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(dropout)

    def forward(self, x):
        return x + self.dropout(self.linear(x).tanh())


class Stack(nn.Module):
    """A language model by hand, with a tied head. Subclasses change what lies between."""

    def __init__(self, block=Residual, blocks=4):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.norm = nn.LayerNorm(WIDTH)  # Registered first and used last, as in OPT.
        self.blocks = nn.ModuleList(block() for _ in range(blocks))

    def body(self, x):
        for block in self.blocks:
            x = block(x)
        return x

    def forward(self, input_ids, attention_mask, labels=None):
        x = self.norm(self.body(self.embed(input_ids))) * attention_mask[..., None]
        output = {"logits": x @ self.embed.weight.T / WIDTH}
        if labels is not None:
            output["loss"] = functional.cross_entropy(output["logits"].transpose(1, 2), labels)
        return output


class LongSkips(Stack):
    def body(self, x):
        skips = []
        for block in self.blocks[:2]:
            skips.append(x := block(x))
        for block in self.blocks[2:]:
            x = block.forward(x) * skips.pop().sigmoid()
        return x


class StateOnSelf(Stack):
    def __init__(self):
        super().__init__()
        self.seen = []

    def body(self, x):
        self.first = x.sin()
        for block in self.blocks:
            self.seen.append(x := block(x))
        x = x * self.first + self.seen[0]
        self.seen.clear()
        return x


class Looped(Stack):
    def body(self, x):
        return super().body(super().body(x))


class _Sharing(Residual):
    def forward(self, x, shared):
        return super().forward(x) * shared.setdefault("gate", x.sigmoid())


class SharedDict(Stack):
    def __init__(self):
        super().__init__(_Sharing)

    def body(self, x):
        shared = {"unused": x + 1}
        for block in self.blocks:
            x = block(x, shared)
        return x + shared["gate"]


class SharedModule(Stack):
    def __init__(self):
        super().__init__()
        self.blocks[3].linear = self.blocks[0].linear


class _Doubling(Residual):
    def forward(self, x):
        return super().forward(x.mul_(2).clone())


class WritesInput(Stack):
    def __init__(self):
        super().__init__(_Doubling)

    def body(self, x):
        for block in self.blocks:
            x = x + 0
            x = block(x) + x[:, :1]
        return x


CASES = {
    "llama": (llama, text_batch),
    "qwen": (qwen, text_batch),
    "gpt2": (gpt2, text_batch),
    "mixtral": (mixtral, text_batch),
    "bert": (bert, text_batch),
    "t5": (t5, text_batch),
    "vit": (vit, images),
    "llava": (llava, images_and_text),
    **{
        cls.__name__: (cls, text_batch)
        for cls in (Stack, LongSkips, StateOnSelf, Looped, SharedDict, SharedModule, WritesInput)
    },
}
GENERATORS = ["llama", "qwen", "gpt2", "mixtral", "t5", "llava"]


def to(device, value):
    return tree.map_tensors(lambda tensor: tensor.to(device), value, objects=False)


def pipelined(model, devices, **options):
    """``model`` with a pipeline, and a plain copy of it."""
    plain = copy.deepcopy(model)
    return apply_pipeline(model, devices=devices, **{"chunks": 4} | options), plain


def assert_near(actual, expected):
    assert_close(actual, expected, check_device=False, rtol=1e-4, atol=2e-5)


def take_gradients(model):
    found = {name: p.grad for name, p in model.named_parameters()}
    assert any(gradient is not None for gradient in found.values())
    model.zero_grad(set_to_none=True)
    return to("cpu", found)


def assert_trains_alike(model, plain, batch, device="cpu"):
    """As a call and as ``train_step``."""
    expected = plain(**batch)
    expected["loss"].backward()
    gradients = take_gradients(plain)

    output = model(**to(device, batch))
    output["loss"].backward()
    assert type(output) is type(expected)
    assert_near((output["loss"], output["logits"]), (expected["loss"], expected["logits"]))
    assert_near(take_gradients(model), gradients)

    assert_near(train_step(model, **to(device, batch)), expected["loss"].detach())
    assert_near(take_gradients(model), gradients)


def assert_case_trains_alike(name, devices, device="cpu", **options):
    """Every case is split in full, except the one that keeps state."""
    make_model, make_batch = CASES[name]
    model, plain = pipelined(make_model(), devices, **options)
    keeps_state = make_model is StateOnSelf
    with pytest.warns(NotSplitWarning, match="changes first") if keeps_state else nullcontext():
        assert_trains_alike(model, plain, make_batch(), device)
    assert explain(model).split == ([] if keeps_state else [""])


def prompts(name):
    batch = CASES[name][1](left=name != "t5")
    del batch["labels"]
    return batch


def assert_generates_alike(name, devices, device="cpu", **settings):
    model, plain = pipelined(CASES[name][0]().eval(), devices)
    batch = prompts(name)
    settings |= {"max_new_tokens": 5, "eos_token_id": list(range(3, 12))}
    settings |= {"suppress_tokens": [_IMAGE_TOKEN]}
    tokens = model.generate(**to(device, batch), **settings)
    assert tokens.tolist() == plain.generate(**batch, **settings).tolist()
    assert explain(model).split == [""]
