"""A stage's first forward on a new kind of call, which is watched closely and leaves no trace."""

import gc
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import TorchFunctionMode

from pipe_adapter._utils.torch_compat import storage_id
from pipe_adapter.batch import tree
from pipe_adapter.blocks.replay import operators
from pipe_adapter.blocks.replay.arguments import Arguments, contents, differences
from pipe_adapter.blocks.replay.errors import refusal, refuse_gradient
from pipe_adapter.blocks.replay.forward import StageForward
from pipe_adapter.blocks.replay.module_state import ModuleState
from pipe_adapter.blocks.replay.needs import ReplayState
from pipe_adapter.blocks.replay.ownership import Unit
from pipe_adapter.blocks.replay.placeholder import operands
from pipe_adapter.blocks.replay.transcript import Transcript
from pipe_adapter.stage.randomness import python_generators
from pipe_adapter.stage.snapshot import equality

_RETURN_IT = "Return it with the block's output, keep the modules that share it in one stage"


class Rehearsal(StageForward):
    """It sends all that the forward holds, so that later stages find out what they need."""

    def __init__(
        self, state: ReplayState, stage: int, received: Transcript, route: int, *, caching: bool
    ) -> None:
        super().__init__(state, stage, received, route)
        self._access.sends_all = True
        self._caching = caching
        self._is_past_cut = False
        self._made: list[tuple[weakref.ref[Tensor], str]] = []
        self._seen_by_hooks: set[int] = set()
        self._python = python_generators()

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """The transcript, detached and on the CPU; None on the last stage."""
        lent = {name: weight.detach().clone() for name, weight in self._received.lent.items()}
        with self._undone(), saved_tensors_hooks(lambda _: None, refuse_gradient):
            output = super().run(function, args, kwargs)
            output = None if self._is_last else output.map(lambda t: leaf_on(t, "cpu"))
            self._check_python_generators()
        for name, before in lent.items():
            if not equality(before, self._received.lent[name].detach()):
                raise refusal(
                    f"Stage {self._stage} writes to {name}, which an earlier stage keeps.",
                    f"Pass placement={{{name.rpartition('.')[0]!r}: {self._stage}}}",
                )
        return output

    def check_leaks(self) -> None:
        """Once the forward and its arguments are gone, so is all that its units made."""
        for collect in (gc.collect, None):
            alive = [(t, unit) for ref, unit in self._made if (t := ref()) is not None]
            leaks = [unit for t, unit in alive if storage_id(t) not in self._seen_by_hooks]
            del alive
            if not leaks:
                return
            if collect:
                collect()
        raise refusal(
            f"{leaks[0]} leaves a tensor in a global variable or another shared object, where the "
            "ranks of later stages would not find it.",
            _RETURN_IT,
        )

    @contextmanager
    def _undone(self) -> Iterator[None]:
        state = ModuleState(self._state.ownership.modules)
        present = self._weights.present.items()
        buffers = [
            (tensor, tensor.clone())
            for name, tensor in present
            if not isinstance(tensor, nn.Parameter) and name not in self._received.lent
        ]
        device = self.device
        gpus = {} if device.type == "cpu" else {"device_type": device.type}
        try:
            with torch.random.fork_rng([device] if gpus else [], **gpus):
                yield
            if self._is_last:
                self._state.news.lasting.update(
                    place for place, new in state.changes() if not place.key or tree.tensors(new)
                )
        finally:
            state.restore()
            for buffer, before in buffers:
                if not equality(buffer, before):
                    buffer.detach().copy_(before)

    def _go_live(self) -> None:
        if not self._is_past_cut:
            self._is_past_cut, at_cut = True, ModuleState(self._state.ownership.modules)
            changed = self._state.news.changed.setdefault(self._stage, set())
            self._undo.later(lambda: changed.update(place for place, _ in at_cut.changes()))

    def _record(self, name: str, result: Any, *details: Any) -> None:
        if name == operators.HOOK:
            self._seen_by_hooks.update(map(storage_id, tree.tensors(result)))
        super()._record(name, result, *details)

    def _run_unit(self, unit: Unit, given: Arguments, call: Callable[[], Any]) -> Any:
        self._check_python_generators()
        state = ModuleState(self._state.ownership.modules)
        nested = [
            (holder, contents(holder) or {})
            for value in (*given.values, *(() if self._caching else given.caches))
            for holder in _holders_in(value, set())
            if not any(holder is top for top in given.values)
        ]
        watcher = _Watcher(given.tensors, lambda tensors: self._use_inside(tensors, unit))
        with watcher:
            result = call()
        self._python = python_generators()
        if self._is_last:
            return result
        if operators.forward_hooks(unit.module):
            self._seen_by_hooks.update(map(storage_id, tree.tensors((result, given.tensors))))
        self._made += [(reference, unit.name) for reference in watcher.derived.values()]
        for holder, before in nested:
            if differences(before, contents(holder) or {}):
                raise refusal(
                    f"{unit.name} writes to a {type(holder).__name__} inside one of its arguments, "
                    "which the ranks of later stages would not see.",
                    "Pass use_cache=False" if given.caches else _RETURN_IT,
                )
        for place, new in state.changes():
            private = f"{place.path}.".startswith(f"{unit.name}.")
            if place.key is None:
                self._state.left.setdefault(unit.name, set()).add((place.path, place.name))
            elif not private or any(map(watcher.is_derived, tree.tensors(new))):
                raise refusal(
                    f"{unit.name} writes to {place}, which later stages' ranks would not see.",
                    _RETURN_IT,
                )
        return result

    def _use_inside(self, tensors: list[Tensor], unit: Unit) -> None:
        """Note what a unit reads besides its arguments, such as a value left on a module."""
        for tensor in tensors:
            weight = self._weights.find(tensor)
            if weight and self._stage not in weight.stages and weight not in unit.weights:
                if min(weight.stages) < self._stage:
                    self._access.use_weights([weight], unit.name)
                    continue
            elif not tensor.is_meta:
                if (number := self._log.source_of(tensor)) is not None:
                    self._access.used.add(number)
                continue
            raise refusal(
                f"{unit.name} reads {weight.name if weight else 'a tensor'}, which has no values "
                "on its rank: it belongs to another stage, or was made on the meta device and is "
                "no parameter or buffer.",
                "Register it on that module, keep the modules that share it in one stage",
            )

    def _check_python_generators(self) -> None:
        if self._python != python_generators() and not self._is_last:
            raise refusal(
                "Between its blocks, the forward draws from Python's or numpy's generator, so each "
                "rank would get other random numbers.",
                "Draw them with torch or pass them in with the batch",
            )


class _Watcher(TorchFunctionMode):
    """Follows which tensors a unit derives from its arguments."""

    def __init__(self, given: Sequence[Tensor], use: Callable[[list[Tensor]], None]) -> None:
        super().__init__()
        self.derived: dict[int, weakref.ref[Tensor]] = {}
        self._given = set(map(id, given))
        self._use = use

    def is_derived(self, tensor: Tensor) -> bool:
        made = self.derived.get(id(tensor))
        return id(tensor) in self._given or (made is not None and made() is tensor)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        name, tensors = operators.name_of(func), operands((args, kwargs))
        if name in operators.ASKS_KIND or name in operators.ASKS_SHAPE:
            return func(*args, **kwargs or {})
        self._use(tensors)
        result = func(*args, **kwargs or {})
        if any(map(self.is_derived, tensors)) and not name.startswith("new_"):
            new = [t for t in operands(result) if not any(t is given for given in tensors)]
            self.derived.update((id(tensor), weakref.ref(tensor)) for tensor in new)
        return result


def leaf_on(tensor: Tensor, device: torch.device | str) -> Tensor:
    return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)


def _holders_in(value: Any, seen: set[int]) -> Iterator[Any]:
    """The lists, dicts and plain objects in ``value``, and those that a callback can reach."""
    if id(value) in seen or isinstance(value, nn.Module):
        return
    seen.add(id(value))
    if (items := contents(value)) is not None:
        yield value
        inner = list(items.values())
    elif isinstance(value, tuple):
        inner = list(value)
    else:
        cells = getattr(value, "__closure__", None) or ()
        inner = [getattr(value, "__self__", None), *gc.get_referents(*cells)]
    for item in inner:
        yield from _holders_in(item, seen)
