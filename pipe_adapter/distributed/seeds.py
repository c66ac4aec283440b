"""Give each rank random numbers of its own for a call.

Scripts seed every rank alike, so that all load the same batch. Left at that, every stage and
replica would drop the same units, and generators would part ways as their layers draw.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from pipe_adapter._utils import accelerator
from pipe_adapter.stage.randomness import draw_seed, seed_for


class RankSeed:
    def __init__(self, rank: int, device: torch.device) -> None:
        self.drew_on_cpu = self.drew = False
        self._rank = rank
        self._gpus = [device] if accelerator.has_generator(device) else []

    @contextmanager
    def in_force(self) -> Iterator[None]:
        """Afterwards the generators are as they were, and ``drew`` says if they were used."""
        before = self._states()
        seed = seed_for(self._rank, draw_seed())
        torch.default_generator.manual_seed(seed)
        for gpu in self._gpus:
            accelerator.manual_seed(seed, gpu)
        seeded = self._states()
        try:
            yield
        finally:
            unused = list(map(torch.equal, seeded, self._states()))
            self.drew_on_cpu, self.drew = not unused[0], not all(unused)
            torch.set_rng_state(before[0])
            for gpu, state in zip(self._gpus, before[1:], strict=True):
                accelerator.set_rng_state(state, gpu)

    def _states(self) -> list[Tensor]:
        return [torch.get_rng_state(), *map(accelerator.get_rng_state, self._gpus)]
