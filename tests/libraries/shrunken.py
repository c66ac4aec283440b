"""The models of transformers, shrunk to four tiny layers with random weights, and their batches."""

import copy
import inspect
from contextlib import suppress

import torch
import transformers
from transformers.models.auto import modeling_auto

ROWS, LAYERS, VOCABULARY, WIDTH, MOST_PARAMETERS = 5, 4, 128, 64, 30_000_000
PAD, IMAGE_TOKEN, IMAGE_SIZE, FRAMES = 1, VOCABULARY - 1, 32, 32
DROPOUTS = ("dropout", "dropout_prob", "dropout_rate", "pdrop")
SIZES = {
    VOCABULARY: "vocab_size vocab_size_per_layer_input src_vocab_size tgt_vocab_size "
    "decoder_vocab_size",
    WIDTH: "hidden_size n_embd d_model emb_dim embedding_size embed_dim word_embed_proj_dim "
    "attention_hidden_size lru_width dim out_hidden_size output_hidden_size projection_dim "
    "text_hidden_size true_hidden_size intra_bottleneck_size pooler_hidden_size",
    32: "intermediate_size ffn_dim decoder_ffn_dim encoder_ffn_dim n_inner d_inner dff d_ff "
    "ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size "
    "shared_intermediate_size intermediate_size_mlp dense_intermediate_size hidden_dim",
    16: "head_dim d_head kv_channels kv_lora_rank q_lora_rank v_head_dim mamba_d_state state_size "
    "mamba_d_head hidden_size_per_layer_input linear_key_head_dim linear_value_head_dim d_kv "
    "num_conv_pos_embeddings",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_n_heads mamba_chunk_size chunk_size",
    LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_attention_heads n_head n_heads num_heads decoder_attention_heads depth "
    "encoder_attention_heads num_key_value_heads num_experts num_local_experts n_routed_experts "
    "moe_num_experts linear_num_key_heads linear_num_value_heads num_decoder_layers "
    "num_encoder_layers mm_tokens_per_image",
    2: "num_experts_per_tok moe_k moe_topk bos_token_id decoder_start_token_id",
    1: "n_group topk_group first_k_dense_replace mamba_n_groups",
    3: "eos_token_id",
    0: "num_kv_shared_layers",
    IMAGE_TOKEN: "image_token_id image_token_index",
}
SMALL = {name: size for size, names in SIZES.items() for name in names.split()}
SMALL |= {"pad_token_id": PAD, "image_size": IMAGE_SIZE, "max_source_positions": FRAMES // 2}


def text(model=None):
    """Rows of different lengths, padded on the right."""
    mask = (torch.arange(8) < torch.tensor([[8], [3], [6], [8], [4]])).long()
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(4, IMAGE_TOKEN, mask.shape, generator=generator).masked_fill(mask == 0, PAD)
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def images(model):
    return {"pixel_values": _pixels(model.config), "labels": torch.arange(ROWS) % 2}


def images_and_text(model):
    """Each row starts with as many image tokens as the vision tower makes of an image."""
    vision, keywords = model.config.vision_config, inspect.signature(model.forward).parameters
    seen = {"pixel_values": _pixels(vision)}
    if "image_grid_thw" in keywords:  # The patches of all images are in one list.
        size = 3 * getattr(vision, "temporal_patch_size", 1) * vision.patch_size**2
        grid = torch.tensor([[1, 4, 4]] * ROWS)
        seen = {"pixel_values": _noise(ROWS * 16, size), "image_grid_thw": grid}
    elif "image_sizes" in keywords and vision.model_type == "pixtral":
        seen["image_sizes"] = torch.tensor([[IMAGE_SIZE] * 2] * ROWS)
    elif "pixel_attention_mask" in keywords:
        seen["pixel_values"] = seen["pixel_values"][:, None]
    if getattr(model.config, "image_token_id", None) is None:
        return text() | seen
    with torch.no_grad():
        features = model.base_model.get_image_features(**seen, return_dict=True).pooler_output
    count = sum(part.numel() for part in features) // (ROWS * WIDTH)
    fill = {"input_ids": IMAGE_TOKEN, "attention_mask": 1, "labels": -100}
    batch = {k: torch.nn.functional.pad(v, (count, 0), value=fill[k]) for k, v in text().items()}
    if "mm_token_type_ids" in keywords:
        batch["mm_token_type_ids"] = (batch["input_ids"] == IMAGE_TOKEN).long()
    elif "token_type_ids" in keywords:
        batch["token_type_ids"] = (batch["input_ids"] == IMAGE_TOKEN).long()
    return batch | seen


def sounds(model):
    return _sound(model) | {"labels": torch.arange(ROWS) % 2}


def speech(model):
    return _sound(model) | {"labels": text()["labels"]}


KINDS = {
    "causal": ("CausalLM", "CAUSAL_LM", text),
    "masked": ("MaskedLM", "MASKED_LM", text),
    "seq2seq": ("Seq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM", text),
    "image_text": ("ImageTextToText", "IMAGE_TEXT_TO_TEXT", images_and_text),
    "image": ("ImageClassification", "IMAGE_CLASSIFICATION", images),
    "audio": ("AudioClassification", "AUDIO_CLASSIFICATION", sounds),
    "speech": ("SpeechSeq2Seq", "SPEECH_SEQ_2_SEQ", speech),
}
"""For each kind of model: its auto class, its table of families, and what makes its batch."""


def families(kind):
    return sorted(getattr(modeling_auto, f"MODEL_FOR_{KINDS[kind][1]}_MAPPING_NAMES"))


def build(kind, family):
    """The model in eval mode, and a batch. Raises if it does not shrink, or then does not run."""
    name, _, make_batch = KINDS[kind]
    auto = getattr(transformers, f"AutoModelFor{name}")
    # Some configurations derive settings as they are made, and others check them only then.
    for shrink in (_made_small, _shrunk_afterwards):
        try:
            config = shrink(transformers.CONFIG_MAPPING[family](), kind)
            with torch.device("meta"):
                size = auto.from_config(config).num_parameters()
            if size > MOST_PARAMETERS:
                raise ValueError(f"it still has {size:,} parameters")
            torch.manual_seed(0)
            model = auto.from_config(config, dtype=torch.float32).eval()
            batch = make_batch(model)
            copy.deepcopy(model)(**batch).loss.backward()  # Some keep state from a forward.
            return model, batch
        except Exception as error:
            failure = error
    raise ValueError(f"{family} does not shrink: {failure!r:.150}") from failure


def _noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def _pixels(config):
    return _noise(ROWS, getattr(config, "num_channels", 3), IMAGE_SIZE, IMAGE_SIZE)


def _sound(model):
    config = model.config
    if hasattr(config, "max_source_positions") and hasattr(config, "num_mel_bins"):
        shape = config.num_mel_bins, FRAMES
    elif hasattr(config, "num_mel_bins"):
        shape = config.max_length, config.num_mel_bins
    elif model.main_input_name == "input_features":
        bins = getattr(config, "feature_projection_input_dim", None)
        shape = FRAMES, bins or config.input_feat_per_channel
    else:
        shape = (4000,)
    return {model.main_input_name: _noise(ROWS, *shape)}


def _changes(config, kind):
    changes = {}
    layers = getattr(config, "num_hidden_layers", None)
    for key, value in vars(config).items():
        if isinstance(value, transformers.PreTrainedConfig):
            changes[key] = _shrunk_afterwards(value, kind)
        elif key in SMALL and (type(value) is int or key.endswith("token_id")):
            changes[key] = SMALL[key]
        elif key.endswith(DROPOUTS) and type(value) is float and config.model_type != "diffllama":
            changes[key] = value or 0.1
        elif value is None and key in ("head_dim", "num_key_value_heads"):
            changes[key] = SMALL[key]
        elif key in ("conv_dim", "depths") and isinstance(value, list | tuple):
            changes[key] = [min(size, 16 if key == "conv_dim" else 2) for size in value]
        elif key in ("hidden_sizes", "embed_dims") and isinstance(value, list | tuple):
            changes[key] = [size // 4 if min(value) >= 64 else size for size in value]
        elif key == "patch_size" and kind == "image_text" and type(value) is int:
            changes[key] = 8
        elif key == "deepstack_visual_indexes":
            changes[key] = [1]
        elif isinstance(value, list | tuple) and len(value) == layers and layers > LAYERS:
            changes[key] = [*value[: LAYERS - 1], value[-1]]
        elif key == "is_decoder" and kind == "causal":
            changes[key] = True
        elif key == "attn_layer_indices":
            changes[key] = [1]
        elif value is None and ("expert" in key or key.endswith("_rank")) and key in SMALL:
            changes[key] = SMALL[key]
        elif key == "rope_parameters" and kind == "image_text" and "rope_theta" in (value or ()):
            changes[key] = value | {"mrope_section": [2, 3, 3]} if _has_mrope(config) else value
    if "qk_rope_head_dim" in changes and "head_dim" in changes:
        changes["head_dim"] = changes["qk_rope_head_dim"]
    if kind == "seq2seq":
        changes["decoder_start_token_id"] = SMALL["decoder_start_token_id"]
    if isinstance(getattr(config, "num_heads", None), list | tuple):  # Each stage has its width.
        changes.pop("embed_dim", None)
        changes.pop("hidden_size", None)
    return changes


def _has_mrope(config):
    return "mrope_section" in (getattr(config, "ignore_keys_at_rope_validation", None) or ())


def _made_small(config, kind):
    return type(config)(**_changes(config, kind))


def _shrunk_afterwards(config, kind):
    for key, value in _changes(config, kind).items():
        with suppress(AttributeError):
            setattr(config, key, value)
    return config
