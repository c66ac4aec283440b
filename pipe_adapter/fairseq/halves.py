"""The encoder and decoder that fairseq's generator calls, as pipes over the model's own layers.

fairseq's versions split and join every tensor on dimension 0, though the encoder's output has its
batch on dimension 1 and one input is a dummy of length 1. These say where each batch is.
"""

from collections.abc import Sequence
from functools import cached_property
from operator import methodcaller
from typing import Any

from fairseq.models import FairseqEncoder, FairseqIncrementalDecoder
from fairseq.models.fairseq_encoder import EncoderOut
from torch import Tensor, nn

from pipe_adapter._utils import accelerator
from pipe_adapter.batch import tree
from pipe_adapter.batch.markers import Chunk
from pipe_adapter.fairseq.incremental import DecodingStage, Search
from pipe_adapter.fairseq.placement import Placement
from pipe_adapter.model.balance import cut
from pipe_adapter.pipe import Pipe

_SEARCH = "pipe_adapter.search"
# Each micro-batch of a step reads all the weights, and with few rows that is most of its time.
_LEAST_ROWS = 128


def halves_of(whole: Pipe, encoder_size: int) -> tuple["Encoder", "Decoder"]:
    """Cut ``whole`` after ``encoder_size`` layers. Every layer stays where it is."""
    layers: list[Any] = list(whole)
    front, back = Placement(whole.balance, whole.devices).cut(encoder_size)
    front.balance[-1] += 1
    encoder = _pipe([*layers[:encoder_size], _BatchFirst()], front, whole.chunks)

    decoder_layers = layers[encoder_size:]
    if (table := layers[0].embed_tokens) is decoder_layers[0].embed_tokens:
        # A pipe moves a weight to the first stage that holds it, and lends it to the later ones.
        decoder_layers.insert(0, _Holder(table))
        back = Placement([1], whole.devices[:1]).join(back)
    return Encoder(encoder), Decoder(_pipe(decoder_layers, back, whole.chunks))


def _pipe(layers: Sequence[nn.Module], placement: Placement, chunks: int) -> Pipe:
    balance, devices = placement
    layout = nn.Sequential(*layers), balance
    return Pipe(*layout, devices=devices, chunks=chunks, checkpoint="never", exact=False)


class Encoder(FairseqEncoder):
    def __init__(self, pipe: Pipe) -> None:
        super().__init__(dictionary=None)
        self.model = pipe

    def forward(self, src_tokens: Tensor, src_lengths: Tensor | None = None) -> EncoderOut:
        # The generator keeps all that it works with on the device of the tokens.
        states, padding = (t.to(src_tokens.device) for t in self.model((src_tokens, None, None)))
        return EncoderOut(states.transpose(0, 1), padding, None, None, None, None)

    def reorder_encoder_out(self, encoder_out: EncoderOut, new_order: Tensor) -> EncoderOut:
        return encoder_out._replace(
            encoder_out=encoder_out.encoder_out.index_select(1, new_order),
            encoder_padding_mask=encoder_out.encoder_padding_mask.index_select(0, new_order),
        )


class Decoder(FairseqIncrementalDecoder):
    def __init__(self, pipe: Pipe) -> None:
        super().__init__(dictionary=None)
        self.model = pipe

    def forward(
        self,
        prev_output_tokens: Tensor,
        encoder_out: EncoderOut,
        incremental_state: dict[str, Any] | None = None,
    ) -> tuple[Tensor]:
        """The logits of every position, or with ``incremental_state`` those of the last."""
        if incremental_state is None:
            states, padding = encoder_out.encoder_out, encoder_out.encoder_padding_mask
            logits = self.model((Chunk(states, 1), padding, prev_output_tokens))
        else:
            search = incremental_state.setdefault(_SEARCH, Search())
            logits = self._step(prev_output_tokens, encoder_out, search)
            search.end_step(len(prev_output_tokens))
        return (logits.to(prev_output_tokens.device),)

    def _step(self, tokens: Tensor, encoder_out: EncoderOut, search: Search) -> Tensor:
        """The logits of the next token."""
        states, padding = encoder_out.encoder_out, encoder_out.encoder_padding_mask
        if search.has_begun:  # The attentions have kept what they need of the source.
            states = padding = None
        chunks = min(self.model.chunks, len(tokens) // _LEAST_ROWS)
        if chunks > 1:
            self._step_pipe.chunks = chunks
            split_states = None if states is None else Chunk(states, 1)
            return self._step_pipe((split_states, padding, tokens), run=search.run)

        # With one micro-batch no stages overlap, and a pipe's work for each call and each operator
        # would be a quarter of so short a step.
        value: Any = (states, padding, tokens)
        for stage in self._step_stages:
            with accelerator.selected(stage.physical_device):
                value = stage(
                    tree.map_tensors(methodcaller("to", stage.physical_device), value), search.run
                )
        return value

    def reorder_incremental_state(self, state: dict[str, Any], new_order: Tensor) -> None:
        if _SEARCH in state:
            state[_SEARCH].reorder(new_order)

    # fairseq's own also asks each layer, though the layers' state is all in the search.
    reorder_incremental_state_scripting = reorder_incremental_state

    @cached_property
    def _step_stages(self) -> list[DecodingStage]:
        """The same stages, for one token at a time."""
        stages = zip(cut(list(self.model), self.model.balance), self.model.devices, strict=True)
        return [
            DecodingStage(layers, device)
            for layers, device in stages
            if not isinstance(layers[0], _Holder)
        ]

    @cached_property
    def _step_pipe(self) -> Pipe:
        devices = [stage.device for stage in self._step_stages]
        return _pipe(self._step_stages, Placement([1] * len(devices), devices), 1)


class _BatchFirst(nn.Module):
    def forward(self, encoded: tuple[Tensor, Tensor, None]) -> tuple[Tensor, Tensor]:
        states, padding, _ = encoded
        return states.transpose(0, 1), padding


class _Holder(nn.Module):
    def __init__(self, table: nn.Module) -> None:
        super().__init__()
        self.table = table

    def forward(self, value: Any) -> Any:
        return value
