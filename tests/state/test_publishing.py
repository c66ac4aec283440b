"""``save_pretrained`` on ranks, stopped at each of its file operations in turn."""

import itertools
import os
import shutil
import sys

import pytest
import torch
import torch.distributed as dist

from pipe_adapter import DistributedPipe, load_checkpoint
from tests.distributed.ranks import Ranks, needs_pipelining
from tests.state.test_pretrained import build, transformers

pytestmark = [needs_pipelining, pytest.mark.slow]

CHANGES = {"os.link", "os.mkdir", "os.remove", "os.rename", "os.rmdir"}
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
NEW_FILES = {"config.json", "generation_config.json", "model.safetensors.index.json", *SHARDS}


def seeded(seed, **changes):
    torch.manual_seed(seed)
    return build(**changes)


def which(folder, models):
    """The position of the model that the folder holds, for transformers and for us."""
    found, report = transformers.LlamaForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    load_checkpoint(folder, ours := type(found)(found.config))
    states = [{k: v.tolist() for k, v in m.state_dict().items()} for m in (found, ours, *models)]
    assert states[0] == states[1]
    return states[2:].index(states[0])


def stop_at_each_operation(root, start):
    # Another vocabulary, so that neither model's weights fit the other's configuration.
    models = [seeded(0, vocab_size=40), seeded(1)]
    pipe, first = DistributedPipe(seeded(1), [1, 1]), dist.get_rank() == 0
    if start.startswith("same shards"):
        DistributedPipe(seeded(0, vocab_size=40), [1, 1]).save_pretrained(root / "start")
    elif first:
        size = "4KB" if "more" in start else "1GB"
        models[0].save_pretrained(root / "start", max_shard_size=size)
    folder, killed, left = root / "model", root / "killed", -1

    def fail(event, args):
        nonlocal left
        if event == "os.link" and "no links" in start:
            raise PermissionError("this file system has no hard links")
        if event in CHANGES or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR)):
            left -= 1
            if left == -1:
                shutil.copytree(folder, killed)  # A kill would leave the folder as it is now.
                raise OSError("the disk failed")

    if first:
        sys.addaudithook(fail)
    outcomes = []
    for count in itertools.count():
        if first:
            shutil.rmtree(folder, ignore_errors=True)
            shutil.copytree(root / "start", folder)
        left = count
        try:
            pipe.save_pretrained(folder)
            saved = 1
        except OSError as error:
            assert "the disk failed" in str(error)
            saved = 0
        finished, left = [left >= 0], -1
        assert not first or which(folder, models) >= saved
        dist.broadcast_object_list(finished)
        if finished[0]:
            return outcomes, set(os.listdir(folder))
        if first:
            outcomes.append(which(killed, models))
        pipe.save_pretrained(killed)
        if first:
            assert set(os.listdir(killed)) == NEW_FILES
            shutil.rmtree(killed)


@pytest.mark.parametrize("start", ["one file", "more shards", "same shards, no links"])
def test_the_old_weights_or_the_new_always_load(tmp_path, start):
    with Ranks(2) as ranks:  # An audit hook stays in its process.
        [((outcomes, files),), _] = ranks.run(stop_at_each_operation, root=tmp_path, start=start)
    assert outcomes == sorted(outcomes) and outcomes.count(0) > 5 and outcomes.count(1) > 5
    assert files == NEW_FILES
    assert "transformers_weights" not in (tmp_path / "model" / "config.json").read_text()
