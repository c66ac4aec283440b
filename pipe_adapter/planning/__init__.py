"""Choose a balance, a schedule and what to recompute, from each layer's costs.

``profiling`` runs the layers one at a time to find their ``costs``. ``memory`` turns those into a
device's peak, ``recomputation`` brings that under the limit, and ``cuts`` finds the balance.
"""

from pipe_adapter.planning.api import plan
from pipe_adapter.planning.result import Plan

__all__ = ["Plan", "plan"]
