from collections import OrderedDict, namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from pipe_adapter import Chunk, NoChunk, NotSplitWarning, Pipe, generate_square_subsequent_mask
from pipe_adapter.batch import microbatch, tree
from tests.support import WORKER_EACH, Do, Watch, assert_all_split, layouts, modes

Pair = namedtuple("Pair", "left right")


@dataclass(frozen=True)
class Box:
    content: object
    label: str = "box"


def through(*layers, devices=WORKER_EACH, chunks=4, **options):
    model = nn.Sequential(*layers)
    return Pipe(model, [1] * len(model), devices=devices, chunks=chunks, **options)


def nested(leaves):
    return st.recursive(
        leaves,
        lambda inner: st.one_of(
            st.lists(inner, max_size=3),
            st.lists(inner, max_size=3).map(tuple),
            st.dictionaries(st.sampled_from("abc"), inner).map(OrderedDict),
            st.builds(Pair, inner, inner),
            st.builds(Box, inner),
        ),
        max_leaves=6,
    )


@given(st.data(), st.integers(1, 9), st.integers(1, 9), st.sampled_from([0, 1, -1]))
def test_join_undoes_split(data, rows, chunks, dim):
    tensor = st.builds(lambda: torch.randn(rows, 2, 3).movedim(0, dim))
    value = (data.draw(tensor), data.draw(nested(tensor | st.sampled_from([None, 3, "text"]))))
    split = microbatch.split(value, chunks, dim)
    assert_close([piece[0] for piece in split.pieces], list(value[0].chunk(chunks, dim)))
    joined = split.join(split.pieces)
    assert repr(joined) == repr(value)


@layouts
@modes
def test_any_value_passes_between_layers(devices, checkpoint):
    class Batch:
        def __init__(self, x):
            self.x = x

    def advance(batch):
        batch.x = batch.x.sin()
        return Box({"x": batch.x, "count": 2, "nothing": None, "best": batch.x.max(1)})

    pipe = through(Do(Batch), Do(advance), nn.Identity(), devices=devices, checkpoint=checkpoint)
    x = torch.randn(8, 3, requires_grad=True)
    output = pipe(x).content
    assert (output["count"], output["nothing"]) == (2, None)
    assert_close(output["best"].indices, x.sin().argmax(1))
    assert_close(torch.autograd.grad(output["x"].sum(), x)[0], x.cos())


def test_several_inputs_and_other_values_go_to_the_first_layer():
    log = []
    first = Do(lambda x, n, none, extra, log: log.append(len(x)) or x * n + extra["y"] * extra["t"])
    x, y = torch.randn(2, 6, 3)
    output = through(first, nn.Identity(), exact=False)(
        x, 2, None, {"y": y, "t": torch.tensor(3.0)}, log
    )
    assert_close(output, x * 2 + y * 3)
    assert log == [2, 2, 2]


def test_with_nothing_to_split_there_is_one_microbatch():
    x = torch.randn(8)
    assert_close(through(Do(lambda holder: holder.x))(NoChunk(SimpleNamespace(x=x))), x)


def test_time_major_attention():
    model = nn.Sequential(*(nn.TransformerEncoderLayer(4, 2, 8, 0.0) for _ in range(2)))
    x, mask = torch.randn(5, 8, 4), generate_square_subsequent_mask(5, dtype=torch.bool)
    padding = torch.arange(5) > torch.arange(8)[:, None]
    pipe = Pipe(model, [1, 1], devices=WORKER_EACH, chunks=4, batch_dim=1)
    output = pipe(x, src_mask=NoChunk(mask), src_key_padding_mask=Chunk(padding, 0))
    assert_close(output, model[1](model[0](x, mask, padding), mask, padding))
    assert_all_split(pipe)
    with pytest.warns(NotSplitWarning):  # Dimension 0 is the time.
        assert_close(Pipe(model, [1, 1], devices=WORKER_EACH, chunks=4)(x), model(x))


def test_a_view_that_works_on_the_batch_works_on_a_microbatch():
    x = torch.randn(3, 8, 2)
    assert_close(through(nn.Identity(), Do(lambda x: x.view(-1).view_as(x)), batch_dim=1)(x), x)


@pytest.mark.parametrize("other", [1, 5, 16])
def test_unchecked_inputs_that_disagree_on_the_batch_size(other):
    with pytest.raises(ValueError, match=rf"8 \(.*{other} \(.*\n.*NoChunk.*Chunk.*batch_dim"):
        through(Do(torch.add), exact=False)(torch.ones(8, 2), torch.ones(other, 2))


def test_a_tensor_without_the_batchs_rows_goes_whole():
    pipe, x, row = through(Do(torch.add)), torch.randn(8, 2), torch.randn(1, 2)
    assert_close(pipe(x, row), x + row)
    assert_all_split(pipe)


@pytest.mark.filterwarnings("ignore::pipe_adapter.NotSplitWarning")
def test_a_mask_as_long_as_the_batch():
    layer = nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True)
    x, mask = torch.randn(8, 8, 4), generate_square_subsequent_mask(8)
    assert_close(through(layer, nn.Identity())(x, src_mask=mask), layer(x, mask))


def test_bad_marks():
    with pytest.raises(TypeError, match="must be an int"):
        Chunk(torch.ones(2))
    with pytest.raises(ValueError, match="no dimension 2"):
        through(nn.Identity())(Chunk(torch.ones(4, 4), 2))


@modes
def test_marked_inputs_that_come_out_again_are_as_they_went_in(checkpoint, lazy):
    x, mask, time_major = torch.randn(8, 2), torch.randn(5, 5), torch.randn(3, 8)
    pipe = through(
        Do(lambda *v: v), nn.Identity(), devices=["cpu", lazy], checkpoint=checkpoint, exact=False
    )
    output = pipe(x, NoChunk(mask), Chunk(time_major, 1))
    assert_close(tree.map_tensors(torch.Tensor.cpu, output), (x, mask, time_major))


def test_a_scalar_is_the_plain_models_and_unchecked_ones_stack():
    pipe, x = through(Do(torch.sum)), torch.arange(7.0)
    assert pipe(x).tolist() == 21
    assert_all_split(pipe)
    assert through(Do(torch.sum), exact=False)(x).tolist() == [1, 5, 9, 6]


@pytest.mark.parametrize(
    ("last", "advice"),
    [
        (len, "different values"),
        (lambda x: x if len(x) == 2 else None, "differ in form"),
        (lambda x: {len(x): x}, "differ in form"),
        (lambda x: x @ x.T, "cannot be joined"),
    ],
)
def test_outputs_that_cannot_be_joined(last, advice):
    x = torch.ones(7, 3)
    with pytest.warns(NotSplitWarning):
        assert_close(through(nn.Identity(), Do(last))(x), last(x))
    with pytest.raises(ValueError, match=advice):
        through(Do(last), exact=False)(x)


def test_an_output_with_its_batch_elsewhere_is_joined_there():
    pipe, x = through(Do(torch.t)), torch.randn(8, 3)
    assert_close(pipe(x), x.t())
    assert_all_split(pipe)


@layouts
@modes
@pytest.mark.parametrize("tracked", [False, True])
@pytest.mark.parametrize("exact", [False, True])
def test_a_first_layer_may_write_to_its_input(devices, checkpoint, tracked, exact):
    layers = nn.Flatten(), nn.ReLU(inplace=True), nn.Linear(3, 3), Watch(id)
    x = torch.randn(8, 3, requires_grad=tracked)
    pipe = through(*layers, devices=devices, checkpoint=checkpoint, exact=exact)
    ours, theirs = (
        torch.autograd.grad(model(x * 1).square().sum(), layers[2].weight)
        for model in (pipe, nn.Sequential(*layers))
    )
    assert_close(ours, theirs)
