"""Tensors whose gradient must be whole before they get it: tied, hooked, or the caller's own.

For the length of a call the layers use a proxy, which collects this rank's part.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pipe_adapter._utils.torch_compat import has_gradient_hooks, parameter_slots, version
from pipe_adapter._utils.undo import Undo
from pipe_adapter.distributed.replicas import Gradients
from pipe_adapter.distributed.ties import Tie
from pipe_adapter.engine.microbatch import countable
from pipe_adapter.split.ties import shared_write_error
from pipe_adapter.stage.snapshot import equality


class _Proxy(NamedTuple):
    key: str
    """Its name on every rank."""
    tensor: Tensor
    leaf: Tensor
    group: Any
    """The ranks whose parts add up to its gradient; None for this rank alone."""


class PartialGradients:
    def __init__(self, layers: nn.Module, ties: Sequence[Tie], device: torch.device) -> None:
        self._layers = layers
        self._device = device
        self._ties = {tie.held_by(layers): tie for tie in ties}
        self._proxies: dict[int, _Proxy] = {}
        self._moved: dict[int, Tensor] = {}
        # Tied ones first, since their holders must come to them in the same order.
        tied = {t: tie.names[0] for t, tie in self._ties.items() if isinstance(t, nn.Parameter)}
        self.keys: dict[Tensor, str] = tied | {
            p: name for name, p in layers.named_parameters() if p not in tied
        }
        self._known = set(map(id, self.keys))
        self._versions = {parameter: version(parameter) for parameter in self.keys}
        self._buffers = {t: t.detach().clone() for t in self._ties if t not in tied}

    def make_proxies(self, outside: Sequence[Tensor], group: Any) -> None:
        """Make the proxies for a training step. Every rank of ``group`` has ``outside``."""
        for parameter in self._versions:
            tie = self._ties.get(parameter)
            if parameter.requires_grad and (tie or has_gradient_hooks(parameter)):
                leaf: Tensor = nn.Parameter(parameter.detach())
                self._add(_Proxy(self.keys[parameter], parameter, leaf, tie and tie.group))
        for index, tensor in enumerate(t for t in outside if t.requires_grad):
            leaf = tensor.detach().to(self._device).requires_grad_()
            self._add(_Proxy(f"input {index}", tensor, leaf, group))

    def _add(self, proxy: _Proxy) -> None:
        self._proxies[id(proxy.tensor)] = proxy
        self._known.discard(id(proxy.tensor))
        self._known.add(id(proxy.leaf))

    @contextmanager
    def in_force(self) -> Iterator[None]:
        undo = Undo()
        undo.bind(
            (table, name, self._proxies[id(parameter)].leaf)
            for table in map(parameter_slots, self._layers.modules() if self._proxies else ())
            for name, parameter in list(table.items())
            if id(parameter) in self._proxies
        )
        try:
            yield
        finally:
            undo.unwind()

    def on_device(self, tensor: Tensor) -> Tensor:
        """An input, keyword or target on this rank's device, copied there once in a call."""
        if id(tensor) in self._proxies:
            return self._proxies[id(tensor)].leaf
        if id(tensor) not in self._moved:
            self._moved[id(tensor)] = countable(tensor.to(self._device))
        return self._moved[id(tensor)]

    def is_known(self, leaf: Tensor) -> bool:
        """Whether a gradient that reaches ``leaf`` will be passed on to all who need it."""
        return id(leaf) in self._known

    def check_writes(self, *, replicated: bool) -> None:
        """Refuse a forward's write to a tensor that has copies, since it would reach only one."""
        changed = [
            buffer
            for buffer, before in self._buffers.items()
            if not equality(buffer, before) or self._ties[buffer].was_swapped(self._layers, before)
        ]
        with torch.no_grad():
            for buffer in changed:
                buffer.copy_(self._buffers[buffer])
        for parameter, seen in self._versions.items():
            if version(parameter) == seen:
                continue
            if parameter in self._ties:
                changed.append(parameter)
            elif replicated:
                raise RuntimeError(
                    f"A forward writes to the parameter {self.keys[parameter]}, so the replicas "
                    "would drift apart.\nMake that change between steps, on every rank."
                )
        if changed:
            raise shared_write_error(self._ties[changed[0]].names[0])

    def reached(self) -> dict[str, bool]:
        """The keys of all that have a gradient on this rank, and whether it is sparse."""
        found = {key: tensor.grad for tensor, key in self.keys.items()}
        found |= {proxy.key: proxy.leaf.grad for proxy in self._proxies.values()}
        return {key: gradient.is_sparse for key, gradient in found.items() if gradient is not None}

    def collect(self, reached: Collection[Mapping[str, bool]]) -> tuple[Gradients, Gradients]:
        """Sum over this replica, whose ranks ``reached`` these keys: (parameters, the caller's)."""
        parameters: Gradients = {}
        outside: Gradients = {}
        for key, tensor, leaf, group in self._proxies.values():
            if not any(key in keys for keys in reached):
                continue
            gradient, leaf.grad = leaf.grad, None
            if gradient is None:
                gradient = torch.zeros_like(leaf)
            if group is not None and group.size() > 1:
                gradient = gradient.to_dense().contiguous()
                dist.all_reduce(gradient, group=group)
                if all(keys.get(key, True) for keys in reached):
                    gradient = gradient.to_sparse(1)
            (parameters if tensor in self.keys else outside)[tensor] = gradient.to(tensor.device)
        return parameters, outside
