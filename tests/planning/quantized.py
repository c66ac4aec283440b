"""Real models of bitsandbytes and peft, and the bytes that they hold."""

import pytest
import torch

SETTINGS = {
    "4bit": {"load_in_4bit": True},
    "4bit-double": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "8bit": {"load_in_8bit": True},
}


def save_model(folder, kind="llama", auto="AutoModelForCausalLM", **changes):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 192, "vocab_size": 128, "pad_token_id": 0}
    counts = {"num_hidden_layers": 4, "num_attention_heads": 4}
    config = transformers.AutoConfig.for_model(kind, **sizes | counts | changes)
    getattr(transformers, auto).from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def settings_of(name, **changes):
    pytest.importorskip("bitsandbytes")
    usual = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
    return pytest.importorskip("transformers").BitsAndBytesConfig(
        **usual | SETTINGS[name] | changes
    )


def load_quantized(folder, name, auto="AutoModelForCausalLM", **changes):
    pytest.importorskip("accelerate")
    loader = getattr(pytest.importorskip("transformers"), auto)
    settings = settings_of(name, **changes)
    return loader.from_pretrained(folder, quantization_config=settings, device_map="cpu").train()


def with_lora(model, rank=8, targets="all-linear"):
    peft = pytest.importorskip("peft")
    transposed = model.config.model_type == "gpt2"
    config = peft.LoraConfig(r=rank, target_modules=targets, fan_in_fan_out=transposed)
    return peft.get_peft_model(model, config)


def held_bytes(model):
    """Those of the parameters, the buffers, and the scales that bitsandbytes keeps beside them."""
    tensors = [*model.parameters(), *model.buffers()]
    for module in model.modules():
        weight = module._parameters.get("weight")
        tensors += [getattr(each, "SCB", None) for each in (weight, vars(module).get("state"))]
        state = getattr(weight, "quant_state", None)
        while state is not None:
            tensors += [state.absmax, state.code, state.offset]
            state = state.state2
    return sum({t.data_ptr(): t.nbytes for t in tensors if t is not None}.values())
