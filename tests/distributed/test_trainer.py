"""``PipelineTrainer`` on 2 ranks and on 2 x 2, against ``Trainer`` in one process."""

import contextlib
import dataclasses
import functools
import io
import os
import re
import subprocess
import sys
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import pipe_adapter
from tests.distributed.ranks import LOOPBACK, needs_pipelining, run_on
from tests.distributed.test_torchrun import EXAMPLES
from tests.huggingface.training import (
    RUNS,
    SAVING,
    Run,
    empty_model,
    llama,
    pad,
    peft,
    run_named,
    transformers,
    with_lora,
)

pytestmark = [needs_pipelining, pytest.mark.slow]

LAYOUTS = {
    "2": (2, {}),
    "2x2": (4, {"data_parallel": 2}),
    "2x2 sharded": (4, {"data_parallel": 2, "shard": True}),
}


def as_under_torchrun(body, arguments):
    """The ranks have a process group already. accelerate also wants these variables."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    variables = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    with mock.patch.dict(os.environ, variables, OMP_NUM_THREADS="1"), warnings.catch_warnings():
        warnings.simplefilter("ignore", pipe_adapter.NotSplitWarning)
        return body(**arguments)


def on(layout, body, **arguments):
    size, pipeline = LAYOUTS[layout]
    return run_on(size, as_under_torchrun, body=body, arguments=arguments | {"pipeline": pipeline})


@functools.cache
def expected(name):
    return run_named(name).expected()


def train(run, folder, pipeline, resume=None):
    return run.result(folder, pipeline, resume=resume)


WITHOUT_REPLICAS = ["metrics", "bfloat16", "checkpointing", "lora", "a coupled loss"]


@pytest.mark.parametrize(
    ("layout", "name"),
    [*(("2", name) for name in WITHOUT_REPLICAS), *(("2x2", name) for name in RUNS)],
)
def test_it_has_trainers_logs_weights_and_predictions(layout, name, tmp_path):
    first, *others = on(layout, train, run=run_named(name), folder=tmp_path)
    run_named(name).assert_same(first, expected(name))
    assert all(other["logs"] == first["logs"] for other in others)


@pytest.mark.parametrize("name", ["metrics", "lora on the last block", "own optimizer"])
def test_a_checkpoint_resumes_on_any_number_of_ranks(name, tmp_path):
    """Each run goes on from a checkpoint of the one before it, and the first and last are plain."""
    run = RUNS[name].with_args(**SAVING | {"save_steps": 1, "eval_strategy": "no"})
    whole = run.result(tmp_path / "0")
    for step, layout in enumerate(["2", "2x2 sharded", "2x2", {"balance": [1, 3]}, None], 1):
        folder, resume = tmp_path / str(step), tmp_path / str(step - 1) / f"checkpoint-{step}"
        if isinstance(layout, str):
            found = on(layout, train, run=run, folder=folder, resume=resume)[0]
        else:
            found = run.result(folder, layout, resume=resume)
        run.assert_same(found, whole, resumed=True)


def test_trainer_resumes_what_ranks_saved(tmp_path):
    run = RUNS["metrics"].with_args(**SAVING)
    on("2", train, run=run, folder=tmp_path)
    found = run.result(tmp_path / "plain", resume=tmp_path / "checkpoint-4")
    run.assert_same(found, expected("metrics"), resumed=True)


def test_dropout_resumes_on_the_same_ranks(tmp_path):
    run = Run(functools.partial(llama, attention_dropout=0.5), SAVING)
    whole = on("2", train, run=run, folder=tmp_path)[0]
    resume = tmp_path / "checkpoint-4"
    found = on("2", train, run=run, folder=tmp_path / "again", resume=resume)[0]
    run.assert_same(found, whole, resumed=True)


def tune_a_folder(folder, adapts, pipeline):
    model = empty_model(folder / "start")
    model = with_lora(model) if adapts else model
    # On a machine without GPUs, a script need not say use_cpu.
    run = Run(args={"use_cpu": False, "disable_tqdm": False})
    with contextlib.redirect_stderr(text := io.StringIO()), contextlib.redirect_stdout(text):
        trainer = run.trainer(folder / "run", pipeline, model=model)
        trainer.train()
    trainer.save_model(folder / "tuned")
    held = sum(parameter.numel() for parameter in trainer.model.parameters())
    return trainer.evaluate()["eval_loss"], held, text.getvalue()


@pytest.mark.parametrize(("layout", "adapts"), [("2", False), ("2x2", True)])
def test_from_a_folder_to_a_folder_with_one_ranks_logs(layout, adapts, tmp_path):
    torch.manual_seed(0)
    (start := llama()).save_pretrained(tmp_path / "start")
    before = Run().trainer(tmp_path, model=start).evaluate()["eval_loss"]
    losses, held, texts = zip(
        *on(layout, tune_a_folder, folder=tmp_path, adapts=adapts), strict=True
    )
    assert max(held) < 0.7 * start.num_parameters()
    assert "6/6" in texts[0] and "'loss'" in texts[0]
    assert not any("6/6" in text or "'loss'" in text for text in texts[1:])
    if adapts:
        tuned = peft.PeftModel.from_pretrained(start, tmp_path / "tuned")
    else:
        tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "tuned")
        assert losses[0] == pytest.approx(expected("metrics")["logs"][-2]["eval_loss"], rel=1e-5)
    after = Run().trainer(tmp_path, model=tuned).evaluate()["eval_loss"]
    assert losses[0] == pytest.approx(after, rel=1e-6)
    assert after != pytest.approx(before, rel=1e-5)


def pad_wrongly_after_rank_0(samples):
    return pad(samples if dist.get_rank() == 0 else samples[:1] * len(samples))


def test_all_ranks_use_the_batches_of_rank_0(tmp_path):
    run = RUNS["metrics"]
    run = dataclasses.replace(
        run, keywords=run.keywords | {"data_collator": pad_wrongly_after_rank_0}
    )
    run.assert_same(on("2x2", train, run=run, folder=tmp_path)[0], expected("metrics"))


def refuse(folder, pipeline):
    class Custom(pipe_adapter.PipelineTrainer):
        def compute_loss(self, *args, **kwargs):
            return 2 * super().compute_loss(*args, **kwargs)

    model = llama()
    keys = list(model.state_dict())
    for args in [
        {"auto_find_batch_size": True},
        {"save_on_each_node": True},
        {"bf16_full_eval": True},
        {"average_tokens_across_devices": False},
        {"train_sampling_strategy": "batch_rebalance"},
    ]:
        with pytest.raises(ValueError, match=f"cannot honour {next(iter(args))}="):
            Run(args=args).trainer(folder, pipeline, model=model)
    with pytest.raises(TypeError, match="Pass compute_loss_func"):
        Run().trainer(folder, pipeline, model=model, cls=Custom)
    with pytest.raises(ValueError, match="world size of 4"):
        Run().trainer(folder, {"balance": [2, 2]}, model=model)
    with pytest.raises(ValueError, match="has state already"):
        Run(optimizer=lambda m: torch.optim.Adagrad(m.parameters())).trainer(
            folder, {}, model=model
        )
    assert list(model.state_dict()) == keys
    Run().trainer(folder, pipeline, model=model)
    with pytest.raises(ValueError, match="another DistributedPipe"):
        Run().trainer(folder, pipeline, model=model)


def test_what_ranks_cannot_honour_is_an_error_at_construction(tmp_path):
    on("2x2", refuse, folder=tmp_path)


def test_the_example_runs_unchanged_under_python_and_torchrun(tmp_path):
    script, start = EXAMPLES / "trainer.py", tmp_path / "start"
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator([script.read_text()], 300)
    tokenizer.save_pretrained(start)
    settings = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0}
    settings |= dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(n_embd=16, n_head=2, n_layer=2, **settings)
    transformers.GPT2LMHeadModel(config).save_pretrained(start)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    environment = {**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    losses = []
    for name, launcher in {"python": [], "torchrun": torchrun}.items():
        command = [sys.executable, *launcher, script, tmp_path / name, "--model", start]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        [found] = re.findall(r"evaluation loss: (\S+) -> (\S+)", done.stdout)
        losses.append(tuple(map(float, found)))
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name / "model")
    assert losses[0][1] < losses[0][0]
    assert losses[1] == pytest.approx(losses[0], abs=2e-4)
