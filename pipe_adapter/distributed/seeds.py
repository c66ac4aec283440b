"""Give each rank random numbers of its own for a call.

Scripts seed every rank alike, so that all load the same batch. Left at that, every stage and
replica would drop the same units, and generators would part ways as their layers draw.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from pipe_adapter.stage.randomness import draw_seed, seed_for


class RankSeed:
    def __init__(self, rank: int, device: torch.device) -> None:
        self.used = False
        self._rank = rank
        self._generators = [torch.default_generator]
        if device.type == "cuda":
            self._generators.append(torch.cuda.default_generators[device.index])

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Afterwards the generators are as they were, and ``used`` says if anything was drawn."""
        before = self._states()
        seed = seed_for(self._rank, draw_seed())
        for generator in self._generators:
            generator.manual_seed(seed)
        seeded = self._states()
        try:
            yield
        finally:
            self.used = not all(map(torch.equal, seeded, self._states()))
            for generator, state in zip(self._generators, before, strict=True):
                generator.set_state(state)

    @staticmethod
    def move_on() -> None:
        """Use up a seed, as every rank must if any of them drew."""
        draw_seed()

    def _states(self) -> list[Tensor]:
        return [generator.get_state() for generator in self._generators]
