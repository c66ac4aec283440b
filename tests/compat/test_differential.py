"""The same programs on the real old libraries and on the shims."""

import inspect
from collections import OrderedDict
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from tests.compat.libraries import Apply, skip_pair

pytestmark = pytest.mark.filterwarnings("ignore:.*(deprecated|ProcessGroup)")


def assert_same(ours, real):
    """Equal in type, structure and value."""
    assert type(ours) is type(real)
    if isinstance(real, torch.Tensor):
        torch.testing.assert_close(ours, real, rtol=1e-9, atol=1e-10)
        assert ours.requires_grad == real.requires_grad
    elif isinstance(real, dict):
        assert_same(list(ours.items()), list(real.items()))
    elif isinstance(real, list | tuple):
        for pair in zip(ours, real, strict=True):
            assert_same(*pair)
    else:
        assert ours == real


def compare(program, ours, real):
    results = []
    for library in (ours, real):
        torch.manual_seed(0)
        results.append(program(library))
    assert_same(*results)


def described(library, pipe):
    layers = list(pipe)
    return {
        "options": (pipe.chunks, pipe.checkpoint, pipe.devices, pipe.training),
        "balance": pipe.balance if library.dialect != "torch" else None,
        "partitions": (type(pipe.partitions), [len(partition) for partition in pipe.partitions]),
        "layers": [type(layer).__name__ for layer in layers],
        "indexing": [layers.index(pipe[i]) for i in range(-len(pipe), len(pipe))],
        "modules": [name for name, _ in pipe.named_modules()],
        "state": dict(pipe.state_dict()),
        "gradients": {name: p.grad for name, p in pipe.named_parameters()},
    }


class Join(nn.Module):
    """Takes a pair, packed or not."""

    def forward(self, *pair):
        left, right = pair if len(pair) == 2 else pair[0]
        return left * right


SINGLE = {
    "linear": lambda: nn.Linear(4, 4),
    "frozen": lambda: nn.Linear(4, 4).requires_grad_(False),
    "tanh": nn.Tanh,
    "dropout": lambda: nn.Dropout(0.3),
    "norm": lambda: nn.BatchNorm1d(4),
    "mean norm": lambda: nn.BatchNorm1d(4, momentum=None, affine=False),
    "nested": lambda: nn.Sequential(nn.Linear(4, 4), nn.Sequential(nn.Dropout(0.2), nn.ELU())),
}


def make_layers(library, kinds):
    layers, last = [nn.Linear(4, 4)], []
    for kind in kinds:
        if kind == "pair":
            layers += [Apply(lambda x: (x.sin(), x.cos())), Join()]
        elif kind == "skip":
            save, use = skip_pair(library)
            layers.append(save)
            last.append(use)
        else:
            layers.append(SINGLE[kind]())
    return layers + last


@settings(max_examples=40)
@given(
    kinds=st.lists(st.sampled_from([*SINGLE, "pair", "skip"]), min_size=1, max_size=6),
    cuts=st.sets(st.integers(1, 8), max_size=3),
    rows=st.integers(1, 12),
    chunks=st.integers(1, 4),
    checkpoint=st.sampled_from(["always", "except_last", "never"]),
    deferred=st.booleans(),
    pair_out=st.booleans(),
)
def test_generated_programs_train_alike(
    ours, real, kinds, cuts, rows, chunks, checkpoint, deferred, pair_out
):
    # Steer clear of the old batch norm faults. Their right results are tested in test_batchnorm.py.
    if any("norm" in kind for kind in kinds):
        checkpoint = checkpoint if deferred else "never"
        chunks = len(torch.empty(rows).chunk(chunks))

    def program(library):
        layers = make_layers(library, kinds) + [Apply(lambda x: (x, x.exp()))] * pair_out
        edges = [0, *sorted(cut for cut in cuts if cut < len(layers)), len(layers)]
        balance = [stop - start for start, stop in pairwise(edges)]
        options = {"chunks": chunks, "checkpoint": checkpoint, "deferred_batch_norm": deferred}
        pipe = library.build(layers, balance, **options).double()
        optimizer = torch.optim.SGD(pipe.parameters(), lr=0.01)
        seen = []
        for training in (True, True, False):
            x = torch.randn(rows, 4, 4, dtype=torch.float64, requires_grad=True)
            optimizer.zero_grad()
            output = library.call(pipe.train(training), x)
            sum(part.sin().mean() for part in (output if pair_out else [output])).backward()
            optimizer.step()
            seen.append((output, x.grad))
        return seen, described(library, pipe), torch.rand(1)

    compare(program, ours, real)


def test_signatures_start_alike(ours, real):
    def parameters(function):
        # The old default device was "cuda". Ours is that if there is a GPU.
        found = inspect.signature(function).parameters.values()
        return [(p.name, p.kind, p.name == "device" or p.default) for p in found]

    for find in (
        lambda library: library.Pipe,
        lambda library: library.balance.balance_by_time,
        lambda library: library.balance.balance_by_size,
        lambda library: library.batchnorm.DeferredBatchNorm,
        lambda library: library.skip.skippable,
    ):
        earlier_releases = ("style", "unknown")
        own = [entry for entry in parameters(find(ours)) if entry[0] not in earlier_releases]
        assert own == parameters(find(real))


def plain(count=2):
    return [nn.Linear(4, 4) for _ in range(count)]


def two(library, **options):
    return library.build(plain(), [1, 1], **options)


def balanced(library, balance, devices=("cpu", "cpu"), module=None):
    if library.dialect == "torch":
        pytest.skip("torch's Pipe takes no balance")
    return library.Pipe(
        nn.Sequential(*plain()) if module is None else module, balance, devices=devices
    )


def direct(library, module):
    if library.dialect == "torch":
        return library.Pipe(module)
    return library.Pipe(module, [len(module)], devices=["cpu"])


def with_gradient():
    layer = nn.Linear(4, 4)
    layer(torch.ones(4)).sum().backward()
    return nn.Sequential(layer)


def timed(library, stages, module):
    return library.balance.balance_by_time(
        stages, module, torch.ones(2, 4), timeout=0.01, device="cpu"
    )


MISTAKES = {
    "no sequential": lambda lib: direct(lib, nn.ModuleList(plain())),
    "repeated child": lambda lib: direct(lib, nn.Sequential(*plain(1) * 2)),
    "zero chunks": lambda lib: two(lib, chunks=0),
    "word for chunks": lambda lib: two(lib, chunks="many"),
    "none for chunks": lambda lib: two(lib, chunks=None),
    "list for chunks": lambda lib: two(lib, chunks=[1, 1]),
    "bad checkpoint": lambda lib: two(lib, checkpoint="sometimes"),
    "bool checkpoint": lambda lib: two(lib, checkpoint=True),
    "unknown option": lambda lib: two(lib, style="fast"),
    "no balance": lambda lib: balanced(lib, None),
    "short balance": lambda lib: balanced(lib, [1]),
    "long balance": lambda lib: balanced(lib, [2, 2]),
    "empty stage": lambda lib: balanced(lib, [0, 2]),
    "negative stage": lambda lib: balanced(lib, [-1, 3]),
    "number for balance": lambda lib: balanced(lib, 2),
    "few devices": lambda lib: balanced(lib, [1, 1], ["cpu"]),
    "bad device": lambda lib: balanced(lib, [1, 1], ["cpu", "abacus"]),
    "cuda": lambda lib: two(lib).cuda(),
    "cpu": lambda lib: two(lib).cpu(),
    "to name": lambda lib: two(lib).to("cpu"),
    "to index": lambda lib: two(lib).to(0),
    "to device": lambda lib: two(lib).to(device=torch.device("cuda"), dtype=torch.half),
    "to tensor": lambda lib: two(lib).to(torch.ones(1)),
    "index": lambda lib: two(lib)[2],
    "negative index": lambda lib: two(lib)[-3],
    "no input": lambda lib: two(lib)(),
    "layer fails": lambda lib: lib.build([Apply(lambda x: {}["key"])], [1])(torch.ones(1)),
    "lone stash": lambda lib: direct(lib, nn.Sequential(skip_pair(lib)[0])),
    "pop first": lambda lib: direct(lib, nn.Sequential(*skip_pair(lib)[::-1])),
    "no stages to balance": lambda lib: timed(lib, 0, nn.Sequential(*plain())),
    "few layers to balance": lambda lib: timed(lib, 3, nn.Sequential(*plain())),
    "balance after backward": lambda lib: timed(lib, 1, with_gradient()),
}


@pytest.mark.parametrize("mistake", MISTAKES.values(), ids=MISTAKES)
def test_mistakes_raise_the_same_type(ours, real, mistake):
    with pytest.raises(Exception) as expected:
        mistake(real)
    with pytest.raises(expected.type):
        mistake(ours)


def test_named_layers_loose_arguments_and_casts(ours, real):
    def program(library):
        module = nn.Sequential(OrderedDict(zip(["a", "chunks", "c"], plain(3), strict=True))).eval()
        if library.dialect == "torch":
            pipe = library.Pipe(module, 2.9, "never")
        else:
            devices = iter(["cpu", torch.device("cpu:1"), "cpu"])
            pipe = library.Pipe(module, iter([2, 1]), devices=devices, chunks="2")
        assert pipe.to(torch.float64) is pipe
        return described(library, pipe), library.call(pipe, torch.randn(5, 4).double())

    compare(program, ours, real)


def test_a_balance_of_whole_floats_and_input_by_name(ours, real):
    compare(lambda library: balanced(library, [2 / 2] * 2)(input=torch.ones(2, 4)), ours, real)


def test_an_empty_model_is_the_identity(ours, real):
    def program(library):
        pipe = library.build([], [])
        return described(library, pipe), library.call(pipe, torch.ones(2))

    compare(program, ours, real)


def test_inputs_of_different_lengths_are_each_cut(ours, real):
    def program(library):
        layer = Apply(lambda *pair: tuple(x - x[0] for x in (pair if len(pair) == 2 else pair[0])))
        inputs = torch.randn(8, 3).requires_grad_(), torch.randn(24).requires_grad_()
        return library.call(library.build([layer], [1], chunks=4), *inputs)

    compare(program, ours, real)


@pytest.mark.parametrize("checkpoint", ["always", "except_last", "never"])
@pytest.mark.parametrize("training", [True, False])
def test_hooks_on_partitions_see_the_same_calls_and_phases(ours, real, checkpoint, training):
    def program(library):
        pipe = library.build(plain(3), [2, 1], chunks=3, checkpoint=checkpoint).train(training)
        calls = []
        for index, partition in enumerate(pipe.partitions):

            def hook(module, inputs, output, index=index):
                phase = library.root.is_checkpointing(), library.root.is_recomputing()
                calls.append((index, round(inputs[0].sum().item(), 4), phase))

            partition.register_forward_hook(hook)
        output = library.call(pipe, torch.randn(6, 4))
        forward = list(calls)
        output.sum().backward()
        return forward, sorted(calls)

    compare(program, ours, real)


def test_checkpoints_load_across(ours, real):
    def build(library):
        layers = [*skip_pair(library), nn.BatchNorm1d(4)]
        return library.build(layers, [1, 2], chunks=2, deferred_batch_norm=True)

    x = torch.randn(6, 4)
    for saver, loader in ((real, ours), (ours, real)):
        source, target = build(saver), build(loader)
        saver.call(source, x)
        target.load_state_dict(source.state_dict())
        assert torch.equal(loader.call(target.eval(), x), saver.call(source.eval(), x))


def test_the_checkpoint_function(ours, real):
    if real.dialect == "fairscale":
        pytest.skip("fairscale 0.4.13 has no such function")

    def program(library):
        layer, phases = nn.Sequential(nn.Linear(4, 4), nn.Dropout()), []

        def function(*pair):
            phases.append(
                (len(pair), library.root.is_checkpointing(), library.root.is_recomputing())
            )
            return layer(Join()(*pair))

        x = torch.randn(3, 4, requires_grad=True)
        output = library.checkpoint.checkpoint(function, (x, x.sin()))
        output.square().sum().backward()
        return output, phases, x.grad, layer[0].weight.grad

    compare(program, ours, real)


@pytest.mark.parametrize("ours", ["torch"], indirect=True)
class TestTorch:
    def test_values_that_are_no_tensors(self, ours, real):
        def program(library):
            def layer(x, mask, number, nothing, masks):
                return x * number + mask.sum() + masks[0].sum(), mask, number, nothing, (x, x)

            pipe = library.build([Apply(lambda *all: all), Apply(layer)], [1, 1], chunks=2).eval()
            mask = library.root.NoChunk(torch.rand(3, 3))
            return library.call(pipe, torch.randn(4, 2), mask, 3, None, [torch.rand(4, 2)])

        compare(program, ours, real)

    def test_grouping_and_opening_of_children(self, ours, real):
        def program(library):
            def on_meta(*layers):
                return library.root.WithDevice(nn.Sequential(*layers), "meta")

            pair = library.pipe.PipeSequential(Apply(lambda x: (x, x)), Join())
            children = [*plain(), nn.ReLU(), pair, on_meta(*plain()), on_meta(nn.ELU())]
            pipe = library.Pipe(nn.Sequential(*children, nn.Linear(4, 4, device="meta"), nn.ReLU()))
            assert all(isinstance(part, library.pipe.PipeSequential) for part in pipe.partitions)
            return described(library, pipe), pipe.partitions[3](torch.randn(2))

        compare(program, ours, real)

    def test_partition_model(self, ours, real):
        if real.utils is None:
            pytest.skip("this torch has no partition_model")

        def program(library):
            layers = nn.ModuleList([*plain(), nn.Tanh(), nn.Sequential(*plain())])
            pipe = library.Pipe(library.utils.partition_model(layers, [2, 1, 1], ["cpu"] * 3), 2)
            return described(library, pipe), library.call(pipe, torch.randn(4, 4))

        compare(program, ours, real)

    def test_the_result_is_a_real_rref_while_rpc_runs(self, ours, real):
        compare(lambda library: type(two(library)(torch.ones(1, 4))), ours, real)

    @pytest.mark.parametrize(
        "mistake",
        [
            lambda lib: lib.Pipe(
                nn.Sequential(nn.Sequential(*plain(1), nn.Linear(4, 4, device="meta")))
            ),
            lambda lib: lib.build([Join()], [1], chunks=4)(torch.ones(8), torch.ones(1)),
            lambda lib: lib.build([Apply(lambda x: (x, x if x[0] else 0))], [1], chunks=2).eval()(
                torch.arange(2.0)
            ),
        ],
        ids=["child on two devices", "uneven inputs", "uneven outputs"],
    )
    def test_mistakes(self, ours, real, mistake):
        test_mistakes_raise_the_same_type(ours, real, mistake)
