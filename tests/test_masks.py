import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

from pipe_adapter import generate_square_subsequent_mask as mask
from tests.support import assert_same_bits, needs_torch

FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
SIZES = [0, 1, 2, 31, 159, 160, 161, 300, 1025]


@given(st.integers(0, 600) | st.sampled_from(SIZES), st.sampled_from([*FLOATS, torch.bool]))
def test_equals_torchs_and_is_fresh(size, dtype):
    theirs = nn.Transformer.generate_square_subsequent_mask(size)
    expected = theirs.isinf() if dtype is torch.bool else theirs.to(dtype)
    ours = mask(size, dtype=dtype)
    assert_same_bits(ours, expected)
    assert ours.is_contiguous()
    ours.fill_(1)
    assert_same_bits(mask(size, dtype=dtype), expected)


@pytest.mark.parametrize("size", [3, 300])
def test_follows_the_default_dtype(size):
    torch.set_default_dtype(torch.float64)
    try:
        assert mask(size).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


@needs_torch(2, 0)
@pytest.mark.parametrize("size", [3, 300])
def test_follows_the_default_device(size):
    with torch.device("meta"):
        assert mask(size).is_meta
        assert not mask(size, "cpu").is_meta


@pytest.mark.parametrize("size", [3, 300])
@pytest.mark.parametrize("device", ["lazy", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_is_built_on_the_device(size, device, lazy):
    ours = mask(size, device)
    assert ours.device.type == device
    assert_same_bits(ours.cpu(), mask(size))


def test_bad_arguments():
    with pytest.raises(ValueError, match="negative"):
        mask(-1)
    with pytest.raises(TypeError, match="float dtype"):
        mask(3, dtype=torch.int64)
    with pytest.raises(TypeError):
        mask(3.5)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bool])
def test_attention_cannot_see_the_future(dtype):
    attention = nn.MultiheadAttention(4, 2, batch_first=True).double()
    x = torch.randn(1, 20, 4, dtype=torch.float64)
    whole = attention(x, x, x, attn_mask=mask(20, dtype=dtype), need_weights=False)[0]
    assert_close(whole[:, 9], attention(x[:, 9:10], x[:, :10], x[:, :10])[0][:, 0])


class Masked(nn.Module):
    def forward(self, x):
        size = x.size(0)
        return mask(size), mask(size, x.device, x.dtype), mask(size, dtype=torch.bool)


@pytest.mark.filterwarnings("ignore:.*deprecated")
def test_compiles_under_torchscript():
    scripted = torch.jit.script(Masked())
    for size in SIZES:
        x = torch.zeros(size, dtype=torch.float64)
        for actual, expected in zip(scripted(x), Masked()(x), strict=True):
            assert_same_bits(actual, expected)
    assert_same_bits(torch.jit.script(mask)(3), mask(3))


@pytest.mark.slow
@needs_torch(2, 3)
def test_compiles_without_a_graph_break():
    def masked(x):
        return x + mask(x.shape[0], x.device, x.dtype)

    compiled = torch.compile(masked, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in (5, 300):
        x = torch.randn(size, size)
        assert_same_bits(compiled(x), masked(x))
