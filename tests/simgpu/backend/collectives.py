"""``simccl``: a process group for simulated GPUs that is as strict as NCCL, and runs over gloo.

- Tensors are dense, on the rank's own GPU, and of a dtype that NCCL has. Tags are ignored.
- A communicator runs its operations in the order of their launch. A send ends only when its
  receive is at the head of the peer's queue, so an order that deadlocks NCCL does so here.
- A batch of sends and receives is one operation on the group's communicator. A single one uses a
  communicator of the pair, and never meets one that is in a batch.
- A lost peer raises nothing: the operation waits until the group is aborted, and then returns.
- ``abort`` needs a group that was made with ``TORCH_NCCL_ASYNC_ERROR_HANDLING`` off.

Unlike NCCL's, ``wait`` blocks the host, and no operation takes simulated time.
"""

import os
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

DEADLOCK_SECONDS = 60
_UNSUPPORTED = (torch.int16, torch.uint16, torch.uint32, torch.uint64)
_Results = Sequence[tuple[Tensor, Tensor]]
"""Tensors on the GPU, each with the one on the host that it gets its values from."""


class _Work(dist.Work):
    def __init__(self, done: Future, results: _Results, aborted: threading.Event) -> None:
        super().__init__()
        self._done, self._results, self._aborted = done, list(results), aborted

    def wait(self, timeout: Any = None) -> bool:
        deadline = time.monotonic() + DEADLOCK_SECONDS
        while not self._done.done() or isinstance(self._done.exception(), RuntimeError):
            if self._aborted.wait(0.001):
                return True
            if time.monotonic() > deadline:
                raise AssertionError("NCCL would wait here for ever")
        self._done.result()
        while self._results:
            tensor, values = self._results.pop()
            tensor.detach().copy_(values)
        return True


class SimulatedGroup(dist.ProcessGroup):
    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._gloo = dist.ProcessGroupGloo(store, rank, size, timedelta(seconds=DEADLOCK_SECONDS))
        self._queues: dict[Hashable, ThreadPoolExecutor] = {}
        self._device: torch.device | None = None
        self._aborted = threading.Event()
        self._has_watchdog = os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "3") != "0"
        self._name = ""

    def getBackendName(self) -> str:
        return "simccl"

    def _set_group_name(self, name: str) -> None:
        self._name = name

    @property
    def group_name(self) -> str:
        return self._name

    def abort(self) -> None:
        if self._has_watchdog:
            os._exit(134)  # NCCL's watchdog takes the process down, with no Python error.
        self._aborted.set()

    def shutdown(self) -> None:
        for queue in self._queues.values():
            queue.shutdown(wait=False)

    def _on_host(self, tensor: Tensor) -> Tensor:
        self._device = self._device or tensor.device
        assert tensor.device.type == "sim", f"NCCL takes no tensor on {tensor.device}"
        assert tensor.device == self._device, "a rank must use one GPU"
        assert tensor.layout == torch.strided and tensor.is_contiguous(), "NCCL needs dense tensors"
        assert tensor.dtype not in _UNSUPPORTED, f"NCCL has no {tensor.dtype}"
        return tensor.detach().to("cpu", copy=True)

    def _launch(self, communicator: Hashable, job: Callable[[], Any], results: _Results) -> _Work:
        if communicator not in self._queues:
            self._queues[communicator] = ThreadPoolExecutor(1)
        return _Work(self._queues[communicator].submit(job), results, self._aborted)

    # From one rank to another.

    def exchange(self, transfers: Sequence[tuple[str, Tensor, int]], *, batched: bool) -> _Work:
        """Each transfer is ``"send"`` or ``"recv"``, a tensor and the peer."""
        kinds, tensors, peers = zip(*transfers, strict=True)
        values = list(map(self._on_host, tensors))

        def move(parts: Sequence[Tensor], tag: int) -> None:
            each = zip(kinds, parts, peers, strict=True)
            for work in [getattr(self._gloo, kind)([part], peer, tag) for kind, part, peer in each]:
                work.wait()

        def job() -> None:
            sizes = [torch.tensor([part.nbytes]) for part in values]
            move(sizes, 2 * batched)
            assert list(map(int, sizes)) == [part.nbytes for part in values], "the sizes differ"
            move(values, 2 * batched + 1)

        results = [(t, v) for k, t, v in zip(kinds, tensors, values, strict=True) if k == "recv"]
        return self._launch("group" if batched else peers[0], job, results)

    def send(self, tensors: list[Tensor], peer: int, tag: int = 0) -> _Work:
        return self.exchange([("send", tensors[0], peer)], batched=False)

    def recv(self, tensors: list[Tensor], peer: int, tag: int = 0) -> _Work:
        return self.exchange([("recv", tensors[0], peer)], batched=False)

    # Among all ranks.

    def _collective(self, start: Callable[[], Any], results: _Results) -> dist.Work:
        self._launch("group", lambda: start().wait(), results).wait()
        future: Any = torch.futures.Future()  # DDP asks the work for one.
        future.set_result([tensor for tensor, _ in results])
        return torch._C._distributed_c10d._create_work_from_future(future)

    def allreduce(self, tensors: list[Tensor], options: Any = None) -> dist.Work:
        values, options = [self._on_host(tensors[0])], options or dist.AllreduceOptions()
        return self._collective(
            lambda: self._gloo.allreduce(values, options), [(tensors[0], values[0])]
        )

    def broadcast(self, tensors: list[Tensor], options: Any) -> dist.Work:
        values = [self._on_host(tensors[0])]
        return self._collective(
            lambda: self._gloo.broadcast(values, options), [(tensors[0], values[0])]
        )

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], _: Any = None) -> Any:
        found, own = list(map(self._on_host, outputs[0])), self._on_host(inputs[0])
        results = list(zip(outputs[0], found, strict=True))
        return self._collective(lambda: self._gloo.allgather([found], [own]), results)


def register() -> None:
    """Make ``simccl`` the backend for tensors on simulated GPUs."""
    dist.Backend.register_backend("simccl", SimulatedGroup, devices=["sim"])
    dist.Backend.default_device_backend_map["sim"] = "simccl"
    others = dist.batch_isend_irecv

    def batch_isend_irecv(operations: list[dist.P2POp]) -> list[Any]:
        """A group that is written in Python is not told where a batch starts and ends."""
        if not operations or not isinstance(group := operations[0].group, SimulatedGroup):
            return others(operations)
        kinds = {dist.isend: "send", dist.irecv: "recv"}
        transfers = [(kinds[each.op], each.tensor, each.group_peer) for each in operations]
        return [group.exchange(transfers, batched=True)]

    dist.batch_isend_irecv = batch_isend_irecv
