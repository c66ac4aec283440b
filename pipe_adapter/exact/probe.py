"""Run a few rows whole and in parts, and find out whether splitting changes anything."""

import gc
import math
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn.utils.rnn import PackedSequence

from pipe_adapter._utils import torch_compat
from pipe_adapter._utils.graph import nodes_behind
from pipe_adapter.batch import tree
from pipe_adapter.batch.joining import JoinRule, JoinRules, Path
from pipe_adapter.batch.loss import LossOptions, LossRule
from pipe_adapter.batch.microbatch import Split
from pipe_adapter.batch.weighing import BatchLoss
from pipe_adapter.exact import outputs, rounding, sites
from pipe_adapter.exact.module_state import Change, ModuleState, has_memory
from pipe_adapter.exact.observer import Observer, Use
from pipe_adapter.exact.operators import Operator
from pipe_adapter.exact.outputs import Outline
from pipe_adapter.exact.rounding import Rounding, Sample
from pipe_adapter.exact.runs import LOSS, Result, Runs, Subject, summarize
from pipe_adapter.exact.sites import NOWHERE, Coupled, Site
from pipe_adapter.huggingface import caches


@dataclass(frozen=True)
class Findings:
    """What a call needs to know to split as the check did."""

    rules: JoinRules = field(default_factory=dict)
    loss: LossRule = LossRule()  # noqa: RUF009  (It is a tuple.)
    dependencies: Mapping[Path, list[Path]] = field(default_factory=dict)
    shares_draws: bool = False
    """Whether the model draws numbers for the whole batch between its blocks, as LayerDrop does."""
    draws_on_cpu: bool | None = None
    """Whether it draws any others from the CPU's generator; None if that is not known."""


class Leaked(RuntimeError):
    """The check has left a value where it cannot be taken back, so running whole is no cure."""


class Probe(Runs):
    """One check. Its methods raise :class:`Coupled`, and leave no trace."""

    def __init__(self, subject: Subject, inputs: Any, options: LossOptions | None) -> None:
        super().__init__(subject, inputs, options)
        self.on_settled: Callable[[], None] = lambda: None
        """Called while the model is as a first forward leaves it."""
        self.on_interrupt: Callable[[Coupled, Mapping[Any, str]], None] = lambda fault, names: None
        """Is told of a fault that was plain when Ctrl-C cut the check short."""
        self._made: list[tuple[StorageWeakRef, Site]] = []

    def check_rows(self, take: Callable[[Sequence[Sequence[int]]], Split], rows: Any) -> Findings:
        """Compare all of ``rows``, which are groups of row numbers, with the groups one by one."""
        return self.isolated(partial(self._check_rows, take, rows))

    def check_state(self, batch: Split) -> Findings:
        """For micro-batches that the caller has cut: see only that they share no state."""

        first, second = (dict(enumerate(args)) | kwargs for args, kwargs, _ in batch.pieces[:2])
        own = ModuleState({"an argument": batch.pieces[:2]}, with_process=False)
        self._inputs = [value for key, value in first.items() if value is second.get(key)]

        def check() -> Findings:
            try:
                self._run_parts(batch, self._observer(), self._loss(batch), own)
            finally:
                own.restore()
            return Findings()

        return self.isolated(check)

    # The comparison.

    def _check_rows(self, take: Callable[..., Split], groups: list[list[int]]) -> Findings:
        together = [[row for group in groups for row in group]]
        whole = self._observer()
        try:
            expected, set_up, dependencies = self._run_whole(take(together), whole)
        except RuntimeError:
            if not whole.is_forward:  # State that a recomputation misses is the better reason.
                self._state.restore()
                self._gradients.take()
                self._run_parts(batch := take(groups), whole, self._loss(batch))
            raise

        batch = take(groups)
        findings, found, observers = self._run_split(batch, whole, expected, set_up)
        dtypes = [dtype for observer in (whole, *observers) for dtype in observer.dtypes]
        dtype = rounding.least_precise(dtypes, self._subject.devices)
        self._check_draws(whole, observers)
        if (path := expected.outline.other_atom(found.outline)) is not None:
            raise Coupled(NOWHERE, f"returns an {outputs.name_of(path)} that depends on the batch")

        def rerun(noise: Rounding) -> Result:
            return self._run_whole(take(together), self._observer(noise))[0]

        if difference := self._difference(expected, found, dtype, rerun):
            site = self._first_to_differ(take, groups, dtype) or difference[0]
            raise Coupled(site, difference[1])
        if any(observer.branches for observer in observers):
            self._check_branches(take, groups, whole, dtype)
        if rounding.is_coarse(dtype):
            check = self._check_other_documents if batch.is_packed else self._check_other_rows
            check(take, together[0])
        self._check_nothing_leaked(partial(take, groups), whole)
        return replace(
            findings,
            dependencies=dependencies,
            shares_draws=whole.shares_draws,
            draws_on_cpu=whole.draws_on_cpu,
        )

    def _run_split(
        self, batch: Split, whole: Observer, expected: Result, set_up: Any
    ) -> tuple[Findings, Result, list[Observer]]:
        loss = self._loss(batch)
        parts, observers = self._run_parts(batch, whole, loss)
        if summarize(changes := self._state.changes()) != set_up:
            left, first = summarize(changes), changes[0] if changes else None
            differing = (c for c in changes if left.get(c.place.path) != set_up.get(c.place.path))
            raise _written(next(differing, first), observers[0], "from its first batch")
        for part, observer in zip(parts, observers, strict=True):
            for tensor in outputs.tensors_in(part).values():
                taint = observer.taint_of(tensor)
                if taint is not None and (taint.use is not Use.SUM or tensor.numel() > 1):
                    raise taint.fault()
        if self._options is not None:
            _check_separate_graphs(parts)
        scalar_rule = partial(_scalar_rule, expected.outline, batch.rows, observers)
        with torch_compat.without_dispatch_modes():
            rules = outputs.join_rules(expected.outline, parts, scalar_rule)
            try:
                joined = replace(batch, batch_dim=0 if self._options else batch.batch_dim).join(
                    parts, loss.combine, rules
                )
            except ValueError as error:
                what = f"returns outputs that cannot be joined ({str(error).partition('.')[0]})"
                raise Coupled(NOWHERE, what) from None
        _check_same(parts, rules, observers[-1])
        taint = observers[-1].taint_of(parts[-1][LOSS]) if self._has_loss else None
        del parts
        found = self._backward(joined, observers[-1], observers[0].rounding)
        self._state.restore()
        rule = LossRule(
            "sum" if rules.get((LOSS,)) == "sum" else "mean", self._counts[0], self._counts[1]
        )
        by_elements = rule.reduction == "mean" and taint is not None and taint.is_over_elements
        return Findings(rules, rule._replace(by_elements=by_elements)), found, observers

    def _run_parts(
        self, batch: Split, whole: Observer, loss: BatchLoss, own: ModuleState | None = None
    ) -> tuple[list[Any], list[Observer]]:
        """The first part may set things up. The second must change nothing, at any block.

        ``own`` is the state of arguments that are each part's to change. The outputs are then
        dropped, as these parts are no few rows.
        """
        for place, settings in self._state.reach.thread_locals:
            if vars(settings):
                what = f"has values in {place.path}, which only the calling thread sees"
                raise Coupled(sites.site_in(place.module), what)
        parts, observers, start = [], [], 0
        states = [self._state] if own is None else [own, self._state]
        for index, rows in enumerate(batch.rows[:2]):
            steering = Rounding(whole.rounding, range(start, start + rows), sum(batch.rows))
            observer = self._observer(steering, whole, states)
            observer.on_result = self._note_storage if index else None
            observer.add_selections(_of_any_length(batch, index))
            # The caller's cache is brought up to date from the micro-batches' copies.
            given = tree.map_leaves(_unless_cache, batch.pieces[index], objects=False)
            piece = ModuleState({"an argument": given if own is None else ()}, with_process=False)
            versions = list(map(torch_compat.version, piece.tensors))

            def unchanged(thorough: bool = False, observer: Observer = observer) -> None:
                if changes := states[-1].changes(thorough=thorough):
                    raise _written(changes[0], observer, "in every forward")

            try:
                output = self._forward(batch, index, loss, observer, unchanged if index else None)
            except KeyboardInterrupt:
                if index and (changes := states[-1].changes()):
                    self.on_interrupt(
                        _written(changes[0], observer, "in every forward"), self.names
                    )
                raise
            if changes := piece.changes():
                raise _written(changes[0], observer, "in every forward")
            # Micro-batches are views, so even a write of the same values spoils others' graphs.
            if list(map(torch_compat.version, piece.tensors)) != versions:
                raise Coupled(NOWHERE, "writes in place to an argument")
            if index:
                unchanged(thorough=True)
            elif self._state.changes():
                states.append(self._capture())
                self.on_settled()
            parts.append(output if own is None else None)
            del output
            observers.append(observer)
            start += rows
        if (site := observers[-1].changed_setting) is not None:
            raise Coupled(site, "changes a setting of the whole process, such as sdpa_kernel's")
        return parts, observers

    # Further runs, each for one kind of model.

    def _check_draws(self, whole: Observer, parts: Sequence[Observer]) -> None:
        for key, draws in whole.draws.items():
            for each in zip(draws, *(part.draws.get(key, ()) for part in parts), strict=False):
                if len({shape for shape, _ in each}) == 1:
                    raise Coupled(each[0][1], "draws random numbers that all rows share")

    def _check_branches(self, take: Any, groups: Any, whole: Observer, dtype: torch.dtype) -> None:
        """Take each branch on several rows the other way, as a later batch might.

        A branch that raises guards against bad input. A test of integers may also be a shortcut to
        the same result. Any other branch mixes rows.
        """
        guards: set[Hashable] = set()
        for group in groups:
            usual = self._outline(take([group]), self._observer(None, whole))
            while True:
                observer = self._observer(None, whole, forces=True, guards=guards)
                try:
                    forced = self._outline(take([group]), observer)
                    break
                except (Exception, SystemExit) as error:
                    if not observer.forced:
                        raise
                    site, taint = observer.branches[observer.forced[-1]]
                    if (
                        taint.use is not Use.COUNT
                        and sites.site_of_error(error).code is not site.code
                    ):
                        raise Coupled(site, _BRANCHES) from None
                    guards.add(observer.forced[-1])
            differs = rounding.differences(dtype, usual[0].samples, forced[0].samples)
            for site, taint in observer.branches.values():
                if differs or forced[1] != usual[1] or taint.use is not Use.COUNT:
                    raise Coupled(site, _BRANCHES)

    def _check_other_rows(self, take: Any, rows: list[int]) -> None:
        """In low precision, see that a row stays exactly the same beside other rows.

        The shapes are the same, so the rounding is too, unless the data chooses the operators.
        """

        def first_row(rows: list[int]) -> tuple[Sample | None, list[Any]]:
            batch, observer, steps = take([rows]), self._observer(), []
            observer.on_result = lambda operator, result: steps.append((operator, result.shape))
            output = self._forward(batch, 0, self._loss(batch), observer)
            dim = 0 if self._options else batch.batch_dim
            values = outputs.row_sample(output, len(rows), dim)
            self._state.restore()
            return None if values is None else Sample.of(values[0]), steps

        (usual, steps), (other, other_steps) = first_row(rows), first_row(rows[:1] * len(rows))
        is_routed = steps != other_steps or any(op.name == "grouped_mm" for op, _ in steps)
        if usual is None or is_routed or usual.distance(other) <= 1e-4 * usual.norm:
            return
        if not usual.distance(first_row(rows)[0]):  # Some kernels add in no fixed order.
            raise Coupled(NOWHERE, "gives a row a result that depends on the other rows")

    def _check_other_documents(self, take: Any, rows: list[int]) -> None:
        """In low precision, see that a document stays the same when those before it change places.

        What leaks into its first few tokens would otherwise hide in the rounding.
        """
        first, last = rows[0], rows[-1]
        (length,) = take([[last]]).rows

        def last_document(*before: int) -> Sample | None:
            batch = take([[*before, last]])
            output = self._forward(batch, 0, self._loss(batch), self._observer())
            values = outputs.row_sample(output, batch.rows[0], 0 if self._options else 1)
            self._state.restore()
            return None if values is None else Sample.of(values[-length:][:8])

        usual = last_document(first, last)
        if usual is None or usual.distance(last_document(last, first)) > 1e-4 * usual.norm:
            raise Coupled(NOWHERE, "is not seen to keep the documents of a packed row apart")

    def _check_nothing_leaked(self, take: Callable[[], Split], whole: Observer) -> None:
        """A cache may keep a tensor once. What is kept again is out of the state's reach."""
        if all(storage.expired() for storage, _ in self._made):
            return
        batch, observer, self._made = take(), self._observer(None, whole), []
        observer.on_result = partial(self._note_storage, with_site=True)
        self._forward(batch, 1, self._loss(batch), observer)
        self._state.restore()
        del batch, observer
        if not all(storage.expired() for storage, _ in self._made):
            gc.collect()
        for storage, site in self._made:
            if not storage.expired():
                raise Leaked(
                    f"{site.describe(self.names, 'The model')} makes a tensor that is kept in a "
                    "queue, a library's global or another place that the check cannot restore, "
                    "and which now holds values from the check's few rows.\nReturn it with the "
                    "outputs or keep it on a module; or pass chunks=1, or exact=False."
                )

    def _first_to_differ(self, take: Any, groups: Any, dtype: torch.dtype) -> Site | None:
        """The first line whose results have rows, and do not add up over the parts."""
        runs = [[[row for group in groups for row in group]], groups]
        totals: list[dict[Hashable, list[float]]] = [defaultdict(lambda: [0, 0]) for _ in runs]
        found: dict[Hashable, Site] = {}

        def note(table: dict[Hashable, list[float]], operator: Operator, result: Tensor) -> None:
            if result.is_floating_point() and has_memory(result) and "empty" not in operator.name:
                site = sites.site_of(sites.model_frame())
                found.setdefault(key := (*site, operator.name), site)
                table[key][0] += result.numel()
                table[key][1] += float(result.nan_to_num(0, 0, 0).abs().sum(dtype=torch.float64))

        for table, chosen in zip(totals, runs, strict=True):
            batch = take(chosen)
            for index in range(len(chosen)):
                observer = self._observer()
                observer.on_result = partial(note, table)
                self._forward(batch, index, self._loss(batch), observer)
            self._state.restore()
        for key, (size, total) in totals[0].items():
            other_size, other = totals[1][key]
            if size == other_size and abs(total - other) > rounding.tolerance(dtype) * total:
                return found[key]
        return None

    def _note_storage(self, operator: Operator, result: Tensor, with_site: bool = False) -> None:
        if not operator.written and has_memory(result) and not self._state.owns(result):
            site = sites.site_of(sites.model_frame()) if with_site else NOWHERE
            self._made.append((StorageWeakRef(torch_compat.storage_of(result)), site))


_BRANCHES = "chooses a branch by looking at all rows"


def _scalar_rule(
    whole: Outline, rows: Sequence[int], observers: Sequence[Observer], path: Path, parts: Any
) -> JoinRule:
    """Whether the whole batch's scalar is the sum of the parts', or their mean by rows."""
    expected, values = float(whole.samples[path].values), [float(part.detach()) for part in parts]
    taints = [t for o, part in zip(observers, parts, strict=True) if (t := o.taint_of(part))]
    mean = sum(value * count for value, count in zip(values, rows, strict=True)) / sum(rows)
    is_sum = abs(sum(values) - expected) < abs(mean - expected)
    for taint in taints:
        # A divisor may be a count that follows the rows only in this batch, which has no padding.
        has_count = any(observer.has_read_a_count for observer in observers)
        if has_count or (taint.is_selected and not is_sum):
            raise Coupled(taint.site, "averages over a number of values that depends on the data")
        if taint.is_sum and taint.is_mean:  # The smaller one could hide in the rounding.
            raise Coupled(taint.site, "adds a sum over rows to a mean or a constant")
        if (taint.is_selected and not all(values)) or not (taint.is_mean or any(values)):
            what = "has a sum of 0 on rows that were checked, which does not show how it adds up"
            raise Coupled(taint.site, what, is_certain=False)
    if not (math.isfinite(expected) or any(taint.is_mean for taint in taints)):
        raise Coupled(NOWHERE, f"gives {expected} on the rows that were checked", is_certain=False)
    return "sum" if is_sum else "mean"


def _check_separate_graphs(parts: Sequence[Any]) -> None:
    """A step frees each micro-batch's graph in its own backward."""
    first, second = (set(nodes_behind(tree.tensors(part))) for part in parts)
    if not all(hasattr(node, "variable") for node in first & second):
        raise Coupled(NOWHERE, "uses a tensor with a graph, which all micro-batches share")


def _check_same(parts: Sequence[Any], rules: JoinRules, observer: Observer) -> None:
    """Only the first part's tensor is returned, so the comparison would miss the others'."""
    first, last = map(outputs.tensors_in, parts)
    for path in (path for path, rule in rules.items() if rule == "same"):
        name = outputs.name_of(path)
        if Sample.of(first[path]).distance(Sample.of(last[path])) > 0:
            raise Coupled(NOWHERE, f"returns an {name} for the whole batch")
        if not last[path].numel() and observer.is_selection(last[path]):
            what = f"returns an empty {name} for the rows that were checked, which shows nothing"
            raise Coupled(NOWHERE, what, is_certain=False)


def _of_any_length(batch: Split, index: int) -> list[Tensor]:
    """The data of a micro-batch's packed sequences, and the tensors in its lists of rows."""
    items = outputs.flattened(batch.pieces[index]).values()
    packed = [item.data for item in items if isinstance(item, PackedSequence)]
    tensors = tree.tensors(batch.pieces[index], objects=False) if batch.has_lists else []
    return packed + [tensor for tensor in tensors if batch.dims.get(id(tensor), 0) is None]


def _unless_cache(value: Any) -> Any:
    return None if caches.is_cache(value) else value


def _written(change: Change | None, observer: Observer, when: str) -> Coupled:
    if change is None:
        return Coupled(NOWHERE, "keeps something that depends on the batch")
    place = change.place.child(change.key) if isinstance(change.key, str) else change.place
    site = observer.writes.get(place.path)
    site = site or sites.site_in(place.module, re.split("[. ]", place.path)[-1])
    return Coupled(site, f"changes {place.path} {when}")
