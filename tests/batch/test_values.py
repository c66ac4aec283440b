"""Batches and outputs that are not just tensors with equal rows."""

import copy
import warnings
from collections import UserDict
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import distributions, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch.utils import _pytree

from pipe_adapter import Chunk, NoChunk, NotSplitWarning, Pipe, PreChunked, explain
from pipe_adapter.batch import tree
from pipe_adapter.compat import FairscalePipe, TorchPipe
from tests.support import (
    WORKER_EACH,
    Do,
    assert_all_split,
    assert_same_gradients,
    modes,
    needs_torch,
    pair,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def through(*layers, chunks=4, **options):
    model = nn.Sequential(*layers, nn.Identity())
    return Pipe(model, [len(layers), 1], devices=WORKER_EACH, chunks=chunks, **options)


class Frozen(Mapping):
    def __init__(self, **items):
        self.store = items

    def __getitem__(self, key):
        return self.store[key]

    def __iter__(self):
        return iter(self.store)

    def __len__(self):
        return len(self.store)


class Wrapping(Frozen, MutableMapping):
    def __setitem__(self, key, value):
        self.store[key] = value

    def __delitem__(self, key):
        del self.store[key]


class Registered:
    __slots__ = ("x",)

    def __init__(self, x):
        self.x = x

    def __getitem__(self, key):
        return getattr(self, key)


register = getattr(_pytree, "register_pytree_node", None) or _pytree._register_pytree_node
register(Registered, lambda value: ([value.x], None), lambda items, _: Registered(*items))

HOLDERS = [dict, Frozen, Wrapping, Registered, UserDict, lambda x: MappingProxyType({"x": x})]


@pytest.mark.parametrize("holder", HOLDERS)
def test_mappings_and_pytrees_are_split_and_joined_and_left_as_they_were(holder):
    x, seen = torch.randn(7, 2, requires_grad=True), []
    batch = holder(x=x)
    output = through(Do(lambda b: seen.append(type(b)) or holder(x=b["x"].sin())), exact=False)(
        batch
    )
    assert batch["x"] is x
    assert seen[:4] == [type(batch)] * 4
    assert_close(torch.autograd.grad(output["x"].sum(), x)[0], x.cos())


@pytest.mark.parametrize("holder", [Frozen, Registered])
def test_such_a_value_still_goes_whole_if_it_has_other_rows(holder):
    x, table = torch.randn(8, 3), torch.randn(3, 5)
    assert_close(through(Do(lambda x, held: x @ held["x"]))(x, holder(x=table)), x @ table)


def test_a_list_with_an_item_for_each_row():
    pipe = through(Do(lambda x, lengths: x * torch.tensor(lengths[: len(x)])[:, None]))
    x, lengths = torch.randn(7, 2), [3, 1, 4, 1, 5, 9, 2]
    assert_close(pipe(x, Chunk(lengths)), x * torch.tensor(lengths)[:, None])
    assert_all_split(pipe)
    assert_close(pipe(x, lengths), x * torch.tensor(lengths)[:, None])
    with pytest.warns(NotSplitWarning, match="depends on how the batch is cut"):
        assert_close(pipe(x, NoChunk(lengths)), x * torch.tensor(lengths)[:, None])
    with pytest.raises(ValueError, match=r"7 \(dimension 0.*6 \(a list\)"):
        through(nn.Identity(), exact=False)(x, Chunk(lengths[1:]))


@pytest.mark.parametrize("count", [5, 6, 12])
def test_images_of_different_sizes(count):
    images = [torch.randn(3, 4 + index, 9) for index in range(count)]
    pool = Do(lambda images: torch.stack([image.mean((1, 2)) for image in images]))
    assert_close(through(pool)(Chunk(images)), pool(images))
    each = Do(lambda images: [image.sin() for image in images])
    assert_close(through(each)(Chunk(images)), each(images))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", NotSplitWarning)
        assert_close(through(pool)(images), pool(images))
        assert_close(through(Do(lambda images: images[0]))(images), images[0])


def test_fields_in_a_list_are_not_taken_for_rows():
    x = torch.randn(8, 3, 4)
    features = [x, x[:, :2].contiguous()]
    assert_close(through(nn.Identity())(features), features)
    output = through(Do(lambda x: [x.flatten(0, 1), x.sum()]))(x)
    assert_close(output, [x.flatten(0, 1), x.sum()])


def test_a_list_of_values_for_each_row_is_joined():
    assert through(Do(torch.Tensor.tolist))(torch.arange(8)) == list(range(8))


def test_an_object_that_holds_the_batch():
    graphs = [SimpleNamespace(nodes=torch.randn(n, 2)) for n in (3, 5)]
    pipe = through(Do(lambda graph: graph.nodes.sum(0, keepdim=True)))
    assert_close(pipe(graphs[0]), graphs[0].nodes.sum(0, keepdim=True))
    assert explain(pipe).chunks == 1
    assert_close(pipe(PreChunked(graphs)), [g.nodes.sum(0, keepdim=True) for g in graphs])


@pytest.mark.parametrize("sizes", [[1, 5, 2], [8]])
def test_plain_tensors_are_cut_where_the_caller_cut(sizes):
    x, y = torch.randn(2, 8, 2)
    assert_close(through(Do(torch.add))(PreChunked(x.split(sizes)), y), x + y)


def test_a_mask_for_each_head():
    class Attend(nn.MultiheadAttention):
        def forward(self, x, mask):
            return super().forward(x, x, x, attn_mask=mask)[0]

    layer, x, mask = Attend(4, 2, batch_first=True), torch.randn(6, 3, 4), torch.randn(12, 3, 3)
    assert_close(through(layer, chunks=1)(x, mask=mask), layer(x, mask))
    assert_close(through(layer)(x, mask=PreChunked(mask.chunk(3))), layer(x, mask))


@pytest.mark.parametrize(
    ("make", "error", "advice"),
    [
        (lambda x: (PreChunked(x), x), TypeError, "takes a list"),
        (lambda x: (PreChunked([]), x), ValueError, "at least one"),
        (lambda x: (PreChunked([x]), PreChunked([x, x])), ValueError, "as many"),
        (lambda x: (PreChunked([x] * 5), x), ValueError, "where to cut 4 rows"),
        (lambda x: (NoChunk([PreChunked([x])]), x), ValueError, "outermost"),
        (lambda x: (NoChunk(Chunk(x, 0)), x), TypeError, "one of the two"),
        (lambda x: (Chunk({"x": x}), x), TypeError, "PreChunked"),
        (lambda x: (Chunk([1, 2], 1), x), ValueError, "no dimension 1"),
    ],
)
def test_bad_markers(make, error, advice):
    with pytest.raises(error, match=advice):
        through(Do(torch.add))(*make(torch.ones(4)))


@modes
@pytest.mark.parametrize("chunks", [1, 3])
@pytest.mark.parametrize("lengths", [(5, 4, 4, 2, 1), (2, 5, 1, 4, 4)])
def test_a_packed_sequence(lengths, chunks, checkpoint):
    model = nn.Sequential(nn.Identity(), nn.LSTM(2, 3, 2, batch_first=True))
    pipe, plain = pair(model, [1, 1], devices=WORKER_EACH, chunks=chunks, checkpoint=checkpoint)
    x = pack_sequence([torch.randn(n, 2) for n in lengths], enforce_sorted=lengths[0] == 5)
    ours, theirs = pipe(x), plain(x)
    assert_close(ours, theirs)
    for output, (state, _) in (ours, theirs):
        (output.data.sum() + state.sum()).backward()
    assert_same_gradients(pipe, plain)


@pytest.mark.parametrize("depth", [1, 2])
def test_a_last_recurrent_layers_state(depth):
    layer, x = nn.GRU(3, 5, depth, batch_first=True), torch.randn(8, 4, 3)
    pipe = Pipe(nn.Sequential(nn.Identity(), layer), [1, 1], devices=WORKER_EACH, chunks=4)
    assert_close(pipe(x), layer(x))
    assert_all_split(pipe)


@pytest.mark.parametrize(
    "last", [lambda x: x.mean(0), lambda x: x.std().view(1), lambda x: x.T @ x]
)
def test_an_output_with_no_batch_runs_whole(last):
    x = torch.randn(8, 3)
    with pytest.warns(NotSplitWarning):
        assert_close(through(Do(last))(x), last(x))


def test_outputs_whose_rows_are_flattened_selected_or_moved_stay_split():
    x = torch.arange(21.0).view(7, 3)
    for last in (torch.flatten, lambda x: x[x % 4 == 0], lambda x: x[None]):
        assert_close(through(Do(last))(x), last(x))


@pytest.mark.parametrize(
    "make",
    [
        lambda x: distributions.Normal(x, 1.0),
        lambda x: distributions.Categorical(logits=x),
        lambda x: distributions.Dirichlet(x.exp()),
        lambda x: distributions.Independent(distributions.Normal(x, x.exp()), 1),
    ],
)
def test_distributions(make):
    x = torch.randn(8, 2)
    ours, theirs = through(Do(make))(x), make(x)
    assert (ours.batch_shape, ours.event_shape) == (theirs.batch_shape, theirs.event_shape)
    assert_close(ours.log_prob(sample := theirs.sample()), theirs.log_prob(sample))


def test_objects_with_sizes_of_their_own():
    @dataclass
    class Shaped:
        x: torch.Tensor
        shape: torch.Size

    x = torch.randn(8, 2)
    assert through(Do(lambda x: Shaped(x, x.shape)))(x).shape == x.shape
    with pytest.warns(NotSplitWarning, match="cannot be joined"):
        assert through(Do(lambda x: SimpleNamespace(x=x, batch_size=len(x))))(x).batch_size == 8
    normal = Do(lambda x: distributions.MultivariateNormal(x, torch.eye(2)))
    with pytest.warns(NotSplitWarning):
        assert_close(through(normal)(x).log_prob(x.sin()), normal(x).log_prob(x.sin()))
    with pytest.raises(ValueError, match="Return their parameters"):
        through(normal, exact=False)(x)


class Remember(nn.Module):
    def __init__(self, store):
        super().__init__()
        self.store = store

    def forward(self, x, cache):
        return self.store(x, cache)


@pytest.mark.parametrize(
    ("make", "store"),
    [
        (dict, lambda x, cache: cache.setdefault(0, x)),
        (list, lambda x, cache: cache.append(x) or x),
        (SimpleNamespace, lambda x, cache: setattr(cache, "keys", [x]) or x),
    ],
)
def test_a_cache_of_ones_own(make, store):
    pipe, x = through(Remember(store), chunks=2).eval(), torch.randn(4, 3)
    ours, theirs = make(), make()
    with pytest.warns(NotSplitWarning, match="changes.*cache"):
        assert_close(pipe(x, cache=ours), store(x, theirs))
    assert repr(ours) == repr(theirs)
    assert_close(pipe(x, cache=PreChunked([make(), make()])), x)


@modes
@pytest.mark.parametrize("kind", ["DynamicCache", "StaticCache"])
def test_a_cache_of_transformers(kind, checkpoint):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(num_hidden_layers=2, num_attention_heads=1, hidden_size=4)

    def attend(index):
        return Remember(lambda x, cache: x * cache.update(x, x.sin(), index)[1].sum(2, True))

    layers = attend(0), attend(1)
    model = nn.Sequential(*layers)
    pipe = Pipe(model, [1, 1], devices=WORKER_EACH, chunks=2, checkpoint=checkpoint)
    options = {"max_cache_len": 8} if kind == "StaticCache" else {}
    ours, theirs = (getattr(transformers, kind)(config=config, **options) for _ in range(2))
    for length in (3, 1):
        x = torch.randn(5, 1, length, 4)
        assert_close(pipe(x, cache=ours), layers[1](layers[0](x, theirs), theirs))
    assert_close(ours.layers[1].values, theirs.layers[1].values)
    assert ours.get_seq_length() == 4


def test_a_dialect_warns_of_time_first_layers_only_if_nothing_may_have_transposed():
    layer, x = nn.TransformerEncoderLayer(4, 2, 8, 0.0), torch.randn(6, 6, 4)
    TorchPipe(nn.Sequential(Do(lambda x: x.transpose(0, 1)), layer), chunks=2)
    with pytest.warns(UserWarning, match=r"set pipe\.batch_dim = 1"):
        pipe = FairscalePipe(nn.Sequential(nn.ReLU(), layer), [1, 1], devices=WORKER_EACH, chunks=2)
    pipe.batch_dim = 1
    assert_close(pipe(x), layer(x.relu()))


# Any nesting of markers, with any of these losses.


def flattened(output, labels, **options):
    return F.cross_entropy(output.flatten(0, 1), labels.flatten(), **options)


LOSSES = [
    flattened,
    lambda o, t: flattened(o[:, :-1], t[:, 1:], label_smoothing=0.1) + o.square().mean(),
    lambda o, t: flattened(o, t, weight=torch.arange(3.0).double()),
    lambda o, t: flattened(o, t, reduction="sum"),
    lambda o, t: flattened(o, t, reduction="sum") / len(o),
    lambda o, t: flattened(o, t, reduction="sum") / (t >= 0).sum().clamp(min=1),
    lambda o, t: flattened(o, t).sqrt(),
]
MARKS = {
    "plain": (lambda x, sizes: x, lambda got: got),
    "list": (lambda x, sizes: Chunk(list(x)), torch.stack),
    "other dim": (lambda x, sizes: Chunk(x.transpose(0, 1), 1), lambda got: got.transpose(0, 1)),
    "pre-chunked": (lambda x, sizes: PreChunked(x.split(sizes)), lambda got: got),
}
parts = st.tuples(st.sampled_from(list(MARKS)), st.lists(st.sampled_from(HOLDERS), max_size=2))


@given(
    st.lists(st.integers(1, 3), min_size=1, max_size=4),
    st.integers(1, 5),
    st.tuples(parts, parts, parts),
    st.sampled_from(LOSSES),
    st.integers(0, 1000),
)
def test_the_plain_models_result(sizes, chunks, forms, loss_fn, seed):
    torch.manual_seed(seed)
    x, y = torch.randn(2, sum(sizes), 4, 3, dtype=torch.float64)
    labels = torch.randint(3, x.shape[:2]).masked_fill(torch.rand(x.shape[:2]) < 0.6, -100)
    scale = torch.randn(3, dtype=torch.float64)

    def wrap(tensor, form):
        value = MARKS[form[0]][0](tensor, sizes)
        for holder in form[1]:
            value = holder(x=value)
        return value

    def unwrap(value, form):
        for _ in form[1]:
            value = value["x"]
        return MARKS[form[0]][1](value)

    linear = nn.Linear(3, 3).double()
    plain = copy.deepcopy(linear)
    first = Do(lambda a, b, scale: unwrap(a, forms[0]) * scale + unwrap(b, forms[1]))
    batch = [wrap(tensor, form) for tensor, form in zip((x, y, labels), forms, strict=True)]
    before = [(leaf, copy.deepcopy(leaf)) for leaf in leaves(batch)]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        loss = through(first, linear, chunks=chunks).train_step(
            *batch[:2],
            NoChunk(scale),
            target=batch[2],
            loss_fn=lambda output, target: loss_fn(output, unwrap(target, forms[2])),
        )
    for (leaf, value), now in zip(before, leaves(batch), strict=True):
        assert now is leaf
        assert_close(getattr(leaf, "tensor", leaf), getattr(value, "tensor", value))
    assert all(warning.category is NotSplitWarning for warning in caught)
    has_list = any(form[0] == "list" for form in forms)  # Its items may have any sizes.
    is_hidden = has_list or bool((labels < 0).all(1).any())  # A row of padding shows nothing.
    assert not caught or loss_fn is LOSSES[-1] or is_hidden, str(caught[0].message)
    expected = loss_fn(plain(x * scale + y), labels)
    assert_close(loss, expected, equal_nan=True)
    if not expected.isnan():
        expected.backward()
        assert_same_gradients(linear, plain)


def leaves(value):
    found = []
    tree.map_leaves(lambda leaf: found.append(leaf) or leaf, value, objects=False)
    return found


@needs_torch(2, 3)
def test_a_pytree_class_that_flattens_to_temporaries():
    class Pair:
        def __init__(self, first, second):
            self.first, self.second = first, second

    torch.utils._pytree.register_pytree_node(
        Pair, lambda p: ([[p.first], [p.second + 0]], None), lambda c, _: Pair(c[0][0], c[1][0])
    )
    pairs = [Pair(torch.tensor(2 * i), torch.tensor(2 * i + 1)) for i in range(9)]
    assert tree.tensors(pairs) == list(range(18))
    assert tree.tensors(tree.map_tensors(torch.neg, pairs)) == list(range(0, -18, -1))
