"""What torch's Pipe wraps its output in."""

from typing import Any, NamedTuple, NoReturn

from torch.distributed import rpc


class LocalRRef(NamedTuple):
    """The local half of an RRef's interface, for a process that has not started RPC.

    It is a named tuple so that DDP and other wrappers find the tensors in it, as in a real RRef.
    """

    value: Any

    def local_value(self) -> Any:
        return self.value

    def to_here(self, timeout: float = -1.0) -> Any:
        return self.value

    def is_owner(self) -> bool:
        return True

    def confirmed_by_owner(self) -> bool:
        return True

    def __getitem__(self, index: Any) -> NoReturn:
        # As a tuple, it would hand out the whole output as item 0.
        raise TypeError(
            "torch's Pipe returns an RRef. Call .local_value() on it to get the output."
        )


def reference_to(value: Any) -> Any:
    """A real RRef if RPC is running, since that may be sent to other workers; else a local one."""
    return rpc.RRef(value) if _rpc_is_running() else LocalRRef(value)


def _rpc_is_running() -> bool:
    if not rpc.is_available():
        return False
    try:
        rpc.get_worker_info()
    except RuntimeError:
        return False
    return True
