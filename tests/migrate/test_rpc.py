import pytest

from tests.migrate.helpers import TORCH, clean, migrated

INIT = "rpc.init_rpc('worker', rank=0, world_size=1)"


def with_pipe(body):
    return migrated(f"from {TORCH} import Pipe\n{clean(body)}\n")


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (f"from torch.distributed import rpc\n# Start.\n{INIT}\nrpc.shutdown()", "# Start.\n"),
        (f"import torch\ntorch.distributed.{INIT}\ntorch.ones(1)", "import torch\ntorch.ones(1)\n"),
        (
            f"import torch.distributed.rpc as rpc\n{INIT}\ntry:\n  f()\nfinally:\n  rpc.shutdown()",
            "try:\n  f()\nfinally:\n  pass\n",
        ),
        (
            """
            from torch.distributed.rpc import TensorPipeRpcBackendOptions as Options, init_rpc
            options = Options(init_method="file://{}".format(name))
            init_rpc(
                "worker", None, 0, 1,  # alone
                # The options.
                options,
            )""",
            "",
        ),
    ],
)
def test_a_lone_start_up_is_removed(before, after):
    assert with_pipe(before).code.partition("\n")[2] == after


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (f"{INIT}\nrpc.remote('worker', f)", "line 4 may use RPC"),
        (f"{INIT}\nfrom torch.distributed import autograd\nautograd.context()", "line 5 may use"),
        (f"{INIT}\nfrom fairscale.nn import PipeRPCWrapper as W\nW()", "line 5 may use RPC"),
        (f"{INIT}\nfrom torch.distributed.rpc import *", "all of RPC"),
        (f"{INIT}\nhelper(rpc)", "line 4 may use RPC"),
        (f"{INIT}\nimport {TORCH} as sync\nhelper(sync)", "line 5 is not migrated"),
        ("rpc.init_rpc('worker', rank=rank, world_size=2)", "world_size"),
        ("n = 1\nn += 1\nrpc.init_rpc('worker', rank=0, world_size=n)", "world_size"),
        ("rpc.init_rpc('worker')", "world_size"),
        ("rpc.init_rpc(next_name(), rank=0, world_size=1)", "does more"),
        (f"{INIT}\nstop = lambda: rpc.shutdown()", "does more"),
    ],
)
def test_a_start_up_that_may_be_needed_stays(body, reason):
    result = with_pipe(f"from torch.distributed import rpc\n{body}")
    assert result.code.endswith(f"\nfrom torch.distributed import rpc\n{body}\n")
    assert any("kept init_rpc" in note and reason in note for note in result.notes)


def test_a_start_up_beside_another_library_was_not_for_the_pipe():
    body = f"from torch.distributed import rpc\n{INIT}\n"
    assert migrated(f"from torchgpipe import GPipe\n{body}").code.endswith(body)
