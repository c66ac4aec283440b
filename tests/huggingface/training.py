"""Small training runs, which ``Trainer`` and ``PipelineTrainer`` must agree on."""

import dataclasses
import tempfile
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_flatten

transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

SIZES = {"vocab_size": 32, "hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def llama(**options):
    config = transformers.LlamaConfig(
        **SIZES, intermediate_size=24, tie_word_embeddings=True, **options
    )
    return transformers.LlamaForCausalLM(config)


def with_lora(model, **options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options)
    return peft.get_peft_model(model, config)


def lora(**options):
    return with_lora(llama(), init_lora_weights=False, **options)


def bert(head):
    config = transformers.BertConfig(**SIZES, **NO_DROPOUT, intermediate_size=24, num_labels=32)
    return getattr(transformers, f"BertFor{head}Classification")(config)


def t5():
    sizes = {"vocab_size": 32, "d_model": 16, "d_kv": 8, "d_ff": 24, "num_layers": 2}
    config = transformers.T5Config(**sizes, num_heads=2, dropout_rate=0.0, decoder_start_token_id=0)
    return transformers.T5ForConditionalGeneration(config)


class Plain(torch.nn.Module):
    """It is no model of transformers, and returns a tuple."""

    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(32, 32)
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(4))

    def forward(self, input_ids, attention_mask, labels):
        hidden = self.embedding(input_ids)
        for block in self.blocks:
            hidden = block(hidden.tanh())
        return F.cross_entropy(hidden.flatten(0, 1), labels.flatten()), hidden


def rows(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 10, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(1, 32, (n,), generator=generator)} for n in lengths]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return iter(rows(self.count))


def pad(samples):
    ids = torch.nn.utils.rnn.pad_sequence([s["input_ids"] for s in samples], batch_first=True)
    labels = ids.masked_fill(ids == 0, -100)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": labels}


def pad_with_a_class(samples):
    batch = pad(samples)
    return batch | {"labels": batch["labels"][:, 0]}


def metrics(prediction):
    labelled = prediction.label_ids != -100
    return {"logit": prediction.predictions[labelled].mean(), "labels": labelled.sum()}


def summed_loss(output, labels, num_items_in_batch):
    logits, labels = output.logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()
    return F.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch


def contrastive_loss(output, labels, num_items_in_batch):
    first, second = output.logits[:, 0], output.logits[:, 1]
    return F.cross_entropy(first @ second.T, torch.arange(len(labels)))


def own_optimizer(model):
    parameters = list(model.parameters())[::-1]
    groups = [{"params": parameters[:5], "lr": 0.01}, {"params": parameters[5:]}]
    return torch.optim.SGD(groups, lr=0.1, momentum=0.9)


@dataclass
class Run:
    model: object = llama
    args: dict = field(default_factory=dict)
    keywords: dict = field(default_factory=dict)
    optimizer: object = None
    tolerance: float = 2e-5

    def with_args(self, **args):
        return dataclasses.replace(self, args=self.args | args)

    def trainer(self, folder, pipeline=None, *, model=None, cls=None):
        """``Trainer`` without ``pipeline``. The global batch has 4 rows; the last one has 1."""
        from pipe_adapter import PipelineTrainer

        torch.manual_seed(0)
        model = self.model() if model is None else model
        size = 4 // (pipeline or {}).get("data_parallel", 1)
        args = {
            "per_device_train_batch_size": size,
            "per_device_eval_batch_size": size,
            "gradient_accumulation_steps": 2,
            "num_train_epochs": 2,
            "optim": "adamw_torch",
            "learning_rate": 1e-2,
            "adam_epsilon": 1e-3,  # A smaller one magnifies the rounding of tiny gradients.
            "weight_decay": 0.1,
            "max_grad_norm": 0.5,
            "lr_scheduler_type": "cosine",
            "warmup_steps": 1,
            "logging_steps": 1,
            "eval_strategy": "epoch",
            "save_strategy": "no",
            "include_num_input_tokens_seen": "all",
            "disable_tqdm": True,
            "use_cpu": True,
        }
        keywords = {"train_dataset": rows(17), "eval_dataset": rows(7, 1), "data_collator": pad}
        keywords |= self.keywords
        if self.optimizer:
            keywords["optimizers"] = self.optimizer(model), None
        if pipeline is not None:
            keywords["pipeline"] = pipeline
        cls = cls or (transformers.Trainer if pipeline is None else PipelineTrainer)
        return cls(model, transformers.TrainingArguments(folder, **args | self.args), **keywords)

    def result(self, folder, pipeline=None, *, resume=None, **options):
        from pipe_adapter import full_state_dict

        trainer = self.trainer(folder, pipeline, **options)
        trainer.train(resume and str(resume))
        timings = ("runtime", "per_second", "preparation_time")
        logs = [
            {key: value for key, value in entry.items() if not key.endswith(timings)}
            for entry in trainer.state.log_history
        ]
        weights = full_state_dict(getattr(trainer, "pipe", trainer.model))
        return {
            "logs": logs,
            "weights": {key: value.numpy() for key, value in weights.items()},
            "predictions": trainer.predict(rows(7, 1)).predictions,
        }

    def expected(self):
        with tempfile.TemporaryDirectory() as folder:
            return self.result(folder)

    def assert_same(self, found, expected, *, resumed=False):
        close = partial(np.testing.assert_allclose, rtol=self.tolerance, atol=self.tolerance)
        logs = zip(found["logs"], expected["logs"], strict=True)
        for entry, wanted in list(logs)[: -1 if resumed else None]:  # The last is a run's mean.
            assert entry == pytest.approx(wanted, rel=self.tolerance, abs=self.tolerance)
        assert found["weights"].keys() == expected["weights"].keys()
        for key, value in expected["weights"].items():
            close(found["weights"][key], value, err_msg=key)
        for pair in zip(
            *(tree_flatten(r["predictions"])[0] for r in (found, expected)), strict=True
        ):
            close(*pair)


def early_stopping():
    args = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    args |= {"load_best_model_at_end": True, "metric_for_best_model": "loss", "warmup_steps": 0}
    args |= {"save_total_limit": 1, "learning_rate": 0.05, "num_train_epochs": 4}
    return Run(args=args, keywords={"callbacks": [transformers.EarlyStoppingCallback(2)]})


SAVING = {"save_strategy": "steps", "save_steps": 2}
BEST = {"load_best_model_at_end": True, "eval_steps": 3}
PLATEAU = {"lr_scheduler_type": "reduce_lr_on_plateau", "lr_scheduler_kwargs": {"patience": 0}}
RUNS = {
    "metrics": Run(keywords={"compute_metrics": metrics}),
    "bfloat16": Run(args={"bf16": True}, tolerance=2e-2),
    "bfloat16, smoothed": Run(args={"bf16": True, "label_smoothing_factor": 0.1}, tolerance=2e-2),
    "checkpointing": Run(args={"activation_checkpointing": True, "max_grad_norm": 0}),
    "lora": Run(lora, {"activation_checkpointing": True}),
    "lora on the last block": Run(partial(lora, layers_to_transform=[3]), SAVING),
    "label smoothing": Run(args={"label_smoothing_factor": 0.1}),
    "a summed loss": Run(keywords={"compute_loss_func": summed_loss}),
    "a coupled loss": Run(
        args={"dataloader_drop_last": True}, keywords={"compute_loss_func": contrastive_loss}
    ),
    "a mean over tokens": Run(partial(bert, "Token")),
    "a mean over rows": Run(partial(bert, "Sequence"), {}, {"data_collator": pad_with_a_class}),
    "an encoder and a decoder": Run(t5),
    "a plain module": Run(Plain, SAVING | {"save_steps": 3, "eval_strategy": "steps"} | BEST),
    "a plateau": Run(args=PLATEAU | {"metric_for_best_model": "loss", "eval_strategy": "steps"}),
    "grouped by length": Run(args={"train_sampling_strategy": "group_by_length"}),
    "a stream": Run(args={"max_steps": 4}, keywords={"train_dataset": Stream(24)}),
    "own optimizer": Run(optimizer=own_optimizer),
    "early stopping": early_stopping,
}


def run_named(name):
    return RUNS[name]() if callable(RUNS[name]) else RUNS[name]


def empty_model(folder):
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            transformers.AutoConfig.from_pretrained(folder)
        )
