"""Fine-tune distilgpt2 with LoRA on all GPUs at once, generate from it, and save the adapter.

It needs ``transformers`` and ``peft``, and downloads the model (350 MB) on its first run.
"""

import argparse

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from pipe_adapter import apply_pipeline, train_step

NAME = "distilbert/distilgpt2"
FACTS = {
    "A pipeline splits": " a model between its layers.",
    "Each stage runs": " on a device of its own.",
    "Micro-batches keep": " all devices busy.",
    "The gradients are": " those of the whole model.",
}


def main(steps, folder):
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    lora = LoraConfig(task_type="CAUSAL_LM", lora_alpha=32, fan_in_fan_out=True)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(NAME), lora)
    devices = None if torch.cuda.is_available() else ["cpu:0", "cpu:1"]
    apply_pipeline(model, devices=devices, chunks=2)

    texts = [start + end + tokenizer.eos_token for start, end in FACTS.items()]
    batch = tokenizer(texts, padding=True, return_tensors="pt").to(model.device)
    labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-3)
    model.train()
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(train_step(model, **batch, labels=labels))
        optimizer.step()
    print(f"loss: {losses[0]:.3f} -> {losses[-1]:.3f}")

    model.eval()
    prompts = tokenizer(list(FACTS), padding=True, padding_side="left", return_tensors="pt")
    tokens = model.generate(
        **prompts.to(model.device), max_new_tokens=8, pad_token_id=tokenizer.pad_token_id
    )
    print(*tokenizer.batch_decode(tokens, skip_special_tokens=True), sep="\n")
    if folder:
        model.save_pretrained(folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--save", metavar="FOLDER", help="where to write the adapter")
    options = parser.parse_args()
    main(options.steps, options.save)
