"""Which programs go to the native Pipe, and the reason given for the others."""

import pytest

from tests.migrate.helpers import TORCH, clean, migrated

HEAD = "import copy, torch\nfrom collections import OrderedDict\nfrom torch import nn\n"
LAYERS = "m = nn.Sequential(nn.Linear(2, 2), nn.ReLU())\n"


def fairscale(body):
    return migrated(f"{HEAD}from fairscale.nn import Pipe\n{LAYERS}{clean(body)}\n")


def torch_pipe(body):
    return migrated(f"{HEAD}from {TORCH} import Pipe\n{LAYERS}{clean(body)}\n")


def assert_native(result):
    assert (result.notes, result.todos) == ([], [])
    assert "from pipe_adapter import Pipe\n" in result.code


def assert_dialect(result, name, reason):
    assert f"from pipe_adapter.compat import {name} as Pipe\n" in result.code
    [note] = result.notes
    assert name in note
    assert reason in note


@pytest.mark.parametrize(
    "body",
    [
        "p = Pipe(m, [1, 1], deferred_batch_norm=False).double().train(); p(x); del p",
        "p = Pipe(module=m[:1], balance=[1]); len(p), p[0], [*map(id, list(p))], p.devices[-1]",
        "p = Pipe(m, [1, 1]).apply(init); p.load_state_dict(s); len(p.partitions); print(p)",
        "def run(p: Pipe): p(x)\ndef build(m): return Pipe(m, [2])\nrun(build(m)); run(m)",
        "m[0].register_forward_hook(h)\nPipe(m, [2])",
        "P = Pipe\nP(m, [2])(x)",
        "class Net(nn.Sequential): pass\nPipe(Net(anything), [1])",
    ],
)
def test_fairscale_goes_native(body):
    assert_native(fairscale(body))


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("Pipe(m, [2], deferred_batch_norm=True)", "deferred_batch_norm"),
        ("Pipe(m, [2], deferred_batch_norm=args.defer)", "deferred_batch_norm"),
        ("Pipe(m, [2], **options)", "arguments"),
        ("Pipe(m)", "arguments"),
        ("Pipe(m, [2])(input=x)", "one plain input"),
        ("torch.save(Pipe(m, [2]).state_dict(), f)", "keys"),
        ("p = Pipe(m, [2]).apply(init)\ndict(p.named_parameters())", "keys"),
        ("p = Pipe(m, [2])\np.chunks = 2", "assigned"),
        ("p = Pipe(m, [2])\np.partitions.state_dict()", "`p.partitions` may differ"),
        ("p = Pipe(m, [2])\ntorch.save(p, f)", "`torch.save(p, f)`"),
        ("self.pipe = Pipe(m, [2])", "cannot be followed"),
        ("def build(): return Pipe(m, [2])", "cannot be followed"),
        ("class A:\n pipe = Pipe(m, [2])", "from elsewhere"),
        ("p = Pipe(m, [2])\n__all__ = ['p']", "from elsewhere"),
        ("p = Pipe(m, [2])\nglobals()['p']", "`globals`"),
        ("class Mine(Pipe): pass", "subclass"),
        ("Pipe(m, [2])\nisinstance(x, Pipe)", "`isinstance(x, Pipe)`"),
        ("def f(p: Pipe): pass", "builds no pipe"),
        ("from fairscale.nn.pipe.pipe import BalanceError as E\nPipe(m, [2]), E", "`E`"),
        ("from models import net\nPipe(net(), [2])", "forward of its own"),
        ("class Net(nn.Sequential):\n def forward(s, x): 0\nPipe(Net(), [2])", "forward of its"),
        ("m.register_forward_hook(h)\nPipe(m, [2])", "may change a Sequential"),
        ("m.forward = f\nPipe(m, [2])", "may change a Sequential"),
        ("m.add_module('balance', nn.ReLU())\nPipe(m, [3])", "needs that name"),
        ("pair = x, y\nPipe(m, [2])(pair)", "several tensors"),
        ("n = len(m) / 2\nPipe(m, [n, n])", "floats"),
        ("def int(x): 0\nPipe(m, [2], chunks=n)", "redefined"),
    ],
)
def test_fairscale_keeps_its_dialect(body, reason):
    assert_dialect(fairscale(body), "FairscalePipe", reason)


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Pipe(m, 4, 'never', False)", "Pipe(m, chunks=4, checkpoint='never', deferred_batch_n"),
        ("Pipe(m, (4))", "Pipe(m, chunks=(4), exact=False)"),
        ("n = 4\nPipe(m, n)", "Pipe(m, chunks=n, exact=False)"),
        ("Pipe(m, n := 4)", "Pipe(m, chunks=(int(n := 4)), exact=False)"),
        ("Pipe(m, 8 / 2, cfg.mode)", "chunks=int(8 / 2), checkpoint=str(cfg.mode), exact=F"),
        ("n = 4\nn /= 2\nPipe(m, n)", "Pipe(m, chunks=int(n), exact=False)"),
        ("a.add_argument('--n', type=int)\nc = a.parse_args()\nPipe(m, c.n)", "chunks=c.n, "),
        ("a.add_argument('--n')\nc = a.parse_args()\nPipe(m, c.n)", "chunks=int(c.n), "),
        ("m = Pipe(m)\ny = m(x).local_value() + m.forward(x).to_here()", "y = m(x) + m.forward(x)"),
        ("p = Pipe(m)\nfor x in xs:\n y = p(x)\n y = y.local_value()\n f(y)", " y = p(x)\n f(y)"),
        ("p = Pipe(m)\ny = (p(x)\n  .local_value())", "y = (p(x))"),
        ("p = Pipe(m)\ny = (p(x)  # why\n  .local_value())", "y = (p(x)  # why\n)"),
        ("def f(q): return q(x).local_value()\nf(Pipe(m))", "return q(x)\n"),
        ("m = Pipe(m)\ndef f(): m(x).local_value()", "def f(): m(x)\n"),
    ],
)
def test_torch_calls_are_rewritten(before, after):
    result = torch_pipe(before)
    assert_native(result)
    assert after in result.code


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("Pipe(m, [2])", "Pipe(m, [2], exact=False)"),
        ("Pipe(m, ([2]),)", "Pipe(m, ([2]), exact=False,)"),
        ("Pipe(m, [2], chunks=n)", "Pipe(m, [2], chunks=int(n), exact=False)"),
        ("P = Pipe\nP(m, [2]); P(m, [2])", "P(m, [2], exact=False); P(m, [2], exact=False)"),
        ("Pipe(\n  m, [2]  # why\n)", "Pipe(\n  m, [2], exact=False  # why\n)"),
        ("Pipe(\n  m,\n  [2],  # why\n)", "Pipe(\n  m,\n  [2],  # why\n  exact=False,\n)"),
        ("Pipe(m,\n  [2],)", "Pipe(m,\n  [2], exact=False,)"),
    ],
)
def test_the_native_pipe_keeps_the_old_numbers(before, after):
    result = fairscale(before)
    assert_native(result)
    assert result.code.endswith(f"{after}\n")


def test_a_dialect_is_not_passed_exact():
    assert "exact" not in fairscale("Pipe(m, [2]).state_dict()").code


def test_a_real_rref_keeps_its_local_value():
    result = torch_pipe("""
        def other(p):
            return p(x).local_value()
        p = Pipe(m)
        y = p(x)
        y.local_value()
        y = remote()
        y.local_value()
    """)
    assert_native(result)
    assert "return p(x).local_value()" in result.code
    assert "y = p(x)\ny\ny = remote()\ny.local_value()\n" in result.code


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("Pipe(m)(x, y).local_value()", "one plain input"),
        ("Pipe(m)(*xs).local_value()", "one plain input"),
        ("Pipe(m).devices", "may differ"),
        ("m[0].cuda(0)\nPipe(m)", "`nn.ReLU()` may have no parameters"),
        ("len(Pipe(m))", "counts layers"),
        ("outs.append(Pipe(m)(x))", "RRef"),
        ("p = Pipe(m)\ndef f(): return p(x)", "RRef"),
        ("Pipe(m)(x).to_here(timeout=1)", "RRef"),
        ("y = Pipe(m)(x)\nif isinstance(y, RRef): y = y.local_value()", "RRef"),
        ("DDP(Pipe(m))(x).local_value()", "`DDP(Pipe(m))`"),
        ("y = Pipe(m)(x) if a else remote()\ny.local_value()", "no pipe's result"),
        ("p = Pipe(m)\nif a: p = other\np(x).local_value()", "no pipe's result"),
        ("p = Pipe(m)\nfor _ in a:\n p(x).local_value()\n p = other", "no pipe's result"),
        ("p = Pipe(m)\ndef f():\n global p\n p = other\np(x).local_value()", "no pipe's result"),
        ("def f(q): q(x).local_value()\nf(Pipe(m)); f(other)", "no pipe's result"),
        ("def f(q): q(x).local_value()\nf(Pipe(m)); spawn(f)", "no pipe's result"),
        ("m[0].register_forward_hook(h)\nPipe(m)", "register_forward_hook"),
        (f"from {TORCH} import WithDevice\nPipe(nn.Sequential(WithDevice(m, 0)))", "WithDevice"),
    ],
)
def test_torch_keeps_its_dialect_and_its_rrefs(body, reason):
    result = torch_pipe(body)
    assert_dialect(result, "TorchPipe", reason)
    assert result.code.count(".local_value()") == body.count(".local_value()")


def test_chunks_is_named_for_the_dialect_too():
    assert "Pipe(net, chunks=n)" in torch_pipe("Pipe(net, n)").code


def test_a_fallback_import_keeps_both_dialects():
    result = migrated(f"""
        from torch import nn
        try:
            from {TORCH} import Pipe
        except ImportError:
            from fairscale.nn import Pipe
        Pipe(nn.Sequential(nn.ReLU()), [1])
    """)
    assert "TorchPipe as Pipe" in result.code
    assert "FairscalePipe as Pipe" in result.code
    assert result.code.endswith("Pipe(nn.Sequential(nn.ReLU()), [1])\n")


CONTAINERS = [
    "m = nn.Sequential(nn.Sequential(nn.Linear(2, 2), LAYER).to(0))",
    "m = nn.Sequential(*[LAYER for _ in range(3)])",
    "m = nn.Sequential(OrderedDict([('a', LAYER)]))",
    "m = nn.Sequential(OrderedDict(a=LAYER))",
    "d = OrderedDict()\nd['a'] = LAYER\nm = nn.Sequential(d)",
    "ls = []\nls.append(LAYER)\nm = nn.Sequential(*ls)",
    "ls = []\nfor _ in a: ls += [LAYER]\nm = nn.Sequential(*ls)",
    "ls = []\nls += []\nls.extend([LAYER])\nm = nn.Sequential(*ls[1:] + [])",
    "def grow(ls): ls += [LAYER]\nls = []\ngrow(ls)\nm = nn.Sequential(*ls)",
    "m.add_module('a', LAYER)",
    "m[0] = LAYER",
    f"from {TORCH}._balance import balance_by_time as cost\nm[0] = LAYER\ncost(2, m, x)",
    "m.extra = LAYER",
    "def make(layer): return nn.Sequential(copy.deepcopy(layer))\nm = make(LAYER)",
    "m = nn.Sequential(*nn.Sequential(LAYER).children())",
    "m = nn.Sequential(nn.Sequential(nn.ReLU()))\nm[0].append(LAYER)",
    "m = nn.Sequential(nn.Sequential())\nfor stage in m: stage.append(LAYER)",
    f"from {TORCH}.utils import partition_model as cut\nm = cut(nn.Sequential(LAYER), [1])",
]


@pytest.mark.parametrize("build", CONTAINERS)
def test_every_layer_of_a_container_is_looked_at(build):
    assert_native(torch_pipe(f"{build}\nPipe(m)".replace("LAYER", "nn.Tanh()")))
    result = torch_pipe(f"{build}\nPipe(m)".replace("LAYER", "nn.LSTM(2, 2)"))
    assert_dialect(result, "TorchPipe", "`nn.LSTM(2, 2)` may give a tuple")


@pytest.mark.parametrize(
    "build",
    [
        "m = load()",
        "grow(m)",
        "m = nn.Sequential(nn.MaxPool2d(2, return_indices=True))",
        "m = nn.Sequential(nn.AdaptiveMaxPool2d(2, True))",
        "class N(nn.Module):\n def forward(s, x): return x\nm = nn.Sequential(*N().children())",
        "class N(nn.Sequential):\n def forward(s, x): return x\nm = nn.Sequential(N())",
        "m = nn.Sequential(*[layer for layer in m])\nfor m in m: pass",
    ],
)
def test_unknown_layers_keep_the_dialect(build):
    assert_dialect(torch_pipe(f"{build}\nPipe(m)"), "TorchPipe", "may give a tuple")


@pytest.mark.parametrize(
    ("forward", "native"),
    [
        ("return x.view(x.size(0), -1) * 2", True),
        ("return torch.relu(self.fc(x))[:, 0]", True),
        ("return self.rnn(x)[0]", True),
        ("y, _ = self.rnn(x); return self.fc(y)", True),
        ("x += self.fc(x); return x", True),
        ("for layer in self.stack: x = layer(x)\n        return x", True),
        ("for i in range(2): x = self.stack[i](x)\n        return -x", True),
        ("return x, x", False),
        ("return x.chunk(2)", False),
        ("return x.max(1)", False),
        ("return self.rnn(x)", False),
        ("return self.rnn(x)[1]", False),
        ("return self.same((x, x))", False),
        ("return (x,) + (x,)", False),
        ("return x if self.training else (x, x)", False),
        ("for _ in range(2): y = x; x = (y, y)\n        return y", False),
        ("return mask", False),
        ("return helper(x)", False),
        ("x = f(x) + f(x); " + "x = x + x; " * 40 + "return x", False),
    ],
)
def test_a_forward_is_read(forward, native):
    result = torch_pipe(f"""\
class Layer(nn.Module):
    def __init__(self):
        self.fc = nn.Linear(2, 2)
        self.rnn = nn.LSTM(2, 2)
        self.same = nn.Identity()
        self.stack = nn.ModuleList([nn.Linear(2, 2), nn.MaxPool1d(1)])
    def forward(self, x, mask=None):
        {forward}
Pipe(nn.Sequential(Layer()))""")
    if native:
        assert_native(result)
    else:
        assert_dialect(result, "TorchPipe", "`Layer()` may give a tuple")


@pytest.mark.parametrize(
    ("made", "forward", "native"),
    [
        ("nn.Parameter(torch.randn(2))", "x", True),
        ("nn.Dropout(0.0)", "x", True),
        ("nn.TransformerEncoderLayer(2, 2, dropout=0)", "x", True),
        ("nn.MultiheadAttention(2, 2)", "x", True),
        ("nn.Dropout()", "x", False),
        ("nn.TransformerEncoderLayer(2, 2)", "x", False),
        ("nn.MultiheadAttention(2, 2, 0.1)", "x", False),
        ("nn.LSTM(2, 2, 2, dropout=p)", "x", False),
        ("blocks.Block()", "x", False),
        ("None", "nn.functional.dropout(x)", False),
        ("None", "x + noise(x)", False),
    ],
)
def test_torch_s_stages_matter_to_random_layers(made, forward, native):
    source = f"""\
import blocks
from {TORCH}.utils import partition_model
def noise(x): return torch.empty_like(x).normal_()
class Layer(nn.Module):
    def __init__(self): self.inner = {made}
    def forward(self, x): return {forward}
m = nn.Sequential(Layer(), Layer())
"""
    assert_native(torch_pipe(f"{source}Pipe(partition_model(m, [1, 1]), 2)"))
    result = torch_pipe(f"{source}Pipe(m, 2)")
    if native:
        assert_native(result)
    else:
        assert_dialect(result, "TorchPipe", "random numbers")
