"""Split and join a ``PackedSequence``, whose data is ordered by time and not by row."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence


def count_rows(sequence: PackedSequence) -> int:
    return int(sequence.batch_sizes[0])  # It is always on the CPU.


def split(sequence: PackedSequence, rows: Sequence[int]) -> list[PackedSequence]:
    padded, lengths = pad_packed_sequence(sequence)
    is_sorted = sequence.sorted_indices is None
    return [
        pack_padded_sequence(part, its_lengths, enforce_sorted=is_sorted)
        for part, its_lengths in zip(padded.split(rows, 1), lengths.split(rows), strict=True)
    ]


def take(sequence: PackedSequence, rows: Sequence[int]) -> PackedSequence:
    padded, lengths = pad_packed_sequence(sequence)
    is_sorted = sequence.sorted_indices is None
    return pack_padded_sequence(padded[:, list(rows)], lengths[list(rows)], False, is_sorted)


def join(sequences: Sequence[PackedSequence]) -> PackedSequence:
    longest = max(len(sequence.batch_sizes) for sequence in sequences)
    parts = [pad_packed_sequence(sequence, total_length=longest) for sequence in sequences]
    padded = torch.cat([part for part, _ in parts], 1)
    lengths = torch.cat([its_lengths for _, its_lengths in parts])
    is_sorted = sequences[0].sorted_indices is None and bool((lengths.diff() <= 0).all())
    return pack_padded_sequence(padded, lengths, enforce_sorted=is_sorted)
