import copy
import json
import os
import pickle
import signal
from collections import OrderedDict
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.testing import assert_close

from pipe_adapter import (
    DistributedPipe,
    Pipe,
    convert_state_dict,
    full_optimizer_state_dict,
    full_state_dict,
    load_checkpoint,
    save_checkpoint,
)
from tests.distributed.models import (
    assert_same_state,
    batch,
    language_model,
    mlp,
    token_loss,
    tokens,
)
from tests.distributed.ranks import Ranks, needs_pipelining, on_ranks, run_on

pytestmark = [needs_pipelining, pytest.mark.slow]


def make_model(seed=0):
    """Named layers, a tied weight, a buffer, and a layer without parameters."""
    torch.manual_seed(seed)
    embed, first, _, head = language_model()
    first.register_buffer("mark", torch.randn(3))
    return nn.Sequential(OrderedDict(embed=embed, block=first, act=nn.Tanh(), head=head))


def adam(model, lr=0.01):
    parameters = list(model.parameters())
    groups = [{"params": [p for p in parameters if p.dim() == d]} for d in (2, 1)]
    return torch.optim.AdamW([groups[0], groups[1] | {"weight_decay": 0}], lr)


def train(model, optimizer, step):
    torch.manual_seed(step)
    x, y = tokens()
    if isinstance(model, DistributedPipe):
        x, y = (t.chunk(model.data_parallel)[model.replica] for t in (x, y))
        model.train_step(x, target=y, loss_fn=token_loss)
    else:
        token_loss(model(x), y).backward()
    optimizer.step()
    optimizer.zero_grad()


def trained(steps):
    plain = make_model()
    optimizer = adam(plain)
    for step in range(steps):
        train(plain, optimizer, step)
    return plain, optimizer


def resume(path, step, balance, **options):
    """Take one more step from the checkpoint, on a model that has no values until then."""
    with torch.device("meta"):
        model = make_model()
    pipe = DistributedPipe(model, balance, chunks=2, **options)
    optimizer = adam(pipe, lr=5)
    load_checkpoint(path, pipe, optimizer)
    train(pipe, optimizer, step)
    save_checkpoint(path, pipe, optimizer)

    plain, plain_optimizer = trained(step + 1)
    state, named = full_state_dict(pipe), full_optimizer_state_dict(pipe, optimizer)
    if dist.get_rank():
        assert state == named == {}
        return
    expected = full_optimizer_state_dict(plain, plain_optimizer)
    assert list(state) == list(plain.state_dict())
    assert state["embed.weight"] is state["head.weight"]
    assert_close(state, plain.state_dict())
    assert_close(named["state"], expected["state"])
    assert named["param_groups"] == expected["param_groups"]


def test_tensors_are_read_into_any_dtype_and_strides(tmp_path):
    save_checkpoint(tmp_path, *trained(1))
    run_on(2, resume, path=tmp_path, step=1, balance=[2, 2])
    model = make_model(1).double()
    weight = model.embed.weight
    weight.data = weight.data.t().contiguous().t()

    load_checkpoint(tmp_path, model)

    assert_close(model.state_dict(), trained(2)[0].double().state_dict(), rtol=1e-5, atol=1e-5)
    assert not weight.is_contiguous()


def test_a_run_moves_between_any_number_of_processes(tmp_path):
    save_checkpoint(tmp_path, *trained(1))
    layouts = [
        (4, {"balance": [1, 1, 1, 1]}),
        (2, {"balance": [3, 1]}),
        (4, {"balance": [2, 2], "data_parallel": 2, "shard": True}),
        (2, {"balance": [1, 1, 1, 1], "schedule": "interleaved"}),
        (4, {"balance": [1, 3], "data_parallel": 2}),
        (2, {"balance": [4], "data_parallel": 2, "shard": True}),
    ]
    for step, (size, options) in enumerate(layouts, 1):
        run_on(size, resume, path=tmp_path, step=step, **options)
        assert len(list(tmp_path.glob("data-*/tensors/*.distcp"))) == size
        for model in (make_model(1), Pipe(make_model(1), [1, 3], devices=["cpu", "cpu"])):
            optimizer = adam(model, lr=5)
            load_checkpoint(tmp_path, model, optimizer)
            train(model, optimizer, step + 1)
            assert_close(model.state_dict(), trained(step + 2)[0].state_dict())


@pytest.mark.parametrize("shard", [False, True])
@on_ranks(4)
def test_load_state_dict_takes_every_layout(shard):
    pipe = DistributedPipe(make_model(), [2, 2], data_parallel=2, shard=shard)
    for seed, layout in enumerate(["plain", "fairscale", "torchgpipe", "torch"], 1):
        plain = make_model(seed)
        balance = None if layout == "plain" else [3, 1]
        state = convert_state_dict(plain.state_dict(), to=layout, balance=balance, model=plain)
        assert tuple(pipe.load_state_dict(state)) == ([], [])
        assert_same_state(pipe, plain)
    pipe.load_state_dict(pipe.state_dict())
    assert_same_state(pipe, plain)


@on_ranks(2)
def test_a_meta_model_is_an_error_until_all_of_it_is_loaded(tmp_path):
    plain, (x, _) = make_model(), tokens()
    with torch.device("meta"):
        model = make_model()
    pipe = DistributedPipe(model, [2, 2])
    assert [model.embed.weight.is_meta, model.head.bias.is_meta] == [
        r != dist.get_rank() for r in (0, 1)
    ]
    state = plain.state_dict()
    bias = {"head.bias": state.pop("head.bias")}
    with pytest.raises(RuntimeError, match=r"Missing key.*head\.bias"):
        pipe.load_state_dict(state)
    assert pipe.load_state_dict(state, strict=False).missing_keys == ["head.bias"]
    for use in (lambda: pipe(x), lambda: save_checkpoint(tmp_path, pipe)):
        with pytest.raises(RuntimeError, match=r"meta device.*head\.bias"):
            use()
    pipe.load_state_dict(bias, strict=False)
    assert_close(pipe(x), plain(x))
    with pytest.raises(RuntimeError, match=r"Unexpected key.*other\.bias"):
        pipe.load_state_dict(state | bias | {"other.bias": x})


@on_ranks(2)
def test_a_load_that_fails_on_one_rank_changes_none(tmp_path):
    other, other_optimizer = trained(1)
    other.head.bias = nn.Parameter(torch.zeros(5))
    other_optimizer.param_groups[1]["params"][-1] = other.head.bias
    other_optimizer.state.popitem()
    if dist.get_rank() == 0:
        save_checkpoint(tmp_path, other, other_optimizer)
    dist.barrier()
    pipe = DistributedPipe(make_model(), [2, 2])
    optimizer = adam(pipe, lr=5)
    with pytest.raises(RuntimeError, match=r"size mismatch for head\.bias"):
        load_checkpoint(tmp_path, pipe, optimizer)
    assert_same_state(pipe, make_model())
    assert (optimizer.state, optimizer.param_groups[0]["lr"]) == ({}, 5)
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        load_checkpoint(tmp_path / "none", pipe)
    with pytest.raises(TypeError, match="Pass the pipe itself"):
        save_checkpoint(tmp_path, nn.ModuleList([pipe]))


def save_twice(path, trouble):
    pipe = DistributedPipe(make_model(), [2, 2])
    save_checkpoint(path, pipe)
    pipe.load_state_dict(make_model(1).state_dict())
    with pytest.raises(FileNotFoundError, match="file system that they share"):
        save_checkpoint(path.with_name(f"rank{dist.get_rank()}"), pipe)

    def fail(*args, **kwargs):
        if trouble == "full":
            raise OSError("No space left on device")
        os.kill(os.getpid(), signal.SIGKILL)

    victim = dist.get_rank() == (trouble != "rank 0 killed")
    with (
        mock.patch("torch.save", fail if victim else torch.save),
        pytest.raises((OSError, RuntimeError), match=r"No space left|killed"),
    ):
        save_checkpoint(path, pipe)


@pytest.mark.parametrize("trouble", ["full", "rank 0 killed", "rank 1 killed"])
def test_a_save_that_fails_leaves_the_previous_checkpoint_whole(trouble, tmp_path):
    with Ranks(2) as ranks:
        results = ranks.run(save_twice, path=tmp_path / "run", trouble=trouble)
    assert results.count(None) == (trouble != "full")
    model = make_model(2)
    load_checkpoint(tmp_path / "run", model)
    assert_close(model.state_dict(), make_model().state_dict())


def save_once(path):
    save_checkpoint(path, DistributedPipe(make_model(), [2, 2]))


def load_damaged(path):
    pipe = DistributedPipe(make_model(1), [2, 2])
    with pytest.raises(ValueError, match="does not match its checksum"):
        load_checkpoint(path, pipe)
    assert_same_state(pipe, make_model(1))


def test_damaged_files_are_reported(tmp_path):
    run_on(2, save_once, path=tmp_path)
    model = make_model(1)
    before = copy.deepcopy(model.state_dict())
    (part, _), (metadata,) = tmp_path.rglob("*.distcp"), tmp_path.rglob(".metadata")
    whole = part.read_bytes()
    part.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
    run_on(2, load_damaged, path=tmp_path)
    with pytest.raises(ValueError, match=r"damaged.*distcp does not match its checksum"):
        load_checkpoint(tmp_path, model)

    manifest = json.loads((tmp_path / "checkpoint.json").read_text())
    del manifest["crc32"]  # As the first release wrote it.
    (tmp_path / "checkpoint.json").write_text(json.dumps(manifest))
    for file, content, match in [
        (part, part.read_bytes()[:100], "tensors cannot be read"),
        (metadata, metadata.read_bytes()[:100], "metadata cannot be read"),
        (metadata, pickle.dumps(print), r"names builtins\.print"),
    ]:
        file.write_bytes(content)
        with pytest.raises(ValueError, match=f"damaged.*{match}"):
            load_checkpoint(tmp_path, model)
    assert_close(model.state_dict(), before)


@on_ranks(2)
def test_the_users_own_model_is_not_saved_half_trained():
    model = nn.ModuleDict({"body": mlp()})
    pipe = DistributedPipe(nn.Sequential(*model["body"]), [2, 2])
    model.state_dict()
    x, y = batch()
    pipe.train_step(x, target=y, loss_fn=nn.MSELoss())
    torch.optim.SGD(pipe.parameters(), 0.1).step()
    with pytest.raises(RuntimeError, match=r"body\.\d\.0\.weight is trained on another rank"):
        model.state_dict()
    if state := full_state_dict(pipe):
        model["body"].load_state_dict(state)
        assert_close(model["body"].state_dict(), state)
