"""Notice that a rank is lost, free the ranks that wait for it, and find out which it was.

A rank that waits on gloo gets an exception when its peer's connection closes. One that waits for a
GPU's collective runs no Python, so threads watch for it: each listens to a neighbour in a ring of
all ranks, and passes on what it hears.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from enum import IntEnum
from typing import Any

import torch

_NEWS_TAG, _UNUSED_TAG = 1, 2**30
_FOREVER = timedelta(days=3650)
_CLOSING_SECONDS = 0.5  # A dead process's connections do not all close at once.
_ROLL_CALL_SECONDS = 5.0
_TIMED_OUT = "a rank timed out"


class News(IntEnum):
    LEAVING = 0
    """The neighbour is ending in good order."""
    LOST = 1
    """Some process has ended without saying so."""
    STOPPED = 2
    """Some rank has given up a call."""


class Monitor:
    def __init__(self, group: Any, release: Callable[[News], None]) -> None:
        """``group`` has all ranks, and no other use. ``release`` frees this rank from its waits."""
        self._group = group
        self._release = release
        self._rank, self._size = group.rank(), group.size()
        self._neighbours = {(self._rank + step) % self._size for step in (-1, 1)} - {self._rank}
        self._told = threading.Lock()  # Taken for good by the first to tell the neighbours.
        self._closing = False
        self._threads = [
            threading.Thread(target=self._watch, args=[rank], name="pipe-monitor", daemon=True)
            for rank in self._neighbours
        ]
        for thread in self._threads:
            thread.start()

    def close(self) -> None:
        """End the threads. One that came back from gloo as Python ends would abort the process."""
        self._closing = True
        self._tell(News.LEAVING)
        hang_up(self._group)
        for thread in self._threads:
            thread.join()

    def _watch(self, neighbour: int) -> None:
        heard = torch.empty(1, dtype=torch.uint8, device="cpu")
        try:
            self._group.recv([heard], neighbour, _NEWS_TAG).wait(_FOREVER)
            news = News(int(heard))
        except RuntimeError:
            news = News.LOST
        if news != News.LEAVING and not self._closing:
            self._spread(news)

    def _spread(self, news: News) -> None:
        self._tell(news)
        self._release(news)

    def _tell(self, news: News) -> None:
        if not self._told.acquire(blocking=False):
            return
        word = torch.tensor([news], dtype=torch.uint8, device="cpu")
        for rank in self._neighbours:
            with suppress(RuntimeError):  # The neighbour is the one that is lost.
                self._group.send([word], rank, _NEWS_TAG).wait(timedelta(seconds=2))

    # Finding the cause.

    def stop_all(self, error: BaseException, own: str, describe: Callable[[int], str]) -> str:
        """Stop every rank because of ``error``. Returns the cause: ``own``, or an earlier one."""
        cause = own
        if isinstance(error, RuntimeError):  # As all of gloo's and NCCL's are.
            if "Timed out waiting" in str(error):
                cause = _TIMED_OUT
            elif lost := self._lost():
                cause = f"{' and '.join(map(describe, lost))} exited or was killed"
        cause = self._first("failure", cause)
        self._spread(News.STOPPED)
        if cause != _TIMED_OUT:
            return cause
        hung = " and ".join(map(describe, self._absent()))
        return self._first("hung", f"{hung} did not answer within the timeout" if hung else own)

    def _lost(self) -> list[int]:
        deadline = time.monotonic() + _CLOSING_SECONDS
        while True:
            lost = [rank for rank in range(self._size) if self._is_gone(rank)]
            if lost or time.monotonic() >= deadline:
                return lost
            time.sleep(_CLOSING_SECONDS / 10)

    def _is_gone(self, rank: int) -> bool:
        try:
            if rank != self._rank:
                _listen(self._group, rank)
        except RuntimeError:
            return True
        return False

    def _absent(self) -> list[int]:
        """The ranks that were not waiting in a call. All that were have just been freed."""
        absent, deadline = list(range(self._size)), time.monotonic() + _ROLL_CALL_SECONDS
        try:
            store = self._group.get_group_store()
            store.set(f"waited/{self._rank}", "")
            while len(absent) > 1 and time.monotonic() < deadline:
                time.sleep(_CLOSING_SECONDS)
                absent = [rank for rank in absent if not store.check([f"waited/{rank}"])]
        except RuntimeError:
            return []
        return absent

    def _first(self, key: str, cause: str) -> str:
        """What the rank that noticed first has found. The others see only its consequences."""
        try:
            return self._group.get_group_store().compare_set(key, "", cause).decode()
        except RuntimeError:  # The store lived in the process that is gone.
            return cause


def hang_up(group: Any) -> None:
    """gloo has no abort, but it closes all of a group's connections when a wait times out."""
    for rank in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):
            _listen(group, rank).wait(timedelta(milliseconds=1))


def _listen(group: Any, rank: int) -> Any:
    return group.recv([torch.empty(1, device="cpu")], rank, _UNUSED_TAG)
