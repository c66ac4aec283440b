"""Fine-tune distilgpt2 with ``PipelineTrainer``. The same script runs in one process or in several.

    python examples/trainer.py runs/first
    torchrun --standalone --nproc-per-node 2 examples/trainer.py runs/first
    torchrun --standalone --nproc-per-node 4 examples/trainer.py runs/first --data-parallel 2

Stop it and start it again in any of these ways: it goes on from its last checkpoint. At the end,
runs/first/model is a folder for ``from_pretrained``. It needs ``transformers`` and ``accelerate``,
and downloads distilgpt2 (350 MB) unless --model names a folder.
"""

import argparse
from pathlib import Path

import torch
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    TrainingArguments,
)
from transformers.trainer_utils import get_last_checkpoint

from pipe_adapter import PipelineTrainer

BATCH = 4
PARTS = ["embedding", "first block", "second block", "last block", "final norm", "head"]
TEXTS = [
    f"The {part} of a pipeline runs on stage {stage}, one micro-batch at a time."
    for part in PARTS
    for stage in ("zero", "one", "two", "three")
]


def main(output, model, steps, data_parallel):
    tokenizer = AutoTokenizer.from_pretrained(model)
    tokenizer.pad_token = tokenizer.eos_token
    rows = [tokenizer(text) for text in TEXTS]
    with torch.device("meta"):  # The trainer fills it, and each process reads only its own part.
        empty = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))

    args = TrainingArguments(
        output,
        max_steps=steps,
        per_device_train_batch_size=BATCH // data_parallel,
        per_device_eval_batch_size=BATCH // data_parallel,
        learning_rate=2e-4,
        logging_steps=2,
        save_steps=5,
        save_total_limit=1,
    )
    trainer = PipelineTrainer(
        empty,
        args,
        data_collator=DataCollatorForLanguageModeling(tokenizer, mlm=False),
        train_dataset=[row for index, row in enumerate(rows) if index % 5],
        eval_dataset=rows[::5],
        processing_class=tokenizer,
        pipeline={"chunks": 2, "data_parallel": data_parallel},
    )
    before = trainer.evaluate()["eval_loss"]
    trainer.train(resume_from_checkpoint=get_last_checkpoint(output))
    after = trainer.evaluate()["eval_loss"]
    trainer.save_model(Path(output, "model"))
    if trainer.is_world_process_zero():
        print(f"evaluation loss: {before:.4f} -> {after:.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", help="a folder for the checkpoints and the result")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--data-parallel", type=int, default=1, choices=[1, 2, 4])
    main(**vars(parser.parse_args()))
