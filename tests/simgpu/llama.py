"""A Llama of real size on simulated GPUs: ``apply_pipeline`` against accelerate's ``device_map``.

    python -m tests.simgpu.llama                        # every named row
    python -m tests.simgpu.llama step generate          # two of them
    python -m tests.simgpu.llama lora --chunks 1 2 4    # flags change a row
    python -m tests.simgpu.llama --model 1B --work forward call --shape 8x128 2x2048 --gpu T4

In a test, ``compare(ROWS["step"]).speedup`` is one row's figure.
"""

import argparse
import gc
import itertools
import re
import time
from dataclasses import dataclass, replace

import torch

from pipe_adapter import apply_pipeline, explain, train_step
from pipe_adapter.schedules import SCHEDULES
from tests import simgpu

_LLAMA_3 = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
MODELS = {
    "1B": _LLAMA_3
    | {"num_hidden_layers": 16, "hidden_size": 2048, "intermediate_size": 8192}
    | {"tie_word_embeddings": True},
    "8B": _LLAMA_3 | {"num_hidden_layers": 32, "hidden_size": 4096, "intermediate_size": 14336},
}
MODELS["1B-deep"] = MODELS["1B"] | {"num_hidden_layers": 32}
WORKS = {
    "forward": "a call without gradients",
    "call": "a call and backward",
    "step": "train_step, against device_map's call and backward",
    "generate": "greedy decoding",
}


@dataclass(frozen=True)
class Case:
    """What to measure. With ``chunks`` or ``schedule`` at None, the pipeline has its default."""

    model: str = "8B"
    tune: str = "full"
    work: str = "call"
    shape: tuple[int, int] = (8, 512)  # Rows and tokens. For generate, those of the prompt.
    gpu: str = "A100"
    gpus: int = 4
    new_tokens: int = 16
    schedule: str | None = None
    chunks: int | None = None
    shrink: int = 1  # Divides the layers and the vocabulary, which keeps the head's share.

    def __str__(self):
        words = [self.model, self.tune, self.work, "{}x{}".format(*self.shape)]
        words.append(f"on {self.gpus} {self.gpu}")
        words += [f"shrunk {self.shrink} times"] * (self.shrink > 1)
        words += [f"{self.new_tokens} new tokens"] * (self.work == "generate")
        return ", ".join(words + [f"{name}={value}" for name, value in self.options().items()])

    def options(self):
        given = {"schedule": self.schedule, "chunks": self.chunks}
        return {name: value for name, value in given.items() if value is not None}


ROWS = {
    "step": Case(work="step", shape=(8, 2048)),
    "call": Case(),
    "short-call": Case(shape=(8, 128)),
    "lora": Case(tune="lora", work="step", gpu="H100"),
    "generate": Case(work="generate"),
    "tied": Case(model="1B", work="forward", gpu="4090"),
    "interleaved-step": Case(work="step", shape=(8, 2048), schedule="interleaved"),
    "interleaved-call": Case(schedule="interleaved"),
}


@dataclass(frozen=True)
class Run:
    report: simgpu.Report
    peak_bytes: int  # On the fullest GPU, with the weights.

    def __str__(self):
        return f"{1e3 * self.report.makespan:.0f} ms and {self.peak_bytes / 2**30:.1f} GiB"


@dataclass(frozen=True)
class Comparison:
    device_map: Run
    pipeline: Run
    chunks: int

    @property
    def speedup(self):
        return self.device_map.report.makespan / self.pipeline.report.makespan


def compare(case, *, warm_ups=1, **options):
    """Measure ``case`` under accelerate's ``dispatch_model``, and then with ``apply_pipeline``.

    Args:
        case: One of ``ROWS``, or any other :class:`Case`.
        warm_ups: How often the pipeline does the work before it is measured.
        options: Further keywords for ``apply_pipeline``, such as ``balance``.
    """
    with simgpu.use_hardware(simgpu.GPUS[case.gpu]):
        model = dispatch(build(case), simgpu.DEVICES[: case.gpus])
        baseline = run(model, replace(case, work="call") if case.work == "step" else case)
        apply_pipeline(model, **case.options() | options)
        for _ in range(warm_ups):
            run(model, case)
        return Comparison(baseline, run(model, case), explain(model).chunks)


def build(case):
    """The model in bfloat16, on the meta device."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = MODELS[case.model]
    shrunk = {name: sizes[name] // case.shrink for name in ("num_hidden_layers", "vocab_size")}
    config = LlamaConfig(**sizes | shrunk, max_position_embeddings=1 << 17)
    with torch.device("meta"):
        model = LlamaForCausalLM(config).bfloat16()
    model.requires_grad_(case.tune == "full")
    if case.tune == "lora":
        from peft import LoraConfig, inject_adapter_in_model

        adapters = LoraConfig(r=16, target_modules="all-linear")
        inject_adapter_in_model(adapters, model, low_cpu_mem_usage=True)
    return model


def dispatch(model, devices):
    """Give each device about as many bytes, as ``from_pretrained(device_map="auto")`` does."""
    from accelerate import dispatch_model

    blocks = [f"model.layers.{index}" for index in range(model.config.num_hidden_layers)]
    share, placed, device_map = model.num_parameters() / len(devices), 0, {}
    for name in ["model.embed_tokens", *blocks]:
        size = sum(weight.numel() for weight in model.get_submodule(name).parameters())
        device_map[name] = devices[int((placed + size / 2) / share)]  # Where its middle falls.
        placed += size
    device_map["model.norm"] = device_map["model.rotary_emb"] = devices[-1]
    device_map["lm_head"] = devices[0 if model.config.tie_word_embeddings else -1]
    for name, device in device_map.items():
        model.get_submodule(name).to_empty(device=device)
    model.tie_weights()
    return dispatch_model(model, device_map, skip_keys="past_key_values")


def run(model, case):
    """Do the case's work once, from idle GPUs. Call it inside ``use_hardware``."""
    tokens = torch.randint(3, 1000, case.shape).to(simgpu.DEVICES[0])
    batch = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
    model.train(case.work in ("call", "step"))
    gc.collect()  # An earlier model would count towards the peak.
    for device in simgpu.DEVICES:
        torch.sim.reset_peak_memory_stats(device)
    with simgpu.measure() as report:
        match case.work:
            case "forward":
                with torch.no_grad():
                    model(**batch, use_cache=False)
            case "call":
                model(**batch, labels=tokens, use_cache=False).loss.backward()
            case "step":
                train_step(model, **batch, labels=tokens, use_cache=False)
            case "generate":
                limit = case.new_tokens
                model.generate(**batch, max_new_tokens=limit, do_sample=False, pad_token_id=0)
            case _:
                raise ValueError(f"work must be one of {list(WORKS)}, but it is {case.work!r}.")
    model.zero_grad()
    return Run(report, max(map(torch.sim.max_memory_allocated, simgpu.DEVICES)))


def _count(text):
    if not re.fullmatch(r"[1-9]\d*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _shape(text):
    if text.count("x") != 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not rows x tokens, such as 8x512")
    return tuple(map(_count, text.split("x")))


def parse_cases(arguments=None):
    """The cases that a command line asks for: each named row with each mix of the flags' values."""
    parser = argparse.ArgumentParser(
        prog="python -m tests.simgpu.llama",
        description=__doc__,
        formatter_class=argparse.RawTextHelpFormatter,
    )
    rows = "\n".join(f"{name}: {case}" for name, case in ROWS.items())
    parser.add_argument("rows", nargs="*", help=f"{rows}\nFlags alone change the row 'call'.")
    works = "\n".join(f"{name}: {meaning}" for name, meaning in WORKS.items())
    flags = {
        "--model": {"choices": MODELS},
        "--tune": {"choices": ["full", "lora"]},
        "--work": {"choices": WORKS, "help": works},
        "--shape": {"type": _shape, "help": "rows x tokens, such as 8x512"},
        "--gpu": {"choices": simgpu.GPUS},
        "--gpus": {"type": int, "choices": range(2, len(simgpu.DEVICES) + 1)},
        "--new-tokens": {"type": _count},
        "--schedule": {"choices": SCHEDULES},
        "--chunks": {"type": _count},
        "--shrink": {"type": int, "choices": [1, 2, 4], "help": "divides layers and vocabulary"},
    }
    for flag, settings in flags.items():
        parser.add_argument(flag, nargs="+", **settings)
    changes = {name: given for name, given in vars(parser.parse_args(arguments)).items() if given}
    names = changes.pop("rows", ["call"] if changes else list(ROWS))
    if unknown := [name for name in names if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}; choose from {', '.join(ROWS)}")
    return [
        replace(ROWS[name], **dict(zip(changes, values, strict=True)))
        for name in names
        for values in itertools.product(*changes.values())
    ]


def main():
    cases = parse_cases()
    simgpu.install()
    for case in cases:
        start = time.perf_counter()
        result = compare(case)
        print(
            f"{result.speedup:.2f}x  {case}: {result.pipeline} in {result.chunks} micro-batches, "
            f"against {result.device_map} (took {time.perf_counter() - start:.0f} s to simulate)",
            flush=True,
        )


if __name__ == "__main__":
    main()
