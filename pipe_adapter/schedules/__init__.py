"""A schedule is a list of actions in an order that one thread could follow.

Each worker follows its own part of the list, and waits only for what an action needs. Since the
whole list is a valid order, workers cannot deadlock, however the stages share them.
"""

from pipe_adapter.schedules.actions import Action, Kind, Schedule
from pipe_adapter.schedules.orders import forward_only
from pipe_adapter.schedules.registry import (
    BREADTH_FIRST,
    SCHEDULES,
    SPLIT_BACKWARD,
    check,
    forward,
    layout,
    training,
)
from pipe_adapter.schedules.simulation import Simulation, StageTimes, simulate

__all__ = [
    "BREADTH_FIRST",
    "SCHEDULES",
    "SPLIT_BACKWARD",
    "Action",
    "Kind",
    "Schedule",
    "Simulation",
    "StageTimes",
    "check",
    "forward",
    "forward_only",
    "layout",
    "simulate",
    "training",
]
