"""``apply_pipeline`` on the model families of transformers, each against its plain copy.

A fixed sample runs by default. This runs all that shrink, and prints what was not split::

    PIPE_ADAPTER_SWEEP=all pytest tests/libraries/test_sweep.py -s
"""

import copy
import functools
import os
from typing import NamedTuple

import pytest
import torch

from pipe_adapter import apply_pipeline, explain, find_blocks, train_step
from pipe_adapter.batch import tree

pytest.importorskip("transformers")
from tests.libraries import shrunken

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]

CHUNKS = 3
IS_COMPLETE = os.environ.get("PIPE_ADAPTER_SWEEP") == "all"
SAMPLE = {
    "causal": ["llama", "gpt2", "gemma3_text", "qwen3_moe", "mamba"],
    "masked": ["bert", "modernbert"],
    "seq2seq": ["t5", "bart", "fsmt"],
    "image_text": ["llava", "qwen2_5_vl"],
    "image": ["vit", "convnext"],
    "audio": ["wav2vec2"],
    "speech": ["whisper"],
}
FAMILIES = {kind: shrunken.families(kind) for kind in SAMPLE} if IS_COMPLETE else SAMPLE
FEWEST_SPLIT = {"causal": 165} if IS_COMPLETE else {"causal": 5, "masked": 2, "seq2seq": 2}


def gradients(model):
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad(set_to_none=True)
    return found


def call(model, batch):
    output = model(**batch)
    output.loss.backward()
    return output.loss, output.logits, gradients(model)


def step(model, batch):
    return train_step(model, **batch), gradients(model)


@torch.no_grad()
def cached(model, batch):
    ids = batch["input_ids"]
    output = model(input_ids=ids, use_cache=True)
    name = next(key for key in output if "cache" in key or key in ("past_key_values", "state"))
    return model(input_ids=ids[:, :1], use_cache=True, **{name: output[name]}).logits


def generate(model, batch):
    # BLIP writes to its prompt.
    inputs = {name: value.clone() for name, value in batch.items() if name != "labels"}
    if inputs.keys() == {"input_ids", "attention_mask"}:
        inputs = {name: value.flip(1) for name, value in inputs.items()}  # Padded on the left.
    return model.generate(**inputs, max_new_tokens=3, do_sample=False)


def agrees(ours, theirs):
    found, expected = ([t.detach().cpu() for t in tree.tensors(v)] for v in (ours, theirs))
    return [t.shape for t in found] == [t.shape for t in expected] and all(
        (a - b).abs().max() <= (1e-5 + 1e-3 * b.abs().max() if b.is_floating_point() else 0)
        for a, b in zip(found, expected, strict=True)
        if b.numel()
    )


def pipelined(plain):
    devices = [f"cpu:{index}" for index in range(min(3, len(find_blocks(plain))))]
    return apply_pipeline(copy.deepcopy(plain), devices=devices, chunks=CHUNKS)


def unless_it_fails(use, model, batch):
    """What the plain model gives, or None if it cannot do this."""
    try:
        torch.manual_seed(0)
        return use(model, batch)
    except Exception:
        return None


class Outcome(NamedTuple):
    faults: list[str]
    split: list[str] | None
    """Of a step with dropout in bfloat16; None if the plain model cannot train so."""
    reason: str | None


@functools.cache
def outcome_of(kind, family):
    """None if the family does not shrink."""
    try:
        plain, batch = shrunken.build(kind, family)
    except ValueError:
        return None
    model, in_bfloat16, faults = pipelined(plain), pipelined(plain).bfloat16().train(), []
    loss, _, gradient = first = call(plain, batch)
    expected = {call: first, step: (loss, gradient)} if agrees(call(plain, batch), first) else {}
    for use in (cached, generate) if kind == "causal" else (generate,):
        if expected and (result := unless_it_fails(use, plain, batch)) is not None:
            expected[use] = result
    for use, result in expected.items():
        try:
            if not agrees(use(model, batch), result):
                faults.append(f"{use.__name__} is wrong ({explain(model).reason})")
        except Exception as error:
            faults.append(f"{use.__name__} raises {error!r:.300}")

    batch = tree.map_tensors(lambda t: t.bfloat16() if t.is_floating_point() else t, batch)
    if unless_it_fails(call, plain.bfloat16().train(), batch) is None:
        return Outcome(faults, None, "the plain model does not train in bfloat16")
    try:
        train_step(in_bfloat16, **batch)
    except Exception as error:
        return Outcome([*faults, f"a step in bfloat16 raises {error!r:.300}"], [], None)
    return Outcome(faults, explain(in_bfloat16).split, explain(in_bfloat16).reason)


@pytest.mark.parametrize(("kind", "family"), [(k, f) for k in FAMILIES for f in FAMILIES[k]])
def test_the_results_are_the_plain_models(kind, family):
    outcome = outcome_of(kind, family)
    if outcome is None and IS_COMPLETE:
        pytest.skip("it does not shrink")
    assert outcome is not None, "it does not shrink"
    if outcome.reason or outcome.faults:
        print(f"\n{kind} {family}: {outcome}")
    assert not outcome.faults


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("kind", FAMILIES)
def test_models_stay_split_with_dropout_in_bfloat16(kind):
    outcomes = list(filter(None, (outcome_of(kind, family) for family in FAMILIES[kind])))
    whole = sum(each.split == [""] and not each.reason for each in outcomes)
    partly = sum(bool(each.split and each.reason) for each in outcomes)
    print(
        f"\n{kind}: {len(outcomes)} of {len(FAMILIES[kind])} shrink; "
        f"{whole} keep all their micro-batches, and {partly} are split in part"
    )
    assert whole >= FEWEST_SPLIT.get(kind, 0)
    assert whole + partly
