"""A model as stages that a pipeline can call, and the ranks' agreement before each call."""

import copy
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipe_adapter import huggingface
from pipe_adapter.batch import tree
from pipe_adapter.blocks.assignment import Placement
from pipe_adapter.blocks.replay.access import NotSentError
from pipe_adapter.blocks.replay.forward import StageForward
from pipe_adapter.blocks.replay.needs import Needs, ReplayState
from pipe_adapter.blocks.replay.ownership import Ownership
from pipe_adapter.blocks.replay.rehearsal import Rehearsal, leaf_on
from pipe_adapter.blocks.replay.transcript import Transcript
from pipe_adapter.blocks.replay.weights import StageWeights
from pipe_adapter.huggingface.settings import output_settings, without_cache

Exchange = Callable[[Callable[[], Any]], list[Any]]
"""Runs a function on each rank, and gives every rank all the results, or else the error."""

_REHEARSALS = 8  # Of calls that differ only in an integer, which may just count the steps.


class ModelCall(NamedTuple):
    """A call of the model, or of the forward of one of its modules, such as an encoder."""

    name: str
    function: Callable[..., Any]
    args: Any
    kwargs: dict[str, Any]
    caching: bool = False
    """Whether the caller keeps the ranks' caches in step, so that blocks may write to them."""

    @property
    def given(self) -> tuple[Any, dict[str, Any]]:
        return self.args, self.kwargs


class ReplayedModel:
    """Every rank builds one from the whole model, whose weights may be on the meta device."""

    def __init__(
        self,
        model: nn.Module,
        blocks: Sequence[str],
        balance: Sequence[int],
        placement: Placement | None = None,
    ) -> None:
        self.model = model
        self.ownership = Ownership(model, blocks, balance, placement)
        self.stages = [ReplayStage(self, index) for index in range(len(balance))]
        slots = [slot for weight in self.ownership.weights.values() for slot in weight.slots]
        places: dict[tuple[nn.Module, str], set[int]] = {}
        for slot in slots:
            places.setdefault((slot.module, slot.attribute), set()).add(slot.stage)
        self.holders = {slot.name: sorted(places[slot.module, slot.attribute]) for slot in slots}
        """The stages that keep each parameter and buffer."""
        self.state = ReplayState(self.ownership)
        self._rehearsed: set[tuple[int, int]] = set()
        self._rehearsals: Counter[int] = Counter()

    def prepare(
        self, own_stages: Sequence[int], args: Any, kwargs: dict[str, Any], exchange: Exchange
    ) -> None:
        """Call it on every rank before each call, with the first micro-batch."""
        self.agree(own_stages, self.call_of(args, kwargs), exchange)

    def rehearse_new_routes(self, batches: Sequence[Any], exchange: Exchange) -> bool:
        """Rehearse each ``(args, kwargs)``, if a rank has taken a new route since last asked."""
        found = any(self._share(lambda: self.state.has_new_route, exchange))
        self.state.has_new_route = False
        for args, kwargs in batches if found else ():
            while not self._rehearse(self.call_of(args, kwargs), exchange):
                pass
        return found

    def call_of(self, args: Any, kwargs: dict[str, Any]) -> ModelCall:
        return ModelCall("", self.model, args, without_cache(self.model, kwargs))

    def agree(self, own_stages: Sequence[int], call: ModelCall, exchange: Exchange) -> None:
        """Share what the ranks have learned, and rehearse if this kind of call is new."""
        self.state.own_stages = own_stages
        kind, numbers = self._kind(call)
        is_new = (kind, numbers) not in self._rehearsed and self._rehearsals[kind] < _REHEARSALS
        if any(self._share(lambda: is_new, exchange)):
            while not self._rehearse(call, exchange):
                pass  # A stage has asked for a weight, which it gets next time.
            self._rehearsed.add((kind, numbers))
            self._rehearsals[kind] += 1

    def _share(self, work: Callable[[], Any], exchange: Exchange) -> list[Any]:
        """Each rank's result of ``work``. What its stages have learned goes along."""
        state = self.state
        reports = exchange(lambda: (work(), state.news))
        state.news = Needs()
        for _, news in reports:
            state.needs.update(news)
        return [result for result, _ in reports]

    def run(
        self,
        stage: int,
        received: Transcript | None,
        call: ModelCall,
        before_blocks: Callable[[], None] | None = None,
    ) -> Any:
        """One stage's part of ``call``. ``before_blocks`` is called ahead of every block."""
        route = received.cuts[-1].route if received else self._kind(call)[0]
        with _counting_writes():
            forward = StageForward(self.state, stage, received or Transcript(), route)
            forward.before_blocks = before_blocks or forward.before_blocks
            # Fresh containers, since the forward may change them, and runs once for each stage.
            given = tree.map_leaves(lambda leaf: leaf, call.given, objects=False, fresh=True)
            return forward.run(call.function, *given)

    def _rehearse(self, call: ModelCall, exchange: Exchange) -> bool:
        def rehearse(stage: int, received: Transcript) -> Any:
            if stage not in self.state.own_stages:
                return None
            device = StageWeights(self.ownership, stage, {}).device
            received = received.to(device, leaf_on).map(torch.clone)
            route = received.cuts[-1].route if stage else self._kind(call)[0]
            rehearsal = Rehearsal(self.state, stage, received, route, caching=call.caching)
            asked = copy.deepcopy(self.state.needs.borrowers)
            try:
                sent = rehearsal.run(call.function, *_scratch(call.given))
            except NotSentError:
                if all(s <= asked.get(w, set()) for w, s in self.state.news.borrowers.items()):
                    raise
                return False
            rehearsal.check_leaks()
            return sent or True

        sent = Transcript()
        # Compiled code would trace the rehearsal's own checks.
        with _counting_writes(), torch.compiler.set_stance("force_eager"):
            for stage in range(len(self.stages)):
                results = self._share(partial(rehearse, stage, sent), exchange)
                if not (sent := next(result for result in results if result is not None)):
                    return False
        return True

    def _kind(self, call: ModelCall) -> tuple[int, int]:
        """Two checksums of what steers a forward, shapes and data aside; integers go apart."""
        modes = [module.training for module in self.ownership.between.values()]
        modes += [unit.module.training for unit in self.ownership.units]
        numbers: list[int] = []
        given = _outline((call.given, output_settings(self.model)), numbers)
        kind = call.name, call.caching, torch.is_grad_enabled(), modes, given
        return zlib.crc32(repr(kind).encode()), zlib.crc32(repr(numbers).encode())


class ReplayStage(nn.Module):
    """Takes the transcript of the stage before. The last one returns the model's output."""

    def __init__(self, whole: ReplayedModel, index: int) -> None:
        super().__init__()
        self._whole = whole
        self._index = index
        self.units = nn.ModuleList(
            unit.module
            for unit in whole.ownership.units
            if unit.stage == index
            or (unit.stage is None and any(index in weight.stages for weight in unit.weights))
        )

    def modules(self, *args: Any, **kwargs: Any) -> Iterator[nn.Module]:
        """All whose code it runs: its units, and the modules around the blocks."""
        yield from super().modules(*args, **kwargs)
        yield from self._whole.ownership.between.values()

    def forward(self, received: Transcript | None, args: Any, kwargs: dict[str, Any]) -> Any:
        return self._whole.run(self._index, received, self._whole.call_of(args, kwargs))


@contextmanager
def _counting_writes() -> Iterator[None]:
    """Tensors made in inference mode would not show that they were written to."""
    enabled = torch.is_grad_enabled()
    with torch.inference_mode(False), torch.set_grad_enabled(enabled):
        yield


def _scratch(value: Any) -> Any:
    """A copy that a rehearsal may write to."""

    def copied(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf_on(leaf, leaf.device).clone()
        return copy.deepcopy(leaf) if huggingface.is_cache(leaf) else leaf

    return tree.map_leaves(copied, value, objects=False, fresh=True)


def _outline(value: Any, numbers: list[int]) -> Any:
    if isinstance(value, Tensor):
        return value.dim(), value.requires_grad
    if isinstance(value, bool | str | None):
        return value if not isinstance(value, str) or value.isidentifier() else "text"
    if isinstance(value, int):
        numbers.append(value)
    items = tree.children(value, objects=False)
    if items is None:
        return type(value).__name__
    outlines = {key: repr(_outline(item, numbers)) for key, item in items.items()}
    # A list's length is a shape, so a list of images counts by the kinds of its items.
    is_list = isinstance(value, list)
    return sorted(set(outlines.values()) if is_list else map(repr, outlines.items()))
