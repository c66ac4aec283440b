"""The parts that need no second process."""

import copy
import pickle
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from pipe_adapter.distributed.agreement import fingerprint
from pipe_adapter.distributed.frames import FrameSizes
from pipe_adapter.distributed.layout import RankLayout, check_devices
from pipe_adapter.distributed.message import Message, unpack
from pipe_adapter.runtime.split_backward import backward_to_inputs
from tests.distributed.ranks import needs_pipelining

pytestmark = needs_pipelining
DTYPES = [torch.float64, torch.bfloat16, torch.int64, torch.bool, torch.complex64]


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 3), max_size=4))
    order = draw(st.permutations(range(len(shape))))
    return torch.randint(9, shape).to(draw(st.sampled_from(DTYPES))).permute(order)


@given(st.lists(tensors(), max_size=4), st.text())
def test_a_message_arrives_as_it_was_sent(values, text):
    sent = Message({"values": values, text: None}, torch.device("cpu"))
    arrived = unpack(sent.header, sent.payload())
    assert arrived.keys() == {"values", text}
    for value, expected in zip(arrived.get("values") or (), values, strict=True):
        assert_close(value, expected, rtol=0, atol=0, check_stride=expected.numel() > 0)


@given(st.lists(tensors(), max_size=4))
def test_a_fingerprint_goes_by_values_and_not_by_strides(values):
    copies = [value.contiguous() for value in values]
    assert fingerprint(values) == fingerprint(copies)
    if any(value.numel() for value in values):
        assert fingerprint(values) != fingerprint([(v == 0).to(v.dtype) for v in values])


def test_a_header_needs_no_values_from_the_device():
    on_device = torch.ones(3, 5, device="meta").t()  # Reading it would raise.
    with mock.patch("pipe_adapter.distributed.message._sendable", lambda tensor: tensor):
        sent = Message((on_device, torch.arange(3)), on_device.device)
    arrived, lengths = unpack(pickle.loads(pickle.dumps(sent.header)), sent.payload())
    assert (arrived.device, arrived.shape, arrived.stride()) == (on_device.device, (5, 3), (1, 5))
    assert lengths.tolist() == [0, 1, 2]


def test_frames_grow_at_once_and_shrink_late():
    sizes = FrameSizes(1)
    sizes.adapt([{0: 64}, {0: 64000}])
    (large,) = sizes.current
    history = []
    for _ in range(20):
        sizes.adapt([{0: 6400}])
        history += sizes.current
    assert 64000 <= large < 65000
    assert history[:10] == [large] * 10
    assert 6400 <= history[-1] < 7000


# Each makes a value from two earlier ones and a layer.
OPERATIONS = [
    lambda a, b, layer: layer(a).tanh(),
    lambda a, b, layer: a * b,
    lambda a, b, layer: a @ (layer.weight * layer.bias),
    lambda a, b, layer: layer.weight.exp()[:2],
    lambda a, b, layer: layer(a.detach()) + b,
    lambda a, b, layer: torch.stack(layer(a).chunk(3, 1)[:2]).sum(0) + b,
    lambda a, b, layer: hooked(layer(a)),
    lambda a, b, layer: checkpoint(layer, a, use_reentrant=False),
]


def hooked(tensor):
    tensor.register_hook(lambda gradient: gradient * 3)
    return tensor


@settings(max_examples=150)
@given(st.lists(st.tuples(*[st.integers(0, 7)] * 4), min_size=2, max_size=7))
def test_a_split_backward_gives_the_gradients_of_a_whole_one(program):
    torch.manual_seed(0)
    model, x, found = nn.ModuleList(nn.Linear(3, 3) for _ in range(3)), torch.randn(2, 3), []
    for split in (False, True):
        layers, values = copy.deepcopy(model).double(), [x.double().requires_grad_()]
        for operation, a, b, layer in program:
            earlier = values[a % len(values)], values[b % len(values)]
            values.append(OPERATIONS[operation](*earlier, layers[layer % 3]))
        roots, gradients = values[-2:], [torch.ones(2, 3).double()] * 2
        if split:
            rest = backward_to_inputs(roots, gradients, values[:1])
            found.append([copy.deepcopy(values[0].grad)])
            del roots, values, earlier
            rest()
        else:
            torch.autograd.backward(roots, gradients)
            found.append([values[0].grad])
        found[-1] += [parameter.grad for parameter in layers.parameters()]
    assert_close(*found)


def test_each_rank_takes_its_own_device(monkeypatch):
    monkeypatch.setenv("PIPE_ADAPTER_CPU", "1")
    monkeypatch.setenv("LOCAL_RANK", "7")
    layout = RankLayout.fit([2, 2], "1f1b", replicas=2, ranks=4)

    def indices(devices):
        return [layout.device_of(rank, devices).index for rank in range(4)]

    assert indices([3, 2, 1, 0]) == [3, 2, 1, 0]
    assert indices([4, 5]) == [4, 5, 4, 5]
    assert indices(None) == [7] * 4


def test_two_ranks_may_not_share_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.distributed, "is_backend_available", lambda name: name == "nccl")
    gpu = torch.device("cuda", 0)
    check_devices({0: (gpu, "on one machine"), 1: (gpu, "on another")})
    with pytest.raises(ValueError, match="Ranks 0 and 1 would share cuda:0"):
        check_devices({0: (gpu, "the same"), 1: (gpu, "the same")})
