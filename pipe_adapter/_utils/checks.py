"""Check a value that is on a GPU, without making the host wait for it in every step."""

import weakref
from collections.abc import Callable, Hashable
from queue import Empty, SimpleQueue

import torch
from torch import Tensor

from pipe_adapter._utils import accelerator

_UNDER_WAY = -1

_Pending = SimpleQueue[tuple[Tensor, Callable[[], None]]]


class DeviceChecks:
    """One pipe's checks. Each waits for its answer the first time, and is read late after that."""

    def __init__(self) -> None:
        self.failed: set[Hashable] = set()
        """For callers to note the checks after which they no longer assume that they hold."""
        self._seen: set[Hashable] = set()
        self._pending: _Pending = SimpleQueue()
        self._last_reading: object = None

    def is_prompt(self, key: Hashable, device: torch.device) -> bool:
        """Whether the check ``key`` may wait for ``device`` this time."""
        if not accelerator.has_streams(device):
            return True
        first = key not in self._seen
        self._seen.add(key)
        return first

    def expect(self, key: Hashable, holds: Tensor, otherwise: Callable[[], None]) -> None:
        """Call ``otherwise``, now or from a later :meth:`poll`, if ``holds`` is False."""
        if not self.is_prompt(key, holds.device):
            self.expect_later(holds, otherwise)
        elif not holds:
            otherwise()

    def expect_later(self, holds: Tensor, otherwise: Callable[[], None]) -> None:
        if self._last_reading is None:  # The last step has no next call.
            self._last_reading = weakref.finalize(self, _read, self._pending)
        # The answer overwrites pinned memory, so the host can tell without asking the GPU.
        answer = torch.empty((), dtype=torch.int8, device="cpu", pin_memory=True).fill_(_UNDER_WAY)
        answer.copy_(holds.to(torch.int8), non_blocking=True)
        self._pending.put((answer, otherwise))

    def poll(self) -> None:
        """Act on the answers that have arrived."""
        _read(self._pending)


def _read(pending: _Pending) -> None:
    failed = []
    for _ in range(pending.qsize()):
        try:
            answer, otherwise = pending.get_nowait()
        except Empty:  # Another caller took it.
            break
        if (value := int(answer)) == _UNDER_WAY:
            pending.put((answer, otherwise))
        elif not value:
            failed.append(otherwise)
    for otherwise in failed:
        otherwise()
