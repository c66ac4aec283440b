"""Padding-free batches, which hold all documents in one row."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from pipe_adapter import NotSplitWarning, explain, train_step
from pipe_adapter.batch.documents import read_call
from tests.blocks import models
from tests.libraries.support import assert_split, packed_batch, with_plain_copy

pytestmark = pytest.mark.filterwarnings("error::pipe_adapter.NotSplitWarning")

COLLATORS = {
    "positions": {},
    "offsets": {"return_flash_attn_kwargs": True, "return_seq_idx": True},
}
MODELS = {
    "llama": models.llama,
    "eager": lambda: models.llama(attn_implementation="eager"),
    "mixtral": models.mixtral,
}


class Documents(nn.Module):
    """Like flash attention, it goes by the offsets. ``leak`` of each token reaches the next."""

    def __init__(self, leak=0.0):
        super().__init__()
        self.embed, self.leak = nn.Embedding(models.VOCABULARY, models.WIDTH), leak
        self.blocks = nn.ModuleList(models.Residual() for _ in range(4))

    def forward(self, input_ids, cu_seq_lens_q, max_length_q, **_):
        lengths = cu_seq_lens_q.diff().tolist()
        assert cu_seq_lens_q.dtype == torch.int32 and max_length_q == max(lengths)
        x = torch.cat([part.cumsum(1) for part in self.embed(input_ids).split(lengths, 1)], 1)
        x = x + self.leak * functional.pad(x, (0, 0, 1, -1))
        for block in self.blocks:
            x = block(x)
        return {"logits": x, "loss": x.square().mean()}


@pytest.mark.parametrize("marks", COLLATORS)
@pytest.mark.parametrize("name", MODELS)
def test_training(name, marks):
    model, plain = with_plain_copy(MODELS[name]())
    for lengths in [(5, 2, 9, 3, 4, 7, 6), (3, 30, 2, 2, 8)]:
        models.assert_trains_alike(model, plain, packed_batch(lengths, **COLLATORS[marks]))
        assert_split(model)


def test_offsets_alone_and_a_mean_over_tokens():
    model, plain = with_plain_copy(Documents())
    batch = packed_batch(return_flash_attn_kwargs=True, return_position_ids=False)
    models.assert_trains_alike(model, plain, batch)
    assert_split(model)


def test_a_loss_fn_that_shifts_its_target():
    def loss_fn(output, labels):
        return functional.cross_entropy(output.logits[0, :-1], labels[0, 1:])

    model, plain = with_plain_copy(models.llama())
    batch = packed_batch()
    labels = batch.pop("labels")
    expected = loss_fn(plain(**batch), labels)
    expected.backward()
    with pytest.warns(NotSplitWarning):
        models.assert_near(train_step(model, **batch, target=labels, loss_fn=loss_fn), expected)
    models.assert_near(models.take_gradients(model), models.take_gradients(plain))
    assert_split(model)


def test_in_bfloat16_with_dropout():
    model, _ = with_plain_copy(models.llama(attention_dropout=0.1).bfloat16())
    train_step(model, **packed_batch())
    assert_split(model)


def test_documents_that_see_each_other_run_whole():
    model, plain = with_plain_copy(models.llama())
    with pytest.warns(NotSplitWarning):
        models.assert_trains_alike(model, plain, packed_batch() | {"use_cache": True})
    assert not explain(model).split


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_leak_below_the_rounding_runs_whole(dtype):
    model, plain = with_plain_copy(Documents(leak=0.01).to(dtype))
    batch = packed_batch([200] * 6, return_flash_attn_kwargs=True)
    with pytest.warns(NotSplitWarning):
        assert torch.equal(model(**batch)["logits"], plain(**batch)["logits"])


def test_a_first_label_that_counts_in_a_later_batch():
    model, plain = with_plain_copy(models.llama())
    batch = packed_batch([4] * 8)
    models.assert_trains_alike(model, plain, batch)
    batch["labels"][0, 8] = 5
    models.assert_trains_alike(model, plain, batch)
    assert_split(model)


def test_without_the_check_the_row_stays_whole():
    model, plain = with_plain_copy(models.llama(), exact=False)
    models.assert_trains_alike(model, plain, packed_batch() | {"use_cache": True})
    assert explain(model).chunks == 1


@pytest.mark.parametrize(
    ("lengths", "chunks", "tokens"),
    [
        ([2, 2, 2, 2, 8, 4, 4], 3, [8, 8, 8]),
        ([2, 2, 50], 3, [2, 2, 50]),
        ([50, 2, 2], 8, [50, 2, 2]),
        ([4, 4, 1, 1, 1], 4, [4, 7]),  # Padding stays with the last document.
    ],
)
def test_parts_have_about_equal_tokens(lengths, chunks, tokens):
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    batch = read_call((), {"position_ids": positions}, is_checked=True)
    pieces = batch.split(chunks).pieces
    assert [kwargs["position_ids"].size(1) for _, kwargs, _ in pieces] == tokens
    assert batch.count(chunks) == len(tokens)
