"""Choose a balance, and what to recompute, from each layer's costs.

``survey`` runs the layers one at a time to find their ``costs``. ``memory`` turns those into a
stage's peak, ``recomputation`` brings that under the limit, and ``problem`` finds the cuts.
"""

from pipe_adapter.planning.planner import plan
from pipe_adapter.planning.result import Plan

__all__ = ["Plan", "plan"]
