"""Decode one token at a time through the pipeline's layers, which keep no state of their own.

Each layer runs its own ``forward`` on the newest token alone, while its attentions are handed the
keys and values of the earlier ones. Those stay on the layer's device, so only that token's
activations pass from stage to stage.
"""

import copy
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from fairseq.modules import MultiheadAttention
from torch import Tensor, nn

from pipe_adapter._utils.undo import with_bindings
from pipe_adapter.batch import tree
from pipe_adapter.model.devices import physical

State = dict[str, dict[str, Tensor | None]]
"""An attention's ``incremental_state``. Each tensor has the batch on dimension 0."""


class _Rows(NamedTuple):
    size: int
    state: State


class _AttentionCache:
    """One attention's state. A stage takes micro-batches in order, so it is a queue of rows."""

    def __init__(self) -> None:
        self._unread: deque[_Rows] = deque()
        self._written: list[_Rows] = []

    def extend(self, size: int) -> State:
        """The state of the next ``size`` rows, for the attention to add a token to."""
        state: State = {}
        if self._unread:
            held = self._unread.popleft() if self._unread[0].size >= size else self._joined()
            state = held.state
            if held.size > size:
                rest = tree.map_tensors(lambda tensor: tensor[size:], state)
                self._unread.appendleft(_Rows(held.size - size, rest))
                state = tree.map_tensors(lambda tensor: tensor[:size], state)
        self._written.append(_Rows(size, state))
        return state

    def end_step(self, size: int) -> None:
        self._unread, self._written = deque(self._written), []
        while self.size() > size:  # `run --verify` tries a pipe's first call out beforehand.
            self._unread.popleft()

    def size(self) -> int:
        return sum(rows.size for rows in self._unread)

    def reorder(self, size: int, order_on: Callable[[torch.device], Tensor]) -> None:
        state = tree.map_tensors(
            lambda tensor: tensor.index_select(0, order_on(tensor.device)), self._joined().state
        )
        self._unread.append(_Rows(size, state))

    def _joined(self) -> _Rows:
        """Take all the rows. A beam may move to another micro-batch when a sentence ends."""
        size, states = self.size(), [rows.state for rows in self._unread]
        self._unread.clear()
        if len(states) == 1:
            return _Rows(size, states[0])
        columns = map(torch.cat, zip(*map(tree.tensors, states), strict=True))
        return _Rows(size, tree.map_tensors(lambda _: next(columns), states[0]))


class Search:
    """What the decoder's layers remember while one batch of sentences is translated."""

    def __init__(self) -> None:
        self.has_begun = False
        self._caches: dict[nn.Module, _AttentionCache] = defaultdict(_AttentionCache)
        self._tables: dict[tuple[nn.Module, torch.device], nn.Module] = {}

    def run(self, layer: nn.Module, value: tuple[Any, ...], device: torch.device) -> Any:
        """Run one of the decoder's layers on a micro-batch's newest token."""
        children = dict(layer.named_children())
        stand_ins: dict[str, Any] = {
            name: partial(self._attend, child)
            for name, child in children.items()
            if isinstance(child, MultiheadAttention)
        }
        if "embed_tokens" in children:
            stand_ins["embed_tokens"] = self._table_on(children["embed_tokens"], device)
        if hasattr(layer, "embed_positions"):
            *encoded, prefix = value
            value = (*encoded, prefix[:, -1:])
            positions: Any = layer.embed_positions
            if positions is not None:
                stand_ins["embed_positions"] = lambda *_, **__: positions(prefix, {})
        return with_bindings(_shadowing(layer, stand_ins), lambda: layer(value))

    def end_step(self, size: int) -> None:
        self.has_begun = True
        for held in self._caches.values():
            held.end_step(size)

    def reorder(self, order: Tensor) -> None:
        """Make row ``i`` what row ``order[i]`` was."""
        order_on = cache(order.to)
        for attention, held in self._caches.items():
            # A sentence's beams share one source, so that changes only when a sentence ends.
            if attention.self_attention or held.size() != len(order):
                held.reorder(len(order), order_on)

    def _attend(self, attention: nn.Module, query: Tensor, **kwargs: Any) -> Any:
        state = self._caches[attention].extend(query.size(1))
        return attention(query, **kwargs | {"incremental_state": state, "attn_mask": None})

    def _table_on(self, table: nn.Module, device: torch.device) -> nn.Module:
        """A shared table is copied once for each search. A pipe would copy it for each token."""
        if (table, device) not in self._tables:
            weights = {id(weight): weight.to(device) for weight in table.parameters()}
            is_there = all(weights[id(weight)] is weight for weight in table.parameters())
            self._tables[table, device] = table if is_there else copy.deepcopy(table, weights)
        return self._tables[table, device]


def _shadowing(layer: nn.Module, values: Mapping[str, Any]) -> Iterable[tuple[Any, str, Any]]:
    """An instance attribute is found before the child of the same name."""
    return [(vars(layer), name, value) for name, value in values.items()]


class DecodingStage(nn.Module):
    """One stage of the decoder. ``run`` is :meth:`Search.run`."""

    def __init__(self, layers: Iterable[nn.Module], device: torch.device) -> None:
        super().__init__()
        # Not as children: they are in place, and the pipe is to leave their shared table alone.
        self._layers = tuple(layers)
        self.device, self.physical_device = device, physical(device)

    def forward(self, value: Any, run: Callable[..., Any]) -> Any:
        for layer in self._layers:
            value = run(layer, value, self.physical_device)
        return value
