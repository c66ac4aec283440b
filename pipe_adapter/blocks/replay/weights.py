"""The model's weights as one stage's forward sees them."""

from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from pipe_adapter._utils.undo import Binding
from pipe_adapter.blocks.replay.ownership import Ownership, Weight


class StageWeights:
    """Each is this stage's own, lent by an earlier stage, or absent. Ranks know them by name."""

    def __init__(self, ownership: Ownership, stage: int, lent: Mapping[str, Tensor]) -> None:
        self.present = dict(lent)
        self.device = torch.device("cpu")
        self._all = ownership.weights
        self._by_id: dict[int, Weight] = {}
        for weight in self._all.values():
            for slot in weight.slots:
                self._by_id[id(tensor := slot.get())] = weight
                if slot.stage == stage:
                    self.present[weight.name], self.device = tensor, tensor.device
        self._by_id.update((id(tensor), self._all[name]) for name, tensor in lent.items())

    def find(self, tensor: Tensor) -> Weight | None:
        return self._by_id.get(id(tensor))

    def named(self, name: str) -> Tensor:
        return self.present[name] if name in self.present else self._all[name].slots[0].get()

    def bindings(self) -> Iterator[Binding]:
        """Make the model look whole, so that ``parameters()`` gives the same on every rank."""
        for weight in self._all.values():
            tensor = self.named(weight.name)
            for slot in weight.slots:
                table = slot.table(slot.module)
                if table.get(slot.attribute) is not tensor:
                    yield table, slot.attribute, tensor
                    if slot.attribute in vars(slot.module):
                        yield vars(slot.module), slot.attribute, tensor
