"""One stage's run of the model's forward: replay up to the cut, then run up to the next.

Two kinds of call go into the transcript: those of units, and the operators between them that take
a weight or an earlier result. What comes from the batch alone, such as a mask, every stage
computes for itself.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.errors import add_note
from pipe_adapter._utils.undo import Binding, Undo, undoing, with_bindings
from pipe_adapter.batch import tree
from pipe_adapter.batch.torch_losses import restore_weight
from pipe_adapter.blocks.replay import operators
from pipe_adapter.blocks.replay.access import Access, NotSentError, StageEnd
from pipe_adapter.blocks.replay.arguments import Arguments, refill
from pipe_adapter.blocks.replay.errors import refusal, refuse_gradient
from pipe_adapter.blocks.replay.needs import ReplayState
from pipe_adapter.blocks.replay.ownership import Unit
from pipe_adapter.blocks.replay.placeholder import operands
from pipe_adapter.blocks.replay.transcript import Log, Transcript
from pipe_adapter.blocks.replay.unfinished import allow_for_later_stages
from pipe_adapter.blocks.replay.weights import StageWeights
from pipe_adapter.runtime.rng import seed_layer
from pipe_adapter.runtime.task import current


class StageForward(TorchFunctionMode):
    def __init__(self, state: ReplayState, stage: int, received: Transcript, route: int) -> None:
        super().__init__()
        self.before_blocks: Callable[[], None] = lambda: None
        self._state = state
        self._stage = stage
        self._is_last = stage == state.ownership.count - 1
        self._received = received
        self._weights = StageWeights(state.ownership, stage, received.lent)
        self._log = Log(received, route, self._weights)
        self._access = Access(state, received.cuts, self._log, self._weights)
        self._left: set[tuple[str, str]] = set()
        """The attributes that replayed units have set."""
        self._visits: Counter[str] = Counter()
        self._watching = False
        self._undo = Undo()

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """The transcript for the next stage, or on the last stage what ``function`` returns."""
        try:
            output = undoing(self._run, function, args, kwargs)
        except StageEnd as end:
            (output,) = end.args
        except NotSentError:
            self._access.report_uses()
            raise
        self._access.report_uses()
        return output

    def _run(self, undo: Undo, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._undo = undo
        self._log.know_inputs(Arguments(args, kwargs).tensors)
        allow_for_later_stages(undo, self._state, self._stage)
        undo.bind(self._bindings())
        self._seed(f"before {self._received.cuts[-1].before}" if self._stage else "the input")
        # Recomputation's hook runs operators too, but not the same ones on every rank.
        with operators.packing_unwatched():
            output = undoing(self._watched, lambda: function(*args, **kwargs))
        if self._log.replaying:
            raise self._log.diverged("ends")
        if not self._is_last:
            self._access.end("the forward's end")
        self._access.use(tree.tensors(output), "the model's output")
        return output

    def _bindings(self) -> Iterator[Binding]:
        yield from self._weights.bindings()
        for unit in self._state.ownership.units:
            yield operators.intercept(unit.module, functools.partial(self._call_unit, unit))

    @property
    def device(self) -> torch.device:
        return self._weights.device

    def _watched(self, undo: Undo, function: Callable[[], Any]) -> Any:
        undo.set(self, "_watching", True)
        torch_compat.push_function_modes(undo, [self])
        return function()

    def _go_live(self) -> None:
        """Called before all that this stage computes and a later one replays."""

    # Operators.

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._watching:
            return func(*args, **kwargs)
        name, log = operators.name_of(func), self._log
        if name == "l1_loss":
            kwargs = restore_weight(kwargs)
        tensors = operands((args, kwargs))
        if len(tensors) == 1 and (weight := self._weights.find(tensors[0])):
            if name in operators.ASKS_KIND and weight.name not in self._weights.present:
                return func(torch.empty(0, dtype=tensors[0].dtype, device=self.device))
            if name in operators.ASKS_SHAPE or name == "requires_grad":
                return func(*args, **kwargs)
        if name in operators.ASKS_KIND:
            return func(*args, **kwargs)
        local = self._local(tensors)
        if len(local) == len(tensors) and not operators.is_run_once(name):
            self._access.use(local, name)
            result = func(*args, **kwargs)
            log.note_origin(result, name, log.signature(tensors, (*args, *kwargs.values())))
            return result
        known, local = operators.with_bases(tensors), operators.with_bases(local)
        signature = log.signature(tensors, (*args, *kwargs.values()))
        if log.replaying:
            return log.read(name, known, signature)
        self._go_live()
        if func in operators.TAKES_GRADIENT:
            refuse_gradient()
        if name in operators.WATCHES_GRADIENT and log.is_inherited(tensors[0]):
            raise refusal(
                f"Stage {self._stage} calls {name} on a tensor that an earlier stage has made, so "
                "that gradient hook would see only this stage's part of the gradient.",
                "Call it right after the block that makes the tensor",
            )
        if name not in operators.ASKS_SHAPE:
            self._access.use(tensors, name)
        versions = list(map(torch_compat.version, local))
        self._watching = False  # Inside a hook, this mode may be on torch's stack twice.
        try:
            result = func(*args, **kwargs)
        finally:
            self._watching = True
        recorded = _DistantHandle() if name == "register_hook" else result
        self._record(name, recorded, known, _written(local, versions), signature)
        return result

    def _local(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Those that every stage has made for itself."""
        return [t for t in tensors if self._log.source_of(t) is None and not self._weights.find(t)]

    def _record(
        self,
        name: str,
        result: Any,
        known: Sequence[Any],
        written: Any = (),
        signature: Any = None,
        /,
    ) -> None:
        if not self._is_last:
            self._log.write(name, result, known, written, signature)

    # Units.

    def _call_unit(self, unit: Unit, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._watching:  # From inside another unit, or from a checkpoint's backward.
            return forward(*args, **kwargs)
        return undoing(self._answer, unit, forward, args, kwargs)

    def _answer(
        self, undo: Undo, unit: Unit, forward: Callable[..., Any], args: Any, kwargs: Any
    ) -> Any:
        undo.set(self, "_watching", False)
        torch_compat.suspend_function_modes(undo, [self])
        if unit.stage is not None:
            torch_compat.suspend_function_modes(undo, operators.loss_recorder())
            self.before_blocks()
        given = Arguments(args, kwargs)
        signature = self._log.signature(given.tensors, given.values)
        if self._log.replaying:
            return self._replay_unit(unit, given, signature)
        self._go_live()
        self._access.claim(unit)
        self._access.use(given.tensors, unit.name)
        local = operators.with_bases(self._local(given.tensors))
        versions = list(map(torch_compat.version, local))
        hooks = () if self._is_last else self._recording_hooks(unit, given)
        call = functools.partial(with_bindings, hooks, lambda: forward(*args, **kwargs))
        try:
            result = self._run_unit(unit, given, call)
        except Exception as error:
            add_note(error, f"Raised in {unit.name} ({type(unit.module).__name__}).")
            raise
        modules = self._state.ownership.modules
        places = sorted(self._state.left.get(unit.name, ()))
        left = [(path, name, vars(modules[path]).get(name)) for path, name in places]
        effects = result, given.changes(), left, self._stage
        known = [*given.known, *operators.with_bases(given.tensors)]
        self._record(unit.name, effects, known, _written(local, versions), signature)
        return result

    def _run_unit(self, unit: Unit, given: Arguments, call: Callable[[], Any]) -> Any:
        if unit.stage is None:
            return call()
        self._seed(unit.name)
        result = call()
        self._state.after_block()
        self._seed(f"after block {unit.name}")
        return result

    def _seed(self, name: str) -> None:
        """With ``rng="layer"``, the same random numbers as under ``apply_pipeline``."""
        if current.task is not None:
            runs, self._visits[name] = self._visits[name], self._visits[name] + 1
            seed_layer(current.task, f"{name} {runs}" if runs else name)

    def _replay_unit(self, unit: Unit, given: Arguments, signature: Any) -> Any:
        modules = self._state.ownership.modules
        while self._log.upcoming == operators.HOOK:
            path, index, arguments = self._log.read(operators.HOOK, given.known)
            hooks = list(operators.forward_hooks(modules[path]).values())
            if index >= len(hooks):
                raise self._log.diverged(f"lacks a forward hook on {path}")
            undoing(self._watched, functools.partial(hooks[index], modules[path], *arguments))
        known = [*given.known, *operators.with_bases(given.tensors)]
        result, changes, left, stage = self._log.read(unit.name, known, signature)
        for holder, items in changes:
            refill(holder, items)
        for path, name, value in left:
            self._left.add((path, name))
            if stage in self._state.own_stages:  # The unit will want its own value back.
                self._undo.bind([(vars(modules[path]), name, value)])
            else:
                vars(modules[path])[name] = value
        return result

    def _run_hook(self, call: Callable[[], Any]) -> Any:
        return undoing(self._watched, call)

    def _recording_hooks(self, unit: Unit, given: Arguments) -> Iterator[Binding]:
        """Hooks inside a unit count as code between units: they collect attentions and the like."""

        def call(path: str, index: int, hook: Any, module: nn.Module, *arguments: Any) -> Any:
            self._record(operators.HOOK, (path, index, arguments), given.known)
            return self._run_hook(lambda: hook(module, *arguments))

        for path, part in unit.parts:
            hooks = operators.forward_hooks(part)
            for index, (key, hook) in enumerate(list(hooks.items())):
                yield hooks, key, functools.partial(call, path, index, hook)


class _DistantHandle:
    """What later stages get for a gradient hook that an earlier one has registered."""

    def remove(self) -> None:
        raise refusal(
            "The forward removes a gradient hook that an earlier stage has registered.",
            "Remove it before the next block",
        )


def _written(tensors: Sequence[Tensor], versions: Sequence[int]) -> list[Tensor]:
    pairs = zip(tensors, versions, strict=True)
    return list(
        {
            id(tensor): tensor for tensor, old in pairs if torch_compat.version(tensor) != old
        }.values()
    )
