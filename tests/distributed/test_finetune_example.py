"""The fine-tuning example under torchrun, with a tiny model."""

import ast
import os
import re
import subprocess
import sys

import pytest

from tests.distributed.ranks import LOOPBACK, needs_pipelining
from tests.distributed.test_torchrun import EXAMPLES

pytestmark = [needs_pipelining, pytest.mark.slow]

SCRIPT = EXAMPLES / "distributed_finetune.py"
STEPS = 40


def run(*arguments, killed_at=None):
    """What the example prints, up to the line that starts with ``killed_at``."""
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [SCRIPT, f"--steps={STEPS}", "--save-every=2", *arguments]
    environment = {**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    output = ""
    with subprocess.Popen(command, env=environment, **options) as agent:
        try:
            for line in agent.stdout:
                output += line
                if killed_at and line.startswith(killed_at):
                    agent.terminate()
        finally:
            agent.terminate() if sys.exc_info()[0] else agent.wait()
    assert bool(agent.returncode) == bool(killed_at), output
    return output


def losses(output):
    return re.findall(r"step (\d+): loss (\S+)", output)


def test_it_resumes_with_the_same_losses_and_saves_a_folder_that_generates(tmp_path):
    transformers = pytest.importorskip("transformers")
    start = tmp_path / "start"
    tokenizer = transformers.GPT2Tokenizer().train_new_from_iterator([SCRIPT.read_text()], 300)
    tokenizer.save_pretrained(start)
    tokens = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(n_embd=16, n_head=2, n_layer=2, **tokens)  # With dropout.
    transformers.GPT2LMHeadModel(config).save_pretrained(start)

    whole = run(tmp_path / "whole", "--model", start)
    run(tmp_path / "killed", "--model", start, killed_at="step 5:")
    resumed = run(tmp_path / "killed", "--model", start)

    expected, found = losses(whole), losses(resumed)
    assert float(expected[-1][1]) < float(expected[0][1])
    assert 0 < len(found) <= STEPS - 4
    assert found == expected[-len(found) :]
    tuned = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "killed" / "model")
    prompt = tokenizer("A pipeline splits", return_tensors="pt")
    text = tokenizer.decode(tuned.generate(**prompt, max_new_tokens=7, do_sample=False)[0])
    assert text == ast.literal_eval(re.search("generated: (.*)", resumed)[1])
