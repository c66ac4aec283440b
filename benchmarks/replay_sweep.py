"""Check ``DistributedPipe`` on every causal language model of transformers that shrinks by itself.

Each is compared with its plain copy on a padded batch: ``train_step`` twice with different shapes,
an evaluation, and greedy ``generate``.

    torchrun --standalone --nproc-per-node 3 benchmarks/replay_sweep.py [llama gpt2 ...]
"""

import argparse
import copy
import sys
import warnings
from collections import Counter
from collections.abc import Callable
from typing import Any

import shrunken
import torch
import torch.distributed as dist
import transformers
from sweep import agrees
from torch import Tensor, nn

from pipe_adapter import DistributedPipe, find_blocks

Batch = dict[str, Tensor]


def step(model: Any, batch: Batch) -> dict[str, Tensor]:
    losses = []
    for each in (batch, {name: value[:4, :6].clone() for name, value in batch.items()}):
        if isinstance(model, DistributedPipe):
            losses.append(model.train_step(**each))
        else:
            losses.append(model(**each).loss)
            losses[-1].backward()
    return {"losses": torch.stack(losses)}


@torch.no_grad()
def evaluate(model: nn.Module, batch: Batch) -> dict[str, Tensor]:
    output = model(**batch)
    return {"loss": output.loss, "logits": output.logits}


def generate(model: Any, batch: Batch) -> dict[str, Tensor]:
    given = {name: batch[name].flip(1) for name in ("input_ids", "attention_mask")}
    settings = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    output = model.generate(**given, max_new_tokens=3, **settings)
    return {"tokens": output.sequences, "logits": torch.stack(output.logits)}


def judge(check: Callable[..., Any], pipe: DistributedPipe, plain: nn.Module) -> str:
    """Empty if the two agree on this rank, or if the plain model cannot do this either."""
    try:
        expected = check(plain, shrunken.batch())
    except Exception:
        return ""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            found = check(pipe, shrunken.batch())
        except Exception as error:
            refused = "apply_pipeline" in str(error)
            return f"{'refused' if refused else 'error'} in {check.__name__}: {error!r:.300}"
    for name, parameter in pipe.named_parameters():
        if (gradient := plain.get_parameter(name).grad) is not None:
            expected[name] = gradient
        if parameter.grad is not None:
            found[name] = parameter.grad
    pipe.zero_grad()
    plain.zero_grad()
    said = [str(warning.message) for warning in caught if "micro-batch" in str(warning.message)]
    if agrees(found, expected):
        return ""
    return f"warned in {check.__name__}: {said[0]:.200}" if said else f"WRONG in {check.__name__}"


def on_any_rank(verdict: str) -> str:
    """A warning on the last rank, which has the loss, excuses the others' gradients."""
    verdicts: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(verdicts, verdict)
    return verdicts[-1] or max(verdicts)


def sweep(name: str) -> str:
    try:
        plain = shrunken.build(name)
    except ValueError as error:
        return f"skipped: {error!r:.150}"
    devices = ["cpu"] * dist.get_world_size()
    if len(find_blocks(plain)) < len(devices):
        return "skipped: it has fewer blocks than there are ranks"
    with torch.no_grad():  # One model keeps a tensor with a graph, which deepcopy refuses.
        plain(**shrunken.batch())
    try:
        pipe = DistributedPipe(copy.deepcopy(plain), devices=devices, chunks=3)
    except Exception as error:
        return f"error in DistributedPipe: {error!r:.300}"
    verdicts = [on_any_rank(judge(check, pipe, plain)) for check in (step, evaluate, generate)]
    return "; ".join(sorted(filter(None, verdicts))) or "right"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("families", nargs="*", help="model types; all by default")
    families = parser.parse_args().families or shrunken.names()
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    dist.init_process_group("gloo")
    report = print if dist.get_rank() == 0 else lambda *_, **__: None
    counts: Counter[str] = Counter()
    for name in families:
        verdict = sweep(name)
        counts[verdict.split()[0].rstrip(":")] += 1
        report(f"{name:32} {verdict}", flush=True)
    report(f"transformers {transformers.__version__}, torch {torch.__version__}: {dict(counts)}")
    dist.destroy_process_group()
    sys.exit(bool(counts["WRONG"]) or not counts["right"])


if __name__ == "__main__":
    main()
