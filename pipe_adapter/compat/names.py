"""The old libraries' names, and what stands in for each. The shims and ``migrate`` both read it.

This is data only: importing it imports no torch.
"""

from typing import NamedTuple


class Served(NamedTuple):
    """An old name whose stand-in is ``from module import name``."""

    module: str
    name: str


class Refused(NamedTuple):
    """An old name with no stand-in. Importing it succeeds, and using it gives the advice."""

    advice: str


Names = dict[str, Served | Refused]

FAIRSCALE = "fairscale.nn.pipe"
TORCHGPIPE = "torchgpipe"
TORCH = ("torch.distributed.pipeline", "torch.distributed._pipeline")

#: The shims replace these packages whole. The rest of fairscale and of torch stays as it is.
ROOTS = (FAIRSCALE, TORCHGPIPE, *TORCH)

#: The releases whose behaviour is reproduced.
FAIRSCALE_VERSION = "0.4.13"
TORCHGPIPE_VERSION = "0.0.7"

#: The advice for anything under a root that :data:`NAMES` does not list.
INTERNAL = (
    "pipe-adapter serves the old libraries' public names, not their internals. "
    "Use pipe_adapter.Pipe for one process, or pipe_adapter.DistributedPipe for many."
)

MANY_PROCESSES = Refused(
    "It belongs to fairscale's multi-process pipelines, which pipe-adapter does not reproduce. "
    "Use pipe_adapter.DistributedPipe(module, balance, chunks=...) under torchrun."
)


def _served(module: str, *names: str) -> Names:
    return {name: Served(module, name) for name in names}


def _compat(*names: str) -> Names:
    return _served("pipe_adapter.compat", *names)


def _unpacking(*names: str) -> Names:
    """torch's versions of these unpack a tuple into arguments."""
    return {name: Served("pipe_adapter.compat", f"torch_{name}") for name in names}


def _refused(*names: str) -> Names:
    return dict.fromkeys(names, MANY_PROCESSES)


_PHASES = _compat("is_checkpointing", "is_recomputing")
_BALANCE = _compat("balance_by_time", "balance_by_size")
_SOLVE: Names = {"solve": Served("pipe_adapter.compat", "block_partition")}
_STYLE = _compat("PipelineStyle")
_CHECKS = _compat("verify_module", "BalanceError")
_NO_CHUNK = _served("pipe_adapter", "NoChunk")
_SKIPS = _served("pipe_adapter.skip", "skippable", "stash", "pop", "verify_skippables")
_NAMESPACE = _served("pipe_adapter.skip", "Namespace")


def _shared(root: str) -> dict[str, Names]:
    """The modules that fairscale and torch both inherited from torchgpipe."""
    return {
        f"{root}.balance": _BALANCE,
        f"{root}.balance.blockpartition": _SOLVE,
        f"{root}.batchnorm": _compat("DeferredBatchNorm"),
        f"{root}.checkpoint": _PHASES | _compat("checkpoint"),
        f"{root}.skip": _SKIPS | _NAMESPACE,
        f"{root}.skip.namespace": _NAMESPACE,
        f"{root}.skip.skippable": _SKIPS | _compat("Skippable"),
    }


def _fairscale() -> dict[str, Names]:
    pipe: Names = {"Pipe": Served("pipe_adapter.compat", "FairscalePipe")}
    many = _refused("AsyncPipe", "LazyModule", "MultiProcessPipe", "PipeRPCWrapper")
    return {
        "fairscale.nn": pipe | many,
        FAIRSCALE: pipe | _PHASES | many | _STYLE,
        f"{FAIRSCALE}.pipe": pipe | _CHECKS | _STYLE,
        f"{FAIRSCALE}.pipeline": _STYLE,
        f"{FAIRSCALE}.async_pipe": _refused("AsyncPipe"),
        f"{FAIRSCALE}.multiprocess_pipe": _refused("MultiProcessPipe"),
        f"{FAIRSCALE}.rpc": _refused("PipeRPCWrapper"),
        f"{FAIRSCALE}.types": _refused("LazyModule") | _STYLE,
        **_shared(FAIRSCALE),
    }


def _torchgpipe() -> dict[str, Names]:
    version = {"__version__": Served("pipe_adapter.compat", "TORCHGPIPE_VERSION")}
    return {
        TORCHGPIPE: _compat("GPipe") | _PHASES | version,
        f"{TORCHGPIPE}.gpipe": _compat("GPipe") | _CHECKS,
        **_shared(TORCHGPIPE),
    }


def _torch(root: str) -> dict[str, Names]:
    sync = f"{root}.sync"
    pipe = {"Pipe": Served("pipe_adapter.compat", "TorchPipe")} | _compat("WithDevice")
    return {
        root: {},
        sync: pipe | _NO_CHUNK | _PHASES,
        f"{sync}.pipe": pipe | _CHECKS | _compat("PipeSequential"),
        f"{sync}.microbatch": _NO_CHUNK,
        f"{sync}.utils": _compat("partition_model"),
        **_shared(sync),
        f"{sync}.balance": _unpacking(*_BALANCE),
        f"{sync}._balance": _unpacking(*_BALANCE),
        f"{sync}._balance.blockpartition": _SOLVE,
        f"{sync}.checkpoint": _PHASES | _unpacking("checkpoint"),
    }


#: Old module path -> old name -> its stand-in, or the advice. Every key lies under one of
#: :data:`ROOTS` but ``fairscale.nn``, whose other names are fairscale's own.
NAMES: dict[str, Names] = {**_fairscale(), **_torchgpipe(), **_torch(TORCH[0]), **_torch(TORCH[1])}


def is_replaced(path: str) -> bool:
    """Whether the dotted ``path`` is one of :data:`ROOTS` or lies under one."""
    return any(path == root or path.startswith(f"{root}.") for root in ROOTS)
