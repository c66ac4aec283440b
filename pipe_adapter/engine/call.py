"""Work out, at the start of a call, how each stage's tasks are to run."""

import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from pipe_adapter._utils import torch_compat
from pipe_adapter.batch.microbatch import Split
from pipe_adapter.engine.engine import Engine
from pipe_adapter.engine.sharing import Loan, Sharing
from pipe_adapter.split import options
from pipe_adapter.stage import keywords, randomness
from pipe_adapter.stage.batchnorm import DeferredStatistics
from pipe_adapter.stage.channels import Watch, find_channels
from pipe_adapter.stage.redirect import device_generator
from pipe_adapter.stage.skip import skip_routes
from pipe_adapter.stage.snapshot import Binding
from pipe_adapter.stage.task import StageContext
from pipe_adapter.stage.thread_state import ThreadState
from pipe_adapter.stage.traits import traits_of


@dataclass
class Request:
    """What a pipe asks of its engine."""

    stages: Sequence[nn.Module]
    batch: Split
    """Each piece is (positional inputs, keywords, target)."""
    batch_dim: int
    checkpoint: str | Sequence[frozenset[int]]
    """A mode, or for each stage the positions of the layers to recompute."""
    deferred_batch_norm: bool
    arguments: Callable[[Any], tuple[Any, ...]]
    on_side_channel: Callable[[str], None]


@dataclass(slots=True)
class StagePlan:
    module: nn.Module
    context: StageContext
    keywords: list[str]
    loans: list[Loan]
    bindings: list[Binding]
    """In force while the stage's layers run. The stand-ins for ``loans`` join on the first task."""
    recomputed_microbatches: int
    own_random_stream: bool
    pops: dict[Hashable, int] = field(default_factory=dict)
    """The stage that pops each value that this one stashes."""


class Call:
    def __init__(
        self, engine: Engine, request: Request, also_lend: Callable[[Tensor], bool] | None = None
    ) -> None:
        devices, count = engine.devices, len(request.batch.pieces)
        self.state = ThreadState.capture(devices)
        self.sharing = Sharing(request.stages, devices, also_lend)
        self.seed = randomness.Seed()
        traits = list(map(traits_of, self.sharing.modules))

        may_talk = sum(not t.stock for t in traits) > 1
        run_apart = count > 1 or any(self.sharing.replicas)
        channels = find_channels(self.sharing.originals) if may_talk and run_apart else {}
        self.watch = Watch(channels, self.sharing.seen_by)

        cpu_generator_is_contested = not randomness.in_stream() and (
            engine.has_several_workers or threading.current_thread() is not threading.main_thread()
        )
        streams = cpu_generator_is_contested and (
            engine.gpu_stages_draw_on_cpu or not all(map(device_generator, engine.locks))
        )
        needs_cpu_generator = streams and any(t.uses_generator_state for t in traits)
        self.on_workers = (
            engine.has_several_workers
            and not needs_cpu_generator
            and not engine.is_called_by_worker()
            and not torch_compat.is_observed()
        )
        self.streams = streams and not needs_cpu_generator

        can_recompute = self.state.grad and not torch_compat.is_transformed()
        checkpoint = request.checkpoint if can_recompute else "never"
        whole = options.microbatches_to_recompute(checkpoint, count)
        inputs, kwargs, _ = request.batch.pieces[0]
        dims = {k: request.batch.dims_in(value, request.batch_dim) for k, value in kwargs.items()}

        self.batch_norms: list[DeferredStatistics] = []
        self.stages: list[StagePlan] = []
        for index, (module, device) in enumerate(zip(request.stages, devices, strict=True)):
            context = StageContext(
                index,
                device,
                count,
                traits[index],
                self.state,
                lock=engine.locks[device],
                recompute=frozenset() if isinstance(checkpoint, str) else checkpoint[index],
                arguments=request.arguments,
                alone=not self.on_workers,
                keyword_dims=dims,
            )
            taken = keywords.taken(module, kwargs, 1 if index else len(inputs)) if kwargs else ()
            bindings = list(self.sharing.replicas[index])
            if request.deferred_batch_norm:
                found = DeferredStatistics.for_each_in(self.sharing.modules[index])
                bindings += [statistics.binding for statistics in found]
                self.batch_norms += found
            self.stages.append(
                StagePlan(
                    module,
                    context,
                    keywords=[name for name in kwargs if name in taken],
                    loans=self.sharing.loans[index],
                    bindings=bindings,
                    recomputed_microbatches=whole,
                    own_random_stream=self.streams and traits[index].may_draw,
                )
            )
        keywords.check_all_taken(kwargs, {name for plan in self.stages for name in plan.keywords})
        if not all(t.stock for t in traits):
            for key, sender, receiver in skip_routes(request.stages):
                self.stages[sender].pops[key] = receiver
