"""Give each micro-batch its own version of what a forward leaves on ``self``.

The first micro-batch reaches every line before the others, so its tasks show which attributes a
forward writes. From then on tasks take turns on the host, each with its own values put in place.
GPUs still overlap, since a task only queues their work.
"""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.torch_compat import version
from pipe_adapter.batch import tree
from pipe_adapter.blocks import huggingface
from pipe_adapter.blocks.tables import Contents, StateTable, StateTables, TableGroup, as_dict
from pipe_adapter.stage.snapshot import equality


class Attributes:
    """One call's watch on the model's ``tables``."""

    def __init__(self, tables: StateTables, microbatches: int) -> None:
        self._tables = tables
        self._start = {table: table.copy() for table in tables.all.tables}
        """The contents from before the call."""
        self._untouched = {group: group.contents() for group in (tables.all, *tables.stages)}
        self._tensors = {key: (tensor, version(tensor)) for key, tensor in tables.tensors()}
        self._written: list[StateTable] = []
        self._own: list[dict[StateTable, Contents]] = [{} for _ in range(microbatches)]
        self._turn = threading.Lock()

    def run_task(self, task: Callable[[], None], stage: int | None, microbatch: int) -> None:
        """Run a forward ``task`` with the micro-batch's own values. None is all the stages."""
        candidates = self._tables.all if stage is None else self._tables.stages[stage]
        if not (self._written or self._tables.may_hide_writes):
            task()
            if microbatch == 0 and (written := self._newly_written(candidates)):
                with self._turn:
                    self._save(written, microbatch)
            return
        with self._turn:
            for table in self._written:
                table.load(self._own[microbatch].get(table, self._start[table]))
            task()
            self._save(self._newly_written(candidates) if microbatch == 0 else [], microbatch)

    def _newly_written(self, group: TableGroup) -> list[StateTable]:
        if group.matches(self._untouched[group]):
            return []
        changed = [table for table in group.tables if not table.matches(self._start[table])]
        for table in changed:
            start, now = self._start[table], as_dict(table.copy())
            if isinstance(start, dict):
                start.update({name: now[name] for name in huggingface.SET_ONCE if name in now})
        changed = [table for table in changed if table not in self._written]
        written = [table for table in changed if table.was_written(self._start[table])]
        # A cached tensor must not be taken back without the number that says what it is for.
        return [t for t in changed if t in written or (written and not t.attribute)]

    def _save(self, newly_written: list[StateTable], microbatch: int) -> None:
        self._written = self._written + newly_written
        self._own[microbatch] = {table: table.copy() for table in self._written}

    def roll_back(self) -> None:
        """Leave the model as the call found it."""
        for table in self._written:
            table.load(self._start[table])

    def finish(self, rows: Sequence[int], warn: Callable[[str], None]) -> None:
        """Leave the whole batch's values on the model, and say where that cannot be done."""
        self._tables.may_hide_writes &= bool(self._written)
        for table in self._newly_written(self._tables.all):
            for key, (_, value) in table.differences(self._start[table]).items():
                if tree.tensors(value, objects=False):
                    warn(
                        f"Only some micro-batches' forwards set {table.name(key)}, so others may "
                        "have read it. Pass it between the modules as an argument, or use chunks=1."
                    )
        for table in self._written:
            each = [as_dict(own.get(table, self._start[table])) for own in self._own]
            joined = {
                key: _join([own.get(key, last) for own in each], rows, table.name(key), warn)
                for key, last in each[-1].items()
            }
            table.load(list(joined.values()) if isinstance(table.live, list) else joined)
        for (module, name), (tensor, seen) in self._tensors.items():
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
