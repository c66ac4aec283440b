"""A stage: a run of layers on one device."""

from collections import OrderedDict
from collections.abc import Sequence
from itertools import islice
from typing import Any

from torch import nn

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.errors import add_note
from pipe_adapter.model.devices import physical
from pipe_adapter.runtime.keywords import route
from pipe_adapter.runtime.recompute import recomputed
from pipe_adapter.runtime.rng import seed_layer
from pipe_adapter.runtime.task import Task, as_one_argument, current
from pipe_adapter.runtime.traits import BuiltinContainer


class Stage(BuiltinContainer):
    """An ``nn.Sequential`` that also hands keywords to its layers and says where an error arose."""

    names: Sequence[str] = ()
    """The layers' names in the plain model, if they are not the names that they have here."""

    @classmethod
    def of(cls, layers: Sequence[tuple[str, nn.Module]]) -> "Stage":
        return cls(OrderedDict(layers))

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        task = current.task
        arguments = as_one_argument if task is None else task.stage.arguments
        seeded = task is not None and task.stage.layer_seed is not None
        names = self._layer_names() if seeded else ()
        value = args[0] if len(args) == 1 else args
        positions = None if task is None else task.stage.layers
        start, stop = (0, None) if positions is None else (positions.start, positions.stop)
        for position, layer in islice(enumerate(self), start, stop):
            try:
                if position > start:
                    args = arguments(value)
                target, chosen = route(layer, kwargs, len(args)) if kwargs else (layer, kwargs)
                if task is not None and seeded:
                    torch_compat.never_compiled(seed_layer)(task, names[position])
                if task is not None and position in task.stage.recompute:
                    value = recomputed(task, target, args, chosen)
                else:
                    value = target(*args, **chosen)
            except Exception as error:
                if task is not None:
                    add_note(error, self._whereabouts(position, task))
                raise
        return value

    def _layer_names(self) -> Sequence[str]:
        return self.names or list(torch_compat.child_slots(self))

    def _whereabouts(self, position: int, task: Task) -> str:
        name, layer = self._layer_names()[position], self[position]
        note = f"Raised in {task}, layer {name} ({type(layer).__name__})."
        homes = {parameter.device for parameter in layer.parameters()}
        if homes and physical(task.stage.device) not in homes:
            note += (
                f" Its parameters are on {homes.pop()}: the model was moved after the pipe was "
                "built. Build the pipe after the move."
            )
        return note
