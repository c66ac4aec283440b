"""Give each micro-batch its own version of what a forward leaves on ``self``.

The first micro-batch reaches every line before the others, so its tasks show which attributes a
forward writes. From then on tasks take turns on the host, each with its own values put in place.
GPUs still overlap, since a task only queues their work.
"""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import is_
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.torch_compat import MODULE_INTERNALS, version
from pipe_adapter.batch import tree
from pipe_adapter.blocks import huggingface
from pipe_adapter.stage.snapshot import equality

_Table = dict[Any, Any] | list[Any]

_ATOMS = frozenset({type(None), bool, int, float, str, tuple})
_LARGEST = 512  # Items. Anything larger is data, such as a vocabulary, and too slow to look at.


class _Watched(NamedTuple):
    """A module's attributes or buffers, or a list, dict or object that it holds."""

    owner: nn.Module
    attribute: str
    table: _Table
    start: _Table
    """A copy from before the call."""

    def name(self, key: Any) -> str:
        return f"{type(self.owner).__name__}.{self.attribute or key}"


class Attributes:
    """One call's watch. ``stages`` lists, for each stage, the modules that its tasks may run."""

    def __init__(self, stages: Sequence[Iterable[nn.Module]], microbatches: int) -> None:
        self._tensors: list[tuple[nn.Module, str, Tensor, int]] = []
        self._all: dict[int, _Watched] = {}
        known: dict[nn.Module, list[_Watched]] = {}
        self._stages: list[list[_Watched]] = []
        for modules in stages:
            found = [known.get(m) or known.setdefault(m, self._watch(m)) for m in modules]
            self._stages.append(list({id(w): w for some in found for w in some}.values()))
        self._written: dict[int, _Watched] = {}
        self._own: list[dict[int, _Table]] = [{} for _ in range(microbatches)]
        self._turn = threading.Lock()

    def _watch(self, module: nn.Module) -> list[_Watched]:
        state, buffers = vars(module), torch_compat.buffer_slots(module)
        tables: list[tuple[str, _Table]] = [("", state)]
        values = [(name, state[name]) for name in state.keys() - MODULE_INTERNALS]
        if isinstance(buffers, dict):  # TorchScript keeps its own.
            tables.append(("", buffers))
            values += buffers.items()
        for name, value in values:
            if type(value) in _ATOMS:
                continue
            if isinstance(value, Tensor):
                self._tensors.append((module, name, value, version(value)))
            elif not callable(value):
                table = value if isinstance(value, dict | list) else getattr(value, "__dict__", 0)
                if isinstance(table, dict | list) and len(table) <= _LARGEST:
                    tables.append((name, table))
        for name, table in tables:
            if id(table) not in self._all:
                self._all[id(table)] = _Watched(module, name, table, _copy(table))
        return [self._all[id(table)] for _, table in tables]

    def run_task(self, task: Callable[[], None], stage: int | None, microbatch: int) -> None:
        """Run a forward ``task`` with the micro-batch's own values. None is all the stages."""
        candidates = self._all.values() if stage is None else self._stages[stage]
        if not self._written:
            task()
            if microbatch == 0 and (written := self._newly_written(candidates)):
                with self._turn:
                    self._save(written, microbatch)
            return
        with self._turn:
            for key, watched in self._written.items():
                _load(watched.table, self._own[microbatch].get(key, watched.start))
            task()
            written = self._newly_written(candidates) if microbatch == 0 else {}
            self._save(written, microbatch)

    def _newly_written(self, candidates: Iterable[_Watched]) -> dict[int, _Watched]:
        found = {}
        for watched in candidates:
            table, start = watched.table, watched.start
            if not _is_same(table, start):
                if isinstance(table, dict) and isinstance(start, dict):
                    start.update({k: table[k] for k in huggingface.SET_ONCE if k in table})
                if not _is_same(table, start) and id(table) not in self._written:
                    found[id(table)] = watched
        return found

    def _save(self, newly_written: Mapping[int, _Watched], microbatch: int) -> None:
        self._written = {**self._written, **newly_written}
        self._own[microbatch] = {key: _copy(w.table) for key, w in self._written.items()}

    def roll_back(self) -> None:
        """Leave the model as the call found it."""
        for watched in self._written.values():
            _load(watched.table, watched.start)

    def finish(self, rows: Sequence[int], warn: Callable[[str], None]) -> None:
        """Leave the whole batch's values on the model, and say where that cannot be done."""
        for watched in self._newly_written(self._all.values()).values():
            start = _items(watched.start)
            for key, value in _items(watched.table).items():
                if value is not start.get(key) and tree.tensors(value, objects=False):
                    warn(
                        f"Only some micro-batches' forwards set {watched.name(key)}, so others may "
                        "have read it. Pass it between the modules as an argument, or use chunks=1."
                    )
        for key, watched in self._written.items():
            versions = [_items(own.get(key, watched.start)) for own in self._own]
            joined = {
                k: _join([v.get(k, last) for v in versions], rows, watched.name(k), warn)
                for k, last in versions[-1].items()
            }
            _load(watched.table, joined if isinstance(watched.table, dict) else [*joined.values()])
        for module, name, tensor, seen in self._tensors:
            if version(tensor) == seen:
                continue
            if isinstance(module, torch_compat.BatchNorm):
                warn(
                    "Batch norm takes its statistics from each micro-batch, not from the whole "
                    "batch. Put it in eval mode, or use a norm that treats each row alone."
                )
            else:
                warn(
                    f"Each micro-batch's forward writes in place to {type(module).__name__}."
                    f"{name}, so it does not change as in the plain model. If it holds a value for "
                    "each row, as a cache does, pass it as an argument or use chunks=1."
                )


def _join(values: list[Any], rows: Sequence[int], name: str, warn: Callable[[str], None]) -> Any:
    last = values[-1]
    if all(value is last for value in values) or not tree.tensors(last, objects=False):
        return last
    if all(isinstance(value, Tensor) for value in values):
        if not last.requires_grad and all(equality(value, last) for value in values):
            return last  # A table that each has computed for itself.
        if [value.shape for value in values] == [(count, *last.shape[1:]) for count in rows]:
            return torch.cat(values)
        if last.is_floating_point() and not any(value.dim() for value in values):
            warn(
                f"Each micro-batch's forward leaves a number of its own in {name}. After the call "
                "it holds their mean by rows, which may not be the whole batch's."
            )
            return sum(v * (count / sum(rows)) for v, count in zip(values, rows, strict=True))
    else:
        parts = [tree.children(value, objects=False) or {} for value in values]
        if parts[-1] and all(part.keys() == parts[-1].keys() for part in parts):
            joined = {k: _join([part[k] for part in parts], rows, name, warn) for k in parts[-1]}
            return tree.rebuild(last, joined)
    warn(
        f"Each micro-batch's forward leaves a value of its own in {name}. After the call it holds "
        "only the last one's. If you read it there, return it from forward instead."
    )
    return last


def _copy(table: _Table) -> _Table:
    return dict(table) if isinstance(table, dict) else list(table)


def _items(table: _Table) -> dict[Any, Any]:
    return table if isinstance(table, dict) else dict(enumerate(table))


def _is_same(table: _Table, other: _Table) -> bool:
    if isinstance(table, dict) and isinstance(other, dict):
        return len(table) == len(other) and all(map(is_, table.values(), other.values()))
    return len(table) == len(other) and all(map(is_, table, other))


def _load(table: _Table, contents: Any) -> None:
    """Never empties a module's attributes, which a task that is under way may be reading."""
    if isinstance(table, list):
        table[:] = contents
        return
    for key in table.keys() - contents.keys():
        del table[key]
    table.update(contents)
