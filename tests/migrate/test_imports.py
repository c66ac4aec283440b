import pytest

from pipe_adapter.compat.names import NAMES, Served
from tests.migrate.helpers import TORCH, clean, migrated

DIALECT = "from pipe_adapter.compat import FairscalePipe as Pipe"
STASH = "from pipe_adapter.skip import stash"

REWRITES = {
    "other names stay": (
        "from fairscale.nn import FullyShardedDataParallel as FSDP, Pipe  # noqa\n",
        f"{DIALECT}\nfrom fairscale.nn import FullyShardedDataParallel as FSDP  # noqa\n",
    ),
    "layout stays": (
        "from torchgpipe.skip import (  # skips\n    pop,  # take\n    stash as put,\n)\n",
        "from pipe_adapter.skip import (  # skips\n    pop,  # take\n    stash as put,\n)\n",
    ),
    "a split keeps comments": (
        f"def f():\n\tfrom {TORCH} import (\n\t\tNoChunk,  # whole\n\t\tWithDevice,\n\t)\n",
        "def f():\n\t# whole\n\tfrom pipe_adapter import NoChunk\n"
        "\tfrom pipe_adapter.compat import WithDevice\n",
    ),
    "fairscale is still used": (
        "import fairscale\nfairscale.optim.OSS, fairscale.nn.pipe.is_recomputing()\n",
        "import pipe_adapter.compat\nimport fairscale\n"
        "fairscale.optim.OSS, pipe_adapter.compat.is_recomputing()\n",
    ),
    "the import also bound torch": (
        f"import {TORCH}\n{TORCH}.NoChunk(torch.ones(1))\n",
        "import pipe_adapter\nimport torch.distributed\npipe_adapter.NoChunk(torch.ones(1))\n",
    ),
    "torch was bound above": (
        f"import torch\nimport {TORCH}\n{TORCH}.NoChunk(torch.ones(1))\n",
        "import torch\nimport pipe_adapter\npipe_adapter.NoChunk(torch.ones(1))\n",
    ),
    "the package from its parent": (
        "from torch.distributed import (\n nn,\n pipeline as p)\np.sync.NoChunk\n",
        "import pipe_adapter\nfrom torch.distributed import nn\npipe_adapter.NoChunk\n",
    ),
    "module alias": (
        "from torchgpipe import balance as b\nb.balance_by_size(2)\n",
        "import pipe_adapter.compat\npipe_adapter.compat.balance_by_size(2)\n",
    ),
    "a function that is also a module": (
        "import torchgpipe.skip as s\ns.skippable(), s.skippable.stash\n",
        "import pipe_adapter.skip\npipe_adapter.skip.skippable(), pipe_adapter.skip.stash\n",
    ),
    "the version": (
        "import torchgpipe\nprint(torchgpipe.__version__)\n",
        "import pipe_adapter.compat\nprint(pipe_adapter.compat.TORCHGPIPE_VERSION)\n",
    ),
    "the solver": (
        "from torchgpipe.balance import blockpartition\nblockpartition.solve(x, 2)\n",
        "import pipe_adapter.compat\npipe_adapter.compat.block_partition(x, 2)\n",
    ),
    "unused module": ("import os, torchgpipe, sys\n", "import os, sys\n"),
    "a block keeps a body": (
        "try:\n    import torchgpipe  # probe\nexcept ImportError:\n    raise\n",
        "try:\n    # probe\n    pass\nexcept ImportError:\n    raise\n",
    ),
    "a one-line block": ("if x: import torchgpipe\n", "if x: pass\n"),
    "semicolons": (
        "import torchgpipe; a = 1; import torchgpipe.skip; import torchgpipe.balance  # c\n",
        "a = 1  # c\n",
    ),
    "optional import": (
        "try:\n import torchgpipe\nexcept ImportError:\n torchgpipe = None\ntorchgpipe.skip.pop\n",
        "try:\n import pipe_adapter.skip\nexcept ImportError:\n torchgpipe = None\n"
        "pipe_adapter.skip.pop\n",
    ),
    "star": ("from torchgpipe.skip import *\nstash(x)\n", f"{STASH}\nstash(x)\n"),
    "star of fairscale": ("from fairscale.nn import *\nPipe\n", f"{DIALECT}\nPipe\n"),
    "star that gives more": (
        "from fairscale.nn import *\nPipe, wrap\n",
        f"from fairscale.nn import *\n{DIALECT}\nPipe, wrap\n",
    ),
    "inside an f-string, after wide characters": (
        "import torchgpipe as g\nprint('é😀', f'{g.is_recomputing()!r}')",
        "import pipe_adapter.compat\nprint('é😀', f'{pipe_adapter.compat.is_recomputing()!r}')",
    ),
    "a shadowing parameter": (
        "import torchgpipe as g\ng.skip.pop\ndef f(g): return g.skip.pop\n",
        "import pipe_adapter.skip\npipe_adapter.skip.pop\ndef f(g): return g.skip.pop\n",
    ),
}


@pytest.mark.parametrize(("before", "after"), REWRITES.values(), ids=REWRITES)
def test_rewrites(before, after):
    result = migrated(before)
    assert (result.code, result.todos) == (after, [])


@pytest.mark.parametrize(
    "source",
    [
        "import fairscale\n",
        "import fairscale\nprint(fairscale.__version__, fairscale.nn.FullyShardedDataParallel)\n",
        "from multiprocessing import Pipe\nimport fairscale\nPipe(1, 2)\n",
        "from .torchgpipe import GPipe\n",
        "from torch.distributed.pipelining import pipeline\n",
        "print('Do not import torchgpipe.'), run('import torchgpipe_extras')\n",
        "import torchgpipe_extras\ntorchgpipe_extras.GPipe\n",
        '"""from torchgpipe import GPipe"""\n# fairscale.nn.Pipe\nchoices = ["torchgpipe"]\n',
    ],
)
def test_other_code_is_untouched(source):
    assert migrated(source) == (source, [], [])


def test_every_name_in_the_table_is_rewritten_or_listed():
    table = [(m, name, new) for m, names in NAMES.items() for name, new in names.items()]
    result = migrated("".join(f"from {module} import {name} as x\n" for module, name, _ in table))
    assert result.code.splitlines() == [
        f"from {new.module} import {new.name} as x"
        if isinstance(new, Served)
        else f"from {module} import {name} as x"
        for module, name, new in table
    ]
    refused = [line for line, (*_, new) in enumerate(table, 1) if not isinstance(new, Served)]
    assert [line for line, _ in result.todos] == refused


@pytest.mark.parametrize(
    ("source", "line", "advice"),
    [
        ("\n\nx = 1\nfrom fairscale.nn import AsyncPipe\nAsyncPipe()\n", 2, "DistributedPipe"),
        ("import fairscale\nfairscale.nn.pipe.PipeRPCWrapper()\n", 2, "DistributedPipe"),
        ("from torchgpipe.stream import new_stream\n", 1, "internals"),
        ("import torchgpipe.stream\n", 1, "internals"),
        ("from torchgpipe.stream import *\n", 1, "internals"),
        ("import torchgpipe\ngetattr(torchgpipe, name)\n", 2, "used as a value"),
        ("import fairscale\nfnn = fairscale.nn\nfnn.Pipe\n", 2, "used as a value"),
        ("import fairscale\ngetattr(fairscale.nn, 'Pipe')\n", 2, "used as a value"),
        ("import importlib\nimportlib.import_module('torchgpipe')\n", 2, "a string names"),
        ("mock.patch('fairscale.nn.Pipe')\n", 1, "a string names"),
        ("write('from fairscale.nn import Pipe\\n')\n", 1, "holds an old import"),
        (f"write(f'{{x}} = 1\\nimport {TORCH}\\n')\n", 1, "holds an old import"),
        ("code = 'import os; import torchgpipe'\n", 1, "holds an old import"),
        ("import torchgpipe\npipe_adapter = 1\ntorchgpipe.GPipe\n", 3, "Rename it"),
        ("import torchgpipe\n__all__ = ['torchgpipe']\n", 1, "used from elsewhere"),
        (
            f"try: import {TORCH} as p\nexcept: import fairscale.nn as p\np.Pipe\n",
            3,
            "several things",
        ),
    ],
)
def test_what_cannot_be_rewritten_is_listed(source, line, advice):
    result = migrated(source)
    assert result.code == clean(source)
    [(found, message)] = result.todos
    assert found == line
    assert advice in message


def test_a_multi_process_style_is_listed():
    result = migrated("from fairscale.nn.pipe.pipeline import PipelineStyle as S\nS.MultiProcess\n")
    [(line, message)] = result.todos
    assert line == 2 and "DistributedPipe" in message
