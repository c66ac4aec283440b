"""transformers' own features, peft, Trainer and Lightning, on a pipelined model."""

import copy

import pytest
import torch

from pipe_adapter import (
    NotSplitWarning,
    apply_pipeline,
    explain,
    remove_pipeline,
    trace,
    train_step,
)
from tests.blocks import models
from tests.blocks.models import assert_near, pipelined, take_gradients, text_batch
from tests.support import WORKER_EACH, assert_same_bits

transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("error::pipe_adapter.NotSplitWarning")
TWO = WORKER_EACH[:2]


def test_hidden_states_attentions_and_tuples():
    model, plain = pipelined(models.llama(attn_implementation="eager"), TWO)
    batch = text_batch() | {"output_hidden_states": True, "output_attentions": True}
    batch |= {"return_dict": False, "use_cache": False}
    for _ in range(2):  # The first call installs transformers' hooks.
        assert_near(model(**batch), plain(**batch))


def test_a_setting_that_forward_changes_for_a_while_is_put_back():
    model, plain = pipelined(models.llama(), TWO)
    batch = text_batch() | {"is_causal": False}
    with pytest.warns(NotSplitWarning, match="changes config.is_causal"):
        assert_near(model(**batch).logits, plain(**batch).logits)
    assert model.config.to_dict() == plain.config.to_dict()


def test_a_balancing_loss_is_the_whole_batchs():
    model, plain = pipelined(models.mixtral(), TWO)
    with pytest.warns(NotSplitWarning, match="holds the activations"):
        models.assert_trains_alike(model, plain, text_batch() | {"output_router_logits": True})
    assert explain(model).split == ["model"]


def test_save_pretrained(tmp_path):
    model, plain = pipelined(models.qwen(), TWO)
    model.save_pretrained(tmp_path)
    assert_same_bits(type(plain).from_pretrained(tmp_path).state_dict(), plain.state_dict())


@pytest.mark.parametrize("own_cache", [False, True])
@torch.no_grad()
def test_a_decoding_loop_of_ones_own(own_cache):
    def decode(model):
        ids, mask = prompts["input_ids"], prompts["attention_mask"]
        cache, found = transformers.DynamicCache() if own_cache else None, []
        for _ in range(3):
            output = model(ids, attention_mask=mask, past_key_values=cache)
            cache = cache if own_cache else output.past_key_values
            found.append(output.logits[:, -1])
            ids, mask = found[-1].argmax(-1, keepdim=True), torch.cat([mask, mask[:, -1:]], 1)
        return found

    prompts = models.prompts("llama")
    assert_near(*map(decode, pipelined(models.llama().eval(), TWO)))


def test_sampling_repeats_and_rows_differ():
    model, _ = pipelined(models.llama().eval(), TWO)

    def sample(seed):
        torch.manual_seed(seed)
        return model.generate(torch.full((4, 2), 5), do_sample=True, min_length=9, max_length=9)

    assert sample(0).tolist() == sample(0).tolist() != sample(1).tolist()
    assert len(sample(0).unique(dim=0)) == 4


@pytest.mark.parametrize("padded", [False, True])
def test_generate_with_no_mask_is_split(padded):
    model, plain = pipelined(models.llama().eval(), TWO)
    ids = models.prompts("llama")["input_ids"].clamp(min=1 if padded else 4)
    ours, theirs = (each.generate(ids, max_new_tokens=3) for each in (model, plain))
    assert (ours.tolist(), explain(model).split) == (theirs.tolist(), [""])


def test_generate_with_more_than_sequences():
    model, plain = pipelined(models.llama().eval(), TWO)
    batch = models.prompts("llama") | {"return_dict_in_generate": True, "output_scores": True}
    ours, theirs = (each.generate(**batch, max_new_tokens=3) for each in (model, plain))
    assert_near((ours.sequences, ours.scores), (theirs.sequences, theirs.scores))


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_repeats_dropout(reentrant):
    assert_checkpointing_agrees(reentrant, TWO)


def assert_checkpointing_agrees(reentrant, devices):
    model, _ = pipelined(models.gpt2(dropout=0.3), devices)
    batch, found = text_batch(), []
    for _ in range(2):
        torch.manual_seed(0)
        model(**batch).loss.backward()
        train_step(model, **batch)
        found.append(take_gradients(model))
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_near(*found)


def with_lora(model):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(
        r=2, task_type="CAUSAL_LM", init_lora_weights=False, modules_to_save=["lm_head"]
    )
    return peft.get_peft_model(model, config)


def lora_pair(first, devices):
    base = models.llama()
    plain = with_lora(copy.deepcopy(base))
    if first == "lora":
        return apply_pipeline(with_lora(base), devices=devices, checkpoint="always"), plain
    return with_lora(apply_pipeline(base, devices=devices, checkpoint="always")), plain


@pytest.mark.parametrize("first", ["lora", "pipeline"])
def test_lora(first, tmp_path):
    model, plain = lora_pair(first, TWO)
    models.assert_trains_alike(model, plain, text_batch())
    prompts = models.prompts("llama") | {"max_new_tokens": 3}
    with trace(model) as timeline:
        assert model.generate(**prompts).tolist() == plain.generate(**prompts).tolist()
    assert len({span.microbatch for span in timeline.spans}) == 2

    for name, each in (("ours", model), ("theirs", plain)):
        each.save_pretrained(tmp_path / name)
    ours, theirs = (path.read_bytes() for path in tmp_path.glob("*/adapter_model.safetensors"))
    assert ours == theirs
    merged = model.merge_and_unload()
    remove_pipeline(merged)
    assert_near(merged(prompts["input_ids"]).logits, plain(prompts["input_ids"]).logits)


def rows_of(batch):
    return [{name: value[row] for name, value in batch.items()} for row in range(8)]


@pytest.mark.slow
def test_trainer(tmp_path):
    assert_trainer_agrees(tmp_path, TWO)


def assert_trainer_agrees(tmp_path, devices):
    pytest.importorskip("accelerate")
    rows = [row | {"unused": 0} for row in rows_of(text_batch(rows=8))]
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        max_steps=2,
        optim="sgd",
        learning_rate=0.5,
        use_cpu=True,
        report_to=[],
    )
    results = []
    for model in pipelined(models.llama(), devices):
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        loss = trainer.train().training_loss
        results.append((loss, trainer.evaluate(rows)["eval_loss"], model.state_dict()))
    assert_near(*results)


@pytest.mark.slow
def test_lightning():
    lightning = pytest.importorskip("lightning")

    class Tuning(lightning.LightningModule):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.5)

    loader = torch.utils.data.DataLoader(rows_of(text_batch(rows=8)), batch_size=4)
    pair = pipelined(models.llama(), TWO)
    for model in pair:
        lightning.Trainer(accelerator="cpu", max_steps=2, barebones=True).fit(Tuning(model), loader)
    assert_near(*(model.state_dict() for model in pair))


def test_offloading_to_the_disk_is_refused(tmp_path):
    accelerate = pytest.importorskip("accelerate")
    device_map = {"model": "cpu", "lm_head": "disk"}
    model = accelerate.dispatch_model(models.llama(), device_map, offload_dir=tmp_path)
    with pytest.raises(ValueError, match="offloads lm_head"):
        apply_pipeline(model, devices=TWO)
    assert model(**text_batch()).loss.isfinite()
