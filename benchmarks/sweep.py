"""Check ``apply_pipeline`` on every causal language model of transformers that shrinks by itself.

Each is compared with its plain copy on a padded batch: a call with its gradients, ``train_step``,
a second call with the first one's cache, and greedy ``generate``.

    python benchmarks/sweep.py                    # on three CPU workers
    python benchmarks/sweep.py --simulated llama  # on simulated GPUs, from a checkout's root
"""

import argparse
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import shrunken
import torch
import transformers
from torch import Tensor, nn

from pipe_adapter import apply_pipeline, find_blocks, train_step
from pipe_adapter.batch import tree

Batch = dict[str, Tensor]


def gradients(model: nn.Module) -> dict[str, Tensor]:
    found = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
    model.zero_grad(set_to_none=True)
    return found


def call(model: nn.Module, batch: Batch, is_plain: bool) -> Any:
    output = model(**batch)
    output.loss.backward()
    return output.loss, output.logits, gradients(model)


def step(model: nn.Module, batch: Batch, is_plain: bool) -> Any:
    loss = model(**batch).loss if is_plain else train_step(model, **batch)
    if is_plain:
        loss.backward()
    return loss, gradients(model)


@torch.no_grad()
def cached(model: nn.Module, batch: Batch, is_plain: bool) -> Any:
    ids = batch["input_ids"]
    output = model(input_ids=ids, use_cache=True)
    name = next(key for key in output if "cache" in key or key in ("past_key_values", "state"))
    return model(input_ids=ids[:, :1], use_cache=True, **{name: output[name]}).logits


def generate(model: Any, batch: Batch, is_plain: bool) -> Any:
    ids, mask = (batch[name].flip(1) for name in ("input_ids", "attention_mask"))
    return model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=3, do_sample=False)


def agrees(ours: Any, theirs: Any) -> bool:
    found, expected = ([t.detach().cpu() for t in tree.tensors(v)] for v in (ours, theirs))
    return [t.shape for t in found] == [t.shape for t in expected] and all(
        (a - b).abs().max() <= (1e-5 + 1e-3 * b.abs().max() if b.is_floating_point() else 0)
        for a, b in zip(found, expected, strict=True)
        if b.numel()
    )


def judge(check: Callable[..., Any], model: nn.Module, plain: nn.Module, device: str) -> str:
    """Empty if the two agree, or if the plain model cannot do this either."""
    batch = shrunken.batch()
    try:
        expected = check(plain, tree.map_tensors(lambda t: t.to(device), batch), True)
    except Exception:
        return ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = check(model, tree.map_tensors(lambda t: t.to(device), batch), False)
        except Exception as error:
            return f"error in {check.__name__}: {error!r:.300}"
    if agrees(found, expected):
        return ""
    said = [str(warning.message) for warning in caught if "micro-batch" in str(warning.message)]
    return f"warned in {check.__name__}: {said[0]:.200}" if said else f"WRONG in {check.__name__}"


def sweep(name: str, devices: list[str]) -> str:
    try:
        plain = shrunken.build(name)
    except ValueError as error:
        return f"skipped: {error!r:.150}"
    model, first = shrunken.build(name), devices[0].replace("cpu:0", "cpu")
    try:
        if first != "cpu":  # The simulator lacks a few operators.
            call(plain.to(first), tree.map_tensors(lambda t: t.to(first), shrunken.batch()), True)
    except Exception as error:
        return f"skipped: the plain model fails on {first}: {error!r:.150}"
    try:
        apply_pipeline(model, devices=devices[: len(find_blocks(model)) or 1], chunks=3)
    except Exception as error:
        return f"error in apply_pipeline: {error!r:.300}"
    verdicts = [judge(check, model, plain, first) for check in (call, step, cached, generate)]
    return "; ".join(sorted(filter(None, verdicts))) or "right"  # The worst comes first.


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("families", nargs="*", help="model types; all by default")
    parser.add_argument("--simulated", action="store_true", help="use the tests' simulated GPUs")
    options = parser.parse_args()
    devices = [f"cpu:{index}" for index in range(3)]
    if options.simulated:
        sys.path.insert(0, ".")
        from tests import simgpu

        simgpu.install()
        devices = list(map(str, simgpu.DEVICES[:3]))
    torch.set_num_threads(1)
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    counts: Counter[str] = Counter()
    for name in options.families or shrunken.names():
        verdict = sweep(name, devices)
        counts[verdict.split()[0].rstrip(":")] += 1
        print(f"{name:32} {verdict}", flush=True)
    print(f"transformers {transformers.__version__}, torch {torch.__version__}: {dict(counts)}")
    sys.exit(bool(counts["WRONG"]) or counts["error"] > 2 or not counts["right"])


if __name__ == "__main__":
    main()
