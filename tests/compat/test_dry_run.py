"""``run --cpu`` changes torch for good, so each of these is a process."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from pipe_adapter.cli.main import main
from tests.compat.libraries import LOOPBACK

EXAMPLES = Path(__file__).parents[2] / "examples"

CALLS = """
import copy, io, pickle, sys, threading
import pytest, torch
from torch import nn
from torch.cuda import device_count
from torch.distributed.pipeline.sync import Pipe
from torch.distributed.pipeline.sync.pipe import WithDevice
import pipe_adapter

assert device_count() == 6 and not torch.cuda.is_available()
sys.path.insert(0, "site-packages")
import library
assert library.count == 0

x = torch.ones(4, 2)
for moved in (
    x.cuda(), x.cuda(5, non_blocking=True), x.to(0), x.to("cuda"), x.to(device="cuda:1"),
    x.to(torch.device(2)), x.pin_memory(), x.cuda(x.get_device()), x.new_ones(4, 2, device=1),
    torch.ones(4, 2, device="cuda:3"), torch.ones_like(x, device=0), torch.cuda.FloatTensor(x),
):
    assert torch.equal(moved, x)
assert x.to(1, torch.float64).dtype == nn.Linear(2, 2).to(1, torch.float64).bias.dtype != x.dtype
assert isinstance(x.device, torch.device) and nn.Linear(2, 2, device="cuda")(x).shape == x.shape
with pytest.raises(RuntimeError, match="PIPE_ADAPTER_CPU_DEVICES=7"):
    x.cuda(6)

torch.cuda.set_device(2)
with torch.cuda.device("cuda:4"):
    assert torch.cuda.current_device() == 4
assert torch.cuda.current_device() == 2
start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
start.record(), torch.cuda.reset_peak_memory_stats(1), end.record(), end.synchronize()
assert start.elapsed_time(end) > 0 == torch.cuda.memory_stats(1)["allocated_bytes.all.peak"]
torch.save(x, file := io.BytesIO())
assert torch.equal(torch.load(io.BytesIO(file.getvalue()), map_location="cuda:1"), x)

class Offset(nn.Linear):
    def forward(self, x):  # It runs on a worker, and again in backward.
        return super().forward(x.cuda(1)) * torch.ones(2, device="cuda:1")

layers = [
    nn.Linear(2, 2).cuda(0), WithDevice(nn.Tanh(), 0), nn.Sequential(Offset(2, 2).to(1)),
    copy.deepcopy(nn.Linear(2, 2).to("cuda:1")), nn.Tanh(), nn.Linear(2, 2).cuda(),
]
pipe = Pipe(nn.Sequential(*layers), chunks=2, checkpoint="always")
assert [str(d) for d in pipe.devices] == ["cpu:0", "cpu:1", "cpu", "cpu:2"]
assert pipe.balance == [2, 2, 1, 1]
pipe(x).local_value().sum().backward()
native = pipe_adapter.Pipe(nn.Sequential(layers[0], nn.Tanh(), layers[-1]))
assert (native.balance, [d.index for d in native.devices]) == ([2, 1], [0, 2])
with pytest.raises(ValueError, match="single device"):
    Pipe(nn.Sequential(nn.Sequential(layers[0], layers[-1])))

# The rest of torch works as it did.
def shifted(x):
    return x.to(torch.device("cpu")) + torch.ones(2)
assert torch.equal(torch.jit.script(shifted)(x), x + 1)
assert pickle.loads(pickle.dumps(torch.zeros)) is torch.zeros
if hasattr(torch, "set_default_device"):
    assert torch.equal(torch.compile(shifted, backend="eager")(x), x + 1)
    with torch.device("meta"):
        assert nn.Linear(2, 2).weight.is_meta
with torch.random.fork_rng():
    print("done")
"""


def dry_run(script, **variables):
    done = subprocess.run(
        [sys.executable, "-m", "pipe_adapter", "run", "--cpu", script.name],
        cwd=script.parent,
        env={**os.environ, **LOOPBACK, "CUDA_VISIBLE_DEVICES": "", **variables},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stderr.count("pretending") == 1
    return done.stdout


@pytest.mark.slow
def test_a_scripts_own_calls(tmp_path):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/library.py").write_text(
        "import torch; count = torch.cuda.device_count()"
    )
    (script := tmp_path / "job.py").write_text(CALLS)
    assert dry_run(script, PIPE_ADAPTER_CPU_DEVICES="6") == "done\n"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["old_torch_two_gpus.py", "old_torch_ddp.py"])
def test_a_gpu_program_trains_alike_before_and_after_migrate(name, tmp_path):
    script = Path(shutil.copy(EXAMPLES / name, tmp_path))
    before = dry_run(script)
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", before)]
    assert len(losses) == 6 and losses[-1] < losses[0]
    assert main(["migrate", "--write", "--check", str(script)]) == 0
    assert not re.search(r"distributed\.pipeline|init_rpc", script.read_text())
    assert dry_run(script) == before


@pytest.mark.parametrize("count", ["0", "-1", "two"])
def test_a_bad_number_of_devices(count, monkeypatch, capsys):
    monkeypatch.setenv("PIPE_ADAPTER_CPU_DEVICES", count)
    assert main(["run", "--cpu", "-m", "job"]) == 2
    assert "must be a number of GPUs" in capsys.readouterr().err
