"""Fine-tune distilgpt2 over three stages, with its tied embedding and a padded batch.

It needs ``transformers``, and downloads the model (350 MB) on its first run.
"""

import argparse
import copy

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipe_adapter import apply_pipeline, train_step

NAME = "distilbert/distilgpt2"
TEXTS = [
    "A pipeline splits a model between its layers.",
    "Each stage runs on a device of its own, and passes its output on to the next one.",
    "Micro-batches keep them all busy.",
    "The gradients are those of the whole model.",
]


def padded_batch():
    """Token ids, their attention mask, and labels with -100 for the padding."""
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    return {**batch, "labels": batch.input_ids.masked_fill(batch.attention_mask == 0, -100)}


def main(steps):
    torch.manual_seed(0)
    batch = padded_batch()
    model = AutoModelForCausalLM.from_pretrained(NAME)
    original = copy.deepcopy(model)

    gpus = torch.cuda.device_count()
    devices = [stage * gpus // 3 if gpus else f"cpu:{stage}" for stage in range(3)]
    apply_pipeline(model, devices=devices, chunks=2)

    # Without dropout, both must compute the same.
    output, expected = model(**batch), original(**batch)
    output.loss.backward()
    expected.loss.backward()
    pairs = zip(model.parameters(), original.parameters(), strict=True)
    gradients = max((ours.grad.cpu() - theirs.grad).abs().max() for ours, theirs in pairs)
    logits = (output.logits - expected.logits).abs().max()
    print(f"largest logit difference from transformers: {logits:.1e}")
    print(f"largest gradient difference from transformers: {gradients:.1e}")

    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(train_step(model, **batch))
        optimizer.step()
    print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    main(parser.parse_args().steps)
