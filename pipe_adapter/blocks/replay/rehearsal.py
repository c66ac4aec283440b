"""A stage's first forward on a new kind of call, which is watched closely and leaves no trace."""

import gc
import math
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
from pipe_adapter.blocks.replay.needs import ReplayState
from pipe_adapter.blocks.replay.ownership import Unit
from pipe_adapter.blocks.replay.placeholder import Placeholder, operands
from pipe_adapter.blocks.replay.places import Place, changed_places, holders_in
from pipe_adapter.blocks.replay.transcript import Transcript
from pipe_adapter.exact.module_state import ModuleState
from pipe_adapter.exact.observer import Observer
from pipe_adapter.exact.reach import Reach
from pipe_adapter.exact.rounding import Rounding
from pipe_adapter.runtime.rng import python_generators
from pipe_adapter.runtime.snapshot import equality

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
        self._at_start: ModuleState
        self._by_hooks: set[Place] = set()
        self._private: set[Place] = set()
        """What units change inside their own objects, which no other code can see."""
        self._owners: dict[int, set[str]] | None = None

    def run(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """The transcript, detached and on the CPU; None on the last stage."""
        for unit in self._state.ownership.units:
            is_last = unit.stage == self._state.ownership.count - 1
            if not (is_last or self._is_last) and operators.has_full_backward_hooks(unit.module):
                raise refusal(
                    f"{unit.name} has a full backward hook, which later stages would call too.",
                    "Register the backward hook on a module inside it",
                )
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
        state = self._at_start = ModuleState({"": self._model}, [self.device])
        observer = Observer([state], Rounding())  # It copies a large tensor before a write to it.
        observer.is_strict = observer.is_forward = False
        try:
            with observer:
                yield
            if self._is_last:
                self._note_lasting()
        finally:
            installed = _installed_hooks(list(changed_places(state)))
            state.restore()
            for table, place, value in installed:
                table[place.key] = value

    @property
    def _model(self) -> nn.Module:
        return self._state.ownership.modules[""]

    def _capture(self) -> ModuleState:
        return ModuleState({"": self._model}, with_process=False)

    def _changes(self, state: ModuleState) -> dict[Place, Any]:
        """The Python values that have changed, but for our own bindings of weights and methods."""
        modules, changes = self._state.ownership.modules, list(changed_places(state))
        installed = {place for _, place, _ in _installed_hooks(changes)}
        return {
            place: value
            for holder, place, value in changes
            if place.key is not None and place not in self._private and place not in installed
            if place.path not in modules or holder is vars(modules[place.path])
            if place.key not in operators.INTERCEPTED
            if not (isinstance(value, Tensor) and self._weights.find(value))
        }

    def _note_lasting(self) -> None:
        """Note what a whole forward has changed, but for a number scaled and scaled back."""
        news, tables = self._state.news, self._at_start.reach.tables
        before = {(t.place.path, key): value for t in tables for key, value in t.saved.items()}
        for place, value in self._changes(self._at_start).items():
            if type(value) in (int, float) and place in news.replayed.get(self._stage, ()):
                if isinstance(old := before.get(place), int | float) and math.isclose(old, value):
                    continue
                news.counters.add(place)
            news.lasting.add(place)

    def _go_live(self) -> None:
        if self._is_past_cut:
            return
        self._is_past_cut, news = True, self._state.news
        if any(stage < self._stage for stage in self._state.own_stages):
            self._refuse_repeated_writes()
        replayed = self._changes(self._at_start).items()
        news.replayed.setdefault(self._stage, set()).update(
            place
            for place, value in replayed
            if place not in self._left and not isinstance(value, Placeholder)
        )
        at_cut, changed = self._capture(), news.changed.setdefault(self._stage, set())
        self._undo.later(lambda: changed.update(self._changes(at_cut)))

    def _refuse_repeated_writes(self) -> None:
        for tensor, place, _ in changed_places(self._at_start):
            if place.key is None and not self._weights.find(tensor):
                raise refusal(
                    f"The forward writes in place to {place}, which each of this rank's stages "
                    "would do again.",
                    "Register that tensor as a buffer, give each rank one stage",
                )

    def _run_hook(self, call: Callable[[], Any]) -> Any:
        state = self._capture()
        result = super()._run_hook(call)
        self._by_hooks.update(place for _, place, _ in changed_places(state))
        return result

    def _record(self, name: str, result: Any, *details: Any) -> None:
        if name == operators.HOOK:
            self._seen_by_hooks.update(map(storage_id, tree.tensors(result)))
        super()._record(name, result, *details)

    def _run_unit(self, unit: Unit, given: Arguments, call: Callable[[], Any]) -> Any:
        self._check_python_generators()
        state = self._capture()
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
        self._check_writes(unit, given, state, watcher)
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
        return result

    def _check_writes(
        self, unit: Unit, given: Arguments, state: ModuleState, watcher: "_Watcher"
    ) -> None:
        """A module's attribute goes into the transcript. Refuse what a later stage would miss."""
        modules, before = self._state.ownership.modules, state.reach.tables
        for holder, place, new in list(changed_places(state)):
            is_weight = isinstance(holder, Tensor) and self._weights.find(holder)
            if is_weight or place in self._by_hooks or any(holder is v for v in given.values):
                continue
            if place.path in modules:
                if holder is vars(modules[place.path]) and not callable(new) and not self._is_last:
                    self._state.left.setdefault(unit.name, set()).add(place)
                continue
            tensors = tree.tensors(new)
            is_derived = any(map(watcher.is_derived, tensors))
            is_new = any(t.live is holder and t.saved.get(place.key) is None for t in before)
            is_global = place.path.startswith(("the global ", "the closure "))
            # Each rank fills its own cache of constants.
            is_cache = is_global and is_new and tensors and isinstance(holder, dict)
            if not is_derived and (is_cache or self._is_private(holder, place, unit)):
                self._private.add(place)
            elif not self._is_last:
                raise refusal(
                    f"{unit.name} writes to {place}, which later stages' ranks would not see.",
                    _RETURN_IT,
                )

    def _is_private(self, holder: Any, place: Place, unit: Unit) -> bool:
        """Whether no other unit, nor the code between them, can reach ``holder``."""
        if not f"{place.path}.".startswith(f"{unit.name}."):
            return False
        if self._owners is None:
            self._owners = {}
            for other in self._state.ownership.units:
                for _, each in holders_in(Reach({"": other.module}, with_process=False)):
                    self._owners.setdefault(id(each), set()).add(other.name)
        return self._owners.get(id(holder), set()) <= {unit.name}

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


def _installed_hooks(changes: list[tuple[Any, Place, Any]]) -> list[tuple[Any, Place, Any]]:
    """The hooks that a forward has installed for good, and its notes that they are installed.

    transformers does so to collect hidden states. They stay, since a stage that recomputes its
    first forward would install them a second time.
    """
    notes = [(t, p, value) for t, p, value in changes if "hook" in str(p.key) and value is True]
    hooks = [(t, p, f) for t, p, f in changes if p.path.endswith("_hooks") and callable(f)]
    return notes + hooks if notes else []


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
