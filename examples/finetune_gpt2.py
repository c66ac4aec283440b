"""Fine-tune distilgpt2 over three stages, with its tied embedding and a padded batch.

It needs ``transformers``, and downloads the model (350 MB) on its first run.
"""

import argparse
import copy

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipe_adapter import Pipe, generate_square_subsequent_mask

NAME = "distilbert/distilgpt2"
TEXTS = [
    "A pipeline splits a model between its layers.",
    "Each stage runs on a device of its own, and passes its output on to the next one.",
    "Micro-batches keep them all busy.",
    "The gradients are those of the whole model.",
]


class Embeddings(nn.Module):
    def __init__(self, gpt2):
        super().__init__()
        self.wte, self.wpe, self.drop = gpt2.wte, gpt2.wpe, gpt2.drop

    def forward(self, tokens):
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.drop(self.wte(tokens) + self.wpe(positions))


class Block(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.block = block

    def forward(self, hidden, attention_mask=None):
        mask = generate_square_subsequent_mask(hidden.shape[1], hidden.device, hidden.dtype)
        mask = mask.expand(len(hidden), 1, -1, -1)
        if attention_mask is not None:
            padding = attention_mask[:, None, None, :] == 0
            mask = mask.masked_fill(padding, torch.finfo(mask.dtype).min)
        output = self.block(hidden, attention_mask=mask)
        return output[0] if isinstance(output, tuple) else output


def as_sequential(model):
    """The nine layers of distilgpt2, sharing its parameters. They take ``attention_mask``."""
    gpt2 = model.transformer
    layers = nn.Sequential(Embeddings(gpt2), *map(Block, gpt2.h), gpt2.ln_f, model.lm_head)
    return layers.train(model.training)


def next_token_loss(logits, labels):
    targets = labels[:, 1:].flatten().to(logits.device)
    return nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets)


def counted_tokens(labels):
    return (labels[:, 1:] != -100).sum()


def padded_batch():
    """Token ids, their attention mask, and labels with -100 for the padding."""
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    tokens, mask = batch["input_ids"], batch["attention_mask"]
    return tokens, mask, tokens.masked_fill(mask == 0, -100)


def main(steps):
    torch.manual_seed(0)
    tokens, mask, labels = padded_batch()
    model = AutoModelForCausalLM.from_pretrained(NAME)
    original = copy.deepcopy(model)

    gpus = torch.cuda.device_count()
    devices = [stage * gpus // 3 if gpus else f"cpu:{stage}" for stage in range(3)]
    pipe = Pipe(as_sequential(model), balance=[4, 3, 2], devices=devices, chunks=2)
    print(pipe)

    # Without dropout, both must compute the same.
    expected = original(tokens, attention_mask=mask, labels=labels)
    expected.loss.backward()
    logits = pipe(tokens, attention_mask=mask)
    next_token_loss(logits, labels).backward()
    pairs = zip(model.parameters(), original.parameters(), strict=True)
    gradients = max((ours.grad.cpu() - theirs.grad).abs().max() for ours, theirs in pairs)
    outputs = (logits.cpu() - expected.logits)[mask.bool()].abs().max()
    print(f"largest logit difference from transformers: {outputs:.1e}")
    print(f"largest gradient difference from transformers: {gradients:.1e}")

    pipe.train()
    optimizer = torch.optim.AdamW(pipe.parameters(), lr=1e-4)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = pipe.train_step(
            tokens,
            attention_mask=mask,
            target=labels,
            loss_fn=next_token_loss,
            loss_weight=counted_tokens,
        )
        optimizer.step()
        losses.append(loss.item())
    print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    main(parser.parse_args().steps)
