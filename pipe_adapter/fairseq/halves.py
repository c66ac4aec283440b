"""The encoder and decoder that fairseq's generator calls, as pipes over the model's own layers.

fairseq's versions split and join every tensor on dimension 0, though the encoder's output has its
batch on dimension 1 and one input is a dummy of length 1. These say where each batch is.
"""

from collections.abc import Sequence
from typing import Any

from fairseq.models import FairseqDecoder, FairseqEncoder
from fairseq.models.fairseq_encoder import EncoderOut
from torch import Tensor, nn

from pipe_adapter.batch.microbatch import Chunk
from pipe_adapter.fairseq.placement import Placement
from pipe_adapter.pipe import Pipe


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
    return Pipe(nn.Sequential(*layers), balance, devices=devices, chunks=chunks, checkpoint="never")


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


class Decoder(FairseqDecoder):
    def __init__(self, pipe: Pipe) -> None:
        super().__init__(dictionary=None)
        self.model = pipe

    def forward(self, prev_output_tokens: Tensor, encoder_out: EncoderOut) -> tuple[Tensor]:
        states, padding = Chunk(encoder_out.encoder_out, 1), encoder_out.encoder_padding_mask
        logits = self.model((states, padding, prev_output_tokens))
        return (logits.to(prev_output_tokens.device),)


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
