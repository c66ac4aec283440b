import atexit
from importlib import import_module

import pytest
import torch

import pipe_adapter
from tests.compat.libraries import DIALECTS, LOOPBACK, Library, shims_on


@pytest.fixture
def shims():
    with shims_on():
        yield


@pytest.fixture(scope="module", params=DIALECTS)
def ours(request):
    """Each dialect in turn, as the shims serve it."""
    with shims_on():
        return Library(request.param)


@pytest.fixture(scope="module")
def real(ours, request):
    """The real library that ``ours`` stands in for."""
    try:
        library = Library(ours.dialect)
    except ModuleNotFoundError:
        pytest.skip(f"needs the real Pipe of {ours.dialect}")
    assert not library.Pipe.__module__.startswith(pipe_adapter.__name__)
    if ours.dialect == "fairscale":
        # One of its pipes that a traceback keeps alive would wait for dead threads at exit.
        pipeline = import_module("fairscale.nn.pipe.pipeline").Pipeline
        atexit.register(setattr, pipeline, "__del__", lambda self: None)
    if ours.dialect == "torch":
        request.getfixturevalue("rpc")
    return library


@pytest.fixture(scope="module")
def rpc(tmp_path_factory):
    """RPC with this process as its one worker, which torch's real Pipe needs."""
    rpc = torch.distributed.rpc
    address = (tmp_path_factory.mktemp("rpc") / "rendezvous").as_uri()
    with pytest.MonkeyPatch.context() as patch:
        for name, value in LOOPBACK.items():
            patch.setenv(name, value)
        options = rpc.TensorPipeRpcBackendOptions(init_method=address, num_worker_threads=1)
        rpc.init_rpc("worker", rank=0, world_size=1, rpc_backend_options=options)
    yield rpc
    rpc.shutdown()
