"""One stage's run of the model's forward: replay up to the cut, then run up to the next.

Two kinds of call go into the transcript: those of units, and the operators between them that take
a weight or an earlier result. What comes from the batch alone, such as a mask, every stage
computes for itself.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from pipe_adapter._utils.errors import add_note
from pipe_adapter._utils.torch_compat import version
from pipe_adapter._utils.undo import Binding, Undo, undoing, with_bindings
from pipe_adapter.batch import tree
from pipe_adapter.blocks.replay import operators
from pipe_adapter.blocks.replay.arguments import Arguments, refill
from pipe_adapter.blocks.replay.errors import refusal, refuse_gradient
from pipe_adapter.blocks.replay.needs import Needs
from pipe_adapter.blocks.replay.ownership import Ownership, Unit, Weight
from pipe_adapter.blocks.replay.placeholder import Placeholder, operands
from pipe_adapter.blocks.replay.transcript import CutKey, Log, Transcript
from pipe_adapter.blocks.replay.unfinished import allow_for_later_stages
from pipe_adapter.blocks.replay.weights import StageWeights
from pipe_adapter.stage.randomness import seed_layer
from pipe_adapter.stage.task import current


@dataclass
class ReplayState:
    """What a rank's stages keep from one forward to the next."""

    ownership: Ownership
    own_stages: Sequence[int] = ()
    needs: Needs = field(default_factory=Needs)
    """What all ranks know. It stays the same during a call, so that recomputation repeats."""
    news: Needs = field(default_factory=Needs)
    """What this rank has found since they last spoke."""
    left: dict[str, set[tuple[str, str]]] = field(default_factory=dict)
    """The attributes that each unit sets, as (module, attribute)."""


class NotSentError(RuntimeError):
    """A stage needs what no stage knew that it would. The next call sends it."""


class _StageEnd(BaseException):
    """No ``Exception``, so that it passes the model's own handlers."""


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
        self._used: set[int] = set()
        self._blocks_run = 0
        self._watching = False
        self._undo = Undo()
        self._sent: Transcript | None = None

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """The transcript for the next stage, or on the last stage what ``function`` returns."""
        try:
            output = undoing(self._run, function, args, kwargs)
        except _StageEnd:
            output, self._sent = self._sent, None
        except NotSentError:
            self._report_uses()
            raise
        self._report_uses()
        return output

    def _run(self, undo: Undo, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._undo = undo
        undo.bind(self._bindings())
        allow_for_later_stages(undo, self._state.ownership, self._state.needs, self._stage)
        self._seed(f"before {self._received.cuts[-1].before}" if self._stage else "")
        # Recomputation's hook runs operators too, but not the same ones on every rank.
        with operators.packing_unwatched(), self._watched():
            output = function(*args, **kwargs)
        if self._log.replaying:
            raise self._log.diverged("ends")
        if not self._is_last:
            self._end("the forward's end")
        self._use(tree.tensors(output), "the model's output")
        return output

    def _bindings(self) -> Iterator[Binding]:
        yield from self._weights.bindings()
        for unit in self._state.ownership.units:
            yield operators.intercept(unit.module, functools.partial(self._call_unit, unit))

    @property
    def device(self) -> torch.device:
        return self._weights.device

    @contextmanager
    def _watched(self) -> Iterator[None]:
        self._watching = True
        try:
            with self:
                yield
        finally:
            self._watching = False

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        before, self._watching = self._watching, False
        try:
            with operators.suspended(self):
                yield
        finally:
            self._watching = before

    # Operators.

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self._watching:
            return func(*args, **kwargs)
        name, log = operators.name_of(func), self._log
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
            self._use(local, name)
            return func(*args, **kwargs)
        known, local = operators.with_bases(tensors), operators.with_bases(local)
        if log.replaying:
            return log.read(name, known)
        if func in operators.TAKES_GRADIENT:
            refuse_gradient()
        if name not in operators.ASKS_SHAPE:
            self._use(tensors, name)
        versions = list(map(version, local))
        self._watching = False  # Inside a hook, this mode may be on torch's stack twice.
        try:
            result = func(*args, **kwargs)
        finally:
            self._watching = True
        self._record(name, result, known, _written(local, versions))
        return result

    def _local(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """Those that every stage has made for itself."""
        return [t for t in tensors if self._log.source_of(t) is None and not self._weights.find(t)]

    def _record(self, name: str, result: Any, known: Sequence[Any], written: Any = ()) -> None:
        if not self._is_last:
            self._log.write(name, result, known, written)

    # Units.

    def _call_unit(self, unit: Unit, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if not self._watching:  # From inside another unit, or from a checkpoint's backward.
            return forward(*args, **kwargs)
        with self._unwatched():
            if unit.stage is not None:
                self.before_blocks()
            given = Arguments(args, kwargs)
            if self._log.replaying:
                self._blocks_run += unit.stage is not None
                return self._replay_unit(unit, given)
            self._claim(unit)
            self._use(given.tensors, unit.name)
            local = operators.with_bases(self._local(given.tensors))
            versions = list(map(version, local))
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
            self._record(unit.name, effects, known, _written(local, versions))
            return result

    def _run_unit(self, unit: Unit, given: Arguments, call: Callable[[], Any]) -> Any:
        if unit.stage is None:
            return call()
        self._seed(unit.name)
        result = call()
        self._blocks_run += 1
        self._seed("")
        return result

    def _seed(self, name: str) -> None:
        """With ``rng="layer"``, the same random numbers as under ``apply_pipeline``."""
        if current.task is not None:
            seed_layer(current.task, f"{name} {self._blocks_run}")

    def _replay_unit(self, unit: Unit, given: Arguments) -> Any:
        modules = self._state.ownership.modules
        while self._log.upcoming == operators.HOOK:
            path, index, arguments = self._log.read(operators.HOOK, given.known)
            hooks = list(operators.forward_hooks(modules[path]).values())
            if index >= len(hooks):
                raise self._log.diverged(f"lacks a forward hook on {path}")
            with self._watched():
                hooks[index](modules[path], *arguments)
        known = [*given.known, *operators.with_bases(given.tensors)]
        result, changes, left, stage = self._log.read(unit.name, known)
        for holder, items in changes:
            refill(holder, items)
        for path, name, value in left:
            if stage in self._state.own_stages:  # The unit will want its own value back.
                self._undo.bind([(vars(modules[path]), name, value)])
            else:
                vars(modules[path])[name] = value
        return result

    def _recording_hooks(self, unit: Unit, given: Arguments) -> Iterator[Binding]:
        """Hooks inside a unit count as code between units: they collect attentions and the like."""

        def call(path: str, index: int, hook: Any, module: nn.Module, *arguments: Any) -> Any:
            self._record(operators.HOOK, (path, index, arguments), given.known)
            with self._watched():
                return hook(module, *arguments)

        for path, part in unit.parts:
            hooks = operators.forward_hooks(part)
            for index, (key, hook) in enumerate(list(hooks.items())):
                yield hooks, key, functools.partial(call, path, index, hook)

    # What this stage may run, and what it needs for that.

    def _claim(self, unit: Unit) -> None:
        if unit.stage is None:
            self._use_weights(unit.weights, unit.name)
        elif unit.stage > self._stage:
            self._end(unit.name)
        elif unit.stage < self._stage:
            raise self._out_of_order(unit)

    def _use_weights(self, weights: Iterable[Weight], user: str) -> None:
        foreign = [weight for weight in weights if self._stage not in weight.stages]
        for weight in foreign:
            if min(weight.stages) > self._stage:
                self._end(weight.name.rpartition(".")[0] or weight.name)
        for weight in foreign:
            self._state.news.borrowers.setdefault(weight.name, set()).add(self._stage)
        for weight in foreign:
            if weight.name not in self._weights.present:
                raise self._not_sent(user, f"the weight {weight.name}")

    def _use(self, tensors: Iterable[Tensor], user: str) -> None:
        absent = []
        for tensor in tensors:
            if (number := self._log.source_of(tensor)) is not None:
                self._used.add(number)
                if not self._log.has_values(number):
                    absent.append(self._log.placeholder(number))
            elif weight := self._weights.find(tensor):
                self._use_weights([weight], user)
            elif isinstance(tensor, Placeholder):
                raise tensor.error()
        if absent:
            raise self._not_sent(user, absent[0].what)

    def _report_uses(self) -> None:
        for cut in self._received.cuts:
            numbers = {number for number in self._used if number < cut.numbered}
            known = self._state.needs.tensors.get(cut)
            if known is None or not numbers <= known:
                self._state.news.tensors.setdefault(cut, set()).update(numbers)

    def _end(self, before: str) -> NoReturn:
        needs, weights = self._state.needs, self._state.ownership.weights
        present = self._weights.present
        lent = {
            name: present[name]
            for name in needs.borrowers
            if name in present and needs.crosses(weights[name], self._stage)
        }
        cut = self._log.cut(self._stage, before)
        self._sent = self._log.transcript(cut, self._needed(cut), lent)
        raise _StageEnd

    def _needed(self, cut: CutKey) -> set[int] | None:
        return self._state.needs.tensors.get(cut)

    def _not_sent(self, user: str, what: str) -> NotSentError:
        return NotSentError(
            f"On stage {self._stage}, {user} needs {what}, which was not sent: the forward took a "
            "branch that it had not taken before.\nMake the call again; from now on it is sent."
        )

    def _out_of_order(self, block: Unit) -> RuntimeError:
        assert block.stage is not None
        first = self._received.cuts[block.stage].before
        is_block = any(u.name == first and u.stage for u in self._state.ownership.units)
        return refusal(
            f"{block.name} is on stage {block.stage}, but it runs after {first}, which is on a "
            "later stage. A micro-batch never goes back.",
            "List the blocks in the order in which they run with blocks=, keep blocks that run "
            "more than once in one stage"
            if is_block
            else f"Pass placement={{{first!r}: {block.stage}}}",
        )


def _written(tensors: Sequence[Tensor], versions: Sequence[int]) -> list[Tensor]:
    pairs = zip(tensors, versions, strict=True)
    return list({id(tensor): tensor for tensor, old in pairs if version(tensor) != old}.values())
