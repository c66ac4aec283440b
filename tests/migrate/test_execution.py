"""Run programs before and after, and compare the bits."""

import subprocess
import sys
from contextlib import nullcontext
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from pipe_adapter import Pipe
from pipe_adapter.cli.main import main
from tests.compat.libraries import shims_on
from tests.migrate.helpers import TORCH, clean, migrated

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning")

HOMES = {
    "fairscale": ["fairscale.nn.Pipe", "fairscale.nn.pipe.Pipe", "fairscale.nn.pipe.pipe.Pipe"],
    "torchgpipe": ["torchgpipe.GPipe", "torchgpipe.gpipe.GPipe"],
    "torch": [f"{TORCH}.Pipe", f"{TORCH}.pipe.Pipe"],
}
IMPORTS = [
    ("from {module} import {name}", "{name}"),
    ("from {module} import {name} as Old", "Old"),
    ("from {module} import *", "{name}"),
    ("import {module}", "{module}.{name}"),
    ("import {module} as old", "old.{name}"),
    ("import {module}\nOld = {module}.{name}", "Old"),
    ("try:\n    from {module} import {name}\nexcept ImportError:\n    raise", "{name}"),
]
LAYERS = """
import torch
from torch import nn

class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Sequential(nn.Linear(3, 3), nn.ReLU())
    def forward(self, x):
        return x + self.inner(x)

class Fork(nn.Module):
    def forward(self, x):
        return x, x.sin()

class Join(nn.Module):
    def forward(self, a, b=None):
        return a[0] - a[1] if b is None else a * b

class Doubled(nn.Sequential):
    def forward(self, x):
        return 2 * super().forward(x)

class Remote:
    def local_value(self):
        return torch.ones(1)

torch.manual_seed(0)
x = torch.randn(7, 3)
results = [Remote().local_value()]
"""
# Each with the libraries for which it rules out the native Pipe.
MODELS = [
    ("nn.Sequential(nn.Linear(3, 3), nn.Tanh(), Residual())", ""),
    ("nn.Sequential(*[nn.Sequential(Residual(), nn.GELU()) for _ in range(3)])", ""),
    ("nn.Sequential(nn.Dropout(0.3), Residual(), nn.Dropout(0.3))", "torch"),
    ("nn.Sequential(nn.Linear(3, 3), nn.Softmax(dim=0), Residual())", ""),  # It mixes the rows.
    ("nn.Sequential(nn.Linear(3, 3), Fork(), Join())", "torch"),
    ("nn.Sequential(Residual(), Doubled(nn.Linear(3, 3)), nn.Tanh())", "torch"),
    ("Doubled(nn.Linear(3, 3), nn.Tanh(), Residual())", "fairscale torchgpipe torch"),
]
USES = [
    ("y = model(x){unwrap}", ""),
    ("y = model.train()(x)\ny = y{unwrap}", ""),
    ("def step(net):\n    return net(x)\ny = step(model){unwrap}", ""),
    ("y = [model(x){unwrap} for _ in range(2)][1]", ""),
    ("y = [model(x)][0]{unwrap}", "torch"),
    ("y = model(x){unwrap} * len(model)", "torch"),
    ("y = model(x){unwrap}\nkeys = list(model.state_dict())", "fairscale torchgpipe torch"),
    ("y = nn.ModuleList([model])[0](x){unwrap}", "fairscale torchgpipe torch"),
]
FINISH = """
y.square().sum().backward()
results += [y, *(p.grad for p in model.parameters()), torch.rand(1)]
"""


@st.composite
def programs(draw, library):
    """A program, and whether it should end up on the native Pipe."""
    module, _, name = draw(st.sampled_from(HOMES[library])).rpartition(".")
    # The `__all__` of fairscale.nn is empty.
    ways = [way for way in IMPORTS if "*" not in way[0] or module != "fairscale.nn"]
    statement, old = (text.format(module=module, name=name) for text in draw(st.sampled_from(ways)))
    (layers, ruled_out), (use, also) = draw(st.sampled_from(MODELS)), draw(st.sampled_from(USES))
    chunks = draw(st.sampled_from(["1", "3", "'2'", "4.0"]))
    mode = draw(st.sampled_from(["'always'", "'except_last'", "'never'"]))
    arguments = f"chunks={chunks}, checkpoint={mode}"
    unwrap = ""
    if library == "torch":
        arguments = draw(st.sampled_from([arguments, f"{chunks}, {mode}"]))
        unwrap = draw(st.sampled_from([".local_value()", ".to_here()"]))
    else:
        balance = draw(st.sampled_from(["[1, 2]", "balance=(1, 1, 1)"]))
        arguments = f"{balance}, devices=['cpu'] * 3, {arguments}"
    build = f"model = {layers}\nmodel = {old}(model, {arguments})"
    source = "\n".join([statement, LAYERS, build, use.format(unwrap=unwrap), FINISH])
    return source, library not in f"{ruled_out} {also}".split()


def has_real(library):
    return find_spec("torch.distributed.pipeline" if library == "torch" else library) is not None


@pytest.fixture(scope="module", params=HOMES)
def oracle(request):
    """A library, and a context in which its import paths work: the real one's if it is here."""
    library = request.param
    if not has_real(library):
        return library, shims_on
    if library == "torch":
        request.getfixturevalue("rpc")
    return library, nullcontext


def execute(source):
    variables = {}
    exec(source, variables)
    model = variables["model"]
    outcome = [value.tolist() for value in variables["results"]], variables.get("keys")
    variables.clear()  # An old pipe's threads live as long as it does.
    return outcome, type(model)


@settings(max_examples=10, phases=[Phase.generate])  # The programs are short without shrinking.
@given(data=st.data())
def test_a_migrated_program_computes_the_same(oracle, data):
    library, context = oracle
    source, native = data.draw(programs(library))
    result = migrated(source)
    with context():
        expected, _ = execute(source)
    outcome, kind = execute(result.code)
    assert outcome == expected
    assert issubclass(kind, Pipe)
    assert (kind is Pipe, len(result.notes), result.todos) == (native, 1 - native, [])


def test_an_old_checkpoint_loads_into_the_native_pipe(oracle, tmp_path):
    library, context = oracle
    module, _, name = HOMES[library][0].rpartition(".")
    arguments, unwrap = ", [1, 2], devices=['cpu', 'cpu']", ""
    if library == "torch":
        arguments, unwrap = "", ".local_value()"
    build = f"from {module} import {name}\n{LAYERS}model = {name}({MODELS[1][0]}{arguments})\n"
    path = repr(str(tmp_path / "old.pt"))
    save = f"torch.save({{k: v + 1 for k, v in model.state_dict().items()}}, {path})"
    load = f"{build}model.load_state_dict(torch.load({path}))\ny = model(x){unwrap}{FINISH}"
    with context():
        execute(build + save)
        expected, _ = execute(load)
    assert execute(migrated(load).code) == (expected, Pipe)


@pytest.mark.parametrize("oracle", ["torch"], indirect=True)
def test_the_stages_of_partition_model_draw_the_same(oracle):
    _, context = oracle
    imports = f"from {TORCH} import Pipe\nfrom {TORCH}.utils import partition_model\n"
    build = f"model = Pipe(partition_model({MODELS[2][0]}, [2, 1], ['cpu', 'cpu']), 3)\n"
    source = f"{imports}{LAYERS}{build}y = model(x).local_value(){FINISH}"
    with context():
        expected, _ = execute(source)
    assert execute(migrated(source).code) == (expected, Pipe)


@pytest.mark.slow
def test_a_script_that_starts_rpc(tmp_path, monkeypatch):
    if not has_real("torch") or not torch.distributed.rpc.is_available():
        pytest.skip("needs the real Pipe of torch")
    for variable in ("TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"):
        monkeypatch.setenv(variable, "lo")
    monkeypatch.chdir(tmp_path)
    script = Path("train.py")
    start = clean(f"""
        import os
        from torch.distributed import rpc
        from {TORCH} import Pipe
        store = os.path.abspath("store")
        options = rpc.TensorPipeRpcBackendOptions(init_method=f"file://{{store}}")
        rpc.init_rpc("worker", rank=0, world_size=1, rpc_backend_options=options)
    """)
    run = f"model = Pipe({MODELS[0][0]}, 3)\ny = model(x).local_value(){FINISH}"
    script.write_text(f"{start}{LAYERS}{run}print([r.tolist() for r in results])\nrpc.shutdown()\n")
    before = subprocess.check_output([sys.executable, script])
    assert main(["migrate", "--write", "--check", "."]) == 0
    assert "rpc" not in script.read_text()
    assert subprocess.check_output([sys.executable, script]) == before
