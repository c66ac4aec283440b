"""Whole scripts under torchrun, on loopback."""

import os
import re
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.distributed.ranks import LOOPBACK, needs_pipelining

pytestmark = [needs_pipelining, pytest.mark.slow]
EXAMPLES = Path(__file__).parents[2] / "examples"

SCRIPT = """
import atexit, threading  # Registered first, it runs last.
atexit.register(lambda: print("left:", threading.active_count(), dist.is_initialized()))

import copy, torch, torch.distributed as dist
from torch import nn
from pipe_adapter import DistributedPipe

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
plain, x, y = copy.deepcopy(model), torch.randn(7, 4), torch.randn(7, 4)
pipe = DistributedPipe(model, [2, 1], devices=["cpu", "cpu"], chunks=3)
pipe.train_step(x, target=y, loss_fn=nn.MSELoss())
nn.MSELoss()(plain(x), y).backward()
for name, parameter in pipe.named_parameters():
    torch.testing.assert_close(parameter.grad, plain.get_parameter(name).grad)
    print("agrees:", name)
"""


def torchrun(*command, nodes, each):
    """The output of each node."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    launch = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    launch += [f"--master-port={port}", f"--nnodes={nodes}", f"--nproc-per-node={each}"]
    environment = {**os.environ, **LOOPBACK, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with ExitStack() as stack:
        agents = []
        for node in range(nodes):
            arguments = [*launch, f"--node-rank={node}", *command]
            agents.append(
                stack.enter_context(subprocess.Popen(arguments, env=environment, **options))
            )
            stack.callback(agents[-1].terminate)
        outputs = [agent.communicate(timeout=300)[0] for agent in agents]
    assert [agent.returncode for agent in agents] == [0] * nodes, "\n".join(outputs)
    return outputs


def test_two_nodes(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    outputs = torchrun(tmp_path / "train.py", nodes=2, each=1)
    found = [re.findall(r"agrees: (\S+)", output) for output in outputs]
    assert found == [["0.weight", "0.bias"], ["2.weight", "2.bias"]]
    # A thread or a group that is left as Python ends can abort the process.
    assert all("left: 1 False" in output for output in outputs)
