"""Hugging Face folders, against ``from_pretrained``."""

import copy
import json
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from pipe_adapter import DistributedPipe, Pipe, load_checkpoint, save_checkpoint
from tests.distributed.ranks import needs_pipelining, run_on
from tests.state.models import assert_same, tied

transformers = pytest.importorskip("transformers", "5")
accelerate = pytest.importorskip("accelerate")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("error::UserWarning:pipe_adapter|tests")

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
SIZES |= {"intermediate_size": 8, "bos_token_id": 0, "eos_token_id": 1}
MODELS = {
    "llama": ("LlamaForCausalLM", {"tie_word_embeddings": True}),
    # Twelve experts, so that their order as text differs from that as numbers.
    "mixtral": ("MixtralForCausalLM", {"num_local_experts": 12, "num_key_value_heads": 1}),
    "neox": ("GPTNeoXForCausalLM", {}),
    "bert": ("BertForMaskedLM", {}),
}
EMPTY = {"meta": lambda: torch.device("meta"), "accelerate": accelerate.init_empty_weights}
IDS = torch.arange(24).view(4, 6)


def build(name="llama", empty=None, kind=None, **changes):
    default, settings = MODELS[name]
    cls = getattr(transformers, kind or default)
    with EMPTY[empty]() if empty else torch.device("cpu"):
        return cls(cls.config_class(**SIZES | settings | changes)).eval()


def lora(model, **settings):
    settings = {"r": 2, "target_modules": ["q_proj"], "modules_to_save": ["norm"]} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def assert_same_logits(model, plain):
    assert_close(model(input_ids=IDS).logits, plain(input_ids=IDS).logits)


@pytest.mark.parametrize("empty", [None, *EMPTY])
@pytest.mark.parametrize("name", MODELS)
def test_a_folder_fills_a_model(tmp_path, name, empty):
    (plain := build(name)).save_pretrained(tmp_path, max_shard_size="4KB" if empty else "1GB")
    model = build(name, empty)
    assert load_checkpoint(tmp_path, model) is None
    assert_same(model.state_dict(), plain.state_dict())
    assert len(list(model.parameters())) == len(list(plain.parameters()))
    assert_same_logits(model, plain)


def test_an_old_folder_of_the_base_model_in_another_dtype(tmp_path):
    plain = build().bfloat16()
    old = {"layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    torch.save(plain.model.state_dict() | old, tmp_path / "pytorch_model.bin")
    load_checkpoint(tmp_path, model := build(empty="meta"))
    assert_same(model.state_dict(), plain.float().state_dict())


def test_a_pipe_on_the_meta_device(tmp_path):
    plain = tied()
    pytest.importorskip("safetensors.torch").save_model(plain, tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = tied()
    pipe = Pipe(model, [1, len(model) - 1], devices=["cpu:0", "cpu:1"])
    parameters = list(pipe.parameters())
    load_checkpoint(tmp_path, pipe)
    assert_same([p.data for p in parameters], [p.data for p in plain.parameters()])


def test_a_new_head_keeps_its_values_or_needs_some(tmp_path):
    (plain := build("bert")).save_pretrained(tmp_path)
    model = build("bert", "meta", "BertForSequenceClassification")
    with pytest.warns(match="no place for"), pytest.raises(ValueError, match="initialise them"):
        load_checkpoint(tmp_path, model)
    for path in ("bert.pooler.dense", "classifier"):
        model.get_submodule(path).to_empty(device="cpu").reset_parameters()
    head = model.classifier.weight.clone()
    with pytest.warns(match="no place for"), pytest.warns(match="keep the values"):
        load_checkpoint(tmp_path, model)
    assert_same(model.classifier.weight.data, head.data)
    assert_same(model.bert.encoder.state_dict(), plain.bert.encoder.state_dict())


def shard(folder):
    return min(folder.glob("model-*"))


def write(name, content):
    return lambda folder: (folder / name).write_text(content)


@pytest.mark.parametrize(
    ("changes", "damage", "message"),
    [
        ({"num_hidden_layers": 1}, None, 'no place for "model.layers.1'),
        ({"num_hidden_layers": 3}, None, 'it lacks "model.layers.2'),
        ({"intermediate_size": 4}, None, "size mismatch"),
        ({"tie_word_embeddings": True}, None, "but they differ"),
        ({}, lambda folder: shard(folder).unlink(), "which is not there"),
        ({}, lambda folder: os.truncate(shard(folder), 2000), "cut short"),
        ({}, lambda folder: shard(folder).write_text("version https://git-lfs"), "LFS pointer"),
        ({}, write("model.safetensors.index.json", "{"), "is damaged"),
        ({}, write("config.json", '{"quantization_config": {"bits": 4}}'), "quantised"),
    ],
)
def test_a_folder_that_does_not_fit_changes_nothing(tmp_path, changes, damage, message):
    build(tie_word_embeddings=False).save_pretrained(tmp_path, max_shard_size="4KB")
    if damage:
        damage(tmp_path)
    model = build(**{"tie_word_embeddings": False} | changes)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises((ValueError, RuntimeError, FileNotFoundError), match=message):
        load_checkpoint(tmp_path, model)
    assert_same(model.state_dict(), before)


def test_a_base_model_and_then_its_adapter(tmp_path):
    (plain := build()).save_pretrained(tmp_path / "base")
    model = lora(build(empty="accelerate"))
    load_checkpoint(tmp_path / "base", model)
    assert_same_logits(model, plain)

    trained = lora(plain, init_lora_weights=False)
    trained.save_pretrained(tmp_path / "adapter")
    load_checkpoint(tmp_path / "adapter", model)
    assert_same_logits(model, trained)
    for other, message in [(build(), "has none"), (lora(build(), lora_alpha=1), "lora_alpha=8")]:
        with pytest.raises(ValueError, match=message):
            load_checkpoint(tmp_path / "adapter", other)
    with pytest.raises(ValueError, match="Leave the optimizer out"):
        load_checkpoint(tmp_path / "base", model, torch.optim.SGD(model.parameters(), 1))


def token_loss(output, target):
    return nn.functional.cross_entropy(output.logits.flatten(0, 1), target.flatten())


def sgd_step(model):
    optimizer = torch.optim.SGD(model.parameters(), 1)
    if isinstance(model, DistributedPipe):
        model.train_step(input_ids=IDS, target=IDS, loss_fn=token_loss)
    else:
        token_loss(model(input_ids=IDS), IDS).backward()
    optimizer.step()


def there_and_back(folder, name, options):
    plain = getattr(transformers, MODELS[name][0]).from_pretrained(folder)
    pipe = DistributedPipe(build(name, "accelerate"), **options)
    with pytest.raises(RuntimeError, match="no values yet"):
        pipe.save_pretrained(folder)
    load_checkpoint(folder, pipe)
    sgd_step(pipe), sgd_step(plain)
    pipe.save_pretrained(folder)
    again, report = type(plain).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    assert_close(again.state_dict(), plain.state_dict())


def saved_keys(folder):
    return set(json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"])


@needs_pipelining
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"balance": [1, 1]}),
        ("mixtral", {"balance": [1, 1]}),
        ("bert", {"balance": [1, 1]}),
        ("llama", {"balance": [2], "data_parallel": 2, "shard": True}),
    ],
)
def test_ranks_train_a_folder_and_save_over_it(tmp_path, name, options):
    (plain := build(name)).save_pretrained(tmp_path / "sharded", max_shard_size="4KB")
    plain.save_pretrained(folder := tmp_path / "model")
    (folder / "tokenizer.json").write_text("mine")
    run_on(2, there_and_back, folder=folder, name=name, options=options)
    assert saved_keys(folder) == saved_keys(tmp_path / "sharded")
    others = {file.name for file in folder.iterdir() if not file.name.startswith("model-")}
    assert others - {"generation_config.json"} == {
        *("config.json", "model.safetensors.index.json", "tokenizer.json")
    }


def lora_there_and_back(folder):
    def start():
        pipe = DistributedPipe(lora(build(empty="meta")), [1, 1])
        load_checkpoint(folder / "base", pipe)
        return pipe

    sgd_step(pipe := start())
    pipe.save_pretrained(folder / "adapter")
    save_checkpoint(folder / "run", pipe, trainable_only=True)
    base = transformers.LlamaForCausalLM.from_pretrained(folder / "base")
    with torch.no_grad():
        untrained = base(input_ids=IDS).logits
        plain = peft.PeftModel.from_pretrained(base, folder / "adapter")
        assert not torch.allclose(plain(input_ids=IDS).logits, untrained)
        assert_same_logits(pipe, plain)
        for saved in ("adapter", "run"):
            load_checkpoint(folder / saved, pipe := start())
            assert_same_logits(pipe, plain)


@needs_pipelining
@pytest.mark.slow
def test_ranks_train_and_save_an_adapter(tmp_path):
    build().save_pretrained(tmp_path / "base")
    run_on(2, lora_there_and_back, folder=tmp_path)


def fail_to_save(folder):
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    expected = copy.deepcopy(model.state_dict())
    DistributedPipe(model, [1, 1]).save_pretrained(folder)
    before = sorted(folder.iterdir())

    other = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    other[1].register_buffer("table", torch.eye(2).to_sparse())
    with pytest.raises(ValueError, match="only dense tensors"):
        DistributedPipe(other, [1, 1]).save_pretrained(folder)
    dist.barrier()
    assert sorted(folder.iterdir()) == before
    load_checkpoint(folder, model := nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)))
    assert_same(model.state_dict(), expected)


@needs_pipelining
@pytest.mark.slow
def test_a_save_that_fails_on_one_rank_leaves_the_folder(tmp_path):
    run_on(2, fail_to_save, folder=tmp_path)
