import subprocess
import sys
import textwrap
import warnings
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

import pipe_adapter
from pipe_adapter import compat
from pipe_adapter.compat.names import NAMES, Refused, Served
from pipe_adapter.compat.shims import Shim
from tests.compat.libraries import DIALECTS, shims_on

HAS_FAIRSCALE = find_spec("fairscale") is not None
needs_fairscale = pytest.mark.skipif(not HAS_FAIRSCALE, reason="needs the real fairscale")


def execute(source):
    scope = {}
    exec(textwrap.dedent(source), scope)
    return scope


def in_new_python(source, **options):
    command = [sys.executable, "-c", textwrap.dedent(source)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def entries(kind):
    return [
        (path, name, entry)
        for path, names in NAMES.items()
        for name, entry in names.items()
        if isinstance(entry, kind)
    ]


def test_every_served_name_leads_to_its_stand_in(shims):
    for path, name, entry in entries(Served):
        expected = getattr(import_module(entry.module), entry.name)
        assert execute(f"from {path} import {name}")[name] is expected
        if not path.endswith(".skippable"):  # That attribute is the function, as it always was.
            assert execute(f"import {path}; found = {path}.{name}")["found"] is expected


def test_every_refused_name_imports_and_then_points_to_distributed_pipe(shims):
    for path, name, _ in entries(Refused):
        refused = execute(f"from {path} import {name}")[name]
        assert not isinstance(torch.nn.ReLU(), refused)
        for cls in (refused, type(refused)("Subclass", (refused,), {})):
            with pytest.raises(NotImplementedError, match=rf"{name} .*DistributedPipe"):
                cls(torch.nn.Sequential(), balance=[1])


def test_only_the_single_process_style_builds_a_pipe(shims):
    scope = execute("from fairscale.nn.pipe.pipeline import *; from fairscale.nn import Pipe")
    pipe, styles, model = (
        scope["Pipe"],
        scope["PipelineStyle"],
        torch.nn.Sequential(torch.nn.ReLU()),
    )
    assert pipe(model, [1], devices=["cpu"], style=styles.SingleProcess)(-torch.ones(1)) == 0
    with pytest.raises(NotImplementedError, match="DistributedPipe"):
        pipe(model, [1], style=pipe.MultiProcess, worker_map={})
    with pytest.raises(TypeError, match="chunk"):
        pipe(model, [1], chunk=2)


def test_attributes_lead_from_the_top_package(shims):
    scope = execute("import fairscale, torchgpipe")
    assert (
        scope["fairscale"].nn.Pipe is scope["fairscale"].nn.pipe.pipe.Pipe is compat.FairscalePipe
    )
    assert scope["torchgpipe"].balance.balance_by_time is compat.balance_by_time
    assert scope["torchgpipe"].__version__ == "0.0.7"
    assert torch.distributed.pipeline.sync.Pipe is compat.TorchPipe
    assert torch.distributed._pipeline.sync.pipe.Pipe is compat.TorchPipe


def test_the_skippable_module_does_not_hide_the_function(shims):
    scope = execute("import torchgpipe.skip.skippable; from torchgpipe.skip import *")
    assert scope["skippable"] is scope["torchgpipe"].skip.skippable is pipe_adapter.skip.skippable


@pytest.mark.parametrize(
    ("source", "error"),
    [
        ("import torchgpipe.stream", ImportError),
        ("from fairscale.nn.pipe.microbatch import Batch", ImportError),
        ("from torch.distributed.pipeline.sync.checkpoint import Checkpointing", ImportError),
        ("import torchgpipe; torchgpipe.checkpoint.Checkpointing", AttributeError),
    ],
)
def test_internals_are_refused_with_advice(shims, source, error):
    with pytest.raises(error, match=r"is not served.*Use pipe_adapter\.Pipe"):
        execute(source)


@pytest.mark.skipif(HAS_FAIRSCALE, reason="needs an environment without fairscale")
@pytest.mark.parametrize("source", ["import fairscale.optim", "from fairscale.nn import wrap"])
def test_the_rest_of_a_missing_fairscale_is_explained(shims, source):
    with pytest.raises(ModuleNotFoundError, match="pip install fairscale"):
        execute(source)


def test_install_twice_then_uninstall_leaves_nothing():
    finders, attributes = list(sys.meta_path), dict(vars(torch.distributed))
    with shims_on():
        first = import_module("torchgpipe")
        with warnings.catch_warnings():
            warnings.simplefilter("error")
            pipe_adapter.install()
        assert import_module("torchgpipe") is first
        import_module("torch.distributed.pipeline.sync")
    pipe_adapter.uninstall()
    assert sys.meta_path == finders
    assert vars(torch.distributed) == attributes
    assert not any(isinstance(module, Shim) for module in sys.modules.values())


@pytest.mark.parametrize(("root", "name"), DIALECTS.values())
def test_a_library_imported_earlier_is_warned_of_replaced_and_given_back(root, name):
    real = pytest.importorskip(root)
    lookup = f"import {root}; found = {root}.{name}"
    try:
        with pytest.warns(UserWarning, match="had been imported before") as caught:
            pipe_adapter.install()
        assert caught[0].filename == __file__
        assert issubclass(execute(lookup)["found"], pipe_adapter.Pipe)
    finally:
        pipe_adapter.uninstall()
    assert execute(lookup)["found"] is getattr(real, name)


@pytest.mark.slow
@needs_fairscale
def test_the_rest_of_fairscale_stays_real_and_gets_its_pipe_back():
    in_new_python("""
        import sys, pipe_adapter
        pipe_adapter.install()
        import torchgpipe.balance
        assert "torch" not in sys.modules

        import fairscale, torch
        from fairscale.nn import FullyShardedDataParallel, Pipe, checkpoint_wrapper
        from fairscale.optim import OSS
        for real in (FullyShardedDataParallel, checkpoint_wrapper, OSS):
            assert real.__module__.startswith("fairscale."), real
        assert issubclass(Pipe, pipe_adapter.Pipe)
        assert issubclass(torch.distributed.pipeline.sync.Pipe, pipe_adapter.Pipe)

        pipe_adapter.uninstall()
        assert fairscale.nn.Pipe.__module__ == "fairscale.nn.pipe.pipe"
        assert fairscale.nn.pipe.Pipe is fairscale.nn.Pipe
        assert fairscale.nn.PipeRPCWrapper.__module__ == "fairscale.nn.pipe.rpc"
        assert fairscale.nn.FullyShardedDataParallel is FullyShardedDataParallel
        assert not hasattr(fairscale.nn, "MultiProcessPipe")
    """)


@pytest.mark.slow
def test_a_fairscale_too_old_to_import_still_has_its_pipe_served(tmp_path):
    (tmp_path / "fairscale").mkdir()
    (tmp_path / "fairscale" / "__init__.py").write_text("from math import removed_long_ago\n")
    source = """
        import pipe_adapter
        pipe_adapter.install()
        import fairscale.nn
        print(fairscale.nn.__all__[0])
    """
    done = in_new_python(source, cwd=tmp_path)
    assert done.stdout == "Pipe\n"
    assert "removed_long_ago" in done.stderr
