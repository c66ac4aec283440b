"""Fine-tune a language model from its folder on several processes, none of which holds it whole.

    torchrun --standalone --nproc-per-node 2 examples/distributed_finetune.py runs/first

Kill it at any time and start it again: it goes on from its last checkpoint. At the end,
runs/first/model is a folder for ``from_pretrained``. It needs ``transformers``, and downloads
distilgpt2 (350 MB) unless --model names a folder.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from pipe_adapter import DistributedPipe, load_checkpoint, save_checkpoint

PROMPT = "A pipeline splits"
TEXTS = [
    "A pipeline splits a model between its blocks.",
    "Each stage runs in a process of its own, and passes its output on to the next one.",
    "Micro-batches keep them all busy.",
    "The gradients are those of the whole model.",
]


def report(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def main(output, model, steps, save_every, data_parallel, shard):
    torch.manual_seed(0)
    files = ["*.json", "*.txt", "model*.safetensors"]
    folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=files)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    tokenizer.pad_token = tokenizer.eos_token
    with torch.device("meta"):
        empty = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))

    pipe = DistributedPipe(empty, chunks=2, data_parallel=data_parallel, shard=shard)
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=2e-4)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.5, total_iters=steps)
    checkpoint, done = output / "checkpoint", 0
    if (checkpoint / "checkpoint.json").exists():
        run = load_checkpoint(checkpoint, pipe, optimizer)
        done = run["step"]
        scheduler.load_state_dict(run["scheduler"])
        torch.set_rng_state(run["generator"])  # It seeds every rank's dropout.
    else:
        load_checkpoint(folder, pipe)

    pipe.train()
    for step in range(done + 1, steps + 1):
        texts = TEXTS[pipe.replica :: data_parallel]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
        optimizer.zero_grad()
        loss = pipe.train_step(**batch, labels=labels)
        pipe.clip_grad_norm_(1.0)
        optimizer.step()
        scheduler.step()
        report(f"step {step}: loss {loss:.6f}")
        if step % save_every == 0:
            run = {"step": step, "scheduler": scheduler.state_dict()}
            run["generator"] = torch.get_rng_state()
            save_checkpoint(checkpoint, pipe, optimizer, extra=run)

    prompt = tokenizer(PROMPT, return_tensors="pt")
    tokens = pipe.eval().generate(**prompt, max_new_tokens=7, do_sample=False)
    report(f"generated: {tokenizer.decode(tokens[0])!r}")
    pipe.save_pretrained(output / "model")
    if dist.get_rank() == 0:
        tokenizer.save_pretrained(output / "model")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="a folder for the checkpoint and the result")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--save-every", type=int, default=5, metavar="STEPS")
    parser.add_argument("--data-parallel", type=int, default=1, choices=[1, 2, 4])
    parser.add_argument("--shard", action="store_true", help="use FSDP2 instead of DDP")
    main(**vars(parser.parse_args()))
