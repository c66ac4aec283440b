"""Map state keys between fairseq's ordinary transformer and its pipeline transformer.

The pipeline is one flat list of layers, each at ``model.partitions.<stage>.<number>``::

    embedding, encoder layers..., final norm, embedding, decoder layers..., output layer

fairscale's Pipe numbers them through, and torch's from 0 in every stage. Both keep their order,
and a layer's keys tell what it is, so reading needs neither the balance nor the numbering.
"""

import re
from collections import OrderedDict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pipe_adapter.keys.renaming import some
from pipe_adapter.model.balance import cut

_SLOT = re.compile(r"model\.partitions\.(\d+)\.(\d+)\.(.+)")
_TABLE = re.compile(r"embed_tokens(?:\.\d+)?(?:\.weight)?")
_LAYER = re.compile(r"(encoder|decoder)\.layers\.(\d+)\.(.+)")

SOURCE_TABLE = "encoder.embed_tokens.weight"
TARGET_TABLE = "decoder.embed_tokens.weight"
OUTPUT_TABLE = "decoder.output_projection.weight"
VERSIONS = ("encoder.version", "decoder.version")

#: Each encoder layer of fairseq 0.12.2 keeps these copies, and fills them in itself on load.
FUSED_COPIES = tuple(
    f"{name}_{kind}"
    for name in ("in_proj", "out_proj", "fc1", "fc2")
    for kind in ("weight", "bias")
)

# The ordinary model's parts in its order, each with the pipeline layer that holds it.
_PARTS = {
    "encoder.embed_tokens": "source",
    "encoder.embed_positions": "source",
    "encoder.layernorm_embedding": "source",
    "encoder.layers": None,
    "encoder.layer_norm": "norm",
    "decoder.embed_tokens": "target",
    "decoder.project_in_dim": "target",
    "decoder.embed_positions": "target",
    "decoder.layers": None,
    "decoder.layer_norm": "output",
    "decoder.project_out_dim": "output",
    "decoder.output_projection": "output",
}
_PLAIN_ORDER = list(_PARTS)
_PIPELINE_ORDER = _PLAIN_ORDER[:-3] + _PLAIN_ORDER[:-4:-1]


class Origin(NamedTuple):
    """An entry is one of ``pieces`` cut from the old entries ``keys``, laid side by side."""

    keys: tuple[str, ...]
    piece: int = 0
    pieces: int = 1

    def take(self, tensors: Sequence[Tensor]) -> Tensor:
        if len(tensors) == self.pieces:
            return tensors[self.piece]
        whole = tensors[0] if len(tensors) == 1 else torch.cat(list(tensors), dim=1)
        return whole.chunk(self.pieces, dim=1)[self.piece].contiguous()


@dataclass(frozen=True)
class PipelineKeys:
    """What the keys of one pipeline transformer depend on."""

    slots: Sequence[str]  # Each layer's path.
    encoder_layers: int
    tables: Mapping[str, Sequence[str]]  # The names of each embedding table's chunks in its layer.

    @classmethod
    def of(cls, keys: Collection[str]) -> "PipelineKeys":
        layers = _layers(keys)
        slots = list(layers)
        chunks = {slot: _table_names(tails) for slot, tails in layers.items()}
        holders = [slot for slot in slots if chunks[slot]]
        if len(holders) != 3 or holders[::2] != [slots[0], slots[-1]]:
            raise ValueError(
                "these are not the keys of a whole pipeline transformer, which has embed_tokens in "
                f"its first layer, its last and one between. Found in: {some(holders) or 'none'}."
            )
        boundary = slots.index(holders[1])
        encoder = [s for s in slots[1:boundary] if any("self_attn." in t for t in layers[s])]
        if len(encoder) == boundary - 1:
            slots.insert(boundary, "")  # The final norm is empty unless norms come first.
        tables = zip((SOURCE_TABLE, TARGET_TABLE, OUTPUT_TABLE), holders, strict=True)
        return cls(slots, len(encoder), {table: chunks[slot] for table, slot in tables})

    def paths(self) -> dict[str, str]:
        """Map each path in the ordinary model to the same part's path here."""
        norm = 1 + self.encoder_layers
        where = {"source": 0, "norm": norm, "target": norm + 1, "output": -1}
        paths = {
            part: f"{self.slots[where[layer]]}.{part.partition('.')[2]}"
            for part, layer in _PARTS.items()
            if layer is not None and self.slots[where[layer]]
        }
        stacks = {"encoder": self.slots[1:norm], "decoder": self.slots[norm + 2 : -1]}
        for side, slots in stacks.items():
            paths |= {f"{side}.layers.{index}": slot for index, slot in enumerate(slots)}
        return paths

    def table_keys(self, table: str) -> tuple[str, ...]:
        slot = self.paths()[table.removesuffix(".weight")].rpartition(".")[0]
        return tuple(f"{slot}.{name}" for name in self.tables[table])


def slots_for(balance: Sequence[int], *, numbered_through: bool = True) -> list[str]:
    """Each layer's path with ``balance``, as fairscale numbers them or else as torch does."""
    return [
        f"model.partitions.{stage}.{number if numbered_through else number - run[0]}"
        for stage, run in enumerate(cut(range(sum(balance)), balance))
        for number in run
    ]


def is_pipeline(keys: Iterable[str]) -> bool:
    return any(map(_SLOT.match, keys))


def is_fused_copy(key: str) -> bool:
    match = _LAYER.fullmatch(key)
    return match is not None and match[3] in FUSED_COPIES


def layer_counts(keys: Collection[str]) -> tuple[int, int]:
    """The number of encoder layers and of decoder layers, in either model's keys."""
    found = {match.group(1, 2) for match in map(_LAYER.fullmatch, plain_names(keys)) if match}
    encoder = sum(side == "encoder" for side, _ in found)
    return encoder, len(found) - encoder


def plain_names(keys: Collection[str]) -> dict[str, tuple[str, ...]]:
    """Map the ordinary model's keys to those in ``keys`` that hold their values."""
    if not is_pipeline(keys):
        return _modern_names(keys)
    layout = PipelineKeys.of(keys)
    names = {table: layout.table_keys(table) for table in layout.tables}
    in_tables = {key for chunks in names.values() for key in chunks}
    back = {path: plain for plain, path in layout.paths().items()}
    return names | {_moved(key, back): (key,) for key in keys if key not in in_tables}


def key_map(keys: Collection[str], layout: PipelineKeys | None) -> dict[str, Origin]:
    """Where each entry of the model with ``layout`` comes from, in the order of its parameters.

    None stands for the ordinary model. A key that has no place keeps its ordinary name.
    """
    names = plain_names(keys)
    order = _PLAIN_ORDER if layout is None else _PIPELINE_ORDER
    paths = {} if layout is None else layout.paths()
    origins: dict[str, Origin] = {}
    for name in sorted(names, key=lambda name: _rank(name, order)):
        if layout is not None and name in layout.tables:
            chunks = layout.table_keys(name)
            origins |= {key: Origin(names[name], i, len(chunks)) for i, key in enumerate(chunks)}
        else:
            origins[_moved(name, paths)] = Origin(names[name])
    return origins


def convert_weights(
    weights: Mapping[str, Any], layout: PipelineKeys | None
) -> OrderedDict[str, Any]:
    """Return ``weights``, which are either model's, for the model with ``layout``."""
    converted: OrderedDict[str, Any] = OrderedDict()
    made: dict[Any, Tensor] = {}  # A table that is tied is by far the largest tensor: make it once.
    for key, origin in key_map(weights, layout).items():
        parts = [weights[old] for old in origin.keys]
        if len(parts) == origin.pieces:
            converted[key] = origin.take(parts)
            continue
        same = (*((part.data_ptr(), part.shape) for part in parts), origin.piece, origin.pieces)
        if same not in made:
            made[same] = origin.take(parts)
        converted[key] = made[same]
    if layout is None:
        # Without these, fairseq takes the weights for early ones and drops the final norms.
        converted |= {key: torch.tensor([3.0]) for key in VERSIONS}
    return converted


def _modern_names(keys: Collection[str]) -> dict[str, tuple[str, ...]]:
    names: dict[str, tuple[str, ...]] = {
        OUTPUT_TABLE if key == "decoder.embed_out" else key: (key,)
        for key in keys
        if not (key in VERSIONS or key.endswith(".embed_positions.weights") or is_fused_copy(key))
    }
    if TARGET_TABLE in names:  # Before fairseq 0.10, a shared output table had no key.
        names.setdefault(OUTPUT_TABLE, names[TARGET_TABLE])
    return names


def _layers(keys: Iterable[str]) -> dict[str, list[str]]:
    """The keys within each layer of a pipeline, in the layers' order."""
    layers: dict[str, list[str]] = {}
    matches = filter(None, map(_SLOT.fullmatch, keys))
    for match in sorted(matches, key=lambda match: (int(match[1]), int(match[2]))):
        layers.setdefault(f"model.partitions.{match[1]}.{match[2]}", []).append(match[3])
    return layers


def _table_names(tails: Iterable[str]) -> list[str]:
    # By length first, so that chunk 10 comes after chunk 9.
    return sorted(filter(_TABLE.fullmatch, tails), key=lambda name: (len(name), name))


def _moved(key: str, paths: Mapping[str, str]) -> str:
    path = key
    while path := path.rpartition(".")[0]:
        if path in paths:
            return paths[path] + key[len(path) :]
    return key


def _rank(name: str, order: list[str]) -> tuple[int, int]:
    part = ".".join(name.split(".")[:2])
    layer = _LAYER.fullmatch(name)
    return order.index(part) if part in order else len(order), int(layer[2]) if layer else 0
