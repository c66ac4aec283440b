"""Fine-tune distilgpt2 on two processes, or on four as two replicas.

    torchrun --standalone --nproc-per-node 2 examples/distributed_gpt2.py
    torchrun --standalone --nproc-per-node 4 examples/distributed_gpt2.py --data-parallel 2

It needs ``transformers``, and downloads the model (350 MB) on its first run.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
from finetune_gpt2 import NAME, as_sequential, counted_tokens, next_token_loss, padded_batch
from transformers import AutoModelForCausalLM

from pipe_adapter import DistributedPipe, load_checkpoint, save_checkpoint


def report(text):
    if dist.get_rank() == 0:
        print(text, flush=True)


def main(steps, data_parallel, shard, folder):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(NAME)
    pipe = DistributedPipe(
        as_sequential(model), [6, 3], chunks=2, data_parallel=data_parallel, shard=shard
    )
    del model  # The pipe keeps this rank's layers; this frees the others.
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-4)
    if folder and (folder / "checkpoint.json").exists():
        load_checkpoint(folder, pipe, optimizer)

    # All ranks of a replica take the same rows.
    tokens, mask, labels = (rows.chunk(data_parallel)[pipe.replica] for rows in padded_batch())

    @torch.no_grad()
    def evaluate():
        return next_token_loss(pipe.eval()(tokens, attention_mask=mask), labels)

    report(f"before: loss {evaluate():.4f}")
    pipe.train()
    for step in range(steps):
        optimizer.zero_grad()
        loss = pipe.train_step(
            tokens,
            attention_mask=mask,
            target=labels,
            loss_fn=next_token_loss,
            loss_weight=counted_tokens,
        )
        norm = pipe.clip_grad_norm_(1.0)
        optimizer.step()
        report(f"step {step + 1}: loss {loss:.4f}, gradient norm {norm:.2f}")
    report(f"after: loss {evaluate():.4f}")

    if folder:
        save_checkpoint(folder, pipe, optimizer)
    dist.destroy_process_group()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--data-parallel", type=int, default=1, choices=[1, 2, 4])
    parser.add_argument("--shard", action="store_true", help="use FSDP2 instead of DDP")
    parser.add_argument("--folder", type=Path, help="resume from this checkpoint, and save to it")
    main(**vars(parser.parse_args()))
