"""What the release wrote opens whole, and works as it did."""

import copy
import json
import pickle
import shutil

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from pipe_adapter import (
    Pipe,
    Plan,
    compat,
    full_optimizer_state_dict,
    full_state_dict,
    load_checkpoint,
    save_checkpoint,
)
from tests.release import FILES, models, needs_torch, stored, surface

X = models.wave(8, 4)


@pytest.fixture(scope="module")
def pipes():
    return stored("pipes.pt")


def on_microbatches(plain):
    return torch.cat([plain(piece) for piece in X.chunk(2)])


def gradients(model):
    return [parameter.grad for parameter in model.parameters()]


@pytest.mark.parametrize("state", ["new", "used"])
@pytest.mark.parametrize("name", models.PIPES)
def test_pickled_pipe(pipes, name, state, tmp_path):
    saved = pipes[name][state]
    pipe, plain = saved["pipe"], models.PIPES[name][0]()
    assert type(pipe) is type(models.PIPES[name][1](copy.deepcopy(plain)))
    assert {key: getattr(pipe, key) for key in saved["settings"]} == saved["settings"]
    assert list(pipe.state_dict()) == saved["keys"]
    assert_close(full_state_dict(pipe), saved["weights"], rtol=0, atol=0)
    assert len(pipe) == len(list(pipe)) == len(plain)
    assert len(pipe.partitions) == len(pipe.balance)
    assert type(pipe).__name__ in repr(pipe)

    plain.load_state_dict(saved["weights"])
    target = models.wave(8, 4, phase=2)
    expected = on_microbatches(plain)
    nn.MSELoss()(expected, target).backward()
    for each in (copy.deepcopy(pipe), pickle.loads(pickle.dumps(pipe)), pipe):
        each.zero_grad()
        with each.trace() as trace:
            output = models.output_of(each, X)
        nn.MSELoss()(output, target).backward()
        assert trace.spans
        assert_close(output, expected)
        assert_close(gradients(each), gradients(plain))
        each.zero_grad()
        each.train_step(X, target=target, loss_fn=nn.MSELoss())
        assert_close(gradients(each), gradients(plain))

    save_checkpoint(tmp_path, pipe, saved.get("optimizer"))
    load_checkpoint(tmp_path, plain)
    assert_close(models.output_of(pipe.eval(), X), plain.eval()(X))


def test_other_pickled_objects():
    saved = stored("others.pt")
    for name in models.other_objects():
        plain = models.skipping() if name == "skipping" else models.mlp()
        assert_close(saved[name](X), plain(X))
    assert Pipe(saved["converted"]).devices == [torch.device(d) for d in models.TWO_WORKERS]
    pipe = Pipe(saved["skipping"], [3, 4], devices=models.TWO_WORKERS, chunks=2)
    assert_close(pipe(X), models.skipping()(X))
    assert_close(compat.TorchPipe(saved["partitioned"], 2)(X).local_value(), models.mlp()(X))

    shapes = []
    pipe = Pipe(nn.Sequential(nn.Identity()), [1], devices=["cpu"], chunks=2)
    pipe[0].register_forward_hook(
        lambda _, inputs, output: shapes.append([t.shape for t in output])
    )
    pipe((saved["Chunk"], saved["NoChunk"]))
    assert shapes == [[(8, 2), (8, 4)]] * 2


@pytest.mark.parametrize(
    "name", ["checkpoint", pytest.param("ranks-checkpoint", marks=needs_torch(2, 10))]
)
@pytest.mark.parametrize("balance", [None, [1, 1, 2]])
def test_checkpoint(name, balance, tmp_path):
    plain = models.normed()
    plain_optimizer = models.adam(plain)
    models.train(plain, plain_optimizer)

    model = models.normed()
    model = Pipe(model, balance, devices=["cpu"] * 3) if balance else model
    optimizer = torch.optim.Adam(model.parameters(), lr=1.0)
    folder = shutil.copytree(FILES / name, tmp_path / "run")
    assert load_checkpoint(folder, model, optimizer) is None
    assert optimizer.param_groups[0]["lr"] == 0.01
    assert_close(full_state_dict(model), plain.state_dict())
    assert_close(
        full_optimizer_state_dict(model, optimizer)["state"],
        full_optimizer_state_dict(plain, plain_optimizer)["state"],
    )
    save_checkpoint(folder, model, optimizer)  # A resumed run saves over it.
    load_checkpoint(folder, plain, plain_optimizer)


def test_converted_safetensors(tmp_path):
    pytest.importorskip("safetensors", "0.8")
    new = tmp_path / "new.pt"
    surface.command("convert", FILES / "converted.safetensors", new, "--to=torch", "--balance=2,2")
    state = torch.load(new, weights_only=False)
    assert state["partitions.0.0.weight"].data_ptr() == state["partitions.1.1.weight"].data_ptr()
    pipe = Pipe(models.tied(), [1, 3], devices=["cpu"] * 2)
    for parameter in pipe.parameters():
        nn.init.zeros_(parameter)
    pipe.load_state_dict(state)
    assert_close(full_state_dict(pipe), models.tied().state_dict())


def assert_has(value, fields):
    """``value`` has these attributes, at every depth."""
    if isinstance(fields, dict):
        for key, inner in fields.items():
            assert_has(getattr(value, key), inner)
    elif isinstance(fields, list):
        for item, inner in zip(value, fields, strict=True):
            assert_has(item, inner)
    else:
        assert value == fields


def assert_same_keys(new, old):
    """``new`` has every key of ``old``, at every depth, with the same kind of value."""
    if isinstance(old, dict):
        for key, inner in old.items():
            assert_same_keys(new[key], inner)
    elif isinstance(old, list):
        assert isinstance(new, list)
        for item, inner in zip(new, old, strict=False):
            assert_same_keys(item, inner)
    elif old is not None:
        assert isinstance(new, str) == isinstance(old, str) and new is not None


def test_pickled_plan():
    saved = stored("plan.pt")
    plan = saved["plan"]
    assert isinstance(plan, Plan)
    assert_has(plan, saved["fields"])
    assert plan.step > 0 and 0 <= plan.idle < 1
    assert all(stage.fits and stage.memory.peak > 0 for stage in plan.stages)
    assert f"balance={plan.balance}" in str(plan)
    assert pickle.loads(pickle.dumps(plan)) == plan
    options = {"chunks": plan.chunks, "checkpoint": plan.checkpoint}
    pipe = Pipe(models.named(), plan.balance, devices=models.TWO_WORKERS, **options)
    assert_close(pipe(X), models.named()(X))


@needs_torch(2, 3)
def test_plan_json():
    old, new = stored("plan.json"), json.loads(surface.command(*surface.PLAN))
    assert_same_keys(new, old)
    assert (new["version"], new["time_unit"]) == (old["version"], old["time_unit"])
    for key in ("balance", "chunks", "checkpoint", "batch_dim", "schedule"):
        assert new["yours"][key] == old["yours"][key]
    for key in ("name", "type", "parameters", "gradients", "optimizer"):
        assert [layer[key] for layer in new["layers"]] == [layer[key] for layer in old["layers"]]


@pytest.mark.parametrize(
    ("words", "results"),
    [
        (["settings.json"], "results.json"),
        (["--compare", "results.json"], "results.json"),
        (["--compare", "mask-results.json"], "mask-results.json"),
    ],
)
def test_benchmark_files_name_the_same_cases(words, results, monkeypatch):
    monkeypatch.chdir(FILES / "bench")
    lines = surface.command("bench", *words, "--list").splitlines()
    for line, case in zip(lines, stored(f"bench/{results}")["cases"], strict=True):
        assert case["settings"]["model"] in line
        assert all(row["rival"] in line for row in case["rows"])


@pytest.mark.slow
def test_benchmark_results_compare_with_new_ones(tmp_path):
    old, output = stored("bench/results.json"), tmp_path / "new.json"
    settings = tmp_path / "settings.json"
    settings.write_text(json.dumps(old["cases"][0]["settings"]))
    compare = ["--compare", FILES / "bench/results.json"]
    surface.command("bench", settings, *compare, "--output", output)
    new = json.loads(output.read_text())
    assert (new["format"], new["version"]) == (old["format"], old["version"])
    assert_same_keys(new["cases"], old["cases"])
    assert old["cases"][0]["settings"].items() <= new["cases"][0]["settings"].items()
