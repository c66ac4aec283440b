"""Send small Python values over gloo, which never waits for a GPU.

torch's ``*_object`` functions send a size and then the value, and cannot run in the background.
Here the size and the first bytes go together, and most values need no second message.
"""

import pickle
import struct
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist

T = TypeVar("T")

_SIZE = struct.Struct("<q")
_FIRST_BYTES = 4096
_as_tensor = partial(torch.frombuffer, dtype=torch.uint8)


def _encode(value: Any) -> tuple[bytearray, bytearray]:
    """The first message, and the rest."""
    content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    whole = bytearray(_SIZE.pack(len(content))) + content
    return whole[:_FIRST_BYTES].ljust(_FIRST_BYTES), whole[_FIRST_BYTES:]


def _bytes_to_come(first: bytearray) -> int:
    return max(0, _SIZE.size + _SIZE.unpack_from(first)[0] - _FIRST_BYTES)


def _decode(first: bytearray, rest: bytearray) -> Any:
    return pickle.loads(first[_SIZE.size :] + rest)  # It stops before any padding.


def isend(value: Any, rank: int, group: Any, tag: int) -> list[Any]:
    """Start to send ``value``, and return the work to wait for."""
    return [dist.isend(_as_tensor(part), rank, group, tag) for part in _encode(value) if part]


class PendingValue:
    """A value on its way. Made early, it lets the sender write without a round trip."""

    def __init__(self, rank: int, group: Any, tag: int) -> None:
        self._source = rank, group, tag
        self._first = bytearray(_FIRST_BYTES)
        self._work: Any = dist.irecv(_as_tensor(self._first), *self._source)

    def wait(self) -> Any:
        self._work.wait()
        if rest := bytearray(_bytes_to_come(self._first)):
            dist.recv(_as_tensor(rest), *self._source)
        return _decode(self._first, rest)


def broadcast(value: T, source: int, group: Any) -> T:
    """The ``value`` of the rank ``source``."""
    first, rest = _encode(value)
    dist.broadcast(_as_tensor(first), source, group)
    if dist.get_rank() != source:
        rest = bytearray(_bytes_to_come(first))
    if rest:
        dist.broadcast(_as_tensor(rest), source, group)
    return _decode(first, rest)


def all_gather(value: T, group: Any) -> list[T]:
    if group.size() == 1:
        return [value]
    first, rest = _encode(value)
    firsts = _all_gather_bytes(first, group)
    rests = _all_gather_bytes(rest.ljust(max(map(_bytes_to_come, firsts))), group)
    return list(map(_decode, firsts, rests))


def _all_gather_bytes(own: bytearray, group: Any) -> list[bytearray]:
    found = [bytearray(len(own)) for _ in range(group.size())]
    if own:
        dist.all_gather(list(map(_as_tensor, found)), _as_tensor(own), group)
    return found
