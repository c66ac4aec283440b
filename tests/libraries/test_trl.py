"""TRL's trainers, which replace the model's ``forward`` with one that calls its backbone."""

from functools import partial

import pytest
import torch

from pipe_adapter import explain, trace
from tests.blocks import models
from tests.libraries.support import WORKERS, assert_same_weights, pipelined

trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
tokenizers, transformers = pytest.importorskip("tokenizers"), pytest.importorskip("transformers")

pytestmark = pytest.mark.slow

WHEN = ["before", "after"]


def tokenizer():
    words = ["<unk>", "<pad>", "<s>", "</s>", *map(str, range(4, models.VOCABULARY))]
    vocabulary = {word: number for number, word in enumerate(words)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<unk>"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="</s>"
    )


def dataset(*columns):
    def text(row, column):
        return "".join(f"{4 + (7 * row + 5 * column + i) % 30} " for i in range(2 + row % 3))

    rows = [{name: text(row, i) for i, name in enumerate(columns)} for row in range(16)]
    return datasets.Dataset.from_list(rows)


def reward(completion_ids, **_):
    return [float(sum(ids) % 5) for ids in completion_ids]


def varied(generate, *args, **kwargs):
    """Sampling would differ from the plain model's, and equal completions teach nothing."""
    sequences = generate(*args, **kwargs).clone()
    sequences[::2, -1] = 7
    return sequences


GREEDY = {"num_generations": 2, "max_completion_length": 3, "top_k": 1}
RECIPES = {
    "SFT": ("SFT", ["text"], {}, {}),
    "padding-free SFT": ("SFT", ["text"], {"padding_free": True, "max_length": None}, {}),
    "DPO": ("DPO", ["prompt", "chosen", "rejected"], {}, {}),
    "GRPO": ("GRPO", ["prompt"], GREEDY, {"reward_funcs": reward}),
}


def trained(recipe, folder, when=None, devices=WORKERS):
    """A model after two steps, with a pipeline applied ``when`` the trainer is built, if at all."""
    kind, columns, settings, arguments = RECIPES[recipe]
    # The hub's kernels would be downloaded, and do not know a simulated GPU.
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)
    if when == "before":
        pipelined(model, devices)
    config = getattr(trl, f"{kind}Config")(
        output_dir=str(folder),
        max_steps=2,
        per_device_train_batch_size=8,
        optim="sgd",
        learning_rate=0.1,
        use_cpu=True,
        bf16=False,
        report_to=[],
        save_strategy="no",
        dataloader_pin_memory=False,
        **settings,
    )
    trainer = getattr(trl, f"{kind}Trainer")(
        model,
        args=config,
        processing_class=tokenizer(),
        train_dataset=dataset(*columns),
        **arguments,
    )
    if when == "after":
        pipelined(model, devices)
    model.generate = partial(varied, model.generate)
    if when is None:
        trainer.train()
        return model
    with trace(model) as timeline:
        trainer.train()
    trained_apart = {span.microbatch for span in timeline.spans if span.kind == "backward"}
    assert len(trained_apart) > 1, str(explain(model))
    return model


def assert_trains_alike(recipe, folder, when, devices=WORKERS):
    (start := models.llama()).save_pretrained(folder)
    plain = trained(recipe, folder)
    assert not torch.allclose(plain.lm_head.weight, start.lm_head.weight, atol=1e-4)
    assert_same_weights(trained(recipe, folder, when, devices), plain)


@pytest.mark.parametrize("when", WHEN)
@pytest.mark.parametrize("recipe", RECIPES)
def test_training(recipe, when, tmp_path):
    assert_trains_alike(recipe, tmp_path, when)
