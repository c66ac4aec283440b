"""Every causal language model of transformers, shrunk to four tiny layers with random weights."""

from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

LAYERS, VOCABULARY, MOST_PARAMETERS = 4, 128, 30_000_000
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input",
    64: "hidden_size n_embd d_model emb_dim embedding_size embed_dim word_embed_proj_dim "
    "attention_hidden_size lru_width",
    32: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff d_ff "
    "ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size "
    "shared_intermediate_size intermediate_size_mlp dense_intermediate_size",
    16: "head_dim d_head kv_channels kv_lora_rank q_lora_rank v_head_dim mamba_d_state state_size "
    "mamba_d_head hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_chunk_size chunk_size",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads "
    "encoder_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads",
    2: "num_experts_per_tok moe_k moe_topk bos_token_id",
    1: "n_group topk_group first_k_dense_replace mamba_n_groups pad_token_id",
    3: "eos_token_id",
    0: "num_kv_shared_layers",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}


def names() -> list[str]:
    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def build(name: str) -> nn.Module:
    """The model, in eval mode. Raises if it does not shrink, or does not run once it has."""
    failure: Exception | None = None
    # Some configurations derive settings as they are made, and others check them only then.
    for make in (_made_small, _shrunk_afterwards):
        try:
            config = make(CONFIG_MAPPING[name])
            with torch.device("meta"):
                size = AutoModelForCausalLM.from_config(config).num_parameters()
            if size > MOST_PARAMETERS:
                raise ValueError(f"it still has {size:,} parameters")
            torch.manual_seed(0)
            model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
            model(**batch(model)).loss.backward()
            model.zero_grad(set_to_none=True)
            return model
        except Exception as error:
            failure = error
    raise ValueError(f"{name} does not shrink: {failure}") from failure


def batch(model: nn.Module | None = None) -> dict[str, Tensor]:
    """Five rows of different lengths, padded on the right."""
    mask = (torch.arange(8) < torch.tensor([[8], [3], [6], [8], [4]])).long()
    ids = torch.randint(4, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(0))
    ids = ids.masked_fill(mask == 0, SMALL["pad_token_id"])
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def _changes(config: Any) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    layers = getattr(config, "num_hidden_layers", None)
    for key, value in vars(config).items():
        if isinstance(value, PreTrainedConfig):
            changes[key] = _shrunk_afterwards(lambda value=value: value)
        elif key in SMALL and (type(value) is int or key.endswith("token_id")):
            changes[key] = SMALL[key]
        elif isinstance(value, list | tuple) and len(value) == layers and layers > LAYERS:
            changes[key] = [*value[: LAYERS - 1], value[-1]]
        elif key == "is_decoder":
            changes[key] = True
        elif key == "attn_layer_indices":
            changes[key] = [1]
        elif value is None and ("expert" in key or key.endswith("_rank")) and key in SMALL:
            changes[key] = SMALL[key]
    if "qk_rope_head_dim" in changes and "head_dim" in changes:
        changes["head_dim"] = changes["qk_rope_head_dim"]
    return changes


def _made_small(cls: Any) -> Any:
    return cls(**_changes(cls()))


def _shrunk_afterwards(cls: Any) -> Any:
    config = cls()
    for key, value in _changes(config).items():
        with suppress(AttributeError):
            setattr(config, key, value)
    return config
