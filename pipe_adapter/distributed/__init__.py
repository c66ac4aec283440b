"""The same ``balance`` across processes and machines, on ``torch.distributed.pipelining``."""

from pipe_adapter.distributed.pipe import DistributedPipe

__all__ = ["DistributedPipe"]
